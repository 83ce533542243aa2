"""Where messages go on real Artemis, whose routing differs from release to release."""

from twisted.internet.defer import gatherResults

from tests.amqp.cases import ArtemisCase
from tests.amqp.test_topics import TopicChecks
from tests.support.artemis import OLDEST
from twisted_stream import Outcome
from twisted_stream.amqp import AmqpAddress
from twisted_stream.testing.conformance_harness import numbered


class RoutingChecks(TopicChecks):
    def setUp(self):
        super().setUp()
        self.addCleanup(self.artemis.delete, self.topic.name)

    async def test_queue_that_a_publish_creates_keeps_the_message(self):
        queue = AmqpAddress.queue(self.artemis.name(self))
        await self.send(queue, "a")
        self.assertEqual(self.artemis.attribute(f"queue.{queue.name}", "routingType"), "ANYCAST")
        self.assertEqual([call.payload for call in await self.take(queue, 1)], ["a"])

    async def test_plain_proton_reaches_a_queue_and_a_topic(self):
        for source in (self.make_queue(), self.topic):
            probe = await self.consume(source)
            self.artemis.send(source.name, ["a"], multicast=source.is_topic)
            await self.called(probe, 1)
            self.assertEqual(probe.payloads, ["a"])

    async def test_selector_picks_by_header(self):
        selector = "region = 'eu'"
        sources = (
            AmqpAddress.topic(self.topic.name, selector=selector),
            self.durable(selector=selector),
        )
        probes = [await self.consume(source) for source in sources]
        for region in ("us", "eu"):
            await self.send(self.topic, region, headers={"region": region})
        for probe in probes:
            await self.called(probe, 1)
            self.assertEqual(probe.payloads, ["eu"])

    async def test_each_request_gets_its_own_reply(self):
        queue, service = self.make_queue(), await self.start()
        await self.consume(queue, lambda text, _: f"re: {text}")
        replies = await gatherResults([service.request(queue, text, str) for text in numbered(20)])
        self.assertEqual(replies, [f"re: {text}" for text in numbered(20)])

    async def test_dropped_message_goes_to_the_broker_s_dead_letter_address(self):
        dead = self.make_queue()
        queue = self.make_queue({"deadLetterAddress": dead.name})
        await self.send(queue, "a")
        probe = await self.consume(queue, lambda *_: Outcome.drop())
        [letter] = await self.receive(dead)
        await self.leaves(probe, queue, 0)
        self.assertEqual(letter.annotations["x-opt-ORIG-QUEUE"], queue.name)

    async def test_dead_letter_of_a_queue_or_a_subscription_reaches_the_named_queue(self):
        for source in (self.make_queue(), self.durable()):
            dead = self.make_queue()
            probe = await self.consume(
                source, lambda *_: Outcome.retry(), max_attempts=2, dead_letter=dead
            )
            await self.send(self.topic if source.is_topic else source, "a")
            self.assertEqual([call.payload for call in await self.take(dead, 1)], ["a"])
            self.assertEqual(probe.attempts, [1, 2])

    async def test_delayed_retry_comes_back_to_its_queue(self):
        queue = self.make_queue()
        await self.send(queue, "a")
        probe = await self.consume(
            queue, lambda _, ctx: Outcome.retry_after(0.5) if ctx.attempt == 1 else None
        )
        await self.called(probe, 2)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.attempts, [1, 2])
        self.assertGreaterEqual(probe.calls[1].at - probe.calls[0].at, 0.49)

    async def test_scheduled_retry_copy_reaches_one_subscription_alone(self):
        own, other = [await self.consume(self.durable(name)) for name in ("billing", "audit")]
        target, began = f"{self.topic.name}::billing:global", self.reactor.seconds()
        count = {"x-ruststream-retry-count": "3"}
        await self.send(AmqpAddress.raw(target), "a", delay=0.5, headers=count)
        await self.called(own, 1)
        await self.sleep(self.quiet)
        self.assertEqual((own.attempts, other.attempts), ([4], []))
        self.assertGreaterEqual(own.calls[0].at - began, 0.49)


class LatestTests(RoutingChecks, ArtemisCase):
    pass


class OldestTests(RoutingChecks, ArtemisCase):
    artemis_version = OLDEST
