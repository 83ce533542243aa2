"""The real libraries: each writes in its caller's transaction, or refuses to."""

import asyncio
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
import psycopg
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as alchemy
from twisted.enterprise import adbapi
from twisted.trial.unittest import TestCase

from tests.sql.cases import OnPostgres, OnSqlite, Order
from twisted_stream import ConfigError

ROOT = Path(__file__).resolve().parents[2]

DJANGO = """
import json, sys, django
from django.conf import settings
settings.configure(DATABASES={"default": json.loads(sys.argv[1])})
django.setup()
from django.db import connection, connections, transaction
from twisted_stream import App, ConfigError
from twisted_stream.sql import Outbox

outbox = Outbox(App("shop"))
with transaction.atomic():
    outbox.add(connection, "orders", {"id": 1})
    outbox.add(connection.cursor(), "orders", {"id": 2})
    outbox.add(connections["default"], "orders", {"id": 3}, delay=5, id="late")
    assert outbox.cancel(connection, "late")
with transaction.atomic():
    outbox.add(connection, "orders", {"id": 4})
    transaction.set_rollback(True)
try:
    outbox.add(connection, "orders", {"id": 5})
except ConfigError as error:
    print(error)
"""


class Drivers:
    def setUp(self):
        super().setUp()
        self.app.publishes("orders")
        self.start()

    def exercise(self, handle, commit, rollback):
        self.outbox.add(handle, "orders", Order(0))
        rollback()
        self.outbox.add(handle, "orders", Order(1), key="k", headers={"a": "50%?"})
        self.outbox.add(handle, "orders", Order(2), delay=5, id="late")
        self.assertEqual([self.outbox.cancel(handle, "late") for _ in range(2)], [True, False])
        commit()
        self.t.advance(10)
        self.assertEqual(self.sent(), [1])

    def exercise_async(self, transaction):
        """`transaction` gives a handle, and commits unless its block raises."""

        async def run():
            with self.assertRaises(KeyError):
                async with transaction() as handle:
                    await self.outbox.add_async(handle, "orders", Order(0))
                    raise KeyError
            async with transaction() as handle:
                await self.outbox.add_async(handle, "orders", Order(1), key="k")
                await self.outbox.add_async(handle, "orders", Order(2), delay=5, id="late")
                cancelled = [await self.outbox.cancel_async(handle, "late") for _ in range(2)]
                self.assertEqual(cancelled, [True, False])
                self.refuses(handle, "_async")

        asyncio.run(run())
        self.t.advance(10)
        self.assertEqual(self.sent(), [1])

    def refuses(self, handle, words="autocommit"):
        error = self.assertRaises(ConfigError, self.outbox.add, handle, "orders", Order(9))
        self.assertIn(words, str(error))

    async def refuses_async(self, handle, words="autocommit"):
        with self.assertRaises(ConfigError) as caught:
            await self.outbox.add_async(handle, "orders", Order(9))
        self.assertIn(words, str(caught.exception))

    def engine(self, **options):
        engine = sqlalchemy.create_engine(self.alchemy_url(self.sync_driver), **options)
        self.addCleanup(engine.dispose)
        return engine

    def async_engine(self, driver=None, **options):
        url = self.alchemy_url(driver or self.async_driver)
        return alchemy.create_async_engine(url, poolclass=sqlalchemy.NullPool, **options)

    def test_connection(self):
        connection = self.connect()
        self.exercise(connection, connection.commit, connection.rollback)

    def test_cursor(self):
        connection = self.connect()
        cursor = connection.execute("select 7")
        self.exercise(cursor, connection.commit, connection.rollback)
        self.assertEqual(cursor.fetchall(), [(7,)])

    def test_autocommit_needs_an_open_transaction(self):
        connection = self.connect(autocommit=True)
        self.refuses(connection)
        self.refuses(connection.cursor())
        connection.execute("begin")
        self.outbox.add(connection, "orders", Order(1))
        connection.execute("commit")
        self.assertEqual(self.sent(), [1])

    def test_what_holds_no_transaction_is_refused(self):
        for handle in (None, self.url, self.engine(), orm.sessionmaker(self.engine())):
            self.refuses(handle, "holds no transaction")
        asyncio.run(self.refuses_async(self.connect(), "without _async"))
        asyncio.run(self.refuses_async(self.async_engine(), "AsyncEngine"))

    def test_sqlalchemy_session(self):
        with orm.Session(self.engine()) as session:
            self.exercise(session, session.commit, session.rollback)

    def test_sqlalchemy_scoped_session(self):
        session = orm.scoped_session(orm.sessionmaker(self.engine()))
        self.addCleanup(session.remove)
        self.exercise(session, session.commit, session.rollback)

    def test_sqlalchemy_connection(self):
        with self.engine().connect() as connection:
            self.exercise(connection, connection.commit, connection.rollback)

    def test_sqlalchemy_in_autocommit(self):
        engine = self.engine(isolation_level="AUTOCOMMIT")
        with engine.begin() as connection, orm.Session(engine) as session:
            self.refuses(connection)
            self.refuses(session)

    def test_sqlalchemy_async_session(self):
        self.exercise_async(alchemy.async_sessionmaker(self.async_engine()).begin)

    def test_sqlalchemy_async_connection(self):
        self.exercise_async(self.async_engine().begin)

    def test_sqlalchemy_async_in_autocommit(self):
        async def run():
            async with self.async_engine(isolation_level="AUTOCOMMIT").begin() as connection:
                await self.refuses_async(connection)

        asyncio.run(run())

    def test_django(self):
        command = [sys.executable, "-c", DJANGO, json.dumps(self.django_settings())]
        self.assertIn("transaction.atomic()", subprocess.check_output(command, cwd=ROOT, text=True))
        self.t.advance(10)
        self.assertEqual(self.sent(), [1, 2])

    async def test_adbapi(self):
        def add(handle, number):
            self.outbox.add(handle, "orders", Order(number))
            return 1 / number

        pool = self.adbapi_pool()
        pool.start()
        self.addCleanup(pool.close)
        await pool.runInteraction(add, 1)
        await self.assertFailure(pool.runInteraction(add, 0), ZeroDivisionError)
        await pool.runWithConnection(add, 2)
        self.assertEqual(self.sent(), [1, 2])


