"""A FIFO queue's groups: each in order, all side by side."""

from collections import Counter

from tests.aws.receiving import ReceivingTestCase
from tests.support.windows import skip_slow_start
from twisted_stream import Context, Outcome
from twisted_stream.aws import SqsQueue

QUEUE = "orders.fifo"


class FifoTestCase(ReceivingTestCase):
    def mount(self, script=None, seconds=0, source=QUEUE, **options):
        """``script`` has each body's outcomes, one a call; after those it is acked."""
        script = {body: list(outcomes) for body, outcomes in (script or {}).items()}
        self.running, self.most_running = Counter(), 0

        @self.app.subscriber(source, **{"concurrency": 10, **options})
        async def work(body: str, ctx: Context):
            self.note(body, ctx)
            self.assertEqual(self.running[ctx.message.key], 0)
            self.running[body[0]] += 1
            self.most_running = max(self.most_running, self.running.total())
            try:
                await self.sleep(seconds)
            finally:
                self.running[body[0]] -= 1
            outcome = script[body].pop(0) if script.get(body) else None
            if isinstance(outcome, Exception):
                raise outcome
            return outcome


class OrderTests(FifoTestCase):
    def test_a_failed_head_runs_again_before_its_followers_and_delays_no_other_group(self):
        self.send(QUEUE, "A1", "A2", "A3", "B1", "B2")
        self.mount({"A1": [KeyError()]})
        self.start()
        self.assertEqual(self.bodies_run("B"), ["B1", "B2"])
        self.advance(2)
        runs = [(body, attempt) for body, attempt, _ in self.ran if body[0] == "A"]
        self.assertEqual(runs, [("A1", 1), ("A1", 2), ("A2", 1), ("A3", 1)])
        self.assertEqual((self.queued(QUEUE), len(self.flushLoggedErrors(KeyError))), ([], 1))

    def test_a_batch_runs_again_from_its_groups_first_failure(self):
        self.send(QUEUE, "A1", "A2", "A3", "B1", "B2")
        batches = []

        @self.app.subscriber(QUEUE, batch=10)
        def work(bodies: list[str]):
            batches.append(bodies)
            fails = len(batches) == 1
            return [Outcome.retry_after(5) if fails and b == "A1" else None for b in bodies]

        self.start()
        self.advance(1)
        self.assertEqual(self.queued(QUEUE), ["A1", "A2", "A3"])
        self.advance(5)
        self.assertEqual(batches, [["A1", "A2", "A3", "B1", "B2"], ["A1", "A2", "A3"]])
        self.assertEqual(self.queued(QUEUE), [])

    def test_groups_run_side_by_side_and_each_in_order(self):
        bodies = [f"{group}{number:02}" for number in range(25) for group in "ABCD"]
        self.send(QUEUE, *bodies)
        self.mount(seconds=1, concurrency=4)
        self.start()
        self.advance(26)
        self.assertEqual((self.most_running, self.queued(QUEUE)), (4, []))
        for group in "ABCD":
            self.assertEqual(self.bodies_run(group), [b for b in bodies if b[0] == group])

    def test_a_waiting_head_leaves_the_only_slot_to_other_groups(self):
        self.send(QUEUE, "A1", "A2", "B1")
        self.mount({"A1": [Outcome.retry_after(100)]}, concurrency=1)
        self.start()
        self.advance(1)
        self.assertEqual(self.bodies_run(), ["A1", "B1"])

    def test_a_waiting_head_and_its_followers_keep_their_leases(self):
        skip_slow_start(self)
        self.send(QUEUE, "A1", "A2", "A3")
        self.mount({"A1": [Outcome.retry_after(200)]})
        self.start()
        self.start()
        self.advance(199)
        self.assertEqual(self.received(QUEUE), {"A1": 1, "A2": 1, "A3": 1})
        self.advance(2)
        self.assertEqual(self.bodies_run(), ["A1", "A1", "A2", "A3"])

    def test_a_stop_hands_a_group_over_in_order(self):
        self.send(QUEUE, "A1", "A2", "A3", "A4")
        self.mount(seconds=2)
        first = self.start()
        self.start()
        self.advance(3)
        first.stopService()
        self.advance(6)
        self.assertEqual((self.bodies_run(), self.queued(QUEUE)), (["A1", "A2", "A3", "A4"], []))

    def test_a_lost_lease_gives_up_the_groups_held_messages(self):
        self.send(QUEUE, "A1", "A2", "A3")
        self.mount({"A1": [Outcome.retry_after(1000)]})
        self.account.deny(QUEUE, "ChangeMessageVisibility")
        self.start()
        self.advance(100)
        self.assertTrue(self.logged("lost the lease"))
        self.assertEqual((self.bodies_run(), self.queued(QUEUE)), (["A1", "A1", "A2", "A3"], []))

    def lose_answers(self, service):
        """Cut the connections just after the account has answered the next polls."""
        inner = self.account.inner
        render = inner.render

        def render_then_cut(request):
            self.clock.callLater(0, service.brokers["aws"].endpoint.cut)
            return render(request)

        return self.patch(inner, "render", render_then_cut)

    def test_a_receive_whose_answer_is_lost_is_asked_for_again(self):
        skip_slow_start(self)
        self.send(QUEUE, "A1", "A2")
        self.mount(source=SqsQueue(QUEUE, visibility=600))
        self.account.latency["ReceiveMessage"] = 1
        patch = self.lose_answers(self.start())
        self.advance(1)
        patch.restore()
        self.assertEqual((self.ran, self.received(QUEUE)), ([], {"A1": 1, "A2": 1}))
        self.advance(5)
        self.assertEqual([run[:2] for run in self.ran], [("A1", 1), ("A2", 1)])

    def test_every_receive_lost_to_one_cut_is_asked_for_again(self):
        skip_slow_start(self)
        self.send(QUEUE, *(f"{group}{number}" for group in "ABC" for number in range(10)))
        self.mount(source=SqsQueue(QUEUE, visibility=600), concurrency=30)
        self.account.latency["ReceiveMessage"] = 1
        service = self.start()
        self.advance(1.5)
        patch = self.lose_answers(service)
        self.advance(0.5)
        patch.restore()
        self.assertEqual((len(self.ran), len(self.received(QUEUE))), (10, 20))
        self.advance(60)
        self.assertEqual(len(self.ran), 30)


