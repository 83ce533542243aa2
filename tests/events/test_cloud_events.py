import gzip
import json
from codecs import BOM_UTF8
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream import (
    App,
    CloudEvents,
    ConfigError,
    Context,
    DecodeError,
    EncodeError,
    Message,
    MessagePack,
    Outcome,
    Raw,
)
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SqsQueue
from twisted_stream.runtime.publish.publisher import encoded
from twisted_stream.sql import Outbox
from twisted_stream.testing import TestApp

STRUCTURED = {"content-type": "application/cloudevents+json"}
ATTRIBUTES = {"specversion": "1.0", "id": "e1", "source": "urn:them", "type": "placed"}


@dataclass
class Order:
    id: int


@dataclass
class Invoice:
    order: int


EVENTS = CloudEvents(source="urn:shop", type={Order: "placed", Invoice: "invoiced"})
ANY_TYPE = CloudEvents(source="urn:shop", type="any")


def event(**members):
    return json.dumps(ATTRIBUTES | members).encode()


class Behaviour:
    def start(self, takes=Order, codec=EVENTS, act=lambda payload, ctx: None, **options):
        self.got, self.headers = [], []

        def handle(payload, ctx: Context):
            self.got.append(payload)
            self.headers.append(ctx.message.headers)
            return act(payload, ctx)

        handle.__annotations__["payload"] = takes
        app = App("shop", codec=codec)
        app.include(handle, "in", dead_letter="dead", **options)
        return TestApp(app, self, kind=self.kind)

    def test_when_chooses_by_the_type_of_each_class(self):
        app, got = App("shop"), []

        @app.subscriber(
            "in", codec=CloudEvents(source="a", type={Order: "o"}), when={"ce-type": "o"}
        )
        def order(payload: Order):
            got.append(payload)

        @app.subscriber(
            "in", codec=CloudEvents(source="a", type={Invoice: "i"}), when={"ce-type": "i"}
        )
        def invoice(payload: Invoice):
            got.append(payload)

        TestApp(app, self, kind=self.kind).publish_all("in", [Invoice(1), Order(2)])
        self.assertEqual(got, [Invoice(1), Order(2)])

    def test_an_event_may_follow_a_byte_order_mark(self):
        self.start().publish("in", BOM_UTF8 + event(data={"id": 1}))
        self.assertEqual(self.got, [Order(1)])

    def test_a_neighbour_that_takes_bytes_does_not_keep_an_event_packed(self):
        app, got = App("shop", codec=ANY_TYPE), []

        @app.subscriber("in", when={"ce-type": "raw"}, dead_letter="dead")
        def raw(payload: bytes):
            got.append(payload)

        @app.subscriber("in", when={"ce-type": "placed"})
        def placed(payload: Order):
            got.append(payload)

        t, packed = TestApp(app, self, kind=self.kind), gzip.compress(b'{"id":1}')
        encoding = {"content-encoding": "gzip"}
        binary = encoding | {f"ce-{name}": value for name, value in ATTRIBUTES.items()}
        t.publish("in", gzip.compress(event(data={"id": 2})), headers=encoding)
        t.publish("in", packed, headers=binary)
        t.publish("in", packed, headers=binary | {"ce-type": "raw"})
        self.assertEqual(got, [Order(2), Order(1), packed])

    def test_a_published_event_has_the_message_s_id_and_the_clock_s_time(self):
        t = self.start()
        now = datetime.fromtimestamp(t.clock.seconds(), UTC)
        t.publish("in", Order(1), headers={"ce-tenant": 7, "plain": "p"})
        [headers] = self.headers
        self.assertEqual(datetime.fromisoformat(headers.pop("ce-time")), now)
        self.assertEqual(headers.pop("ce-id"), headers.pop("message-id"))
        shown = {"ce-specversion": "1.0", "ce-source": "urn:shop", "ce-type": "placed"}
        rest = {"ce-tenant": 7, "plain": "p", "content-type": "application/json"}
        self.assertEqual(headers, shown | rest)

    def test_headers_override_the_codec(self):
        given = {"ce-type": "t", "ce-source": "s", "ce-id": "i"}
        self.start().publish("in", Order(1), headers=given)
        self.assertLessEqual(given.items(), self.headers[0].items())

    def test_a_reply_is_an_event_of_its_own(self):
        t = self.start(act=lambda order, ctx: Invoice(order.id), reply_to="out")
        t.publish("in", Order(1))
        [reply] = t.published("out")
        self.assertEqual([reply.decode(Invoice), reply.decode(Invoice, EVENTS)], [Invoice(1)] * 2)
        self.assertEqual(EVENTS.open(reply).headers["ce-type"], "invoiced")
        self.assertNotEqual(EVENTS.open(reply).headers["ce-id"], self.headers[0]["ce-id"])

    def test_publish_all_gives_each_event_an_id(self):
        t = self.start()
        t.result(t.service.publish_all("in", [Order(1), Order(2)], headers={"ce-subject": "s"}))
        t.advance(1)
        self.assertEqual(len({each["ce-id"] for each in self.headers}), 2)

    def test_publish_all_refuses_one_id_for_all(self):
        t = self.start()
        with self.assertRaisesRegex(ConfigError, "ce-id"):
            t.result(t.service.publish_all("in", [Order(1)], headers={"ce-id": "a"}))

    def test_publish_middleware_can_set_attributes(self):
        async def stamp(publication, call_next):
            publication.headers["ce-tenant"] = "t1"
            await call_next(publication)

        t = self.start(act=lambda *_: Invoice(1), reply_to="out", publish_middleware=[stamp])
        t.publish("in", Order(1))
        self.assertEqual(EVENTS.open(t.published("out")[0]).headers["ce-tenant"], "t1")

    def test_every_form_of_an_event_reads_alike(self):
        t = self.start()
        t.publish("in", event(data={"id": 1}))
        t.publish("in", event(data={"id": 1}, subject=None), headers=STRUCTURED)
        t.publish("in", event(data_base64="eyJpZCI6MX0="), headers=STRUCTURED)
        for prefix in self.prefixes:
            t.publish("in", b'{"id":1}', headers={prefix + k: v for k, v in ATTRIBUTES.items()})
        self.assertEqual(self.got, [Order(1)] * (3 + len(self.prefixes)))
        for headers in self.headers:
            del headers["message-id"]
            self.assertEqual(headers, {f"ce-{name}": it for name, it in ATTRIBUTES.items()})

    def test_an_event_with_no_data_gives_none(self):
        self.start(Order | None).publish("in", event())
        self.assertEqual(self.got, [None])

    def test_a_whole_event_is_not_wrapped_again(self):
        t = self.start()
        t.publish("in", ATTRIBUTES | {"data": {"id": 3}}, headers=STRUCTURED)
        self.assertEqual((self.got, self.headers[0]["ce-id"]), ([Order(3)], "e1"))

    def test_the_data_may_have_another_codec(self):
        t = self.start(codec=CloudEvents(source="s", type="t", data=MessagePack()))
        t.publish("in", Order(1))
        self.assertEqual([*self.got, t.published("in")[0].decode(Order)], [Order(1)] * 2)

    def test_a_dead_letter_is_the_event_as_it_came(self):
        t = self.start(act=lambda *_: Outcome.drop())
        t.publish("in", Order(1))
        [sent], [dead] = t.published("in"), t.published("dead")
        self.assertEqual((dead.body, dead.decode(Order)), (sent.body, Order(1)))
        self.assertEqual(EVENTS.open(dead).headers["ce-id"], self.headers[0]["ce-id"])

    def test_what_is_no_event_is_dead_lettered_with_the_reason(self):
        t = self.start()
        t.expect_errors()
        t.publish("in", b'{"id": 1}')
        [dead] = t.published("dead")
        self.assertIn("no CloudEvent", dead.headers["x-ruststream-dead-reason"])


