"""From `Outbox.add` to the broker, on a clock."""

from datetime import timedelta
from decimal import Decimal
from random import Random
from uuid import UUID

from opentelemetry.sdk.trace import TracerProvider
from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase

from tests.sql.cases import OnPostgres, OnSqlite, Order
from twisted_stream import App, ConfigError, EncodeError, Refused, Unavailable
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.sql import Outbox
from twisted_stream.testing import TestApp


class Outboxes:
    def setUp(self):
        super().setUp()
        self.app.publishes("orders")

    def test_a_committed_row_is_sent_and_deleted(self):
        t = self.start()
        id = self.add("orders", Order(1), key="c7")
        [message] = t.published("orders")
        self.assertEqual((message.decode(Order), message.id, message.key), (Order(1), id, "c7"))
        self.assertEqual(message.headers["content-type"], "application/json")
        self.assertEqual(self.rows(), [])

    def test_nothing_is_sent_before_the_commit(self):
        t = self.start()
        self.outbox.add(t.db, "orders", Order(1))
        self.assertEqual(self.sent(), [])
        t.db.commit()
        self.assertEqual(self.sent(), [1])

    def test_a_rollback_sends_nothing(self):
        t = self.start()
        self.outbox.add(t.db, "orders", Order(1))
        t.db.rollback()
        self.add("orders", Order(2))
        self.assertEqual(self.sent(), [2])

    def test_rows_outlive_a_crash(self):
        t = self.start()
        t.crash()
        self.add("orders", Order(1))
        t.restart()
        self.assertEqual(self.sent(), [1])

    def test_headers_keep_their_types(self):
        headers = {"s": "é\0", "b": b"\xff", "n": 7, "f": 0.5, "t": True}
        headers["correlation-id"] = UUID(int=1)
        t = self.start()
        self.add("orders", Order(1), headers=headers | {"d": Decimal("1.10")})
        [message] = t.published("orders")
        self.assertEqual({name: message.headers[name] for name in headers}, headers)
        self.assertEqual(message.headers["d"], "1.10")

    def test_priority_ttl_and_subject_are_kept(self):
        t = self.start()
        self.add("orders", Order(1), priority=0, ttl=60, subject="Order")
        fields = t.published("orders")[0].metadata
        self.assertEqual(
            [fields[name] for name in ("priority", "ttl", "subject")], [0, 60, "Order"]
        )

    def test_a_descriptor_keeps_its_routing_and_is_renamed_by_the_relay(self):
        seen = []
        self.app.include(seen.append, AmqpAddress.topic("news", subscription="s"), name="read")
        t = self.start(names={"news": "prod.news"})
        self.add(AmqpAddress.topic("news"), [1])
        self.add(AmqpAddress.raw("raw-one"), b"\0\xff")
        self.assertEqual([m.body for m in t.published(AmqpAddress.raw("raw-one"))], [b"\0\xff"])
        self.assertEqual((len(t.published("prod.news")), seen), (1, [[1]]))

    def test_a_row_of_plain_sql_is_sent(self):
        t = self.start("sqs")
        self.sql(
            "insert into twisted_stream_outbox (app, destination, body) "
            """values ('shop', 'orders', '{"id": 1}')"""
        )
        self.sql(
            "insert into twisted_stream_outbox (app, id, destination, address, key, body, headers) "
            """values ('shop', 'n-1', 'news', '{"topic": true}', 'k', 'hi', """
            """'{"a": 1, "b": {"base64": "/w=="}}')"""
        )
        [order], [news] = t.published("orders"), t.published(SnsTopic("news"))
        self.assertEqual((order.decode(Order), len(order.id)), (Order(1), 32))
        self.assertEqual((news.id, news.key, news.body), ("n-1", "k", b"hi"))
        self.assertEqual((news.headers["a"], news.headers["b"]), (1, b"\xff"))

    def test_a_malformed_row_is_set_aside_alone(self):
        self.start()
        for column, value in [
            ("headers", "[1"),
            ("headers", '{"a": {"pickle": ""}}'),
            ("options", '{"on_finish": 1}'),
            ("address", '{"kind": "carrier-pigeon"}'),
            ("address", '{"colour": 1}'),
        ]:
            self.sql(
                f"insert into twisted_stream_outbox (app, destination, body, {column}) "
                "values ('shop', 'orders', '{}', ?)",
                value,
            )
        self.add("orders", Order(1))
        self.assertEqual(self.sent(), [1])
        self.assertEqual(list(map(bool, self.rows("error"))), [True] * 5)

    def test_the_rows_of_another_app_are_left(self):
        t = self.start()
        id = Outbox(App("billing")).add(t.db, "orders", Order(1))
        t.db.commit()
        self.assertEqual((self.sent(), self.rows()), ([], [id]))

    def test_a_delay_of_any_length_ends_on_time(self):
        t = self.start()
        self.add("orders", Order(1), delay=timedelta(days=400))
        self.add("orders", Order(2), delay=60)
        t.advance(59.99)
        self.assertEqual(self.sent(), [])
        t.advance(0.01)
        self.add("orders", Order(3), delay=30)
        t.advance(29)
        self.assertEqual(self.sent(), [2])
        t.restart()
        t.advance(timedelta(days=400, seconds=-90))
        self.assertEqual(self.sent(), [2, 3])
        t.advance(1)
        self.assertEqual(self.sent(), [2, 3, 1])

    def test_a_delayed_row_does_not_hold_its_key(self):
        self.start()
        self.add("orders", Order(1), key="k", delay=60)
        self.add("orders", Order(2), key="k")
        self.assertEqual(self.sent(), [2])

    def test_fifo_takes_a_delay_through_the_outbox(self):
        t, queue = self.start("sqs"), SqsQueue("jobs.fifo")
        self.add(queue, Order(1), key="k", delay=1000)
        self.add(queue, Order(1), key="k", delay=1000)
        t.advance(1000)
        self.assertEqual(self.sent(queue), [1, 1])

    def test_cancel_removes_a_delayed_row_with_its_transaction(self):
        t = self.start()
        self.add("orders", Order(1), delay=60, id="kept")
        self.add("orders", Order(2), delay=60, id="cancelled")
        self.assertTrue(self.outbox.cancel(t.db, "kept"))
        t.db.rollback()
        self.assertTrue(self.outbox.cancel(t.db, "cancelled"))
        t.db.commit()
        t.advance(60)
        self.assertEqual(self.sent(), [1])

    def test_cancel_says_when_it_is_too_late(self):
        t = self.start()
        self.add("orders", Order(1), id="due")
        self.assertEqual([self.outbox.cancel(t.db, id) for id in ("due", "none")], [False, False])
        t.db.commit()
        self.assertEqual(self.sent(), [1])

    def test_a_refused_row_holds_back_only_its_key(self):
        t = self.start()
        t.fail_next_publish("orders", error=Refused("too ugly"))
        for number, key in enumerate(["a", "a", "b"]):
            self.outbox.add(t.db, "orders", Order(number), key=key)
        t.db.commit()
        self.sent()
        self.add("orders", Order(3))
        self.add("orders", Order(4), key="a")
        self.add("orders", Order(5), key="b")
        t.restart()
        t.advance(3600)
        self.assertEqual(sorted(self.sent()), [2, 3, 5])
        self.assertEqual(self.rows("error"), ["Refused: too ugly", None, None])

    def test_cancelling_a_refused_row_frees_its_key(self):
        t = self.start()
        t.fail_next_publish("orders")
        ids = [self.outbox.add(t.db, "orders", Order(number), key="a") for number in range(450)]
        t.db.commit()
        self.assertEqual(self.sent(), [])
        self.assertTrue(self.outbox.cancel(t.db, ids[0]))
        self.add("orders", Order(450), key="a")
        self.assertEqual(self.sent(), list(range(1, 451)))

    def test_an_unavailable_broker_is_waited_for(self):
        t = self.start()
        t.fail_next_publish("orders", times=30, error=Unavailable("down"))
        self.add("orders", Order(1), key="a")
        self.add("orders", Order(2), key="a")
        t.advance(3600)
        self.assertEqual(self.sent(), [1, 2])

    def test_a_stuck_key_does_not_starve_the_rest(self):
        t = self.start()
        t.fail_next_publish("slow", times=8, error=Unavailable("down"))
        for number in range(2500):
            self.outbox.add(t.db, "slow", Order(number), key="stuck")
        self.add("orders", Order(1), key="other")
        self.assertEqual((self.sent(), self.sent("slow")), ([1], []))
        t.advance(300)
        self.assertEqual(self.sent("slow"), list(range(2500)))

    def test_several_stuck_keys_do_not_starve_the_rest(self):
        t = self.start()
        t.fail_next_publish("slow", times=1000, error=Unavailable("down"))
        for number in range(2500):
            self.outbox.add(t.db, "slow", Order(number), key=str(number % 10))
        self.add("orders", Order(1), key="other")
        t.advance(3)
        self.assertEqual(self.sent(), [1])

    def test_a_destination_that_keeps_failing_does_not_starve_the_rest(self):
        t = self.start()
        t.fail_next_publish("slow", times=10**6, error=Unavailable("down"))
        for number in range(2100):
            self.outbox.add(t.db, "slow", Order(number), key=str(number) if number % 2 else None)
        self.add("orders", Order(1))
        t.advance(7)
        self.assertEqual(self.sent(), [1])

    def test_large_bodies_keep_their_place(self):
        t, sizes = self.start(), [2**20, 10] * 34
        for size in sizes:
            self.outbox.add(t.db, "orders", bytes(size), key="k")
        t.db.commit()
        self.assertEqual([len(message.body) for message in t.published("orders")], sizes)

    def test_keys_stay_in_order_through_refusals_outages_and_crashes(self):
        t, random, added = self.start(), Random(7), {key: [] for key in "abcde"}
        for step in range(50):
            for number in range(step * 10, step * 10 + random.randrange(10)):
                key = random.choice("abcde")
                added[key].append(number)
                self.outbox.add(t.db, "orders", Order(number), key=key)
            t.db.commit()
            error = random.choice([Refused("no"), Unavailable("down"), None, None])
            if error:
                t.fail_next_publish("orders", error=error)
            t.advance(random.choice([0, 1]))
            if random.random() < 0.1:
                t.crash()
                t.restart()
            if random.random() < 0.2:
                self.sql("update twisted_stream_outbox set error = null")
        for _ in range(25):
            self.sql("update twisted_stream_outbox set error = null")
            t.advance(20)
        firsts = dict.fromkeys((m.key, m.decode(Order).id) for m in t.published("orders"))
        self.assertEqual({key: [n for k, n in firsts if k == key] for key in added}, added)


