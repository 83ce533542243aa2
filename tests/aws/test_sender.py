from decimal import Decimal

from twisted.internet.defer import Deferred, gatherResults

from tests.aws.scripted import ScriptedCase, answer, refuse, say_nothing
from twisted_stream import AccessDenied, App, NotFound, PublishTimeout, Refused, Unavailable
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.aws.limits import DEFAULT_SNS_BYTES, MAX_SQS_BYTES
from twisted_stream.embedded.aws import Account
from twisted_stream.embedded.memory import MemoryEndpoint

SEND = "SendMessageBatch"
FIFO = "orders.fifo"
NEWS = SnsTopic("news")
TEN = {f"h{number}": "x" for number in range(10)}


class SenderCase(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.account.declare_queue("orders")
        self.account.declare_queue(FIFO)
        self.account.declare_topic("news")
        self.finish(self.start())
        self.publish = self.service.publish

    def publish_all(self, destination, bodies, **options):
        return gatherResults([self.publish(destination, body, **options) for body in bodies])

    def bodies(self, name):
        return [message["Body"] for message in self.account.published(name)]

    def attributes(self, name="orders"):
        return self.account.published(name)[-1]["MessageAttributes"]


class BatchingTests(SenderCase):
    def test_quiet_service_pays_no_linger(self):
        for _ in range(3):
            self.finish(self.publish("orders", "a"), within=0)
        self.assertEqual(self.account.calls[SEND], 3)

    def test_publishes_of_one_turn_share_a_call(self):
        self.finish(self.publish_all("orders", "abc"))
        self.assertEqual((self.account.calls[SEND], self.bodies("orders")), (1, list("abc")))

    def test_concurrent_publishers_fill_their_batches(self):
        async def publisher():
            for _ in range(20):
                await self.publish("orders", "a")

        self.front.latency = 0.02
        publishers = [Deferred.fromCoroutine(publisher()) for _ in range(57)]
        self.finish(gatherResults(publishers), within=1)
        self.assertLessEqual(self.account.calls[SEND] / (57 * 20), 0.11)

    def test_large_messages_are_spread_over_calls(self):
        for destination, limit in [(SqsQueue("orders"), MAX_SQS_BYTES), (NEWS, DEFAULT_SNS_BYTES)]:
            self.finish(self.publish_all(destination, ["x" * int(limit * 0.6)] * 10), within=1)
            self.assertEqual(len(self.bodies(destination.name)), 10)
        self.assertEqual((self.account.calls[SEND], self.account.calls["PublishBatch"]), (10, 10))


class FailureTests(SenderCase):
    def test_entry_that_fails_inside_a_200_is_retried(self):
        for destination, operation in [(SqsQueue("orders"), SEND), (NEWS, "PublishBatch")]:
            self.account.fail_next_entry(operation)
            first, second = self.publish(destination, "a"), self.publish(destination, "b")
            self.finish(second)
            self.assertNoResult(first)
            self.finish(first, within=1)
            self.assertEqual(self.bodies(destination.name), ["b", "a"])

    def test_entry_that_is_refused_inside_a_200_fails_alone(self):
        self.account.fail_next_entry(SEND, "InvalidMessageContents", sender_fault=True)
        first, second = self.publish("orders", "a"), self.publish("orders", "b")
        self.assertEqual(self.failure(first, Refused).code, "InvalidMessageContents")
        self.finish(second)

    def test_publish_outlasts_an_outage(self):
        for _ in ("before the queue is found", "after"):
            self.endpoint.refuse = True
            self.endpoint.cut()
            sent = self.publish("orders", "a", timeout=600)
            self.advance(500)
            self.endpoint.refuse = False
            self.finish(sent, within=20)
        self.assertEqual(self.bodies("orders"), ["a", "a"])

    def test_message_that_timed_out_is_not_sent_later(self):
        for _ in ("before the queue is found", "after"):
            self.front.always = refuse("InternalError", status=500)
            self.failure(self.publish("orders", "late"), PublishTimeout, within=31)
            self.front.always = None
            self.finish(self.publish("orders", "a"), within=60)
        self.assertEqual(self.bodies("orders"), ["a", "a"])

    def test_missing_queue_fails_the_publish_until_it_exists(self):
        self.failure(self.publish("later", "a"), NotFound)
        self.account.declare_queue("later")
        self.finish(self.publish("later", "b"))

    def test_deleted_queue_is_looked_up_again(self):
        self.account.fail_next(SEND, "QueueDoesNotExist")
        self.failure(self.publish("orders", "a"), NotFound)
        self.finish(self.publish("orders", "b"))
        self.assertEqual(self.account.calls["GetQueueUrl"], 2)

    def test_declared_destination_that_is_missing_is_fatal(self):
        for destination in (SqsQueue("nope"), SnsTopic("nope")):
            app = App("a")
            app.publishes(destination, str)
            self.assertIn('"nope"', str(self.failure(self.start(app), NotFound)))

    def test_first_topic_of_an_account_is_found_by_name(self):
        self.account = Account(self.clock, record=True)
        self.endpoint = MemoryEndpoint(self.account.site(), self.clock)
        self.finish(self.start())
        self.finish(self.service.publish(SnsTopic("first"), "a"))
        self.assertEqual(self.bodies("first"), ["a"])

    def test_bad_credentials_are_fatal_even_for_a_queue_given_by_url(self):
        self.front.always = refuse("InvalidClientTokenId", status=403)
        app = App("a")
        app.publishes(SqsQueue("http://aws.test/000000000000/orders"), str)
        self.failure(self.start(app), AccessDenied)

    def test_stop_with_publishes_unanswered_leaves_nothing_behind(self):
        self.finish(self.publish("orders", "a"))
        self.front.always = say_nothing
        unanswered = [self.publish(name, "a", key="k", timeout=600) for name in ("orders", FIFO)]
        self.finish(self.service.stopService(), within=26)
        for publish in unanswered:
            self.failureResultOf(publish)
        self.assertEqual((self.front.connections, self.clock.getDelayedCalls()), (0, []))


class LimitTests(SenderCase):
    def test_mistakes_are_refused_locally_and_by_name(self):
        for destination, options, named in [
            ("orders", {"headers": TEN | {"extra": "x"}}, "no room for extra"),
            ("orders", {"headers": TEN, "key": "k"}, "no room for partition-key"),
            ("orders", {"headers": {"AWS.x": "x"}}, "'AWS.x'"),
            ("orders", {"headers": {"blank": ""}}, "'blank' is empty"),
            ("orders", {"headers": {"nul": "\0"}}, "'nul'"),
            ("orders", {"headers": {"odd": None}}, "'odd' is of type NoneType"),
            ("orders", {"headers": {"nan": float("nan")}}, "'nan'"),
            ("orders", {"headers": {"long": 10**38 + 1}}, "'long'"),
            ("orders", {"headers": {"ruststream-payload-encoding": "base64"}}, "reserved"),
            ("orders", {"dedup_id": "d"}, "dedup_id needs a FIFO"),
            ("orders", {"priority": 0}, "priority cannot be honoured"),
            ("orders", {"ttl": 5}, "ttl cannot be honoured"),
            (NEWS, {"subject": "s"}, "subject cannot be honoured"),
            ("orders", {"delay": 901}, "900"),
            (NEWS, {"delay": 1}, "SNS cannot delay"),
            (FIFO, {}, "needs key="),
            (FIFO, {"key": "two words"}, "key='two words'"),
            (FIFO, {"key": "k", "dedup_id": "d" * 129}, "dedup_id="),
            (FIFO, {"key": "k", "delay": 1}, "cannot delay"),
        ]:
            error = self.failureResultOf(self.publish(destination, "a", **options), Refused).value
            self.assertIn(named, str(error))
        self.assertEqual(self.front.seen, [])

    def test_content_type_yields_to_ten_headers(self):
        self.finish(self.publish("orders", {}))
        self.assertEqual(list(self.attributes()), ["content-type", "message-id"])
        self.finish(self.publish("orders", {}, headers=TEN))
        self.assertEqual(self.attributes().keys(), TEN.keys())

    def test_optional_headers_go_before_content_type_and_after_the_users(self):
        async def trace(publication, call_next):
            publication.optional_headers = {"traceparent": "p", "tracestate": "s"}
            await call_next(publication)

        self.finish(self.start(App("a", publish_middleware=[trace])))
        for count, added in [(10, []), (9, ["traceparent"]), (8, ["traceparent", "tracestate"])]:
            headers = dict(list(TEN.items())[:count])
            self.finish(self.service.publish("orders", {}, headers=headers))
            self.assertEqual(set(self.attributes()), {*headers, *added})

    def test_the_queues_own_size_limit_is_exact(self):
        self.account.declare_queue("small", {"MaximumMessageSize": 1024})
        over, exact = self.publish("small", "é" * 512 + "x"), self.publish("small", "é" * 512)
        self.assertIn("1025 bytes", str(self.failure(over, Refused)))
        self.finish(exact)
        self.assertEqual(self.attributes("small"), {})

    def test_header_types(self):
        headers = {"s": "é", "b": b"\0", "i": -7, "f": 0.1, "d": Decimal("1.25"), "t": True}
        for destination in (SqsQueue("orders"), NEWS):
            self.finish(self.publish(destination, b"x", headers=headers, key="k"))
            sent = {
                k: tuple(sorted(v.values())) for k, v in self.attributes(destination.name).items()
            }
            sent.pop("content-type", None)
            del sent["message-id"]
            self.assertEqual(
                sent,
                {
                    "s": ("String", "é"),
                    "b": ("AA==", "Binary"),
                    "i": ("-7", "Number"),
                    "f": ("0.1", "Number"),
                    "d": ("1.25", "Number"),
                    "t": ("String", "true"),
                    "partition-key": ("String", "k"),
                },
            )

    def test_delay_is_never_shortened(self):
        self.finish(self.publish("orders", "a", delay=1.2))
        self.assertEqual(self.front.calls(SEND)[0].entries[0]["DelaySeconds"], 2)


class FifoTests(SenderCase):
    def test_equal_bodies_are_distinct_messages_unless_given_one_id(self):
        self.finish(self.publish_all(FIFO, "aa", key="k"))
        self.finish(self.publish_all(FIFO, "bb", key="k", dedup_id="once"))
        self.assertEqual(self.bodies(FIFO), list("aab"))

    def test_content_based_deduplication_is_respected(self):
        self.account.declare_queue(FIFO, {"ContentBasedDeduplication": "true"})
        self.finish(self.publish_all(FIFO, "aab", key="k"))
        self.assertEqual(self.bodies(FIFO), list("ab"))

    def test_publisher_that_may_not_read_attributes_finds_out_how_to_deduplicate(self):
        self.account.declare_queue("content.fifo", {"ContentBasedDeduplication": "true"})
        topic = SnsTopic(self.account.declare_topic("news.fifo"))
        self.account.deny("news.fifo", "GetTopicAttributes")
        for name in (FIFO, "content.fifo"):
            self.account.deny(name, "GetQueueAttributes")
        for destination in (FIFO, "content.fifo", topic):
            self.finish(self.publish_all(destination, "aabcdefghijk", key="k"), within=1)
        bodies = ["".join(self.bodies(name)) for name in (FIFO, "content.fifo", "news.fifo")]
        self.assertEqual(bodies, ["aabcdefghijk", "abcdefghijk", "aabcdefghijk"])

    def test_resend_keeps_its_deduplication_id(self):
        self.front.next(SEND, *[self.front.lose_answer] * 3)
        self.finish(self.publish(FIFO, "a", key="k"), within=5)
        self.assertEqual((self.account.calls[SEND], self.bodies(FIFO)), (4, ["a"]))

    def test_group_keeps_its_order_through_an_outage_while_others_pass(self):
        down = refuse("InternalError", status=500)
        self.front.always = lambda seen: down(seen) if b'GroupId":"a"' in seen.body else None
        ordered = self.publish_all(FIFO, map(str, range(35)), key="a")
        self.finish(self.publish(FIFO, "other", key="b"), within=0.3)
        self.front.always = None
        self.finish(ordered, within=5)
        self.assertEqual(self.bodies(FIFO), ["other", *map(str, range(35))])

    def test_overtaken_entry_fails_instead_of_being_resent(self):
        self.account.fail_next_entry(SEND)
        first, second = self.publish(FIFO, "a", key="k"), self.publish(FIFO, "b", key="k")
        self.failure(first, Unavailable)
        self.finish(second, within=5)
        self.assertEqual(self.bodies(FIFO), ["b"])

    def test_entries_that_all_failed_are_resent_in_order(self):
        failed = [{"Id": name, "Code": "InternalError", "SenderFault": False} for name in "01"]
        self.front.next(SEND, answer({"Failed": failed}))
        self.finish(self.publish_all(FIFO, "ab", key="k"), within=1)
        self.assertEqual(self.bodies(FIFO), ["a", "b"])
