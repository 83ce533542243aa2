"""A handler's database work and publishes happen once."""

import asyncio
import threading
from datetime import timedelta

import asyncpg
import psycopg
from twisted.internet.threads import deferToThread
from twisted.trial.unittest import SynchronousTestCase, TestCase

from tests.amqp.wire import DATA, section
from tests.sql.cases import OnPostgres, OnSqlite, Order, Running
from tests.support.waiting import eventually, sleep
from twisted_stream import App, ConfigError, Context, EncodeError, Outcome
from twisted_stream.sql import Inbox
from twisted_stream.testing import TestApp


class Ledger:
    def setUp(self):
        super().setUp()
        self.app.publishes("picks")
        self.sql("create table ledger (id integer)")
        self.calls = []

    def book(self, ctx, order):
        ctx.db.execute(f"insert into ledger values ({order.id})")
        ctx.publish("picks", order)

    def booked(self):
        return [id for (id,) in self.sql("select id from ledger order by id")]

    def mount(self, then=lambda order, ctx: None, **options):
        def take(order: Order, ctx: Context):
            self.calls.append(order.id)
            self.book(ctx, order)
            return then(order, ctx)

        self.app.include(take, "orders", **{"threads": 2, "inbox": True, **options})

    def mount_batch(self, then=lambda orders: None, **options):
        def take(orders: list[Order], ctx: Context):
            self.calls.append([order.id for order in orders])
            self.assertEqual([message.decode(Order) for message in ctx.messages], orders)
            for order in orders:
                self.book(ctx, order)
            return then(orders)

        self.app.include(take, "orders", **{"threads": 1, "inbox": True, "batch": 10, **options})


