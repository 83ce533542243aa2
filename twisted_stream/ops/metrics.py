"""Prometheus metrics, read from the runtime's plain counters at each scrape."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from twisted_stream.runtime.service import StreamService
from twisted_stream.runtime.stats import Histogram, Stats

DURATIONS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
AGES = (0.01, 0.05, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 21600, 86400)

_PREFIX = "twisted_stream_"


class Metrics(Collector):
    """One service's metrics. Every label is a name from the app, the config or the kit."""

    def __init__(self, service: StreamService) -> None:
        self._service = service
        self._host = service.plugin_host
        self._host.time_handlers(DURATIONS, AGES)
        # Not the default registry, where two services of one process would clash.
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._registry.register(_DefaultRegistry())

    def scrape(self, accept: str) -> tuple[str, bytes]:
        """The content type and text of these metrics and the process's, as ``accept`` asks."""
        encode, content_type = choose_encoder(accept)
        return content_type, encode(self._registry)

    def snapshot(self) -> list[Any]:
        """The same as plain values, for a parent to add up."""
        return [
            (it.name, it.documentation, it.type, [sample[:3] for sample in it.samples])
            for it in self._registry.collect()
        ]

    def collect(self) -> Iterator[Metric]:
        yield from self._state()
        yield from self._handling()
        yield from self._brokers()

    def _state(self) -> Iterator[Metric]:
        service, status = self._service, self._service.status()
        info = GaugeMetricFamily(_PREFIX + "app_info", "The app.", labels=["app", "version"])
        info.add_metric([str(service.app.name), str(service.app.version)], 1)
        yield info
        yield GaugeMetricFamily(_PREFIX + "ready", "1 while /readyz is 200.", status.ready)
        yield GaugeMetricFamily(
            _PREFIX + "reactor_lag_seconds",
            "How late the reactor was for its latest beat.",
            self._host.reactor_lag,
        )
        for label, problems in (("broker", status.brokers), ("subscriber", status.subscribers)):
            up = GaugeMetricFamily(f"{_PREFIX}{label}_up", "0 while it is down.", labels=[label])
            for name, problem in problems.items():
                up.add_metric([name], problem is None)
            yield up
        for name, resource in self._host.resources.items():
            is_up = status.resources[name] is None
            yield GaugeMetricFamily(f"{_PREFIX}{name}_up", "0 while it is down.", is_up)
            for gauge, text, value in resource.gauges():
                yield GaugeMetricFamily(_PREFIX + gauge, text, value)

    def _handling(self) -> Iterator[Metric]:
        outcomes = _counter("messages", "Attempts, by their outcome.", "subscriber", "outcome")
        stats, bindings = self._host.stats, self._host.bindings
        paused = self._service.status().paused
        for name, own in stats.items():
            outcomes.add_metric([name, "ack"], own.acked)
            outcomes.add_metric([name, "retry"], own.retried)
            outcomes.add_metric([name, "defer"], own.deferred)
            outcomes.add_metric([name, "drop"], own.dropped)
        yield outcomes
        counter, gauge, each = CounterMetricFamily, GaugeMetricFamily, self._by_subscriber
        yield each(counter, "handler_errors", "Failed handler calls.", lambda n: stats[n].errors)
        yield each(counter, "decode_errors", "Undecodable bodies.", lambda n: stats[n].undecodable)
        yield each(gauge, "in_flight", "Messages being handled.", lambda n: stats[n].in_flight)
        yield each(
            gauge,
            "capacity",
            "Messages the handlers take at once.",
            lambda n: bindings[n].subscriber.capacity,
        )
        yield each(
            gauge, "parked", "Messages held for a retry or a copy.", lambda n: stats[n].parked
        )
        yield each(gauge, "paused", "1 while paused.", lambda n: n in paused)
        yield each(
            counter, "expired", "Messages that expired unhandled.", lambda n: stats[n].expired
        )
        yield each(counter, "suspects", "Messages that ran alone.", lambda n: stats[n].isolated)
        yield each(gauge, "breaker_open", "1 while it is open.", self._host.is_breaker_open)
        yield each(
            counter,
            "rate_waits",
            "Times that the rate held a call back.",
            lambda n: stats[n].rate_waits,
        )
        for total, text in (
            ("lease_extensions", "Visibility timeouts extended."),
            ("leases_lost", "Messages whose visibility timeout ran out in hand."),
        ):
            yield each(counter, total, text, self._broker_total(total))
        yield self._histogram("handler_seconds", "Handler calls.", lambda it: it.durations)
        yield self._histogram("message_age_seconds", "On arrival; sampled.", lambda it: it.ages)

    def _brokers(self) -> Iterator[Metric]:
        confirms = self._service.plugin_host.confirms
        publishes = _counter("publishes", "Publishes and copies, by result.", "broker", "result")
        reconnects = _counter("reconnects", "Connections restored.", "broker")
        unrouted = _counter("unrouted", "Publishes to a topic with no subscription.", "broker")
        calls = _counter("api_calls", "Requests to the broker's API.", "broker", "operation")
        for name, broker in self._service.brokers.items():
            publishes.add_metric([name, "confirmed"], confirms.confirmed[name])
            publishes.add_metric([name, "failed"], confirms.failed[name])
            reconnects.add_metric([name], broker.counters["reconnects", ""])
            unrouted.add_metric([name], broker.counters["unrouted", ""])
            for (total, operation), count in sorted(broker.counters.items()):
                if total == "api_calls":
                    calls.add_metric([name, operation], count)
        yield from (publishes, reconnects, unrouted, calls)
        yield GaugeMetricFamily(
            _PREFIX + "publishes_pending", "Publishes not yet confirmed.", len(confirms)
        )

    def _broker_total(self, total: str) -> Callable[[str], float]:
        brokers, bindings = self._service.brokers, self._host.bindings
        return lambda name: brokers[bindings[name].source.broker].counters[total, name]

    def _by_subscriber(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        text: str,
        read: Callable[[str], float],
    ) -> Metric:
        family = kind(_PREFIX + name, text, labels=["subscriber"])
        for subscriber in self._host.bindings:
            family.add_metric([subscriber], read(subscriber))
        return family

    def _histogram(self, name: str, text: str, read: Callable[[Stats], Histogram | None]) -> Metric:
        family = HistogramMetricFamily(_PREFIX + name, text, labels=["subscriber"])
        for subscriber, stats in self._host.stats.items():
            if histogram := read(stats):
                bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                family.add_metric([subscriber], buckets, histogram.total)
        return family


class _DefaultRegistry(Collector):
    """The user's own metrics, and those of the process."""

    def collect(self) -> Iterator[Metric]:
        yield from REGISTRY.collect()


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(_PREFIX + name, text, labels=labels)
