"""Large messages under ``TestApp``, and their copies."""

from base64 import b64encode

from twisted.trial.unittest import SynchronousTestCase

from tests.aws.large import BINARY, BUCKET, SIZE, pointer_to
from twisted_stream import AccessDenied, App, Context, Outcome, Refused
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.testing import TestApp


class LargeTests(SynchronousTestCase):
    def dropping(self, source="jobs", dead_letter="dead", **options):
        app = App("shop")

        @app.subscriber(source, dead_letter=dead_letter, **options)
        def drop(body: bytes) -> Outcome:
            return Outcome.drop()

        return TestApp(app, self, payload_bucket=BUCKET)

    def bodies(self, messages):
        self.assertEqual([each for each in messages if SIZE in each.headers], [])
        return [each.body for each in messages]

    def test_without_the_option_a_large_body_is_refused(self):
        self.assertRaises(Refused, TestApp(App("shop"), self).publish, SqsQueue("jobs"), BINARY)

    def test_the_records_show_payloads_and_a_dead_letter_is_no_second_upload(self):
        t = self.dropping()
        t.publish("jobs", BINARY)
        for messages in (t.published("jobs"), t.queued("dead"), t.dead_letters("jobs")):
            self.assertEqual(self.bodies(messages), [BINARY])
        self.assertEqual(t.server("jobs").calls["PutObject"], 1)

    def test_a_dead_letter_that_was_never_fetched_is_found(self):
        t = self.dropping(max_attempts=1)
        t.expect_errors(AccessDenied)
        t.server("jobs").deny(BUCKET, "GetObject")
        t.publish("jobs", BINARY)
        self.assertEqual(self.bodies(t.dead_letters("jobs")), [BINARY])

    def test_a_deferred_copy_and_a_topic_share_the_one_object(self):
        app, seen = App("shop"), []
        topic = SnsTopic("news", create=True)

        @app.subscriber(SqsQueue("jobs", create=True, topics=[topic]))
        def later(body: bytes, ctx: Context) -> Outcome | None:
            seen.append((body, ctx.message.id))
            return Outcome.defer(60) if len(seen) == 1 else None

        t = TestApp(app, self, payload_bucket=BUCKET)
        t.publish(topic, BINARY)
        t.advance(61)
        self.assertEqual(seen, [(BINARY, t.published(topic)[0].id)] * 2)
        self.assertEqual(len(t.server("jobs").bucket(BUCKET)), 1)

    def test_a_dead_letter_for_another_kind_carries_the_payload(self):
        t = self.dropping(SqsQueue("jobs"), AmqpAddress.queue("dead"))
        t.publish("jobs", BINARY, headers={"tenant": "a"})
        [letter] = t.queued("dead")
        self.assertEqual(self.bodies([letter]), [BINARY])
        self.assertEqual((letter.id, letter.headers["tenant"]), (t.published("jobs")[0].id, "a"))

    def test_a_dead_letter_for_another_account_goes_to_its_bucket(self):
        t = self.dropping(SqsQueue("jobs", broker="one"), SqsQueue("dead", broker="two"))
        t.publish("jobs", BINARY)
        self.assertEqual(self.bodies(t.queued("dead")), [BINARY])

    def test_a_pointer_that_comes_back_from_another_kind_is_still_binary(self):
        t = self.dropping(AmqpAddress.queue("jobs"), SqsQueue("dead"))
        t.server("dead").bucket(BUCKET)["a"] = b64encode(b"\xff")
        t.publish(
            "jobs", pointer_to("a"), headers={SIZE: 4, "ruststream-payload-encoding": "base64"}
        )
        self.assertEqual(self.bodies(t.queued("dead")), [b"\xff"])

    def test_a_dead_letter_from_another_kind_goes_through_s3(self):
        t = self.dropping(AmqpAddress.queue("jobs"), SqsQueue("dead"))
        t.publish("jobs", BINARY)
        self.assertEqual(self.bodies(t.dead_letters("jobs")), [BINARY])
