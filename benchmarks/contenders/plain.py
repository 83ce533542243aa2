"""What the user of a bare client writes by hand, where a kit would have a feature."""

import asyncio
import time

import msgspec


def install_tracer():
    """The real SDK, sampling everything, with an exporter that sends nothing."""
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class Discard(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard()))
    trace.set_tracer_provider(provider)
    return provider.get_tracer("benchmark")


def decoder(job):
    """The decoder that we use ourselves, so that no lead comes from the JSON library."""
    if job.pydantic:
        return job.payload_type.model_validate_json
    return msgspec.json.Decoder(job.payload_type).decode


def handler(job, meter, headers_of):
    """A function of a payload and the client's own message."""

    def handle(order, message):
        meter.take(order)

    def read_header(order, message):
        if headers_of(message)["tenant"]:
            meter.take(order)

    def pass_through(order, message):
        return handle(order, message)

    if job.metrics:
        return _measured(handle)
    if job.tracing:
        return _traced(handle, job, headers_of)
    return read_header if job.headers else pass_through if job.middleware else handle


def _measured(handle):
    from prometheus_client import Counter, Gauge, Histogram

    acked = Counter("outcomes", "", ["subscriber", "outcome"]).labels("handle", "ack")
    running = Gauge("in_flight", "", ["subscriber"]).labels("handle")
    duration = Histogram("handler_seconds", "", ["subscriber"]).labels("handle")

    def measured(order, message):
        running.inc()
        began = time.perf_counter()
        handle(order, message)
        duration.observe(time.perf_counter() - began)
        running.dec()
        acked.inc()

    return measured


def _traced(handle, job, headers_of):
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind, get_current_span

    tracer, source = install_tracer(), job.sources[0]
    name = f"process {source}"
    attributes = {
        "messaging.system": job.broker,
        "messaging.operation.type": "process",
        "messaging.operation.name": "process",
        "messaging.destination.name": source,
    }

    def traced(order, message):
        parent = extract(headers_of(message))
        with tracer.start_as_current_span(name, parent, SpanKind.CONSUMER, attributes):
            if get_current_span().is_recording():
                handle(order, message)

    return traced


async def produce(meter, tasks, send):
    """Each round, `tasks` tasks share the turns; `send(turns)` takes as many as it can."""
    for count in meter.rounds():
        turns = iter(range(count))
        await asyncio.gather(*(send(turns) for _ in range(tasks)))


def batches(meter, order, size):
    """Each round's orders, in lists of at most `size`."""
    for count in meter.rounds():
        for start in range(0, count, size):
            yield [order] * min(size, count - start)


def produce_blocking(job, meter, send):
    order = job.order
    for count in meter.rounds():
        for _ in range(count):
            send(order)
            meter.take(order)
