from twisted.trial.unittest import TestCase

from tests.conformance.rigs import OnClassic
from twisted_stream.testing.conformance import BrokerConformance


class QueueTests(OnClassic, BrokerConformance, TestCase):
    pass
