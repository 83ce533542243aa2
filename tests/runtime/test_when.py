"""Several handlers on one source, chosen by header."""

from dataclasses import dataclass
from enum import Enum

from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, jobs, on_both_kinds
from twisted_stream import App, ConfigError, Outcome
from twisted_stream.amqp import AmqpAddress
from twisted_stream.headers import DEAD_REASON


@dataclass
class Paid:
    cents: int


class Type(Enum):
    PAID = "paid"


def ignore(payload):
    pass


@on_both_kinds
class Dispatch(Kit):
    def send(self, kind, payload, **options):
        self.t.publish("jobs", payload, headers={"type": kind}, **options)

    def payloads(self, name):
        return [each.payload for each in self.t.deliveries(name)]

    def test_each_handler_gets_its_own_type_and_one_takes_the_rest(self):
        def paid(event: Paid): ...
        def job(event: Job): ...

        self.mount(paid, name="paid", when={"type": Type.PAID})
        self.mount(job, name="job", when={"type": {"job", 7}})
        self.mount(ignore, name="rest")
        t = self.start()
        for kind, payload in [("paid", Paid(1)), (b"job", Job(2)), (7, Job(3)), ("new", 4)]:
            self.send(kind, payload)
        t.publish("jobs", 5)
        found = [self.payloads(name) for name in ("paid", "job", "rest")]
        self.assertEqual(found, [[Paid(1)], [Job(2), Job(3)], [4, 5]])

    def test_every_header_must_match(self):
        self.mount(ignore, name="one", when={"type": "a", "version": 1}, dead_letter="dead")
        self.mount(ignore, name="two", when={"version": 2})
        t = self.start()
        for number, headers in enumerate(
            [{"type": "a", "version": "1"}, {"version": 2}, {"version": 1}]
        ):
            t.publish("jobs", number, headers=headers)
        self.assertEqual((self.payloads("two"), self.payloads("one")), ([1], [0, None]))
        [letter] = t.queued("dead")
        self.assertIn(
            "no handler's when= matches type=None, version=1", letter.headers[DEAD_REASON]
        )

    def test_an_unmatched_message_stays_where_there_is_no_dead_letter_queue(self):
        self.mount(ignore, when={"type": "a"})
        t = self.start()
        self.send("b", 1)
        t.advance(60)
        self.assertEqual((set(self.outcomes()), len(t.queued("jobs"))), ({"retry"}, 1))

    def test_the_cap_and_the_dead_letters_are_each_handlers_own(self):
        for name, cap in (("a", 2), ("b", 7)):
            self.mount(
                lambda _: Outcome.retry(),
                name=name,
                when={"type": name},
                max_attempts=cap,
                dead_letter=f"{name}-dead",
            )
        t = self.start()
        self.send("a", 1)
        self.send("b", 2)
        self.assertEqual((self.attempts("a"), self.attempts("b")), ([1, 2], [1, 2, 3, 4, 5, 6, 7]))
        self.assertEqual([t.queued(f"{name}-dead")[0].body for name in "ab"], [b"1", b"2"])

    def test_they_share_their_slots_and_a_keys_order(self):
        story = []

        async def work(number: int):
            story.append(number)
            await self.sleep(1)
            return Outcome.retry() if story == [0] else None

        for name in "ab":
            self.mount(work, name=name, when={"type": name}, ordered=True, concurrency=4)
        t = self.start()
        for number in range(4):
            self.send("ab"[number % 2], number, key="k")
        t.advance(6)
        self.assertEqual(story, [0, 0, 1, 2, 3])

    def test_a_batch_holds_one_handlers_messages(self):
        batches = []
        for name in "ab":
            self.mount(
                lambda batch, name=name: batches.append((name, batch)),
                name=name,
                when={"type": name},
                batch=4,
            )
        t = self.start(start=False)
        for number in range(12):
            self.send("ab"[number % 2], number)
        t.start()
        for name, batch in batches:
            self.assertEqual({"ab"[number % 2] for number in batch}, {name})
        self.assertEqual(sorted(n for _, batch in batches for n in batch), list(range(12)))
        self.assertGreater(max(len(batch) for _, batch in batches), 1)

    def test_a_pause_of_one_pauses_the_subscription(self):
        for name in "ab":
            self.mount(ignore, name=name, when={"type": name})
        t = self.start()
        t.service.pause("a")
        self.assertEqual(t.service.status().paused, ("a", "b"))


class MistakeTests(Kit, SynchronousTestCase):
    def refused(self, text, one, other, other_source="jobs"):
        self.app = App("shop")
        self.mount(ignore, name="one", **one)
        self.mount(ignore, other_source, name="other", **other)
        self.assertIn(text, str(self.assertRaises(ConfigError, self.start)))

    def test_two_handlers_with_no_when(self):
        self.refused("would split its messages", {}, {})

    def test_two_that_could_match_one_message(self):
        self.refused("could match both", {"when": {"type": {"a", "b"}}}, {"when": {"type": "b"}})
        self.refused("could match both", {"when": {"type": "a"}}, {"when": {"version": 1}})

    def test_what_they_must_agree_on(self):
        own = {"when": {"type": "a"}}
        self.refused("agree on concurrency", own, {"concurrency": 2})
        self.refused("agree on ordered", own, {"ordered": True})
        self.refused("agree on batch", own, {"batch": 2})
        self.refused("descriptor's options", own, {}, AmqpAddress.queue("jobs", credit=5))

    def test_a_when_of_the_wrong_shape(self):
        for when in ("paid", {}, {"type": []}, {"type": None}, {1: "a"}):
            error = self.assertRaises(ConfigError, self.mount, ignore, when=when)
            self.assertIn("must map header names", str(error))

    def test_handlers_of_an_unnamed_topic_each_get_everything(self):
        for name in "ab":
            self.mount(ignore, AmqpAddress.topic("news"), name=name)
        self.start().publish_all("news", jobs(2))
        self.assertEqual((len(self.attempts("a")), len(self.attempts("b"))), (2, 2))
