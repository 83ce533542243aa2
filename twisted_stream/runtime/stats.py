"""Plain counters that metrics read at scrape time, so that counting costs next to nothing."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(bounds)
        self.counts = [0] * (len(bounds) + 1)
        """Not cumulative; the last is for values above every bound."""
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(slots=True)
class Stats:
    """One subscriber's figures. A histogram is filled only once somebody has put one here."""

    acked: int = 0
    retried: int = 0
    deferred: int = 0
    dropped: int = 0
    expired: int = 0
    isolated: int = 0
    rate_waits: int = 0
    errors: int = 0
    undecodable: int = 0
    in_flight: int = 0
    """Deliveries now in a call, or waiting for the publishes of one."""
    parked: int = 0
    durations: Histogram | None = None
    """Of handler calls."""
    ages: Histogram | None = None
    """Of messages on arrival; sampled, since reading an AMQP timestamp is not free."""
