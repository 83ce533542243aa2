"""Waits that the broker keeps, suspects, and the bounds on what a process holds."""

import gzip

from twisted.internet.defer import Deferred

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import Breaker, Context, Json, Outcome, Quarantined, Unavailable
from twisted_stream.aws import SqsQueue
from twisted_stream.headers import CRASHES, DEAD_REASON
from twisted_stream.runtime.consume import preparation, window
from twisted_stream.runtime.publish import confirms


@on_both_kinds
class Waits(Kit):
    def timed(self, outcomes, **options):
        times = []

        def work(job: Job):
            times.append(self.t.clock.seconds())
            return outcomes.pop(0) if outcomes else None

        self.mount(work, **options)
        return times

    def test_a_delay_outlives_stops_and_crashes(self):
        times = self.timed([Outcome.retry_after(3600)])
        t = self.start()
        t.publish("jobs", Job(1))
        for end in (t.stop, t.crash, t.stop, t.crash):
            t.advance(600)
            end()
            t.restart()
        t.advance(1300)
        self.assertEqual(self.attempts(), [1, 2])
        self.assertApproximates(times[1] - times[0], 3601, 1)

    def test_defer_costs_no_attempt_and_may_be_longer_than_one_hop(self):
        outcomes = [Outcome.retry(), Outcome.defer(2000), Outcome.defer(0), Outcome.retry()]
        times = self.timed(outcomes, max_attempts=3, dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1))
        t.advance(1000)
        t.restart()
        t.advance(1100)
        self.assertEqual(self.attempts(), [1, 2, 2, 2, 3])
        self.assertEqual(self.outcomes(), ["retry", "defer", "defer", "retry", "ack"])
        self.assertApproximates(times[2] - times[1], 2001, 1)
        self.assertEqual(len({each.message.id for each in t.deliveries("jobs")}), 1)

    def test_a_refused_copy_waits_in_place(self):
        times = self.timed([Outcome.defer(50)])
        t = self.start()
        t.fail_next_publish("jobs", times=9)
        t.publish("jobs", Job(1))
        t.advance(51)
        self.assertEqual((self.attempts(), times[1] - times[0], t.queued("jobs")), ([1, 1], 50, []))

    def test_failing_messages_do_not_starve_good_ones(self):
        self.mount(lambda number: Outcome.retry_after(300) if number < 1200 else None)
        t = self.start()
        t.publish_all("jobs", range(1250))
        self.assertEqual(self.outcomes().count("ack"), 50)
        self.assertEqual(t.service.plugin_host.stats["work"].parked, 0)

    def test_a_dead_letter_carries_the_handlers_reason(self):
        self.mount(lambda job: Outcome.drop("card\nstolen"), dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1))
        self.assertEqual(t.queued("dead")[0].headers[DEAD_REASON], "card\\nstolen")

    def test_an_error_with_no_text_gives_its_name_as_the_reason(self):
        self.mount(lambda job: next(iter(())), max_attempts=1, dead_letter="dead")
        t = self.start(StopIteration)
        t.publish("jobs", Job(1))
        self.assertEqual(t.queued("dead")[0].headers[DEAD_REASON], "StopIteration")


