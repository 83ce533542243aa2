import gzip
import json
from dataclasses import dataclass, make_dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Optional

import msgspec
import pydantic
from jsonschema import Draft7Validator
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase
from typing_extensions import TypeAliasType

from twisted_stream import (
    DISCARD,
    FAIL_FAST,
    App,
    Backoff,
    Breaker,
    CloudEvents,
    Json,
    MessagePack,
    Outcome,
    Rate,
    S3Event,
    S3Events,
    S3Record,
    StreamService,
)
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.aws import SnsTopic, SqsBroker, SqsQueue
from twisted_stream.ops import asyncapi
from twisted_stream.testing import TestApp

SCHEMA = Path(__file__).with_name("asyncapi_schema") / "3.1.0.json.gz"
OFFICIAL = Draft7Validator(json.loads(gzip.decompress(SCHEMA.read_bytes())))


@dataclass
class Order:
    id: int
    place: tuple[str, int] = ("A", 1)


@dataclass
class Paid:
    kind: Literal["paid"]
    amount: int


@dataclass
class Sent:
    kind: Literal["sent"]


class Opened(msgspec.Struct, tag=True):
    at: int


class Closed(msgspec.Struct, tag=True):
    discriminator: int


class Tree(msgspec.Struct):
    children: "list[Tree]"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(le=9, validation_alias="in", serialization_alias="out")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Money:
    pass


@dataclass
class Invoice:
    id: int
    total: Money


def taking(payload_type):
    def handler(payload):
        pass

    handler.__annotations__["payload"] = payload_type
    return handler


def references(node):
    if isinstance(node, dict):
        yield from [node] if "$ref" in node else []
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from references(child)


class DocumentCase(SynchronousTestCase):
    def setUp(self):
        self.app = App("shop", version="1.2", description="Sells things.")

    def build(self, brokers=None, **options):
        """The document, checked against the official schema and for dangling references."""
        clock = Clock()
        brokers = brokers or {"main": AmqpBroker("amqp://127.0.0.1")}
        service = StreamService(self.app, brokers, reactor=clock, **options)
        self.document = json.loads(json.dumps(asyncapi(service), allow_nan=False))
        self.assertEqual(clock.getDelayedCalls(), [])
        OFFICIAL.validate(self.document)
        for reference in references(self.document):
            self.follow(reference)
        return self.document

    def follow(self, reference):
        node = self.document
        for step in reference["$ref"].split("/")[1:]:
            node = node[step]
        return node

    def message(self, operation):
        [reference] = self.document["operations"][operation]["messages"]
        return self.follow(reference)

    def accepts(self, operation, *values, part="payload"):
        schema = {"allOf": [self.message(operation)[part]]}
        validator = Draft7Validator({**schema, "components": self.document["components"]})
        return [validator.is_valid(value) for value in values]


