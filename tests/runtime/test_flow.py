"""Concurrency, backpressure, parking and pausing."""

from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import ConfigError, Context, Outcome
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SqsQueue
from twisted_stream.runtime.consume import window


def ack(job: Job):
    pass


def taken(t, name="jobs"):
    """How many messages the service has been given, as a crash reveals."""
    if t.service.brokers.get("amqp"):
        t.crash()
        return sum(each.metadata["delivery_count"] for each in t.queued(name))
    return sum(int(each.metadata["ApproximateReceiveCount"]) for each in t.queued(name))


@on_both_kinds
class Flow(Kit):
    def test_one_at_a_time_by_default(self):
        gates = self.hold()
        t = self.start()
        t.publish_all("jobs", jobs(3))
        self.assertEqual(list(gates), [0])
        gates[0].callback(None)
        t.advance(0)
        self.assertEqual(list(gates), [0, 1])

    def test_concurrency_fills_every_slot_and_no_more(self):
        gates = self.hold(concurrency=25)
        t = self.start()
        t.publish_all("jobs", jobs(60))
        self.assertEqual(len(gates), 25)
        gates[7].callback(None)
        self.assertEqual((self.handled(), len(gates)), ([7], 26))

    def test_concurrency_above_the_default_credit(self):
        gates = self.hold(concurrency=400)
        self.start().publish_all("jobs", jobs(500))
        self.assertEqual(len(gates), 400)

    def test_tuning_changes_an_option(self):
        gates = self.hold()
        self.start(tuning={"work": {"concurrency": 3}}).publish_all("jobs", jobs(5))
        self.assertEqual(len(gates), 3)

    def test_a_stuck_subscription_does_not_hold_up_another(self):
        self.hold("stuck", name="stuck")
        self.mount(ack)
        t = self.start()
        t.publish_all("stuck", jobs(5))
        t.publish_all("jobs", jobs(600))
        self.assertEqual(sorted(self.handled()), list(range(600)))

    def test_a_pause_lets_running_calls_finish_and_starts_no_more(self):
        gates = self.hold()
        t = self.start()
        t.publish_all("jobs", jobs(3))
        t.service.pause("work")
        gates[0].callback(None)
        t.advance(120)
        self.assertEqual((list(gates), ids(t.queued("jobs"))), ([0], [1, 2]))
        status = t.service.status()
        self.assertEqual((status.paused, status.ready), (("work",), True))

    def test_resume_handles_what_came_meanwhile_as_first_attempts(self):
        self.mount(ack)
        t = self.start()
        t.service.pause("work")
        t.advance(0)
        t.publish_all("jobs", jobs(3))
        self.assertEqual(self.handled(), [])
        t.service.resume("work")
        self.assertEqual((self.handled(), self.attempts()), ([0, 1, 2], [1, 1, 1]))

    def test_a_pause_undone_at_once_misses_nothing(self):
        self.mount(ack)
        t = self.start()
        for _ in range(3):
            t.service.pause("work")
            t.service.resume("work")
        t.publish_all("jobs", jobs(3))
        self.assertEqual(self.handled(), [0, 1, 2])

    def test_a_handler_can_pause_itself(self):
        def work(job: Job, ctx: Context):
            if job.id == 1:
                self.t.service.pause(ctx.subscriber)

        self.mount(work)
        t = self.start()
        t.publish_all("jobs", jobs(5))
        t.advance(60)
        self.assertEqual(self.handled(), [0, 1])
        t.service.resume("work")
        self.assertEqual(sorted(self.handled()), [0, 1, 2, 3, 4])

    def test_a_subscription_can_start_paused(self):
        self.mount(ack)
        self.app.on_startup(lambda service: service.pause("work"))
        t = self.start()
        t.publish("jobs", Job(1))
        self.assertEqual(self.handled(), [])
        t.service.resume("work")
        self.assertEqual(self.attempts(), [1])

    def test_pausing_an_unknown_subscriber_names_the_known(self):
        self.mount(ack)
        error = self.assertRaises(ConfigError, self.start().service.pause, "wrok")
        self.assertIn('"wrok"; there are: work', str(error))

    def test_dead_letters_that_cannot_be_sent_pause_intake_and_lose_nothing(self):
        self.patch(window, "MAX_PARKED", 20)
        self.mount(lambda job: Outcome.drop(), self.small_queue(), dead_letter="dead")
        t = self.start()
        t.fail_next_publish("dead", times=100)
        t.publish_all("jobs", jobs(80))
        self.assertLess(len(self.outcomes()), 45)
        self.assertIn("cannot be dead-lettered", t.service.status().subscribers["work"])
        t.advance(120)
        self.assertEqual(sorted(ids(t.queued("dead"))), list(range(80)))
        self.assertTrue(t.service.status().ready)

    def small_queue(self):
        return self.queue("jobs", **({"credit": 10} if self.kind == "amqp" else {}))


