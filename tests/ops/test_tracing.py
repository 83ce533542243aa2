import json
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.trial.unittest import SynchronousTestCase, TestCase

from tests.ops.clocked import Clocked
from tests.support.waiting import eventually
from twisted_stream import App, ConfigError, Outcome, Refused, StreamService
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.embedded import EmbeddedAmqpBroker, EmbeddedSqsBroker
from twisted_stream.ops import enable_tracing

TRACE_ID, SPAN_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"


class Traces:
    def setUp(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("test")
        self.app = App("shop")

    def start(self):
        run = Clocked(self, self.app, {"main": self.broker()})
        enable_tracing(run.service, self.provider)
        return run.start()

    def spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def span(self, name):
        [span] = self.spans(name)
        return span

    def assert_chain(self, *names):
        spans = [self.span(name) for name in names]
        self.assertEqual(
            [(span.parent.trace_id, span.parent.span_id) for span in spans[1:]],
            [(span.context.trace_id, span.context.span_id) for span in spans[:-1]],
        )


class OnEitherBroker(Traces):
    def test_one_trace_runs_from_the_caller_through_a_handlers_publish(self):
        self.app.include(lambda order, ctx: ctx.publish("b", order), "a")
        self.app.include(lambda order: None, "b")
        run = self.start()
        with self.tracer.start_as_current_span("checkout"):
            run.service.publish("a", 1)
        run.advance()
        self.assert_chain("checkout", "send a", "process a", "send b", "process b")

    def test_a_reply_is_a_child_of_its_request(self):
        self.app.include(lambda order: order + 1, "a", reply_to="b")
        self.start().publish("a", 1)
        self.assert_chain("send a", "process a", "send b")

    def test_spans_follow_the_messaging_conventions(self):
        ids = []
        self.app.include(lambda order, ctx: ids.append(ctx.message.id), "a", name="confirm")
        self.start().publish("a", 123)
        send, process = self.span("send a"), self.span("process a")
        self.assertEqual((send.kind, process.kind), (SpanKind.PRODUCER, SpanKind.CONSUMER))
        for span, operation in ((send, "send"), (process, "process")):
            expected = {
                "messaging.system": self.system,
                "messaging.system.name": self.system.replace("_", "."),
                "messaging.operation.name": operation,
                "messaging.operation.type": operation,
                "messaging.destination.name": "a",
                "server.address": "embedded",
            }
            self.assertEqual({name: span.attributes[name] for name in expected}, expected)
        expected = {
            "messaging.message.id": ids[0],
            "messaging.message.body.size": 3,
            "twisted_stream.subscriber": "confirm",
            "twisted_stream.attempt": 1,
            "twisted_stream.outcome": "ack",
        }
        self.assertEqual({name: process.attributes[name] for name in expected}, expected)
        self.assertEqual([link.context.span_id for link in process.links], [send.context.span_id])

    def test_concurrent_handlers_each_keep_their_own_span(self):
        @self.app.subscriber("a", concurrency=3)
        async def work(number: int):
            await deferLater(run.clock, 5 - number)
            self.tracer.start_span(f"inside {number}").end()

        run = self.start()
        for number in range(3):
            run.publish("a", number)
        run.advance(6)
        processes = sorted(self.spans("process a"), key=lambda span: span.start_time)
        self.assertEqual(
            [self.span(f"inside {number}").parent.span_id for number in range(3)],
            [span.context.span_id for span in processes],
        )
        self.assertIs(trace.get_current_span(), trace.INVALID_SPAN)

    def test_a_batch_links_to_each_message_and_counts_its_outcomes(self):
        @self.app.subscriber("a", batch=3)
        def work(numbers: list[int]):
            return [Outcome.ack(), Outcome.ack(), Outcome.drop()]

        run = self.start()
        for number in range(3):
            run.service.publish("a", number)
        run.advance()
        batch = self.span("process a")
        self.assertIsNone(batch.parent)
        self.assertCountEqual(
            [link.context.span_id for link in batch.links],
            [span.context.span_id for span in self.spans("send a")],
        )
        self.assertEqual(batch.attributes["messaging.batch.message_count"], 3)
        self.assertEqual(batch.attributes["twisted_stream.outcome"], "mixed")
        self.assertEqual(batch.attributes["twisted_stream.outcomes.ack"], 2)

    def test_each_attempt_and_the_dead_letter_stay_in_the_trace(self):
        self.app.include(lambda order: Outcome.retry(), "a", max_attempts=2, dead_letter="dead")
        self.app.include(lambda order: None, "dead")
        self.start().publish("a", 1)
        attempts = self.spans("process a")
        self.assertEqual([span.attributes["twisted_stream.attempt"] for span in attempts], [1, 2])
        self.assertEqual(
            {span.parent.span_id for span in [*attempts, self.span("process dead")]},
            {self.span("send a").context.span_id},
        )

    def test_the_callers_own_trace_context_is_kept_and_linked(self):
        self.app.include(lambda order: None, "a")
        headers = {"traceparent": TRACEPARENT.encode(), "tracestate": "shop=1"}
        self.start().publish("a", 1, headers=headers)
        process = self.span("process a")
        self.assertEqual(process.parent.span_id, int(SPAN_ID, 16))
        self.assertEqual(process.context.trace_state["shop"], "1")
        self.assertEqual(self.span("send a").links[0].context.span_id, int(SPAN_ID, 16))

    def test_a_malformed_traceparent_starts_a_new_trace(self):
        self.app.include(lambda order: None, "a")
        run = self.start()
        for junk in ("junk", 7, b"\xff"):
            run.publish("a", 1, headers={"traceparent": junk})
        self.assertEqual([span.parent for span in self.spans("process a")], [None] * 3)

    def test_an_unsampled_trace_is_passed_on_unrecorded(self):
        seen = []
        self.provider.sampler = ALWAYS_OFF
        self.app.include(lambda order, ctx: ctx.publish("b", order), "a")
        self.app.include(lambda order, ctx: seen.append(ctx.message.headers["traceparent"]), "b")
        self.start().publish("a", 1, headers={"traceparent": TRACEPARENT})
        self.assertIn(TRACE_ID, seen[0])
        self.assertEqual(self.exporter.get_finished_spans(), ())


class AmqpTests(OnEitherBroker, SynchronousTestCase):
    broker = EmbeddedAmqpBroker
    system = "amqp"

    def test_an_exception_is_recorded_without_the_payload(self):
        @self.app.subscriber("a", max_attempts=1)
        def work(card: str):
            raise ValueError(card)

        self.start().publish("a", "4111-secret")
        span = self.span("process a")
        self.assertEqual(span.status.status_code, StatusCode.ERROR)
        self.assertEqual(span.attributes["error.type"], "ValueError")
        self.assertIn("in work", span.events[0].attributes["exception.stacktrace"])
        self.assertNotIn("secret", span.to_json())
        self.assertEqual(len(self.flushLoggedErrors(ValueError)), 1)

    def test_a_timeout_ends_the_span_as_an_error(self):
        self.app.include(lambda order: Deferred(), "a", timeout=1, max_attempts=1)
        run = self.start()
        run.publish("a", 1)
        run.advance(1)
        self.assertEqual(self.span("process a").status.status_code, StatusCode.ERROR)
        self.flushLoggedErrors()

    def test_a_refused_publish_fails_its_span_and_its_caller(self):
        run = self.start()
        run.service.brokers["main"].server.fail_next_publish()
        published = run.service.publish("a", 1)
        run.advance()
        self.failureResultOf(published, Refused)
        error_type = self.span("send a").attributes["error.type"]
        self.assertEqual(error_type, "twisted_stream.errors.Refused")

    def test_a_requesters_address_stays_out_of_span_names(self):
        @self.app.subscriber("a")
        def double(number: int) -> int:
            return number * 2

        run = self.start()
        reply = run.service.request("a", 2, int)
        run.advance()
        self.assertEqual(self.successResultOf(reply), 4)
        self.assert_chain("send a", "process a", "send")

    def test_it_is_refused_after_the_start(self):
        run = Clocked(self, self.app).start()
        error = self.assertRaises(ConfigError, enable_tracing, run.service)
        self.assertIn("before the service starts", str(error))

    def test_it_is_refused_a_second_time(self):
        service = Clocked(self, self.app).service
        enable_tracing(service, self.provider)
        self.assertIn("already", str(self.assertRaises(ConfigError, enable_tracing, service)))

    def test_a_missing_library_names_the_extra(self):
        with patch.dict(sys.modules, opentelemetry=None):
            sys.modules.pop("twisted_stream.ops.spans", None)
            error = self.assertRaises(ConfigError, enable_tracing, Clocked(self, self.app).service)
        self.assertIn("twisted-stream[otel]", str(error))


class SqsTests(OnEitherBroker, SynchronousTestCase):
    broker = EmbeddedSqsBroker
    system = "aws_sqs"

    def test_a_trace_crosses_a_raw_subscription(self):
        self.app.include(lambda order: None, SqsQueue("a", create=True, topics=[SnsTopic("news")]))
        self.start().publish(SnsTopic("news"), 1)
        self.assert_chain("send news", "process a")
        self.assertEqual(self.span("send news").attributes["messaging.system"], "aws.sns")

    def test_a_trace_crosses_an_enveloped_subscription(self):
        self.app.include(lambda order: None, "a")
        run = self.start()
        broker = run.service.brokers["main"]
        subscription = {
            "TopicArn": broker.account.declare_topic("news"),
            "Protocol": "sqs",
            "Endpoint": broker.account.declare_queue("a"),
        }
        subscribed = broker.client.sns("Subscribe", subscription, resource="news")
        run.service.pause("<lambda>")
        run.advance()
        self.successResultOf(subscribed)
        run.publish(SnsTopic("news"), 1)
        self.assertEqual(json.loads(broker.account.queued("a")[0]["Body"])["Type"], "Notification")
        run.service.resume("<lambda>")
        run.advance(1)
        self.assert_chain("send news", "process a")

    def test_a_queue_by_url_goes_by_its_name(self):
        url = "http://embedded/000000000000/a"
        self.app.include(lambda order: None, url)
        self.start().publish(url, 1)
        self.assert_chain("send a", "process a")
        self.assertEqual(self.span("process a").attributes["messaging.destination.name"], "a")

    def test_a_sampled_x_ray_header_is_the_parent(self):
        self.app.include(lambda order: None, "a")
        run = self.start()
        for sampled in "10":
            text = f"Root=1-{TRACE_ID[:8]}-{TRACE_ID[8:]};Parent={SPAN_ID};Sampled={sampled}"
            system = {"AWSTraceHeader": {"DataType": "String", "StringValue": text}}
            request = {"QueueUrl": "/a", "MessageBody": "1", "MessageSystemAttributes": system}
            run.service.brokers["main"].client.sqs("SendMessage", request, resource="a")
            run.advance(1)
        joined, apart = (span.parent for span in self.spans("process a"))
        self.assertEqual((joined.trace_id, joined.span_id), (int(TRACE_ID, 16), int(SPAN_ID, 16)))
        self.assertIsNone(apart)

    def test_trace_context_yields_to_ten_headers(self):
        seen, headers = [], {f"h{number}": "x" for number in range(10)}
        self.app.include(lambda order, ctx: seen.append(ctx.message.headers), "a")
        self.start().publish("a", 1, headers=headers)
        self.assertEqual(seen, [headers])


class ThreadTests(Traces, TestCase):
    async def test_each_thread_has_its_own_messages_span(self):
        @self.app.subscriber("a", threads=3)
        def work(number: int, ctx):
            time.sleep(0.02)
            ctx.publish(f"out-{number}", number)

        service = StreamService(self.app, {"main": EmbeddedAmqpBroker()})
        enable_tracing(service, self.provider)
        service.startService()
        self.addCleanup(service.stopService)
        roots = []
        for number in range(3):
            with self.tracer.start_as_current_span("root") as root:
                roots.append(root.get_span_context().trace_id)
                service.publish("a", number)
        await eventually(lambda: len(self.spans("process a")) == 3)
        processes = {span.context.trace_id: span.context for span in self.spans("process a")}
        self.assertEqual(
            [self.span(f"send out-{number}").parent for number in range(3)],
            [processes[root] for root in roots],
        )


ON_ASYNCIO = """
import asyncio
from twisted.internet import asyncioreactor, task
asyncioreactor.install(asyncio.new_event_loop())
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from twisted_stream import App, StreamService
from twisted_stream.embedded import EmbeddedAmqpBroker
from twisted_stream.ops import enable_tracing

app = App("shop")

@app.subscriber("a", asyncio=True, concurrency=3)
async def work(trace_id: str):
    await asyncio.sleep(0.02)
    span = trace.get_current_span()
    print(span.name, str(span.get_span_context().trace_id) == trace_id)
    await done.put(None)

async def main(reactor):
    service = StreamService(app, {"main": EmbeddedAmqpBroker()})
    enable_tracing(service)
    trace.set_tracer_provider(TracerProvider())
    service.startService()
    for _ in range(3):
        with trace.get_tracer("test").start_as_current_span("root") as root:
            service.publish("a", str(root.get_span_context().trace_id))
    while done.qsize() < 3:
        await task.deferLater(reactor, 0.01)
    await service.stopService()

done = asyncio.Queue()
task.react(main)
"""


class AsyncioTests(SynchronousTestCase):
    def test_each_task_has_its_own_messages_span_from_the_global_provider(self):
        output = subprocess.check_output(
            [sys.executable, "-c", ON_ASYNCIO], cwd=Path(__file__).parents[2], text=True, timeout=60
        )
        self.assertEqual(output.splitlines(), ["process a True"] * 3)
