"""What a clock cannot show: threads, several relays, a start, and a database that goes away."""

import sys
from pathlib import Path

from twisted.internet import reactor
from twisted.internet.threads import deferToThread
from twisted.logger import capturedLogs, formatEvent
from twisted.trial.unittest import TestCase

from tests.sql.cases import OnPostgres, OnSqlite, Running
from tests.support.postgres import PASSWORD
from tests.support.waiting import eventually, sleep
from twisted_stream import ConfigError
from twisted_stream.ops import service_from_config
from twisted_stream.ops.config import parse_config
from twisted_stream.sql import attach_database


class Relays(Running):
    async def test_a_row_from_another_connection_is_relayed(self):
        await self.serve()
        self.write(1, 2)
        await eventually(lambda: self.sent() == [1, 2] and not self.rows())

    async def test_one_of_two_relays_leads_and_a_stop_hands_over(self):
        first = await self.serve()
        await eventually(lambda: self.gauge(first, "outbox_leader"))
        second = await self.serve()
        self.write(*range(300), key="k")
        await eventually(lambda: len(self.sent()) > 10, interval=0.001)
        self.assertEqual(self.gauge(second, "outbox_leader"), 0)
        await first.stopService()
        self.write(300, key="k")
        await eventually(lambda: not self.rows(), timeout=5)
        self.assertEqual(self.sent(), list(range(301)))

    async def test_a_relay_that_sees_its_lease_gone_sends_no_more(self):
        service = await self.serve()
        await eventually(lambda: self.gauge(service, "outbox_leader"))
        self.sql("update twisted_stream_lease set holder = 'other', expires_at = expires_at + 60")
        await eventually(lambda: not self.gauge(service, "outbox_leader"))
        self.write(1)
        await eventually(lambda: self.gauge(service, "outbox_oldest_seconds") > 0.2)
        self.assertEqual(self.sent(), [])
        self.sql("update twisted_stream_lease set expires_at = 0")
        await eventually(lambda: self.sent() == [1])

    async def test_a_delay_is_kept_by_the_databases_clock(self):
        await self.serve()
        began = reactor.seconds()
        self.write(1, delay=0.4)
        await eventually(self.sent)
        self.assertGreater(reactor.seconds() - began, 0.39)

    async def test_a_refused_row_shows_in_the_metrics(self):
        service = await self.serve()
        self.write(1, subject="AMQP takes no \0")
        await eventually(lambda: self.gauge(service, "outbox_refused") == 1)
        self.assertGreater(self.gauge(service, "outbox_oldest_seconds"), 0)
        self.assertTrue(service.status().ready)

    async def test_missing_tables_are_fatal_without_create(self):
        self.sql("create table other (id integer)")
        self.assertIn("twisted-stream schema", await self.refusal(create=False))

    async def test_another_version_is_fatal(self):
        await (await self.serve()).stopService()
        self.sql("update twisted_stream_schema set version = 2")
        self.assertIn("version 2", await self.refusal())

    async def test_replicas_may_create_the_tables_at_once(self):
        for starting in [self.launch().ready() for _ in range(4)]:
            await starting
        self.assertEqual(self.sql("select version from twisted_stream_schema"), [(1,)])


