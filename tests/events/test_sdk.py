"""CloudEvents exchanged with the official SDK, through RabbitMQ and ministack."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

import proton
from cloudevents.core.bindings import amqp
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from tests.amqp.cases import Case, RabbitCase
from tests.conformance.rigs import OnMinistack, new_name
from tests.ops.cli.harness import CommandTestCase, Rabbit
from tests.support.ministack import ministack
from twisted_stream import CloudEvents
from twisted_stream.aws import SnsTopic, SqsQueue

EVENTS = CloudEvents(source="urn:shop", type="shop.placed")
TIME = datetime(2024, 5, 6, 7, 8, 9, 250000, tzinfo=UTC)
ATTRIBUTES = {
    "specversion": "1.0",
    "id": "e1",
    "source": "urn:shop",
    "type": "shop.placed",
    "subject": "lamp é",
    "time": TIME,
    "tenant": 7,
    "urgent": True,
}
GIVEN = {f"ce-{name}": ATTRIBUTES[name] for name in ("id", "subject", "time", "tenant", "urgent")}


@dataclass
class Order:
    id: int


# Our payload, the SDK's data, and its content type.
DATA = [
    (Order(7), {"id": 7}, "application/json"),
    ("é", "é", "text/plain; charset=utf-8"),
    (b"\0\xff", b"\0\xff", "application/octet-stream"),
]


def from_proton(message):
    properties = {"content-type": message.content_type}
    return amqp.from_amqp_event(amqp.AMQPMessage(properties, message.properties, message.body))


class Exchanges:
    async def test_the_sdk_reads_ours(self):
        queue = self.make_queue()
        for payload, data, content_type in DATA:
            await self.send(queue, payload, codec=EVENTS, headers=GIVEN)
            event = await self.sdk_receives(queue)
            self.assertEqual(event.get_data(), data)
            self.assertEqual(event.get_attributes(), ATTRIBUTES | {"datacontenttype": content_type})

    async def test_we_read_the_sdk_s_in_both_modes_with_and_without_a_content_type(self):
        for payload, data, content_type in DATA:
            queue = self.make_queue()
            for mode in (amqp.to_binary_event, amqp.to_structured_event):
                for label in ({}, {"datacontenttype": content_type}):
                    await self.sdk_sends(queue, mode(CloudEvent(ATTRIBUTES | label, data)))
            probe = await self.consume(queue, takes=type(payload), codec=EVENTS)
            await self.called(probe, 4)
            self.assertEqual(probe.payloads, [payload] * 4)
            for call in probe.calls:
                shown = {name: call.message.headers[f"ce-{name}"] for name in ATTRIBUTES}
                shown["time"] = datetime.fromisoformat(shown["time"])
                # SQS has no booleans.
                shown["urgent"] = shown["urgent"] in (True, "true")
                self.assertEqual(shown, ATTRIBUTES)


class RabbitTests(Exchanges, RabbitCase):
    async def sdk_receives(self, queue):
        [message] = await self.receive(queue)
        self.assertEqual((message.properties["cloudEvents_id"], message.inferred), ("e1", True))
        return from_proton(message)

    async def sdk_sends(self, queue, made):
        properties = dict(made.application_properties)
        if "cloudEvents_time" in properties:
            properties["cloudEvents_time"] = proton.timestamp(properties["cloudEvents_time"])
        message = proton.Message(made.application_data, inferred=True, properties=properties)
        message.content_type = made.properties.get("content-type")
        self.rabbit.send(queue.name, [message])


class MinistackTests(Exchanges, OnMinistack, Case):
    async def sdk_receives(self, queue):
        sqs = ministack().client("sqs")
        url = sqs.get_queue_url(QueueName=queue.name)["QueueUrl"]
        [message] = sqs.receive_message(QueueUrl=url, WaitTimeSeconds=5)["Messages"]
        sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
        return JSONFormat().read(CloudEvent, message["Body"])

    async def sdk_sends(self, queue, made):
        # The SDK has no client for SQS, so a plain publish carries what it made.
        headers = made.properties | made.application_properties
        await self.send(queue, made.application_data, headers=headers)

    async def test_the_sdk_reads_what_we_publish_to_a_topic(self):
        topic = SnsTopic(new_name(), create=True)
        queue = SqsQueue(new_name(), wait=1, create=True, topics=[topic])
        await (await self.consume(queue)).service.stopService()
        await self.send(topic, Order(7), codec=EVENTS)
        event = await self.sdk_receives(queue)
        self.assertEqual((event.get_type(), event.get_data()), ("shop.placed", {"id": 7}))


class CommandTests(CommandTestCase):
    def setUp(self):
        self.broker = Rabbit(self)
        self.queue = self.broker.queue()
        app = "from twisted_stream import CloudEvents\n"
        app += f'handler("h", "{self.queue}", codec=CloudEvents(source="urn:shop"))'
        self.configure(self.broker.table, app)

    def test_publish_sends_its_json_as_an_event_s_data(self):
        payload = '{"price": 0.10000000000000000001}'
        self.cli("publish", self.queue, "--header", "ce-type=priced", payload)
        [message] = self.broker.client.receive(self.queue)
        event = from_proton(message)
        self.assertEqual((event.get_type(), event.get_data()), ("priced", json.loads(payload)))
        self.assertEqual(message.body.decode(), payload)

    def test_publish_asks_for_a_type(self):
        self.assertIn("ce-type", self.refusal("publish", self.queue, "{}"))
