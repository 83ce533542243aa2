"""Messages and requests both ways with an AMQP 0-9-1 client, through RabbitMQ."""

import gzip
from functools import cached_property

import pika

from tests.amqp.cases import RabbitCase
from twisted_stream import Outcome
from twisted_stream.amqp import AmqpAddress


def retry_once(_, ctx):
    return Outcome.retry() if ctx.attempt == 1 else None


class PikaTests(RabbitCase):
    @cached_property
    def channel(self):
        connection = pika.BlockingConnection(pika.URLParameters(self.rabbit.url))
        self.addCleanup(connection.close)
        channel = connection.channel()
        channel.confirm_delivery()
        return channel

    def put(self, place, body=b"a", **properties):
        exchange = "amq.topic" if place.is_topic else ""
        self.channel.basic_publish(exchange, place.name, body, pika.BasicProperties(**properties))

    async def get(self, queue):
        await self.until(lambda: self.depth(queue))
        return self.channel.basic_get(queue.name, auto_ack=True)[1:]

    async def test_text_arrives_as_its_bytes(self):
        queue = self.make_queue()
        await self.send(queue, "héllo")
        properties, body = await self.get(queue)
        self.assertEqual(body, "héllo".encode())
        self.assertEqual(
            (properties.content_type, properties.type), ("text/plain; charset=utf-8", None)
        )

    async def test_options_are_its_properties(self):
        queue, headers = self.make_queue(), {"content-encoding": "br", "x-n": 7}
        await self.send(queue, b"a", priority=4, ttl=600, subject="Order", headers=headers)
        got, _ = await self.get(queue)
        self.assertEqual((got.priority, got.expiration, got.type), (4, "600000", "Order"))
        self.assertEqual((got.content_encoding, got.headers["x-n"]), ("br", 7))

    async def test_properties_and_x_headers_arrive_as_the_sender_meant(self):
        queue, headers = self.make_queue(), {"x-event-type": "paid", "partition-key": "k"}
        self.put(
            queue,
            headers=headers | {"table": {"a": 1}},
            app_id="shop",
            type="Order",
            content_encoding="br",
        )
        message = (await self.take(queue, 1))[0].message
        self.assertEqual(message.header("content-encoding"), "br")
        self.assertEqual(message.headers, headers | {"content-encoding": "br"})
        self.assertEqual(
            (message.metadata["group_id"], message.metadata["subject"]), ("shop", "Order")
        )

    async def test_x_header_chooses_a_handler(self):
        queue = self.make_queue()
        self.put(queue, headers={"x-event-type": "paid"})
        await self.called(await self.consume(queue, when={"x-event-type": "paid"}), 1)

    async def test_gzip_body_is_unpacked(self):
        queue = self.make_queue()
        self.put(queue, gzip.compress(b'{"id": 7}'), content_encoding="gzip")
        self.assertEqual((await self.take(queue, 1, dict))[0].payload, {"id": 7})

    async def test_dead_letter_keeps_what_the_sender_set(self):
        queue, dead = self.make_queue(), self.make_queue()
        alike = {
            "x-exchange-rate": 2,
            "x-ccy": "EUR",
            "x-last-death-toll": 0,
            "x-routing-keys": "a",
        }
        headers = alike | {"partition-key": "k", "x-table": {"a": 1}}
        fields = {"app_id": "shop", "type": "Order", "content_encoding": "br", "priority": 4}
        self.put(queue, headers=headers, **fields)
        await self.consume(queue, lambda *_: Outcome.drop(), dead_letter=dead)
        got, _ = await self.get(dead)
        self.assertEqual({name: got.headers.get(name) for name in headers}, headers)
        self.assertEqual({name: getattr(got, name) for name in fields}, fields)

    async def test_retry_copy_keeps_the_routing_key(self):
        name = self.rabbit.name(self)
        probe = await self.consume(AmqpAddress.topic(f"{name}.*"), retry_once)
        self.put(AmqpAddress.topic(f"{name}.eu"), headers={"x-event-type": "paid"})
        await self.called(probe, 2)
        copy = probe.calls[1].message
        self.assertEqual(copy.metadata["address"], f"{name}.eu")
        self.assertEqual(copy.metadata["annotations"]["x-routing-key"], f"{name}.eu")
        self.assertEqual(copy.header("x-event-type"), "paid")

    async def test_requester_is_answered(self):
        queue, replies = self.make_queue(), self.make_queue()
        await self.consume(queue, lambda text, _: text.upper())
        self.put(queue, b"ping", reply_to=replies.name, correlation_id="c-1")
        got, body = await self.get(replies)
        self.assertEqual((body, got.correlation_id), (b"PING", "c-1"))

    async def test_direct_reply_to_is_answered(self):
        queue, replies = self.make_queue(), []
        await self.consume(queue, lambda text, _: text.upper())
        self.channel.basic_consume(
            "amq.rabbitmq.reply-to", lambda *got: replies.append(got[3]), True
        )
        self.put(queue, b"ping", reply_to="amq.rabbitmq.reply-to")
        await self.until(lambda: self.channel.connection.process_data_events() or replies)
        self.assertEqual(replies, [b"PING"])

    async def test_responder_is_heard(self):
        queue, service = self.make_queue(), await self.start()
        for echoed in ("correlation_id", "message_id"):
            asking = service.request(queue, "ping", str, timeout=10)
            request, body = await self.get(queue)
            replies = AmqpAddress.queue(request.reply_to)
            self.put(replies, body.upper(), correlation_id=getattr(request, echoed))
            self.assertEqual(await asking, "PING")
