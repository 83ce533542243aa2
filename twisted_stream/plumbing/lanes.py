"""Work that must stay in order for each key, while keys take turns."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

NO_LANE: Hashable = object()
"""The key of items that need no order, and so never wait for one another."""


class Lane(Generic[T]):
    """One key's waiting items. It exists while it has some, or is busy."""

    __slots__ = ("busy", "key", "waiting")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.waiting: deque[T] = deque()
        self.busy = False
        """From a take until ``unblock``."""


class Lanes(Generic[T]):
    """Hands out the heads of lanes, and nothing more of a lane until it is unblocked."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Lane[T]] = {}
        self.ready: deque[Lane[T]] = deque()
        """The lanes that are not busy, in the order of their turns."""
        self.waiting = 0
        self.unblocked = 0
        """How many of those waiting are in lanes that are not busy."""

    def add(self, key: Hashable, item: T) -> Lane[T]:
        lane = self.by_key.get(key)
        if lane is None:
            lane = self.by_key[key] = Lane(key)
            self.ready.append(lane)
        lane.waiting.append(item)
        self.waiting += 1
        self.unblocked += not lane.busy
        return lane

    def take(self, most: int, fits: Callable[[list[T], T], bool] | None = None) -> list[T]:
        """Up to ``most`` items, whose lanes turn busy.

        ``fits`` says whether an item may join those taken so far; the first always may.
        """
        taken: list[T] = []
        ready = self.ready
        while ready and len(taken) < most:
            lane = ready[0]
            waiting, before = lane.waiting, len(taken)
            while waiting and len(taken) < most:
                if taken and fits is not None and not fits(taken, waiting[0]):
                    break
                taken.append(waiting.popleft())
            if len(taken) == before:
                break
            if lane.key is not NO_LANE:
                lane.busy = True
                self.unblocked -= len(waiting)
            elif waiting:
                break
            else:
                del self.by_key[NO_LANE]
            ready.popleft()
        self.waiting -= len(taken)
        self.unblocked -= len(taken)
        return taken

    def put_back(self, lane: Lane[T], items: Sequence[T]) -> None:
        """Return taken items to the head of their busy lane."""
        lane.waiting.extendleft(reversed(items))
        self.waiting += len(items)

    def remove(self, lane: Lane[T], item: T) -> None:
        """Take a waiting item out of its lane. The nearer the head, the quicker."""
        lane.waiting.remove(item)
        self.waiting -= 1
        self.unblocked -= not lane.busy
        if not (lane.waiting or lane.busy):
            self.ready.remove(lane)
            del self.by_key[lane.key]

    def unblock(self, lane: Lane[T]) -> None:
        lane.busy = False
        if lane.waiting:
            self.ready.append(lane)
            self.unblocked += len(lane.waiting)
        else:
            del self.by_key[lane.key]

    def empty(self, lanes: Iterable[Lane[T]]) -> list[T]:
        """Remove and return all that waits in these lanes. A busy one stays busy."""
        removed: list[T] = []
        were_ready = False
        for lane in list(lanes):
            if lane.waiting and not lane.busy:
                were_ready = True
                self.unblocked -= len(lane.waiting)
                del self.by_key[lane.key]
            removed += lane.waiting
            lane.waiting.clear()
        if were_ready:
            self.ready = deque(lane for lane in self.ready if lane.waiting)
        self.waiting -= len(removed)
        return removed
