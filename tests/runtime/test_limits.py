"""``Rate`` and ``Breaker``."""

from itertools import pairwise
from random import Random

from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import Breaker, ConfigError, Rate
from twisted_stream.amqp import Settle


class Down(Exception):
    pass


@on_both_kinds
class Rates(Kit):
    def setUp(self):
        super().setUp()
        self.calls = []

    def note(self, name):
        return lambda job: self.calls.append((self.t.clock.seconds(), name))

    def assert_within(self, rate):
        times = [at for at, _ in self.calls]
        gaps = [later - earlier for earlier, later in zip(times, times[rate.count :], strict=False)]
        self.assertGreaterEqual(min(gaps), rate.per - 1e-6)

    def test_no_window_holds_more_than_the_count_whenever_messages_come(self):
        rate, random = Rate(5, per=2), Random(1)
        self.mount(self.note("a"), rate=rate, concurrency=3)
        t = self.start()
        for _ in range(30):
            t.publish_all("jobs", jobs(random.randrange(1, 6)))
            t.advance(random.random() * 2)
        t.advance(60)
        self.assert_within(rate)
        self.assertEqual(t.queued("jobs"), [])

    def test_it_is_reached_and_no_timeout_runs_meanwhile(self):
        self.mount(self.note("a"), rate=Rate(20), timeout=0.5)
        t = self.start()
        t.publish_all("jobs", jobs(100))
        t.advance(4.5)
        self.assertEqual(self.outcomes(), ["ack"] * 100)

    def test_what_waits_stays_at_the_broker(self):
        self.mount(self.note("a"), rate=Rate(30, per=3600), concurrency=10)
        t = self.start()
        t.publish_all("jobs", jobs(100))
        t.advance(600)
        t.crash()
        field = "delivery_count" if self.kind == "amqp" else "ApproximateReceiveCount"
        self.assertEqual(len(self.calls), 30)
        self.assertLessEqual(sum(int(each.metadata[field]) for each in t.queued("jobs")), 1)

    def test_subscribers_share_one_object_and_take_turns(self):
        rate = Rate(4)
        for name in "ab":
            self.mount(self.note(name), name, name=name, rate=rate, concurrency=8)
        t = self.start()
        for name in "ab":
            t.publish_all(name, jobs(100))
        t.advance(10.5)
        self.assert_within(rate)
        self.assertApproximates([name for _, name in self.calls].count("b"), 20, 3)

    def test_on_a_shared_source_it_holds_back_only_its_own_handler(self):
        rate, others = Rate(2), []
        self.mount(self.note("a"), when={"type": "slow"}, rate=rate)
        self.mount(others.append, name="rest")
        t = self.start()
        t.publish_all("jobs", jobs(30), headers={"type": "slow"})
        t.publish_all("jobs", jobs(30))
        self.assertEqual((len(self.calls), len(others)), (2, 30))
        t.advance(30)
        self.assert_within(rate)
        self.assertEqual(self.attempts("work"), [1] * 30)

    def test_on_a_shared_source_it_is_reached_though_delays_are_rounded(self):
        rate = Rate(1, per=10.5)
        self.mount(self.note("a"), when={"type": "slow"}, rate=rate)
        self.mount(lambda job: None, name="rest")
        t = self.start()
        t.publish_all("jobs", jobs(20), headers={"type": "slow"})
        t.advance(20 * rate.per)
        self.assertEqual(len(self.calls), 20)
        self.assert_within(rate)

    def test_an_undecodable_message_in_an_order_is_not_a_call(self):
        self.mount(
            self.note("a"), rate=Rate(1, per=3600), ordered=lambda job: job, dead_letter="dead"
        )
        t = self.start()
        t.publish_all("jobs", [b"{", b"1"])
        t.advance(1)
        self.assertEqual(len(self.calls), 1)