class Inboxes(Ledger):
    def publish(self, number, id=None):
        self.t.publish("orders", Order(number), headers={"message-id": id or f"m{number}"})

    def publish_together(self, *numbers):
        self.t.stop()
        for number in numbers:
            self.publish(number)
        self.t.restart()
        self.t.advance(0.5)

    def outcomes(self):
        return [(it.payload.id, it.outcome.kind) for it in self.t.deliveries("orders")]

    def test_a_repeat_is_acked_with_no_effect(self):
        self.mount()
        self.start()
        self.publish(1)
        self.publish(1)
        self.assertEqual((self.booked(), self.sent("picks"), self.calls), ([1], [1], [1]))
        self.assertEqual(self.outcomes(), [(1, "ack")] * 2)

    def test_a_lost_ack_has_no_second_effect(self):
        self.mount()
        t = self.start("sqs")
        t.fail_next_settle("orders")
        t.publish("orders", Order(1))
        t.advance(60)
        self.assertEqual((len(self.outcomes()), self.booked(), self.sent("picks")), (2, [1], [1]))

    def test_only_an_ack_commits(self):
        results = [Outcome.retry(), Outcome.defer(1), KeyError(), Outcome.drop()]

        def then(order, ctx):
            if isinstance(result := results.pop(0), Exception):
                raise result
            return result

        self.mount(then)
        t = self.start()
        t.expect_errors(KeyError)
        self.publish(1)
        t.advance(10)
        self.assertEqual((len(self.calls), self.booked(), self.sent("picks")), (4, [], []))
        results.append(Outcome.ack())
        self.publish(1)
        self.assertEqual((self.booked(), self.sent("picks")), ([1], [1]))

    def test_each_subscriber_has_its_own_keys(self):
        self.mount()
        self.app.include(self.calls.append, "audit", name="audit", threads=1, inbox=True)
        self.start()
        self.publish(1)
        self.t.publish("audit", 7, headers={"message-id": "m1"})
        self.assertEqual(self.calls, [1, 7])

    def test_a_function_gives_the_key(self):
        self.mount(inbox=lambda order: ("order", order.id))
        self.start()
        for number, id in [(1, "a"), (1, "b"), (2, "a")]:
            self.publish(number, id)
        self.assertEqual(self.booked(), [1, 2])

    def test_a_key_of_no_stable_text_is_refused(self):
        self.mount(inbox=lambda order: None, on_error=Outcome.drop())
        self.start().expect_errors(ConfigError)
        self.publish(1)
        self.assertIn("not NoneType", str(self.t.errors[0]))

    def test_any_id_can_be_stored(self):
        ids = ["\0", "\ud800", "'%s?", *("x" * 9000 + end for end in "ab")]
        self.mount(inbox=lambda order: ids[order.id])
        self.start().publish_all("orders", [Order(number % 5) for number in range(10)])
        self.assertEqual(self.booked(), [0, 1, 2, 3, 4])

    def test_a_message_with_no_id_is_undecodable(self):
        self.mount(dead_letter="dead")
        t = self.start()
        t.server("orders").put("orders", section(DATA, b'{"id": 1}'))
        [letter] = t.dead_letters("orders")
        self.assertIn(
            "undecodable: the message has no id", letter.headers["x-ruststream-dead-reason"]
        )
        self.assertEqual(self.calls, [])

    def test_a_key_is_kept_for_fourteen_days(self):
        self.mount()
        t = self.start()
        self.publish(1)
        t.advance(timedelta(days=14, seconds=-100))
        self.publish(1)
        self.assertEqual(self.calls, [1])
        t.advance(200)
        self.publish(1)
        self.assertEqual(self.calls, [1, 1])

    def test_the_handler_cannot_commit_early(self):
        self.mount(lambda order, ctx: ctx.db.commit(), on_error=Outcome.drop())
        self.start().expect_errors(ConfigError)
        self.publish(1)
        self.assertEqual((self.booked(), self.outcomes()), ([], [(1, "drop")]))

    def test_a_transaction_that_the_handler_ended_is_not_acked(self):
        self.mount(lambda order, ctx: ctx.db.execute("rollback") and None, on_error=Outcome.drop())
        self.start().expect_errors(ConfigError)
        self.publish(1)
        self.assertEqual(self.outcomes(), [(1, "drop")])

    def test_a_context_that_is_kept_cannot_write(self):
        kept = []
        self.mount(lambda order, ctx: kept.append(ctx))
        self.start()
        self.publish(1)
        self.assertRaises(ConfigError, kept[0].publish, "picks", Order(2))
        self.assertRaises(ConfigError, lambda: kept[0].db)

    def test_a_reply_is_part_of_the_transaction(self):
        self.mount(lambda order, ctx: order, reply_to="done")
        t = self.start()
        t.fail_next_publish("done")
        self.publish(1)
        self.assertEqual((self.outcomes(), self.rows("destination")), ([(1, "ack")], ["done"]))

    def test_a_reply_that_cannot_be_encoded_rolls_back(self):
        self.mount(lambda order, ctx: object(), reply_to="done", on_error=Outcome.drop())
        self.start().expect_errors(EncodeError)
        self.publish(1)
        self.assertEqual(self.booked(), [])

    def test_a_request_is_answered(self):
        self.mount(lambda order, ctx: Order(order.id + 1))
        t = self.start()
        self.assertEqual(t.result(t.service.request("orders", Order(1), Order)), Order(2))
        self.assertEqual(self.booked(), [1])

    def test_publishes_pass_through_middleware_and_names_once(self):
        async def stamp(publication, call_next):
            publication.headers["n"] = publication.headers.get("n", 0) + 1
            await call_next(publication)

        def then(order, ctx):
            return ctx.publish_all("picks", [Order(2), Order(3)], delay=timedelta(days=2))

        self.mount(then, publish_middleware=[stamp])
        t = self.start(names={"picks": "real", "real": "wrong"})
        self.publish(1)
        self.assertEqual(self.sent("picks"), [1])
        t.advance(timedelta(days=2))
        self.assertEqual([message.headers["n"] for message in t.published("picks")], [1, 1, 1])

    def test_a_batch_gets_only_what_is_new(self):
        self.mount_batch()
        self.start()
        self.publish(1)
        self.publish_together(2, 1, 3, 2)
        self.assertEqual((self.calls, self.booked()), ([[1], [2, 3]], [1, 2, 3]))
        self.assertEqual({kind for _, kind in self.outcomes()}, {"ack"})

    def test_a_batch_with_a_drop_runs_again_singly(self):
        self.mount_batch(lambda orders: [Outcome.drop() if it.id == 2 else None for it in orders])
        self.start()
        self.publish_together(1, 2, 3)
        self.assertEqual(self.calls, [[1, 2, 3], [1], [2], [3]])
        self.assertEqual((self.booked(), self.sent("picks")), ([1, 3], [1, 3]))
        self.assertEqual(self.outcomes(), [(1, "ack"), (2, "drop"), (3, "ack")])

    def test_an_exception_costs_the_neighbours_nothing(self):
        def then(orders):
            for order in orders:
                order.id = 6 // order.id

        self.mount_batch(then, max_attempts=1, dead_letter="dead")
        t = self.start()
        t.expect_errors(ZeroDivisionError)
        self.publish_together(1, 0, 3)
        [letter] = t.dead_letters("orders")
        self.assertEqual((self.booked(), letter.decode(Order)), ([1, 3], Order(0)))
        self.assertIn("ZeroDivisionError", letter.headers["x-ruststream-dead-reason"])

    def test_a_batchs_replies_are_stored_once(self):
        def then(orders):
            return [Outcome.drop() if order.id == 2 else order for order in orders]

        self.mount_batch(then, reply_to="done")
        self.start()
        self.publish_together(1, 2, 3)
        self.assertEqual(self.sent("done"), [1, 3])

    def test_first_notes_a_message_in_the_handlers_own_transaction(self):
        connection = self.connect()

        def take(order: Order, ctx: Context):
            self.calls.append(Inbox.first(connection, ctx))
            (connection.commit if len(self.calls) > 1 else connection.rollback)()

        self.app.include(take, "orders", threads=1)
        self.start()
        for _ in range(3):
            self.publish(1)
        self.assertEqual(self.calls, [True, True, False])


