"""Knowing a broker by its open frame or by ``dialect``, and what follows from that."""

from proton import Message, symbol

from tests.amqp.cases import ArtemisCase, EmbeddedCase, RabbitCase
from tests.amqp.wire import decoded
from tests.support.servers import LOOPBACK
from twisted_stream import DISCARD, Outcome, Refused
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.embedded.amqp import connection
from twisted_stream.embedded.amqp import server as server_module


class StrangerTests(EmbeddedCase):
    """The embedded broker, with another open frame."""

    async def stranger(self, *offers, **options):
        test = self

        class Stranger(connection.AmqpConnection):
            def _on_open(self, event):
                test.hostname = event.connection.remote_hostname
                event.connection.properties = {symbol("product"): "something else"}
                event.connection.offered_capabilities = list(offers)
                event.connection.open()

        self.patch(server_module, "AmqpConnection", Stranger)
        port = self.reactor.listenTCP(0, self.server, interface=LOOPBACK)
        self.addCleanup(port.stopListening)
        url = f"amqp://{LOOPBACK}:{port.getHost().port}"
        return await self.start(None, AmqpBroker(url, **options))

    async def assert_schedules(self, service):
        now = self.reactor.seconds()
        await service.publish("later", "a", delay=600)
        [message] = map(decoded, self.server.queued("later"))
        self.assertApproximates(message.annotations["x-opt-delivery-time"] / 1000, now + 600, 5)

    async def test_delay_is_sent_where_it_is_offered(self):
        await self.assert_schedules(await self.stranger("DELAYED_DELIVERY"))

    async def test_delay_is_refused_where_it_is_not(self):
        service = await self.stranger()
        error = await self.failure(service.publish("later", "a", delay=600), Refused)
        self.assertIn("does not schedule", str(error))
        self.assertEqual(self.server.queued("later"), [])

    async def test_given_dialect_wins_over_the_open_frame(self):
        await self.assert_schedules(await self.stranger(dialect="artemis"))

    async def test_virtual_host_is_spelled_as_the_dialect_has_it(self):
        for dialect, spelled in {None: "vhost:shop", "artemis": "shop", "generic": "shop"}.items():
            await self.stranger(virtual_host="shop", dialect=dialect)
            self.assertEqual(self.hostname, spelled)


class ArtemisTests(ArtemisCase):
    async def test_it_is_known_by_its_open_frame(self):
        service = await self.start()
        self.assertEqual(service.brokers["main"]._connector.dialect.traits.title, "Artemis")

    async def test_generic_dialect_delays_and_shares_a_subscription(self):
        topic = AmqpAddress.topic(self.artemis.topic(self), subscription=self.artemis.name(self))
        probe = await self.consume(topic, broker=AmqpBroker(self.artemis.url, dialect="generic"))
        sent = self.reactor.seconds()
        await probe.service.publish(topic, "a", delay=0.5)
        await self.called(probe, 1)
        self.assertGreater(self.reactor.seconds() - sent, 0.49)

    async def test_copy_sheds_what_any_broker_adds_or_obeys(self):
        queue, dead = self.make_queue(), self.make_queue()
        annotations = {symbol(name): "1" for name in ("x-routing-key", "x-opt-ORIG-QUEUE", "x-own")}
        original = Message("a", properties={"_AMQ_DUPL_ID": "1"}, annotations=annotations)
        self.artemis.send(queue.name, [original])
        await self.consume(queue, lambda *_: Outcome.drop(), dead_letter=dead)
        await self.until(lambda: self.depth(dead) == 1)
        [letter] = self.artemis.receive(dead.name)
        self.assertEqual(set(letter.annotations) & set(annotations), {"x-own"})
        self.assertNotIn("_AMQ_DUPL_ID", letter.properties)


class RabbitTests(RabbitCase):
    async def test_queue_s_facts_are_read_again_at_each_attach(self):
        # A classic queue counts no attempts, so the old queue's facts would retry for ever.
        queue = self.make_queue("quorum")
        options = {"max_attempts": 3, "dead_letter": DISCARD}
        probe = await self.consume(queue, lambda *_: Outcome.retry(), **options)
        self.rabbit.delete(queue.name)
        self.rabbit.declare(queue.name, "classic")
        self.rabbit.send(queue.name, ["a"])
        await self.called(probe, 3)
        self.assertEqual(probe.attempts, [1, 2, 3])
