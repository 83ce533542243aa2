"""Messages exchanged with plain Proton, through RabbitMQ."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

from proton import Message, float32, int32, symbol, timestamp, ubyte, ulong

from tests.amqp.cases import RabbitCase
from tests.amqp.wire import DATA, FOOTER, SEQUENCE, VALUE, section
from twisted_stream import Json, NotFound, Outcome
from twisted_stream.amqp import AmqpAddress

TYPED = {
    "text": "é",
    "raw": b"\0\xff",
    "flag": True,
    "small": ubyte(7),
    "int": int32(-7),
    "long": 2**40,
    "float": float32(1.5),
    "when": timestamp(1_700_000_000_000),
    "symbol": symbol("s"),
    "uuid": UUID(int=7),
    "nothing": None,
}


@dataclass
class Item:
    id: int
    name: str


def with_types(values):
    """Proton gives binary as a view, and equal numbers of different types compare equal."""
    plain = {k: bytes(v) if isinstance(v, memoryview) else v for k, v in values.items()}
    return {name: (type(plain[name]), plain[name]) for name in TYPED}


def drop(*_):
    return Outcome.drop()


class ReceivingTests(RabbitCase):
    async def test_every_shape_of_body_decodes_alike_and_none_breaks_the_link(self):
        text = '{"id": 7, "name": "lamp é"}'
        raw = text.encode()
        queue, dead = self.make_queue(), self.make_queue()
        self.send_encoded(
            queue,
            section(VALUE, None),
            section(VALUE, text),
            section(VALUE, raw),
            section(VALUE, json.loads(text)),
            section(DATA, raw),
            section(DATA, raw[:5]) + section(DATA, b"") + section(DATA, raw[5:]),
            section(DATA, raw + b" " * 3_000_000),
            section(DATA, raw) + section(FOOTER, {symbol("x-sum"): 1}),
        )
        probe = await self.consume(queue, takes=Item, dead_letter=dead)
        await self.called(probe, 7)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.payloads, [Item(7, "lamp é")] * 7)
        self.assertEqual([message.body for message in await self.receive(dead)], [None])
        self.assertNotIn("cannot read", self.log)

    async def test_sequence_sections_are_joined(self):
        queue = self.make_queue()
        self.send_encoded(queue, section(SEQUENCE, [1, 2]) + section(SEQUENCE, [3]))
        self.assertEqual((await self.take(queue, 1, Sequence[int]))[0].payload, [1, 2, 3])

    async def test_binary_in_a_map_body_decodes_as_bytes(self):
        queue, body = self.make_queue(), {"raw": bytes(range(100))}
        self.send_encoded(queue, section(VALUE, body))
        self.assertEqual((await self.take(queue, 1, dict[str, bytes]))[0].payload, body)

    async def test_properties_become_headers(self):
        queue = self.make_queue()
        fields = {"id": b"\1\2", "correlation_id": UUID(int=1), "group_id": "k", "reply_to": "r"}
        sent = Message("a", content_type="text/x", subject="s", properties=TYPED, **fields)
        self.rabbit.send(queue.name, [sent])
        [call] = await self.take(queue, 1)
        message, headers = call.message, call.message.headers
        self.assertEqual((message.id, message.key, message.metadata["subject"]), ("0102", "k", "s"))
        names = ("message-id", "correlation-id", "partition-key", "reply-to", "content-type")
        self.assertEqual([headers[name] for name in names], [*fields.values(), "text/x"])
        self.assertEqual(with_types(headers), with_types(TYPED | {"int": -7}))


class SendingTests(RabbitCase):
    async def test_payload_is_durable_json_in_one_data_section_with_no_envelope(self):
        queue = self.make_queue()
        await self.send(queue, Item(7, "lamp"))
        [message] = await self.receive(queue)
        self.assertEqual((message.body, message.inferred), (b'{"id":7,"name":"lamp"}', True))
        self.assertEqual((message.durable, message.content_type), (True, "application/json"))
        self.assertFalse(message.properties)

    async def test_text_is_a_data_section(self):
        queue = self.make_queue()
        await self.send(queue, "é", Item(7, "lamp"), codec=Json(text=True))
        bodies = [message.body for message in await self.receive(queue, 2)]
        self.assertEqual(bodies, ["é".encode(), b'{"id":7,"name":"lamp"}'])

    async def test_conventional_headers_are_amqp_properties(self):
        queue = self.make_queue()
        known = {"message-id": "m", "correlation-id": "c", "reply-to": "r", "content-type": "a/b"}
        await self.send(queue, b"a", key="k", headers=known | TYPED)
        [m] = await self.receive(queue)
        self.assertEqual([m.id, m.correlation_id, m.reply_to, m.content_type], [*known.values()])
        self.assertEqual((m.group_id, set(m.properties)), ("k", set(TYPED)))
        self.assertEqual(with_types(m.properties), with_types(TYPED))

    async def test_raw_address_reaches_an_exchange_and_an_unroutable_message_fails(self):
        queue = self.make_queue()
        self.rabbit.bind(queue.name, "amq.direct", queue.name)
        service = await self.start()
        await service.publish(AmqpAddress.raw(f"/exchanges/amq.direct/{queue.name}"), b"a")
        unbound = AmqpAddress.raw(f"/exchanges/amq.direct/not-{queue.name}")
        await self.failure(service.publish(unbound, b"b"), NotFound)
        self.assertEqual([message.body for message in await self.receive(queue)], [b"a"])


class CopyTests(RabbitCase):
    def original(self):
        return Message(
            {"id": 7},
            id=ulong(9),
            correlation_id=b"\0c",
            group_id="k",
            subject="s",
            priority=7,
            ttl=600,
            creation_time=1_700_000_000,
            user_id=self.rabbit.username.encode(),
            properties=TYPED,
            annotations={symbol("x-opt-jms-msg-type"): 2, symbol("x-request-id"): "r-1"},
        )

    def assert_is_the_original(self, copy):
        self.assertEqual((copy.body, copy.id, bytes(copy.correlation_id)), ({"id": 7}, 9, b"\0c"))
        self.assertEqual((copy.group_id, copy.subject, copy.priority), ("k", "s", 7))
        self.assertEqual((copy.creation_time, copy.durable), (1_700_000_000, True))
        self.assertEqual(with_types(copy.properties), with_types(TYPED))

    async def dead_letter(self):
        queue, dead = self.make_queue(), self.make_queue()
        self.rabbit.send(queue.name, [self.original()])
        await self.consume(queue, drop, bytes, dead_letter=dead)
        [letter] = await self.receive(dead)
        return letter

    async def test_dead_letter_keeps_the_body_and_typed_properties_and_never_expires(self):
        letter = await self.dead_letter()
        self.assert_is_the_original(letter)
        self.assertEqual((letter.ttl, letter.properties["x-ruststream-dead-attempts"]), (0, "1"))

    async def test_dead_letter_keeps_the_sender_s_annotations(self):
        annotations = (await self.dead_letter()).annotations
        self.assertEqual(annotations["x-opt-jms-msg-type"], 2)
        self.assertEqual(annotations.get("x-request-id"), "r-1")

    async def test_retry_copy_keeps_the_message_and_carries_a_decimal_count(self):
        queue = self.make_queue()
        self.rabbit.send(queue.name, [self.original()])
        probe = await self.consume(queue, lambda *_: Outcome.retry_after(2), bytes)
        await self.called(probe, 1)
        await probe.service.stopService()
        [copy] = await self.receive(queue)
        self.assert_is_the_original(copy)
        self.assertEqual(copy.properties["x-ruststream-retry-count"], "1")
        self.assertApproximates(copy.expiry_time, probe.calls[0].at + 600, 5)

    async def test_dead_letter_keeps_its_body_sections_byte_for_byte(self):
        queue, dead = self.make_queue(), self.make_queue()
        body = section(DATA, b"abc") + section(DATA, b"def")
        self.send_encoded(queue, body)
        await self.consume(queue, drop, bytes, dead_letter=dead)
        await self.until(lambda: self.depth(dead))
        with self.rabbit.connect() as connection:
            link = connection.create_receiver(f"/queues/{dead.name}", handler=object()).link
            link.flow(1)
            connection.wait(lambda: link.current and not link.current.partial)
            self.assertEqual(bytes(link.recv(link.current.pending))[-len(body) :], body)
