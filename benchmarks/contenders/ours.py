"""twisted_stream: the app that `twistd ruststream` runs, or with `-m`, the test kit's loop."""

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import deferLater

from benchmarks.contenders.plain import batches, install_tracer
from benchmarks.job import Job
from benchmarks.meter import Meter
from twisted_stream import App, Context, Outcome
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SnsTopic, SqsQueue

job = Job.given()
meter = Meter(job)
app = App("benchmark")
queue = AmqpAddress.queue if job.broker == "amqp" else SqsQueue
Payload = job.payload_type


async def handle(order: Payload) -> None:
    meter.take(order)


async def handle_batch(orders: list[Payload]) -> None:
    for order in orders:
        meter.take(order)


def handle_blocking(order: Payload) -> None:
    meter.take(order)


async def handle_slowly(order: Payload) -> None:
    await deferLater(reactor, job.wait)
    meter.take(order)


async def reply(order: Payload) -> Payload:
    meter.take(order)
    return order


async def retry_some(order: Payload) -> Outcome | None:
    if meter.should_retry():
        return Outcome.retry()
    meter.take(order)
    return None


async def read_header(order: Payload, ctx: Context) -> None:
    if ctx.message.headers["tenant"]:
        meter.take(order)


async def in_span(order: Payload) -> None:
    if get_current_span().is_recording():
        meter.take(order)


async def pass_through(payload, ctx, call_next):
    return await call_next(payload)


def mount():
    variants = {
        handle_batch: job.batch,
        handle_blocking: job.threads,
        handle_slowly: job.wait,
        reply: job.reply,
        retry_some: job.retries,
        read_header: job.headers,
        in_span: job.tracing,
    }
    handler = next((each for each, wanted in variants.items() if wanted), handle)
    options = {
        "concurrency": job.concurrency,
        "batch": job.batch,
        "threads": job.threads,
        "asyncio": job.asyncio,
        "ordered": bool(job.keys) and job.broker == "amqp",
        "reply_to": job.target,
        "middleware": [pass_through] * job.middleware,
    }
    options = {key: value for key, value in options.items() if value}
    for name in job.sources:
        for headers in job.header_sets:
            chosen = {"when": headers, "name": headers["type"]} if job.types else {}
            app.include(handler, queue(name), **options, **chosen)


async def publish(service):
    order = job.order

    async def send(turns):
        for _ in turns:
            await service.publish(destination, order)
            meter.take(order)

    await deferLater(reactor, 0)
    for count in meter.rounds():
        turns = iter(range(count))
        await gatherResults([Deferred.fromCoroutine(send(turns)) for _ in range(job.concurrency)])


async def publish_all(service):
    await deferLater(reactor, 0)
    for orders in batches(meter, job.order, job.batch):
        await service.publish_all(destination, orders)
        for order in orders:
            meter.take(order)


def run_tests():
    from twisted.trial.reporter import TestResult
    from twisted.trial.unittest import SynchronousTestCase

    from twisted_stream.testing import TestApp

    class Test(SynchronousTestCase):
        def test_one_message(self):
            TestApp(app, self).publish("orders", job.order)

    app.include(handle, queue("orders"))
    for count in meter.rounds():
        for _ in range(count):
            Test("test_one_message").run(result := TestResult())
            if not result.wasSuccessful():
                raise SystemExit(result.errors + result.failures)


if job.role == "test":
    run_tests()
else:
    from twisted.internet import reactor

    if job.tracing:
        from opentelemetry.trace import get_current_span

        install_tracer()
    if job.metrics:
        import prometheus_client  # noqa: F401  (without it, [http] would run with metrics off)
    mount()
if job.role == "publish":
    destination = SnsTopic(job.topic_arn) if job.sns else queue(job.target)
    app.publishes(destination, Payload)

    @app.after_startup
    def begin(service):
        Deferred.fromCoroutine(publish_all(service) if job.batch else publish(service))
