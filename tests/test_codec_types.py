"""The annotations, bodies and values at the edges of what the codecs take."""

import math
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, time
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, Protocol

import attrs
import msgspec
import pydantic
from twisted.trial.unittest import SynchronousTestCase
from typing_extensions import TypeAliasType

from tests.runtime.kinds import Job
from tests.test_codecs import Cancelled, ModelJob, ModelNote, Placed
from twisted_stream import App, Cbor, ConfigError, Context, DecodeError, EncodeError, Json, Message
from twisted_stream import MessagePack as Pack
from twisted_stream.testing import TestApp

CODECS = (Json(), Pack(), Pack(arrays=True), Cbor())


def holder(annotation):
    return make_dataclass("Holder", [("it", annotation)])


def model(annotation, default=..., **config):
    return pydantic.create_model("Model", it=(annotation, default), __config__=config)


class Kind(Enum):
    ON = "on"
    OFF = "off"


@dataclass
class On:
    level: int
    kind: Literal[Kind.ON] = field(default=Kind.ON, init=False)


@attrs.define
class Off:
    kind: Literal[Kind.OFF]
    why: str = "none"


@pydantic.dataclasses.dataclass
class Aliased:
    job_id: int = pydantic.Field(0, alias="jobId", ge=0)


class Case(SynchronousTestCase):
    def start(self, annotation, codec=None, **options):
        def work(payload: annotation):
            pass

        app = App("shop", codec=codec or Json())
        app.include(work, "jobs", dead_letter="dead", **options)
        return TestApp(app, self)

    def check_carried(self, annotation, *payloads, codecs=CODECS, **options):
        for codec in codecs:
            t = self.start(annotation, codec, **options)
            t.publish_all("jobs", payloads)
            self.assertEqual([each.payload for each in t.deliveries("jobs")], list(payloads))

    def check_refused(self, annotation, words):
        self.assertIn(words, str(self.assertRaises(ConfigError, self.start, annotation)))

    def check_unsent(self, words, *payloads, codecs=CODECS):
        t = self.start(bytes)
        for codec in codecs:
            for payload in payloads:
                error = self.assertRaises(EncodeError, t.publish, "jobs", payload, codec=codec)
                self.assertIn(words, str(error))

    def reason(self, body, annotation, codec=None):
        return str(self.assertRaises(DecodeError, Message(body).decode, annotation, codec))


class BodyTests(Case):
    def test_json_may_follow_a_byte_order_mark(self):
        message = Message(BOM_UTF8 + b'{"id":1,"jobId":1,"kind":"placed"}')
        self.assertEqual(message.decode(Job), Job(1))
        self.assertEqual(message.decode(Placed | Cancelled), Placed(1))
        self.assertEqual(Message(BOM_UTF8 + b'{"jobId":1}').decode(ModelJob), ModelJob(jobId=1))
        self.assertIn("$.id", self.reason(BOM_UTF8 + b'{"id":"1"}', Job))

    def test_another_charset_is_named(self):
        charsets = {"utf-16": "UTF-16", "utf-16-be": "UTF-16", "utf-32": "UTF-32"}
        for charset, name in (charsets | {"latin-1": "Latin-1"}).items():
            for annotation in (Job, model(str), Any):
                body = '{"id":1,"key":"é","it":"é"}'.encode(charset)
                self.assertIn(name, self.reason(body, annotation))

    def test_a_java_object_is_named(self):
        for codec in CODECS:
            for annotation in (Job, ModelJob, str, Any):
                reason = self.reason(b"\xac\xed\x00\x05t\x00\x02hi", annotation, codec)
                self.assertIn("ObjectMessage", reason)

    def test_pydantic_gives_the_cause_and_the_place(self):
        self.assertIn("line 1 column", self.reason(b"{", ModelJob))
        self.assertIn("Field required (missing) - at `$.jobId`", self.reason(b"{}", ModelJob))
        self.assertIn("greater than 0", self.reason(b'{"it":0}', model(pydantic.PositiveInt)))

    def test_no_reason_quotes_the_body(self):
        def refuse(value):
            raise ValueError(value)

        tagged = Annotated[ModelJob | ModelNote, pydantic.Field(discriminator="kind")]
        for annotation in (
            model(dict[str, int]),
            model(tagged),
            model(Annotated[Any, pydantic.AfterValidator(refuse)]),
            model(dict, extra="forbid"),
            holder(ModelJob),
            msgspec.defstruct("Closed", [("it", dict)], forbid_unknown_fields=True),
        ):
            body = b'{"it":{"secret":"secret","kind":"secret"},"secret":1}'
            self.assertNotIn("secret", self.reason(body, annotation))

    def test_times_of_java_and_dot_net(self):
        for annotation, text, expected in (
            (datetime, "2025-12-15T10:25Z", datetime(2025, 12, 15, 10, 25, tzinfo=UTC)),
            (datetime, "9999-12-31T23:59:59.9999999", datetime.max),  # noqa: DTZ901
            (datetime | None, "9999-12-31T23:59:59.9999999Z", datetime.max.replace(tzinfo=UTC)),
            (time, "10:25", time(10, 25)),
        ):
            for codec in CODECS:
                for record in (holder(list[annotation]), model(list[annotation])):
                    body = codec.encode({"it": [text]})
                    self.assertEqual(Message(body).decode(record, codec).it, [expected])

    def test_such_a_time_leaves_its_neighbours_as_they_are(self):
        body = b'["2025-12-15T10:25","2025-12-15T10:25",0.12345678901234567890]'
        _, text, number = Message(body).decode(tuple[datetime, str, Decimal])
        self.assertEqual((text, str(number)), ("2025-12-15T10:25", "0.12345678901234567890"))

    def test_what_is_no_time_stays_undecodable(self):
        for text in (b'"2025-12-15"', b'"2025-13-15T10:25Z"'):
            self.assertIn("Invalid RFC3339", self.reason(text, datetime))

    def test_numbers_in_text_are_taken_on_request(self):
        self.assertIn("Expected `int`", self.reason(b'{"id":"1"}', Job))
        self.assertEqual(Message(b'{"id":"1"}').decode(Job, Json(strict=False)), Job(1))


