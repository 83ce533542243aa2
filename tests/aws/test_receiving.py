"""Polling, prefetch, batches and deletes."""

from twisted.internet.defer import Deferred

from tests.aws.receiving import ReceivingTestCase
from tests.support.windows import skip_slow_start
from twisted_stream import Context, Outcome
from twisted_stream.aws import SqsQueue


class PollingTests(ReceivingTestCase):
    def mount(self, seconds, queue="jobs", **options):
        self.running = self.most_running = 0

        @self.app.subscriber(queue, **options)
        async def work(body: str, ctx: Context):
            self.note(body, ctx)
            self.running += 1
            self.most_running = max(self.most_running, self.running)
            try:
                await self.sleep(seconds)
            finally:
                self.running -= 1

    def test_an_idle_queue_costs_one_long_poll(self):
        self.mount(0, concurrency=256)
        self.start()
        self.advance(99)
        polls = self.calls("ReceiveMessage")
        self.assertEqual([poll.at for poll in polls], [0, 20, 40, 60, 80])
        self.assertEqual({poll.parameters["WaitTimeSeconds"] for poll in polls}, {20})

    def test_short_polls_of_an_idle_queue_do_not_spin(self):
        self.mount(0, SqsQueue("jobs", wait=0))
        self.start()
        self.advance(9.5)
        self.assertEqual(len(self.calls("ReceiveMessage")), 10)

    def test_polls_fill_256_slots_across_a_slow_round_trip(self):
        skip_slow_start(self)
        self.fill("jobs", 1500)
        self.account.latency["ReceiveMessage"] = 0.02
        self.mount(0.05, concurrency=256)
        self.start()
        self.advance(0.6)
        self.assertEqual(len(self.ran), 1500)
        self.assertEqual(self.most_running, 256)

    def test_polls_fall_to_one_after_a_backlog(self):
        self.fill("jobs", 500)
        self.mount(0.05, concurrency=100)
        self.start()
        self.advance(1)
        self.assertGreater(self.open_polls(), 1)
        self.advance(21)
        self.assertEqual((self.queued("jobs"), self.open_polls()), ([], 1))

    def test_slow_handlers_take_nothing_ahead(self):
        self.fill("jobs", 30)
        self.mount(600, concurrency=3)
        self.start(shutdown_timeout=1)
        for _ in range(4):
            self.advance(590)
            self.assertEqual((len(self.received("jobs")), self.open_polls()), (3, 0))

    def test_quick_handlers_take_at_most_one_receive_ahead(self):
        self.fill("jobs", 200)
        self.mount(0.05, concurrency=4)
        self.start()
        ahead = []
        for _ in range(100):
            self.advance(0.013)
            ahead.append(len(self.received("jobs").keys() - set(self.bodies_run())))
        self.assertIn(max(ahead), range(1, 11))

    def test_prefetch_sets_how_many_wait(self):
        skip_slow_start(self)
        self.fill("jobs", 100)
        self.mount(600, SqsQueue("jobs", prefetch=18), concurrency=2)
        self.start(shutdown_timeout=1)
        self.advance(60)
        self.assertEqual(len(self.received("jobs")), 20)

    def test_prefetch_zero_takes_nothing_ahead_of_quick_handlers(self):
        self.fill("jobs", 50)
        self.mount(0.05, SqsQueue("jobs", prefetch=0), concurrency=2)
        self.start()
        self.advance(0.52)
        self.assertEqual(self.received("jobs").keys() - set(self.bodies_run()), set())
        self.assertEqual(len(self.ran), 22)

    def test_failing_polls_show_in_readiness_and_recover(self):
        self.mount(0)
        self.account.fail_next("ReceiveMessage", "RequestThrottled", times=3)
        service = self.start()
        self.advance(0.4)
        self.assertIn("RequestThrottled", service.status().subscribers["work"])
        self.send("jobs", "a")
        self.advance(5)
        self.assertEqual((self.bodies_run(), service.status().ready), (["a"], True))

    def test_a_pause_hands_back_what_waits_and_a_resume_takes_it(self):
        skip_slow_start(self)
        self.fill("jobs", 10)
        self.mount(5, SqsQueue("jobs", prefetch=9))
        service = self.start()
        service.pause("work")
        self.advance(100)
        self.assertEqual((len(self.ran), self.visibilities(), self.open_polls()), (1, [0] * 9, 0))
        service.resume("work")
        self.advance(60)
        self.assertEqual(sorted(self.bodies_run()), list("0123456789"))


