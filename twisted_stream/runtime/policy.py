"""What a handler's result means for its message. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from twisted_stream.declaration.subscriber import OnError, Subscriber
from twisted_stream.errors import ConfigError, DecodeError
from twisted_stream.interfaces import Capabilities
from twisted_stream.outcome import DISCARD, DROP, Directive, Outcome
from twisted_stream.plumbing.logs import describe, printable


@dataclass(frozen=True, slots=True)
class Junk:
    """Stands in for the payload of a body that does not decode."""

    error: DecodeError


Result = Outcome | BaseException | Junk
Verdict = Outcome | Literal[Directive.FAIL_FAST]


@dataclass(frozen=True)
class Policy:
    max_attempts: int | None
    keeps_dead_letters: bool
    on_error: OnError
    on_decode_error: OnError
    backoff: Callable[[int], float]

    @classmethod
    def of(
        cls, subscriber: Subscriber, can: Capabilities, backoff: Callable[[int], float]
    ) -> "Policy":
        """Raises ``ConfigError`` for an option that this source cannot honour."""
        _check(subscriber, can)
        cap = subscriber.max_attempts
        if cap is None and can.ordered:
            # An ordered group retries in place, where the broker's redrive cannot see it.
            cap = can.redrive_after
        target = subscriber.dead_letter or can.redrive_target
        keeps = target is not None and target is not DISCARD
        return cls(cap, keeps, subscriber.on_error, subscriber.on_decode_error, backoff)

    def decide(self, result: Result, attempt: int) -> Verdict:
        verdict: Verdict | None
        if isinstance(result, Outcome):
            verdict = result
        elif isinstance(result, Junk):
            verdict = self.on_decode_error or (DROP if self.keeps_dead_letters else None)
        else:
            verdict = self.on_error
        retries = verdict is None or (isinstance(verdict, Outcome) and verdict.kind == "retry")
        if retries and self.max_attempts is not None and attempt >= self.max_attempts:
            return DROP
        return verdict or Outcome("retry", self.backoff(attempt))


def reason(result: Result) -> str:
    """Why a message was dropped, for its dead letter."""
    if isinstance(result, Junk):
        text = f"undecodable: {result.error}"
    elif isinstance(result, Outcome):
        text = "dropped by the handler" if result.kind == "drop" else "out of attempts"
    else:
        text = describe(result)
    return printable(text[:300])


def _check(subscriber: Subscriber, can: Capabilities) -> None:
    cap = subscriber.max_attempts
    if can.at_most_once and (cap is not None or subscriber.dead_letter is not None):
        raise ConfigError(
            "max_attempts and dead_letter have no effect on an at-most-once source; "
            "set them to None"
        )
    if can.ordered and callable(subscriber.ordered):
        raise ConfigError("a FIFO queue is ordered by its groups; remove the key function")
    if cap is None:
        return
    if not (can.rejects or can.redrive_target or subscriber.dead_letter):
        raise ConfigError(
            f"max_attempts={cap} would delete messages, since the queue has no redrive policy; "
            "set dead_letter to a queue, or to DISCARD to allow it"
        )
    in_place = can.ordered or subscriber.ordered
    if can.redrive_after is not None and cap > can.redrive_after and not in_place:
        raise ConfigError(
            f"max_attempts={cap} is above the queue's maxReceiveCount={can.redrive_after}, "
            "which would take the message first; lower the one or raise the other"
        )
