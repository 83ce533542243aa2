"""Visibility: extending it, losing it, and setting it for a retry."""

from twisted.internet.defer import Deferred

from tests.aws.receiving import HOUR, ReceivingTestCase
from tests.support.windows import skip_slow_start
from twisted_stream import Context, Outcome
from twisted_stream.aws import SqsQueue


class LeaseTestCase(ReceivingTestCase):
    def mount(self, seconds, source="jobs", outcome=None, **options):
        """The first attempt takes ``seconds`` and ends in ``outcome``; later ones ack at once."""
        self.contexts = []

        @self.app.subscriber(source, **options)
        async def work(body: str, ctx: Context):
            self.note(body, ctx)
            self.contexts.append(ctx)
            if ctx.attempt > 1:
                return None
            await self.sleep(seconds)
            return outcome


class ExtensionTests(LeaseTestCase):
    def test_long_jobs_and_those_buffered_behind_them_run_once_among_two_replicas(self):
        skip_slow_start(self)
        self.fill("jobs", 12)
        self.mount(100, SqsQueue("jobs", prefetch=8), concurrency=2)
        self.start()
        self.start()
        self.assertEqual(len(self.received("jobs")), 12)
        self.advance(600)
        self.assertEqual(sorted(map(int, self.bodies_run())), list(range(12)))
        self.assertEqual(self.queued("jobs"), [])

    def test_the_queues_own_visibility_is_extended_at_half_time(self):
        self.account.declare_queue("jobs", {"VisibilityTimeout": 60})
        self.send("jobs", "a")
        self.mount(100)
        self.start()
        self.advance(200)
        times = [round(call.at) for call in self.calls("ChangeMessageVisibilityBatch")]
        self.assertEqual((times, self.visibilities()), ([30, 60, 90], [60] * 3))

    def test_the_descriptors_visibility_comes_before_the_queues(self):
        self.send("jobs", "a")
        self.mount(5, SqsQueue("jobs", visibility=8))
        self.start()
        self.advance(20)
        self.assertEqual(self.calls("ReceiveMessage")[0].parameters["VisibilityTimeout"], 8)
        self.assertEqual(self.visibilities(), [8])

    def test_a_queue_with_no_visibility_still_hides_a_running_job(self):
        self.account.declare_queue("jobs", {"VisibilityTimeout": 0})
        self.send("jobs", "a")
        self.mount(100, concurrency=2)
        self.start()
        self.advance(200)
        self.assertEqual(self.bodies_run(), ["a"])

    def test_extensions_share_batch_calls(self):
        self.fill("jobs", 30)
        self.mount(20, concurrency=30)
        self.start()
        self.advance(25)
        calls = self.calls("ChangeMessageVisibilityBatch")
        self.assertEqual([len(call.parameters["Entries"]) for call in calls], [10, 10, 10])

    def run_once_despite(self, fault):
        self.send("jobs", "a")
        self.mount(100, concurrency=2)
        self.start()
        fault()
        self.advance(200)
        self.assertEqual((self.bodies_run(), self.queued("jobs")), (["a"], []))

    def test_a_throttled_extension_is_retried(self):
        self.run_once_despite(
            lambda: self.account.fail_next("ChangeMessageVisibility", "RequestThrottled", times=5)
        )

    def test_an_extension_that_fails_inside_a_200_is_retried(self):
        self.run_once_despite(lambda: self.account.fail_next_entry("ChangeMessageVisibility"))

    def test_one_refused_extension_does_not_cost_the_lease(self):
        self.run_once_despite(
            lambda: self.account.fail_next("ChangeMessageVisibility", "AccessDeniedException")
        )

    def test_extension_ends_at_twelve_hours_and_the_loss_is_logged(self):
        self.send("jobs", "a")
        self.mount(13 * HOUR, SqsQueue("jobs", visibility=HOUR))
        self.start()
        self.advance(12 * HOUR - 60)
        self.assertEqual(self.logged("lease"), [])
        self.assertFalse(self.contexts[0].stopping.is_set())
        self.advance(61)
        self.assertEqual(len(self.logged("at most 12 hours")), 1)
        self.assertTrue(self.contexts[0].stopping.is_set())

    def test_the_cap_is_noticed_on_time_between_two_ticks(self):
        self.send("jobs", "a")
        self.mount(20 * HOUR, SqsQueue("jobs", visibility=10 * HOUR))
        self.start()
        self.advance(12 * HOUR)
        self.assertTrue(self.contexts[0].stopping.is_set())


