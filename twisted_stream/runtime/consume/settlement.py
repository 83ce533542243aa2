"""Ending a delivery, with a broker's primitives."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.python.failure import Failure

from twisted_stream.backoff import Backoff
from twisted_stream.errors import AccessDenied, NotFound, StreamError
from twisted_stream.headers import CRASHES
from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.outcome import ACK
from twisted_stream.plumbing.values import seconds
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.copies import Copier, due_at
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.policy import Policy, Result, Step, error_in, reason
from twisted_stream.runtime.consume.reporting import Reporter
from twisted_stream.runtime.consume.suspicion import Record
from twisted_stream.runtime.parts import ServiceParts

SHORT_WAIT = 1
"""A wait of this many seconds or fewer is not worth a trip through the broker's delays."""
ESCAPE_TIMEOUT = 5
"""Handlers wait for such copies, and in a RabbitMQ alarm only handlers free the broker."""

Settling = tuple[Step, Deferred[Step] | None]
"""The step and, if it is slow, a Deferred for how it ends: ``ACCEPT``, ``RERUN`` or ``FORGET``."""

_ACCEPTED: Settling = (Step.ACCEPT, None)


class Settler:
    """Carries out the policy's verdicts. Nothing else settles a delivery."""

    def __init__(
        self,
        parts: ServiceParts,
        binding: Binding,
        source: Capabilities,
        parking: Parking,
        reporter: Reporter,
        on_halt: Callable[[Exception], None],
    ) -> None:
        self.reporter = reporter
        self.hands_back = False
        """Whether retries have gone back to the broker, and so raised its counts."""
        self.dead_letter_error: Exception | None = None
        """Why the latest dead letter could not be sent, until one has been."""
        self._parts = parts
        self._now = parts.reactor.seconds
        self._binding = binding
        self._parking = parking
        self._retrier = parking.retrier
        self._stats = reporter.stats
        self._on_halt = on_halt
        self.adapt(source)

    def adapt(self, source: Capabilities) -> None:
        self.policy = Policy.of(self._binding.subscriber.options, source)
        self.copier = Copier(self._parts, self._binding, source, self.reporter.log)

    def settle(self, delivery: Delivery, result: Result) -> Settling:
        """Decide what the result means, report it, and do it."""
        if result is ACK and not self.reporter.watched:
            self._stats.acked += 1
            delivery.accept()
            return _ACCEPTED
        step, outcome = verdict = self.policy.decide(result, delivery, self.backoff)
        self.reporter.decided(delivery, result, verdict)
        done = None
        if step is Step.ACCEPT:
            delivery.accept()
        elif step is Step.REJECT:
            delivery.reject()
        elif step is Step.FORGET:
            delivery.retry(0)
        elif step is Step.HAND_BACK:
            self.hands_back = True
            delivery.retry(outcome.delay)
        elif step is Step.DEAD_LETTER:
            done = self._park(delivery, self._dead_letter(delivery, reason(result)))
        elif step is Step.HALT:
            halt = StreamError(
                f"subscriber {self._binding.name} is set to FAIL_FAST: {reason(result)}"
            )
            halt.__cause__ = error_in(result)
            self._on_halt(halt)
        else:
            cost = int(outcome.kind == "retry")
            done = self._come_again(delivery, outcome.delay, cost, Record(), step is Step.COPY)
        return step, done

    def hand_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return deliveries that have no result, at the least cost to them."""
        for delivery in deliveries:
            # A return would be held against these, or would forget attempts and a wait.
            is_fragile = delivery.is_worn() or delivery.header(CRASHES) is not None
            if is_fragile and self.can_escape and not delivery.lost:
                escaped = self.escape(delivery, Record.of(delivery), 0)
                escaped.addCallback(self._release_if_kept, delivery)
            else:
                self._release(delivery)

    def postpone(self, delivery: Delivery) -> Deferred[Step] | None:
        """If an arrival is not yet due, have it wait for the rest of its time."""
        wait = due_at(delivery) - self._now()
        if wait <= 0 or not self.policy.copies:
            return None
        return self._come_again(delivery, wait, 0, Record.of(delivery), by_copy=True)

    def expire(self, delivery: Delivery) -> None:
        self.reporter.expired(delivery)
        delivery.expire()

    @property
    def can_escape(self) -> bool:
        return self.policy.copies and self.copier.can_requeue()

    def escape(self, delivery: Delivery, record: Record, delay: float) -> Deferred[Step]:
        """Replace a delivery by a copy that the broker holds nothing against."""

        async def work() -> Step:
            # Under a cap, returns that may have been a neighbour's fault cost no attempts.
            attempts = (
                delivery.copied_attempts() if self.policy.max_attempts else delivery.attempt - 1
            )
            due = max(self._now() + delay, due_at(delivery))
            delayed = bool(delay) and self.copier.can_requeue(delayed=True)
            copied = await self.copier.requeue(
                delivery, attempts, record, due, delayed=delayed, timeout=ESCAPE_TIMEOUT
            )
            return Step.ACCEPT if copied else Step.RERUN

        delivery.on_settled = None
        return self._park(delivery, work())

    def backoff(self, attempt: int) -> float:
        backoff = self._binding.subscriber.options["backoff"]
        if not isinstance(backoff, Backoff):
            try:
                return seconds("backoff", backoff(attempt))
            except Exception:
                text = "{subscriber}: its backoff failed, so the default applies"
                self.reporter.log.error(text, Failure())
                backoff = Backoff()
        return backoff(attempt, self._parts.random.random())

    def _park(self, delivery: Delivery, work: Coroutine[Any, Any, Step]) -> Deferred[Step]:
        def finish(step: Step) -> None:
            if step is Step.ACCEPT:
                delivery.accept()
            elif step is Step.FORGET:
                self._release(delivery)
            else:
                delivery.on_settled = None

        return self._parking.park(delivery, work, finish, self.reporter)

    def _release(self, delivery: Delivery) -> None:
        delivery.on_settled = None
        source, wait = self.policy.source, delivery.due - self._now()
        # Where it is we who keep the order, a hidden message would be overtaken.
        if wait > SHORT_WAIT and source.delays and source.ordered == self.policy.ordered:
            delivery.retry(wait)
        # An ordered subscription releases only as it stops, and its close keeps the order.
        elif not (self.policy.ordered and source.release_reorders):
            delivery.release()
        else:
            delivery.leave()

    def _release_if_kept(self, step: Step, delivery: Delivery) -> None:
        if step is Step.RERUN:
            self._release(delivery)

    def _come_again(
        self, delivery: Delivery, delay: float, cost: int, record: Record, by_copy: bool
    ) -> Deferred[Step]:
        delivery.due = due = self._now() + delay
        attempts = delivery.attempt - 1 + cost

        async def requeue(*, delayed: bool) -> bool:
            return await self.copier.requeue(delivery, attempts, record, due, delayed=delayed)

        async def work() -> Step:
            if by_copy and delay > SHORT_WAIT and await requeue(delayed=True):
                return Step.ACCEPT
            # A stop cuts a wait short to hand the message back, which at most once cannot be done.
            if (delay > SHORT_WAIT or not by_copy) and not self.policy.source.at_most_once:
                await self._retrier.pause(due - self._now())
            elif delay:
                await deferLater(self._parts.reactor, delay)
            if by_copy and await requeue(delayed=False):
                return Step.ACCEPT
            if by_copy:
                # Or a handler that always asks for a retry would keep the reactor to itself.
                await self._retrier.pause(0)
            delivery.reruns += cost
            return Step.RERUN

        return self._park(delivery, work())

    async def _dead_letter(self, delivery: Delivery, why: str) -> Step:
        policy, route = self.policy, self.copier.dead_route
        assert route is not None
        # In an order, its followers would come along with it, and be moved too.
        has_redrive = policy.source.redrive_after and not (
            self._binding.dead_letter or policy.ordered
        )

        def refused(error: Exception) -> None:
            self.reporter.log.error(
                '{subscriber}: could not dead-letter to "{target}", '
                "so the message stays in its queue: {error}",
                target=route.address.name,
                error=str(error),
            )
            if has_redrive and isinstance(error, AccessDenied | NotFound):
                # The broker will move it by itself, in a few more deliveries.
                delivery.due = self._now() + SHORT_WAIT + self._retrier.delay(delivery.attempt)
                self.hands_back = True
                raise error
            self.dead_letter_error = error

        try:
            await self._retrier.run(
                lambda: self.copier.dead_letter(delivery, why), refused, StreamError
            )
        except StreamError:
            return Step.FORGET
        self.dead_letter_error = None
        return Step.ACCEPT
