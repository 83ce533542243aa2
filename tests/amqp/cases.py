"""Test cases that run services on RabbitMQ, on Artemis or on the embedded broker."""

from functools import cached_property

from twisted.internet.threads import deferToThread
from twisted.logger import formatEvent, globalLogPublisher
from twisted.trial.unittest import TestCase

from tests.conformance.rigs import OnArtemis, OnEmbeddedAmqp, OnRabbitMq
from tests.support import proxy
from tests.support.proxy import Proxy
from twisted_stream import App
from twisted_stream.amqp import AmqpBroker
from twisted_stream.testing.conformance_harness import Harness


def app_reading(source, **options):
    def handle(payload: bytes) -> None:
        pass

    app = App("test")
    app.include(handle, source, **options)
    return app


class Case(Harness, TestCase):
    def setUp(self):
        self.events = []
        observe = self.events.append
        globalLogPublisher.addObserver(observe)
        self.addCleanup(globalLogPublisher.removeObserver, observe)

    @property
    def log(self):
        return "\n".join(map(formatEvent, self.events))


class EmbeddedCase(OnEmbeddedAmqp, Case):
    pass


class ArtemisCase(OnArtemis, Case):
    @cached_property
    def proxy(self):
        return Proxy(self.artemis.port, self)

    def proxied(self, **options):
        return AmqpBroker(self.proxy.url(self.artemis.url), **options)

    def receive(self, queue, count=1):
        """What plain Proton takes from the queue."""
        return deferToThread(self.artemis.receive, queue.name, count)


class RabbitCase(OnRabbitMq, Case):
    @cached_property
    def proxy(self):
        return Proxy(self.rabbit.port, self)

    def proxied(self, **options):
        return AmqpBroker(self.proxy.url(self.rabbit.url), **options)

    def receive(self, queue, count=1):
        """What plain Proton takes from the queue."""
        return deferToThread(self.rabbit.receive, queue.name, count)

    def send_encoded(self, queue, *messages):
        """Have plain Proton send messages exactly as they are encoded."""
        with self.rabbit.connect() as connection:
            link = connection.create_sender(f"/queues/{queue.name}").link
            for tag, encoded in enumerate(messages):
                delivery = link.delivery(str(tag))
                link.stream(encoded)
                link.advance()
                connection.wait(lambda delivery=delivery: delivery.settled)
                self.assertEqual(delivery.remote_state, delivery.ACCEPTED)

    def drop_at(self, marker):
        """Cut the connection whenever the broker sends `marker`. Returns the times of the cuts."""
        cuts, forward = [], proxy._End.dataReceived

        def received(end, data):
            if marker in data:
                cuts.append(self.reactor.seconds())
                self.proxy.cut()
            else:
                forward(end, data)

        self.patch(proxy._End, "dataReceived", received)
        return cuts

    async def reconnected(self, service, times=1):
        counters = service.brokers["main"].counters
        await self.until(lambda: counters["reconnects", ""] >= times and service.status().ready)
