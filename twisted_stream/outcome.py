"""What a handler decides about a delivery."""

from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.values import Duration, seconds


@dataclass(frozen=True, slots=True, repr=False)
class Outcome:
    """How to settle a delivery. Outcomes compare by value."""

    kind: Literal["ack", "retry", "drop"]
    delay: float = 0

    def __post_init__(self) -> None:
        if self.kind not in ("ack", "retry", "drop"):
            raise ConfigError(
                f"Outcome({self.kind!r}) is no outcome; "
                "use Outcome.ack(), .retry(), .retry_after(delay) or .drop()"
            )
        object.__setattr__(self, "delay", seconds("retry_after: delay", self.delay))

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
    def drop() -> "Outcome":
        """Give the message up: it goes to the dead-letter target."""
        return DROP

    def __repr__(self) -> str:
        return f"Outcome.retry_after({self.delay:g})" if self.delay else f"Outcome.{self.kind}()"


ACK: Final = Outcome("ack")
RETRY: Final = Outcome("retry")
DROP: Final = Outcome("drop")


class Directive(Enum):
    """Option values that stand in for an outcome or an address."""

    FAIL_FAST = "FAIL_FAST"
    DISCARD = "DISCARD"

    def __repr__(self) -> str:
        return self.name


FAIL_FAST: Final = Directive.FAIL_FAST
"""For ``on_error`` and ``on_decode_error``: stop the service, leaving the message unsettled."""

DISCARD: Final = Directive.DISCARD
"""For ``dead_letter``: delete what is dropped."""
