"""Messages and requests both ways with real JMS clients, through Artemis."""

import time
from functools import cached_property
from uuid import UUID

from proton import char, timestamp
from twisted.internet.defer import Deferred

from tests.amqp.cases import ArtemisCase
from tests.support.jms import jms
from twisted_stream import Json, Outcome, RequestTimeout
from twisted_stream.amqp import AmqpAddress


def shout(text, ctx):
    return text.upper()


class JmsCase(ArtemisCase):
    @cached_property
    def artemis(self):
        return jms()

    def jms(self, verb, place, *body, **details):
        return self.artemis.order(self.client, verb, place.name, *body, **details)


class Exchanges:
    async def test_text_is_a_text_message_and_a_typed_value_is_bytes(self):
        queue, service = self.make_queue(), await self.start()
        await service.publish(queue, "é")
        await service.publish(queue, {"id": 7})
        await service.publish(queue, {"id": 8}, codec=Json(text=True))
        self.assertEqual((await self.jms("receive", queue))["text"], "é")
        second, third = await self.jms("receive", queue), await self.jms("receive", queue)
        # Artemis and Qpid may show JSON as text, by its content type.
        self.assertEqual(second.get("bytes") or second["text"], '{"id":7}')
        self.assertEqual(third["text"], '{"id":8}')

    async def test_priority_ttl_and_subject_are_the_jms_fields(self):
        queue = self.make_queue()
        await self.send(queue, "a", priority=8, ttl=600, subject="Order")
        got = await self.jms("receive", queue)
        self.assertEqual((got["priority"], got["type"]), (8, "Order"))
        self.assertApproximates(got["expiration"] / 1000, time.time() + 600, 60)

    async def test_headers_have_types_that_jms_can_read(self):
        queue = self.make_queue()
        given = {"u": UUID(int=7), "i": -7, "l": 2**40, "b": True, "d": 1.5}
        await self.send(
            queue, "a", key="k", headers=given | {"t": timestamp(2**41), "c": char("x")}
        )
        found = (await self.jms("receive", queue))["properties"]
        expected = {
            "u": ["String", str(UUID(int=7))],
            "i": ["Integer", "-7"],
            "l": ["Long", str(2**40)],
            "b": ["Boolean", "true"],
            "d": ["Double", "1.5"],
            "t": ["Long", str(2**41)],
            "c": ["String", "x"],
            "JMSXGroupID": ["String", "k"],
        }
        self.assertEqual({name: found.get(name) for name in expected}, expected)

    async def test_text_bytes_and_map_messages_decode_alike(self):
        queue = self.make_queue()
        await self.jms("send", queue, '{"name": "é"}')
        await self.jms("send", queue, '{"name": "é"}', kind="bytes")
        await self.jms("send", queue, "é", kind="map")
        calls = await self.take(queue, 3, dict[str, str])
        self.assertEqual([call.payload for call in calls], [{"name": "é"}] * 3)

    async def test_jms_fields_are_on_the_message(self):
        queue, properties = self.make_queue(), {"n": 7, "JMSXGroupID": "k", "JMSXGroupSeq": 3}
        await self.jms("send", queue, "a", type="T", priority=8, ttl=600_000, properties=properties)
        message = (await self.take(queue, 1))[0].message
        fields = [message.metadata[name] for name in ("subject", "priority", "group_sequence")]
        self.assertEqual((fields, message.key), (["T", 8, 3], "k"))
        self.assertApproximates(message.expires_at, time.time() + 600, 60)
        self.assertEqual(f"{message.headers['n']}", "7")
        self.assertNotIn("JMSXDeliveryCount", message.headers)

    async def test_wildcard_s_reader_sees_the_real_address(self):
        name = self.artemis.name(self, "orders")
        self.addCleanup(self.artemis.delete, f"{name}.eu")
        probe = await self.consume(AmqpAddress.topic(f"{name}.*"))
        await self.jms("send", AmqpAddress.topic(f"{name}.eu"), "a", topic=True)
        await self.called(probe, 1)
        self.assertEqual(probe.calls[0].message.metadata["address"], f"{name}.eu")

    async def test_object_message_is_dead_lettered_with_the_cause(self):
        queue, dead = self.make_queue(), self.make_queue()
        await self.jms("send", queue, "a", kind="object")
        await self.consume(queue, takes=dict, dead_letter=dead)
        [letter] = await self.receive(dead)
        self.assertIn("ObjectMessage", letter.properties["x-ruststream-dead-reason"])

    async def test_dead_letter_is_still_a_text_message_with_its_int(self):
        queue, dead = self.make_queue(), self.make_queue()
        await self.jms("send", queue, "a", type="T", properties={"n": 7})
        await self.consume(queue, lambda *_: Outcome.drop(), dead_letter=dead)
        got = await self.jms("receive", dead)
        self.assertEqual((got["text"], got["type"]), ("a", "T"))
        self.assertEqual(got["properties"]["n"], ["Integer", "7"])

    async def test_ttl_that_ends_while_prefetched_expires_the_message(self):
        expired, gate = self.make_queue(), Deferred()
        queue = self.make_queue({"expiryAddress": expired.name})
        probe = await self.consume(queue, lambda text, _: gate if text == "slow" else None)
        await self.send(queue, *["warm"] * 8, "slow")
        await self.called(probe, 9)
        await self.jms("send", queue, "brief", ttl=700)
        await self.until(
            lambda: self.artemis.attribute(f"queue.{queue.name}", "deliveringCount") == 2
        )
        await self.sleep(0.8)
        gate.callback(None)
        self.assertEqual((await self.jms("receive", expired))["text"], "brief")
        self.assertNotIn("brief", probe.payloads)

    async def test_requester_gets_a_reply_with_its_message_id(self):
        queue = self.make_queue()
        await self.consume(queue, shout)
        for kind in ("temporary-queue", "temporary-topic"):
            got = await self.jms("request", queue, "ping", replyTo=kind)
            self.assertEqual(got["reply"]["text"], "PING")
            self.assertEqual(got["reply"]["correlationId"], got["id"])

    async def test_reply_waits_in_a_queue_that_did_not_exist(self):
        queue, replies = self.make_queue(), AmqpAddress.queue(self.artemis.name(self))
        await self.jms("send", queue, "ping", replyTo=replies.name, correlationId="c-1")
        self.artemis.delete(replies.name)
        probe = await self.consume(queue, shout)
        await self.called(probe, 1)
        await self.leaves(probe, queue, 0)
        got = await self.jms("receive", replies)
        self.assertEqual((got["text"], got["correlationId"]), ("PING", "c-1"))

    async def ask(self, queue, echo, **options):
        service = await self.start()
        asking = service.request(queue, "ping", str, **options)
        request = await self.jms("respond", queue, "pong", echo=echo)
        self.assertEqual(request["text"], "ping")
        return await asking

    async def test_responder_that_echoes_the_correlation_id_is_heard(self):
        self.assertEqual(await self.ask(self.make_queue(), "JMSCorrelationID"), "pong")

    async def test_responder_that_echoes_the_message_id_is_heard(self):
        self.assertEqual(await self.ask(self.make_queue(), "JMSMessageID"), "pong")


class Departures:
    """The OpenWire client's temporary queue outlives its order."""

    async def test_reply_to_a_deleted_temporary_queue_is_logged_and_leaves_nothing(self):
        queue = self.make_queue()
        await self.jms("send", queue, "ping", replyTo="temporary-queue")
        probe = await self.consume(queue, shout)
        await self.until(lambda: "requester cannot be reached" in self.log)
        self.assertNotIn(probe.calls[0].message.headers["reply-to"], self.artemis.addresses())


class CoreTests(Exchanges, Departures, JmsCase):
    client = "core"


class QpidTests(Exchanges, Departures, JmsCase):
    client = "qpid"


class OpenWireTests(Exchanges, JmsCase):
    client = "openwire"

    async def test_responder_that_echoes_the_message_id_is_heard(self):
        """Artemis shows it an id of the broker's own, so its reply can only be logged."""
        await self.failure(self.ask(self.make_queue(), "JMSMessageID", timeout=2), RequestTimeout)
        self.assertIn("matches no waiting request", self.log)