class SqliteTests(Outboxes, OnSqlite, SynchronousTestCase):
    pass


class PostgresTests(Outboxes, OnPostgres, SynchronousTestCase):
    def test_a_row_that_commits_late_is_sent(self):
        self.start()
        slow = self.connect()
        self.outbox.add(slow, "orders", Order(1))
        self.add("orders", Order(2))
        self.assertEqual(self.sent(), [2])
        slow.commit()
        self.assertEqual(self.sent(), [2, 1])

    def test_a_cancel_that_commits_after_the_due_time_holds(self):
        t = self.start()
        self.add("orders", Order(1), delay=60, id="it")
        t.advance(1)
        self.assertTrue(self.outbox.cancel(t.db, "it"))
        t.advance(120)
        t.db.commit()
        self.assertEqual(self.sent(), [])


class AddingTests(SynchronousTestCase):
    """In the memory that `TestApp` gives any app with an outbox."""

    def start(self, **defaults):
        app = App("shop", **defaults)
        self.outbox = Outbox(app)
        self.t = TestApp(app, self, kind="amqp")

    def sent(self, *arguments, **options):
        with self.t.db:
            self.outbox.add(self.t.db, "orders", *arguments, **options)
        return self.t.published("orders")[-1]

    def test_mistakes_are_refused_before_the_transaction_is_touched(self):
        self.start()
        for error, words, arguments, options in [
            (Refused, "max_size", ["orders", bytes(2**20 + 1)], {}),
            (EncodeError, "cannot encode", ["orders", object()], {}),
            (ConfigError, "destination", [Order(1), "orders"], {}),
            (ConfigError, "key must be", ["orders", 1], {"key": "a\0"}),
            (ConfigError, "key must be", ["orders", 1], {"key": "k" * 1025}),
            (ConfigError, "id must be", ["orders", 1], {"id": 7}),
            (ConfigError, "id must be", ["orders", 1], {"id": "\ud800"}),
            (ConfigError, "surrogate", ["orders", 1], {"headers": {"a": "\ud800"}}),
            (ConfigError, "'a' is a list", ["orders", 1], {"headers": {"a": []}}),
            (ConfigError, "delay", ["orders", 1], {"delay": -1}),
            (ConfigError, "did you mean delay", ["orders", 1], {"dealy": 1}),
            (ConfigError, "no timeout", ["orders", 1], {"timeout": 1}),
        ]:
            caught = self.assertRaises(error, self.outbox.add, self.t.db, *arguments, **options)
            self.assertIn(words, str(caught))
        self.assertFalse(self.t.db.in_transaction)

    def test_the_apps_publish_middleware_runs_once(self):
        async def stamp(publication, call_next):
            publication.headers["to"] = (
                publication.headers.get("to", "") + publication.destination.name
            )
            await call_next(publication)

        self.start(publish_middleware=[stamp])
        self.assertEqual(self.sent(Order(1)).headers["to"], "orders")

    def test_a_middleware_that_waits_is_refused(self):
        async def wait(publication, call_next):
            await Deferred()

        self.start(publish_middleware=[wait])
        self.assertIn("add_async", str(self.assertRaises(ConfigError, self.sent, Order(1))))

    def test_the_trace_is_that_of_the_writer(self):
        self.start()
        with TracerProvider().get_tracer("web").start_as_current_span("request") as span:
            self.outbox.add(self.t.db, "orders", Order(1))
        self.t.db.commit()
        [message] = self.t.published("orders")
        self.assertIn(f"{span.get_span_context().trace_id:032x}", message.headers["traceparent"])

    def test_a_delay_that_a_destination_cannot_keep_names_the_outbox(self):
        t = TestApp(App("plain"), self)
        for place, delay in [(SqsQueue("a"), 901), (SqsQueue("a.fifo"), 1), (SnsTopic("a"), 1)]:
            error = self.assertRaises(Refused, t.publish, place, 1, delay=delay, key="k")
            self.assertIn("outbox", str(error))

    def test_an_app_with_no_outbox_gets_no_database(self):
        t = TestApp(App("plain"), self)
        self.assertEqual(t.service.status().resources, {})
        self.assertIn("database=", str(self.assertRaises(ConfigError, lambda: t.db)))

    def test_a_forgotten_commit_is_pointed_out(self):
        self.start()
        self.outbox.add(self.t.db, "orders", Order(1))
        error = self.assertRaises(ConfigError, self.t.publish, "orders", Order(2))
        self.assertIn("commit it", str(error))
        self.t.db.rollback()