@on_both_kinds
class Suspects(Kit):
    def crashing(self, source="jobs", publish=None, **options):
        """Job 3 kills the process, until restarts have emptied the queue or given up."""
        self.done, self.company, running = [], [], set()

        async def work(job: Job):
            running.add(job.id)
            await self.sleep(0.01)
            if job.id == 3:
                self.company.append(len(running) - 1)
                running.clear()
                self.t.crash()
                return
            running.discard(job.id)
            self.done.append(job.id)

        self.mount(work, source, concurrency=5, **options)
        t = self.start(Quarantined)
        t.publish_all(source, jobs(12), **(publish or {}))
        for _ in range(12):
            t.advance(100)
            t.crash()
            t.restart()
        t.crash()
        return t

    def test_it_runs_alone_and_is_then_dead_lettered_with_its_neighbours_unharmed(self):
        t = self.crashing(max_attempts=3, dead_letter="dead")
        [letter] = t.queued("dead")
        self.assertEqual(letter.decode(Job), Job(3))
        self.assertIn("died 2 times while this message ran alone", letter.headers[DEAD_REASON])
        self.assertEqual(self.company[-2:], [0, 0])
        self.assertEqual((set(self.done), t.queued("jobs")), (set(range(12)) - {3}, []))

    def test_with_no_cap_it_stays_and_the_others_get_through(self):
        t = self.crashing()
        self.assertEqual((set(self.done), ids(t.queued("jobs"))), (set(range(12)) - {3}, [3]))

    def test_in_an_order_it_holds_its_key_until_it_is_dead_lettered(self):
        if self.kind == "sqs":
            source, options = SqsQueue("jobs.fifo"), {"dead_letter": "dead.fifo"}
        else:
            source, options = "jobs", {"ordered": True, "dead_letter": "dead"}
        t = self.crashing(source, {"key": "k"}, max_attempts=2, **options)
        self.assertEqual(ids(t.queued(options["dead_letter"])), [3])
        self.assertEqual(list(dict.fromkeys(self.done)), [0, 1, 2, *range(4, 12)])

    def test_a_crash_right_after_a_suspect_is_copied_does_not_double_it(self):
        def work(job: Job):
            return self.t.crash() if job.id == 1 else self.sleep(50)

        self.mount(work, concurrency=5, max_attempts=2, dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(0))
        t.crash()
        t.restart()
        t.advance(31)
        t.crash()
        t.advance(31)
        t.publish("jobs", Job(1))
        t.restart()
        t.advance(1)
        t.crash()
        t.advance(31)
        self.assertEqual(sorted(ids(t.queued("jobs"))), [0, 1])

    def test_nothing_starts_while_a_suspect_waits_to_run(self):
        gates = self.hold(SqsQueue("jobs", prefetch=20) if self.kind == "sqs" else "jobs")
        t = self.start()
        for number in range(1, 30):
            t.publish("jobs", Job(number))
            gates[number].callback(None)
        t.publish_all("jobs", [Job(30), Job(31)])
        t.publish("jobs", Job(0), headers={CRASHES: "2/0"})
        gates[30].callback(None)
        t.advance(30)
        self.assertEqual((0 in gates, 31 in gates), (True, False))
        gates[0].callback(None)
        t.advance(1)
        gates[31].callback(None)
        self.assertEqual(t.queued("jobs"), [])

    def test_one_crash_condemns_nothing(self):
        gates = self.hold(max_attempts=1, dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1))
        t.crash()
        t.restart()
        t.advance(60)
        gates[1].callback(None)
        self.assertEqual((t.queued("jobs"), t.queued("dead")), ([], []))

    def test_a_bystander_in_another_subscription_is_not_blamed(self):
        waits = []
        self.mount(
            lambda job: waits.append(job) or self.sleep(5),
            "other",
            name="other",
            max_attempts=1,
            dead_letter="other-dead",
        )

        async def kill(job: Job):
            await self.sleep(1)
            self.t.crash()

        self.mount(kill, max_attempts=1, dead_letter="dead")
        t = self.start(Quarantined)
        t.publish("other", Job(1))
        t.publish("jobs", Job(2))
        for _ in range(10):
            t.advance(100)
            t.crash()
            t.restart()
        self.assertEqual(
            (ids(t.queued("dead")), t.queued("other-dead"), t.queued("other")), ([2], [], [])
        )

    def test_a_paused_subscriber_does_not_hold_up_anothers_suspect(self):
        calls = {
            name: self.hold(name, name=name, max_attempts=1, dead_letter="dead") for name in "ab"
        }
        t = self.start()
        for name in "ab":
            t.publish(name, Job(1))
        while not self.logged("runs alone"):
            t.crash()
            t.advance(100)
            for each in calls.values():
                each.clear()
            t.restart()
            t.advance(25)
        first, second = sorted(calls, key=lambda name: not calls[name])
        self.assertEqual((len(calls[first]), len(calls[second])), (1, 0))
        t.service.pause(first)
        calls[first][1].callback(None)
        t.advance(60)
        self.assertEqual(len(calls[second]), 1)

    def test_an_open_breaker_does_not_hold_up_anothers_suspect(self):
        def down(job: Job):
            raise KeyError

        options = {"max_attempts": 1, "dead_letter": "dead"}
        self.mount(down, "a", name="a", breaker=Breaker(after=1, on=KeyError), **options)
        others = self.hold("b", name="b", **options)
        t = self.start(KeyError)
        t.publish("a", Job(1))
        for name in "ab":
            t.publish(name, Job(2), headers={CRASHES: "2/0"})
            t.advance(60)
        self.assertEqual(list(others), [2])