class AnnotationTests(Case):
    def test_a_record_may_hold_a_model_or_a_path(self):
        for value in (ModelJob(jobId=1), Path("/a"), Aliased(jobId=3)):
            record = holder(type(value))
            self.check_carried(record, record(value))

    def test_a_record_may_hold_a_union_of_models(self):
        record = holder(ModelJob | ModelNote)
        self.check_carried(record, record(ModelNote()), record(ModelJob(jobId=1)))

    def test_a_strict_model(self):
        strict = model(tuple[datetime], strict=True)
        self.check_carried(strict, strict(it=(datetime(2025, 1, 2, tzinfo=UTC),)))

    def test_pydantics_constraints_hold_in_a_dataclass(self):
        with_default = make_dataclass("Holder", [("it", int, pydantic.Field(1, gt=0))])
        for record in (holder(pydantic.PositiveInt), with_default):
            self.assertEqual(Message(b'{"it":2}').decode(record).it, 2)
            self.assertIn("greater than 0", self.reason(b'{"it":-1}', record))
        self.assertIn("$.it.jobId", self.reason(b'{"it":{"jobId":-1}}', holder(Aliased)))

    def test_constraints_that_nothing_would_check_are_refused(self):
        struct = msgspec.defstruct("Count", [("it", pydantic.PositiveInt)])
        self.check_refused(struct, "Count needs msgspec")

    def test_an_alias_that_would_only_be_read_is_refused(self):
        self.check_refused(holder(Annotated[int, pydantic.Field(alias="It")]), "its aliases")

    def test_an_unknown_class_is_refused_at_any_depth(self):
        self.check_refused(holder(list[holder(complex | None)]), "does not know complex")

    def test_a_users_hook_comes_first_and_may_pass(self):
        def hook(cls, value):
            if cls is Path:
                return Path("/srv", value)
            raise NotImplementedError

        decoded = Message(b'["a",{"it":{"jobId":1}}]').decode(
            tuple[Path, msgspec.defstruct("Holder", [("it", ModelJob)])], Json(dec_hook=hook)
        )
        self.assertEqual((decoded[0], decoded[1].it), (Path("/srv/a"), ModelJob(jobId=1)))

    def test_text_or_bytes_in_a_union_is_refused(self):
        for annotation in (str | None, bytes | None, str | bytes, Job | str, Literal["a", 1]):
            self.check_refused(annotation, "travel as they are")

    def test_text_under_another_name_is_text(self):
        for annotation in (NewType("Id", str), Literal["1"], TypeAliasType("Id", str)):
            self.check_carried(annotation, "1")
        for limit in (msgspec.Meta(max_length=1), pydantic.Field(max_length=1)):
            self.check_carried(Annotated[str, limit], "1")
            self.assertRaises(DecodeError, Message(b"12").decode, Annotated[str, limit])

    def test_a_tagged_union_may_include_none(self):
        self.check_carried(Placed | Cancelled | None, Cancelled(1), None, Placed(2))

    def test_tags_may_be_enum_members(self):
        self.check_carried(On | Off | None, On(3), Off(Kind.OFF, "late"), None)
        self.check_carried(Off, Off(Kind.OFF))
        self.assertIn("allowed values", self.reason(b'{"kind":"on"}', Off))

    def test_an_enum_tag_that_could_not_be_read_is_refused(self):
        tagged = model(Literal[Kind.ON])
        for annotation in (tagged, holder(tagged), model(On)):
            self.check_refused(annotation, "make Kind a StrEnum")
        self.check_refused(holder(On), "not supported")

    def test_a_model_may_have_an_enum_tag_that_it_can_read(self):
        text = StrEnum("Text", ["on"]).on
        converted = Annotated[Literal[Kind.ON], pydantic.BeforeValidator(lambda it: Kind(it))]
        for annotation, tag in ((Literal[text], text), (converted, Kind.ON)):
            tagged = model(annotation)
            self.check_carried(tagged, tagged(it=tag))

    def test_models_that_one_body_would_fit_are_refused(self):
        short = pydantic.create_model("Short", id=(int, ...))
        twin = pydantic.create_model("Twin", id=(float, ...))
        longer = pydantic.create_model("Longer", id=(int, ...), why=(str, ""))
        for union in (short | twin, longer | short, Sequence[short | twin], holder(short | twin)):
            self.check_refused(union, "one body fits both")
        self.check_refused(short | dict[str, int], "one body fits both")

    def test_models_that_their_fields_tell_apart_need_no_tag(self):
        named = pydantic.create_model("Named", name=(str, ...))
        number, nested = model(int), model(named)
        payloads = (named(name="a"), number(it=1), nested(it=named(name="b")))
        self.check_carried(named | number | nested, *payloads)

    def test_a_record_that_is_written_as_an_array_cannot_share_a_union_with_one(self):
        record = holder(holder(int) | list[int])
        self.check_carried(record, record([1]), codecs=[Pack()])
        error = self.assertRaises(ConfigError, self.start, record, Pack(arrays=True))
        self.assertIn("as an array, Holder", str(error))

    def test_json_refuses_keys_that_it_would_confuse(self):
        record = holder(dict[int | str, int])
        self.check_refused(record, "one type of key")
        self.check_carried(record, record({1: 1, "1": 2}), codecs=CODECS[1:])

    def test_a_tag_that_is_no_argument_is_sent(self):
        ping = make_dataclass("Ping", [("kind", Literal["p"], field(default="p", init=False))])
        self.check_carried(ping | Placed, ping())
        self.assertEqual(Json().encode({"a": ping()}), b'{"a":{"kind":"p"}}')

    def test_type_aliases(self):
        event = TypeAliasType("Event", Placed | Cancelled)
        self.check_carried(event | None, Cancelled(1), None)
        for batch in (list[event], TypeAliasType("Events", list[event])):
            self.check_carried(batch, Cancelled(1), Placed(2), batch=2)


