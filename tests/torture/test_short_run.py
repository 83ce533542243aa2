"""``make torture`` in brief, and proof that its checks can fail."""

from argparse import Namespace
from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase, TestCase

from tests.torture import ordeal, soak
from tests.torture.__main__ import plan
from tests.torture.conditions import NO_CAP, NO_DEAD_ADDRESS, PAGING
from tests.torture.ledger import DROPPED, FORWARDED, GROUPS, HANDLED, SPENT, Ledger, Promises
from tests.torture.targets import TARGETS


class ShortRunTests(TestCase):
    timeout = 300

    def ordeal(self, target, **options):
        return ordeal.run(target, Path(self.mktemp()).absolute(), seed=1, **options)

    async def survives(self, target, *faults, **options):
        report = await self.ordeal(target, messages=500 * len(faults), only=faults, **options)
        self.assertEqual(report.problems, [])

    async def levels_off(self, target, **sizes):
        folder = Path(self.mktemp()).absolute()
        report = await soak.run(target, folder, seed=1, rounds=2, reconnects=2, **sizes)
        self.assertEqual(report.problems, [])

    async def test_clean_stops_repeat_nothing_and_cut_no_delay_short_on_rabbitmq(self):
        await self.survives("quorum", "SIGTERM", "deploy", clean=True)

    async def test_rabbitmq_loses_nothing(self):
        await self.survives("classic", "kill -9", "cut", "killer message")

    async def test_artemis_loses_nothing_with_no_dead_letter_address(self):
        settings = {NO_CAP, NO_DEAD_ADDRESS, PAGING}
        await self.survives("artemis", "kill -9", "handler outage", conditions=settings)

    async def test_a_fifo_queue_loses_nothing_and_keeps_its_order(self):
        await self.survives("fifo", "kill -9", "cut", "partial batches")

    async def test_clean_stops_on_sqs_show_only_the_planted_bugs(self):
        options = {"messages": 1000, "only": ["SIGTERM"], "clean": True, "plant": True}
        report = await self.ordeal("standard", **options)
        self.assertEqual(
            report.problems,
            [
                "1 lost, with 0 left in the queues: [500]",
                "1 retried early: [502]",
                "1 wrongly dead-lettered: [(501, 'dropped')]",
            ],
        )

    async def test_an_amqp_replica_levels_off(self):
        await self.levels_off("classic", messages=4000, addresses=1200)

    async def test_an_sqs_replica_levels_off(self):
        # The first round has to fill the broker's caches of 1,024 destinations.
        await self.levels_off("standard", messages=2600, addresses=2600)


class CheckTests(SynchronousTestCase):
    def findings(self, confirmed, *lines, events=(HANDLED,), **promises):
        """A line that is only a number says that this message was handled."""
        ledger = Ledger(Path(self.mktemp()))
        for number in confirmed:
            ledger.confirm(number, *events)
        lines = [line if isinstance(line, str) else f"{HANDLED} {line}" for line in lines]
        ledger.path.write_text("".join(f"{line}\n" for line in lines))
        return ledger.findings(Promises(**promises))

    def is_early(self, time, pid=7, is_copy=False, **promises):
        """The process 7 asked for a delay that ends at 100."""
        lines = "waits 1 100 7 0", f"woke 1 {time} {pid} {is_copy:d}", 1
        return self.findings([1], *lines, **promises).early == [1]

    def test_a_handled_message_whose_publish_never_arrived_is_lost(self):
        self.assertEqual(self.findings([1], 1, events=[HANDLED, FORWARDED]).lost, [1])

    def test_a_late_repeat_is_a_duplicate_and_no_inversion(self):
        found = self.findings([0, GROUPS], 0, GROUPS, 0, order=True)
        self.assertEqual((found.duplicates, found.inversions), (1, []))

    def test_an_inversion_is_within_one_group(self):
        found = self.findings([0, 1, GROUPS], GROUPS, 1, 0, order=True)
        self.assertEqual(ordeal.judge(found, 3), ["1 out of order: [0]"])

    def test_a_retry_is_early_up_to_the_end_of_its_delay(self):
        self.assertTrue(self.is_early(99.999, pid=8, outcomes=True))
        self.assertFalse(self.is_early(100, pid=8, outcomes=True))

    def test_a_fault_excuses_an_early_original_but_not_its_copy(self):
        self.assertFalse(self.is_early(99))
        self.assertTrue(self.is_early(99, is_copy=True))

    def test_a_wait_in_the_process_may_be_cut_short_only_by_a_restart(self):
        self.assertFalse(self.is_early(99, pid=8, outcomes=True, kept_delays=False))
        self.assertTrue(self.is_early(99, pid=7, outcomes=True, kept_delays=False))

    def test_a_dead_letter_is_wrong_even_if_a_duplicate_was_handled(self):
        found = self.findings([1], 1, f"{SPENT} 1")
        self.assertEqual(found.wrongly_dead, [(1, "spent")])

    def test_a_dead_letter_with_another_cause_is_wrong_but_not_lost(self):
        found = self.findings([1, 2], f"{DROPPED} 1", f"{SPENT} 2", events=[DROPPED])
        self.assertEqual((found.wrongly_dead, found.lost), ([(2, "spent")], []))

    def test_a_default_run_has_a_million_messages_and_every_condition(self):
        for seed in range(10):
            options = {"broker": TARGETS, "conditions": None, "messages": None}
            options |= {"only": None, "part": ["clean", "faults", "soak"]}
            runs = plan(Namespace(seed=seed, **options))
            self.assertGreater(sum(run.messages for run in runs) * 0.98, 1_000_000)
            for name in ("quorum", "artemis"):
                hands = [run.conditions for run in runs if run.target == name]
                self.assertEqual(set().union(*hands), set(TARGETS[name].offers))

    def test_steady_growth_is_told_from_warming_up(self):
        samples = {"objects": [0, 9000, 9000, 9100], "sockets": [10, 30, 50, 70]}
        problems = soak.growth(samples, soak.SLACK["amqp"])
        self.assertEqual(problems, ["sockets did not level off: [10, 30, 50, 70]"])