@on_both_kinds
class Bounds(Kit):
    def test_a_long_redelivered_job_does_not_keep_the_other_slots_idle(self):
        gates = self.hold(concurrency=8)
        t = self.start()
        t.publish_all("jobs", jobs(16))
        t.crash()
        t.advance(60)
        gates.clear()
        t.restart()
        t.advance(5)
        self.assertEqual(len(gates), 1)
        t.advance(30)
        self.assertEqual(len(gates), 8)

    def test_the_status_tells_of_a_key_that_is_held_up(self):
        self.mount(lambda job: Outcome.retry_after(60) if job else None, ordered=lambda job: 0)
        t = self.start()
        t.publish_all("jobs", [1, 0])
        self.assertIn("1 of its keys", t.service.status().holding_back["work"])

    def test_the_status_tells_of_hooks_that_have_not_ended(self):
        hook = Deferred()
        self.mount(lambda job: None, after_settle=[lambda _: hook])
        t = self.start()
        t.publish("jobs", Job(1))
        self.assertIn("after_settle", t.service.status().holding_back["work"])
        hook.callback(None)
        self.assertEqual(t.service.status().holding_back, {})

    def test_a_slow_handler_starts_with_only_what_it_can_run(self):
        gates = self.hold(concurrency=40)
        t = self.start()
        t.publish_all("jobs", jobs(100))
        t.service.pause("work")
        t.advance(25)
        self.assertEqual(len(gates), 40)
        self.assertEqual(t.service.plugin_host.stats["work"].in_flight, 40)

    def test_held_bytes_are_bounded_and_one_message_always_fits(self):
        self.patch(window, "MAX_BYTES", 100_000)
        calls = []
        self.mount(lambda body: calls.append(Deferred()) or calls[-1], concurrency=50, codec=Json())
        t = self.start()
        t.publish_all("jobs", [[0] * 15_000] * 10 + [[0] * 100_000])
        self.assertEqual(len(calls), 4)
        for number in range(11):
            calls[number].callback(None)
            t.advance(0)
        self.assertEqual(t.queued("jobs"), [])

    def test_slow_hooks_hold_intake_back(self):
        hooks = []
        source = self.queue("jobs", **({"credit": 8} if self.kind == "amqp" else {}))
        self.mount(
            lambda job: None, source, after_settle=[lambda _: hooks.append(Deferred()) or hooks[-1]]
        )
        t = self.start()
        for job in jobs(60):
            t.publish("jobs", job)
        self.assertLessEqual(len(hooks), 21)
        for number in range(60):
            hooks[number].callback(None)
            t.advance(0)
        self.assertEqual(t.queued("jobs"), [])

    def test_past_the_bound_a_publish_fails_at_once(self):
        self.patch(confirms, "MAX_PENDING", 5)
        t = self.start()
        sending = [t.service.publish("out", job) for job in jobs(6)]
        self.assertIn(
            "await some first", str(self.failureResultOf(sending.pop(), Unavailable).value)
        )
        for each in sending:
            t.result(each)
        t.result(t.service.publish("out", Job(9)))
        self.assertEqual(len(t.published("out")), 6)

    def test_an_exit_or_a_full_memory_while_decoding_fails_one_attempt(self):
        errors = [SystemExit(), MemoryError()]

        class Fragile(Json):
            def decoder(self, payload_type):
                def decode(body):
                    if errors:
                        raise errors.pop()
                    return body

                return decode

        self.mount(lambda job: None, codec=Fragile(), dead_letter="dead")
        t = self.start(SystemExit, MemoryError)
        t.publish("jobs", Job(1))
        t.advance(5)
        self.assertEqual((self.outcomes(), t.queued("dead")), (["retry", "retry", "ack"], []))

    def test_a_key_and_a_stop_wait_for_a_cancelled_call_to_clean_up(self):
        story = []

        async def work(job: Job):
            story.append(f"start {job.id}")
            try:
                await Deferred()
            finally:
                await self.sleep(2)
                story.append(f"rollback {job.id}")

        self.mount(work, ordered=True, timeout=30, on_error=Outcome.drop(), dead_letter="dead")
        self.app.after_shutdown(lambda: story.append("close"))
        t = self.start(TimeoutError, shutdown_timeout=1)
        t.publish_all("jobs", jobs(2), key="k")
        t.advance(35)
        t.stop()
        self.assertEqual(story, ["start 0", "rollback 0", "start 1", "rollback 1", "close"])


@on_both_kinds
class Gzip(Kit):
    def publish(self, body, **options):
        self.t.publish("jobs", gzip.compress(body), headers={"content-encoding": "gzip"}, **options)

    def test_a_marked_body_is_unpacked_and_its_dead_letter_is_not(self):
        def work(job: Job, ctx: Context):
            return Outcome.drop(str(ctx.message.decode(Job).id))

        self.mount(work, dead_letter="dead")
        t = self.start()
        self.publish(b'{"id": 7}')
        [letter] = t.queued("dead")
        self.assertEqual(
            (letter.headers[DEAD_REASON], gzip.decompress(letter.body)), ("7", b'{"id": 7}')
        )

    def test_it_keeps_its_place_in_an_order(self):
        self.mount(lambda job: None, ordered=True, codec=Json())
        t = self.start()
        t.publish_all("jobs", range(20), key="k")
        t.service.pause("work")
        t.advance(25)
        self.publish(b"20", key="k")
        t.publish("jobs", 21, key="k")
        t.service.resume("work")
        self.assertEqual([each.payload for each in t.deliveries("jobs")], list(range(22)))

    def test_a_bomb_and_a_cut_body_are_undecodable(self):
        self.patch(preparation, "MAX_UNPACKED", 2**20)
        self.mount(lambda job: None, dead_letter="dead")
        t = self.start()
        self.publish(b" " * 2**21 + b"1")
        t.publish("jobs", gzip.compress(b"1")[:-6], headers={"content-encoding": "gzip"})
        bomb, cut = (each.headers[DEAD_REASON] for each in t.queued("dead"))
        self.assertIn("unpacks to more than 1 MiB", bomb)
        self.assertIn("undecodable", cut)

    def test_a_handler_of_bytes_gets_them_as_they_came(self):
        def work(body: bytes, ctx: Context):
            return Outcome.retry() if ctx.attempt == 1 else None

        self.mount(work)
        t = self.start()
        self.publish(b"text")
        self.assertEqual(
            [gzip.decompress(each.payload) for each in t.deliveries("jobs")], [b"text"] * 2
        )
