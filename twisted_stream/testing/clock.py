"""A clock that runs one timer at a time, and a process's view of it."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any

from twisted.internet.base import DelayedCall
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.internet.task import Clock
from zope.interface import implementer

from twisted_stream.plumbing.waiting import Linger

EPOCH = 1_000_000_000
"""Not zero, which AMQP reads as "no timestamp"."""
ROUNDING = 1e-5
LONG_BATCH_WAIT = 1
MAX_TURNS = 50_000


class Runaway(Exception):
    """Work keeps making more work, with no time passing."""


class SteppedClock(Clock):
    """Time moves only when asked, and stops at every timer on its way.

    A timer that only waits for a batch to fill runs early, as soon as nothing else can.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rightNow = float(EPOCH)
        self.depth = 0
        """How many timers are running: more than one while an inline thread blocks."""
        self.turns_left = MAX_TURNS
        self.after_turn: Callable[[], None] = lambda: None
        # Clock sorts all its calls at every callLater, which a thousand parked retries would feel.
        self._heap: list[tuple[float, int, DelayedCall]] = []
        self._order = count()
        self._pending: dict[DelayedCall, None] = {}
        self._lingers: dict[DelayedCall, None] = {}

    def callLater(
        self, delay: float, callable: Callable[..., object], *args: object, **kw: object
    ) -> IDelayedCall:
        call = DelayedCall(
            self.rightNow + delay, callable, args, kw, self.forget, self._push, self.seconds
        )
        self._pending[call] = None
        self._push(call)
        if 0 < delay < LONG_BATCH_WAIT and isinstance(getattr(callable, "__self__", None), Linger):
            self._lingers[call] = None
        return call

    def getDelayedCalls(self) -> list[IDelayedCall]:
        return [*self._pending]

    def advance(self, amount: float) -> None:
        end = self.rightNow + amount
        self.run_until(lambda: False, end)
        self._move_to(end)

    def run_until(self, done: Callable[[], object], end: float = math.inf) -> None:
        """Run timers in order until ``done()``, or until none is due by ``end``."""
        while not done() and (call := self._next(end)):
            self.turns_left -= 1
            if self.turns_left < 0:
                raise Runaway(
                    "the app is never idle, though no time passes; "
                    "do its handlers publish to each other in a circle?"
                )
            self.forget(call)
            call.called = 1
            self.depth += 1
            try:
                call.func(*call.args, **call.kw)
            finally:
                self.depth -= 1
            if not self.depth:
                self.after_turn()

    def _next(self, end: float) -> DelayedCall | None:
        heap = self._heap
        while heap and (heap[0][2] not in self._pending or heap[0][2].getTime() > heap[0][0]):
            call = heappop(heap)[2]
            if call in self._pending:
                # Or a later reset to a time before this one would not be reported.
                call.activate_delay()
                self._push(call)
        if not heap:
            return None
        due, _, call = heap[0]
        if due > self.rightNow and self._lingers:
            return min(self._lingers, key=DelayedCall.getTime)
        if due > max(end, self.rightNow) + ROUNDING:
            return None
        self._move_to(due)
        return call

    def _move_to(self, moment: float) -> None:
        if moment > self.rightNow:
            self.rightNow = moment
            self.turns_left = max(self.turns_left, MAX_TURNS)

    def _push(self, call: DelayedCall) -> None:
        heappush(self._heap, (call.getTime(), next(self._order), call))

    def forget(self, call: Any) -> None:
        self._pending.pop(call, None)
        self._lingers.pop(call, None)


@implementer(IReactorTime)
class ProcessClock:
    """The reactor of one run of a service. Once killed, none of its timers fires."""

    def __init__(self, clock: SteppedClock) -> None:
        self._clock = clock
        self._calls: list[IDelayedCall] = []
        self._prune_at = 100
        self._killed = False

    def seconds(self) -> float:
        return self._clock.rightNow

    def callLater(
        self, delay: float, callable: Callable[..., object], *args: object, **kw: object
    ) -> IDelayedCall:
        call = self._clock.callLater(delay, callable, *args, **kw)
        self._calls.append(call)
        if self._killed:
            self.kill()
        elif len(self._calls) > self._prune_at:
            self._calls = self.getDelayedCalls()
            self._prune_at = 100 + 2 * len(self._calls)
        return call

    def getDelayedCalls(self) -> list[IDelayedCall]:
        return [call for call in self._calls if call.active()]

    def kill(self) -> None:
        self._killed = True
        # Forgotten rather than cancelled, so that their owners can still cancel them.
        while self._calls:
            self._clock.forget(self._calls.pop())
