"""Deciding which of the deliveries in line may start now."""

from collections.abc import Callable, Iterator
from typing import Any

from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.interfaces import Delivery
from twisted_stream.plumbing.waiting import Linger
from twisted_stream.runtime.consume.dispatch import Dispatcher
from twisted_stream.runtime.consume.ordering import KeyedLine, Line

TURN = 0.02
"""Handlers that never wait give the reactor a turn this often, for acks and heartbeats."""


class Admission:
    """Lets a delivery, or a full batch, out of the line for each free slot."""

    def __init__(
        self,
        reactor: Any,
        subscriber: Subscriber,
        batch_wait: float,
        line: Line | KeyedLine,
        dispatcher: Dispatcher,
        on_due: Callable[[], None],
    ) -> None:
        self.open = False
        self._now = reactor.seconds
        self._slots = subscriber.slots
        self._batched = subscriber.batched
        self._size = subscriber.batch_size
        self._batch_wait = batch_wait
        self._line = line
        self._running = dispatcher.running
        self._on_due = on_due
        self._hurried = self._batch_is_due = False
        self._batch_timer = Linger(reactor, self._batch_waited)
        self._next_turn = dispatcher.next_turn

    @property
    def vacancies(self) -> int:
        """How many more deliveries the idle slots could start."""
        free = (self._slots - len(self._running)) * self._size - self._line.runnable
        return free if free > 0 else 0

    def admitted(self) -> Iterator[list[Delivery]]:
        """What each next call gets. The caller starts one before it asks for another."""
        if self._next_turn.is_set:
            return
        take = self._take_batch if self._batched else self._line.take
        now, running, slots, size = self._now, self._running, self._slots, self._size
        turn_ends = now() + TURN
        while len(running) < slots and self.open and (taken := take(size)):
            yield taken
            if now() > turn_ends:
                self._next_turn.ensure(0)
                break
        if self._batched and self.open and not self._batch_is_due and self._line.runnable:
            self._batch_timer.ensure(self._batch_wait)

    def hurry(self) -> None:
        """From now on, wait for no batch to fill."""
        self._hurried = True

    def close(self) -> None:
        self.open = False
        self._batch_timer.cancel()
        self._next_turn.cancel()

    def _take_batch(self, size: int) -> list[Delivery]:
        if self._line.runnable < size and not (self._batch_is_due or self._hurried):
            return []
        self._batch_is_due = False
        self._batch_timer.cancel()
        return self._line.take(size)

    def _batch_waited(self) -> None:
        self._batch_is_due = True
        self._on_due()
