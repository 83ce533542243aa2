from twisted.trial.unittest import TestCase

from tests.conformance.rigs import OnRabbitMq
from twisted_stream import BROKER
from twisted_stream.testing.conformance import BrokerConformance


class ClassicQueueTests(OnRabbitMq, BrokerConformance, TestCase):
    pass


class QuorumQueueTests(OnRabbitMq, BrokerConformance, TestCase):
    queue_type = "quorum"

    @property
    def _in_order(self):
        # Otherwise an order is refused on a queue whose limit discards.
        return {**super()._in_order, "dead_letter": BROKER}


class UnlimitedQuorumQueueTests(OnRabbitMq, BrokerConformance, TestCase):
    """The queue that create=True declares. It puts what is handed back at its end."""

    def make_queue(self):
        return super().make_queue("quorum", {"x-delivery-limit": -1})
