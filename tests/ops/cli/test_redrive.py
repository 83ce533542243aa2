import contextlib
import os
import pty
import signal
import time
from concurrent.futures import ThreadPoolExecutor

from proton import Delivery
from twisted.trial.unittest import SynchronousTestCase

from tests.ops.cli.harness import (
    SOURCE,
    CommandTestCase,
    Rabbit,
    ServedAmqp,
    Sqs,
    bodies,
    letters,
    until,
)
from tests.support.amqp_client import queue_address
from twisted_stream import App, Outcome
from twisted_stream.testing import TestApp


class Queues:
    def use(self, broker, **options):
        self.broker = broker
        self.configure(broker.table)
        self.dead, self.work = broker.queue(**options), broker.queue(**options)

    def assert_holds(self, queue, numbers):
        taken = self.broker.take(queue, len(numbers)) + self.broker.take(queue, 1, timeout=0.1)
        self.assertEqual(sorted(bodies(taken)), sorted(numbers))

    def redrive(self, *arguments, **options):
        result = self.json("redrive", self.dead, *arguments, **options)
        return result["moved"], {why: count for why, count in result["left"].items() if count}


class OnEveryBroker(Queues):
    def test_each_message_goes_to_its_own_source_with_its_attempts_reset(self):
        other = self.broker.queue()
        headers = {"x-ruststream-retry-count": "4", "tenant": "acme"}
        self.broker.put(self.dead, letters([1], self.work, **headers) + letters([2], other))
        self.broker.put(self.dead, letters([3], None) + letters([4], "topic://news"))
        self.assertEqual(self.redrive(code=1), (2, {"no_source": 2}))
        [(body, arrived)] = self.broker.take(self.work, 1)
        arrived.pop("x-ruststream-redrive", None)
        arrived.pop("message-id", None)
        self.assertEqual((body, arrived), ("1", {"tenant": "acme"}))
        self.assert_holds(other, [2])
        self.assert_holds(self.dead, [3, 4])

    def test_a_match_is_found_behind_more_than_a_window_of_others(self):
        self.broker.put(self.dead, letters(range(300), self.work))
        self.broker.put(self.dead, letters(range(300, 305), self.work, tenant="acme"))
        self.assertEqual(self.redrive("--match", "tenant=acme", "--limit", 3)[0], 3)
        self.assert_holds(self.work, [300, 301, 302])
        self.assert_holds(self.dead, [*range(300), 303, 304])

    def test_it_ends_while_messages_fail_back_in(self):
        def fail_back():
            while running.poll() is None:
                failed = self.broker.take(self.work, 10, timeout=0.1)
                self.broker.put(self.dead, [(b, h | {SOURCE: self.work}) for b, h in failed])

        self.broker.put(self.dead, letters(range(20), self.work))
        running = self.start("redrive", self.dead, "--rate", 40)
        with ThreadPoolExecutor() as pool:
            failing = pool.submit(fail_back)
            try:
                out, _ = self.finish(running)
            finally:
                running.kill()
            failing.result()
        self.assertIn("moved 20 messages", out)

    def test_nothing_is_lost_when_it_is_killed(self):
        self.broker.put(self.dead, letters(range(150), self.work))
        running = self.start("redrive", self.dead, "--rate", 100, "--lease", 1)
        seen = set(bodies(self.broker.take(self.work, 20, timeout=30)))
        running.kill()
        self.finish(running, -signal.SIGKILL)
        time.sleep(1.1)
        self.assertGreater(self.redrive()[0], 0)
        while len(seen) < 150 and (more := self.broker.take(self.work, 150 - len(seen))):
            seen.update(bodies(more))
        self.assertEqual(seen, set(range(150)))


class ServedAmqpTests(OnEveryBroker, CommandTestCase):
    def setUp(self):
        self.use(ServedAmqp(self))

    def test_a_subscribers_own_queue_is_moved_only_to_a_named_destination(self):
        self.configure(self.broker.table, f'handler("h", "{self.work}", dead_letter="{self.dead}")')
        self.broker.put(self.work, letters([1], None))
        self.assertIn(f'dead letters go to "{self.dead}"', self.refusal("redrive", self.work))
        self.cli("redrive", self.work, "--to", "elsewhere")
        self.assert_holds("elsewhere", [1])

    def test_a_dead_letter_queue_that_has_a_subscriber_is_redriven(self):
        self.configure(
            self.broker.table,
            f'handler("h", "{self.work}", dead_letter="{self.dead}")\n'
            f'handler("audit", "{self.dead}", dead_letter="last")',
        )
        self.broker.put(self.dead, letters([1], self.work))
        self.assertEqual(self.redrive(), (1, {}))

    def test_a_broker_that_goes_away_ends_the_run_with_a_count(self):
        self.broker.put(self.dead, letters(range(200), self.work))
        running = self.start("redrive", self.dead, "--rate", 20, "--timeout", 1)
        self.broker.take(self.work, 2, timeout=30)
        self.server.kill()
        out, err = self.finish(running, 1)
        self.assertIn("moved ", out)
        self.assertEqual(err.count("\n"), 1)


