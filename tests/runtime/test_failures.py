"""Exceptions, timeouts and bodies that do not decode."""

from twisted.internet.defer import CancelledError, Deferred, fail

from tests.runtime.kinds import Job, Kit, ids, on_both_kinds
from twisted_stream import (
    FAIL_FAST,
    ConfigError,
    Context,
    DecodeError,
    HandlerTimeout,
    Outcome,
    StreamError,
)


def ack(job: Job):
    pass


def broken(job: Job):
    raise ValueError("out of order")


@on_both_kinds
class Failures(Kit):
    def test_an_exception_that_cannot_be_printed_is_dead_lettered(self):
        class Unprintable(Exception):
            def __str__(self):
                return self.args[0]

        def work(job: Job):
            raise Unprintable(503)

        self.mount(work, max_attempts=1, dead_letter="dead")
        self.start(Unprintable).publish("jobs", Job(1))
        [letter] = self.t.published("dead")
        self.assertEqual(letter.headers["x-ruststream-dead-reason"], "Unprintable")

    def test_every_way_to_fail_keeps_the_message(self):
        async def at_once(job: Job):
            raise ValueError

        async def later(job: Job):
            await self.sleep(0)
            raise ValueError

        def exits(job: Job):
            raise SystemExit

        def cancelled(job: Job):
            raise CancelledError

        handlers = [broken, at_once, later, exits, cancelled, lambda job: fail(ValueError())]
        for number, handler in enumerate(handlers):
            self.mount(handler, f"q{number}", name=f"h{number}")
        t = self.start(ValueError, SystemExit, CancelledError)
        for number in range(len(handlers)):
            t.publish(f"q{number}", Job(1))
            self.assertEqual(self.outcomes(f"q{number}"), ["retry"])
            self.assertEqual(ids(t.queued(f"q{number}")), [1])

    def test_a_good_message_runs_behind_ten_that_fail(self):
        async def work(job: Job):
            if job.key == "raises":
                raise ValueError
            if job.key == "hangs":
                await Deferred()

        self.mount(work, concurrency=2, timeout=1, backoff=lambda attempt: 600)
        t = self.start(ValueError, HandlerTimeout)
        bad = [Job(0, "raises"), Job(0, "hangs"), b"junk"] * 3 + [Job(0, "hangs")]
        t.publish_all("jobs", [*bad, Job(1)])
        t.advance(5)
        acked = [each.payload for each in t.deliveries("jobs") if each.outcome == Outcome.ack()]
        self.assertEqual((acked, len(t.queued("jobs"))), ([Job(1)], 10))
        self.assertEqual(t.service.plugin_host.stats["work"].in_flight, 0)

    def test_the_last_exception_is_the_dead_letters_reason(self):
        self.mount(broken, max_attempts=2, dead_letter="dead")
        t = self.start(ValueError)
        t.publish("jobs", Job(1))
        t.advance(1)
        [dead] = t.dead_letters("jobs")
        self.assertEqual(dead.headers["x-ruststream-dead-reason"], "ValueError: out of order")

    def test_a_timeout_cancels_the_handler_and_retries(self):
        gates = self.hold(timeout=5)
        t = self.start(HandlerTimeout)
        t.publish("jobs", Job(1))
        t.advance(4.9)
        self.assertFalse(gates[1].called)
        t.advance(0.1)
        [handled] = t.deliveries("jobs")
        self.assertIsInstance(handled.error, HandlerTimeout)
        self.assertEqual((handled.outcome.kind, gates[1].called), ("retry", True))

    def test_a_handler_that_swallows_its_cancellation_cannot_ack(self):
        async def stubborn(job: Job):
            try:
                await Deferred()
            except CancelledError:
                return Outcome.ack()

        self.mount(stubborn, timeout=5)
        t = self.start(HandlerTimeout)
        t.publish("jobs", Job(1))
        t.advance(5)
        self.assertEqual((self.outcomes(), ids(t.queued("jobs"))), (["retry"], [1]))

    def test_a_handler_that_runs_on_after_its_timeout_holds_no_slot(self):
        async def stubborn(job: Job):
            while job.id == 1:
                try:
                    await self.sleep(50)
                    return
                except CancelledError:
                    pass

        self.mount(stubborn, timeout=5, backoff=lambda attempt: 600)
        t = self.start(HandlerTimeout)
        t.publish_all("jobs", [Job(1), Job(2)])
        t.advance(5)
        self.assertEqual(self.handled(), [1, 2])
        t.advance(60)
        self.assertEqual((self.outcomes(), ids(t.queued("jobs"))), (["retry", "ack"], [1]))

    def test_waiting_for_a_slot_does_not_count_towards_the_timeout(self):
        self.mount(lambda job: self.sleep(4), timeout=5)
        t = self.start()
        t.publish_all("jobs", [1, 2, 3])
        t.advance(12)
        self.assertEqual(self.outcomes(), ["ack"] * 3)

    def test_junk_is_dead_lettered_at_once(self):
        self.mount(ack, dead_letter="dead", max_attempts=5)
        t = self.start()
        t.publish("jobs", b'{"id": "seven"}')
        [handled], [dead] = t.deliveries("jobs"), t.dead_letters("jobs")
        self.assertIsInstance(handled.error, DecodeError)
        self.assertEqual((handled.payload, dead.body), (None, b'{"id": "seven"}'))
        self.assertIn("`$.id`", dead.headers["x-ruststream-dead-reason"])

    def test_junk_with_nowhere_to_go_stays_and_backs_off(self):
        self.mount(ack)
        t = self.start()
        t.publish("jobs", b"junk")
        t.advance(3)
        self.assertEqual((self.attempts(), len(t.queued("jobs"))), ([1, 2, 3], 1))

    def test_payloads_are_not_logged(self):
        self.mount(broken, max_attempts=1, dead_letter="dead")
        t = self.start(ValueError)
        t.publish_all("jobs", [Job(1, "hunter2"), b'{"id": "hunter2"}', b"hunter2"])
        self.assertEqual(len(self.logged("dropping message")), 3)
        self.assertNotIn("hunter2", repr(self.events) + repr(t.deliveries("jobs")))

    def test_on_error_chooses_the_outcome(self):
        self.mount(broken, on_error=Outcome.drop(), dead_letter="dead")
        self.start(ValueError).publish("jobs", Job(1))
        self.assertEqual((self.attempts(), ids(self.t.queued("dead"))), ([1], [1]))

    def test_on_error_still_obeys_the_cap(self):
        self.mount(broken, on_error=Outcome.retry(), max_attempts=3, dead_letter="dead")
        self.start(ValueError).publish("jobs", Job(1))
        self.assertEqual(self.outcomes(), ["retry", "retry", "drop"])

    def test_on_decode_error_chooses_the_outcome(self):
        self.mount(ack, on_decode_error=Outcome.ack(), dead_letter="dead")
        t = self.start()
        t.publish("jobs", b"junk")
        self.assertEqual((t.queued("jobs"), t.queued("dead")), ([], []))

    def test_on_error_does_not_apply_to_junk(self):
        self.mount(ack, on_error=Outcome.ack())
        self.start().publish("jobs", b"junk")
        self.assertEqual(self.outcomes(), ["retry"])

    def test_fail_fast_stops_the_service_and_keeps_every_message(self):
        self.mount(broken, on_error=FAIL_FAST, dead_letter="dead")
        t = self.start(ValueError, StreamError)
        t.publish_all("jobs", [Job(1), Job(2)])
        t.advance(1)
        self.assertEqual(t.service.status().phase, "stopped")
        self.assertEqual((t.batch_sizes("jobs"), ids(t.queued("jobs"))), ([1], [1, 2]))
        self.assertIn("work is set to FAIL_FAST: ValueError", str(t.errors[-1]))

    def test_fail_fast_on_junk(self):
        self.mount(ack, on_decode_error=FAIL_FAST, dead_letter="dead")
        t = self.start(StreamError)
        t.publish("jobs", b"junk")
        t.advance(1)
        self.assertEqual((t.service.status().phase, len(t.queued("jobs"))), ("stopped", 1))

    def test_a_result_that_is_no_outcome_fails_with_advice(self):
        results = [Outcome.retry, False, "done"]
        self.mount(lambda index: results[index])
        t = self.start(ConfigError)
        t.publish_all("jobs", range(3))
        self.assertEqual(self.outcomes(), ["retry"] * 3)
        self.assertIn("call it", str(t.errors[0]))
        self.assertIn("returned a bool, which has nowhere to go", str(t.errors[1]))

    def test_a_repeated_fault_does_not_flood_the_log(self):
        def fails(job: Job, ctx: Context):
            raise ValueError

        self.mount(fails)
        self.start(ValueError).publish_all("jobs", [Job(1)] * 50)
        self.assertEqual((len(self.outcomes()), len(self.logged("failed"))), (50, 5))
