"""Values that Proton reads badly, ids, and mistaken URLs. No broker is needed."""

import os
from decimal import Decimal
from random import Random

from hypothesis import given
from hypothesis import strategies as st
from proton import char, decimal32, decimal64, decimal128
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.test_encoding import encode, seeded
from tests.amqp.wire import APPLICATION, DATA, VALUE, decoded, encoded, section
from twisted_stream import ConfigError, DecodeError
from twisted_stream.amqp import AmqpBroker
from twisted_stream.amqp.encoder import Encoder
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.interfaces import Outgoing

PRICE = decimal64(3566850904877434822)


def in_a_map(value):
    return AmqpMessage(section(VALUE, {"n": value})).decode(dict[str, Decimal])["n"]


class DecimalTests(SynchronousTestCase):
    def test_known_bits_in_a_map_body(self):
        one = decimal128((0x3040 << 112 | 1).to_bytes(16))
        known = [
            (PRICE, "19.90"),
            (decimal32(0xB2800007), "-7"),
            (decimal32(0x77F8967F), "9.999999E+96"),
            (decimal64(0x77FB86F26FC0FFFF), "9.999999999999999E+384"),
            (one, "1"),
        ]
        self.assertEqual([str(in_a_map(bits)) for bits, _ in known], [text for _, text in known])

    @seeded
    @given(st.integers(0, 10**34 - 1), st.integers(-300, 300))
    def test_decimal128_keeps_every_digit(self, digits, exponent):
        bits = decimal128(((exponent + 6176) << 113 | digits).to_bytes(16))
        self.assertEqual(in_a_map(bits), Decimal(f"{digits}E{exponent}"))

    def test_infinity_is_undecodable(self):
        self.assertRaises(DecodeError, in_a_map, decimal64(0x78 << 56))

    def test_header_is_a_decimal_and_its_copy_has_the_same_bits(self):
        message = AmqpMessage(encoded(b"a", properties={"price": PRICE}))
        self.assertEqual(str(message.headers["price"]), "19.90")
        copied = decoded(encode(Outgoing.copy_of(message))).properties["price"]
        self.assertEqual((type(copied), copied), (decimal64, PRICE))


class OddPropertyTests(SynchronousTestCase):
    def assert_others_stand(self, raw):
        message = AmqpMessage(raw)
        for each in (message, AmqpMessage(encode(Outgoing.copy_of(message)))):
            self.assertEqual((each.header("before"), each.header("after")), ("b", "a"))

    def between(self, entry):
        entries = b"\xa1\x06before\xa1\x01b" + entry + b"\xa1\x05after\xa1\x01a"
        return (
            bytes([0, 0x53, APPLICATION, 0xC1, len(entries) + 1, 6]) + entries + section(DATA, b"x")
        )

    def test_odd_value_or_name_leaves_the_others(self):
        for entry in (
            b"\xa1\x01k\x73\xff\xff\xff\xff",  # a char past Unicode
            b"\xa1\x01k\xc0\x05\x01\xa1\x02\xff\xff",  # text that is not UTF-8, in a list
            b"\xa1\x01k\xc1\x03\x02\x45\x40",  # a map whose key is a list
            b"\x45\xa1\x01v",  # a name that is a list
        ):
            self.assert_others_stand(self.between(entry))

    def test_id_that_is_not_utf_8_leaves_the_other_properties(self):
        raw = encoded(b"x", id="MARK", group_id="k", properties={"c": char("x")})
        message = AmqpMessage(raw.replace(b"MARK", b"\xff" * 4))
        self.assertEqual((message.key, message.header("c")), ("k", "x"))


class ForkTests(SynchronousTestCase):
    def test_ids_differ_after_a_fork(self):
        encoder, (reader, writer) = Encoder(Clock(), Random(0)), os.pipe()

        def next_id():
            return AmqpMessage(encoder.encode(Outgoing(b""))).id.encode()

        if (child := os.fork()) == 0:
            try:
                os.write(writer, next_id())
            finally:
                os._exit(0)
        os.close(writer)
        os.waitpid(child, 0)
        with open(reader, "rb") as pipe:
            theirs, ours = pipe.read(), next_id()
        self.assertEqual(len(theirs), len(ours))
        self.assertNotEqual(theirs, ours)


class SettingsTests(SynchronousTestCase):
    def test_mistaken_url_is_told_its_real_cause_and_never_quoted(self):
        causes = {
            "amqp://host?heartbeat=60": "takes no options",
            "amqp://u:s3cret@host/v?user=a@b": "takes no options",
            "amqp://host:5672;heartbeat=60": "takes no options",
            "amqp://u:s3cret@a:5672;amqp://u:s3cret@b:5672": "give a list",
            "amqp://a, amqps://b": "give a list",
            "amqp://a:5672,b:5672": "give a list",
            "failover:(amqp://a,amqp://b)": "give a list",
            "amqp://u:s3cret": "port must be a number",
            "amqp://host:99999": "port must be a number",
            "tcp://host:61616": "must start with amqp://",
            "amqp://u:s3cret?x=1@host": "percent-encode",
            "amqp://u:s3cret/x@host": "percent-encode",
            "amqp://u:s3cret#x@host": "percent-encode",
        }
        for url, cause in causes.items():
            told = str(self.assertRaises(ConfigError, AmqpBroker, url))
            self.assertIn(cause, told, url)
            self.assertNotIn("s3cret", told)

    def test_password_may_hold_what_joins_urls(self):
        self.assertEqual(AmqpBroker("amqp://u:a;b,c=d@host").describe()["host"], "host:5672")

    def test_container_id_must_be_a_short_line(self):
        for bad in ("", "a\nb", "x" * 101, 7):
            self.assertRaises(ConfigError, AmqpBroker, container_id=bad)
