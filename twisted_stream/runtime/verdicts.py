"""From a handler's result to a settled delivery: deciding, logging, counting, reporting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.python.failure import Failure

from twisted_stream.context import Handled
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import StreamError
from twisted_stream.interfaces import Address, Delivery
from twisted_stream.outcome import Outcome
from twisted_stream.plumbing.logs import FaultLog, describe, printable
from twisted_stream.runtime.policy import Junk, Policy, Result, reason
from twisted_stream.runtime.settlement import Settler
from twisted_stream.runtime.stats import Stats
from twisted_stream.runtime.tasks import ASYNCIO_ADVICE, needs_asyncio


class Verdicts:
    def __init__(
        self,
        subscriber: Subscriber,
        source: Address,
        policy: Policy,
        settler: Settler,
        at_most_once: bool,
        stats: Stats,
        log: FaultLog,
        observers: Sequence[Callable[[Handled], None]],
        fail_fast: Callable[[Exception], None],
    ) -> None:
        self._name = subscriber.name
        self._on_reactor = not (subscriber.asyncio or subscriber.threads)
        self._source = source
        self._policy = policy
        self._settler = settler
        self._at_most_once = at_most_once
        self._stats = stats
        self._log = log
        self._observers = observers
        self._after_settle = subscriber.after_settle
        self._fail_fast = fail_fast
        self.watched = bool(observers or subscriber.after_settle)
        """If not, an ack may skip all of this."""
        self.running_hooks: set[Deferred[Any]] = set()

    def log_failure(self, failure: Failure, delivery: Delivery) -> None:
        self._stats.errors += 1
        advice = f" ({ASYNCIO_ADVICE})" if self._on_reactor and needs_asyncio(failure.value) else ""
        self._log.error(
            "{subscriber}: attempt {attempt} at message {message_id} failed: {error}" + advice,
            failure,
            error=describe(failure.value),
            **_fields(delivery),
        )

    def decide(self, delivery: Delivery, result: Result) -> Outcome | None:
        """The final outcome of this attempt, or ``None`` to leave the delivery unsettled."""
        error: BaseException | None = None
        if isinstance(result, Junk):
            error = result.error
            self._stats.undecodable += 1
            self._log.error(
                "{subscriber}: message {message_id} does not decode: {error}",
                error=printable(result.error),
                **_fields(delivery),
            )
        elif isinstance(result, BaseException):
            error = result
        is_ack = isinstance(result, Outcome) and result.kind == "ack"
        verdict = self._policy.decide(result, 0 if is_ack else delivery.attempt)
        if not isinstance(verdict, Outcome):
            stop = StreamError(f"subscriber {self._name} is set to FAIL_FAST: {reason(result)}")
            stop.__cause__ = error
            self._fail_fast(stop)
            return None
        if verdict.kind == "ack":
            self._stats.acked += 1
        elif verdict.kind == "retry":
            self._stats.retried += 1
        else:
            self._stats.dropped += 1
        if self.watched:
            self._report(delivery, verdict, error)
        return verdict

    def settle(self, delivery: Delivery, verdict: Outcome, result: Result) -> Deferred[bool] | None:
        """A drop that takes time returns a Deferred that says whether the message is gone."""
        if verdict.kind == "ack":
            delivery.accept()
        elif self._at_most_once:
            self._log.warn(
                "{subscriber}: {outcome} has no effect at most once; message {message_id} is gone",
                outcome=verdict.kind,
                **_fields(delivery),
            )
            delivery.accept()
        elif verdict.kind == "retry" or delivery.lost:
            self._settler.retry(delivery, 0 if delivery.lost else verdict.delay)
        else:
            why = reason(result)
            self._log.warn(
                "{subscriber}: dropping message {message_id} at attempt {attempt}: {reason}",
                reason=why,
                **_fields(delivery),
            )
            return self._settler.drop(delivery, why)
        return None

    def _report(self, delivery: Delivery, verdict: Outcome, error: BaseException | None) -> None:
        payload = None if isinstance(delivery.payload, Junk) else delivery.payload
        handled = Handled(
            self._name, self._source, delivery, payload, delivery.attempt, verdict, error
        )
        for observe in self._observers:
            observe(handled)
        if self._after_settle:
            delivery.on_settled = partial(self._run_hooks, delivery, handled)

    def _run_hooks(self, delivery: Delivery, handled: Handled) -> None:
        delivery.on_settled = None
        for hook in self._after_settle:
            running: Deferred[Any] = maybeDeferred(hook, handled)
            self.running_hooks.add(running)
            running.addBoth(self._hook_ended, running)

    def _hook_ended(self, result: object, running: Deferred[Any]) -> None:
        self.running_hooks.discard(running)
        if isinstance(result, Failure):
            self._log.error("{subscriber}: an after_settle hook failed", result)


def _fields(delivery: Delivery) -> dict[str, Any]:
    return {"message_id": printable(delivery.id or "(no id)"), "attempt": delivery.attempt}