class SqliteTests(Inboxes, OnSqlite, SynchronousTestCase):
    pass


class PostgresTests(Inboxes, OnPostgres, SynchronousTestCase):
    def test_a_swallowed_error_is_not_acked(self):
        def then(order, ctx):
            self.assertRaises(psycopg.Error, ctx.db.execute, "select 1 / 0")

        self.mount(then, on_error=Outcome.drop())
        self.start().expect_errors(ConfigError)
        self.publish(1)
        self.assertEqual((self.booked(), self.outcomes()), ([], [(1, "drop")]))

    def test_a_savepoint_undoes_a_part(self):
        def then(order, ctx):
            with self.assertRaises(psycopg.Error), ctx.db.transaction():
                self.book(ctx, Order(2))
                ctx.db.execute("select 1 / 0")

        self.mount(then)
        self.start()
        self.publish(1)
        self.assertEqual((self.booked(), self.sent("picks")), ([1], [1]))

    def test_a_lost_connection_costs_no_attempt(self):
        def then(order, ctx):
            if len(self.calls) == 1:
                self.sql("select pg_terminate_backend(?, 5000)", ctx.db.info.backend_pid)

        self.mount(then, max_attempts=1, dead_letter="dead")
        t = self.start()
        self.publish(1)
        t.advance(2)
        self.assertEqual((self.outcomes(), self.booked()), ([(1, "defer"), (1, "ack")], [1]))

    def test_first_async_with_asyncpg(self):
        async def twice(ctx):
            connection = await asyncpg.connect(self.url)
            async with connection.transaction():
                for id in (None, ctx.message.id, 5):
                    self.calls.append(await Inbox.first_async(connection, ctx, id=id))
            await connection.close()

        self.app.include(lambda order, ctx: asyncio.run(twice(ctx)), "orders", threads=1)
        self.start()
        self.publish(1)
        self.assertEqual(self.calls, [True, False, True])


class DeclarationTests(SynchronousTestCase):
    def test_inbox_needs_threads(self):
        error = self.assertRaises(ConfigError, App("a").include, print, "orders", inbox=True)
        self.assertIn("first_async", str(error))

    def test_ctx_db_needs_the_inbox(self):
        app = App("a")
        app.include(lambda order, ctx: ctx.db, "orders", on_error=Outcome.drop())
        t = TestApp(app, self)
        t.expect_errors(ConfigError)
        t.publish("orders", 1)
        self.assertIn("inbox=", str(t.errors[0]))


class Threads(Ledger, Running):
    async def send(self, service, *numbers):
        for number in numbers:
            await service.publish("orders", Order(number), headers={"message-id": f"m{number}"})

    def is_done(self):
        return not (self.broker.queued("orders") or self.rows())

    async def test_repeats_that_race_have_one_effect(self):
        self.mount(threads=4)
        await self.send(await self.serve(), *(number // 4 for number in range(80)))
        await eventually(self.is_done)
        self.assertEqual((self.booked(), sorted(self.sent("picks"))), ([*range(20)],) * 2)


class SqliteThreadTests(Threads, OnSqlite, TestCase):
    async def test_a_service_with_no_database_refuses_an_inbox(self):
        self.mount()
        service = self.service()
        self.addCleanup(service.stopService)
        service.startService()
        self.assertIn("[database]", str(await self.assertFailure(service.ready(), ConfigError)))


class PostgresThreadTests(Threads, OnPostgres, TestCase):
    async def test_an_outage_is_waited_out_at_no_cost_in_attempts(self):
        self.mount(max_attempts=1, dead_letter="dead")
        service = await self.serve()
        await self.send(service, 0)
        await eventually(self.is_done)
        await deferToThread(self.server.kill)
        await self.send(service, 1, 2, 3)
        await eventually(lambda: not service.status().ready)
        await sleep(0.3)
        await deferToThread(self.server.start)
        del self._own
        await eventually(lambda: self.is_done() and service.status().ready)
        self.assertEqual((sorted(self.calls), self.booked()), ([0, 1, 2, 3],) * 2)
        self.assertEqual(self.sent("dead"), [])

    async def test_a_stop_ends_the_wait_and_keeps_the_message(self):
        self.mount()
        service = await self.serve()
        await deferToThread(self.server.kill)
        await self.send(service, 1)
        await eventually(lambda: service.plugin_host.stats["take"].in_flight)
        await service.stopService()
        await eventually(lambda: not any(it.name == "take-0" for it in threading.enumerate()))
        self.assertEqual((len(self.broker.queued("orders")), self.calls), (1, []))
