"""A destination that confirms nothing, with more rows waiting than the relay can hold."""

from twisted.internet import reactor
from twisted.logger import capturedLogs, formatEvent
from twisted.trial.unittest import TestCase

from tests.sql.cases import OnPostgres, OnSqlite, Order, Running
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, sleep
from twisted_stream import StreamService
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.embedded import EmbeddedAmqpBroker
from twisted_stream.sql import hand

NEAR, FAR = AmqpAddress.queue("orders", broker="main"), AmqpAddress.queue("slow", broker="far")
ROWS = 300


class Silences(Running):
    def setUp(self):
        super().setUp()
        for name, value in {"WINDOW": 100, "LEAST_READ": 25, "STALL": 0.1, "SILENCE": 0.5}.items():
            self.patch(hand, name, value)
        port = reactor.listenTCP(0, self.broker, interface="127.0.0.1")
        self.addCleanup(port.stopListening)
        self.proxy = Proxy(port.getHost().port)
        self.addCleanup(self.proxy.close)

    def service(self):
        far = AmqpBroker(f"amqp://127.0.0.1:{self.proxy.port}")
        return StreamService(self.app, {"main": EmbeddedAmqpBroker(self.broker), "far": far})

    def put(self, destination, keys):
        """Add a row for each number, with its key."""
        connection = self.connect()
        for number, key in keys.items():
            self.outbox.add(connection, destination, Order(number), key=key)
        connection.commit()

    async def silence(self, key):
        service = await self.serve()
        self.addCleanup(self.proxy.heal)
        self.proxy.black_hole()
        self.put(FAR, {number: key(number) for number in range(ROWS)})
        return service

    async def recover(self):
        self.proxy.heal()
        await self.proxy.cut()
        await eventually(lambda: not self.rows())
        return list(dict.fromkeys(self.sent("slow")))

    async def test_rows_with_no_key_hold_up_no_others(self):
        await self.silence(lambda number: None)
        self.sql("update twisted_stream_outbox set key = '' where seq > 250")
        self.put(NEAR, {1: None, 2: "other"})
        await eventually(lambda: sorted(self.sent()) == [1, 2])
        self.assertEqual(sorted(await self.recover()), list(range(ROWS)))

    async def test_many_keys_hold_up_only_their_own_and_keep_their_order(self):
        await self.silence(lambda number: str(number % 120))
        self.put(NEAR, {0: "0", 7: "7", 119: "119", -1: "other"})
        await eventually(self.sent)
        await sleep(0.2)
        self.assertEqual(self.sent(), [-1])
        arrived = await self.recover()
        by_key = [sorted(each, key=lambda n: n % 120) for each in (arrived, range(ROWS))]
        self.assertEqual(*by_key)
        self.assertEqual(sorted(self.sent()), [-1, 0, 7, 119])

    async def test_it_shows_in_readiness_and_the_log_while_it_lasts(self):
        with capturedLogs() as logs:
            service = await self.silence(str)
            reason = await eventually(lambda: service.status().resources["database"])
        self.assertIn("rows for slow", reason)
        self.assertIn("slow confirms nothing", "".join(map(formatEvent, logs)))
        await self.recover()
        await eventually(lambda: service.status().ready)


class SqliteTests(Silences, OnSqlite, TestCase):
    pass


class PostgresTests(Silences, OnPostgres, TestCase):
    pass