class DeleteTests(ReceivingTestCase):
    def setUp(self):
        super().setUp()

        @self.app.subscriber("jobs")
        def work(body: str, ctx: Context):
            self.note(body, ctx)

    def test_a_backlog_costs_at_most_022_calls_a_message(self):
        self.fill("jobs", 1000)
        self.account.log.clear()
        self.account.latency = {"ReceiveMessage": 0.002, "DeleteMessageBatch": 0.002}
        self.start()
        self.advance(1)
        self.assertEqual((len(self.ran), self.queued("jobs")), (1000, []))
        self.assertLessEqual(len(self.account.log), 220)

    def test_a_lone_message_is_deleted_without_a_linger(self):
        self.start()
        self.send("jobs", "a")
        self.assertEqual((self.bodies_run(), self.queued("jobs")), (["a"], []))

    def test_a_message_delivered_twice_in_one_receive_is_deleted_under_two_ids(self):
        self.start()
        self.send("jobs", "quick", "again")
        self.account.duplicate_next("jobs")
        self.send("jobs", "twice")
        self.advance(1)
        entries = self.calls("DeleteMessageBatch")[-1].parameters["Entries"]
        self.assertEqual(len({entry["Id"] for entry in entries}), 2)
        self.assertEqual((self.bodies_run("twice"), self.queued("jobs")), (["twice"] * 2, []))

    def test_an_entry_that_fails_inside_a_200_is_deleted_again(self):
        self.fill("jobs", 10)
        self.account.fail_next_entry("DeleteMessage", times=3)
        self.start()
        self.advance(100)
        self.assertEqual((len(self.ran), self.queued("jobs")), (10, []))

    def test_a_delete_throttled_past_the_visibility_causes_no_duplicate(self):
        self.send("jobs", "a")
        self.account.fail_next("DeleteMessage", "RequestThrottled", times=18)
        self.start()
        self.advance(35)
        self.assertEqual(self.queued("jobs"), ["a"])
        self.advance(100)
        self.assertEqual((self.bodies_run(), self.queued("jobs")), (["a"], []))

    def test_denied_deletes_show_in_readiness_until_one_works(self):
        self.account.deny("jobs", "DeleteMessage")
        service = self.start()
        self.send("jobs", "a")
        self.assertIn("sqs:DeleteMessage", service.status().subscribers["work"])
        self.account.allow("jobs", "DeleteMessage")
        self.advance(31)
        self.assertEqual((self.queued("jobs"), service.status().ready), ([], True))

    def test_unanswered_deletes_hold_intake_back(self):
        self.fill("jobs", 1200)
        self.account.latency["DeleteMessageBatch"] = 5
        service = self.start()
        self.assertIn(len(self.ran), range(1000, 1021))
        self.assertIn("not confirming deletes", service.status().subscribers["work"])
        del self.account.latency["DeleteMessageBatch"]
        self.advance(6)
        self.assertEqual((len(self.ran), self.queued("jobs")), (1200, []))


class BatchTests(ReceivingTestCase):
    def mount(self, source="jobs", decide=lambda bodies: None, **options):
        self.batches = []

        @self.app.subscriber(source, **options)
        def work(bodies: list[str]):
            self.batches.append(bodies)
            return decide(bodies)

    def test_a_batch_is_gathered_from_several_receives(self):
        self.fill("jobs", 110)
        self.mount(batch=25)
        self.start()
        self.advance(1)
        self.assertEqual([len(batch) for batch in self.batches], [25, 25, 25, 25, 10])
        self.assertEqual(self.queued("jobs"), [])

    def test_batch_wait_spans_slow_receives(self):
        self.fill("jobs", 100)
        self.account.latency["ReceiveMessage"] = 0.02
        self.mount(SqsQueue("jobs", batch_wait=0.5), batch=50)
        self.start()
        self.advance(0.4)
        self.assertEqual([len(batch) for batch in self.batches], [50, 50])

    def test_a_list_of_outcomes_settles_each_message(self):
        self.send("jobs", "keep", "done", "done")
        later = {"keep": Outcome.retry_after(100), "done": Outcome.ack()}
        self.mount(batch=20, decide=lambda bodies: [later[body] for body in bodies])
        self.start()
        self.advance(1)
        self.assertEqual((self.queued("jobs"), self.visibilities()), (["keep"], [100]))

    def test_a_slow_batch_takes_nothing_ahead(self):
        self.fill("jobs", 100)
        self.mount(batch=25, decide=lambda bodies: Deferred())
        self.start(shutdown_timeout=1)
        self.advance(100)
        self.assertEqual(len(self.received("jobs")), 25)
