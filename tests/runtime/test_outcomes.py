"""What each result of a handler does to its message."""

from datetime import timedelta

from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import DISCARD, AccessDenied, Backoff, ConfigError, Context, Outcome
from twisted_stream.amqp import AmqpAddress, Settle
from twisted_stream.aws import SqsQueue


def returning(outcome):
    def handler(job: Job):
        return outcome

    return handler


def once(outcome):
    def handler(job: Job, ctx: Context):
        return outcome if ctx.attempt == 1 else None

    return handler


@on_both_kinds
class Outcomes(Kit):
    def test_ack_and_none_remove_the_message(self):
        self.mount(lambda number: Outcome.ack() if number else None)
        t = self.start()
        t.publish_all("jobs", [0, 1])
        t.advance(120)
        self.assertEqual((self.outcomes(), t.queued("jobs")), (["ack", "ack"], []))

    def test_retry_delivers_again_at_once(self):
        self.mount(once(Outcome.retry()))
        self.start().publish("jobs", Job(1))
        self.assertEqual((self.attempts(), self.t.queued("jobs")), ([1, 2], []))

    def test_retry_after_waits_exactly_that_long(self):
        self.mount(once(Outcome.retry_after(timedelta(minutes=5))))
        t = self.start()
        t.publish("jobs", Job(1))
        t.advance(299.9)
        self.assertEqual((self.attempts(), ids(t.queued("jobs"))), ([1], [1]))
        t.advance(0.1)
        self.assertEqual((self.attempts(), t.queued("jobs")), ([1, 2], []))

    def test_a_waiting_retry_holds_no_slot(self):
        self.mount(lambda number: Outcome.retry_after(60) if number < 30 else None)
        t = self.start()
        t.publish_all("jobs", range(31))
        self.assertEqual(self.outcomes(), ["retry"] * 30 + ["ack"])

    def test_a_dead_letter_keeps_the_message_and_gains_its_history(self):
        self.mount(returning(Outcome.drop()), dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1), headers={"tenant": "a", "size": 3}, key="k")
        [original], [dead] = t.published("jobs"), t.queued("dead")
        self.assertEqual((dead.body, dead.key, t.queued("jobs")), (original.body, "k", []))
        self.assertEqual(
            dict(dead.headers),
            {
                **original.headers,
                "x-ruststream-dead-source": "jobs",
                "x-ruststream-dead-reason": "dropped by the handler",
                "x-ruststream-dead-attempts": "1",
            },
        )

    def test_drop_with_no_target_removes_the_message(self):
        self.mount(returning(Outcome.drop()))
        t = self.start()
        t.publish("jobs", Job(1))
        rejected = [1] if self.kind == "amqp" else []
        self.assertEqual((t.queued("jobs"), ids(t.dead_letters("jobs"))), ([], rejected))

    def test_discard_removes_without_rejecting(self):
        self.mount(returning(Outcome.retry()), max_attempts=2, dead_letter=DISCARD)
        t = self.start()
        t.publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry", "drop"])
        self.assertEqual((t.queued("jobs"), t.dead_letters("jobs")), ([], []))

    def test_max_attempts_counts_the_first_delivery(self):
        self.mount(returning(Outcome.retry()), max_attempts=5, dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1))
        self.assertEqual(self.attempts(), [1, 2, 3, 4, 5])
        [dead] = t.dead_letters("jobs")
        self.assertEqual(dead.headers["x-ruststream-dead-attempts"], "5")

    def test_the_last_attempt_may_still_succeed(self):
        self.mount(once(Outcome.retry()), max_attempts=2, dead_letter="dead")
        self.start().publish("jobs", Job(1))
        self.assertEqual((self.outcomes(), self.t.queued("dead")), (["retry", "ack"], []))

    def test_a_dead_letter_starts_afresh_in_its_new_queue(self):
        self.mount(returning(Outcome.retry()), max_attempts=3, dead_letter="dead")
        self.mount(returning(None), "dead", name="morgue")
        self.start().publish("jobs", Job(1))
        self.assertEqual(self.attempts("dead"), [1])

    def test_a_failed_dead_letter_is_sent_again_without_running_the_handler(self):
        self.mount(returning(Outcome.drop()), dead_letter="dead")
        t = self.start()
        t.fail_next_publish("dead", times=10)
        t.publish("jobs", Job(1))
        t.advance(30)
        self.assertEqual((ids(t.queued("jobs")), t.queued("dead")), ([1], []))
        t.advance(120)
        self.assertEqual((t.queued("jobs"), ids(t.queued("dead"))), ([], [1]))
        self.assertEqual(self.attempts(), [1])

    def test_the_cap_and_the_target_are_logged_at_start_up(self):
        self.mount(returning(None), max_attempts=4, dead_letter="dead")
        self.start()
        self.assertEqual(
            self.logged("max_attempts"),
            ['work: reading "jobs"; max_attempts: 4; dropped: to "dead"'],
        )

    def test_an_exception_backs_off_from_a_second_to_five_minutes_and_loses_nothing(self):
        self.mount(lambda job: 1 / 0)
        t = self.start(ZeroDivisionError)
        t.publish("jobs", Job(1))
        t.advance(3600)
        delays = [each.outcome.delay for each in t.deliveries("jobs")]
        ceilings = [min(300, 2**n) for n in range(len(delays))]
        self.assertGreater(len(delays), 18)
        for delay, ceiling in zip(delays, ceilings, strict=True):
            self.assertTrue(ceiling / 2 <= delay <= ceiling, (delay, ceiling))
        self.assertGreater(len(set(delays[-5:])), 1)
        self.assertEqual(ids(t.queued("jobs")), [1])

    def test_a_tuned_backoff(self):
        self.mount(lambda job: 1 / 0, backoff=Backoff(2, 20, factor=3, jitter=0))
        t = self.start(ZeroDivisionError)
        t.publish("jobs", Job(1))
        t.advance(26)
        self.assertEqual([each.outcome.delay for each in t.deliveries("jobs")], [2, 6, 18, 20])

    def test_a_users_own_backoff(self):
        self.mount(lambda job: 1 / 0, backoff=lambda attempt: timedelta(minutes=attempt))
        t = self.start(ZeroDivisionError)
        t.publish("jobs", Job(1))
        t.advance(180)
        self.assertEqual([each.outcome.delay for each in t.deliveries("jobs")], [60, 120, 180])

    def test_a_broken_backoff_gives_way_to_the_default(self):
        self.mount(lambda job: 1 / 0, backoff=lambda attempt: "soon")
        t = self.start(ZeroDivisionError, ConfigError)
        t.publish("jobs", Job(1))
        t.advance(1)
        self.assertEqual(self.attempts(), [1, 2])
        self.assertTrue(self.logged("its backoff failed"))


