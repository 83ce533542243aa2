"""Many messages behind one Deferred."""

from contextvars import ContextVar

from pydantic import BaseModel
from twisted.internet.defer import CancelledError, Deferred

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import (
    App,
    ConfigError,
    Context,
    EncodeError,
    PublishAllError,
    PublishTimeout,
    Refused,
    ServiceStopped,
)
from twisted_stream.runtime.publish import batch, confirms


class Model(BaseModel):
    id: int


async def pass_on(publication, call_next):
    await call_next(publication)


class EitherWay(Kit):
    middleware = ()

    def setUp(self):
        super().setUp()
        self.app = App("shop", publish_middleware=self.middleware)
        self.app.publishes("out")

    def publish_all(self, payloads, **options):
        return self.t.result(self.t.service.publish_all("out", payloads, **options))

    def test_all_arrive_in_order_with_the_options(self):
        t = self.start()
        self.publish_all(iter(jobs(25)), headers={"tenant": "acme"})
        self.assertEqual(ids(t.published("out")), list(range(25)))
        self.assertEqual({each.headers["tenant"] for each in t.published("out")}, {"acme"})
        self.assertEqual(len({each.id for each in t.published("out")}), 25)

    def test_nothing_is_no_error(self):
        self.start()
        self.assertIsNone(self.publish_all([]))

    def test_the_error_says_which_failed_and_why(self):
        t = self.start()
        t.fail_next_publish("out")
        payloads = [Job(0, "s3cret"), Job(1), object(), Job(3)]
        error = self.assertRaises(PublishAllError, self.publish_all, payloads)
        kinds = {index: type(each) for index, each in error.failures.items()}
        self.assertEqual(kinds, {0: Refused, 2: EncodeError})
        self.assertEqual(error.payloads, [payloads[0], payloads[2]])
        self.assertIn('2 of 4 publishes to "out" failed', str(error))
        self.assertNotIn("s3cret", repr(error))
        self.assertEqual(ids(t.published("out")), [1, 3])

    def test_a_mistake_in_the_call_sends_nothing(self):
        t = self.start()
        for one in ("text", b"bytes", {"id": 1}, Job(1), Model(id=1)):
            self.assertRaises(ConfigError, self.publish_all, one)
        for options in ({"kye": "a"}, {"dedup_id": "a"}, {"headers": {"message-id": "a"}}):
            self.assertRaises(ConfigError, self.publish_all, jobs(2), **options)
        self.assertEqual(t.published("out"), [])

    def test_it_takes_more_than_may_be_unconfirmed_and_leaves_room(self):
        self.patch(confirms, "MAX_PENDING", 10)
        t = self.start()
        sending = t.service.publish_all("out", jobs(50))
        t.result(t.service.publish("out", Job(50)))
        t.result(sending)
        self.assertEqual(sorted(ids(t.published("out"))), list(range(51)))

    def test_it_takes_more_bytes_than_may_be_unconfirmed(self):
        self.patch(confirms, "MAX_PENDING_BYTES", 1000)
        t = self.start()
        sending = t.service.publish_all("out", ["x" * 200] * 20)
        t.result(t.service.publish("out", "y"))
        t.result(sending)
        self.assertEqual(len(t.published("out")), 21)

    def test_the_timeout_is_for_the_whole_call(self):
        self.patch(batch, "WINDOW", 2)
        t = self.start(start=False)
        sending = t.service.publish_all("out", jobs(5), timeout=3)
        t.advance(3)
        failures = self.failureResultOf(sending, PublishAllError).value.failures
        self.assertEqual([type(each) for each in failures.values()], [PublishTimeout] * 5)
        self.assertIn('not sent to "out"', str(failures[4]))

    def test_cancelling_sends_no_more(self):
        self.patch(batch, "WINDOW", 2)
        t = self.start(start=False)
        sending = t.service.publish_all("out", jobs(5))
        sending.cancel()
        self.failureResultOf(sending, CancelledError)
        t.start()
        self.assertEqual(t.published("out"), [])

    def test_a_stop_waits_for_all(self):
        self.patch(batch, "WINDOW", 2)
        t = self.start()
        sending = t.service.publish_all("out", jobs(9))
        t.stop()
        self.successResultOf(sending)
        self.assertEqual(len(t.published("out")), 9)

    def test_after_the_stop_all_fail(self):
        self.start().stop()
        error = self.assertRaises(PublishAllError, self.publish_all, jobs(3))
        self.assertEqual([type(each) for each in error.failures.values()], [ServiceStopped] * 3)

    def test_an_unawaited_failure_fails_the_delivery(self):
        def work(job: Job, ctx: Context):
            ctx.publish_all("out", jobs(3))

        self.mount(work)
        t = self.start(PublishAllError)
        t.fail_next_publish("out")
        t.publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry"])

    def test_in_a_thread_it_blocks_and_raises(self):
        caught = []

        def work(job: Job, ctx: Context):
            try:
                ctx.publish_all("out", (each for each in jobs(3)))
            except PublishAllError as error:
                caught.extend(error.payloads)

        self.mount(work, threads=1)
        t = self.start()
        t.fail_next_publish("out")
        t.publish("jobs", Job(1))
        self.assertEqual((caught, self.outcomes()), ([Job(0)], ["ack"]))


@on_both_kinds
class Plain(EitherWay):
    def test_a_batch_makes_one_deferred(self):
        t = self.start(start=False)
        made, init = [], Deferred.__init__
        patch = self.patch(Deferred, "__init__", lambda *args: made.append(init(*args)))
        sending = t.service.publish_all("out", jobs(100))
        patch.restore()
        t.start()
        t.result(sending)
        self.assertLess(len(made), 3)


@on_both_kinds
class WithMiddleware(EitherWay):
    middleware = (pass_on,)

    def test_middleware_runs_in_the_callers_context_to_the_end(self):
        self.patch(batch, "WINDOW", 2)
        tenant, seen = ContextVar("tenant", default=None), []

        async def note(publication, call_next):
            seen.append(tenant.get())
            await call_next(publication)

        self.app = App("shop", publish_middleware=[note])
        t = self.start()
        token = tenant.set("acme")
        sending = t.service.publish_all("out", jobs(5))
        tenant.reset(token)
        t.result(sending)
        self.assertEqual(seen, ["acme"] * 5)
