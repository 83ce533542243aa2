"""A clock for durations, which a step of the system's time does not move."""

import threading
import time
from collections.abc import Callable
from typing import Any

from twisted.internet.interfaces import IDelayedCall, IReactorThreads, IReactorTime
from zope.interface import implementer

STEP = 0.25
"""The least change that counts as a step, and how often one is looked for."""


@implementer(IReactorTime)
class SteadyClock:
    """Twisted's timers follow the wall clock, so a step back holds each up by as much.

    Those that are set here are put right, between ``start`` and ``stop``. After a step forward
    they fire early once, and ``seconds`` tells how much time has really passed. A reactor with no
    threads, such as a ``Clock``, is taken at its word.
    """

    def __init__(self, reactor: Any) -> None:
        self._reactor = reactor
        self._is_real = IReactorThreads.providedBy(reactor)
        self._stopped = threading.Event()
        self.seconds: Callable[[], float] = time.monotonic if self._is_real else reactor.seconds

    def callLater(
        self, delay: float, callable: Callable[..., Any], *args: object, **kwargs: object
    ) -> IDelayedCall:
        call = self._reactor.callLater(delay, callable, *args, **kwargs)
        call.steady_due = self.seconds() + delay
        return call  # type: ignore[no-any-return]

    def getDelayedCalls(self) -> list[Any]:
        return [call for call in self._reactor.getDelayedCalls() if hasattr(call, "steady_due")]

    def start(self) -> None:
        if self._is_real:
            # A thread, since a timer would be held up with the rest.
            threading.Thread(
                target=self._watch, args=[self._offset()], name="steady-clock", daemon=True
            ).start()

    def stop(self) -> None:
        self._stopped.set()

    def _offset(self) -> float:
        return float(self._reactor.seconds() - self.seconds())

    def _watch(self, known: float) -> None:
        while not self._stopped.wait(STEP):
            if abs((offset := self._offset()) - known) > STEP:
                known = offset
                self._reactor.callFromThread(self._put_right)

    def _put_right(self) -> None:
        for call in self.getDelayedCalls():
            call.reset(max(0, call.steady_due - self.seconds()))