class AmqpTests(Behaviour, SynchronousTestCase):
    kind, prefixes = "amqp", ("cloudEvents_", "cloudEvents:", "ce-", "ce_")


class SqsTests(Behaviour, SynchronousTestCase):
    kind, prefixes = "sqs", ("cloudEvents_", "ce-", "ce_")


def sent(payload, to, codec=ANY_TYPE, **headers):
    message = encoded(codec, payload, {"headers": headers}, to)
    return Message(message.body, {"content-type": message.content_type, **message.headers})


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


class ModeTests(SynchronousTestCase):
    @settings(derandomize=True, deadline=None, database=None, max_examples=60)
    @given(PLAIN | st.binary(), st.text() | st.booleans() | st.integers(-(2**31), 2**31 - 1))
    def test_data_and_attributes_arrive_as_they_were_sent(self, payload, extra):
        takes = type(payload) if isinstance(payload, str | bytes) else Any
        for to in (AmqpAddress.queue("q"), SqsQueue("q"), None):
            message = sent(payload, to, **{"ce-extra": extra})
            self.assertEqual(message.decode(takes, ANY_TYPE), payload)
            self.assertEqual(ANY_TYPE.open(message).headers["ce-extra"], extra)

    def test_an_unknown_destination_gets_structured_mode(self):
        self.assertEqual(json.loads(sent(Order(1), None).body)["data"], {"id": 1})

    def test_raw_data_is_labelled(self):
        codec = CloudEvents(source="s", type="t", data=Raw("image/png"))
        self.assertEqual(
            json.loads(sent(b"\x89", None, codec).body)["datacontenttype"], "image/png"
        )


