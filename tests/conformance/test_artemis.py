from twisted.trial.unittest import TestCase

from tests.conformance.rigs import OnArtemis
from twisted_stream.testing.conformance import BrokerConformance


class QueueTests(OnArtemis, BrokerConformance, TestCase):
    pass
