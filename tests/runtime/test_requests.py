"""Request and reply."""

from twisted.internet.defer import CancelledError, gatherResults
from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, ids
from twisted_stream import (
    ConfigError,
    Context,
    DecodeError,
    MessagePack,
    RequestTimeout,
    ServiceStopped,
)
from twisted_stream.aws import SqsQueue


class RequestTests(Kit, SynchronousTestCase):
    kind = "amqp"

    def serve(self, **options):
        async def answer(job: Job) -> Job:
            await self.sleep(job.id)
            return Job(job.id, "answered")

        self.mount(answer, concurrency=10, **options)
        return self.start()

    def ask(self, number, reply_type=Job, **options):
        return self.t.service.request("jobs", Job(number), reply_type, **options)

    def test_replies_find_their_own_requests(self):
        replies = self.serve().result(gatherResults([self.ask(n) for n in (3, 1, 2)]))
        self.assertEqual(replies, [Job(n, "answered") for n in (3, 1, 2)])

    def test_requests_share_one_reply_address(self):
        self.serve().result(gatherResults([self.ask(0), self.ask(0)]))
        self.assertEqual(len({each.headers["reply-to"] for each in self.t.published("jobs")}), 1)

    def test_a_late_reply_is_ignored(self):
        t = self.serve()
        self.assertRaises(RequestTimeout, t.result, self.ask(10, timeout=5))
        self.assertEqual(t.result(self.ask(6)).id, 6)
        self.assertEqual(t.queued("jobs"), [])

    def test_a_request_expires_with_its_timeout_unless_told_otherwise(self):
        t = self.serve()
        for options in ({"timeout": 5}, {"ttl": 60}, {"ttl": None}):
            t.result(self.ask(0, **options))
        self.assertEqual([each.metadata["ttl"] for each in t.published("jobs")], [5, 60, 0])

    def test_a_reply_of_the_wrong_type_fails_the_request(self):
        self.assertRaises(DecodeError, self.serve().result, self.ask(0, int))

    def test_the_codec_applies_both_ways(self):
        t = self.serve(codec=MessagePack())
        self.assertEqual(t.result(self.ask(0, codec=MessagePack())).key, "answered")

    def test_a_requester_that_has_gone_does_not_make_the_responder_loop(self):
        t = self.serve()
        t.server("jobs").refuse("gone", "amqp:not-found")
        t.publish("jobs", Job(0), headers={"reply-to": "gone"})
        t.advance(60)
        self.assertEqual((self.outcomes(), t.queued("jobs")), (["ack"], []))

    def test_a_plain_message_to_a_responder_is_acked(self):
        self.serve().publish("jobs", Job(0))
        self.assertEqual(self.outcomes(), ["ack"])

    def test_the_message_id_stands_in_for_a_missing_correlation_id(self):
        t = self.serve()
        t.publish("jobs", Job(0), headers={"reply-to": "back", "message-id": "m1"})
        self.assertEqual([each.headers["correlation-id"] for each in t.queued("back")], ["m1"])

    def test_reply_to_gets_its_copy_too(self):
        t = self.serve(reply_to="audit")
        t.result(self.ask(0))
        self.assertEqual(ids(t.queued("audit")), [0])

    def test_requests_work_after_a_reconnect(self):
        t = self.serve()
        t.result(self.ask(0))
        t.service.brokers["amqp"].endpoint.cut()
        t.advance(0)
        self.assertEqual(t.result(self.ask(1)).id, 1)

    def test_a_request_before_the_start_waits(self):
        def answer(job: Job) -> Job:
            return job

        self.mount(answer)
        t = self.start(start=False)
        asking = self.ask(1)
        t.start()
        self.assertEqual(t.result(asking), Job(1))

    def test_a_handler_can_make_a_request(self):
        async def outer(job: Job, ctx: Context):
            await ctx.publish("out", await self.ask(job.id))

        self.mount(outer, "outer", name="outer")
        self.serve().publish("outer", Job(0))
        self.assertEqual(self.t.queued("out")[0].decode(Job).key, "answered")

    def test_a_request_can_be_cancelled(self):
        t = self.serve()
        asking = self.ask(5)
        t.advance(1)
        asking.cancel()
        self.failureResultOf(asking, CancelledError)

    def test_a_stop_fails_what_is_unanswered_and_what_comes_later(self):
        t = self.start()
        asking = self.ask(1)
        t.stop()
        self.failureResultOf(asking, ServiceStopped)
        self.failureResultOf(self.ask(1), ServiceStopped)

    def test_sqs_is_refused(self):
        asking = self.start().service.request(SqsQueue("jobs"), Job(1), Job)
        self.assertIn("needs an AMQP broker", str(self.failureResultOf(asking, ConfigError).value))
