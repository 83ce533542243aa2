"""What a handler's result means for its message. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from twisted.python.failure import Failure

from twisted_stream.declaration.options import OnError, Options
from twisted_stream.errors import ConfigError, DecodeError, Ignored, Quarantined
from twisted_stream.headers import CRASHES
from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.outcome import ACK, BROKER, DISCARD, DROP, FAIL_FAST, RETRY, Outcome
from twisted_stream.plumbing.logs import describe, printable

COUNTED_DELIVERIES = 5
"""Under a cap, how many deliveries the broker is left to count. Artemis's own limit is ten."""
IN_PLACE = (
    "no route is known to reach this subscription alone, so its retries wait in this process, "
    "and a restart cuts their delays short"
)


@dataclass(frozen=True, slots=True)
class Unrun:
    """Stands in for the payload of a delivery that the handler will not get, and says why."""

    error: BaseException


@dataclass(frozen=True, slots=True)
class Excused:
    """A failure while the breaker is open, which costs no attempt."""

    error: BaseException


@dataclass(frozen=True, slots=True)
class Held:
    """No call was made: a rate or a breaker asks for this wait, on a shared subscription."""

    delay: float


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Failed(Outcome):
    """Among a batch's outcomes, an item that raised alone. Middleware sees it as a retry."""

    failure: Failure


Result = Outcome | BaseException | Unrun | Excused | Held
Results = Result | Sequence[Result]
"""Of one call: one for all its deliveries, or one each."""


class Step(Enum):
    """What is done with a delivery."""

    ACCEPT = auto()
    HAND_BACK = auto()
    """As failed, for the broker to count and deliver again."""
    COPY = auto()
    """Put a copy in its queue, then accept it. Failing that, ``RERUN``."""
    RERUN = auto()
    """Keep it, and run it again here."""
    DEAD_LETTER = auto()
    """Copy it to the dead-letter target, then accept it."""
    REJECT = auto()
    """Leave it to the broker's policy."""
    FORGET = auto()
    """The broker has it back, and its result does not count."""
    HALT = auto()
    """Stop the service, and leave it unsettled."""


class Verdict(NamedTuple):
    step: Step
    outcome: Outcome
    """As hooks and metrics see it."""


@dataclass(frozen=True)
class Policy:
    """A subscriber's options, fitted to what its source can do."""

    source: Capabilities
    max_attempts: int | None
    ordered: bool
    drop: Step
    on_error: OnError
    on_decode_error: OnError

    @classmethod
    def of(cls, options: Options, source: Capabilities) -> "Policy":
        """Raises ``ConfigError`` for options that this source cannot honour safely."""
        ordered = source.ordered or bool(options["ordered"])
        _check_fit(options, source, ordered)
        _check_discards(options, source, ordered)
        cap = options["max_attempts"]
        # The broker cannot count retries made in place or by copy, so we keep to its limit.
        if cap is None and ordered:
            cap = source.redrive_after
        if cap is None and source.rejects and source.keeps_rejected and not source.at_most_once:
            cap = None if source.delivery_limit is None else source.delivery_limit + 1
        target = options["dead_letter"] or source.redrive_target
        if target is DISCARD:
            drop = Step.ACCEPT
        else:
            is_copied = target is not None and not (target is BROKER and source.rejects)
            drop = Step.DEAD_LETTER if is_copied else Step.REJECT
        keeps = target is not None and target is not DISCARD
        on_decode_error = options["on_decode_error"] or (DROP if keeps else None)
        return cls(source, cap, ordered, drop, options["on_error"], on_decode_error)

    @property
    def copies(self) -> bool:
        """Whether a copy may take a message's place. It would lose its place in an order."""
        return self.source.copy_target is not None and not self.ordered

    @property
    def retries_in_place(self) -> bool:
        """Whether it must, though no order asks for it."""
        source = self.source
        return not (self.copies or self.ordered or source.delays or source.at_most_once)

    def decide(
        self, result: Result, delivery: Delivery, backoff: Callable[[int], float]
    ) -> Verdict:
        outcome = self._wish(result)
        if outcome is FAIL_FAST:
            return Verdict(Step.HALT, RETRY)
        if outcome is None or outcome.kind == "retry":
            attempt = delivery.attempt
            is_last = attempt >= self._last_attempt(delivery)
            outcome = DROP if is_last else outcome or Outcome("retry", backoff(attempt))
        if isinstance(result, Held) and self.source.at_most_once:
            return Verdict(Step.RERUN, outcome)
        if outcome.kind == "ack" or self.source.at_most_once:
            return Verdict(Step.ACCEPT, outcome)
        if delivery.lost:
            return Verdict(Step.FORGET, outcome)
        if outcome.kind == "drop":
            return Verdict(self.drop, outcome)
        if self.ordered or isinstance(result, Excused):
            return Verdict(Step.RERUN, outcome)
        if outcome.kind == "retry" and self._broker_retries(result, delivery):
            return Verdict(Step.HAND_BACK, outcome)
        return Verdict(Step.COPY if self.copies else Step.RERUN, outcome)

    def risks(self) -> list[str]:
        """Each setting, ours or the broker's, under which a message could be discarded."""
        source, risks = self.source, list(self.source.risks)
        if source.at_most_once:
            return [*risks, "it reads at most once, so a crash loses what has been received"]
        if self.drop is Step.ACCEPT:
            risks.append("dead_letter is DISCARD, so what is dropped is deleted")
        elif self.drop is Step.REJECT and not (source.rejects and source.keeps_rejected):
            risks.append("no dead-letter target shows, so drop() deletes; set dead_letter")
        if ACK in (self.on_error, self.on_decode_error):
            risks.append("on_error or on_decode_error is ack, so a failure deletes its message")
        return risks

    def _wish(self, result: Result) -> OnError:
        if isinstance(result, Outcome):
            return result
        if isinstance(result, Excused):
            return Outcome.defer(0)
        if isinstance(result, Held):
            return Outcome.defer(result.delay)
        if isinstance(result, Unrun) and isinstance(result.error, Ignored):
            return ACK
        if isinstance(result, Unrun) and isinstance(result.error, Quarantined):
            return DROP
        return self.on_decode_error if is_undecodable(result) else self.on_error

    def _last_attempt(self, delivery: Delivery) -> float:
        # A copy starts the broker's own count afresh.
        unseen = self.source.redrive_after if delivery.copied_attempts() else None
        return self.max_attempts or unseen or float("inf")

    def _broker_retries(self, result: Result, delivery: Delivery) -> bool:
        if delivery.header(CRASHES) is not None and self.copies:
            # Its next return would be taken for one more crash; a copy clears its record.
            return False
        if self.source.delays:
            return True
        if not (self.source.counts_retries and result == RETRY):
            return False
        return self.max_attempts is None or (
            delivery.returns() + 1 < COUNTED_DELIVERIES and delivery.retry_is_counted()
        )


