"""Topics and durable subscriptions."""

from types import SimpleNamespace

from proton import Message

from tests.amqp.cases import EmbeddedCase, RabbitCase, app_reading
from tests.conformance.rigs import new_name
from twisted_stream import ConfigError, Outcome
from twisted_stream.amqp import AmqpAddress
from twisted_stream.testing.conformance_harness import numbered


class TopicChecks:
    def setUp(self):
        super().setUp()
        self.topic = AmqpAddress.topic(new_name())

    def durable(self, name="billing", **options):
        return AmqpAddress.topic(self.topic.name, subscription=name, **options)

    async def test_every_subscriber_gets_each_message_and_a_retry_reaches_only_its_own(self):
        def retry_once(text, ctx):
            return Outcome.retry() if ctx.attempt == 1 else None

        steady = await self.consume(self.topic)
        retrying = [await self.consume(each, retry_once) for each in (self.topic, self.durable())]
        await self.send(self.topic, "a")
        for probe in retrying:
            await self.called(probe, 2)
        await self.sleep(0.1)
        self.assertEqual([p.attempts for p in (steady, *retrying)], [[1], [1, 2], [1, 2]])

    async def test_only_a_durable_subscription_gets_what_came_during_a_deploy(self):
        for source in (self.topic, self.durable()):
            await (await self.consume(source)).service.stopService()
        await self.send(self.topic, "during")
        plain, durable = await self.consume(self.topic), await self.consume(self.durable())
        await self.send(self.topic, "after")
        await self.called(plain, 1)
        await self.called(durable, 2)
        self.assertEqual((plain.payloads, durable.payloads), (["after"], ["during", "after"]))

    async def test_replicas_share_a_durable_subscription(self):
        one, other = [await self.consume(self.durable(credit=2)) for _ in range(2)]
        await self.send(self.topic, *numbered(40))
        await self.until(lambda: len(one.calls) + len(other.calls) >= 40)
        self.assertEqual(sorted(one.payloads + other.payloads), numbered(40))
        self.assertTrue(one.calls and other.calls)


class RabbitTopicTests(TopicChecks, RabbitCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(self.rabbit.delete, f"{self.topic.name}:billing")

    async def test_plain_proton_publishes_through_amq_topic(self):
        probe = await self.consume(self.topic)
        with self.rabbit.connect() as connection:
            connection.create_sender(f"/exchanges/amq.topic/{self.topic.name}").send(Message("a"))
        await self.called(probe, 1)
        self.assertEqual(probe.payloads, ["a"])

    async def test_plain_subscription_outlives_a_lost_connection(self):
        probe = await self.consume(self.topic, broker=self.proxied())
        self.proxy.refusing = True
        await self.proxy.cut()
        await self.send(self.topic, "meanwhile")
        self.proxy.heal()
        await self.called(probe, 1)
        self.assertEqual(probe.payloads, ["meanwhile"])

    async def test_selector_is_refused_at_the_start(self):
        app = app_reading(self.durable(selector="region = 'eu'"))
        self.assertIn("selector", str(await self.refusal_to_start(app, ConfigError)))


class JmsMappingTests(TopicChecks, EmbeddedCase):
    def receivers(self):
        return [attach for attach in self.server.attaches if attach.role == "receiver"]

    async def test_durable_attach_is_a_shared_global_subscription(self):
        await self.consume(self.durable(selector="region = 'eu'"))
        [attach] = self.receivers()
        self.assertEqual((attach.name, attach.address), ("billing|global", self.topic.name))
        self.assertEqual(set(attach.capabilities), {"topic", "shared", "global"})
        self.assertEqual((attach.durability, attach.expiry), ("unsettled-state", "never"))
        selector = attach.filter["jms-selector"]
        self.assertEqual((selector.descriptor, selector.value), (0x468C00000004, "region = 'eu'"))

    async def test_second_link_of_a_connection_takes_a_numbered_name(self):
        broker = self.make_broker()
        await self.consume(self.durable(), broker=broker)
        idle = SimpleNamespace(
            name="idle", capacity=1, ordered=False, wants_dead_letter_queue=False, max_attempts=None
        )
        idle.adapt = idle.demand = idle.has_room = lambda *_: None
        second = broker.subscribe(self.durable(), idle)
        self.addCleanup(second.close, 1)
        await second.open()
        self.assertEqual([a.name for a in self.receivers()], ["billing|global", "billing|global2"])

    async def test_stop_detaches_a_durable_link_and_closes_a_plain_one(self):
        for source in (self.durable(), self.topic):
            await (await self.consume(source)).service.stopService()
        durable, plain = self.receivers()
        self.assertEqual((durable.closed, plain.closed), (False, True))
        self.assertEqual((plain.durability, plain.expiry), ("none", "link-detach"))

    async def test_capability_tells_a_queue_from_a_topic(self):
        service = await self.start()
        for make in (AmqpAddress.queue, AmqpAddress.topic, AmqpAddress.raw):
            await service.publish(make("place"), "a")
        sent = [(attach.address, attach.capabilities) for attach in self.server.attaches]
        self.assertEqual(sent, [("place", ("queue",)), ("place", ("topic",)), ("place", ())])

    async def test_selector_picks_by_header(self):
        probe = await self.consume(self.durable(selector="region = 'eu'"))
        for region in ("us", "eu"):
            await self.send(self.topic, region, headers={"region": region})
        await self.called(probe, 1)
        self.assertEqual(probe.payloads, ["eu"])
