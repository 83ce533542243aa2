"""Adding up the metrics of several workers."""

import operator
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

Snapshot = list[Any]
"""What ``Metrics.snapshot`` gives."""
Families = dict[tuple[str, str, str], dict[tuple[str, tuple[tuple[str, str], ...]], float]]

_TOTALS = ("counter", "histogram", "summary")
_READY = "twisted_stream_ready"
_LEAST = (_READY, "_up", "_info", "_created", "_start_time_seconds", "process_max_fds")
_MOST = ("_lag_seconds", "_age_seconds", "_paused", "_breaker_open")


class Sums(Collector):
    """Keeps the totals of workers that have ended, so that no counter ever falls."""

    def __init__(self) -> None:
        self._retired: Families = {}
        self._current: Families = {}

    def retire(self, snapshot: Snapshot) -> None:
        _add(self._retired, (family for family in snapshot if family[2] in _TOTALS))

    def scrape(self, living: list[Snapshot], complete: bool, accept: str) -> tuple[str, bytes]:
        """``complete`` says that every worker is running, and has just answered."""
        self._current = deepcopy(self._retired)
        for snapshot in living:
            _add(self._current, snapshot)
        for (name, _, _), samples in self._current.items():
            if name == _READY and not complete:
                samples.update(dict.fromkeys(samples, 0))
        encode, content_type = choose_encoder(accept)
        return content_type, encode(self)

    def collect(self) -> Iterator[Metric]:
        for family, samples in self._current.items():
            metric = Metric(*family)
            for (name, labels), value in samples.items():
                metric.add_sample(name, dict(labels), value)
            yield metric


def _add(families: Families, snapshot: Iterable[Any]) -> None:
    for name, text, kind, samples in snapshot:
        known = families.setdefault((name, text, kind), {})
        for sample, labels, value in samples:
            key = (sample, tuple(labels.items()))
            known[key] = _combiner(sample)(known[key], value) if key in known else value


def _combiner(name: str) -> Callable[[float, float], float]:
    return min if name.endswith(_LEAST) else max if name.endswith(_MOST) else operator.add
