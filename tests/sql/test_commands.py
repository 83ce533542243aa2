"""`schema`, `check`, `peek` and `redrive`, as processes."""

import subprocess

from tests.ops.cli.harness import COMMAND, ENVIRON, CommandTestCase
from tests.sql.cases import OnPostgres, OnSqlite, Order
from tests.support.postgres import PASSWORD
from twisted_stream import App, Refused
from twisted_stream.sql import Outbox
from twisted_stream.testing import TestApp

BROKER = '[brokers.main]\nkind = "amqp"\nembedded = true\n'


class Commands:
    def setUp(self):
        super().setUp()
        self.configure(f'{BROKER}[database]\nurl = "{self.url}"\n')

    def findings(self, code=0):
        found = self.json("check", code=code)["findings"]
        return [(it["status"], it["detail"]) for it in found if it["subject"] == "[database]"]

    def refuse_some(self):
        self.t = t = TestApp(self.app, self, kind="amqp", database=self.url)
        t.fail_next_publish("orders", times=2, error=Refused("too \x1b ugly"))
        for number, key in enumerate(["a", "a", None]):
            self.outbox.add(t.db, "orders", Order(number), key=key, id=f"order-{number}")
        t.db.commit()
        self.assertEqual(self.sent(), [])

    def test_the_printed_schema_is_what_check_asks_for(self):
        [(status, detail)] = self.findings(code=1)
        self.assertEqual(status, "problem")
        self.assertIn("twisted-stream schema", detail)
        connection, script = self.connect(autocommit=True), self.cli("schema")[0]
        for _ in range(2):
            getattr(connection, "executescript", connection.execute)(script)
        [(status, detail)] = self.findings()
        self.assertEqual(status, "ok")
        self.assertNotIn(PASSWORD, detail)

    def test_check_tells_of_rows_that_nobody_sends(self):
        self.refuse_some()
        Outbox(App("shpo")).add(self.t.db, "orders", Order(9))
        self.t.db.commit()
        _, refused, stray = self.findings()
        self.assertIn("set aside 2 messages", refused[1])
        self.assertIn('"shpo"', stray[1])

    def test_peek_shows_refused_rows_and_redrive_sends_them_in_order(self):
        self.refuse_some()
        [first, _] = self.peeked("--outbox")
        self.assertEqual(
            [first[name] for name in ("id", "key", "source", "reason", "body")],
            ["order-0", "a", "orders", r"Refused: too \x1b ugly", '{"id":0}'],
        )
        self.assertEqual(self.json("redrive", "--outbox")["moved"], {"orders": 2})
        self.assertEqual([n for n in self.sent() if n < 2], [0, 1])
        self.assertEqual(self.rows(), [])


class SqliteTests(Commands, OnSqlite, CommandTestCase):
    start = CommandTestCase.start

    def test_redrive_moves_only_what_is_chosen(self):
        self.refuse_some()
        self.assertIn("would give", self.cli("redrive", "--outbox", "--dry-run")[0])
        self.assertIn("no such message", self.cli("redrive", "--outbox", "other")[0])
        self.cli("redrive", "--outbox", "--match", "order-2", "--to", "spare")
        self.assertEqual((self.sent(), self.sent("spare")), ([], [2]))

    def test_check_creates_nothing(self):
        self.configure(f'{BROKER}[database]\nurl = "sqlite:new.db"\ncreate = true\n')
        self.assertEqual(self.findings()[1], ("note", "the tables will be created"))
        self.assertFalse((self.folder / "new.db").exists())

    def test_check_wants_a_database_for_an_inbox(self):
        self.configure(BROKER, 'handler("take", "orders", threads=1, inbox=True)')
        [(status, detail)] = self.findings(code=1)
        self.assertEqual((status, "inbox needs a database" in detail), ("problem", True))

    def test_schema_needs_no_config(self):
        command = [*COMMAND, "schema", "--dialect", "postgresql"]
        self.assertIn("bytea", subprocess.check_output(command, env=ENVIRON, text=True))

    def test_mistakes_are_told_in_a_line(self):
        self.configure(BROKER)
        self.assertIn("no [database]", self.refusal("peek", "--outbox"))
        self.assertIn("--outbox", self.refusal("peek"))
        self.assertIn("--dialect", self.refusal("schema"))


class PostgresTests(Commands, OnPostgres, CommandTestCase):
    start = CommandTestCase.start
