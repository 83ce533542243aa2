"""What is published comes back the same: bodies, headers, envelopes and copies."""

import json
from decimal import Decimal
from uuid import UUID

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.aws.scripted import ScriptedCase, say_nothing, stall_mid_body
from twisted_stream import App, Context, Message, Outcome, Refused
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.aws.encoding import read_entry, read_headers
from twisted_stream.aws.outbound import write_entry
from twisted_stream.interfaces import Outgoing

MARKER = "ruststream-payload-encoding"
TEN = {f"h{number}": "x" for number in range(10)}
BODIES = [b"\0", "\uffff".encode(), bytes(range(256)), b"", "😀".encode(), b"aGk=", b"=", b" \r\n"]
AUTOMATIC = ("content-type", "message-id")


def string(value, data_type="String"):
    return {"DataType": data_type, "StringValue": value}


class ConsumerCase(ScriptedCase):
    def setUp(self):
        super().setUp()
        for name in ("orders", "dead", "dead.fifo"):
            self.account.declare_queue(name)
        self.got = []
        self.client = self.started_broker().client

    def consume(self, source="orders", outcome=None, **options):
        app = App("a")

        @app.subscriber(source, **options)
        def read(body: bytes, ctx: Context):
            self.got.append(
                (body, {k: v for k, v in ctx.message.headers.items() if k not in AUTOMATIC})
            )
            return outcome

        self.finish(self.start(app))

    def send(self, body, **attributes):
        request = {"QueueUrl": "http://aws.test/000000000000/orders", "MessageBody": body}
        request["MessageAttributes"] = attributes
        self.finish(self.client.sqs("SendMessage", request, resource="orders"), within=1)


class RoundTripTests(ConsumerCase):
    def test_every_body_comes_back_as_it_was_sent(self):
        topic = SnsTopic("news", create=True)
        self.consume(SqsQueue("orders", create=True, topics=[topic]))
        for destination in ("orders", topic):
            for body in BODIES:
                self.finish(self.service.publish(destination, body), within=1)
        self.assertEqual(self.got, [(body, {}) for body in BODIES] * 2)

    def test_text_travels_as_it_is_and_the_rest_as_marked_base64(self):
        self.finish(self.start())
        for body in (b"aGk=", b"\0"):
            self.finish(self.service.publish("orders", body))
        sent = [
            (m["Body"], m["MessageAttributes"].get(MARKER)) for m in self.account.queued("orders")
        ]
        self.assertEqual(sent, [("aGk=", None), ("AA==", string("base64"))])

    def test_marked_body_that_is_not_base64_keeps_its_text_and_its_marker(self):
        self.consume()
        self.send("é!", **{MARKER: string("base64")})
        self.assertEqual(self.got, [("é!".encode(), {MARKER: "base64"})])

    def test_numbers_lose_nothing(self):
        self.consume()
        fine = "0.1234567890123456789"
        numbers = {"i": "-12", "f": "0.1", "d": fine}
        self.send("x", **{name: string(text, "Number.x") for name, text in numbers.items()})
        read = {name: (type(value), value) for name, value in self.got[0][1].items()}
        self.assertEqual(read, {"i": (int, -12), "f": (float, 0.1), "d": (Decimal, Decimal(fine))})

    def test_polling_goes_on_after_polls_that_stall(self):
        self.front.next("ReceiveMessage", *[say_nothing, stall_mid_body] * 4)
        self.consume()
        self.send("x")
        self.advance(600)
        self.assertEqual(self.got, [(b"x", {})])
        self.assertLessEqual(self.front.connections, 2)


class EnvelopeTests(ConsumerCase):
    def test_raw_and_enveloped_deliveries_are_equal(self):
        topic = SnsTopic(self.account.declare_topic("news"))
        self.consume(SqsQueue("raw", create=True, topics=[topic]))
        grant = {"Effect": "Allow", "Principal": "*", "Action": "sqs:SendMessage", "Resource": "*"}
        arn = self.account.declare_queue("orders", {"Policy": json.dumps({"Statement": [grant]})})
        request = {"TopicArn": topic.name, "Protocol": "sqs", "Endpoint": arn}
        self.finish(self.client.sns("Subscribe", request, resource="news"))
        self.consume("orders")
        headers = {"s": "é", "b": b"\0", "n": 3}
        for body in BODIES:
            self.got.clear()
            self.finish(self.service.publish(topic, body, headers=headers), within=1)
            self.assertEqual(self.got, [(body, headers)] * 2)
        self.assertIn("TopicArn", self.account.published("orders")[0]["Body"])

    def test_look_alikes_are_untouched(self):
        self.consume()
        bodies = [
            '{"Message": "hi"}',
            '{"Type": "Notification", "Message": "hi", "TopicArn": "arn:aws:sns:r:1:t"}',
            '["TopicArn"]',
            '{"TopicArn": 1, "deep": ' + "[" * 100_000,
        ]
        for body in bodies:
            self.send(body)
        self.assertEqual(self.got, [(body.encode(), {}) for body in bodies])


