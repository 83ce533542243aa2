"""Trying again, with backoff."""

import math
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any, TypeVar

from twisted.internet.defer import Deferred, fail

from twisted_stream.backoff import Backoff
from twisted_stream.errors import ServiceStopped, Unavailable
from twisted_stream.plumbing.waiting import Latch, Timer, within

T = TypeVar("T")

RECOVERY = Backoff(0.25, 15, jitter=0.5)
"""The pace at which connections, links, pollers and failed copies try again."""


class Retrier:
    """Repeats one owner's work through an outage, until that owner stops."""

    def __init__(self, reactor: Any, random: Random, backoff: Backoff = RECOVERY) -> None:
        self._reactor = reactor
        self._random = random
        self._backoff = backoff
        self._work: dict[Deferred[Any], None] = {}
        self._hurried: Latch[None] = Latch()
        self._stopped = False

    def delay(self, failures: int) -> float:
        """How long to wait after that many failures in a row."""
        return self._backoff(failures, self._random.random())

    def pause(self, seconds: float) -> Deferred[bool]:
        """Wait. Fires with whether ``hurry`` cut the wait short."""
        return within(self._reactor, seconds, self._hurried.wait())

    def run(
        self,
        attempt: Callable[[], Awaitable[T]],
        on_error: Callable[[Exception], None] = lambda error: None,
        passing: type[Exception] = Unavailable,
        *,
        again: bool = False,
        tries: float = math.inf,
    ) -> Deferred[T]:
        """Repeat ``attempt`` while it fails with ``passing``. Can be cancelled.

        ``on_error`` hears of each such failure, and may raise to give up. With ``again`` the
        first try waits too, so that a link which keeps dying cannot spin.
        """

        async def repeat() -> T:
            failures = int(again)
            if again:
                await self.pause(self.delay(failures))
            while True:
                try:
                    return await attempt()
                except passing as error:
                    failures += 1
                    on_error(error)
                    if failures >= tries or await self.pause(self.delay(failures)):
                        raise

        def ended(result: Any) -> Any:
            del self._work[work]
            return result

        if self._stopped:
            return fail(ServiceStopped("the broker has stopped"))
        work = Deferred.fromCoroutine(repeat())
        self._work[work] = None
        return work.addBoth(ended)

    def hurry(self) -> None:
        """Wait no more: tries under way may finish, and a failure is final."""
        self._hurried.set(None)

    def stop(self) -> None:
        """Cancel all work, and refuse more."""
        self._stopped = True
        for work in list(self._work):
            work.cancel()


class RetryTimer(Timer):
    """Runs ``action`` again after each failure, for work that is driven by events, not a loop."""

    def __init__(
        self,
        reactor: Any,
        random: Random,
        action: Callable[[], object],
        backoff: Backoff = RECOVERY,
    ) -> None:
        super().__init__(reactor, action)
        self.failures = 0
        """How many there have been in a row."""
        self._random = random
        self._backoff = backoff

    def failed(self) -> None:
        """Run after a longer delay than the last. Failures during one wait count once."""
        if not self.is_set:
            self.failures += 1
            self.ensure(self._backoff(self.failures, self._random.random()))

    def succeeded(self) -> None:
        self.failures = 0
