"""The whole way, on PostgreSQL and RabbitMQ."""

from twisted.trial.unittest import TestCase

from tests.sql.cases import OnPostgres, Order, Running
from tests.support.rabbitmq import rabbitmq
from tests.support.waiting import eventually
from twisted_stream import Context, StreamService
from twisted_stream.amqp import AmqpBroker


class RabbitTests(Running, OnPostgres, TestCase):
    timeout = 180

    def service(self):
        brokers = {"main": AmqpBroker(self.rabbit.url)}
        return StreamService(self.app, brokers, names={"orders": self.queue})

    async def test_rows_take_effect_once_and_in_order_past_a_missing_queue(self):
        def take(order: Order, ctx: Context):
            ctx.db.execute("insert into ledger (id) values (%s)", [order.id])

        def booked():
            return [id for (id,) in self.sql("select id from ledger order by place")]

        self.rabbit = rabbitmq()
        self.queue = self.rabbit.queue(self)
        self.sql("create table ledger (place serial, id integer)")
        self.app.include(take, "orders", threads=1, inbox=True)
        await self.serve()
        connection = self.connect()
        self.outbox.add(connection, "no-such-queue", Order(-1), key="other")
        for number in [*range(30), *range(31)]:
            self.outbox.add(connection, "orders", Order(number), key="k", id=f"order-{number}")
        connection.commit()
        await eventually(lambda: 30 in booked() and len(self.rows()) == 1)
        self.assertEqual(booked(), list(range(31)))
        self.assertIn("NotFound", self.rows("error")[0])
