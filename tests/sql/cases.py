"""What the database tests share. Each mixin runs on SQLite, and with `Postgres` on a server."""

import sqlite3
from dataclasses import dataclass
from pathlib import Path

from tests.support.postgres import postgres
from twisted_stream import App, ConfigError, StreamService
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.embedded import EmbeddedAmqpBroker
from twisted_stream.embedded.amqp import AmqpServer
from twisted_stream.ops.metrics import Metrics
from twisted_stream.sql import Outbox, attach_database
from twisted_stream.testing import TestApp


@dataclass
class Order:
    id: int


class OnSqlite:
    mark = "?"

    def setUp(self):
        self.app = App("shop")
        self.outbox = Outbox(self.app)
        self.url = self.new_database()

    def new_database(self):
        return f"sqlite:{Path(self.mktemp()).absolute()}"

    def connect(self, autocommit=False):
        options = {"isolation_level": None} if autocommit else {}
        connection = sqlite3.connect(self.url.removeprefix("sqlite:"), **options)
        self.addCleanup(connection.close)
        return connection

    def start(self, kind="amqp", **options):
        self.t = TestApp(self.app, self, kind=kind, database=self.url, **options)
        return self.t

    def add(self, *arguments, **options):
        """Add one message in a transaction of its own."""
        id = self.outbox.add(self.t.db, *arguments, **options)
        self.t.db.commit()
        return id

    def sql(self, statement, *values):
        """Run and commit one statement, and return its rows."""
        if not hasattr(self, "_own"):
            self._own = self.connect(autocommit=True)
        cursor = self._own.execute(statement.replace("?", self.mark), *filter(None, [values]))
        return cursor.fetchall() if cursor.description else None

    def rows(self, column="id"):
        return [
            it for (it,) in self.sql(f"select {column} from twisted_stream_outbox order by seq")
        ]

    def sent(self, name="orders"):
        return [message.decode(Order).id for message in self.t.published(name)]


class OnPostgres(OnSqlite):
    mark = "%s"

    def new_database(self):
        self.server = postgres()
        return self.server.new_database()

    def connect(self, autocommit=False):
        connection = self.server.connect(self.url.rpartition("/")[2], autocommit=autocommit)
        self.addCleanup(connection.close)
        return connection


class Running:
    """Services on the real reactor, which share an embedded broker."""

    timeout = 30

    def setUp(self):
        from twisted.internet import reactor

        super().setUp()
        self.broker = AmqpServer(reactor, record=True)
        self.addCleanup(self.broker.close)

    def service(self):
        brokers = {"main": EmbeddedAmqpBroker(self.broker)}
        return StreamService(self.app, brokers, on_fatal=lambda failure: None)

    def launch(self, create=True):
        service = self.service()
        attach_database(service, self.url, create=create)
        self.addCleanup(service.stopService)
        service.startService()
        return service

    async def serve(self, **options):
        service = self.launch(**options)
        await service.ready()
        return service

    async def refusal(self, **options):
        return str(await self.assertFailure(self.launch(**options).ready(), ConfigError))

    def write(self, *numbers, **options):
        connection = self.connect()
        for number in numbers:
            self.outbox.add(connection, "orders", Order(number), **options)
        connection.commit()

    def sent(self, name="orders"):
        return [AmqpMessage(each).decode(Order).id for each in self.broker.published(name)]

    def gauge(self, service, name):
        text = Metrics(service).scrape("text/plain")[1].decode()
        return float(text.partition(f"\ntwisted_stream_{name} ")[2].split()[0])
