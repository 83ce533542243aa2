"""Publishing from handlers and from the service, and replies."""

from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import (
    App,
    ConfigError,
    Context,
    EncodeError,
    Json,
    MessagePack,
    Outcome,
    PublishTimeout,
    Refused,
    ServiceStopped,
)
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SqsQueue


def next_job(job: Job) -> Job:
    return Job(job.id + 1)


def unawaited(job: Job, ctx: Context):
    ctx.publish("out", job)


@on_both_kinds
class Publishing(Kit):
    def test_a_publish_chained_on_an_unawaited_one_holds_the_ack_too(self):
        def work(job: Job, ctx):
            ctx.publish("a", job).addCallback(lambda _: ctx.publish("b", job) and None)

        self.mount(work)
        t = self.start(Refused)
        t.fail_next_publish(self.queue("b"))
        t.publish("jobs", Job(1))
        self.assertEqual((self.outcomes(), ids(t.queued("jobs"))), (["retry"], [1]))

    def test_a_callback_that_raises_on_an_unawaited_publish_fails_the_delivery(self):
        def work(job: Job, ctx):
            ctx.publish("a", job).addCallback(lambda _: 1 / 0)

        self.mount(work)
        self.start(ZeroDivisionError).publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry"])

    def test_swapped_arguments_do_not_put_the_payload_in_the_error(self):
        failure = self.failureResultOf(self.start().service.publish(Job(1, "secret"), "a"))
        self.assertIn("not a Job", str(failure.value))
        self.assertNotIn("secret", str(failure.value))

    def stall(self, name, on=True):
        """Keep the broker from confirming publishes."""
        server = self.t.server(self.queue(name))
        if self.kind == "amqp":
            server.withhold_credit(name, on)
        elif on:
            server.fail_next("SendMessage", times=8, name=name)

    def test_a_reply_inherits_the_key(self):
        self.mount(next_job, reply_to="out")
        t = self.start()
        t.publish("jobs", Job(1), key="k", headers={"private": "x"})
        [reply] = t.published("out")
        self.assertEqual((reply.decode(Job), reply.key), (Job(2), "k"))
        self.assertNotIn("private", reply.headers)

    def test_a_reply_s_id_follows_from_its_subscriber_and_its_input_s_id(self):
        self.mount(next_job, reply_to="out")
        self.mount(next_job, "more", name="other", reply_to="out")
        t = self.start()
        for source, given in (("jobs", "1"), ("jobs", "1"), ("jobs", "2"), ("more", "1")):
            t.publish(self.queue(source), Job(1), headers={"message-id": given})
        first, again, *others = [reply.id for reply in t.published("out")]
        self.assertEqual(first, again)
        self.assertEqual(len({"1", first, *others}), 4)

    def test_an_outcome_or_none_sends_no_reply(self):
        self.mount(lambda number: Outcome.ack() if number else None, reply_to="out")
        self.start().publish_all("jobs", [0, 1])
        self.assertEqual((self.outcomes(), self.t.published("out")), (["ack", "ack"], []))

    def test_a_falsy_reply_is_sent(self):
        self.mount(lambda value: value, reply_to="out")
        self.start().publish_all("jobs", [0, False, [], {}])
        self.assertEqual([m.decode() for m in self.t.published("out")], [0, False, [], {}])

    def test_a_failed_reply_keeps_the_message(self):
        self.mount(next_job, reply_to="out")
        t = self.start(Refused)
        t.fail_next_publish("out")
        t.publish("jobs", Job(1))
        self.assertEqual((self.outcomes(), ids(t.queued("jobs"))), (["retry"], [1]))

    def test_a_reply_that_cannot_be_encoded_keeps_the_message(self):
        self.mount(lambda job: object(), reply_to="out")
        self.start(EncodeError).publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry"])

    def check_ack_waits_for_out(self):
        t = self.start()
        self.stall("out")
        t.publish("jobs", Job(1))
        self.assertEqual((ids(t.queued("jobs")), t.queued("out")), ([1], []))
        self.stall("out", on=False)
        t.advance(25)
        self.assertEqual((t.queued("jobs"), len(t.queued("out"))), ([], 1))

    def test_the_ack_waits_for_the_reply(self):
        self.mount(next_job, reply_to="out")
        self.check_ack_waits_for_out()

    def test_the_ack_waits_for_an_unawaited_publish(self):
        self.mount(unawaited)
        self.check_ack_waits_for_out()

    def test_the_original_outlives_its_unconfirmed_dead_letter(self):
        self.mount(lambda job: Outcome.drop(), dead_letter="out")
        self.check_ack_waits_for_out()

    def test_an_unawaited_publish_that_fails_fails_the_delivery(self):
        self.mount(unawaited)
        t = self.start(Refused)
        t.fail_next_publish()
        t.publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry"])

    def test_an_early_unawaited_failure_is_not_hidden_by_later_successes(self):
        async def work(job: Job, ctx: Context):
            ctx.publish("a", job)
            await ctx.publish("b", job)
            await ctx.publish("b", job)

        self.mount(work)
        t = self.start(Refused)
        t.fail_next_publish("a")
        t.publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry"])

    def test_a_failure_that_the_handler_catches_does_not_count(self):
        async def work(job: Job, ctx: Context):
            try:
                await ctx.publish("a", job)
            except Refused:
                await ctx.publish("b", job)

        self.mount(work)
        t = self.start()
        t.fail_next_publish("a")
        t.publish("jobs", Job(1))
        self.assertEqual((self.outcomes(), ids(t.published("b"))), (["ack"], [1]))

    def test_a_failure_that_an_errback_handles_does_not_count(self):
        def work(job: Job, ctx: Context):
            return ctx.publish("out", job, timeout=0.1).addErrback(lambda failure: None)

        self.mount(work)
        t = self.start()
        self.stall("out")
        t.publish("jobs", Job(1))
        t.advance(0.1)
        self.assertEqual(self.outcomes(), ["ack"])

    def test_an_errback_catches_a_failure_whenever_it_comes(self):
        def work(job: Job, ctx: Context):
            ctx.publish("out", job, timeout=0.1).addErrback(lambda failure: None)

        self.mount(work)
        t = self.start()
        t.fail_next_publish("out")
        t.publish("jobs", Job(1))
        self.stall("out")
        t.publish("jobs", Job(2))
        t.advance(0.1)
        self.assertEqual(self.outcomes(), ["ack", "ack"])

    def test_a_codec_that_returns_text_fails_the_deferred(self):
        class Textual(Json):
            def encode(self, payload):
                return "text"

        t = self.start()
        failure = self.failureResultOf(t.service.publish("out", 1, codec=Textual()), EncodeError)
        self.assertIn("returned str, not bytes", str(failure.value))
        began = t.clock.seconds()
        t.stop()
        self.assertLess(t.clock.seconds() - began, 1)

    def test_a_publish_is_pending_once_whether_in_middleware_or_past_it(self):
        gate = Deferred()

        async def hold(publication, call_next):
            await gate
            await call_next(publication)

        self.app = App("shop", publish_middleware=[hold])
        t = self.start()
        confirms = t.service.plugin_host.confirms
        sending = t.service.publish("out", Job(1))
        self.assertEqual(len(confirms), 1)
        gate.callback(None)
        self.assertEqual(len(confirms), 1)
        t.result(sending)
        self.assertEqual(len(confirms), 0)

    def test_an_unconfirmed_publish_times_out_as_unknown(self):
        t = self.start()
        self.stall("out")
        sending = t.service.publish("out", Job(1), timeout=0.5)
        t.advance(0.4)
        self.assertNoResult(sending)
        t.advance(0.1)
        self.assertIn("may or may not", str(self.failureResultOf(sending, PublishTimeout).value))

    def test_publishes_keep_their_order(self):
        name = "out" if self.kind == "amqp" else "out.fifo"
        t = self.start()
        self.stall(name)
        sending = [t.service.publish(name, job, key="k") for job in jobs(35)]
        t.advance(1)
        self.stall(name, on=False)
        t.result(sending[-1])
        self.assertEqual(ids(t.published(name)), list(range(35)))

    def test_a_delay_holds_the_message_back(self):
        self.mount(lambda job: None)
        t = self.start()
        t.publish("jobs", Job(1), delay=30)
        t.advance(29)
        self.assertEqual(self.attempts(), [])
        t.advance(1)
        self.assertEqual(self.attempts(), [1])

    def test_headers_keep_their_types(self):
        self.mount(lambda job: None)
        headers = {"text": "é", "bytes": b"\0\1", "int": -5, "float": 1.5, "correlation-id": "c"}
        self.start().publish("jobs", Job(1), headers=headers)
        [handled] = self.t.deliveries("jobs")
        self.assertEqual({name: handled.headers[name] for name in headers}, headers)

    def test_a_publish_can_choose_its_codec(self):
        t = self.start()
        t.result(t.service.publish("out", Job(1), codec=MessagePack()))
        [message] = t.published("out")
        self.assertEqual(message.headers["content-type"], "application/msgpack")
        self.assertEqual(message.decode(Job), Job(1))

    def test_a_mistake_fails_the_deferred_and_names_the_option(self):
        service = self.start().service
        mistakes = {"key": 5, "delay": -1, "timeout": 0, "headers": ["a"], "dealy": 1, "codec": 1}
        for option, value in mistakes.items():
            failure = self.failureResultOf(service.publish("out", Job(1), **{option: value}))
            self.assertIn(option, str(failure.value))
        self.failureResultOf(service.publish(None, Job(1)), ConfigError)

    def test_a_publish_before_the_start_waits(self):
        t = self.start(start=False)
        sending = t.service.publish("out", Job(1))
        t.advance(5)
        self.assertNoResult(sending)
        t.start()
        self.assertEqual((self.successResultOf(sending), ids(t.queued("out"))), (None, [1]))

    def test_a_publish_after_the_stop_fails(self):
        t = self.start()
        t.stop()
        self.failureResultOf(t.service.publish("out", Job(1)), ServiceStopped)

    def test_a_stop_flushes_publishes(self):
        t = self.start()
        sending = [t.service.publish("out", job) for job in jobs(25)]
        t.stop()
        self.assertEqual([self.successResultOf(each) for each in sending], [None] * 25)
        self.assertEqual(len(t.queued("out")), 25)