class SqliteTests(Relays, OnSqlite, TestCase):
    async def test_a_writers_lock_does_not_block_the_reactor(self):
        await self.serve()
        self.write(1, delay=0.2)
        writer = self.connect(autocommit=True)
        writer.execute("begin immediate")
        began = reactor.seconds()
        await sleep(0.6)
        self.assertLess(reactor.seconds() - began, 3)
        writer.execute("commit")
        await eventually(lambda: self.sent() == [1] and not self.rows())

    async def test_a_missing_file_is_not_created_unasked(self):
        self.assertIn("unable to open", await self.refusal(create=False))
        self.assertFalse(Path(self.url.removeprefix("sqlite:")).exists())

    async def test_the_config_finds_its_file_beside_itself(self):
        folder = Path(self.mktemp()).absolute()
        folder.mkdir()
        self.patch(sys, "path", list(sys.path))
        self.addCleanup(sys.modules.pop, "configured_shop")
        (folder / "configured_shop.py").write_text("from twisted_stream import App\napp = App('a')")
        (folder / "app.toml").write_text(
            'app = "configured_shop:app"\n[brokers.main]\nkind = "amqp"\nembedded = true\n'
            '[database]\nurl = "sqlite:shop.db"\ncreate = true\n'
        )
        service = service_from_config(folder / "app.toml")
        self.addCleanup(service.stopService)
        service.startService()
        await service.ready()
        self.assertEqual(service.status().resources, {"database": None})
        self.assertTrue((folder / "shop.db").exists())

    def test_a_bad_url_is_refused_and_not_quoted(self):
        for url in [
            "mysql://u:s3cret@127.0.0.1/db",
            "sqlite:///s3cret.db",
            "postgresql://u:s3cret%zz@127.0.0.1/db",
            "postgresql://u:a@s3cret@127.0.0.1/db",
            None,
        ]:
            error = self.assertRaises(ConfigError, attach_database, self.service(), url)
            self.assertIn("url must be", str(error))
            self.assertNotIn("s3cret", str(error))

    def test_the_configs_repr_hides_the_url(self):
        text = 'app = "a:b"\n[brokers.m]\nkind = "sqs"\n[database]\nurl = "postgresql://u:s3cret@h"'
        self.assertNotIn("s3cret", repr(parse_config(text, ".", {})))


class PostgresTests(Relays, OnPostgres, TestCase):
    async def test_an_outage_is_waited_out_and_shows_in_readiness(self):
        service = await self.serve()
        self.write(1, delay=0.5)
        with capturedLogs() as logs:
            await deferToThread(self.server.kill)
            await eventually(lambda: not service.status().ready)
            self.assertIn("the database failed", service.status().resources["database"])
            self.assertEqual(self.gauge(service, "database_up"), 0)
            await deferToThread(self.server.start)
            await eventually(lambda: service.status().ready and self.sent() == [1])
        self.assertNotIn(PASSWORD, "".join(map(formatEvent, logs)))

    async def test_a_start_waits_for_the_database(self):
        self.server.kill()
        service = self.launch()
        await eventually(lambda: "failed" in service.status().resources["database"])
        await deferToThread(self.server.start)
        await service.ready()

    async def test_a_stop_does_not_wait_for_the_database(self):
        running = await self.serve()
        self.server.kill()
        starting = self.launch()
        await eventually(lambda: "failed" in starting.status().resources["database"])
        began = reactor.seconds()
        await running.stopService()
        await starting.stopService()
        self.assertLess(reactor.seconds() - began, 5)

    async def test_a_wrong_password_is_fatal(self):
        self.url = self.url.replace(PASSWORD, "wr0ng")
        refusal = await self.refusal()
        self.assertIn("authentication failed", refusal)
        self.assertNotIn("wr0ng", refusal)

    async def test_polls_read_no_delayed_or_held_rows(self):
        await (await self.serve()).stopService()
        self.sql("analyze twisted_stream_outbox")
        for key, due_at, held, error in [
            ("'k'", "null", True, "case when n = 1 then 'no' end"),
            ("null", "1e10 + n", False, "null"),
        ]:
            self.sql(
                "insert into twisted_stream_outbox "
                "(app, destination, body, key, due_at, held, error)"
                f" select 'shop', 'orders', '', {key}, {due_at}, {held}, {error} "
                "from generate_series(1, 20000) as n"
            )
        service = await self.serve()
        for number in range(5):
            self.write(number, key="other")
            await eventually(lambda wanted=number: wanted in self.sent())
        await service.stopService()
        # A backend's counts are in by the time that it has gone.
        others = "select 1 from pg_stat_activity where application_name = 'twisted_stream'"
        await eventually(lambda: not self.sql(f"{others} and datname = current_database()"))
        [(read,)] = self.sql(
            "select seq_tup_read + (select sum(idx_tup_read) from pg_stat_user_indexes as i "
            "where i.relid = t.relid) from pg_stat_user_tables as t where relname ~ 'outbox'"
        )
        self.assertTrue(5 <= read < 2000, read)