class AmqpOnlyTests(Kit, SynchronousTestCase):
    kind = "amqp"

    def test_the_last_failure_is_rejected_where_there_is_no_target(self):
        self.mount(returning(Outcome.retry()), max_attempts=3)
        self.start().publish("jobs", Job(1))
        self.assertEqual((self.attempts(), ids(self.t.dead_letters("jobs"))), ([1, 2, 3], [1]))

    def test_the_retry_count_header_adds_to_the_attempt(self):
        self.mount(once(None))
        t = self.start()
        for count in ("4", "junk", "-2"):
            t.publish("jobs", Job(1), headers={"x-ruststream-retry-count": count})
        self.assertEqual(self.attempts(), [5, 1, 1])

    def test_a_topics_retry_reaches_no_other_subscriber(self):
        self.mount(once(Outcome.retry()), AmqpAddress.topic("news"), name="a", max_attempts=3)
        self.mount(returning(None), AmqpAddress.topic("news"), name="b")
        self.start().publish("news", Job(1))
        self.assertEqual((self.attempts("a"), self.attempts("b")), ([1, 2], [1]))

    def test_a_durable_subscription_keeps_what_comes_during_a_deploy(self):
        self.mount(returning(None), AmqpAddress.topic("news", subscription="shop"))
        t = self.start()
        t.stop()
        t.publish("news", Job(1))
        self.assertEqual(ids(t.queued("news")), [1])
        t.restart()
        self.assertEqual(self.handled("news"), [1])

    def test_at_most_once_has_nothing_to_retry(self):
        source = AmqpAddress.queue("jobs", settle=Settle.AT_MOST_ONCE)
        self.mount(returning(Outcome.retry()), source)
        t = self.start()
        t.publish("jobs", Job(1))
        t.advance(60)
        self.assertEqual((self.attempts(), t.queued("jobs")), ([1], []))
        self.assertTrue(self.logged("retry has no effect at most once"))

    def test_at_most_once_refuses_a_cap(self):
        source = AmqpAddress.queue("jobs", settle=Settle.AT_MOST_ONCE)
        self.mount(returning(None), source, max_attempts=2)
        self.assertIn("shop.work: max_attempts", str(self.assertRaises(ConfigError, self.start)))

    def test_at_most_once_is_bounded_by_credit_and_a_stop_handles_what_it_has(self):
        source = AmqpAddress.queue("jobs", settle=Settle.AT_MOST_ONCE, credit=4)
        self.mount(lambda job: self.sleep(1), source)
        t = self.start()
        t.publish_all("jobs", jobs(20))
        t.advance(6)
        left = len(t.queued("jobs"))
        self.assertIn(20 - 6 - left, (2, 3, 4))
        t.stop()
        self.assertEqual((len(self.attempts()), len(t.queued("jobs"))), (20 - left, left))