class AcrossBrokersTests(Kit, SynchronousTestCase):
    def test_a_bare_name_is_on_the_subscriptions_own_broker(self):
        self.mount(unawaited, AmqpAddress.queue("jobs"))
        self.mount(unawaited, SqsQueue("tasks"), name="tasks")
        t = self.start()
        t.publish("jobs", Job(1))
        t.publish("tasks", Job(2))
        self.assertEqual(ids(t.queued(AmqpAddress.queue("out"))), [1])
        self.assertEqual(ids(t.queued(SqsQueue("out"))), [2])
        self.failureResultOf(t.service.publish("out", Job(3)), ConfigError)

    def test_a_dead_letter_can_cross_to_the_other_kind(self):
        amqp, sqs = AmqpAddress.queue, SqsQueue
        self.mount(lambda job: Outcome.drop(), amqp("a"), name="a", dead_letter=sqs("dead-a"))
        self.mount(lambda job: Outcome.drop(), sqs("b"), name="b", dead_letter=amqp("dead-b"))
        t = self.start()
        for name in "ab":
            t.publish(name, Job(1), headers={"n": 1}, key="k")
            [dead] = t.dead_letters(name)
            self.assertEqual((dead.decode(Job), dead.headers["n"], dead.key), (Job(1), 1, "k"))

    def test_a_redelivered_input_makes_one_fifo_reply(self):
        self.mount(next_job, "jobs.fifo", reply_to="out.fifo")
        t = self.start()
        t.fail_next_settle("jobs.fifo")
        t.publish("jobs.fifo", Job(1), key="k")
        t.advance(30)
        self.assertEqual((self.attempts("work"), ids(t.queued("out.fifo"))), ([1, 2], [2]))