@on_both_kinds
class Breakers(Kit):
    def setUp(self):
        super().setUp()
        self.down, self.calls = lambda job: True, []

    def work(self, job: Job):
        self.calls.append((self.t.clock.seconds(), job.id))
        if self.down(job):
            raise Down

    def outage(self, count=100, source="jobs", **options):
        options = {"max_attempts": 5, "dead_letter": "dead", **options}
        self.mount(self.work, source, breaker=Breaker(after=10, on=Down), **options)
        t = self.start(Down)
        t.publish_all(source, jobs(count))
        return t

    def test_an_outage_makes_no_dead_letter(self):
        t = self.outage(concurrency=4)
        t.advance(3600)
        self.down = lambda job: False
        t.advance(31)
        self.assertEqual((t.queued("jobs"), t.queued("dead")), ([], []))
        self.assertLessEqual(max(self.attempts()), 2)

    def test_probes_go_singly_vary_and_are_at_most_half_a_minute_apart(self):
        self.outage(batch=None).advance(300)
        times, probed = zip(*self.calls[10:], strict=True)
        gaps = [later - earlier for earlier, later in pairwise(times)]
        self.assertTrue(min(gaps) >= 1 and max(gaps) <= 30.01, gaps)
        self.assertGreater(len(set(probed)), 5)

    def test_messages_that_always_fail_cannot_keep_it_open(self):
        self.down = lambda job: job.id < 14
        t = self.outage(40)
        t.advance(7200)
        self.assertEqual(set(ids(t.queued("jobs")) + ids(t.queued("dead"))), set(range(14)))

    def test_it_shows_in_the_status_which_stays_ready(self):
        t = self.outage()
        self.assertTrue(t.service.status().ready)
        self.assertIn("fail with Down", t.service.status().holding_back["work"])
        self.down = lambda job: False
        t.advance(2)
        self.assertEqual(t.service.status().holding_back, {})

    def test_another_error_closes_it(self):
        self.down = lambda job: job.id % 5 or 1 / 0
        self.mount(self.work, breaker=Breaker(after=5, on=Down))
        t = self.start(Down, ZeroDivisionError)
        t.publish_all("jobs", jobs(50))
        self.assertEqual(self.outcomes(), ["retry"] * 50)

    def test_a_stop_while_it_is_open_loses_nothing(self):
        t = self.outage()
        t.advance(10)
        t.stop()
        self.assertEqual(sorted(ids(t.queued("jobs"))), list(range(100)))

    def test_in_an_order_it_spends_no_attempt_either(self):
        t = self.outage(20, ordered=lambda job: job.id, max_attempts=12)
        t.advance(3600)
        self.down = lambda job: False
        t.advance(400)
        self.assertEqual((t.queued("jobs"), t.queued("dead")), ([], []))

    def test_on_a_shared_source_it_holds_back_only_its_own_handler(self):
        others = []
        self.mount(others.append, name="other", when={"type": "other"})
        t = self.outage(30)
        t.publish_all("jobs", jobs(30), headers={"type": "other"})
        t.advance(600)
        self.assertEqual((len(others), t.queued("dead")), (30, []))
        self.assertLess(len(self.calls), 40)
        self.down = lambda job: False
        t.advance(62)
        self.assertEqual(t.queued("jobs"), [])


class AmqpOnlyTests(Kit, SynchronousTestCase):
    kind = "amqp"

    def test_expired_messages_do_not_use_up_a_breakers_probes(self):
        def work(job: Job):
            if job.id >= 0:
                raise Down

        self.mount(work, breaker=Breaker(after=3, on=Down), concurrency=50)
        t = self.start(Down)
        t.publish_all("jobs", [Job(-1)] * 50)
        t.publish_all("jobs", jobs(50), ttl=60)
        t.advance(61)
        t.publish("jobs", Job(-2))
        t.advance(31)
        self.assertEqual(self.handled()[-1], -2)

    def test_expired_messages_do_not_use_up_a_rate(self):
        self.mount(lambda job: None, rate=Rate(1, per=100))
        t = self.start()
        t.publish("jobs", 0)
        t.publish_all("jobs", [1, 2, 3], ttl=99.5)
        t.publish("jobs", 4)
        t.advance(101)
        self.assertEqual([each.payload for each in t.deliveries("jobs")], [0, 4])

    def at_most_once(self, count):
        source, calls = self.queue("jobs", settle=Settle.AT_MOST_ONCE), []
        self.mount(calls.append, source, when={"type": "slow"}, rate=Rate(1))
        self.mount(lambda job: None, source, name="rest")
        t = self.start()
        t.publish_all("jobs", jobs(count), headers={"type": "slow"})
        t.stop()
        return calls

    def test_a_stop_waits_for_the_rate_of_what_came_at_most_once(self):
        self.assertEqual(len(self.at_most_once(5)), 5)

    def test_a_stop_tells_of_what_a_rate_kept_back_at_most_once(self):
        calls = self.at_most_once(40)
        self.assertTrue(self.logged(f"so {40 - len(calls)} messages that were received at most"))


class MistakeTests(SynchronousTestCase):
    def test_each_is_named(self):
        for make, text in [
            (lambda: Rate(0), "count=0"),
            (lambda: Rate(1, per=0), "per=0"),
            (lambda: Breaker(after=0, on=Down), "after=0"),
            (lambda: Breaker(on=Down()), "exception class"),
            (lambda: Breaker(on=()), "exception class"),
        ]:
            self.assertIn(text, str(self.assertRaises(ConfigError, make)))
