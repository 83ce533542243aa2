"""What a copy keeps of its original, at the edges of time and size."""

from proton import Message, symbol

from tests.amqp import wire
from tests.amqp.cases import RabbitCase
from twisted_stream import Outcome
from twisted_stream.headers import RETRY_COUNT
from twisted_stream.interfaces import Outgoing

LIMIT = 16 * 1024 * 1024


class SizeTests(RabbitCase):
    async def dead_letter_of(self, envelope):
        """Drop a message of exactly the size that RabbitMQ takes."""
        queue, dead = self.make_queue(), self.make_queue()
        body = b"x" * (LIMIT - len(envelope) - 8)
        self.send_encoded(queue, envelope + wire.section(wire.DATA, body))
        probe = await self.consume(queue, lambda *_: Outcome.drop(), bytes, dead_letter=dead)
        [letter] = await self.receive(dead)
        await self.leaves(probe, queue, 0)
        self.assertTrue(letter.body == body)
        return letter

    async def test_dead_letter_of_a_bare_body_at_the_limit_arrives(self):
        await self.dead_letter_of(b"")

    async def test_dead_letter_at_the_limit_keeps_what_the_sender_gave_it(self):
        envelope = wire.encoded(
            durable=True, id="1", properties={"a": 1}, annotations={symbol("x-own"): "b"}
        )
        letter = await self.dead_letter_of(envelope)
        self.assertEqual((letter.id, letter.properties, letter.durable), ("1", {"a": 1}, True))
        self.assertEqual(letter.annotations["x-own"], "b")


class ExpiryTests(RabbitCase):
    async def test_retry_copy_has_its_original_s_expiry_and_its_whole_delay(self):
        source, queue = self.make_queue(), self.make_queue()
        self.rabbit.send(source.name, [Message("a", ttl=2)])
        probe = await self.consume(source)
        await self.called(probe, 1)
        [call], began = probe.calls, self.reactor.seconds()
        copy = Outgoing.copy_of(call.message._delivery)
        copy.headers[RETRY_COUNT], copy.delay = "1", 4
        probe.service.brokers["main"].sender(queue).send(copy)
        [arrived] = await self.receive(queue)
        self.assertGreaterEqual(self.reactor.seconds() - began, 4)
        self.assertEqual(arrived.ttl, 0)
        self.assertApproximates(arrived.expiry_time, call.at + 2, 0.5)
