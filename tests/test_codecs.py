"""Payload types and codecs, from a publish to a handler."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Literal, TypedDict
from uuid import UUID

import attrs
import msgspec
import pydantic
from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase
from zope.interface import implementer

from tests.runtime.kinds import Job, Kit, on_both_kinds
from twisted_stream import (
    App,
    Cbor,
    ConfigError,
    DecodeError,
    EncodeError,
    ICodec,
    Json,
    Message,
    MessagePack,
    Raw,
)


class StructJob(msgspec.Struct, tag=True):
    id: int


class StructNote(msgspec.Struct, tag=True):
    text: str


@attrs.define
class AttrsJob:
    id: int


class DictJob(TypedDict):
    id: int


class ModelJob(pydantic.BaseModel):
    kind: Literal["job"] = "job"
    job_id: int = pydantic.Field(alias="jobId")


class ModelNote(pydantic.BaseModel):
    kind: Literal["note"] = "note"
    data: bytes = b""


@dataclass
class Placed:
    id: int
    kind: Literal["placed"] = "placed"


@dataclass
class Cancelled:
    id: int
    kind: Literal["cancelled"] = "cancelled"


class Colour(StrEnum):
    RED = "red"


@dataclass
class Rich:
    text: str
    number: int
    price: Decimal
    data: bytes
    at: datetime
    id: UUID
    tags: dict[str, list[float]]
    job: Job | None


@implementer(ICodec)
class Csv:
    content_type = "text/csv"

    def encode(self, payload):
        return f"{payload.id},{payload.key}".encode()

    def decoder(self, payload_type):
        def decode(body):
            number, key = body.decode().split(",")
            return payload_type(int(number), key)

        return decode


@on_both_kinds
class Payloads(Kit):
    def carry(self, annotation, *payloads, **options):
        def handler(payload: annotation):
            pass

        self.app = App("shop")
        self.mount(handler, dead_letter="dead", **options)
        self.start().publish_all("jobs", payloads)
        return [each.payload for each in self.t.deliveries("jobs") if not each.error]

    def check_carried(self, annotation, *payloads):
        for codec in (Json(), MessagePack(), Cbor()):
            self.assertEqual(self.carry(annotation, *payloads, codec=codec), list(payloads))

    def test_every_kind_of_record(self):
        for payload in (Job(1), StructJob(1), AttrsJob(1), ModelJob(jobId=1), {"id": 1}):
            self.check_carried(type(payload), payload)
        self.check_carried(DictJob, {"id": 1})

    def test_text_and_bytes_travel_as_they_are(self):
        self.check_carried(str, "plain", "", "\0\uffff😀", '"quoted"')
        self.check_carried(bytes, b"\0\xff", b"", b"aGk=")

    def test_an_enum_of_strings(self):
        self.check_carried(Colour, Colour.RED)

    def test_a_union_of_tagged_structs(self):
        self.check_carried(StructJob | StructNote, StructJob(1), StructNote("hi"))

    def test_a_union_of_dataclasses_with_a_literal_field(self):
        self.check_carried(Placed | Cancelled, Cancelled(1), Placed(2))

    def test_a_union_of_pydantic_models(self):
        union = ModelJob | ModelNote
        for annotation in (union, Annotated[union, pydantic.Field(discriminator="kind")]):
            self.check_carried(annotation, ModelNote(data=b"x"), ModelJob(jobId=1))

    def test_an_annotated_union_of_dataclasses(self):
        self.check_carried(Annotated[Placed | Cancelled, "an event"], Cancelled(1))

    def test_a_message_that_matches_no_member_is_junk(self):
        strangers = [{"kind": "secret", "type": "secret", "id": 1}, [1]]
        for union in (StructJob | StructNote, Placed | Cancelled, ModelJob | ModelNote):
            self.assertEqual(self.carry(union, *strangers), [])
            self.assertEqual(len(self.t.dead_letters("jobs")), 2)
        self.assertEqual(self.logged("secret"), [])

    def test_a_union_with_no_tag_is_refused(self):
        error = self.assertRaises(ConfigError, self.carry, Job | Placed)
        self.assertIn("needs the same Literal field", str(error))

    def test_a_union_in_a_batch(self):
        payloads = [Placed(1), Cancelled(2)]
        self.assertEqual(self.carry(list[Placed | Cancelled], *payloads, batch=2), payloads)

    def test_text_that_is_not_utf_8_and_deep_nesting_are_junk(self):
        self.assertEqual(self.carry(str, b"\xff"), [])
        self.assertEqual(self.carry(dict, b'{"a":' * 20_000), [])
        self.assertEqual(len(self.t.dead_letters("jobs")), 1)

    def test_a_users_own_codec(self):
        self.assertEqual(self.carry(Job, Job(1, "k"), b"junk", codec=Csv()), [Job(1, "k")])
        sent = self.t.published("jobs")[0]
        self.assertEqual((sent.body, sent.headers["content-type"]), (b"1,k", "text/csv"))

    def test_raw_labels_bytes_and_refuses_records(self):
        self.assertEqual(self.carry(bytes, b"x", codec=Raw("image/png")), [b"x"])
        self.assertEqual(self.t.published("jobs")[0].headers["content-type"], "image/png")
        self.assertRaises(EncodeError, self.t.publish, "jobs", Job(1))

    def test_the_apps_codec_is_the_default_everywhere(self):
        def work(job: Job, ctx) -> Job:
            ctx.publish("out", job)
            return job

        self.app = App("shop", codec=Csv())
        self.mount(work, reply_to="out")
        t = self.start()
        t.result(t.service.publish("jobs", Job(1, "k")))
        self.assertEqual([each.body for each in t.published("out")], [b"1,k"] * 2)


rich = st.builds(
    Rich,
    number=st.integers(-(2**63), 2**64 - 1),
    price=st.decimals(allow_nan=False, allow_infinity=False),
    at=st.datetimes(timezones=st.just(UTC)).map(lambda at: at.replace(microsecond=0)),
    tags=st.dictionaries(st.text(), st.lists(st.floats(allow_nan=False, allow_infinity=False))),
    job=st.none() | st.builds(Job, st.integers(0, 99), st.text()),
)
quick = settings(max_examples=50, derandomize=True, deadline=None, database=None)


class CodecTests(SynchronousTestCase):
    @quick
    @given(rich, st.sampled_from([Json(), Json(text=True), MessagePack(), Cbor()]))
    def test_what_is_encoded_decodes_to_the_same(self, payload, codec):
        self.assertEqual(Message(codec.encode(payload)).decode(Rich, codec), payload)

    @quick
    @given(st.binary(), st.sampled_from([Json(), MessagePack(), Cbor()]))
    def test_any_other_body_is_a_decode_error(self, body, codec):
        for annotation in (Rich, Placed | Cancelled, ModelJob):
            self.assertRaises(DecodeError, Message(body).decode, annotation, codec)

    def test_decimals_can_be_numbers(self):
        self.assertEqual(Json(decimal_format="number").encode([Decimal("1.10")]), b"[1.10]")

    def test_hooks_extend_the_types(self):
        codec = Json(enc_hook=lambda it: [it.real, it.imag], dec_hook=lambda cls, it: cls(*it))
        self.assertEqual(Message(codec.encode(1 + 2j)).decode(complex, codec), 1 + 2j)

    def test_a_messages_repr_hides_its_body(self):
        self.assertNotIn("secret", repr(Message(b"secret", {"token": "secret"})))
