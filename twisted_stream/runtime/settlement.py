"""Carrying out a verdict with a broker's primitives: waiting, copying, settling."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.python.failure import Failure

from twisted_stream.errors import AccessDenied, NotFound, StreamError
from twisted_stream.headers import DEAD_ATTEMPTS, DEAD_REASON, DEAD_SOURCE, RETRY_COUNT
from twisted_stream.interfaces import Capabilities, Delivery, Outgoing
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import RECOVERY
from twisted_stream.plumbing.waiting import Latch, within
from twisted_stream.runtime.outbox import Outbox
from twisted_stream.runtime.routing import Route


@dataclass(frozen=True)
class Targets:
    """Where one subscription's copies go."""

    source_name: str
    retry: Route | None
    dead_letter: Route | None
    dead_letter_is_redrive: bool
    discard: bool


class Settler:
    """Settles deliveries. One that must first wait, or be copied, is *parked* meanwhile."""

    def __init__(
        self,
        reactor: Any,
        random: Random,
        outbox: Outbox,
        can: Capabilities,
        targets: Targets,
        log: FaultLog,
        on_unparked: Callable[[], None],
    ) -> None:
        self._reactor = reactor
        self._random = random
        self._outbox = outbox
        self._can = can
        self._targets = targets
        self._retry_route = targets.retry
        self._log = log
        self._on_unparked = on_unparked
        self._stopping: Latch[None] = Latch()
        self.parked: dict[Delivery, Deferred[Any]] = {}
        self.parked_bytes = 0
        self.copy_error: Exception | None = None
        """Why the latest dead letter could not be sent, until one has been."""

    def retry(self, delivery: Delivery, delay: float) -> None:
        if self._can.delays:
            delivery.retry(delay)
        elif delay or self._retries_by_copy(delivery):
            self._park(delivery, self._retry(delivery, delay))
        else:
            delivery.retry(0)

    def drop(self, delivery: Delivery, reason: str) -> Deferred[bool] | None:
        """Where that takes time, the Deferred says whether the message is gone."""
        route = self._targets.dead_letter
        if route is not None:
            return self._park(delivery, self._dead_letter(delivery, route, reason))
        if self._targets.discard:
            delivery.accept()
        else:
            delivery.reject()
        return None

    def release(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            if self._retry_route is not None and not delivery.lost and delivery.near_broker_limit():
                self._park(delivery, self._release_by_copy(delivery))
            else:
                self._release(delivery)

    def rescue(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """Replace with copies those that a few more crashes would lose. Returns the others."""
        if self._retry_route is None:
            return deliveries
        endangered = dict.fromkeys(each for each in deliveries if each.near_broker_limit())
        self.release(endangered)
        return [each for each in deliveries if each not in endangered] if endangered else deliveries

    def wait_in_place(self, delivery: Delivery, delay: float) -> Deferred[bool]:
        """Count a delivery as parked for ``delay``, or until it is lost or the service stops."""

        async def wait() -> bool:
            await self._pause(delay)
            return True

        return self._park(delivery, wait(), settles=False)

    def hurry(self) -> None:
        """The service is stopping: cut every wait short, from now on too."""
        self._stopping.set(None)

    def give_up(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            if delivery in self.parked:
                self.parked[delivery].cancel()

    def _release(self, delivery: Delivery) -> None:
        delivery.on_settled = None
        # An ordered subscription releases only as it stops, so its close is not far off.
        if not (self._can.ordered and self._can.release_reorders):
            delivery.release()

    def _park(
        self, delivery: Delivery, work: Coroutine[Any, Any, bool], *, settles: bool = True
    ) -> Deferred[bool]:
        def failed(failure: Failure) -> bool:
            if not failure.check(CancelledError):
                self._log.error("{subscriber}: could not settle a message", failure)
            if settles:
                self._release(delivery)
            return False

        def unpark(result: bool) -> bool:
            del self.parked[delivery]
            self.parked_bytes -= len(delivery.body)
            self._on_unparked()
            return result

        parked = self.parked[delivery] = Deferred.fromCoroutine(work)
        self.parked_bytes += len(delivery.body)
        return parked.addErrback(failed).addCallback(unpark)

    def _pause(self, delay: float) -> Deferred[bool]:
        """Fires with whether the service is stopping."""
        return within(self._reactor, delay, self._stopping.wait())

    def _retries_by_copy(self, delivery: Delivery) -> bool:
        return (
            self._retry_route is not None
            and not delivery.lost
            and (not delivery.retry_is_counted() or delivery.near_broker_limit())
        )

    async def _retry(self, delivery: Delivery, delay: float) -> bool:
        if delay:
            await self._pause(delay)
        if not (self._retries_by_copy(delivery) and await self._requeue(delivery, failed=True)):
            delivery.retry(0)
        return True

    async def _release_by_copy(self, delivery: Delivery) -> bool:
        if not await self._requeue(delivery, failed=False):
            delivery.release()
        return True

    async def _requeue(self, delivery: Delivery, *, failed: bool) -> bool:
        """Replace a message with a copy that carries its count. Returns whether that worked."""
        failures = 0
        while (route := self._retry_route) is not None:
            copy = Outgoing.copy_of(delivery, shed=frozenset())
            copy.headers = {**(copy.headers or {}), RETRY_COUNT: str(delivery.attempt - 1 + failed)}
            try:
                await self._outbox.send(route, copy)
            except AccessDenied as error:
                self._retry_route = None
                self._log.warn(
                    "{subscriber}: retry copies are not permitted ({error}), so messages are "
                    "handed back instead: a classic queue will not count their attempts, and a "
                    "quorum queue will apply its delivery limit",
                    error=str(error),
                )
            except StreamError as error:
                self._log.warn("{subscriber}: a retry copy failed: {error}", error=str(error))
                failures += 1
                if not delivery.near_broker_limit() or await self._back_off(failures):
                    break
            else:
                delivery.accept()
                return True
        return False

    async def _dead_letter(self, delivery: Delivery, route: Route, reason: str) -> bool:
        failures = 0
        while True:
            try:
                await self._outbox.send(route, self._dead_copy(delivery, reason))
            except StreamError as error:
                failures += 1
                self._log.error(
                    '{subscriber}: could not dead-letter to "{target}", '
                    "so the message stays in its queue: {error}",
                    target=route.address.name,
                    error=str(error),
                )
                barred = isinstance(error, AccessDenied | NotFound)
                if barred and self._targets.dead_letter_is_redrive:
                    delivery.on_settled = None
                    delivery.retry(RECOVERY(delivery.attempt, self._random.random()))
                    return False
                self.copy_error = error
                if await self._back_off(failures):
                    self._release(delivery)
                    return False
            else:
                self.copy_error = None
                delivery.accept()
                return True

    def _back_off(self, failures: int) -> Deferred[bool]:
        return self._pause(RECOVERY(failures, self._random.random()))

    def _dead_copy(self, delivery: Delivery, reason: str) -> Outgoing:
        copy = Outgoing.copy_of(delivery)
        copy.optional_headers = {
            DEAD_SOURCE: self._targets.source_name,
            DEAD_REASON: reason,
            DEAD_ATTEMPTS: str(delivery.attempt),
        }
        if delivery.stable_id is not None:
            copy.default_dedup_id = f"dead:{delivery.stable_id}"
        return copy
