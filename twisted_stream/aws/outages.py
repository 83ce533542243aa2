"""Whether AWS answers, as the calls that are made to it show."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from twisted.internet.interfaces import IReactorTime

from twisted_stream.plumbing.waiting import Timer

FAILURES = 2
"""One failed attempt is routine; this many in a row are an outage."""
PROBE_AFTER = 5


class Outages:
    """Knows which services are down, and probes those that nothing else calls any longer.

    A process that is not ready gets no traffic, so it may make no call that could find AWS back.
    """

    def __init__(self, clock: IReactorTime, probe: Callable[[str], object]) -> None:
        self.failures: Counter[str] = Counter()
        """By service, since its latest answer."""
        self._clock = clock
        self._probe = probe
        self._down: dict[str, tuple[str, Timer]] = {}

    def failed(self, service: str, error: Exception) -> None:
        self.failures[service] += 1
        if self.failures[service] >= FAILURES:
            known = self._down.get(service)
            timer = known[1] if known else Timer(self._clock, partial(self._probe, service))
            timer.reset(PROBE_AFTER)
            self._down[service] = (f"{service.upper()} is not answering: {error}", timer)

    def answered(self, service: str) -> None:
        self.failures.pop(service, None)
        if known := self._down.pop(service, None):
            known[1].cancel()

    def problem(self) -> str | None:
        return "; ".join(text for text, _ in self._down.values()) or None

    def close(self) -> None:
        for service in list(self._down):
            self.answered(service)