class SqliteTests(Drivers, OnSqlite, TestCase):
    sync_driver, async_driver = "pysqlite", "aiosqlite"

    def alchemy_url(self, driver):
        return self.url.replace("sqlite:", f"sqlite+{driver}:///")

    def django_settings(self):
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": self.url.removeprefix("sqlite:")}

    def adbapi_pool(self):
        path = self.url.removeprefix("sqlite:")
        return adbapi.ConnectionPool("sqlite3", path, check_same_thread=False)


class PostgresTests(Drivers, OnPostgres, TestCase):
    sync_driver, async_driver = "psycopg", "asyncpg"

    def alchemy_url(self, driver):
        return self.url.replace("postgresql:", f"postgresql+{driver}:")

    def django_settings(self):
        parts = psycopg.conninfo.conninfo_to_dict(self.url)
        named = {name.upper().removeprefix("DB"): value for name, value in parts.items()}
        return {"ENGINE": "django.db.backends.postgresql", **named}

    def adbapi_pool(self):
        return adbapi.ConnectionPool("psycopg", self.url)

    def test_sqlalchemy_async_on_psycopg(self):
        self.exercise_async(self.async_engine("psycopg").begin)

    def test_async_psycopg(self):
        @asynccontextmanager
        async def transaction():
            connection = await psycopg.AsyncConnection.connect(self.url, autocommit=True)
            async with connection:
                await self.refuses_async(connection)
                async with connection.transaction():
                    yield connection.cursor()

        self.exercise_async(transaction)

    def test_asyncpg(self):
        @asynccontextmanager
        async def transaction():
            pool = asyncpg.create_pool(self.url, min_size=1)
            async with pool, pool.acquire() as connection:
                await self.refuses_async(pool, "holds no transaction")
                await self.refuses_async(connection)
                async with connection.transaction():
                    yield connection

        self.exercise_async(transaction)
