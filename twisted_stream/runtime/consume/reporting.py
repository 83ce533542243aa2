"""Telling of what happens to deliveries: the log, the counters, observers and hooks."""

from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, DeferredList, maybeDeferred
from twisted.python.failure import Failure

from twisted_stream.context import Handled
from twisted_stream.errors import Unavailable
from twisted_stream.interfaces import Delivery
from twisted_stream.interfaces.delivery import ReceivedMessage
from twisted_stream.outcome import Outcome
from twisted_stream.plumbing.logs import FaultLog, describe, printable
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.policy import Result, Undecodable
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.stats import Stats
from twisted_stream.runtime.tasks import ASYNCIO_ADVICE, needs_asyncio

AGE_SAMPLE_INTERVAL = 0.01


class Reporter:
    """Reports on one subscriber. It decides nothing."""

    def __init__(self, parts: ServiceParts, binding: Binding, stats: Stats, log: FaultLog) -> None:
        options = binding.subscriber.options
        self.stats = stats
        self._now = parts.reactor.seconds
        self._binding = binding
        self._on_reactor = not (options["asyncio"] or options["threads"])
        self._log = log
        self._observers = parts.observers
        self._after_settle = options["after_settle"]
        self.watched = bool(self._observers or self._after_settle)
        """If not, an ack needs only to be counted."""
        self._running_hooks: set[Deferred[Any]] = set()
        self._next_age_sample = 0.0

    def arrived(self, delivery: Delivery) -> None:
        if self.stats.ages is not None and (now := self._now()) >= self._next_age_sample:
            self._next_age_sample = now + AGE_SAMPLE_INTERVAL
            if (sent_at := delivery.sent_at) is not None:
                self.stats.ages.add(max(0, now - sent_at))

    def failed(self, delivery: Delivery, failure: Failure) -> None:
        self.stats.errors += 1
        advice = f" ({ASYNCIO_ADVICE})" if self._on_reactor and needs_asyncio(failure.value) else ""
        self._log.error(
            "{subscriber}: attempt {attempt} at message {message_id} failed: {error}" + advice,
            failure,
            error=describe(failure.value),
            **_fields(delivery),
        )

    def undecodable(self, delivery: Delivery, result: Undecodable) -> None:
        self.stats.undecodable += 1
        self._log.error(
            "{subscriber}: message {message_id} does not decode: {error}",
            error=printable(result.error),
            **_fields(delivery),
        )

    def warn(self, delivery: Delivery, text: str, **fields: Any) -> None:
        self._log.warn("{subscriber}: " + text, **fields, **_fields(delivery))

    def decided(self, delivery: Delivery, result: Result, outcome: Outcome) -> None:
        if outcome.kind == "ack":
            self.stats.acked += 1
        elif outcome.kind == "drop":
            self.stats.dropped += 1
        else:
            self.stats.retried += 1
        if not self.watched:
            return
        handled = Handled(
            self._binding.name,
            self._binding.source.address,
            ReceivedMessage(delivery),
            None if isinstance(delivery.payload, Undecodable) else delivery.payload,
            delivery.attempt,
            outcome,
            error_in(result),
        )
        for observe in self._observers:
            observe(handled)
        if self._after_settle:
            delivery.on_settled = partial(self._run_hooks, delivery, handled)

    def hooks_ended(self) -> Deferred[Any]:
        return DeferredList(list(self._running_hooks))

    def silence(self) -> None:
        self.watched = False

    def _run_hooks(self, delivery: Delivery, handled: Handled) -> None:
        delivery.on_settled = None
        handled.settle_error = delivery.settle_error
        if delivery.lost and handled.settle_error is None:
            handled.settle_error = Unavailable("the broker had taken the message back")
        for hook in self._after_settle if self.watched else ():
            running: Deferred[Any] = maybeDeferred(hook, handled)
            self._running_hooks.add(running)
            running.addBoth(self._hook_ended, running)

    def _hook_ended(self, result: object, running: Deferred[Any]) -> None:
        self._running_hooks.discard(running)
        if isinstance(result, Failure):
            self._log.error("{subscriber}: an after_settle hook failed", result)


def error_in(result: Result) -> BaseException | None:
    if isinstance(result, Outcome):
        return None
    return result.error if isinstance(result, Undecodable) else result


def _fields(delivery: Delivery) -> dict[str, Any]:
    return {"message_id": printable(delivery.id or "(no id)"), "attempt": delivery.attempt}
