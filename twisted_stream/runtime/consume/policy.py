"""What a handler's result means for its message. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from twisted_stream.declaration.options import OnError
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError, DecodeError
from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.outcome import ACK, DISCARD, DROP, FAIL_FAST, RETRY, Outcome
from twisted_stream.plumbing.logs import describe, printable


@dataclass(frozen=True, slots=True)
class Undecodable:
    """Stands in for the payload of a body that does not decode."""

    error: DecodeError


Result = Outcome | BaseException | Undecodable
Results = Result | Sequence[Result]
"""Of one call: one for all its deliveries, or one each."""


class Step(Enum):
    """What is done with a delivery."""

    ACCEPT = auto()
    RETRY = auto()
    """Have the broker deliver it, or a copy, again."""
    RERUN = auto()
    """Keep it, and run it again here."""
    DEAD_LETTER = auto()
    """Copy it to the dead-letter target, then accept it."""
    REJECT = auto()
    """Leave it to the broker's policy."""
    FORGET = auto()
    """The broker has taken it back already."""
    HALT = auto()
    """Stop the service, and leave it unsettled."""


class Verdict(NamedTuple):
    step: Step
    outcome: Outcome
    """As hooks and metrics see it."""


@dataclass(frozen=True)
class Policy:
    """A subscriber's options, fitted to what its source can do."""

    capabilities: Capabilities
    max_attempts: int | None
    ordered: bool
    at_most_once: bool
    drop: Step
    on_error: OnError
    on_decode_error: OnError

    @classmethod
    def of(cls, subscriber: Subscriber, capabilities: Capabilities) -> "Policy":
        """Raises ``ConfigError`` for an option that this source cannot honour."""
        _check(subscriber, capabilities)
        options = subscriber.options
        cap = options["max_attempts"]
        if cap is None and capabilities.ordered:
            # An ordered group retries in place, where the broker's redrive cannot see it.
            cap = capabilities.redrive_after
        target = options["dead_letter"] or capabilities.redrive_target
        drop = Step.ACCEPT if target is DISCARD else Step.DEAD_LETTER if target else Step.REJECT
        return cls(
            capabilities,
            cap,
            capabilities.ordered or bool(options["ordered"]),
            capabilities.at_most_once,
            drop,
            options["on_error"],
            options["on_decode_error"] or (DROP if drop is Step.DEAD_LETTER else None),
        )

    def decide(
        self, result: Result, delivery: Delivery, backoff: Callable[[int], float]
    ) -> Verdict:
        if isinstance(result, Outcome):
            outcome: OnError = result
        else:
            outcome = self.on_decode_error if isinstance(result, Undecodable) else self.on_error
        if outcome is FAIL_FAST:
            return Verdict(Step.HALT, RETRY)
        if outcome == ACK:
            return Verdict(Step.ACCEPT, ACK)
        if outcome is None or outcome.kind == "retry":
            is_last = self.max_attempts is not None and delivery.attempt >= self.max_attempts
            outcome = DROP if is_last else outcome or Outcome("retry", backoff(delivery.attempt))
        if self.at_most_once:
            return Verdict(Step.ACCEPT, outcome)
        if delivery.lost:
            return Verdict(Step.FORGET, outcome)
        if outcome.kind == "drop":
            return Verdict(self.drop, outcome)
        return Verdict(Step.RERUN if self.ordered else Step.RETRY, outcome)


def reason(result: Result) -> str:
    """Why a message was dropped, for its dead letter."""
    if isinstance(result, Undecodable):
        text = f"undecodable: {result.error}"
    elif isinstance(result, Outcome):
        text = "dropped by the handler" if result.kind == "drop" else "out of attempts"
    else:
        text = describe(result)
    return printable(text[:300])


def _check(subscriber: Subscriber, source: Capabilities) -> None:
    options = subscriber.options
    cap = options["max_attempts"]
    if source.at_most_once and (cap is not None or options["dead_letter"] is not None):
        raise ConfigError(
            "max_attempts and dead_letter have no effect on an at-most-once source; "
            "set them to None"
        )
    if source.ordered and callable(options["ordered"]):
        raise ConfigError("a FIFO queue is ordered by its groups; remove the key function")
    if cap is None:
        return
    if not (source.rejects or source.redrive_target or options["dead_letter"]):
        raise ConfigError(
            f"max_attempts={cap} would delete messages, since the queue has no redrive policy; "
            "set dead_letter to a queue, or to DISCARD to allow it"
        )
    in_place = source.ordered or options["ordered"]
    if source.redrive_after is not None and cap > source.redrive_after and not in_place:
        raise ConfigError(
            f"max_attempts={cap} is above the queue's maxReceiveCount={source.redrive_after}, "
            "which would take the message first; lower the one or raise the other"
        )
