"""One queue: what it holds, in which order, and whose turn it is."""

from collections import deque
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Protocol

from twisted_stream.embedded.amqp.faults import Faults
from twisted_stream.embedded.amqp.sections import selectable, with_failure_counted
from twisted_stream.embedded.amqp.selector import Selector


@dataclass(slots=True)
class Entry:
    """A message in a queue. Its rank outlives a delivery, so it comes back to its old place."""

    number: int
    encoded: bytes
    rank: float = 0


class Consumer(Protocol):
    """What a queue deals its messages to."""

    def has_credit(self) -> bool: ...

    def deliver(self, entry: Entry) -> None: ...

    def finish_drain(self) -> None:
        """Hear that the queue has nothing more to give for now."""


def selects(selector: Selector | None, encoded: bytes) -> bool:
    return selector is None or selector.matches(selectable(encoded))


class Queue:
    """A named queue, or the queue behind one subscription to the topic `address`."""

    def __init__(self, address: str, faults: Faults) -> None:
        self.address = address
        self.consumers: dict[Consumer, Selector | None] = {}
        self._faults = faults
        self._turns: deque[Consumer] = deque()
        self._counter = count()
        self._held: dict[int, Entry] = {}
        self._waiting: dict[int, Entry] = {}
        # A heap for each selector, so that no consumer scans past what it does not want.
        # An entry taken through one heap is skipped when it surfaces in another.
        self._heaps: dict[Selector | None, list[tuple[float, int]]] = {None: []}

    def contents(self) -> list[bytes]:
        return [entry.encoded for entry in self._held.values()]

    def hold(self, encoded: bytes) -> Entry:
        """Store a message, which is not delivered until it is passed to `enqueue`."""
        entry = Entry(next(self._counter), encoded)
        self._held[entry.number] = entry
        return entry

    def enqueue(self, entry: Entry) -> None:
        shuffler = self._faults.shufflers.get(self.address)
        entry.rank = shuffler.random() if shuffler else next(self._counter)
        self._offer(entry)

    def give_back(self, entry: Entry, *, failed: bool) -> None:
        if failed:
            entry.encoded = with_failure_counted(entry.encoded)
        self._offer(entry)

    def remove(self, entry: Entry) -> None:
        del self._held[entry.number]

    def rerank(self) -> None:
        for heap in self._heaps.values():
            heap.clear()
        for entry in list(self._waiting.values()):
            self.enqueue(entry)

    def attach(self, consumer: Consumer, selector: Selector | None) -> None:
        self.consumers[consumer] = selector
        self._turns.append(consumer)
        if selector is not None:
            self._index(selector)

    def detach(self, consumer: Consumer) -> None:
        self._turns.remove(consumer)
        if (selector := self.consumers.pop(consumer)) is not None:
            del self._heaps[selector]

    def dispatch(self) -> None:
        """Deal waiting messages round the consumers until none can take another."""
        passes = 0
        while self._waiting and passes < len(self._turns):
            consumer = self._turns[0]
            self._turns.rotate(-1)
            entry = self._take(self.consumers[consumer]) if consumer.has_credit() else None
            if entry is None:
                passes += 1
                continue
            passes = 0
            if self._faults.duplicates.fires(self.address):
                twin = self.hold(entry.encoded)
                twin.rank = entry.rank
                self._offer(twin)
            consumer.deliver(entry)
        for consumer in self._turns:
            consumer.finish_drain()

    def _offer(self, entry: Entry) -> None:
        self._waiting[entry.number] = entry
        for selector, heap in self._heaps.items():
            if len(heap) > 2 * len(self._waiting) + 100:
                self._index(selector)
            elif selects(selector, entry.encoded):
                heappush(heap, (entry.rank, entry.number))

    def _index(self, selector: Selector | None) -> None:
        heap = [(e.rank, e.number) for e in self._waiting.values() if selects(selector, e.encoded)]
        heapify(heap)
        self._heaps[selector] = heap

    def _take(self, selector: Selector | None) -> Entry | None:
        heap = self._heaps[selector]
        while heap:
            if entry := self._waiting.pop(heappop(heap)[1], None):
                return entry
        return None