class LossTests(LeaseTestCase):
    def setUp(self):
        super().setUp()
        self.account.deny("jobs", "ChangeMessageVisibility")

    def test_a_lost_lease_is_logged_counted_and_told_to_the_handler(self):
        self.send("jobs", "a")
        self.mount(100)
        service = self.start()
        self.advance(50)
        self.assertEqual(len(self.logged("lost the lease on message")), 1)
        self.assertEqual(service.brokers["aws"].counters["leases_lost", "work"], 1)
        self.assertTrue(self.contexts[0].stopping.is_set())

    def test_a_buffered_message_whose_lease_is_lost_does_not_run(self):
        skip_slow_start(self)
        self.send("jobs", "a", "b")
        self.mount(100, SqsQueue("jobs", prefetch=1))
        self.start()
        self.advance(200)
        self.assertEqual([attempt for body, attempt, _ in self.ran if body == "b"], [2])

    def test_a_buffered_message_does_not_start_once_its_lease_has_run_out(self):
        skip_slow_start(self)
        self.send("jobs", "a", "b")
        self.mount(35, SqsQueue("jobs", prefetch=1))
        self.start()
        self.start()
        self.advance(100)
        self.assertEqual(self.bodies_run("b"), ["b"])

    def test_a_drop_after_the_loss_makes_no_dead_letter(self):
        self.send("jobs", "a")
        self.mount(100, outcome=Outcome.drop(), dead_letter="dead")
        self.start()
        self.advance(200)
        self.assertEqual((self.bodies_run(), self.queued("dead")), (["a", "a"], []))


class RetryTests(LeaseTestCase):
    def second_attempt_at(self, outcome, after=0, source="jobs", within=200):
        self.send("jobs", "a")
        self.mount(after, source, outcome)
        self.start()
        self.advance(within)
        return self.ran[1][2]

    def test_retry_makes_the_message_visible_now(self):
        self.assertApproximates(self.second_attempt_at(Outcome.retry()), 0, tolerance=0.1)

    def test_retry_after_rounds_up_to_a_second(self):
        self.assertApproximates(
            self.second_attempt_at(Outcome.retry_after(90.2)), 91, tolerance=0.1
        )

    def test_retry_after_is_clamped_to_what_is_left_of_twelve_hours(self):
        source = SqsQueue("jobs", visibility=HOUR)
        at = self.second_attempt_at(Outcome.retry_after(24 * HOUR), 11 * HOUR, source, 12 * HOUR)
        self.assertApproximates(at, 12 * HOUR, tolerance=60)
        self.assertEqual(self.logged("lease"), [])

    def test_an_extension_under_way_does_not_overwrite_the_delay(self):
        self.account.fail_next("ChangeMessageVisibility", times=2)
        at = self.second_attempt_at(Outcome.retry_after(100), after=15.03)
        self.assertApproximates(at, 116, tolerance=1)

    def test_a_message_that_waits_for_its_retry_holds_no_slot(self):
        self.send("jobs", "a", "b")
        self.mount(0, outcome=Outcome.retry_after(500))
        self.start()
        self.advance(100)
        self.assertEqual((self.bodies_run(), self.visibilities()), (["a", "b"], [500, 500]))

    def test_a_timeout_backs_off_and_ends_the_extensions(self):
        @self.app.subscriber("jobs", timeout=20, backoff=lambda attempt: 300)
        def hang(body: str):
            return Deferred()

        self.send("jobs", "a")
        self.start()
        self.advance(200)
        self.assertEqual(self.visibilities(), [30, 300])
        self.assertEqual(len(self.flushLoggedErrors()), 1)