class DocumentTests(DocumentCase):
    def test_the_official_schema_refuses_a_wrong_document(self):
        self.app.include(taking(Order), "orders")
        self.build()["operations"]["handler"]["action"] = "subscribe"
        self.assertFalse(OFFICIAL.is_valid(self.document))

    def test_an_empty_app_has_its_info(self):
        info = {"title": "shop", "version": "1.2", "description": "Sells things."}
        self.assertEqual(self.build()["info"], info)

    def test_servers_hold_no_secrets(self):
        brokers = {
            "main": AmqpBroker("amqps://ann:hunter2@127.0.0.1/shop"),
            "aws": SqsBroker(
                endpoint_url="http://127.0.0.1:9",
                access_key_id="AKIDhunter2",
                secret_access_key="hunter2",
            ),
        }
        servers = self.build(brokers)["servers"]
        self.assertEqual([s["host"] for s in servers.values()], ["127.0.0.1:5671", "127.0.0.1:9"])
        self.assertNotIn("hunter2", json.dumps(self.document))

    def test_a_handler_is_an_operation_on_its_queue_as_this_environment_names_it(self):
        def confirm(order: Order, currency):
            """Confirm an order."""

        self.app.include(partial(confirm, currency="EUR"), "orders")
        operation = self.build(names={"orders": "prod.orders"})["operations"]["confirm"]
        self.assertEqual(operation["action"], "receive")
        self.assertEqual(operation["description"], "Confirm an order.")
        self.assertEqual(self.follow(operation["channel"])["address"], "prod.orders")

    def test_a_reply_names_its_channel_and_types(self):
        @self.app.subscriber(SqsQueue("orders"), reply_to=SnsTopic("orders"))
        async def confirm(order: Order) -> Paid | Sent | Outcome: ...

        operation = self.build({"aws": SqsBroker()})["operations"]["confirm"]
        reply = operation["reply"]
        self.assertEqual([self.follow(m)["name"] for m in reply["messages"]], ["Paid", "Sent"])
        kinds = [self.follow(each["channel"])["x-kind"] for each in (operation, reply)]
        self.assertEqual(kinds, ["queue", "topic"])

    def test_a_reply_to_a_request_goes_where_its_header_says(self):
        @self.app.subscriber("quotes")
        def quote(order: Order) -> Paid: ...

        reply = self.build()["operations"]["quote"]["reply"]
        self.assertEqual(reply["address"]["location"], "$message.header#/reply-to")
        self.assertIsNone(self.follow(reply["channel"])["address"])

    def test_a_declared_publish_shares_the_channel_and_message_of_its_reader(self):
        self.app.include(taking(Order), AmqpAddress.queue("orders", credit=5))
        self.app.publishes("orders", Order)
        receive, send = self.build()["operations"].values()
        self.assertEqual((send["action"], send["messages"]), ("send", receive["messages"]))

    def test_the_retry_policy_is_an_extension_that_follows_tuning(self):
        self.app.include(
            taking(Order),
            "orders",
            dead_letter="dead",
            timeout=5,
            backoff=Backoff(2, 60),
            on_error=Outcome.retry_after(3),
            on_decode_error=FAIL_FAST,
        )
        operations = self.build(tuning={"handler": {"max_attempts": 4}})["operations"]
        expected = {
            "maxAttempts": 4,
            "backoff": {"initial": 2, "maximum": 60, "factor": 2, "jitter": 0.25},
            "timeout": 5,
            "deadLetter": "dead",
            "onError": {"outcome": "retry", "delay": 3},
            "onDecodeError": {"outcome": "fail-fast"},
        }
        self.assertEqual(operations["handler"]["x-retry-policy"], expected)

    def test_a_backoff_function_and_discard_are_stated(self):
        self.app.include(taking(Order), "orders", dead_letter=DISCARD, backoff=lambda attempt: 1)
        policy = self.build()["operations"]["handler"]["x-retry-policy"]
        self.assertEqual(policy, {"backoff": "custom", "discard": True})

    def test_odd_names_get_plain_distinct_keys(self):
        names = ["a/b", "a~b", "a b", "a%2Fb", "заказы", "{id}", "news.#", "$ref", "x-1"]
        for name in names:
            self.app.include(taking(Order), AmqpAddress.raw(name), name=name)
        document = self.build({"my broker/1": AmqpBroker("amqp://127.0.0.1")})
        channels = [self.follow(each["channel"]) for each in document["operations"].values()]
        self.assertEqual([channel["title"] for channel in channels], names)
        self.assertEqual([c["title"] for c in channels if not c["address"]], ["{id}", "news.#"])
        for reference in references(document):
            self.assertRegex(reference["$ref"], r"^#[A-Za-z0-9_/-]+$")


