"""The benchmark harness, on our own side only. Counts are asserted, and never times."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from twisted.trial.unittest import SynchronousTestCase

from benchmarks import page
from benchmarks.__main__ import choose, main
from benchmarks.brokers import Sqs
from benchmarks.report import Outcome
from benchmarks.trials import Entrant, Settings
from benchmarks.worker import Failed
from tests.support import postgres, rabbitmq, servers


def folder_for(test):
    # Not under trial's own folder, whose path may be too long for a Unix socket.
    return Path(test.enterContext(tempfile.TemporaryDirectory()))


def outcome_of(name, **cpu):
    results = {
        who: {"samples": [{"cpu": each} for each in values], "error": None}
        for who, values in cpu.items()
    }
    return Outcome(*choose([name]), results)


class RunTests(SynchronousTestCase):
    def samples(self, *names):
        """Our one sample of each case, from a quick run that passed the harness's own checks."""
        output = folder_for(self) / "results.json"
        arguments = ["--quick", "--contenders", "ours", "--output", str(output), "--only", *names]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = main(arguments)
        self.assertEqual(status, 0, printed.getvalue())
        cases = json.loads(output.read_text())["cases"]
        self.assertEqual(sorted(cases), sorted(names))
        return [cases[name]["ours"]["samples"][0] for name in names]

    def test_sqs_calls_are_counted(self):
        serial, consume = self.samples("sqs-publish-serial", "sqs-consume")
        self.assertEqual(serial["calls"], 1)
        self.assertGreaterEqual(consume["calls"], 0.2)

    def test_publish_all_sends_ten_a_call(self):
        [sample] = self.samples("sqs-publish-all")
        self.assertLess(sample["calls"], 0.12)

    def test_a_large_body_takes_a_call_to_s3_and_each_type_finds_its_handler(self):
        publish, consume, _ = self.samples("sqs-s3-publish", "sqs-s3-consume", "sqs-when")
        self.assertGreater(min(publish["calls"], consume["calls"]), 1)

    def test_amqp_rounds_have_the_size_that_the_case_asks_for(self):
        with servers.needed():
            rabbitmq.install()
        backlog, _ = self.samples("amqp-backlog", "amqp-reply")
        self.assertEqual(backlog["messages"], 2500)

    def test_the_relay_and_the_inbox_account_for_every_message(self):
        with servers.needed():
            rabbitmq.install()
            postgres.install()
        samples = self.samples("amqp-relay-keys", "amqp-inbox-batch")
        self.assertGreater(min(sample["messages"] for sample in samples), 0)

    def test_a_pattern_that_matches_nothing_is_refused(self):
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            self.assertRaises(SystemExit, main, ["--only", "kafka-*"])
        self.assertIn("no case matches 'kafka-*'", printed.getvalue())


class CheckTests(SynchronousTestCase):
    def test_a_message_left_in_the_queue_fails_the_contender(self):
        folder = folder_for(self)

        class Leaky(Sqs):
            def depth(self, job, queues):
                self.fill(job, 1, job.body)
                return super().depth(job, queues)

            def await_settlement(self, job):
                pass

        broker = self.enterContext(contextlib.closing(Leaky(folder)))
        broker.start()
        entrant = Entrant("ours", *choose(["sqs-consume"]), broker, Settings(folder))
        self.addCleanup(entrant.finish)
        entrant.start()
        self.assertIn("still in the queue", str(self.assertRaises(Failed, entrant.finish)))


class ReportTests(SynchronousTestCase):
    def test_medians_are_compared_with_the_best_peer(self):
        outcome = outcome_of("amqp-consume", ours=[9, 10, 50], container=[90], repid=[70])
        [verdict] = [each for each in outcome.verdicts() if each.target == "8x"]
        self.assertEqual((verdict.measured, verdict.met), ("7.00x better than Repid", False))

    def test_a_target_that_names_its_peers_leaves_out_the_others(self):
        outcome = outcome_of("amqp-consume", ours=[10], container=[90], mq_bridge=[20])
        self.assertEqual(
            [(each.measured, each.met) for each in outcome.verdicts()],
            [
                ("2.00x better than mq-bridge", False),
                ("9.00x better than Proton's Container", True),
            ],
        )

    def test_a_baseline_is_not_a_peer(self):
        outcome = outcome_of("amqp-metrics", ours=[11], baseline=[10], container=[55])
        self.assertEqual(
            [(each.measured, each.met) for each in outcome.verdicts()],
            [("5.00x better than Proton's Container", True), ("1.10x the baseline", True)],
        )

    def test_the_page_is_rewritten_only_between_its_markers(self):
        path = folder_for(self) / "benchmarks.md"
        path.write_text(f"above\n{page.START}\nstale\n{page.END}\nbelow\n")
        about = {"date": "2027-01-01", "machine": "a box", "python": "3.11", "scale": 1}
        page.write(about, [outcome_of("amqp-consume", ours=[10], container=[90])], path)
        text = path.read_text()
        self.assertTrue(text.startswith(f"above\n{page.START}"))
        self.assertTrue(text.endswith(f"{page.END}\nbelow\n"))
        self.assertNotIn("stale", text)
        self.assertIn("| Proton's Container | 90 |", text)
        chart = ElementTree.parse(path.with_suffix(".svg"))
        self.assertEqual(len(chart.findall("{*}rect[@x]")), 2)
