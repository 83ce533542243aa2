"""Following pointers into S3, on good days and bad."""

import gc
import gzip
import tracemalloc
from itertools import product

from tests.aws.large import BINARY, BUCKET, MIB, NEW, OLD, SIZE, LargeTestCase, large, pointer_to
from twisted_stream import AccessDenied, Context, Outcome
from twisted_stream.aws import SqsQueue
from twisted_stream.runtime.consume import window


class ReadingTests(LargeTestCase):
    def test_the_handler_gets_what_was_published(self):
        @self.app.subscriber("jobs")
        def read(body: bytes, ctx: Context) -> None:
            self.ran.append((body, ctx.message.body, set(ctx.message.headers)))

        self.start()
        self.publish("jobs", BINARY, headers={"tenant": "a"})
        self.advance(1)
        self.assertEqual(self.ran, [(BINARY, BINARY, {"tenant", "message-id"})])
        self.assertEqual((self.queued("jobs"), len(self.objects)), ([], 1))

    def test_old_and_new_names_are_read(self):
        self.reader()
        self.start()
        for kind, marker in product((OLD, NEW), (SIZE, "SQSLargePayloadSize")):
            self.point("jobs", "a b/é+?#%41", kind=kind, marker=marker)
        self.assertEqual(self.bodies_run(), ["a b/é+?#%41"] * 4)

    def test_a_pointer_takes_both_the_body_and_the_marker(self):
        self.reader()
        self.start()
        self.publish("jobs", pointer_to("a"))
        self.publish("jobs", "plain", headers={SIZE: 5})
        self.assertEqual(self.bodies_run(), [pointer_to("a")[:20], "plain"])

    def test_a_fetched_payload_is_unpacked(self):
        @self.app.subscriber("jobs")
        def read(text: str) -> None:
            self.ran.append(text)

        self.start()
        packed = gzip.compress(BINARY.hex().encode(), 1)
        self.publish("jobs", packed, headers={"content-encoding": "gzip"})
        self.assertEqual((self.ran, len(self.objects)), ([BINARY.hex()], 1))

    def test_payloads_are_freed_without_the_collector(self):
        self.reader()
        self.start()
        self.addCleanup(gc.enable)
        self.addCleanup(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        for _ in range(8):
            self.successResultOf(self.publish("jobs", large("a")))
            self.objects.clear()
        self.advance(1)
        self.assertEqual(len(self.ran), 8)
        self.assertLess(tracemalloc.get_traced_memory()[0], 4 * MIB)


class UndecodableTests(LargeTestCase):
    def assertDead(self, why, fetches=0, bucket=BUCKET):
        self.reader(dead_letter="dead")
        self.start(bucket=bucket)
        self.advance(1)
        [reason] = self.reasons()
        self.assertRegex(reason, f"^undecodable: .*{why}")
        self.assertEqual((self.ran, self.account.calls["GetObject"]), ([], fetches))

    def test_without_a_bucket(self):
        self.point("jobs", "a")
        self.assertDead("'payloads'; to read that, set payload_bucket", bucket=None)

    def test_another_bucket(self):
        self.point("jobs", "a", bucket="secrets")
        self.assertDead("'secrets', which is not in the broker's payload_bucket")

    def test_a_key_that_leads_out_of_the_bucket(self):
        self.point("jobs", "../secrets/a")
        self.assertDead("by a key that")

    def test_a_missing_object(self):
        self.point("jobs", "a")
        self.objects.clear()
        self.assertDead("not in S3 .NoSuchKey.: 's3://payloads/a'", fetches=1)

    def test_an_object_over_the_limit_whatever_is_declared(self):
        self.point("jobs", "a", bytes(64 * MIB + 1), size=10)
        self.assertDead("over 64 MiB", fetches=1)


class BoundTests(LargeTestCase):
    def setUp(self):
        super().setUp()
        self.patch(window, "MAX_BYTES", 300_000)

    def assertBounded(self, size, queue="jobs"):
        running, most = set(), []

        @self.app.subscriber(SqsQueue(queue, prefetch=20), concurrency=20)
        async def slow(body: str) -> None:
            running.add(body)
            most.append(len(running))
            await self.sleep(1)
            running.remove(body)

        for name in "abcdefghijklmnop":
            self.point(queue, name, large(name, 100_000).encode(), size=size)
        self.start()
        self.advance(20)
        self.assertEqual((len(most), max(most), self.queued(queue)), (16, 3, []))

    def test_payloads_wait_for_room(self):
        self.assertBounded(None)

    def test_a_size_that_is_understated_gains_no_room(self):
        self.assertBounded(1)

    def test_nor_does_it_in_an_order(self):
        self.assertBounded("none", "jobs.fifo")

    def test_room_that_a_dead_letter_frees_is_used(self):
        @self.app.subscriber(SqsQueue("jobs", prefetch=9), dead_letter="dead", concurrency=4)
        def drop(body: bytes) -> Outcome | None:
            return Outcome.drop() if len(body) > 9 else None

        self.start()
        self.fill("jobs", 20)
        for name in "abcd":
            self.objects[name] = bytes(400_000)
            self.publisher.publish("jobs", pointer_to(name), headers={SIZE: 400_000})
        self.advance(1)
        self.assertEqual(len(self.queued("dead")), 4)


class BadDayTests(LargeTestCase):
    def stuck(self, queue, *names, **options):
        """Start with the first of ``names`` in mid-fetch. One with a dash is an ordinary body."""
        self.reader(SqsQueue(queue, visibility=10), concurrency=8, **options)
        self.account.hold(names[0])
        self.service = self.start()
        self.send(queue, *(f"{key}-" for key in "stuvwxyz"))
        self.advance(1)
        self.ran.clear()
        self.service.pause("read")
        self.advance(21)
        for name in names:
            (self.send if "-" in name else self.point)(queue, name)
        self.service.resume("read")
        self.advance(1)
        self.assertEqual(len(self.account.held), 1)

    def test_without_an_order_others_pass_a_fetch(self):
        self.stuck("jobs", "a1", "a2", "a-3")
        self.assertEqual(sorted(self.bodies_run()), ["a-3", "a2"])

    def test_on_fifo_only_its_own_group_waits(self):
        self.stuck("jobs.fifo", "a1", "a2", "a-3", "b1", "b-2")
        self.assertEqual(self.bodies_run(), ["b1", "b-2"])
        self.account.answer()
        self.advance(1)
        self.assertEqual(self.bodies_run("a"), ["a1", "a2", "a-3"])

    def test_under_a_key_function_all_wait(self):
        self.stuck("jobs", "a1", "b-1", ordered=lambda body: body[:1])
        self.assertEqual(self.bodies_run(), [])
        self.account.answer()
        self.advance(1)
        self.assertEqual(self.bodies_run(), ["a1", "b-1"])

    def test_a_stop_aborts_the_fetch_and_hands_back_in_order(self):
        self.stuck("jobs.fifo", "a1", "a-2")
        stopped = self.service.stopService()
        self.advance(0)
        self.assertEqual(self.account.held, [])
        self.advance(21)
        self.successResultOf(stopped)
        self.account.answer()
        self.start()
        self.advance(1)
        self.assertEqual(self.bodies_run(), ["a1", "a-2"])

    def test_a_pause_aborts_the_fetch_and_hands_back(self):
        self.stuck("jobs", "a1")
        self.service.pause("read")
        self.advance(21)
        self.assertEqual((self.account.held, self.visibilities()[-1]), ([], 0))
        self.account.answer()
        self.service.resume("read")
        self.advance(1)
        self.assertEqual(self.bodies_run(), ["a1"])

    def test_a_pause_on_fifo_keeps_what_it_fetches_until_the_resume(self):
        self.stuck("jobs.fifo", "a1", "a-2")
        self.service.pause("read")
        self.account.answer()
        self.advance(30)
        self.assertEqual(self.ran, [])
        self.service.resume("read")
        self.advance(1)
        self.assertEqual([each[:2] for each in self.ran], [("a1", 1), ("a-2", 1)])

    def test_a_lost_lease_ends_its_own_fetch_and_no_other(self):
        self.stuck("jobs", "a1")
        self.account.hold("a1", "b1")
        self.point("jobs", "b1")
        self.account.fail_next_entry("ChangeMessageVisibility", "MessageNotInflight", True)
        self.advance(4.5)
        self.assertEqual([each.path for each in self.account.held], [b"/payloads/b1"])
        self.account.answer()
        self.advance(10)
        self.assertEqual([each[:2] for each in self.ran], [("b1", 1), ("a1", 2)])

    def test_a_lost_lease_on_fifo_gives_up_the_group(self):
        self.stuck("jobs.fifo", "a1", "a2", "a-3")
        self.account.fail_next_entry("ChangeMessageVisibility", "MessageNotInflight", True)
        self.advance(4.5)
        self.account.answer()
        self.advance(10)
        self.assertEqual(self.bodies_run(), ["a1", "a2", "a-3"])

    def test_an_outage_costs_no_attempt_and_shows_in_readiness(self):
        self.stuck("jobs", "a1", max_attempts=1, dead_letter="dead")
        self.advance(120)
        self.assertIn("payload cannot be fetched", self.service.status().subscribers["read"])
        self.account.answer()
        self.advance(20)
        self.assertEqual([each[:2] for each in self.ran], [("a1", 1)])
        self.assertTrue(self.service.status().ready)

    def test_a_body_that_is_cut_off_is_fetched_again(self):
        self.stuck("jobs", "a1")
        self.account.holds = lambda request: False
        [request] = self.account.held
        request.setHeader("content-length", "2")
        request.write(b"a")
        request.loseConnection()
        self.advance(1)
        self.assertEqual([each[:2] for each in self.ran], [("a1", 1)])

    def test_a_slow_body_is_not_a_stalled_one(self):
        self.objects["abcdef"] = b""
        self.stuck("jobs", "abcdef")
        [request] = self.account.held
        for letter in b"abcdef":
            request.write(bytes([letter]))
            self.advance(10)
        request.finish()
        self.advance(0)
        self.assertEqual((self.bodies_run(), self.account.calls["GetObject"]), (["abcdef"], 0))

    def test_a_body_of_no_stated_length_is_cut_at_its_room(self):
        self.stuck("jobs", "a1")
        self.account.holds = lambda request: False
        self.account.held[0].write(b"more than two")
        self.advance(1)
        self.assertEqual((self.bodies_run(), self.account.held), (["a1"], []))

    def test_a_denial_is_a_failed_attempt(self):
        self.reader(max_attempts=2, dead_letter="dead")
        self.start()
        self.account.deny(BUCKET, "GetObject")
        self.point("jobs", "a1")
        self.advance(30)
        self.assertEqual(self.queued("dead"), [pointer_to("a1")])
        self.assertIn("AccessDenied", self.reasons()[0])
        self.assertEqual(len(self.flushLoggedErrors(AccessDenied)), 2)

    def test_a_denial_on_fifo_holds_the_group_until_it_ends(self):
        self.reader("jobs.fifo")
        self.start()
        self.account.deny(BUCKET, "GetObject")
        self.point("jobs.fifo", "a1")
        self.send("jobs.fifo", "a2")
        self.advance(60)
        self.account.allow(BUCKET, "GetObject")
        self.advance(20)
        self.assertEqual(self.bodies_run(), ["a1", "a2"])
