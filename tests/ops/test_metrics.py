from prometheus_client import REGISTRY, Counter
from prometheus_client.openmetrics.parser import text_string_to_metric_families as open_metrics
from prometheus_client.parser import text_string_to_metric_families
from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.trial.unittest import SynchronousTestCase

from tests.ops.clocked import Clocked, get
from twisted_stream import App, Breaker, Outcome, Rate, Refused
from twisted_stream.aws import SqsQueue
from twisted_stream.embedded import EmbeddedSqsBroker
from twisted_stream.ops import status_resource


class Scraped(Clocked):
    def __init__(self, case, handler, source="jobs", brokers=None, name="work", **options):
        app = App("shop", version="1.2")
        app.include(handler, source, name=name, **options)
        super().__init__(case, app, brokers)
        self.root = status_resource(self.service)
        self.start()

    def samples(self):
        families = text_string_to_metric_families(get(self.root, "metrics")[2].decode())
        return [sample for family in families for sample in family.samples]

    def value(self, name, **labels):
        [found] = [
            sample.value
            for sample in self.samples()
            if sample.name == f"twisted_stream_{name}" and labels.items() <= sample.labels.items()
        ]
        return found


def ack(number: int):
    return None


class MetricsTests(SynchronousTestCase):
    def test_outcomes_are_counted(self):
        def work(number: int):
            return Outcome.retry() if number else Outcome.ack()

        run = Scraped(self, work, max_attempts=4)
        for number in (0, 0, 1):
            run.publish("jobs", number)
        counts = [run.value("messages_total", outcome=kind) for kind in ("ack", "retry", "drop")]
        self.assertEqual(counts, [2, 3, 1])

    def test_exceptions_and_undecodable_bodies_are_counted_apart(self):
        def work(number: int):
            raise ValueError

        run = Scraped(self, work, max_attempts=1)
        for payload in (1, 2, b"junk"):
            run.publish("jobs", payload)
        self.assertEqual(run.value("handler_errors_total"), 2)
        self.assertEqual(run.value("decode_errors_total"), 1)
        self.flushLoggedErrors(ValueError)

    def test_handler_time_fills_cumulative_buckets(self):
        run = Scraped(self, lambda seconds: deferLater(run.clock, seconds))
        for seconds in (0.02, 2):
            run.publish("jobs", seconds)
        run.advance(3)
        bounds = ("0.01", "0.025", "1.0", "2.5", "+Inf")
        counts = [run.value("handler_seconds_bucket", le=bound) for bound in bounds]
        self.assertEqual(counts, [0, 1, 1, 2, 2])
        self.assertAlmostEqual(run.value("handler_seconds_sum"), 2.02)

    def test_age_is_the_time_spent_in_the_queue(self):
        run = Scraped(self, ack)
        run.service.pause("work")
        run.advance()
        run.publish("jobs", 1)
        self.assertEqual(run.value("paused"), 1)
        run.advance(100)
        run.service.resume("work")
        run.advance()
        self.assertEqual(run.value("message_age_seconds_count"), 1)
        self.assertAlmostEqual(run.value("message_age_seconds_sum"), 100, places=0)

    def test_running_and_parked_messages_are_gauged(self):
        def work(number: int):
            return Deferred() if number else Outcome.retry_after(1)

        run = Scraped(self, work, concurrency=5)
        for number in (0, 1, 1):
            run.publish("jobs", number)
        self.assertEqual([run.value(g) for g in ("in_flight", "parked", "capacity")], [2, 1, 5])

    def test_a_breaker_and_a_rate_show(self):
        def work(number: int):
            raise OSError

        run = Scraped(self, work, breaker=Breaker(2, on=OSError), rate=Rate(1, per=0.5))
        for number in range(3):
            run.publish("jobs", number)
        self.assertEqual([run.value("breaker_open"), run.value("rate_waits_total")], [1, 1])
        self.assertEqual(run.value("messages_total", outcome="defer"), 1)
        self.assertEqual(len(self.flushLoggedErrors(OSError)), 2)
        run.service.pause("work")

    def test_publishes_are_counted_by_result(self):
        run = Scraped(self, ack)
        run.publish("a", 1)
        run.publish("b", 1)
        run.service.brokers["main"].server.fail_next_publish()
        refused = run.service.publish("a", 1)
        self.assertEqual(run.value("publishes_pending"), 1)
        run.advance()
        self.failureResultOf(refused, Refused)
        counts = [run.value("publishes_total", result=each) for each in ("confirmed", "failed")]
        self.assertEqual(counts, [2, 1])

    def test_an_outage_shows_and_so_does_the_reconnect(self):
        run = Scraped(self, ack)
        names = ("ready", "broker_up", "subscriber_up", "reconnects_total")
        endpoint = run.service.brokers["main"].endpoint
        endpoint.refuse = True
        endpoint.cut()
        run.advance(2)
        self.assertEqual([run.value(name) for name in names], [0, 0, 0, 0])
        endpoint.refuse = False
        run.advance(30)
        self.assertEqual([run.value(name) for name in names], [1, 1, 1, 1])

    def test_sqs_calls_and_lease_extensions_are_counted(self):
        broker = EmbeddedSqsBroker()
        source = SqsQueue("jobs", visibility=10)
        run = Scraped(self, lambda _: deferLater(run.clock, 12), source, {"aws": broker})
        run.publish("jobs", 1)
        run.advance(15)
        self.assertEqual(run.value("lease_extensions_total", subscriber="work"), 2)
        self.assertEqual(run.value("leases_lost_total"), 0)
        polls = run.value("api_calls_total", broker="aws", operation="ReceiveMessage")
        self.assertEqual(polls, broker.account.calls["ReceiveMessage"])

    def test_a_lease_that_cannot_be_extended_is_counted_as_lost(self):
        broker = EmbeddedSqsBroker()
        run = Scraped(self, lambda _: Deferred(), SqsQueue("jobs", visibility=10), {"aws": broker})
        broker.account.deny("jobs", "ChangeMessageVisibility")
        run.publish("jobs", 1)
        run.advance(12)
        self.assertEqual(run.value("leases_lost_total", subscriber="work"), 1)

    def test_reactor_lag_is_the_watchdogs(self):
        run = Scraped(self, ack)
        run.service.plugin_host._watchdog.lag = 0.75
        self.assertEqual(run.value("reactor_lag_seconds"), 0.75)

    def test_traffic_adds_no_series(self):
        run = Scraped(self, ack)
        before = len(run.samples())
        for number in range(5):
            run.publish(f"queue-{number}", number, key=f"key-{number}")
            run.publish("jobs", number, key=f"key-{number}")
        self.assertEqual(len(run.samples()), before)

    def test_two_services_keep_their_own_counts(self):
        first, second = Scraped(self, ack), Scraped(self, ack)
        first.publish("jobs", 1)
        counts = [run.value("messages_total", outcome="ack") for run in (first, second)]
        self.assertEqual(counts, [1, 0])

    def test_a_second_resource_does_not_reset_the_histograms(self):
        run = Scraped(self, ack)
        run.publish("jobs", 1)
        run.root = status_resource(run.service)
        self.assertEqual(run.value("handler_seconds_count"), 1)

    def test_the_users_own_metrics_are_served_too(self):
        run = Scraped(self, ack)
        sales = Counter("shop_sales", "Sales.")
        self.addCleanup(REGISTRY.unregister, sales)
        sales.inc(3)
        self.assertIn(("shop_sales_total", 3), [(s.name, s.value) for s in run.samples()])

    def test_an_odd_name_stays_one_label_value(self):
        name = 'a"} 1\nb\\é'
        self.assertEqual(Scraped(self, ack, name=name).value("capacity", subscriber=name), 1)

    def test_open_metrics_is_served_on_request(self):
        run = Scraped(self, ack)
        _, content_type, body = get(run.root, "metrics", b"application/openmetrics-text")
        self.assertIn("openmetrics", content_type)
        self.assertIn("twisted_stream_messages", [f.name for f in open_metrics(body.decode())])