class MarkTests(SynchronousTestCase):
    def test_a_copy_that_fails_again_keeps_the_mark_of_its_redrive(self):
        app = App("shop")

        @app.subscriber("work", dead_letter="dead")
        def refuse(number: int):
            return Outcome.drop()

        t = TestApp(app, self)
        t.publish("work", 1, headers={"x-ruststream-redrive": "run"})
        [letter] = t.dead_letters("work")
        self.assertEqual(letter.headers["x-ruststream-redrive"], "run")


class RabbitTests(OnEveryBroker, CommandTestCase):
    def setUp(self):
        self.use(Rabbit(self))

    def test_a_dry_run_counts_and_leaves_the_order_alone(self):
        self.broker.put(self.dead, letters(range(20), self.work))
        out, _ = self.cli("redrive", self.dead, "--dry-run", "--limit", 5)
        self.assertIn("would move 5 messages", out)
        self.assertEqual(self.broker.depth(self.work), 0)
        self.assertEqual(bodies(self.broker.take(self.dead, 20)), list(range(20)))

    def test_many_messages_arrive_in_order_at_the_named_destination(self):
        self.broker.put(self.dead, letters(range(2000), None))
        self.assertEqual(self.redrive("--to", self.work), (2000, {}))
        self.assertEqual(bodies(self.broker.take(self.work, 2000)), list(range(2000)))
        self.assertEqual(self.broker.depth(self.dead), 0)

    def test_what_the_dead_letter_exchange_moved_goes_back(self):
        work = self.broker.queue(
            {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self.dead}
        )
        self.broker.put(work, letters([7], None))
        with self.broker.client.connect() as connection:
            receiver = connection.create_receiver(queue_address(work))
            receiver.receive()
            receiver.settle(Delivery.REJECTED)
            receiver.close()
        until(lambda: self.broker.depth(self.dead))
        self.assertEqual(self.redrive(), (1, {}))
        self.assert_holds(work, [7])

    def test_a_source_that_is_gone_keeps_only_its_own_messages_back(self):
        self.broker.put(self.dead, letters([1], "gone") + letters([2], self.work))
        out, err = self.cli("redrive", self.dead, code=1)
        self.assertIn("1 left: the copy was refused", out)
        self.assertIn('"gone"', err)
        self.assert_holds(self.dead, [1])
        self.assert_holds(self.work, [2])

    def test_a_refused_copy_leaves_the_original(self):
        full = {"x-max-length": 2, "x-overflow": "reject-publish"}
        work = self.broker.client.queue(self, "classic", full)
        self.broker.put(self.dead, letters(range(5), work))
        self.assertEqual(self.redrive(code=1), (2, {"failed": 3}))
        self.assert_holds(self.dead, [2, 3, 4])

    def test_reading_without_moving_is_refused_under_a_delivery_limit(self):
        dead = self.broker.queue({"x-delivery-limit": 0})
        self.broker.put(dead, letters([1], self.work))
        for option in ("--dry-run", "--match=nothing"):
            self.assertIn("--risk-delivery-limit", self.refusal("redrive", dead, option))
        self.assert_holds(dead, [1])

    def test_a_message_with_no_source_survives_a_delivery_limit(self):
        self.dead = self.broker.queue({"x-delivery-limit": 0})
        self.broker.put(self.dead, letters([1], None) + letters([2], self.work))
        self.assertEqual(self.redrive(code=1), (1, {"no_source": 1}))
        self.assert_holds(self.dead, [1])

    def test_an_interrupt_leaves_each_message_in_exactly_one_place(self):
        self.broker.put(self.dead, letters(range(500), self.work))
        running = self.start("redrive", self.dead, "--rate", 50)
        until(lambda: self.broker.depth(self.work))
        running.send_signal(signal.SIGINT)
        out, _ = self.finish(running, 130)
        moved = self.broker.depth(self.work)
        self.assertIn(f"moved {moved} message", out)
        self.assertEqual(bodies(self.broker.take(self.dead, 500 - moved)), list(range(moved, 500)))

    def test_a_terminal_shows_a_progress_bar_at_the_rate_asked_for(self):
        self.broker.put(self.dead, letters(range(21), self.work))
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        running = self.start("redrive", self.dead, "--rate", 40, stderr=theirs)
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                drawn += more
        self.finish(running)
        bar, count, rate = drawn.decode().strip().rpartition("\r")[2].split()
        self.assertEqual((bar, count), (f"[{'#' * 24}]", "21/21"))
        self.assertLessEqual(int(rate.removesuffix("/s")), 42)

    def test_a_dead_letter_on_another_broker_finds_its_way_home(self):
        sqs = Sqs.on_ministack()
        dead = sqs.queue()
        app = f'handler("h", AmqpAddress.queue("work"), dead_letter=SqsQueue("{dead}"))'
        self.configure(f'{self.broker.table}{sqs.table}[names]\nwork = "{self.work}"', app)
        sqs.put(dead, letters([1], self.work))
        self.cli("redrive", dead)
        self.assert_holds(self.work, [1])


