"""Small tools for waiting on a reactor."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

from twisted.internet.defer import Deferred, FirstError, gatherResults
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

T = TypeVar("T")


class Latch(Generic[T]):
    """A result that comes once, for any number of waiters, each of which may cancel alone.

    ``on_deserted`` is called when the last waiter cancels.
    """

    def __init__(self, on_deserted: Callable[[], object] = lambda: None) -> None:
        self.is_set = False
        self._on_deserted = on_deserted
        self._result: Any = None
        self._waiters: dict[Deferred[T], None] = {}

    def wait(self) -> Deferred[T]:
        waiter: Deferred[T] = Deferred(self._leave)
        if self.is_set:
            waiter.callback(self._result)
        else:
            self._waiters[waiter] = None
        return waiter

    def set(self, result: T | Exception | Failure) -> None:
        """An exception or a failure fails the waiters. Only the first call counts."""
        if self.is_set:
            return
        self.is_set = True
        self._result = Failure(result) if isinstance(result, Exception) else result
        for waiter in list(self._waiters):
            if waiter in self._waiters:
                del self._waiters[waiter]
                waiter.callback(self._result)

    def _leave(self, waiter: Deferred[T]) -> None:
        del self._waiters[waiter]
        if not (self._waiters or self.is_set):
            self._on_deserted()


class Timer:
    """One delayed call of ``action``, which can be set and cleared freely."""

    def __init__(self, reactor: Any, action: Callable[[], object]) -> None:
        self._reactor = reactor
        self._action = action
        self._call: IDelayedCall | None = None

    @property
    def is_set(self) -> bool:
        return self._call is not None

    def ensure(self, delay: float) -> None:
        """Run after ``delay``, unless a run is already on its way."""
        if self._call is None:
            self._call = self._reactor.callLater(delay, self._fire)

    def reset(self, delay: float) -> None:
        self.cancel()
        self.ensure(delay)

    def cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()
            self._call = None

    def _fire(self) -> None:
        self._call = None
        self._action()


class Linger(Timer):
    """A timer that only waits for a batch to fill, so that it is always safe to fire early."""


def within(reactor: Any, seconds: float, work: Deferred[T]) -> Deferred[bool]:
    """Fires with whether ``work`` ended in time. Late work is cancelled and not waited for."""
    result: Deferred[bool] = Deferred(lambda _: give_up())

    def give_up() -> None:
        timer.cancel()
        work.cancel()

    def expire() -> None:
        work.cancel()
        result.callback(False)

    def ended(outcome: object) -> None:
        if timer.is_set:
            timer.cancel()
            result.callback(outcome if isinstance(outcome, Failure) else True)

    timer = Timer(reactor, expire)
    timer.ensure(max(0, seconds))
    work.addBoth(ended)
    return result


def together(steps: Iterable[Coroutine[Any, Any, None]]) -> Deferred[Any]:
    """Run side by side. The first failure is the result, and cancels the others."""
    running = [Deferred.fromCoroutine(step) for step in steps]

    def failed(failure: Failure) -> Failure:
        for step in running:
            step.cancel()
        return failure.value.subFailure if isinstance(failure.value, FirstError) else failure

    return gatherResults(running, consumeErrors=True).addErrback(failed)