class AttemptTests(FifoTestCase):
    def test_the_group_goes_on_once_its_head_is_dead_lettered(self):
        self.send(QUEUE, "A1", "A2")
        self.mount({"A1": [Outcome.retry()] * 9}, max_attempts=3, dead_letter="dead.fifo")
        self.start()
        self.advance(1)
        self.assertEqual(self.bodies_run(), ["A1", "A1", "A1", "A2"])
        [letter] = self.account.queued("dead.fifo")
        self.assertEqual((letter["Body"], letter["Attributes"]["MessageGroupId"]), ("A1", "A"))

    def test_without_max_attempts_the_redrive_count_is_the_cap(self):
        self.with_redrive(QUEUE, "dead.fifo", 2)
        self.send(QUEUE, "A1", "A2")
        self.mount({"A1": [Outcome.retry()] * 9})
        self.start()
        self.advance(1)
        self.assertEqual(self.bodies_run(), ["A1", "A1", "A2"])
        self.assertEqual(self.queued("dead.fifo"), ["A1"])

    def test_max_attempts_may_exceed_the_redrive_count(self):
        self.with_redrive(QUEUE, "dead.fifo", 2)
        self.send(QUEUE, "A1")
        self.mount({"A1": [Outcome.retry()] * 9}, max_attempts=5)
        self.start()
        self.advance(1)
        self.assertEqual((len(self.ran), self.queued("dead.fifo")), (5, ["A1"]))

    def test_followers_wait_for_their_heads_dead_letter(self):
        self.send(QUEUE, "A1", "A2", "B1")
        self.account.deny("dead.fifo", "SendMessage")
        self.mount({"A1": [Outcome.drop()]}, dead_letter="dead.fifo")
        self.start()
        self.advance(100)
        self.assertEqual(self.bodies_run(), ["A1", "B1"])
        self.account.allow("dead.fifo", "SendMessage")
        self.advance(16)
        self.assertEqual((self.bodies_run(), self.queued(QUEUE)), (["A1", "B1", "A2"], []))

    def test_a_denied_redrive_target_holds_the_head_and_its_followers(self):
        self.with_redrive(QUEUE, "dead.fifo", 3)
        self.account.deny("dead.fifo", "SendMessage")
        self.send(QUEUE, "A1", "A2", "A3")
        self.mount({"A1": [Outcome.drop()]})
        replicas = [self.start(), self.start()]
        self.advance(600)
        self.assertEqual((self.bodies_run(), self.queued("dead.fifo")), (["A1"], []))
        self.assertFalse(all(each.status().ready for each in replicas))
        self.account.allow("dead.fifo", "SendMessage")
        self.advance(40)
        self.assertEqual(
            (self.bodies_run(), self.queued("dead.fifo")), (["A1", "A2", "A3"], ["A1"])
        )