class DeadLetterTests(ConsumerCase):
    def test_ten_attributes_survive_with_their_exact_types(self):
        attributes = {name: string("x") for name in list(TEN)[:7]} | {
            "price": string("1.5", "Number.usd"),
            "logo": {"DataType": "Binary.png", "BinaryValue": "AA=="},
            "content-type": string("text/plain"),
        }
        self.consume(outcome=Outcome.drop(), dead_letter="dead")
        self.send("x", **attributes)
        self.assertEqual(self.account.queued("dead")[0]["MessageAttributes"], attributes)

    def test_keyless_twins_both_reach_a_content_deduplicated_fifo_queue(self):
        self.account.declare_queue("dead.fifo", {"ContentBasedDeduplication": "true"})
        self.consume(outcome=Outcome.drop(), dead_letter="dead.fifo")
        self.send("x")
        self.send("x")
        self.assertEqual(
            [
                message["Attributes"]["MessageGroupId"]
                for message in self.account.queued("dead.fifo")
            ],
            [message["MessageId"] for message in self.account.published("orders")],
        )


odd_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.uuids(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.uuids(), inner),
    max_leaves=4,
)


class ForeignCopyTests(ScriptedCase):
    """Copies of messages that were received under another broker's rules."""

    def entry(self, headers, queue="dead"):
        copy = Outgoing.copy_of(Message(b"aGk=", headers))
        return write_entry(copy, SqsQueue(queue), 1024, 1024)[0]

    def read(self, headers):
        fields = self.entry(headers)
        body, attributes = read_entry(fields["MessageBody"], fields.get("MessageAttributes"))
        self.assertEqual(body, b"aGk=")
        return read_headers(attributes)

    def test_odd_values_and_names_become_strings_that_fit(self):
        self.assertEqual(
            self.read(
                {"id": UUID(int=1), "none": None, "list": [1, "a"], "x:y": "", MARKER: "base64"}
            ),
            {
                "id": str(UUID(int=1)),
                "none": "null",
                "list": '[1,"a"]',
                "x_y": '""',
                MARKER + "_": "base64",
            },
        )

    def test_message_id_and_content_type_yield_before_the_copy_is_refused(self):
        properties = {"message-id": "m", "content-type": "text/plain"}
        self.assertEqual(self.read(properties | TEN), TEN)
        nine = dict(list(TEN.items())[:9])
        self.assertEqual(self.read(properties | nine), nine | {"content-type": "text/plain"})
        self.assertRaises(Refused, self.entry, TEN | {"extra": "x"})

    def test_key_that_breaks_the_id_rules_is_hashed_consistently(self):
        groups = [self.entry({"partition-key": k}, "d.fifo")["MessageGroupId"] for k in "ééü"]
        self.assertRegex(groups[0], "^[0-9a-f]{64}$")
        self.assertEqual([group == groups[0] for group in groups], [True, True, False])

    def test_account_takes_a_copy_with_any_headers(self):
        self.account.declare_queue("dead")
        sender = self.started_broker().sender(SqsQueue("dead"))

        @settings(derandomize=True, database=None, deadline=None, max_examples=100)
        @given(st.binary(), st.dictionaries(st.text(), odd_values, max_size=9))
        def check(body, headers):
            results = []
            copy = Outgoing.copy_of(Message(body, headers))
            copy.on_finish = lambda _, error: results.append(error)
            sender.send(copy)
            self.advance()
            self.assertEqual(results, [None])
            sent = self.account.published("dead")[-1]
            received, attributes = read_entry(sent["Body"], sent["MessageAttributes"])
            self.assertEqual((received, len(attributes)), (body, len(headers)))

        check()
