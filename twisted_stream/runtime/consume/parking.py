"""Deliveries that are held for a wait or a copy, outside the slots and the credit."""

from collections.abc import Callable, Coroutine, Iterable
from random import Random
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, DeferredList
from twisted.python.failure import Failure

from twisted_stream.interfaces import Delivery
from twisted_stream.plumbing.retrying import Retrier
from twisted_stream.runtime.consume.policy import Step
from twisted_stream.runtime.consume.reporting import Reporter


class Parking:
    """Runs the work that each parked delivery waits for, and counts what is held."""

    def __init__(
        self,
        reactor: Any,
        random: Random,
        on_unparked: Callable[[], None],
    ) -> None:
        self.retrier = Retrier(reactor, random)
        """For the work's waits, which a stop cuts short."""
        self.count = self.bytes = 0
        self._on_unparked = on_unparked
        self._parked: dict[Delivery, Deferred[Step]] = {}

    def park(
        self,
        delivery: Delivery,
        work: Coroutine[Any, Any, Step],
        finish: Callable[[Step], None],
        reporter: Reporter,
    ) -> Deferred[Step]:
        """``finish`` gets the work's result, or ``FORGET`` if it fails or is given up."""

        def failed(failure: Failure) -> Step:
            if not failure.check(CancelledError):
                reporter.log.error("{subscriber}: could not settle a message", failure)
            return Step.FORGET

        def unpark(step: Step) -> Step:
            del self._parked[delivery]
            reporter.stats.parked -= 1
            self.count -= 1
            self.bytes -= size
            finish(step)
            self._on_unparked()
            return step

        parked = self._parked[delivery] = Deferred.fromCoroutine(work)
        size = len(delivery.body) + delivery.opened_size
        reporter.stats.parked += 1
        self.count += 1
        self.bytes += size
        return parked.addErrback(failed).addCallback(unpark)

    def give_up(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            if delivery in self._parked:
                self._parked[delivery].cancel()

    def emptied(self) -> Deferred[Any]:
        """Fires when all that is parked now has left. Cancelling gives it up."""
        return DeferredList(list(self._parked.values()))
