"""Freezes, clock steps, busy thread pools and outages."""

import threading
import time

from twisted.internet import reactor
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.threads import deferToThread
from twisted.trial.unittest import TestCase

from tests.aws.receiving import HOUR, ReceivingTestCase
from tests.aws.scripted import KEYS, ScriptedCase, hang_up, refuse, say_nothing
from tests.aws.test_contract import ContractCase
from tests.support.waiting import eventually, sleep
from twisted_stream import App, Context, Outcome, StreamService
from twisted_stream.aws import SnsTopic, SqsBroker, SqsQueue
from twisted_stream.embedded.aws import Account
from twisted_stream.plumbing.steady import SteadyClock


class FreezeTests(ContractCase):
    def test_leases_that_lapse_together_are_reported_in_one_call(self):
        for _ in range(100):
            self.send()
        self.take()
        self.clock.advance(40)
        self.assertEqual(self.recipient.losses, [100])


class StopTests(ReceivingTestCase):
    def test_a_message_that_comes_late_in_a_short_stop_is_not_left_hidden(self):
        self.account.declare_queue("jobs", {"VisibilityTimeout": HOUR})
        self.app.subscriber("jobs")(lambda body: None)
        service = self.start(shutdown_timeout=5)
        self.assertEqual(self.calls("ReceiveMessage")[0].parameters["WaitTimeSeconds"], 4)
        self.patch(self.account, "end_polls", lambda name: None)
        stopped = service.stopService()
        self.advance(4.5)
        self.successResultOf(stopped)
        self.assertEqual(self.open_polls(), 0)


class DeniedRedriveTests(ReceivingTestCase):
    def test_followers_wait_behind_a_fifo_head_that_cannot_be_dead_lettered(self):
        self.with_redrive("jobs.fifo", "dead.fifo", 3)
        self.account.deny("dead.fifo", "SendMessage")
        self.send("jobs.fifo", "a1", "a2", "a3")

        @self.app.subscriber("jobs.fifo", concurrency=4)
        def work(body: str, ctx: Context):
            self.note(body, ctx)
            return Outcome.drop() if body == "a1" else None

        replicas = [self.start() for _ in range(3)]
        self.advance(600)
        self.assertEqual((self.bodies_run(), self.queued("dead.fifo")), (["a1"], []))
        self.assertEqual([each.status().ready for each in replicas].count(False), 1)
        self.account.allow("dead.fifo", "SendMessage")
        self.advance(20)
        self.assertEqual(self.bodies_run(), ["a1", "a2", "a3"])
        self.assertEqual(self.queued("dead.fifo"), ["a1"])


class ReadinessTests(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.account.declare_queue("jobs")
        self.account.declare_queue("jobs.fifo")
        self.got = []

    def consume(self, source="jobs"):
        app = App("a")

        @app.subscriber(source)
        def read(body: str) -> None:
            self.got.append(body)

        self.finish(self.start(app))

    def readiness(self, seconds):
        seen = []
        for _ in range(seconds * 10):
            self.advance(0.1)
            seen.append(self.service.status().ready)
        return seen

    def test_a_publisher_is_unready_for_as_long_as_an_outage_lasts(self):
        topic = SnsTopic(self.account.declare_topic("news"))
        self.finish(self.start())
        for fault in (hang_up, say_nothing, refuse("ServiceUnavailable", status=503)):
            for destination in ("jobs", topic):
                self.front.always = fault
                self.failure(self.service.publish(destination, "a"), Exception, within=300)
                self.assertIn("is not answering", self.service.status().brokers["aws"])
                self.front.always = None
                self.advance(16)
                self.assertTrue(self.service.status().ready)

    def test_a_denied_probe_shows_that_aws_is_back(self):
        self.finish(self.start())
        self.front.always = hang_up
        self.failure(self.service.publish("jobs", "a"), Exception, within=60)
        self.front.always = refuse("AccessDeniedException")
        self.advance(6)
        calls = len(self.front.seen)
        self.assertEqual(set(self.readiness(30)), {True})
        self.assertEqual(len(self.front.seen), calls)

    def test_one_failed_poll_is_no_outage(self):
        self.account.fail_next("ReceiveMessage", "ServiceUnavailable")
        self.consume()
        self.assertEqual(set(self.readiness(30)), {True})

    def test_an_idle_queue_is_ready_as_soon_as_it_answers_again(self):
        self.account.fail_next("ReceiveMessage", "ServiceUnavailable", times=2)
        self.consume()
        seen = self.readiness(3)
        self.assertEqual((False in seen, seen[-1]), (True, True))

    def test_a_fifo_attempt_id_that_is_refused_is_not_used_again(self):
        def lose_and_let_another_replica_delete(seen):
            self.front.lose_answer(seen)
            self.front.always = refuse_that_id
            self.refused = seen.body.partition(b"ReceiveRequestAttemptId")[2][:36]
            return say_nothing(seen)

        def refuse_that_id(seen):
            return refuse("InvalidParameterValue")(seen) if self.refused in seen.body else None

        self.front.next("ReceiveMessage", lose_and_let_another_replica_delete)
        self.consume("jobs.fifo")
        self.finish(self.service.publish("jobs.fifo", "a", key="k"), within=60)
        self.assertEqual(self.got, ["a"])


class RealReactorTests(TestCase):
    timeout = 40

    async def start(self, app, clock=reactor):
        port = reactor.listenTCP(0, Account(clock).site(), interface="127.0.0.1")
        self.addCleanup(port.stopListening)
        url = f"http://127.0.0.1:{port.getHost().port}"
        broker = SqsBroker(region="x", endpoint_url=url, **KEYS)
        service = StreamService(app, {"aws": broker}, shutdown_timeout=2)
        service.startService()
        self.addCleanup(service.stopService)
        await service.ready()
        return service

    async def job_across_a_step_of(self, step):
        offset = 0
        self.patch(reactor, "seconds", lambda: time.time() + offset)
        clock = SteadyClock(reactor)
        clock.start()
        self.addCleanup(clock.stop)
        app, runs, finish = App("a"), [], Deferred()

        @app.subscriber(SqsQueue("jobs", visibility=2), concurrency=2)
        async def work(body: str, ctx: Context) -> None:
            runs.append(ctx)
            if len(runs) == 1:
                await finish

        service = await self.start(app, clock)
        await service.publish("jobs", "a")
        await eventually(lambda: runs)
        # The test's own timeout has to move with the clock.
        timeout = max(reactor.getDelayedCalls(), key=lambda call: call.getTime())
        timeout.delay(HOUR)
        offset = step
        await sleep(0)
        timeout.reset(self.timeout)
        await sleep(3)
        finish.callback(None)
        await service.stopService()
        self.assertEqual(len(runs), 1)
        self.assertEqual(service.brokers["aws"].counters["leases_lost", "work"], 0)
        self.assertGreater(service.brokers["aws"].counters["lease_extensions", "work"], 1)

    async def test_a_lease_is_renewed_after_the_clock_steps_back(self):
        await self.job_across_a_step_of(-HOUR)

    async def test_a_lease_is_kept_after_the_clock_steps_forward(self):
        await self.job_across_a_step_of(HOUR)

    async def test_a_full_thread_pool_holds_up_no_connection(self):
        release = threading.Event()
        busy = [deferToThread(release.wait, 20) for _ in range(reactor.getThreadPool().max)]
        self.addCleanup(lambda: (release.set(), gatherResults(busy))[1])
        service = await self.start(App("a"))
        await service.publish("jobs", "a", timeout=5)
        self.assertEqual([each.called for each in busy], [False] * len(busy))
