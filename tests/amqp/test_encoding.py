"""Our encoder against Proton's decoder, the reverse, and bytes that are not a message."""

import faulthandler
import json
import struct
from random import Random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.wire import (
    APPLICATION,
    DATA,
    PROPERTIES,
    SEQUENCE,
    VALUE,
    decoded,
    encoded,
    section,
)
from twisted_stream import Refused
from twisted_stream.amqp import sections
from twisted_stream.amqp.encoder import Encoder
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.interfaces import Outgoing

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)

longs = st.integers(-(2**63), 2**63 - 1)
bodies = st.binary(max_size=20) | st.binary(min_size=250, max_size=260)
names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=10)
labels = names | st.builds(str.__mul__, st.sampled_from("?aé"), st.integers(1, 260))
scalars = st.none() | st.booleans() | longs | st.floats(allow_nan=False, allow_infinity=False)
# These two are short enough to be drawn, and are fields rather than properties.
property_names = names.filter(lambda name: name not in ("message-id", "reply-to"))
headers = st.dictionaries(property_names, scalars | st.text() | bodies | st.uuids(), max_size=6)
identifiers = names | st.uuids() | st.binary(min_size=1) | st.integers(0, 2**64 - 1)
documents = st.recursive(
    scalars | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
messages = st.builds(
    encoded, bodies | st.text(), id=identifiers, group_id=names, subject=names, properties=headers
)


@st.composite
def damaged(draw):
    raw = bytearray(draw(messages))
    for _ in range(draw(st.integers(1, 4))):
        raw[draw(st.integers(0, len(raw) - 1))] = draw(st.integers(0, 255))
    return bytes(raw[: draw(st.none() | st.integers(0, len(raw)))])


@st.composite
def framed_noise(draw):
    """Sections whose outer sizes are right, so that Proton is given what is inside them."""
    raw = b""
    for code in sorted(draw(st.sets(st.integers(0x70, 0x78), min_size=1))):
        inside = draw(st.binary(max_size=30))
        form = draw(st.sampled_from([0xC0, 0xC1, 0xE0, 0xA1]))
        raw += bytes([0, 0x53, code, form, len(inside)]) + inside
    return raw + draw(st.sampled_from([b"", section(DATA, b"x")]))


def plain(values):
    return {k: bytes(v) if isinstance(v, memoryview) else v for k, v in (values or {}).items()}


def encode(message, now=1_700_000_000.5):
    clock = Clock()
    clock.advance(now)
    return Encoder(clock, Random(0)).encode(message)


class RoundTripTests(SynchronousTestCase):
    @seeded
    @given(bodies, headers, st.none() | names, st.sampled_from([None, "a/b", "x" * 300]))
    def test_proton_reads_what_we_write(self, body, given_headers, key, content_type):
        outgoing = Outgoing(body, content_type)
        outgoing.headers, outgoing.key = given_headers, key
        message = decoded(encode(outgoing))
        self.assertEqual((bytes(message.body), message.group_id), (body, key))
        self.assertEqual(plain(message.properties), given_headers)
        self.assertEqual((message.durable, message.creation_time), (True, 1_700_000_000.5))
        if content_type:
            self.assertEqual(message.content_type, content_type)

    @seeded
    @given(st.lists(st.tuples(labels, st.none() | labels, st.none() | labels), max_size=8))
    def test_each_message_has_its_own_id_and_key_whatever_came_before(self, messages):
        encoder = Encoder(Clock(), Random(0))
        for id, key, content_type in messages:
            outgoing = Outgoing(b"x", content_type if str(content_type).isascii() else None)
            outgoing.headers, outgoing.key = {"message-id": id}, key
            message = decoded(encoder.encode(outgoing))
            self.assertEqual((message.id, message.group_id, bytes(message.body)), (id, key, b"x"))

    @seeded
    @given(st.text())
    def test_proton_reads_our_text_as_a_string(self, text):
        self.assertEqual(decoded(encode(Outgoing(text.encode(), None, True))).body, text)

    @seeded
    @given(bodies, st.booleans(), headers, identifiers)
    def test_we_read_what_proton_writes(self, body, inferred, properties, identifier):
        message = AmqpMessage(
            encoded(body, inferred=inferred, properties=properties, correlation_id=identifier)
        )
        read = message.headers
        other = AmqpMessage(encoded(b"other", id=b"\xff" * 99, properties={"a": b"\xff" * 999}))
        self.assertIn("a", other.headers)
        self.assertEqual((message.body, read), (body, properties | {"correlation-id": identifier}))

    @seeded
    @given(st.lists(bodies, min_size=1))
    def test_data_sections_are_joined(self, parts):
        raw = b"".join(section(DATA, part) for part in parts)
        self.assertEqual(sections.split(raw), (0, b"".join(parts)))

    @seeded
    @given(st.lists(documents) | st.dictionaries(st.text(), documents))
    def test_structured_body_becomes_json(self, document):
        self.assertEqual(json.loads(sections.split(section(VALUE, document))[1]), document)

    @seeded
    @given(messages)
    def test_copy_equals_its_original(self, raw):
        original = AmqpMessage(raw)
        copy = AmqpMessage(encode(Outgoing.copy_of(original)))
        self.assertEqual((copy.body, copy.headers), (original.body, original.headers))

    def test_header_that_amqp_cannot_carry_is_refused(self):
        for bad in ({"n": 2**64}, {"s": "\ud800"}, {"l": [1]}, {"reply-to": "a\0b"}):
            outgoing = Outgoing(b"a")
            outgoing.headers = bad
            self.assertRaises(Refused, encode, outgoing)


class MalformedTests(SynchronousTestCase):
    def setUp(self):
        # A loop inside Proton's C code cannot be interrupted, only reported.
        faulthandler.dump_traceback_later(120, exit=True, file=2)
        self.addCleanup(faulthandler.cancel_dump_traceback_later)

    def assert_can_be_read_and_copied(self, raw):
        message = AmqpMessage(raw)
        self.assertIsInstance(message.headers, dict)
        self.assertIsInstance(message.metadata["annotations"], dict)
        self.assertIsInstance(message.sent_at, float | None)
        self.assertEqual(AmqpMessage(encode(Outgoing.copy_of(message))).body, message.body)

    @settings(seeded, max_examples=600)
    @given(st.binary() | damaged() | framed_noise())
    def test_any_bytes_can_be_read_and_dead_lettered(self, raw):
        self.assert_can_be_read_and_copied(raw)

    def test_conventional_header_of_an_odd_type_can_be_dead_lettered(self):
        body = section(DATA, b"x")
        for properties in ({"content-type": 7}, {"reply-to": b"r"}, {"partition-key": "a\0b"}):
            self.assert_can_be_read_and_copied(section(APPLICATION, properties) + body)
        self.assert_can_be_read_and_copied(section(PROPERTIES, [[1], None, 5]) + body)

    def test_text_that_is_not_utf_8_can_be_read_and_dead_lettered(self):
        for field in ("id", "correlation_id", "subject", "reply_to", "group_id", "content_type"):
            raw = encoded(b"x", **{field: "MARK"}).replace(b"MARK", b"\xff" * 4)
            self.assert_can_be_read_and_copied(raw)

    def test_property_with_a_cut_array_can_be_dead_lettered(self):
        # Proton keeps what it read of the array, with no element type, and crashes encoding that.
        properties = b"\x00\x53\x74\xc1\x0c\x02\xa1\x01k" + b"\xe0\x06\x02\xa1\x01a\x55b"
        self.assert_can_be_read_and_copied(properties + section(DATA, b"x"))

    def test_deep_nesting_is_left_undecoded(self):
        depth = 30_000
        lists = b"".join(struct.pack(">BII", 0xD0, 9 * n - 4, 1) for n in range(depth, 0, -1))
        raw = bytes([0, 0x53, VALUE]) + lists + b"\x45"
        self.assertEqual(sections.split(raw), (-1, raw))

    def test_small_message_cannot_expand_without_bound(self):
        nulls = struct.pack(">BIIB", 0xF0, 5, 60_000, 0x40)
        raw = (bytes([0, 0x53, SEQUENCE, 0xC0, len(nulls) + 1, 1]) + nulls) * 20
        self.assertLess(len(sections.split(raw)[1]), 1_000_000)