class MinistackTests(OnEveryBroker, CommandTestCase):
    def setUp(self):
        self.use(Sqs.on_ministack())

    def test_a_delete_that_is_denied_stops_the_run(self):
        actions = ["sqs:Get*", "sqs:ReceiveMessage", "sqs:SendMessage*", "sqs:ChangeMessage*"]
        self.configure(Sqs.on_ministack(actions).table)
        self.broker.put(self.dead, letters([1], self.work))
        self.assertIn("in both places", self.refusal("redrive", self.dead, code=1))


class ServedSqsTests(Queues, CommandTestCase):
    def test_the_queue_itself_is_refused_as_the_destination_in_any_form(self):
        self.use(Sqs.served(self))
        self.broker.put(self.dead, letters([1], self.work))
        url = self.broker.url(self.dead)
        arn = f"arn:aws:sqs:us-east-1:{url.split('/')[-2]}:{self.dead}"
        for queue, to in (self.dead, self.dead), (self.dead, url), (url, arn):
            self.assertIn("itself", self.refusal("redrive", queue, "--to", to))
        self.assertEqual(self.broker.take(self.dead, 1), letters([1], self.work))

    def test_a_namesake_in_another_account_is_not_taken_for_the_queue_itself(self):
        self.use(Sqs.served(self))
        other = f"{self.broker.url(self.dead).rsplit('/', 2)[0]}/999999999999/{self.dead}"
        _, err = self.start("redrive", self.dead, "--to", other, "--dry-run").communicate()
        self.assertNotIn("itself", err)

    def test_a_topic_may_have_the_queues_name(self):
        broker = Sqs(None, self.serve()["aws"])
        self.configure(broker.table)
        self.cli("publish", "news", "1")
        self.assertEqual(self.json("redrive", "news", "--to", "news", "--topic")["moved"], 1)

    def test_what_the_redrive_policy_moved_goes_back(self):
        self.use(Sqs.served(self))
        work = self.broker.limited_queue(self.dead, 1)
        self.broker.put(work, letters([7], None))
        for _ in range(2):
            self.broker.client.receive_message(QueueUrl=self.broker.url(work), VisibilityTimeout=0)
        self.assertEqual(self.redrive(), (1, {}))
        self.assert_holds(work, [7])

    def test_fifo_groups_keep_their_order_and_pass_content_deduplication(self):
        self.use(Sqs.served(self), fifo=True)
        url = self.broker.url(self.work)
        self.broker.client.send_message(QueueUrl=url, MessageBody="0", MessageGroupId="a")
        self.assert_holds(self.work, [0])
        for group in "abc":
            self.broker.put(self.dead, letters(range(25), self.work, group=group))
        self.assertEqual(self.redrive(), (75, {}))
        taken = self.broker.take(self.work, 75)
        for group in "abc":
            own = [each for each in taken if each[1]["group"] == group]
            self.assertEqual(bodies(own), list(range(25)))

    def test_a_fifo_dry_run_says_that_its_count_is_only_the_least(self):
        self.use(Sqs.served(self), fifo=True)
        self.broker.put(self.dead, letters(range(15), self.work, group="a"))
        out, _ = self.cli("redrive", self.dead, "--dry-run")
        self.assertIn("would move at least 10 messages", out)

    def test_a_group_that_a_killed_run_still_holds_is_explained(self):
        self.use(Sqs.served(self), fifo=True)
        self.broker.put(self.dead, letters(range(5), self.work, group="a"))
        self.broker.client.receive_message(QueueUrl=self.broker.url(self.dead))
        out, err = self.cli("redrive", self.dead)
        self.assertIn("4 left: not reached", out)
        self.assertIn("run the command again", err)

    def test_no_fifo_message_overtakes_one_that_stays(self):
        self.use(Sqs.served(self), fifo=True)
        small = self.broker.queue(fifo=True, MaximumMessageSize="1024")
        self.broker.put(
            self.dead,
            letters([1], self.work, group="skipped")
            + letters([2], None, group="skipped")
            + letters([3], self.work, group="skipped")
            + letters([4, "5" * 2000, 6], small, group="refused"),
        )
        self.assertEqual(self.redrive(code=1), (2, {"no_source": 1, "failed": 1, "held_back": 2}))
        self.assert_holds(self.work, [1])
        self.assert_holds(small, [4])
        self.assert_holds(self.dead, [2, 3, int("5" * 2000), 6])
