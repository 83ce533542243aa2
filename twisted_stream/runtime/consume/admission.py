"""Deciding which of the deliveries in line may start now."""

from collections.abc import Callable, Iterator
from typing import Any

from twisted_stream.interfaces import Delivery
from twisted_stream.plumbing.waiting import Linger, Timer
from twisted_stream.runtime.consume.dispatch import Dispatcher
from twisted_stream.runtime.consume.handlers import Handlers
from twisted_stream.runtime.consume.ordering import KeyedLine, Line
from twisted_stream.runtime.consume.policy import Unrun

TURN = 0.02
"""Handlers that never wait give the reactor a turn this often, for acks and heartbeats."""
LOOKAHEAD = 1
"""A message is fetched this many seconds before a rate will let it run."""


class Admission:
    """Lets a delivery or a batch out of the line for each free slot, if rate and breaker agree."""

    def __init__(
        self,
        reactor: Any,
        handlers: Handlers,
        batch_wait: float,
        line: Line | KeyedLine,
        dispatcher: Dispatcher,
        on_due: Callable[[], None],
    ) -> None:
        subscriber = handlers.lead.binding.subscriber
        self.open = False
        self.fills_batches = True
        self.gates = None if handlers.is_shared else handlers.lead.gates
        self._now = reactor.seconds
        self._slots = subscriber.slots
        self._batched = subscriber.batched
        self._size = subscriber.batch_size
        self._batch_wait = batch_wait
        self._line = line
        self._take = self._take_when_due if self._batched or self.gates else line.take
        self._running = dispatcher.running
        self._on_due = on_due
        self._batch_is_due = False
        self._probed: set[int] = set()
        self._batch_timer = Linger(reactor, self._batch_waited)
        self._lookahead = Timer(reactor, on_due)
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
        take, now, running, slots, size = (
            self._take,
            self._now,
            self._running,
            self._slots,
            self._size,
        )
        turn_ends = now() + TURN
        while len(running) < slots and self.open and (taken := take(size)):
            yield taken
            if now() > turn_ends:
                self._next_turn.ensure(0)
                break
        if self._batched and self.open and not self._batch_is_due and self._line.runnable:
            self._batch_timer.ensure(self._batch_wait)

    def narrowed(self, window: int, held: int) -> int:
        """The window, less what would only wait here for the rate or the breaker."""
        assert self.gates is not None
        waiting, limiter = self._line.runnable, self.gates.limiter
        if self.gates.cause:
            # The failure may belong to the messages in hand, so once each is tried, fetch another.
            window = min(window, held + (len(self._probed) >= waiting and not self._running))
        if limiter is not None:
            wait = limiter.wait() - LOOKAHEAD
            if wait > 0 and self.open:
                self._lookahead.ensure(max(wait, 0.001))
            ahead = 0 if wait > 0 else limiter.per_second * self._size
            window = min(window, held - waiting + ahead)
        return window

    def close(self) -> None:
        self.open = False
        for timer in (self._batch_timer, self._lookahead, self._next_turn):
            timer.cancel()
        if self.gates is not None:
            self.gates.leave(self._on_due)

    def _take_when_due(self, size: int) -> list[Delivery]:
        is_probe = self.gates is not None and self.gates.cause is not None
        size = 1 if is_probe else size
        if self._line.runnable < (size if self.fills_batches and not self._batch_is_due else 1):
            return []
        if self.gates is not None and not self.gates.admit(self._on_due):
            return []
        self._batch_is_due = False
        self._batch_timer.cancel()
        taken = self._line.take(size)
        if self.gates is not None and type(taken[0].payload) is Unrun:
            self.gates.refund()
        elif is_probe:
            self._probed.add(id(taken[0]))
        elif self._probed:
            self._probed.clear()
        return taken

    def _batch_waited(self) -> None:
        self._batch_is_due = True
        self._on_due()
