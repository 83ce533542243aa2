"""Growing, jittered delays."""

from dataclasses import dataclass
from random import random

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.values import Duration, seconds


@dataclass(frozen=True, init=False)
class Backoff:
    """A delay that starts at ``initial`` and is multiplied by ``factor`` up to ``maximum``.

    Each delay is shortened at random by up to the share ``jitter``, so that messages which
    failed together do not come back together.
    """

    initial: float
    maximum: float
    factor: float
    jitter: float

    def __init__(
        self,
        initial: Duration = 1,
        maximum: Duration = 300,
        *,
        factor: float = 2,
        jitter: float = 0.25,
    ) -> None:
        if not (factor >= 1 and 0 <= jitter <= 1):
            raise ConfigError("Backoff needs a factor of 1 or more and a jitter from 0 to 1")
        vars(self).update(
            initial=seconds("initial", initial),
            maximum=seconds("maximum", maximum),
            factor=factor,
            jitter=jitter,
        )
        if self.initial > self.maximum:
            raise ConfigError(
                f"Backoff's initial={self.initial:g} is above maximum={self.maximum:g}; raise it"
            )

    def __call__(self, attempt: int, chance: float | None = None) -> float:
        """The delay after failure number ``attempt``; ``chance`` is a draw from 0 to 1."""
        try:
            delay = min(self.maximum, self.initial * float(self.factor) ** (attempt - 1))
        except OverflowError:
            delay = self.maximum
        return delay * (1 - self.jitter * (random() if chance is None else chance))
