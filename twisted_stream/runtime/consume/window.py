"""How many messages a subscription may hold and ask for: few at first, and bounded in bytes."""

from twisted_stream.runtime.stats import Stats

MAX_BYTES = 64 * 1024 * 1024
FIRST_BATCHES = 1
_FADING = 0.75
"""How quickly one large message stops standing for those to come."""


class Window:
    """Starts at one batch, so that a crash harms few and other replicas get work.

    Each fresh arrival widens it by one, which doubles it every round trip, until the slots are
    full. Past that, only outcomes widen it.
    """

    def __init__(self, batch_size: int, capacity: int, stats: Stats) -> None:
        self._batch_size = batch_size
        self._capacity = capacity
        self._stats = stats
        self._typical_bytes = 1
        self.reset()

    def reset(self) -> None:
        """Start again, with room for one batch beside the calls that are running."""
        self._base = FIRST_BATCHES * self._batch_size + self._stats.in_flight - self._outcomes()

    def note(self, count: int, fresh: int, size: int) -> None:
        """``count`` messages have arrived, with ``size`` bytes in all."""
        self._typical_bytes = max(size // count, int(self._typical_bytes * _FADING), 1)
        self._base += max(0, min(fresh, self._capacity - self._base - self._outcomes()))

    def size(self, held: int, held_bytes: int) -> int:
        # Rounded up, so that one message always fits.
        fitting = max(0, -((held_bytes - MAX_BYTES) // self._typical_bytes))
        return min(self._base + self._outcomes(), held + fitting)

    def _outcomes(self) -> int:
        stats = self._stats
        return stats.acked + stats.retried + stats.deferred + stats.dropped