class SqsOnlyTests(Kit, SynchronousTestCase):
    kind = "sqs"

    def start_with_redrive(self, source="jobs", target="moved", count=3):
        t = self.start(start=False)
        account = t.server(source)
        policy = f'{{"deadLetterTargetArn": "{account.declare_queue(target)}", '
        account.declare_queue(source, {"RedrivePolicy": policy + f'"maxReceiveCount": {count}}}'})
        t.start()
        return t

    def test_a_cap_that_would_delete_is_refused(self):
        self.mount(returning(None), max_attempts=3)
        error = self.assertRaises(ConfigError, self.start)
        self.assertIn("shop.work: max_attempts=3 would delete messages", str(error))

    def test_a_cap_above_the_redrive_count_is_refused(self):
        self.mount(returning(None), max_attempts=4)
        error = self.assertRaises(ConfigError, self.start_with_redrive)
        self.assertIn("max_attempts=4 is above the queue's maxReceiveCount=3", str(error))

    def test_drops_and_junk_go_to_the_redrive_target(self):
        self.mount(returning(Outcome.drop()))
        t = self.start_with_redrive()
        t.publish_all("jobs", [Job(1), b"junk"])
        self.assertEqual((len(t.queued("moved")), len(t.dead_letters("jobs"))), (2, 2))
        self.assertEqual((self.attempts(), t.queued("jobs")), ([1, 1], []))

    def test_where_the_redrive_target_is_denied_sqs_moves_the_message(self):
        self.mount(returning(Outcome.drop()))
        t = self.start_with_redrive()
        t.fail_next_publish("moved", times=99, error=AccessDenied("no"))
        t.publish("jobs", Job(1))
        t.advance(60)
        self.assertEqual((ids(t.dead_letters("jobs")), t.queued("jobs")), ([1], []))

    def test_a_fifo_queues_redrive_count_is_its_cap(self):
        self.mount(returning(Outcome.retry()), "jobs.fifo")
        t = self.start_with_redrive("jobs.fifo", "moved.fifo")
        t.publish("jobs.fifo", Job(1), key="a")
        self.assertEqual((self.attempts("work"), ids(t.queued("moved.fifo"))), ([1, 2, 3], [1]))

    def test_a_dead_letters_additions_yield_to_ten_attributes(self):
        self.mount(returning(Outcome.drop()), dead_letter="dead")
        t = self.start()
        headers = {f"h{n}": "x" for n in range(10)}
        t.publish("jobs", Job(1), headers=headers)
        self.assertEqual([dead.headers for dead in t.dead_letters("jobs")], [headers])

    def test_a_delay_is_clamped_to_twelve_hours(self):
        self.mount(once(Outcome.retry_after(timedelta(days=2))))
        t = self.start()
        t.publish("jobs", Job(1))
        t.advance(timedelta(hours=11.9))
        self.assertEqual(self.attempts(), [1])
        t.advance(timedelta(hours=0.1))
        self.assertEqual(self.attempts(), [1, 2])

    def test_a_long_job_keeps_its_lease(self):
        self.mount(lambda job: self.sleep(100), SqsQueue("jobs", visibility=10), concurrency=2)
        t = self.start()
        t.publish("jobs", Job(1))
        t.advance(200)
        self.assertEqual((t.batch_sizes("jobs"), t.queued("jobs")), ([1], []))
