"""The conformance hooks for each broker that the suite runs on."""

from functools import cached_property
from uuid import uuid4

from tests.support.artemis import LATEST, NO_AUTO_CREATE, artemis
from tests.support.classic import classic
from tests.support.ministack import ministack
from tests.support.rabbitmq import rabbitmq
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.aws import SqsBroker, SqsQueue
from twisted_stream.embedded import EmbeddedAmqpBroker, EmbeddedSqsBroker
from twisted_stream.embedded.amqp import AmqpServer
from twisted_stream.embedded.aws import Account


def new_name():
    return f"queue-{uuid4().hex[:12]}"


class OnEmbeddedAmqp:
    replies = True
    creates_on_use = True
    deduplicates = True

    @cached_property
    def server(self):
        server = AmqpServer(self.reactor, record=True)
        self.addCleanup(server.close)
        return server

    def make_broker(self):
        return EmbeddedAmqpBroker(self.server)

    def make_queue(self, credit=10, **options):
        return AmqpAddress.queue(new_name(), credit=credit, **options)

    def depth(self, queue):
        return len(self.server.queued(queue.name))


class OnRabbitMq:
    replies = True
    schedules = True
    queue_type = "classic"

    @cached_property
    def rabbit(self):
        return rabbitmq()

    def make_broker(self):
        return AmqpBroker(self.rabbit.url)

    def make_queue(self, type=None, arguments=None, credit=10, **options):
        name = self.rabbit.queue(self, type or self.queue_type, arguments)
        return AmqpAddress.queue(name, credit=credit, **options)

    def depth(self, queue):
        return self.rabbit.depth(queue.name)


class OnArtemis:
    replies = True
    deduplicates = True
    artemis_version = LATEST

    @cached_property
    def artemis(self):
        return artemis(self.artemis_version)

    def make_broker(self):
        return AmqpBroker(self.artemis.url)

    def make_queue(self, settings=None, credit=10, **options):
        name = self.artemis.queue(self, **(settings or {}))
        return AmqpAddress.queue(name, credit=credit, **options)

    def missing_queue(self):
        return AmqpAddress.queue(self.artemis.name(self, "missing", **NO_AUTO_CREATE))

    def depth(self, queue):
        return self.artemis.depth(queue.name)


class OnClassic:
    replies = True
    creates_on_use = True
    schedules = True

    @cached_property
    def classic(self):
        return classic(self.schedules)

    def make_broker(self):
        return AmqpBroker(self.classic.url)

    def make_queue(self, credit=10, **options):
        return AmqpAddress.queue(new_name(), credit=credit, **options)

    def depth(self, queue):
        return self.classic.depth(queue.name)


class OnSqs:
    keeps_arrival_order = False

    def make_queue(self):
        name = new_name() + (".fifo" if self.fifo else "")
        self.declare(name, {"FifoQueue": "true"} if self.fifo else {})
        return SqsQueue(name, wait=1)


class Fifo:
    fifo = True
    schedules = False
    deduplicates = True


class OnAccount(OnSqs):
    @cached_property
    def account(self):
        return Account(self.reactor, auto_create=False)

    def make_broker(self):
        return EmbeddedSqsBroker(self.account)

    def declare(self, name, attributes):
        self.account.declare_queue(name, attributes)

    def depth(self, queue):
        return len(self.account.queued(queue.name))


class OnMinistack(OnSqs):
    def make_broker(self):
        stack = ministack()
        return SqsBroker(
            region=stack.region,
            endpoint_url=stack.endpoint_url,
            access_key_id=stack.access_key,
            secret_access_key=stack.secret_key,
        )

    def declare(self, name, attributes):
        sqs = ministack().client("sqs")
        url = sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
        self.addCleanup(sqs.delete_queue, QueueUrl=url)

    def depth(self, queue):
        sqs = ministack().client("sqs")
        url = sqs.get_queue_url(QueueName=queue.name)["QueueUrl"]
        counts = [f"ApproximateNumberOfMessages{kind}" for kind in ("", "NotVisible", "Delayed")]
        found = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=counts)["Attributes"]
        return sum(int(found[count]) for count in counts)
