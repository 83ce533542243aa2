"""Telling of what happens to deliveries: the log, the counters, observers and hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.logger import Logger
from twisted.python.failure import Failure

from twisted_stream.context import Handled
from twisted_stream.errors import Ignored, Quarantined, Unavailable
from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.interfaces.delivery import ReceivedMessage
from twisted_stream.plumbing.logs import FaultLog, describe, printable
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.policy import (
    IN_PLACE,
    Held,
    Policy,
    Result,
    Step,
    Unrun,
    Verdict,
    error_in,
    is_undecodable,
    reason,
)
from twisted_stream.runtime.destinations import Route
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.tasks import ASYNCIO_ADVICE, needs_asyncio

AGE_SAMPLE_INTERVAL = 0.01

_NAMESPACE = "twisted_stream.runtime"


class Reporter:
    """Reports on one subscriber. It decides nothing."""

    def __init__(
        self,
        parts: ServiceParts,
        binding: Binding,
        source: Capabilities,
        running_hooks: set[Deferred[Any]],
        on_hook_ended: Callable[[], None],
    ) -> None:
        options = binding.subscriber.options
        self.stats = parts.stats[binding.name]
        self._at_most_once = source.at_most_once
        self._now = parts.reactor.seconds
        self._binding = binding
        self._on_reactor = not (options["asyncio"] or options["threads"])
        self.log = FaultLog(
            _NAMESPACE, parts.reactor, subscriber=binding.name, source=binding.source.address.name
        )
        self._on_hook_ended = on_hook_ended
        self._observers = parts.observers
        self._after_settle = options["after_settle"]
        self.watched = bool(self._observers or self._after_settle)
        """If not, an ack needs only to be counted."""
        self._running_hooks = running_hooks
        self._next_age_sample = 0.0

    def announce(self, policy: Policy, dead_route: Route | None) -> None:
        source = policy.source
        target = "deleted"
        if policy.drop is Step.DEAD_LETTER and dead_route is not None:
            name = dead_route.address.name
            target = f'to "{name if self._binding.dead_letter else name.rpartition("/")[2]}"'
            target += f" (redrive after {source.redrive_after})" if source.redrive_after else ""
        elif policy.drop is Step.REJECT and source.rejects and not source.at_most_once:
            target = "rejected, for the broker's dead-letter policy"
        Logger(_NAMESPACE).info(
            '{subscriber}: reading "{source}"; max_attempts: {max_attempts}; dropped: {target}',
            subscriber=self._binding.name,
            source=self._binding.source.address.name,
            max_attempts=policy.max_attempts or "no cap",
            target=target,
        )
        if policy.retries_in_place:
            self.log.warn("{subscriber}: " + IN_PLACE)

    def cancelled(self, calls: int, unhandled: int) -> None:
        if self._at_most_once and unhandled:
            self.log.error(
                "{subscriber}: shutdown_timeout has passed, so {count} messages that were "
                "received at most once are lost",
                count=unhandled,
            )
        elif calls:
            self.log.warn(
                "{subscriber}: {count} handler calls outlasted shutdown_timeout; "
                "their messages stay in the queue",
                count=calls,
            )

    def arrived(self, delivery: Delivery) -> None:
        if self.stats.ages is not None and (now := self._now()) >= self._next_age_sample:
            self._next_age_sample = now + AGE_SAMPLE_INTERVAL
            if (sent_at := delivery.sent_at) is not None:
                self.stats.ages.add(max(0, now - sent_at))

    def failed(self, delivery: Delivery, failure: Failure) -> None:
        self.stats.errors += 1
        advice = f" ({ASYNCIO_ADVICE})" if self._on_reactor and needs_asyncio(failure.value) else ""
        self.log.error(
            "{subscriber}: attempt {attempt} at message {message_id} failed: {error}" + advice,
            failure,
            error=describe(failure.value),
            **_fields(delivery),
        )

    def isolated(self, delivery: Delivery) -> None:
        self.stats.isolated += 1
        self._warn(
            delivery, "message {message_id} keeps coming back with no outcome, so it runs alone"
        )

    def expired(self, delivery: Delivery) -> None:
        self.stats.expired += 1
        self.log.info("{subscriber}: message {message_id} has expired", **_fields(delivery))

    def decided(self, delivery: Delivery, result: Result, verdict: Verdict) -> None:
        step, outcome = verdict
        if isinstance(result, Held):
            return
        if isinstance(result, Unrun) and isinstance(result.error, Ignored):
            text = "{subscriber}: message {message_id} is ignored: {why}"
            self.log.info(text, why=printable(result.error), **_fields(delivery))
        elif is_undecodable(result):
            self.stats.undecodable += 1
            text = "{subscriber}: message {message_id} does not decode: {error}"
            self.log.error(text, error=printable(error_in(result)), **_fields(delivery))
        elif isinstance(result, Unrun) and not isinstance(result.error, Quarantined):
            self.failed(delivery, Failure(result.error))
        if step is Step.HALT:
            return
        if outcome.kind == "ack":
            self.stats.acked += 1
        elif outcome.kind == "retry":
            self.stats.retried += 1
        elif outcome.kind == "defer":
            self.stats.deferred += 1
        else:
            self.stats.dropped += 1
        if self._at_most_once and outcome.kind != "ack":
            text = "{outcome} has no effect at most once; message {message_id} is gone"
            self._warn(delivery, text, outcome=outcome.kind)
        elif outcome.kind == "drop" and step is not Step.FORGET:
            text = "dropping message {message_id} at attempt {attempt}: {reason}"
            self._warn(delivery, text, reason=reason(result))
        if not self.watched:
            return
        handled = Handled(
            self._binding.name,
            self._binding.source.address,
            ReceivedMessage(delivery),
            None if isinstance(delivery.payload, Unrun) else delivery.payload,
            delivery.attempt,
            outcome,
            error_in(result),
        )
        for observe in self._observers:
            observe(handled)
        if self._after_settle:
            delivery.on_settled = partial(self._run_hooks, delivery, handled)

    def silence(self) -> None:
        self.watched = False

    def _warn(self, delivery: Delivery, text: str, **fields: Any) -> None:
        self.log.warn("{subscriber}: " + text, **fields, **_fields(delivery))

    def _run_hooks(self, delivery: Delivery, handled: Handled) -> None:
        delivery.on_settled = None
        handled.settle_error = delivery.settle_error
        if delivery.lost and handled.settle_error is None:
            handled.settle_error = Unavailable("the broker had taken the message back")
        for hook in self._after_settle if self.watched else ():
            running: Deferred[Any] = maybeDeferred(hook, handled)
            running.addErrback(partial(self.log.error, "{subscriber}: an after_settle hook failed"))
            if not running.called or running.paused:
                self._running_hooks.add(running)
                running.addBoth(self._hook_ended, running)

    def _hook_ended(self, result: object, running: Deferred[Any]) -> None:
        self._running_hooks.discard(running)
        self._on_hook_ended()


def _fields(delivery: Delivery) -> dict[str, Any]:
    return {"message_id": printable(delivery.id or "(no id)"), "attempt": delivery.attempt}