class CreditTests(Kit, SynchronousTestCase):
    def test_a_slow_handler_holds_no_more_than_its_credit(self):
        self.mount(
            lambda n: self.sleep(600) if n >= 20 else None, AmqpAddress.queue("jobs", credit=8)
        )
        t = self.start()
        t.publish_all("jobs", range(20))
        t.publish_all("jobs", range(20, 70))
        self.assertIn(taken(t), range(4, 9))

    def test_slots_keep_flowing_while_most_of_the_credit_is_held(self):
        def work(job: Job):
            return self.sleep(600) if job.id < 6 else None

        self.mount(work, AmqpAddress.queue("jobs", credit=10), concurrency=10)
        self.start().publish_all("jobs", jobs(100))
        self.assertEqual(self.handled(), list(range(6, 100)))

    def park_all(self, payloads, credit):
        def work(body: bytes, ctx: Context):
            return Outcome.retry_after(60) if ctx.attempt == 1 else None

        # No copy can reach an unnamed subscription, so its retries wait in the process.
        self.mount(work, AmqpAddress.topic("jobs", credit=credit))
        self.start().publish_all("jobs", payloads)

    def test_a_thousand_parked_messages_pause_intake_until_they_are_due(self):
        self.park_all([b"x"] * 1100, credit=10)
        t = self.t
        self.assertTrue(1000 <= len(self.outcomes()) <= 1010)
        self.assertFalse(t.service.status().ready)
        self.assertIn("intake is paused", t.service.status().subscribers["work"])
        t.advance(120)
        self.assertEqual((t.queued("jobs"), t.service.status().ready), ([], True))

    def test_parked_bytes_are_capped_too(self):
        self.park_all([bytes(2**22)] * 19, credit=1)
        self.assertEqual(len(self.outcomes()), 16)

    def test_a_lost_link_is_reported_and_recovers(self):
        gates = self.hold(AmqpAddress.queue("jobs"))
        t = self.start()
        t.publish("jobs", Job(1))
        first = gates[1]
        t.server("jobs").refuse("jobs", "amqp:not-found")
        t.server("jobs").detach_receivers("jobs")
        t.advance(60)
        self.assertIn("refuse", t.service.status().subscribers["work"])
        self.assertTrue(first.ctx.stopping.is_set())
        t.server("jobs").allow("jobs")
        t.advance(15)
        first.callback(None)
        self.assertEqual((t.service.status().ready, ids(t.queued("jobs"))), (True, [1]))
        gates[1].callback(None)
        self.assertEqual(t.queued("jobs"), [])


class PollingTests(Kit, SynchronousTestCase):
    def test_slow_handlers_take_nothing_ahead(self):
        self.hold(concurrency=3)
        t = self.start()
        t.publish_all("jobs", jobs(50))
        t.advance(100)
        self.assertEqual(taken(t), 3)

    def test_prefetch_takes_that_many_ahead(self):
        source = SqsQueue("jobs", prefetch=5)
        self.mount(lambda n: self.sleep(600) if n >= 20 else None, source, concurrency=3)
        t = self.start()
        t.publish_all("jobs", range(20))
        t.advance(20)
        t.publish_all("jobs", range(20, 70))
        t.advance(100)
        self.assertEqual(taken(t), 8)

    def test_handlers_that_turn_slow_hold_at_most_one_receive_more(self):
        self.mount(lambda number: self.sleep(600) if number >= 30 else None, concurrency=3)
        t = self.start()
        t.publish_all("jobs", range(100))
        self.assertTrue(3 <= taken(t) <= 13)

    def test_failing_polls_are_reported_and_recover(self):
        self.mount(ack)
        t = self.start()
        t.server("jobs").deny("jobs", "ReceiveMessage")
        t.advance(60)
        self.assertIn("polls are failing", t.service.status().subscribers["work"])
        t.publish("jobs", Job(1))
        t.server("jobs").allow("jobs", "ReceiveMessage")
        t.advance(15)
        self.assertEqual((self.handled(), t.service.status().ready), ([1], True))
