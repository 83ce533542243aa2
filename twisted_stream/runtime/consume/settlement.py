"""Ending a delivery, with a broker's primitives."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from twisted_stream.backoff import Backoff
from twisted_stream.errors import AccessDenied, NotFound, StreamError
from twisted_stream.headers import (
    DEAD_ATTEMPTS,
    DEAD_REASON,
    DEAD_SOURCE,
    RETRY_COUNT,
    TOPIC_SOURCE,
)
from twisted_stream.interfaces import Delivery, Outgoing
from twisted_stream.outcome import ACK
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.values import seconds
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.policy import Policy, Result, Step, Undecodable, reason
from twisted_stream.runtime.consume.reporting import Reporter, error_in
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.parts import ServiceParts

Settling = tuple[Step, Deferred[bool] | None]
"""The step, and where it takes time, a Deferred that fires with whether it was carried out."""

_ACCEPTED: Settling = (Step.ACCEPT, None)


class Settler:
    """Carries out the policy's verdicts. Nothing else settles a delivery."""

    def __init__(
        self,
        parts: ServiceParts,
        binding: Binding,
        policy: Policy,
        parking: Parking,
        reporter: Reporter,
        log: FaultLog,
        on_halt: Callable[[Exception], None],
    ) -> None:
        self.copy_error: Exception | None = None
        """Why the latest dead letter could not be sent, until one has been."""
        self._parts = parts
        self._binding = binding
        self._policy = policy
        self._source = source = policy.capabilities
        self._parking = parking
        self._retrier = parking.retrier
        self._reporter = reporter
        self._stats = reporter.stats
        self._log = log
        self._on_halt = on_halt
        home, route_to = binding.source.broker, parts.destinations.route_to
        self._retry_route = (
            route_to(Place(source.copy_target, home)) if source.copy_target else None
        )
        target = binding.dead_letter or (
            source.redrive_target and Place(source.redrive_target, home)
        )
        self._dead_route = route_to(target) if target and policy.drop is Step.DEAD_LETTER else None

    def settle(self, delivery: Delivery, result: Result) -> Settling:
        """Decide what the result means, report it, and do it."""
        reporter = self._reporter
        if result is ACK and not reporter.watched:
            self._stats.acked += 1
            delivery.accept()
            return _ACCEPTED
        if isinstance(result, Undecodable):
            reporter.undecodable(delivery, result)
        step, outcome = self._policy.decide(result, delivery, self._backoff)
        if step is Step.HALT:
            halt = StreamError(
                f"subscriber {self._binding.name} is set to FAIL_FAST: {reason(result)}"
            )
            halt.__cause__ = error_in(result)
            self._on_halt(halt)
            return step, None
        reporter.decided(delivery, result, outcome)
        if self._policy.at_most_once and outcome.kind != "ack":
            text = "{outcome} has no effect at most once; message {message_id} is gone"
            reporter.warn(delivery, text, outcome=outcome.kind)
        elif outcome.kind == "drop" and step is not Step.FORGET:
            text = "dropping message {message_id} at attempt {attempt}: {reason}"
            reporter.warn(delivery, text, reason=reason(result))

        done = None
        if step is Step.ACCEPT:
            delivery.accept()
        elif step is Step.REJECT:
            delivery.reject()
        elif step is Step.FORGET:
            delivery.retry(0)
        elif step is Step.DEAD_LETTER:
            done = self._park(delivery, self._dead_letter(delivery, reason(result)))
        elif step is Step.RERUN:
            delivery.reruns += 1
            delivery.on_settled = None
            done = self._parking.park(delivery, self._wait(outcome.delay))
        elif self._source.delays:
            delivery.retry(outcome.delay)
        else:
            done = self._park(delivery, self._retry(delivery, outcome.delay))
        return step, done

    def hand_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return deliveries that have no result."""
        for delivery in deliveries:
            if self._retry_route is not None and not delivery.lost and delivery.is_worn():
                self._park(delivery, self._release_by_copy(delivery))
            else:
                self._release(delivery)

    def rescue(self, deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
        """Replace with copies those that a few more crashes would lose. Returns the others."""
        if self._retry_route is None:
            return deliveries
        endangered = dict.fromkeys(each for each in deliveries if each.is_worn())
        self.hand_back(endangered)
        return [each for each in deliveries if each not in endangered]

    def describe_drops(self) -> str:
        if self._dead_route is not None:
            name = self._dead_route.address.name
            name = name if self._binding.dead_letter else name.rpartition("/")[2]
            after = self._source.redrive_after
            return f'to "{name}"' + (f" (redrive after {after})" if after else "")
        if (
            self._source.rejects
            and self._policy.drop is Step.REJECT
            and not self._policy.at_most_once
        ):
            return "rejected, for the broker's dead-letter policy"
        return "deleted"

    def _backoff(self, attempt: int) -> float:
        backoff = self._binding.subscriber.options["backoff"]
        if not isinstance(backoff, Backoff):
            try:
                return seconds("backoff", backoff(attempt))
            except Exception:
                self._log.error(
                    "{subscriber}: its backoff failed, so the default applies", Failure()
                )
                backoff = Backoff()
        return backoff(attempt, self._parts.random.random())

    def _park(self, delivery: Delivery, work: Coroutine[Any, Any, bool]) -> Deferred[bool]:
        return self._parking.park(delivery, work, self._release)

    def _release(self, delivery: Delivery) -> None:
        delivery.on_settled = None
        # An ordered subscription releases only as it stops, so its close is not far off.
        if not (self._policy.ordered and self._source.release_reorders):
            delivery.release()

    async def _wait(self, delay: float) -> bool:
        await self._retrier.pause(delay)
        return True

    async def _retry(self, delivery: Delivery, delay: float) -> bool:
        if delay:
            await self._retrier.pause(delay)
        by_copy = not delivery.retry_is_counted() or delivery.is_worn()
        if delivery.lost or not (by_copy and await self._requeue(delivery, failed=True)):
            delivery.retry(0)
        return True

    async def _release_by_copy(self, delivery: Delivery) -> bool:
        if not await self._requeue(delivery, failed=False):
            delivery.release()
        return True

    async def _requeue(self, delivery: Delivery, *, failed: bool) -> bool:
        """Replace a message with a copy that carries its count. Returns whether that worked."""
        route = self._retry_route
        if route is None:
            return False

        def send() -> Deferred[None]:
            copy = Outgoing.copy_of(delivery, shed=frozenset())
            copy.headers = {**(copy.headers or {}), RETRY_COUNT: str(delivery.attempt - 1 + failed)}
            return self._parts.confirms.send(route, copy)

        def refused(error: Exception) -> None:
            if isinstance(error, AccessDenied):
                self._retry_route = None
                self._log.warn(
                    "{subscriber}: retry copies are not permitted ({error}), so messages are "
                    "handed back instead: a classic queue will not count their attempts, and a "
                    "quorum queue will apply its delivery limit",
                    error=str(error),
                )
                raise error
            self._log.warn("{subscriber}: a retry copy failed: {error}", error=str(error))
            if not delivery.is_worn():
                raise error

        try:
            await self._retrier.run(send, refused, StreamError)
        except StreamError:
            return False
        delivery.accept()
        return True

    async def _dead_letter(self, delivery: Delivery, why: str) -> bool:
        route = self._dead_route
        assert route is not None
        # A redrive must reach this subscription alone, so a topic is never named as if a queue.
        source = self._source.copy_target or self._binding.source.address

        def send() -> Deferred[None]:
            copy = Outgoing.copy_of(delivery)
            copy.optional_headers = {
                DEAD_SOURCE: TOPIC_SOURCE + source.name if source.is_topic else source.name,
                DEAD_REASON: why,
                DEAD_ATTEMPTS: str(delivery.attempt),
            }
            if delivery.stable_id is not None:
                copy.default_dedup_id = f"dead:{delivery.stable_id}"
            return self._parts.confirms.send(route, copy)

        def is_left_to_redrive(error: Exception) -> bool:
            return isinstance(error, AccessDenied | NotFound) and not self._binding.dead_letter

        def refused(error: Exception) -> None:
            self._log.error(
                '{subscriber}: could not dead-letter to "{target}", '
                "so the message stays in its queue: {error}",
                target=route.address.name,
                error=str(error),
            )
            if is_left_to_redrive(error):
                raise error
            self.copy_error = error

        try:
            await self._retrier.run(send, refused, StreamError)
        except StreamError as error:
            if is_left_to_redrive(error):
                delivery.on_settled = None
                delivery.retry(self._retrier.delay(delivery.attempt))
            else:
                self._release(delivery)
            return False
        self.copy_error = None
        delivery.accept()
        return True
