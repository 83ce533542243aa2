"""What a handler decides about a delivery."""

from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.values import Duration, seconds


@dataclass(frozen=True, slots=True, repr=False)
class Outcome:
    """How to settle a delivery. Outcomes compare by value."""

    kind: Literal["ack", "retry", "defer", "drop"]
    delay: float = 0
    reason: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("ack", "retry", "defer", "drop"):
            raise ConfigError(
                f"Outcome({self.kind!r}) is no outcome; "
                "use Outcome.ack(), .retry(), .retry_after(delay), .defer(delay) or .drop()"
            )
        if not (self.reason is None or isinstance(self.reason, str)):
            raise ConfigError(f"drop: the reason must be text, not a {type(self.reason).__name__}")
        option = "defer: delay" if self.kind == "defer" else "retry_after: delay"
        object.__setattr__(self, "delay", seconds(option, self.delay))

    @staticmethod
    def ack() -> "Outcome":
        """The work is done: remove the message."""
        return ACK

    @staticmethod
    def retry() -> "Outcome":
        """Deliver the message again now, counting this attempt."""
        return RETRY

    @staticmethod
    def retry_after(delay: Duration) -> "Outcome":
        """Deliver the message again after ``delay``, counting this attempt."""
        return Outcome("retry", seconds("retry_after: delay", delay))

    @staticmethod
    def defer(delay: Duration) -> "Outcome":
        """Deliver the message again after ``delay``, at no cost in attempts."""
        return Outcome("defer", seconds("defer: delay", delay))

    @staticmethod
    def drop(reason: str | None = None) -> "Outcome":
        """Give the message up: it goes to the dead-letter target, with the ``reason``."""
        return DROP if reason is None else Outcome("drop", reason=reason)

    def __repr__(self) -> str:
        if self.delay or self.kind == "defer":
            return f"Outcome.{'defer' if self.kind == 'defer' else 'retry_after'}({self.delay:g})"
        return f"Outcome.{self.kind}({repr(self.reason) if self.reason else ''})"


ACK: Final = Outcome("ack")
RETRY: Final = Outcome("retry")
DROP: Final = Outcome("drop")


class Directive(Enum):
    """Option values that stand in for an outcome or an address."""

    FAIL_FAST = "FAIL_FAST"
    DISCARD = "DISCARD"
    BROKER = "BROKER"

    def __repr__(self) -> str:
        return self.name


FAIL_FAST: Final = Directive.FAIL_FAST
"""For ``on_error`` and ``on_decode_error``: stop the service, leaving the message unsettled."""

DISCARD: Final = Directive.DISCARD
"""For ``dead_letter``: delete what is dropped."""

BROKER: Final = Directive.BROKER
"""For ``dead_letter``: reject what is dropped, for a broker's policy that clients cannot see."""