class PayloadTests(DocumentCase):
    def check(self, payload_type, good, bad, **options):
        self.app.include(taking(payload_type), "q", **options)
        self.build()
        self.assertEqual(self.accepts("handler", *good), [True] * len(good))
        self.assertEqual(self.accepts("handler", *bad), [False] * len(bad))

    def test_a_dataclass_with_a_tuple(self):
        self.check(Order, [{"id": 1, "place": ["B", 2]}], [{}, {"id": 1, "place": [2, "B"]}])

    def test_a_batch_describes_one_message(self):
        self.check(list[Order], [{"id": 1}], [[{"id": 1}]], batch=5)

    def test_a_recursive_type(self):
        self.check(Tree, [{"children": [{"children": []}]}], [{"children": [{}]}])

    def test_a_union_of_tagged_structs(self):
        good = [{"type": "Opened", "at": 1}, {"type": "Closed", "discriminator": 1}]
        self.check(Opened | Closed, good, [{"type": "Closed", "discriminator": "x"}])

    def test_a_union_of_dataclasses_with_a_literal(self):
        good = [{"kind": "paid", "amount": 1}, {"kind": "sent"}]
        self.check(Paid | Sent, good, [{"kind": "paid"}, {"kind": "lost"}])

    def test_a_discriminated_union_of_pydantic_models(self):
        pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
        self.check(pet, [{"kind": "dog"}, {"kind": "cat", "in": 9}], [{"kind": "cat", "in": 10}])

    def test_an_alias_of_a_union_with_an_enum_tag_and_a_path(self):
        kind = Enum("Kind", {"SAVED": "saved"})
        saved = make_dataclass("Saved", [("kind", Literal[kind.SAVED]), ("to", Path)])
        good = [{"kind": "saved", "to": "/a"}, {"kind": "sent"}, None]
        self.check(TypeAliasType("Event", saved | Sent | None), good, [{"kind": "saved", "to": 1}])

    def test_an_optional_payload(self):
        self.check(Optional[Order], [None, {"id": 1}], [1])  # noqa: UP045

    def test_a_field_with_no_schema_allows_anything(self):
        codec = Json(dec_hook=lambda kind, value: Money())
        self.check(Invoice, [{"id": 1, "total": "3 EUR"}], [{"id": "x", "total": 1}], codec=codec)

    def test_a_type_with_no_schema_says_so(self):
        self.app.publishes("q", dict[Money, Paid | Sent])
        self.app.publishes("r", Money)
        self.build()
        self.assertIn("no JSON Schema", self.message("send_q")["payload"]["description"])
        self.assertIn("Money", self.message("send_r")["payload"]["description"])

    def test_a_published_model_has_the_shape_that_is_written_even_inside_a_dataclass(self):
        self.app.include(taking(Cat), "q")
        self.app.publishes("r", make_dataclass("Basket", [("cat", Cat)]))
        self.build()
        cats = [{"kind": "cat", "in": 1}, {"kind": "cat", "out": 1}]
        self.assertEqual(self.accepts("handler", *cats), [True, False])
        self.assertEqual(self.accepts("send_r", *({"cat": cat} for cat in cats)), [False, True])

    def test_conditions_a_rate_and_a_breaker_are_described(self):
        limits = {"rate": Rate(5, per=2), "breaker": Breaker(3, on=OSError)}
        self.app.include(taking(Order), "q", when={"type": {"b", "a"}}, **limits)
        operation = self.build()["operations"]["handler"]
        self.assertEqual(operation["x-when"], {"type": ["a", "b"]})
        self.assertEqual(operation["x-retry-policy"]["rate"], {"count": 5, "per": 2})
        self.assertEqual(operation["x-retry-policy"]["breaker"], {"after": 3, "on": ["OSError"]})

    def test_classes_of_one_name_keep_their_own_schemas(self):
        for name, kind in (("a", int), ("b", str), ("c", str)):
            item = make_dataclass("Item", [("id", kind)])
            self.app.include(
                taking(make_dataclass("Box", [("item", item)])), "q", name=name, when={"type": name}
            )
        schemas = self.build()["components"]["schemas"]
        boxes = [{"item": {"id": 1}}, {"item": {"id": "x"}}]
        self.assertEqual(self.accepts("a", *boxes), [True, False])
        self.assertEqual(self.accepts("b", *boxes), [False, True])
        self.assertEqual(sorted(schemas), ["Box", "Box_2", "Item", "Item_2"])

    def test_content_types_follow_the_codec_except_for_text_and_bytes(self):
        for kind in (Order, str, bytes):
            self.app.include(taking(kind), kind.__name__, name=kind.__name__, codec=MessagePack())
        self.build()
        self.assertEqual(
            [self.message(name)["contentType"] for name in ("Order", "str", "bytes")],
            ["application/msgpack", "text/plain; charset=utf-8", "application/octet-stream"],
        )


