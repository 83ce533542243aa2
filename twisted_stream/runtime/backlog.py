"""Deliveries that wait for a handler slot: in one line, or in a lane for each key."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from traceback import extract_tb
from typing import Any

from twisted_stream.errors import DecodeError
from twisted_stream.interfaces import Delivery
from twisted_stream.runtime.policy import Junk


class Line:
    """First come, first served."""

    blocked = 0
    blocked_bytes = 0

    def __init__(self) -> None:
        self._waiting: deque[Delivery] = deque()
        self.add: Callable[[Iterable[Delivery]], None] = self._waiting.extend

    @property
    def runnable(self) -> int:
        return len(self._waiting)

    def take(self, most: int) -> list[Delivery]:
        waiting = self._waiting
        if most == 1:
            return [waiting.popleft()] if waiting else []
        return [waiting.popleft() for _ in range(min(most, len(waiting)))]

    def take_all(self) -> list[Delivery]:
        return self.take(len(self._waiting))

    def forget(self, lost: Sequence[Delivery]) -> list[Delivery]:
        """Remove lost deliveries. Returns others that must be given up with them."""
        self.add([delivery for delivery in self.take_all() if not delivery.lost])
        return []


class Lane:
    __slots__ = ("busy", "key", "waiting")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.waiting: deque[Delivery] = deque()
        self.busy = False
        """From a take until ``unblock``: running, being settled, or waiting to run again."""


class Lanes:
    """One key's deliveries run in order, while keys take turns."""

    def __init__(self, key_of: Callable[[Any], Hashable] | None, batched: bool) -> None:
        self._key_of = key_of
        self._batched = batched
        self._lanes: dict[Hashable, Lane] = {}
        self._ready: deque[Lane] = deque()
        self._waiting = 0
        self._in_ready = 0
        self.blocked_bytes = 0
        """Counts the few runnable deliveries too."""

    @property
    def runnable(self) -> int:
        return self._in_ready if self._batched else len(self._ready)

    @property
    def blocked(self) -> int:
        """How many wait for their own key rather than for a slot."""
        return self._waiting - self.runnable

    def add(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            key = self._key(delivery)
            lane = self._lanes.get(key)
            if lane is None:
                lane = self._lanes[key] = Lane(key)
                self._ready.append(lane)
            lane.waiting.append(delivery)
            delivery.lane = lane
            self._waiting += 1
            self._in_ready += not lane.busy
            self.blocked_bytes += len(delivery.body)

    def take(self, most: int) -> list[Delivery]:
        """Heads of lanes, which turn busy. An undecodable delivery is taken alone."""
        taken: list[Delivery] = []
        while self._ready and len(taken) < most:
            lane = self._ready[0]
            waiting = lane.waiting
            if type(waiting[0].payload) is Junk:
                if taken:
                    break
                most = 1
            self._ready.popleft()
            self._in_ready -= len(waiting)
            lane.busy = True
            taken.append(waiting.popleft())
            while len(taken) < most and waiting and type(waiting[0].payload) is not Junk:
                taken.append(waiting.popleft())
        self._count_out(taken)
        return taken

    def put_back(self, lane: Lane, deliveries: Sequence[Delivery]) -> None:
        """Return taken deliveries to the head of their busy lane."""
        lane.waiting.extendleft(reversed(deliveries))
        self._waiting += len(deliveries)
        self.blocked_bytes += sum(len(delivery.body) for delivery in deliveries)

    def unblock(self, lane: Lane) -> None:
        lane.busy = False
        if lane.waiting:
            self._ready.append(lane)
            self._in_ready += len(lane.waiting)
        else:
            del self._lanes[lane.key]

    def take_all(self) -> list[Delivery]:
        """Empty the lanes that are not busy."""
        return self.empty(list(self._ready))

    def forget(self, lost: Sequence[Delivery]) -> list[Delivery]:
        # Somebody else may be running the key now, so nothing more of it may run here.
        lanes = dict.fromkeys(each.lane for each in lost if each.lane is not None)
        return [delivery for delivery in self.empty(lanes) if not delivery.lost]

    def empty(self, lanes: Iterable[Lane]) -> list[Delivery]:
        removed: list[Delivery] = []
        were_ready = False
        for lane in lanes:
            if lane.waiting and not lane.busy:
                were_ready = True
                self._in_ready -= len(lane.waiting)
                del self._lanes[lane.key]
            removed += lane.waiting
            lane.waiting.clear()
        if were_ready:
            self._ready = deque(lane for lane in self._ready if lane.waiting)
        self._count_out(removed)
        return removed

    def _count_out(self, deliveries: list[Delivery]) -> None:
        self._waiting -= len(deliveries)
        for delivery in deliveries:
            self.blocked_bytes -= len(delivery.body)

    def _key(self, delivery: Delivery) -> Hashable:
        if self._key_of is None:
            return delivery.key
        if type(delivery.payload) is not Junk:
            try:
                key = self._key_of(delivery.payload)
                hash(key)
            except Exception as error:
                frame = extract_tb(error.__traceback__)[-1]
                what = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                delivery.payload = Junk(DecodeError(f"the key function raised {what}"))
            else:
                return key
        # With no key to go by, it holds nobody up.
        return object()