class MistakeTests(SynchronousTestCase):
    def test_an_event_needs_a_type(self):
        with self.assertRaisesRegex(EncodeError, r"type=\{dict: .*header ce-type"):
            sent({}, None, EVENTS)

    def test_an_event_needs_a_source(self):
        with self.assertRaisesRegex(EncodeError, "needs a source"):
            sent({}, None, CloudEvents(type="t"))

    def test_attributes_that_the_standard_forbids_are_refused(self):
        naive = datetime.fromisoformat("2024-01-01T00:00:00")
        bad = [("Up", "a"), ("a-b", "a"), ("data", "a"), ("id", 1), ("type", ""), ("n", 2**31)]
        bad += [("n", 1.5), ("time", "noon"), ("time", naive), ("specversion", "0.3")]
        for name, value in bad:
            with self.assertRaisesRegex(EncodeError, f"ce-{name}"):
                sent({}, None, **{f"ce-{name}": value})

    def test_text_labelled_as_json_cannot_add_members_to_the_event(self):
        with self.assertRaisesRegex(EncodeError, "content-type"):
            sent('1, "type": "other"', None, **{"content-type": "application/json"})

    def test_compressed_data_is_refused_in_structured_mode(self):
        with self.assertRaisesRegex(EncodeError, "content-encoding"):
            sent(b"\x1f\x8b", None, **{"content-encoding": "gzip"})

    def test_bad_arguments_are_refused(self):
        bad = [("source", ""), ("type", 1), ("type", {"a": Order}), ("data", EVENTS)]
        for name, value in [*bad, ("data", MessagePack)]:
            with self.assertRaisesRegex(ConfigError, f"CloudEvents: {name} must"):
                CloudEvents(**{name: value})

    def test_a_broken_event_says_what_is_wrong_and_quotes_nothing(self):
        batch = {"content-type": "application/cloudevents-batch+json"}
        for body, headers, reason in [
            (b"secret", {}, "no CloudEvent"),
            (b'["secret"]', batch, "only application/cloudevents"),
            (event(id=None), {}, "id is missing"),
            (event(specversion="secret"), {}, "specversion is not 1.0"),
            (event(extra=["secret"]), {}, "no text, number or boolean"),
            (event(data_base64="secret!"), {}, "not base64"),
            (b"{}", {"ce-specversion": "1.0", "ce-id": "secret"}, "source is missing"),
        ]:
            with self.assertRaisesRegex(DecodeError, reason) as caught:
                Message(body, headers).decode(Any, EVENTS)
            self.assertNotIn("secret", str(caught.exception))


class OutboxTests(SynchronousTestCase):
    def relayed(self, to):
        app = App("shop", codec=EVENTS)
        app.publishes(AmqpAddress.queue("out"), Order)
        outbox = Outbox(app)
        t = TestApp(app, self)
        id = outbox.add(t.db, to, Order(1))
        t.db.commit()
        [message] = t.published("out")
        self.assertEqual((message.decode(Order), message.id), (Order(1), id))
        self.assertEqual(EVENTS.open(message).headers["ce-id"], id)
        return message.headers["content-type"]

    def test_a_descriptor_gets_its_broker_s_mode(self):
        self.assertEqual(self.relayed(AmqpAddress.queue("out")), "application/json")

    def test_a_bare_name_gets_structured_mode(self):
        self.assertEqual(self.relayed("out"), "application/cloudevents+json")