class BindingTests(DocumentCase):
    def on_aws(self):
        return self.build({"aws": SqsBroker()})

    def test_the_official_schema_checks_bindings(self):
        self.app.include(taking(Order), "orders")
        del self.on_aws()["channels"]["orders"]["bindings"]["sqs"]["queue"]["fifoQueue"]
        self.assertFalse(OFFICIAL.is_valid(self.document))

    def test_a_queue_has_its_dead_letter_queue_and_its_polling(self):
        queue = SqsQueue("arn:aws:sqs:us-east-1:1:orders.fifo", wait=5, visibility=60)
        self.app.include(taking(Order), queue, dead_letter="dead.fifo")
        operation = self.on_aws()["operations"]["handler"]
        own, dead = ({"name": name, "fifoQueue": True} for name in ("orders.fifo", "dead.fifo"))
        binding = self.follow(operation["channel"])["bindings"]["sqs"]
        self.assertEqual((binding["queue"], binding["deadLetterQueue"]), (own, dead))
        polling = {"receiveMessageWaitTime": 5, "visibilityTimeout": 60}
        self.assertEqual(operation["bindings"]["sqs"]["queues"], [own | polling])

    def test_a_queue_whose_handlers_have_different_dead_letters_names_none(self):
        for name in "ab":
            self.app.include(taking(Order), "q", name=name, when={"t": name}, dead_letter=name)
        self.assertNotIn("deadLetterQueue", self.on_aws()["channels"]["q"]["bindings"]["sqs"])

    def test_a_subscription_is_an_operation_on_its_topic(self):
        for name, field, policy in [
            ("plain", "filterPolicy", {"kind": ["a"]}),
            ("fancy", "x-filterPolicy", {"cents": [{"numeric": [">", 5]}]}),
        ]:
            queue = SqsQueue(name, create=True, topics=[SnsTopic("news")], filter=policy)
            self.app.include(taking(Order), queue, name=name)
            operation = self.on_aws()["operations"][f"subscribe_{name}_to_news"]
            consumer = {"protocol": "sqs", "endpoint": {"name": name}, "rawMessageDelivery": True}
            self.assertEqual(
                operation["bindings"]["sns"]["consumers"], [consumer | {field: policy}]
            )
        topic = self.follow(operation["channel"])["bindings"]["sns"]
        self.assertEqual((topic["name"], topic["ordering"]), ("news", {"type": "standard"}))

    def test_amqp_has_none(self):
        self.app.include(taking(Order), "orders", dead_letter="dead")
        self.assertNotIn("bindings", json.dumps(self.build()))


class EnvelopeTests(DocumentCase):
    def published(self, kind, *payloads):
        """What really travels, for a handler of one type of event and a declared publish."""
        self.app = App("shop", codec=CloudEvents(source="urn:shop", type={Order: "o", Sent: "s"}))
        self.app.include(taking(Order), "in", when={"ce-type": "o"})
        self.app.publishes("out", Sent)
        t = TestApp(self.app, self, kind=kind)
        t.publish_all("out", payloads)
        self.build({"aws": SqsBroker()} if kind == "sqs" else None)
        return t.published("out")

    def test_handlers_of_one_type_have_a_message_each_with_its_headers(self):
        self.app.include(taking(Order), "q", name="a", when={"type": {"a", "b"}})
        self.app.include(taking(Order), "q", name="c", when={"type": "c"})
        self.build()
        headers = [{"type": "b"}, {"type": "c"}, {}]
        self.assertEqual(self.accepts("a", *headers, part="headers"), [True, False, False])
        self.assertEqual(self.accepts("c", *headers, part="headers"), [False, True, False])

    def test_a_cloud_event_on_amqp_is_its_data_and_headers(self):
        order, sent = self.published("amqp", Order(1), Sent("sent"))
        headers = [dict(order.headers), dict(sent.headers)]
        self.assertEqual(self.accepts("handler", *headers, part="headers"), [True, False])
        self.assertEqual(self.accepts("send_out", *headers, part="headers"), [False, True])
        self.assertEqual(self.accepts("handler", json.loads(order.body), {}), [True, False])

    def test_a_cloud_event_on_sqs_is_the_whole_event(self):
        order, sent = (json.loads(it.body) for it in self.published("sqs", Order(1), Sent("sent")))
        self.assertEqual(self.message("handler")["contentType"], "application/cloudevents+json")
        events = [order, sent, order | {"data": {}}]
        self.assertEqual(self.accepts("handler", *events), [True, False, False])
        self.assertEqual(self.accepts("send_out", *events), [False, True, False])

    def test_binary_data_in_a_structured_event_is_base64(self):
        self.app.include(taking(Order), "q", codec=CloudEvents(data=MessagePack()))
        self.build({"aws": SqsBroker()})
        self.assertIn("data_base64", self.message("handler")["payload"]["properties"])

    def test_an_s3_event_is_described_as_aws_sends_it(self):
        self.app.include(taking(S3Event), "q", codec=S3Events())
        self.assertNotIn("S3Event", self.build()["components"]["schemas"])
        direct = json.loads(S3Events().encode(S3Event([S3Record("b", "k")])))
        self.assertEqual(self.accepts("handler", direct, {"records": []}), [True, False])

    def test_another_envelope_is_named(self):
        class Wrapped(Json):
            def open(self, message):
                return message

        self.app.include(taking(Order), "q", codec=Wrapped())
        self.build()
        self.assertEqual(self.message("handler")["x-envelope"], "Wrapped")
