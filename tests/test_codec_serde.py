"""CBOR and MessagePack as Rust's serde writes them."""

import sys
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime
from enum import Enum
from typing import Any, Generic, Literal, TypeVar
from unittest.mock import patch
from uuid import UUID

import cbor2
import msgspec
import pydantic
from twisted.trial.unittest import SynchronousTestCase

from tests.test_codecs import AttrsJob, Cancelled, DictJob, ModelJob, Placed, StructJob, StructNote
from twisted_stream import App, Cbor, ConfigError, DecodeError, Message, MessagePack
from twisted_stream.testing import TestApp

T = TypeVar("T")


class State(Enum):
    OPEN = "Open"


@dataclass
class Line:
    sku: str
    price: float


@dataclass
class Order:
    id: UUID
    at: datetime
    state: State
    lines: list[Line]
    gift: Line | None
    stock: dict[int, Line]
    blob: bytes
    data: bytes


@dataclass
class Box(Generic[T]):
    item: T


ORDER = Order(
    UUID(int=7),
    datetime(2025, 12, 15, 10, 25, tzinfo=UTC),
    State.OPEN,
    [Line("a", 1.5), Line("b", 0.1)],
    None,
    {3: Line("c", 2.0)},
    b"\x01\xff",
    b"\x00\xfe",
)

# Recorded from ciborium 0.2 and rmp-serde 1. In Rust, blob is a Vec<u8> and data has serde_bytes.
CIBORIUM = bytes.fromhex(
    "a8626964500000000000000000000000000000000762617474323032352d31322d31355431303a32353a3030"
    "5a657374617465644f70656e656c696e657382a263736b756161657072696365f93e00a263736b7561626570"
    "72696365fb3fb999999999999a6467696674f66573746f636ba103a263736b756163657072696365f9400064"
    "626c6f62820118ff64646174614200fe"
)
RMP = bytes.fromhex(
    "98c41000000000000000000000000000000007b4323032352d31322d31355431303a32353a30305aa44f7065"
    "6e9292a161cb3ff800000000000092a162cb3fb999999999999ac0810392a163cb40000000000000009201cc"
    "ffc40200fe"
)
# A variant of an enum with #[serde(tag = "kind")].
CIBORIUM_TAGGED = bytes.fromhex("a2646b696e646963616e63656c6c656462696404")
RMP_TAGGED = bytes.fromhex("92a963616e63656c6c656404")


def unpack(plain, annotation):
    return Message(msgspec.msgpack.encode(plain)).decode(annotation, MessagePack())


class ArrayTests(SynchronousTestCase):
    def test_nested_structs_are_read(self):
        self.assertEqual(Message(RMP).decode(Order, MessagePack()), ORDER)

    def test_they_are_written_as_rust_writes_them(self):
        # Rust reads a Vec<u8> from bytes too.
        expected = RMP.replace(b"\x92\x01\xcc\xff", b"\xc4\x02\x01\xff")
        self.assertEqual(MessagePack(arrays=True).encode(ORDER), expected)

    def test_a_tag_comes_first_both_ways(self):
        for annotation in (Placed | Cancelled, Cancelled):
            self.assertEqual(Message(RMP_TAGGED).decode(annotation, MessagePack()), Cancelled(4))
        self.assertEqual(MessagePack(arrays=True).encode(Cancelled(4)), RMP_TAGGED)

    def test_every_kind_of_record_is_read(self):
        self.assertEqual(unpack([1], AttrsJob), AttrsJob(1))
        self.assertEqual(unpack([1], DictJob), {"id": 1})
        self.assertEqual(unpack(["job", 1], ModelJob), ModelJob(jobId=1))
        self.assertEqual(unpack(["StructNote", "a"], StructJob | StructNote), StructNote("a"))
        self.assertEqual(unpack([["a", 1.0]], Box[Line]), Box(Line("a", 1.0)))
        lines = unpack([["a", 1.0]], pydantic.RootModel[list[Line]])
        self.assertEqual(lines.root, [Line("a", 1.0)])

    def test_an_array_of_another_shape_is_undecodable(self):
        for plain in (["a"], ["a", 1.0, 2], [1.0, "a"]):
            self.assertRaises(DecodeError, unpack, plain, Line)
        self.assertRaises(DecodeError, unpack, ["lost", 1], Placed | Cancelled)

    def test_an_error_names_the_field(self):
        error = self.assertRaises(DecodeError, unpack, [["a", "b"]], Box[Line])
        self.assertIn("$.item.price", str(error))

    def test_arrays_are_written_only_on_request(self):
        box = Box([Line("a", 1.5)])
        written = [msgspec.msgpack.decode(MessagePack(arrays=a).encode(box)) for a in (True, False)]
        self.assertEqual(written, [[[["a", 1.5]]], {"item": [{"sku": "a", "price": 1.5}]}])

    def test_a_number_with_one_value_is_no_tag(self):
        versioned = make_dataclass("Versioned", [("id", int), ("version", Literal[1])])
        self.assertEqual(unpack([7, 1], versioned), versioned(7, 1))


class CborTests(SynchronousTestCase):
    def test_ciboriums_structs_are_read(self):
        self.assertEqual(Message(CIBORIUM).decode(Order, Cbor()), ORDER)
        self.assertEqual(Message(CIBORIUM_TAGGED).decode(Placed | Cancelled, Cbor()), Cancelled(4))

    def test_what_is_written_has_ciboriums_shape(self):
        expected = cbor2.loads(CIBORIUM) | {"id": ORDER.id, "blob": ORDER.blob}
        self.assertEqual(cbor2.loads(Cbor().encode(ORDER)), expected)

    def test_a_message_is_decoded_by_its_content_type(self):
        def echo(order: Order) -> Order:
            return order

        app = App("shop", codec=Cbor())
        app.include(echo, "in", reply_to="out")
        t = TestApp(app, self)
        t.publish("in", CIBORIUM)
        [reply] = t.published("out")
        self.assertEqual(reply.headers["content-type"], "application/cbor")
        self.assertEqual(reply.decode(Order), ORDER)

    def test_what_is_not_one_plain_value_is_undecodable(self):
        shared = [1]
        references = cbor2.dumps([shared, shared], value_sharing=True)
        bad_date = cbor2.dumps(cbor2.CBORTag(0, "secret"))
        for body in (b"", CIBORIUM[:-1], CIBORIUM + b"\0", b"\x81" * 10**5, references, bad_date):
            error = self.assertRaises(DecodeError, Message(body).decode, Any, Cbor())
            self.assertIn("CBOR is malformed", str(error))
            self.assertNotIn("secret", str(error))

    def test_without_the_extra_the_error_names_it(self):
        with patch.dict(sys.modules, cbor2=None):
            error = self.assertRaises(ConfigError, Cbor)
        self.assertIn("twisted-stream[cbor]", str(error))
