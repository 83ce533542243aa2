"""A kind of broker from another package works wherever the built-in ones do."""

import ast
import json
import os
import signal
import subprocess
import sys
from uuid import uuid4

from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase, TestCase

from tests.kinds.installing import SITE, install_toy
from tests.ops.cli import harness
from tests.ops.twistd_process import ROOT, Twistd, wait_until, write_app
from twisted_stream import App, ConfigError, Context, Outcome, headers, interfaces
from twisted_stream.testing import TestApp
from twisted_stream.testing.conformance import BrokerConformance

PATH = os.pathsep.join([str(ROOT), str(SITE)])
CONFIG = (
    '[brokers.main]\nkind = "toy"\npath = "toy.db"\n[subscribers.work]\nhold = 3\ncreate = true\n'
)
APP = """
import os

@app.subscriber("jobs", dead_letter="jobs-dead")
def work(job: int, ctx: Context):
    print(f"job {job} with hold {ctx.source.hold}")
    return Outcome.drop() if job == int(os.environ["BAD"]) else Outcome.ack()
"""


class ConformanceTests(BrokerConformance, TestCase):
    def setUp(self):
        self.toy = install_toy(self)
        self.store = self.toy.Store(":memory:")
        self.addCleanup(self.store.db.close)

    def make_broker(self):
        return self.toy.ToyBroker(lambda: self.store)

    def make_queue(self):
        queue = self.toy.ToyQueue(uuid4().hex, create=True)
        self.store.find(queue)
        return queue.existing()

    def depth(self, queue):
        return len(self.store.messages(queue))


class ContractTests(SynchronousTestCase):
    def test_the_toy_uses_only_what_is_exported(self):
        nodes = list(ast.walk(ast.parse((SITE / "toy_broker.py").read_bytes())))
        imported = {
            f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }
        allowed = {f"{headers.__name__}.{name}" for name in vars(headers)}
        ours = {name for name in imported if name.startswith("twisted_stream")}
        self.assertEqual(ours - allowed, {interfaces.__name__})
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        used = {node.attr for node in attributes if ast.unparse(node.value) == "kit"}
        self.assertEqual(used - set(interfaces.__all__), set())


class ProcessTests(harness.CommandTestCase):
    def setUp(self):
        self.toy = install_toy(self)
        self.patch(harness, "ENVIRON", {**harness.ENVIRON, "PYTHONPATH": PATH})
        self.config = write_app(self, APP, CONFIG)
        self.store = self.toy.Store(self.config.with_name("toy.db"))
        self.addCleanup(self.store.db.close)

    def held(self, queue):
        return [each.decode(int) for each in self.store.messages(self.toy.ToyQueue(queue))]

    def run_until_empty(self, bad):
        twistd = Twistd(self, self.config, PYTHONPATH=PATH, BAD=str(bad)).wait_for("is ready")
        wait_until(lambda: not self.held("jobs"), lambda: twistd.output)
        twistd.process.send_signal(signal.SIGTERM)
        self.assertEqual(twistd.exit_code(), 0, twistd.output)
        return twistd.output

    def test_a_message_is_published_dead_lettered_seen_and_redriven(self):
        self.cli("publish", "jobs", stdin="1\n2\n3\n")
        self.assertIn("job 3 with hold 3", self.run_until_empty(bad=2))
        [letter] = self.peeked("jobs-dead")
        self.assertEqual((letter["body"], letter["source"]), ("2", "jobs"))
        self.assertEqual(self.json("redrive", "jobs-dead")["to"], {"jobs": 1})
        self.assertEqual((self.held("jobs"), self.held("jobs-dead")), ([2], []))

    def test_check_finds_what_is_missing_and_creates_nothing(self):
        self.config = write_app(self, f'{APP}\napp.publishes("absent")', CONFIG)
        findings = self.json("check", code=1)["findings"]
        self.assertEqual([each["status"] for each in findings], ["ok", "note", "note", "problem"])
        self.assertIn('"absent" does not exist', findings[-1]["detail"])
        store = self.toy.Store(self.config.with_name("toy.db"))
        self.addCleanup(store.db.close)
        self.assertEqual(store.run("select * from queues"), [])

    def test_a_topic_is_refused_by_a_kind_that_has_none(self):
        self.assertIn("has no topics", self.refusal("publish", "news", "1", "--topic"))

    def test_a_kind_with_no_local_server_leaves_the_others_served(self):
        self.assertEqual(list(self.serve("--config", self.config)), ["amqp", "aws", "region"])

    def test_no_other_kind_is_loaded(self):
        code = "import sys, twisted_stream.ops.cli as c; c.main(); print(*sys.modules)"
        command = [sys.executable, "-c", code, "check", "--json", "-c", self.config]
        report, loaded = subprocess.check_output(
            command, env=harness.ENVIRON, text=True
        ).splitlines()
        self.assertTrue(json.loads(report)["ok"])
        self.assertNotRegex(loaded, r"twisted_stream\.(kinds\.|amqp|aws|embedded)")


class TestAppTests(SynchronousTestCase):
    def setUp(self):
        self.toy, self.app = install_toy(self), App("shop")

    def test_a_message_is_retried_on_the_clock_and_given_up(self):
        @self.app.subscriber(self.toy.ToyQueue("jobs"), max_attempts=3, dead_letter="dead")
        def work(job: int):
            return Outcome.retry_after(10)

        t = TestApp(self.app, self)
        t.publish("jobs", 7)
        self.assertEqual((len(t.deliveries("jobs")), len(t.queued("jobs"))), (1, 1))
        t.advance(30)
        self.assertEqual([each.attempt for each in t.deliveries("jobs")], [1, 2, 3])
        self.assertEqual([each.decode(int) for each in t.dead_letters("jobs")], [7])

    def test_bare_names_run_on_the_kind_that_is_asked_for_and_outlive_a_crash(self):
        answers = [Deferred(), None]

        @self.app.subscriber("jobs")
        def work(job: int, ctx: Context):
            self.assertIsInstance(ctx.source, self.toy.ToyQueue)
            return answers.pop(0)

        t = TestApp(self.app, self, kind="toy")
        t.publish("jobs", 7)
        t.crash()
        t.restart()
        self.assertEqual((answers, t.queued("jobs")), ([], []))

    def test_a_fault_that_the_stand_in_lacks_is_refused(self):
        self.app.publishes(self.toy.ToyQueue("jobs"))
        t = TestApp(self.app, self)
        for fault in (t.duplicate_next, t.shuffle, t.fail_next_settle):
            error = self.assertRaises(ConfigError, fault, "jobs")
            self.assertIn(f'"toy" lacks {fault.__name__}', str(error))
