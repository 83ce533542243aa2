"""The database's part of ``make torture`` in brief, and proof that its audit can fail."""

from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase, TestCase

from tests.torture.database.books import Change, audit
from tests.torture.database.run import run

BEFORE_ACK = "consumer kill -9 before its ack"


class ShortRunTests(TestCase):
    timeout = 300

    def torture(self, *faults, **options):
        folder = Path(self.mktemp()).absolute()
        return run(folder, transactions=500 * len(faults), seed=1, only=faults, **options)

    async def test_each_commit_has_one_effect_and_each_rollback_none(self):
        report = await self.torture(BEFORE_ACK, "writer kill -9", "PostgreSQL kill -9")
        self.assertEqual((report.problems, report.audit.commits), ([], 1350))
        self.assertGreater(report.repeats, 0)

    async def test_without_the_inbox_a_repeat_is_a_double_effect(self):
        report = await self.torture(BEFORE_ACK, inbox=False)
        [problem] = report.problems
        self.assertIn("commits had more than one effect", problem)


class AuditTests(SynchronousTestCase):
    def problems(self, commits, *effects):
        return audit(commits, [Change(*each) for each in effects]).problems

    def test_a_commit_with_no_effect_is_lost(self):
        self.assertEqual(self.problems({1, 2}, (1, 0, 1)), ["1 commits had no effect: [2]"])

    def test_an_effect_needs_a_commit(self):
        found = self.problems({1}, (2, 0, 2), (1, 0, 1))
        self.assertEqual(found, ["1 rollbacks had an effect: [2]"])

    def test_order_is_that_of_a_keys_versions(self):
        found = self.problems({1, 2, 3}, (1, 0, 2), (2, 7, 1), (3, 0, 1))
        self.assertEqual(found, ["1 effects were out of order: [3]"])

    def test_a_late_repeat_is_a_double_and_no_inversion(self):
        found = self.problems({1, 2}, (1, 0, 1), (2, 0, 2), (1, 0, 1))
        self.assertEqual(found, ["1 commits had more than one effect: [1]"])
