"""Stopping, from every state."""

from twisted.internet.defer import CancelledError, Deferred

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import (
    ConfigError,
    Context,
    Outcome,
    ServiceStopped,
    StreamService,
)
from twisted_stream.embedded import EmbeddedAmqpBroker, EmbeddedSqsBroker


def ack(job: Job):
    pass


@on_both_kinds
class Stopping(Kit):
    def assert_stopped_clean(self, stopping):
        self.t.result(stopping, timeout=30)
        self.assertEqual(self.t.service.status().phase, "stopped")
        self.assertEqual(self.t.service.plugin_host.reactor.getDelayedCalls(), [])

    def test_before_the_start(self):
        self.mount(ack)
        service = self.start(start=False).service
        sending = service.publish("out", Job(1))
        self.assert_stopped_clean(service.stopService())
        self.failureResultOf(service.ready(), ServiceStopped)
        self.failureResultOf(sending, ServiceStopped)

    def test_at_every_turn_of_the_start_and_of_a_delivery(self):
        self.mount(lambda job: job, dead_letter="dead", reply_to="out")
        for turns in range(1, 90):
            t = self.start(start=False)
            t.publish("jobs", Job(1))
            t.service.startService()
            stopping = Deferred().addCallback(lambda _, t=t: t.service.stopService())

            def count_down(left, t=t, stopping=stopping):
                t.clock.callLater(0, *((count_down, left - 1) if left else (stopping.callback, 0)))

            count_down(turns)
            self.assert_stopped_clean(stopping)
            self.assertEqual(len(t.queued("jobs")) + len(t.queued("out")), 1, turns)
        self.assertEqual(self.outcomes(), ["ack"])

    def test_during_a_startup_hook(self):
        self.app.on_startup(lambda: Deferred())
        t = self.start(start=False)
        t.service.startService()
        t.advance(1)
        self.assert_stopped_clean(t.service.stopService())
        self.failureResultOf(t.service.ready(), ServiceStopped)

    def test_during_an_after_startup_hook(self):
        self.mount(ack)
        self.app.after_startup(lambda: Deferred())
        t = self.start(start=False)
        t.service.startService()
        t.advance(1)
        self.assert_stopped_clean(t.service.stopService())

    def test_while_the_broker_is_unreachable(self):
        self.mount(ack)
        t = self.start(start=False)
        t.service.brokers[self.kind].endpoint.refuse = True
        t.service.startService()
        t.advance(100)
        self.assertFalse(t.service.status().ready)
        self.assert_stopped_clean(t.service.stopService())

    def test_an_unreachable_broker_is_waited_for(self):
        self.mount(ack)
        t = self.start(start=False)
        endpoint = t.service.brokers[self.kind].endpoint
        endpoint.refuse = True
        t.clock.callLater(100, setattr, endpoint, "refuse", False)
        t.start()
        t.publish("jobs", Job(1))
        self.assertEqual(self.handled(), [1])

    def test_after_the_broker_has_gone_mid_handler(self):
        self.mount(lambda job: self.sleep(1))
        t = self.start()
        t.publish("jobs", Job(1))
        endpoint = t.service.brokers[self.kind].endpoint
        endpoint.refuse = True
        endpoint.cut()
        self.assert_stopped_clean(t.service.stopService())
        self.assertEqual(ids(t.queued("jobs")), [1])

    def test_while_paused(self):
        self.mount(ack)
        service = self.start().service
        service.pause("work")
        self.assert_stopped_clean(service.stopService())

    def test_twice_and_once_stopped(self):
        self.mount(ack)
        service = self.start().service
        first = service.stopService()
        self.assert_stopped_clean(service.stopService())
        self.successResultOf(first)
        self.successResultOf(service.stopService())
        self.assertRaises(ConfigError, service.startService)

    def test_from_a_handler(self):
        stopping = []
        self.mount(lambda job: stopping.append(self.t.service.stopService()))
        self.start().publish("jobs", Job(1))
        self.assert_stopped_clean(stopping[0])
        self.assertEqual(self.t.queued("jobs"), [])

    def test_running_handlers_finish_and_the_rest_go_back_at_once(self):
        async def work(job: Job, ctx: Context):
            await self.sleep(20)
            await ctx.publish("out", job)

        options = {"prefetch": 5, "visibility": 10} if self.kind == "sqs" else {}
        self.mount(work, self.queue("jobs", **options), concurrency=2)
        t = self.start()
        t.publish_all("jobs", jobs(4))
        self.assert_stopped_clean(t.service.stopService())
        self.assertEqual((ids(t.queued("jobs")), ids(t.queued("out"))), ([2, 3], [0, 1]))
        t.restart()
        self.assertEqual(t.batch_sizes("jobs"), [1] * 4)

    def test_a_handler_learns_of_the_stop(self):
        gates = self.hold()
        t = self.start()
        t.publish("jobs", Job(1))
        self.assertFalse(gates[1].ctx.stopping.is_set())
        t.service.stopService()
        t.advance(0)
        self.assertTrue(gates[1].ctx.stopping.is_set())
        self.assertEqual(t.service.status().subscribers, {"work": "draining"})

    def test_a_straggler_is_cancelled_and_cannot_ack(self):
        async def stubborn(job: Job):
            try:
                await Deferred()
            except CancelledError:
                return Outcome.ack()

        self.mount(stubborn)
        t = self.start(shutdown_timeout=7)
        t.publish("jobs", Job(1))
        began = t.clock.seconds()
        self.assert_stopped_clean(t.service.stopService())
        self.assertAlmostEqual(t.clock.seconds() - began, 7, places=1)
        t.restart()
        self.assertEqual((self.outcomes(), t.batch_sizes("jobs")), ([], [1, 1]))

    def test_a_waiting_retry_does_not_delay_the_stop(self):
        self.mount(lambda job: Outcome.retry_after(600))
        t = self.start()
        t.publish("jobs", Job(1))
        began = t.clock.seconds()
        self.assert_stopped_clean(t.service.stopService())
        self.assertLess(t.clock.seconds() - began, 1)
        self.assertEqual(ids(t.queued("jobs")), [1])

    def test_a_dead_letter_that_cannot_be_sent_stays_in_its_queue(self):
        self.mount(lambda job: Outcome.drop(), dead_letter="dead")
        t = self.start()
        t.fail_next_publish(times=99)
        t.publish("jobs", Job(1))
        self.assert_stopped_clean(t.service.stopService())
        self.assertEqual(ids(t.queued("jobs")), [1])

    def test_a_batch_that_is_still_filling_is_not_lost(self):
        self.mount(lambda batch: None, self.queue("jobs", batch_wait=5), batch=10)
        t = self.start()
        t.publish_all("jobs", jobs(3))
        t.restart()
        t.advance(5)
        self.assertEqual((self.outcomes(), t.queued("jobs")), (["ack"] * 3, []))

    def test_two_services_share_a_queue_and_stop_apart(self):
        seen = []

        async def work(job: Job, ctx: Context):
            await self.sleep(1)
            seen.append((ctx.state, job.id))

        self.mount(work, self.queue("jobs", **({"credit": 1} if self.kind == "amqp" else {})))
        t = self.start(state="first")
        broker = EmbeddedAmqpBroker if self.kind == "amqp" else EmbeddedSqsBroker
        brokers = {"main": broker(t.server("jobs"))}
        second = StreamService(self.app, brokers, state="second", reactor=t.clock)
        second.startService()
        t.result(second.ready())
        t.publish_all("jobs", jobs(2))
        t.result(second.stopService())
        t.publish("jobs", Job(2))
        t.advance(2)
        self.assertEqual(sorted(state for state, _ in seen), ["first", "first", "second"])
        self.assertEqual(sorted(number for _, number in seen), [0, 1, 2])