class PublishTests(Case):
    def test_a_subclass_of_a_codec_writes_every_payload(self):
        class Padded(Json):
            def encode(self, payload):
                return super().encode(payload) + b" "

        t = self.start(bytes, Padded())
        t.publish_all("jobs", [1, 2])
        self.assertEqual([each.body for each in t.published("jobs")], [b"1 ", b"2 "])

    def test_text_stays_text_after_the_codec_was_asked_to_quote_some(self):
        codec = Json()
        self.assertEqual(codec.encode("a"), b'"a"')
        self.check_carried(str, "a", codecs=[codec])

    def test_json_refuses_a_number_that_it_cannot_hold(self):
        for number in (math.inf, -math.inf, math.nan):
            self.check_unsent(
                "no infinity or NaN",
                number,
                {"a": [number]},
                holder(float | None)(number),
                holder(list[float])([1.0, number]),
                holder(Any)(number),
                holder(tuple[Path, float])((Path(), number)),
                model(float | None)(it=number),
                model(float, ser_json_inf_nan="constants")(it=number),
                model(int, 0, extra="allow")(more=number),
                holder(Any)(model(list[float])(it=[number])),
                codecs=[Json()],
            )

    def test_nor_may_a_hook_or_a_decimal_bring_one(self):
        self.check_unsent("no infinity", 1j, codecs=[Json(enc_hook=lambda it: [math.inf])])
        self.check_unsent("no infinity", [Decimal("NaN")], codecs=[Json(decimal_format="number")])

    def test_the_binary_formats_carry_infinity(self):
        record = holder(float)
        self.check_carried(record, record(math.inf), codecs=CODECS[1:])

    def test_a_secret_is_not_sent_masked(self):
        secret = pydantic.SecretStr("hush")
        nested = model(list[model(pydantic.SecretStr)])(it=[{"it": secret}])
        self.check_unsent("would be masked", nested, holder(pydantic.SecretStr)(secret), [secret])

    def test_a_secret_that_its_model_reveals_is_sent(self):
        if pydantic.VERSION.startswith("2.4."):
            self.skipTest("this pydantic cannot read a SecretStr from JSON")
        reveal = pydantic.PlainSerializer(lambda it: it.get_secret_value(), when_used="json")
        login = model(Annotated[pydantic.SecretStr, reveal])
        self.check_carried(login, login(it="hush"))

    def test_a_value_that_would_arrive_as_another_member_is_not_sent(self):
        first, second = model(int), model(int)
        either = model(list[first | second])
        self.check_carried(either, either(it=[first(it=1)]))
        self.check_unsent(
            "Model.it would arrive as another member",
            either(it=[first(it=1), second(it=1)]),
            model(either)(it=either(it=[second(it=1)])),
            holder(either)(either(it=[second(it=1)])),
            model(str | datetime)(it=datetime(2025, 1, 2, tzinfo=UTC)),
            model(list[int] | tuple[int, ...])(it=(1,)),
            model(dict[str | int, int])(it={1: 1}),
        )

    def test_a_model_that_cannot_read_what_it_writes_is_not_sent(self):
        class Closed(pydantic.BaseModel, extra="forbid"):
            @pydantic.computed_field
            def total(self) -> int:
                return 1

        self.check_unsent(
            "cannot read what it writes",
            Closed(),
            model(Closed)(it=Closed()),
            model(pydantic.Json[list[int]])(it="[1]"),
            model(dict[tuple[int, int], int])(it={(1, 2): 3}),
        )

    def test_a_one_way_alias_is_refused(self):
        written = model(int, pydantic.Field(0, serialization_alias="It"))(it=1)
        read = model(int, pydantic.Field(0, validation_alias="It"))(It=1)
        self.check_unsent("Model.it is written as", written, read, [written])

    def test_an_alias_among_those_read_is_sent(self):
        either = model(int, pydantic.Field(0, validation_alias=pydantic.AliasChoices("It", "it")))
        self.check_carried(either, either(It=1))

    def test_a_pydantic_dataclass_keeps_its_aliases(self):
        self.check_carried(Aliased, Aliased(jobId=1))
        self.check_carried(Sequence[Aliased], [Aliased(jobId=1)])

    def test_a_private_attrs_field_is_refused_unless_the_class_sets_it(self):
        private = attrs.make_class("Private", {"_count": attrs.field(type=int, default=0)})
        self.check_unsent("Private._count", private(1), holder(private)(private(1)), [private(1)])
        cached = attrs.make_class("Cached", {"_seen": attrs.field(type=int, default=0, init=False)})
        self.check_carried(cached, cached())


class Publishes(Protocol):
    def publish(self, destination, payload): ...


class SignatureTests(SynchronousTestCase):
    def test_a_second_field_is_not_the_context(self):
        def greet(name: str, user_id: int):
            pass

        error = self.assertRaises(ConfigError, App("shop").include, greet, "jobs")
        self.assertIn("`user_id: int` would get the Context", str(error))

    def test_the_context_may_be_annotated_in_many_ways(self):
        for annotation in (Context[dict], Context | None, Any, Publishes, "OnlyForCheckers"):

            def work(job: Job, ctx: annotation):
                return ctx.publish("out", job)

            app = App("shop")
            app.include(work, "jobs")
            t = TestApp(app, self)
            t.publish("jobs", Job(1))
            self.assertEqual(len(t.published("out")), 1)

    def test_a_method_decorated_in_its_class_is_refused(self):
        def define():
            class Worker:
                @App("shop").subscriber("jobs")
                def work(self, job):
                    pass

        self.assertIn("from an instance", str(self.assertRaises(ConfigError, define)))
