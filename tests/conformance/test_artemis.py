from twisted.trial.unittest import TestCase

from tests.conformance.rigs import OnArtemis
from twisted_stream.testing.conformance import BrokerConformance


class QueueTests(OnArtemis, BrokerConformance, TestCase):
    def setUp(self):
        # Within the check below, a skip would pass for its expected failure.
        self.artemis.start()

    async def test_handler_that_keeps_raising_loses_nothing(self):
        self.patience = 5
        self.addCleanup(self.flushLoggedErrors)
        await super().test_handler_that_keeps_raising_loses_nothing()

    test_handler_that_keeps_raising_loses_nothing.todo = (
        "retries are left to Artemis, which removes the message at its tenth failed delivery"
    )
