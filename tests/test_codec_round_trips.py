"""A payload arrives as it was sent or is refused, whatever its annotations are made of."""

import math
from collections import Counter
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from random import Random
from typing import Annotated, Literal, Optional, Union
from uuid import UUID

import attrs
import msgspec
import pydantic
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream import Cbor, ConfigError, EncodeError, Json, MessagePack
from twisted_stream.codecs import decoder_for, encode

SEEDS = range(250)


class Size(Enum):
    SMALL = "s"
    LARGE = "l"


EAST = timezone(timedelta(hours=5, minutes=30))
PLAIN = [
    (int, [0, -1, 2**63 - 1]),
    (bool, [True, False]),
    (str, ["", "null", "é😀\0", "**********"]),
    (float, [0.1, -2.0, 1e308, 5e-324]),
    (Decimal, [Decimal("1.10"), Decimal("-12345678901234567890.123")]),
    (datetime, [datetime(2025, 1, 2, 3, 4, 5, 6, zone) for zone in (None, UTC, EAST)]),
    (date, [date.min, date.max]),
    (time, [time(1, 2), time.max]),
    (timedelta, [timedelta(days=400, microseconds=1), timedelta(seconds=-90)]),
    (UUID, [UUID(int=7)]),
    (Size, list(Size)),
    (Literal["a", "b"], ["a", "b"]),
    (Path, [Path("/a/b")]),
]
AWKWARD = [
    (float, [math.inf, -math.inf, math.nan]),
    (int, [2**70]),
    (bytes, [b"abcd", b"\xff\0"]),
    (pydantic.PositiveInt, [1]),
    (pydantic.SecretStr, [pydantic.SecretStr("hush")]),
    (Annotated[int, msgspec.Meta(gt=0)], [1]),
]


class Shapes:
    """Makes an annotation, with a function that makes its values."""

    def __init__(self, seed, *, awkward):
        self.random = Random(seed)
        self.awkward = awkward
        self.made = 0

    def any(self, depth, families):
        choice = self.random.random()
        if depth == 0 or choice < 0.35:
            kind, values = self.random.choice(AWKWARD if self.rarely() else PLAIN)
            return kind, lambda: self.random.choice(values)
        if choice < 0.7:
            return self.record(depth, families)
        kind, make = self.any(depth - 1, families)
        return self.random.choice(
            [
                (list[kind], lambda: [make(), make()]),
                (tuple[kind, int], lambda: (make(), 1)),
                (dict[str, kind], lambda: {"k": make()}),
                (dict[int, kind], lambda: {7: make()}),
                (Optional[kind], lambda: self.random.choice([None, make()])),  # noqa: UP045
            ]
        )

    def rarely(self):
        return self.awkward and self.random.random() < 0.2

    def record(self, depth, families):
        family = self.random.choice(families)
        if family is self.model and not self.awkward:
            # pydantic knows neither Structs nor attrs.
            families = [self.dataclass, self.model]
        fields = {
            f"field_{n}": self.any(depth - 1, families) for n in range(self.random.randint(1, 3))
        }
        self.made += 1
        cls = family(f"Record{self.made}", {name: kind for name, (kind, _) in fields.items()})
        return cls, lambda: cls(**{name: make() for name, (_, make) in fields.items()})

    def payload(self):
        families = [self.dataclass, self.struct, self.attrs, self.model]
        return self.record(3, families + [self.pydantic_dataclass] * self.awkward)

    def dataclass(self, name, fields):
        return make_dataclass(name, fields.items())

    def struct(self, name, fields):
        options = self.random.choice([{}, {"rename": "camel"}, {"tag": True}, {"array_like": True}])
        return msgspec.defstruct(name, list(fields.items()), **options)

    def attrs(self, name, fields):
        fields = {"_" * self.rarely() + key: kind for key, kind in fields.items()}
        return attrs.define(type(name, (), {"__annotations__": fields}))

    def model(self, name, fields):
        defined = {key: (kind, self.aliased(key)) for key, kind in fields.items()}
        return pydantic.create_model(name, __config__={"populate_by_name": True}, **defined)

    def pydantic_dataclass(self, name, fields):
        cls = type(name, (), {"__annotations__": fields} | {k: self.aliased(k) for k in fields})
        return pydantic.dataclasses.dataclass(cls, config={"populate_by_name": True})

    def aliased(self, key):
        way = "serialization_alias" if self.rarely() else self.random.choice(["alias", "title"])
        return pydantic.Field(**{way: key.upper()})


class Unions(Shapes):
    """Half of its annotations are unions with no tag."""

    def any(self, depth, families):
        kind, make = super().any(depth, families)
        if self.random.random() < 0.5:
            return kind, make
        other, make_other = super().any(depth, families)
        return Union[kind, other], lambda: self.random.choice([make, make_other])()  # noqa: UP007

    def payload(self):
        return self.record(2, [self.dataclass, self.model])


def journeys(codec, *, awkward, shapes=Shapes):
    """Each seed's payload, and what arrives or the error that refuses it."""
    for seed in SEEDS:
        try:
            kind, make = shapes(seed, awkward=awkward).payload()
            sent = make()
        except pydantic.PydanticSchemaGenerationError:
            continue
        try:
            yield seed, sent, decoder_for(codec, kind)(encode(codec, sent)[0])
        except (ConfigError, EncodeError) as error:
            yield seed, sent, error


class RoundTrips:
    def test_ordinary_types_arrive_as_they_were_sent(self):
        for seed, sent, arrived in journeys(self.codec, awkward=False):
            self.assertEqual(arrived, sent, f"seed {seed}")

    def test_awkward_ones_arrive_so_or_are_refused(self):
        ends = Counter()
        for seed, sent, arrived in journeys(self.codec, awkward=True):
            refused = isinstance(arrived, Exception)
            ends[type(arrived) if refused else "arrived"] += 1
            if not refused and "nan" in repr(sent):
                self.assertEqual(repr(arrived).count("nan"), repr(sent).count("nan"), seed)
            elif not refused:
                self.assertEqual(arrived, sent, f"seed {seed}")
        self.assertEqual(set(ends), {"arrived", ConfigError, EncodeError})
        self.assertGreater(ends["arrived"], ends.total() / 2)


class UnionRoundTrips(RoundTrips):
    def test_unions_arrive_so_or_are_refused(self):
        if pydantic.VERSION.startswith("2.4."):
            self.skipTest("this pydantic takes a number for a Path")
        ends = list(journeys(self.codec, awkward=False, shapes=Unions))
        carried = [each for each in ends if not isinstance(each[2], Exception)]
        for seed, sent, arrived in carried:
            self.assertEqual(arrived, sent, f"seed {seed}")
        self.assertGreater(len(carried), len(ends) / 3)


class JsonTests(UnionRoundTrips, SynchronousTestCase):
    codec = Json()


class MessagePackTests(UnionRoundTrips, SynchronousTestCase):
    codec = MessagePack()


class MessagePackArrayTests(UnionRoundTrips, SynchronousTestCase):
    codec = MessagePack(arrays=True)


class CborTests(RoundTrips, SynchronousTestCase):
    codec = Cbor()
