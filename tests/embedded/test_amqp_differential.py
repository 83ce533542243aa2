"""One set of tests for the embedded broker and for real Artemis."""

from proton import Message

from tests.amqp.cases import ArtemisCase, EmbeddedCase, app_reading
from tests.conformance.rigs import new_name
from twisted_stream import NotFound, Outcome, Refused
from twisted_stream.amqp import AmqpAddress

SELECTED = {
    "JMSType = 'a'": {"subject": "a"},
    "JMSCorrelationID = 'a'": {"correlation_id": "a"},
    "JMSXGroupID = 'a'": {"group_id": "a"},
    "JMSPriority > 4": {"priority": 5},
    "n BETWEEN 1 AND 3 AND s LIKE 'a_%'": {"properties": {"n": 2, "s": "abc"}},
    "NOT (n = 1)": {"properties": {"n": 2}},
}


class Checks:
    async def received(self, probes, *expected):
        for probe, payloads in zip(probes, expected, strict=True):
            await self.called(probe, len(payloads))
        await self.sleep(0.1)
        self.assertEqual([probe.payloads for probe in probes], list(expected))

    async def members(self, *, multicast):
        address = self.name()
        queues = [AmqpAddress.queue(f"{address}::{self.name()}") for _ in range(2)]
        for queue in queues:
            self.declare(queue.name, multicast)
        return address, queues, [await self.consume(queue) for queue in queues]

    async def test_multicast_queues_each_get_the_topic_s_messages_and_only_their_own(self):
        address, queues, probes = await self.members(multicast=True)
        await self.send(AmqpAddress.topic(address), "all")
        await self.send(queues[1], "own")
        await self.received(probes, ["all"], ["all", "own"])

    async def test_anycast_queues_share_their_address_s_messages(self):
        address, _, probes = await self.members(multicast=False)
        await self.send(AmqpAddress.queue(address), "a", "a")
        await self.received(probes, ["a"], ["a"])

    async def test_queue_goes_by_its_bare_name_too(self):
        _, queues, probes = await self.members(multicast=False)
        await self.send(AmqpAddress.queue(queues[0].name.partition("::")[2]), "a")
        await self.received(probes, ["a"], [])

    async def test_queue_on_its_own_address_has_both_names(self):
        queue = self.make_queue()
        probe = await self.consume(AmqpAddress.queue(f"{queue.name}::{queue.name}"))
        await self.send(queue, "a")
        await self.received([probe], ["a"])

    async def test_queue_is_not_found_on_another_address(self):
        _, queues, _ = await self.members(multicast=False)
        elsewhere = f"{self.name()}::{queues[0].name.partition('::')[2]}"
        await self.failure((await self.start()).publish(elsewhere, "a"), NotFound)

    async def test_subscription_can_be_read_as_a_queue(self):
        topic = AmqpAddress.topic(self.name(), subscription=self.name())
        await (await self.consume(topic)).service.stopService()
        await self.send(topic, "a")
        queue = AmqpAddress.queue(f"{topic.name}::{topic.subscription}:global")
        await self.received([await self.consume(queue)], ["a"])

    async def test_selector_sees_headers_and_the_fields_that_jms_names(self):
        for selector, fields in SELECTED.items():
            queue = self.make_queue(selector=selector)
            self.put(queue, Message("other"), Message("wanted", **fields))
            probe = await self.consume(queue)
            await self.called(probe, 1)
            await self.leaves(probe, queue, 1)
            self.assertEqual(probe.payloads, ["wanted"], selector)

    async def test_duplicate_id_is_stored_once(self):
        queue = self.make_queue()
        self.put(queue, *(Message("a", properties={"_AMQ_DUPL_ID": each}) for each in "121"))
        self.assertEqual(self.depth(queue), 2)

    async def test_retry_is_counted_for_its_message_alone(self):
        queue = self.make_queue(credit=1)
        await self.send(queue, "a", "b")
        probe = await self.consume(queue, lambda _, c: Outcome.retry() if c.attempt < 2 else None)
        await self.called(probe, 4)
        calls = sorted((call.payload, call.attempt) for call in probe.calls)
        self.assertEqual(calls, [("a", 1), ("a", 2), ("b", 1), ("b", 2)])


class ArtemisTests(Checks, ArtemisCase):
    def name(self):
        return self.artemis.name(self)

    def declare(self, name, multicast):
        address, queue = name.split("::")
        self.artemis.declare(queue, address, multicast=multicast)

    def put(self, queue, *messages):
        self.artemis.send(queue.name, messages)


class EmbeddedTests(Checks, EmbeddedCase):
    name = staticmethod(new_name)

    def declare(self, name, multicast):
        """It makes a queue when that is first named."""

    def put(self, queue, *messages):
        for message in messages:
            self.server.put(queue.name, message.encode())

    async def test_what_is_not_modelled_is_refused(self):
        for source in (AmqpAddress.queue("a.*"), AmqpAddress.queue("a", selector="AMQSize > 9")):
            self.assertIn("model", str(await self.refusal_to_start(app_reading(source), Refused)))
