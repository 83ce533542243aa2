"""Handlers that take a list."""

from twisted.internet.defer import Deferred

from tests.runtime.kinds import Job, Kit, ids, jobs, on_both_kinds
from twisted_stream import ConfigError, Context, HandlerTimeout, Outcome


def ack(batch: list[Job]):
    pass


@on_both_kinds
class Batches(Kit):
    def test_a_batch_is_at_most_its_size(self):
        self.mount(ack, batch=4)
        t = self.start()
        t.publish_all("jobs", jobs(10))
        self.assertEqual((t.batch_sizes("jobs"), t.queued("jobs")), ([4, 4, 2], []))

    def test_a_partial_batch_waits_from_its_first_message(self):
        self.mount(ack, self.queue("jobs", batch_wait=5), batch=10)
        t = self.start()
        t.publish("jobs", Job(1))
        t.advance(4)
        t.publish("jobs", Job(2))
        self.assertEqual(t.batch_sizes("jobs"), [])
        t.advance(1)
        self.assertEqual(t.batch_sizes("jobs"), [2])

    def test_a_full_batch_does_not_wait(self):
        self.mount(ack, self.queue("jobs", batch_wait=5), batch=3)
        self.start().publish_all("jobs", jobs(4))
        self.assertEqual(self.t.batch_sizes("jobs"), [3])

    def test_one_outcome_settles_all(self):
        self.mount(lambda batch: Outcome.drop(), batch=3, dead_letter="dead")
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(ids(self.t.dead_letters("jobs")), [0, 1, 2])

    def test_a_list_settles_each(self):
        def work(batch: list[Job]):
            return [Outcome.ack(), Outcome.retry_after(60), Outcome.drop(), None]

        self.mount(work, batch=4, dead_letter="dead")
        t = self.start()
        t.publish_all("jobs", jobs(4))
        self.assertEqual((ids(t.queued("jobs")), ids(t.queued("dead"))), ([1], [2]))

    def test_a_list_of_the_wrong_length_settles_none(self):
        self.mount(lambda batch: [Outcome.ack()] * batch[0], batch=3)
        t = self.start(ConfigError)
        for length in (0, 2, 4):
            t.publish_all("jobs", [length] * 3)
        self.assertEqual((self.outcomes(), len(t.queued("jobs"))), (["retry"] * 9, 9))
        self.assertIn("a list of 3, but the handler returned 2", str(t.errors[1]))

    def test_an_exception_fails_all(self):
        self.mount(lambda batch: 1 / 0, batch=3)
        self.start(ZeroDivisionError).publish_all("jobs", jobs(3))
        self.assertEqual(self.outcomes(), ["retry"] * 3)

    def test_a_timeout_fails_all(self):
        self.mount(lambda batch: Deferred(), batch=3, timeout=2)
        t = self.start(HandlerTimeout)
        t.publish_all("jobs", jobs(3))
        t.advance(2)
        self.assertEqual(self.outcomes(), ["retry"] * 3)

    def test_junk_is_settled_alone(self):
        self.mount(ack, batch=5, dead_letter="dead")
        t = self.start()
        t.publish_all("jobs", [Job(1), b"junk", Job(2)])
        self.assertEqual((t.batch_sizes("jobs"), t.queued("jobs")), ([2], []))
        self.assertEqual([dead.body for dead in t.dead_letters("jobs")], [b"junk"])

    def test_each_item_has_its_own_attempts(self):
        self.mount(lambda b: Outcome.retry_after(5), batch=5, max_attempts=2, dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1))
        t.service.pause("work")
        t.advance(5)
        t.publish("jobs", Job(2))
        t.service.resume("work")
        self.assertEqual((ids(t.queued("dead")), t.batch_sizes("jobs")), ([1], [1, 2]))

    def test_messages_match_the_payloads(self):
        seen = []

        def work(batch: list[Job], ctx: Context):
            seen.append((ids(ctx.messages), [job.id for job in batch]))

        self.mount(work, batch=3)
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(seen, [([0, 1, 2], [0, 1, 2])])

    def test_a_handler_may_empty_its_list(self):
        self.mount(lambda batch: batch.clear(), batch=3)
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(self.outcomes(), ["ack"] * 3)

    def test_batches_run_side_by_side(self):
        self.mount(lambda batch: self.sleep(5), batch=15, concurrency=2)
        self.start().publish_all("jobs", jobs(50))
        self.assertEqual(self.t.batch_sizes("jobs"), [15, 15])

    def test_a_leftover_that_has_waited_for_a_slot_does_not_wait_again(self):
        self.mount(lambda batch: self.sleep(10), self.ahead(batch_wait=5), batch=3)
        t = self.start()
        t.publish_all("jobs", jobs(7))
        t.advance(20)
        self.assertEqual(t.batch_sizes("jobs"), [3, 3, 1])

    def test_each_item_may_reply(self):
        def work(batch: list[Job]) -> list[Job | Outcome]:
            return [Job(job.id + 10) if job.id else Outcome.ack() for job in batch]

        self.mount(work, batch=3, reply_to="out")
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(ids(self.t.published("out")), [11, 12])

    def settled(self):
        return {each.payload.id: each.outcome.kind for each in self.t.deliveries("jobs")}

    def test_outcomes_follow_a_batch_that_is_sorted_in_place(self):
        def work(batch: list[Job]):
            batch.sort(key=lambda job: -job.id)
            return [Outcome.drop() if job.id == 0 else Outcome.ack() for job in batch]

        self.mount(work, batch=3)
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(self.settled(), {0: "drop", 1: "ack", 2: "ack"})

    def test_outcomes_follow_a_batch_that_middleware_reorders(self):
        async def backwards(batch, ctx, call_next):
            return await call_next(batch[::-1])

        def work(batch: list[Job]):
            return [Outcome.drop() if job.id == 0 else Outcome.ack() for job in batch]

        self.mount(work, batch=3, middleware=[backwards])
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(self.settled(), {0: "drop", 1: "ack", 2: "ack"})

    def test_a_handler_may_use_its_list_up(self):
        def work(batch: list[Job]):
            return [Outcome.ack() if batch.pop(0).id else Outcome.drop() for _ in range(3)]

        self.mount(work, batch=3)
        self.start().publish_all("jobs", jobs(3))
        self.assertEqual(self.settled(), {0: "drop", 1: "ack", 2: "ack"})

    def test_one_message_cannot_stand_for_a_batch(self):
        self.mount(lambda batch, ctx: ctx.message, batch=2)
        self.start(ConfigError).publish_all("jobs", jobs(2))
        self.assertIn("use ctx.messages", str(self.t.errors[0]))

    def ahead(self, **options):
        return self.queue("jobs", **options, **({"prefetch": 10} if self.kind == "sqs" else {}))