def is_undecodable(result: object) -> bool:
    return isinstance(result, Unrun) and isinstance(result.error, DecodeError)


def error_in(result: Result) -> BaseException | None:
    if isinstance(result, Outcome | Held):
        return None
    return result.error if isinstance(result, Unrun | Excused) else result


def reason(result: Result) -> str:
    """Why a message was dropped, for its dead letter."""
    if isinstance(result, Outcome):
        default = "dropped by the handler" if result.kind == "drop" else "out of attempts"
        return printable((result.reason or default)[:300])
    if is_undecodable(result):
        return printable(f"undecodable: {error_in(result)}"[:300])
    return describe(error_in(result))


def _check_fit(options: Options, source: Capabilities, ordered: bool) -> None:
    cap = options["max_attempts"]
    if source.at_most_once and (cap is not None or options["dead_letter"] is not None):
        raise ConfigError(
            "max_attempts and dead_letter have no effect on an at-most-once source; "
            "set them to None"
        )
    if source.ordered and callable(options["ordered"]):
        raise ConfigError("a FIFO queue is ordered by its groups; remove the key function")
    if cap and source.redrive_after is not None and cap > source.redrive_after and not ordered:
        raise ConfigError(
            f"max_attempts={cap} is above the queue's maxReceiveCount={source.redrive_after}, "
            "which would take the message first; lower the one or raise the other"
        )


def _check_discards(options: Options, source: Capabilities, ordered: bool) -> None:
    cap, target = options["max_attempts"], options["dead_letter"]
    if target is BROKER and not (source.rejects or source.redrive_target):
        raise ConfigError(
            "dead_letter=BROKER would delete messages, since the queue has no redrive policy; "
            "set dead_letter to a queue"
        )
    is_unkept = source.rejects and source.keeps_rejected is False
    if cap is not None and not (target or source.redrive_target):
        if not source.rejects:
            raise ConfigError(
                f"max_attempts={cap} would delete messages, since the queue has no redrive "
                "policy; set dead_letter to a queue, or to DISCARD to allow it"
            )
        if is_unkept:
            raise ConfigError(
                f"max_attempts={cap} would delete messages, since the queue shows no dead-letter "
                "exchange or address; set dead_letter to a queue, to BROKER if a policy gives it "
                "one, or to DISCARD to allow it"
            )
    is_limited = source.delivery_limit is not None and not source.at_most_once
    if ordered and is_unkept and is_limited and target is not BROKER:
        raise ConfigError(
            f"the queue discards a message after {source.delivery_limit} returns, and an ordered "
            "subscription cannot save one by a copy; give the queue x-delivery-limit -1 or a "
            "dead-letter exchange. If a policy does so, say it with delivery_limit=-1 on the "
            "descriptor, or with dead_letter=BROKER"
        )
