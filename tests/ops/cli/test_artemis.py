"""The commands on real Artemis, which makes what is missing and accepts what it routes nowhere."""

import struct

from proton import Message

from tests.ops.cli.harness import CommandTestCase, until
from tests.support.artemis import (
    LATEST,
    NO_DEAD_LETTERS,
    OLDEST,
    PAGING,
    RIGHTS,
    STREAM_MESSAGE,
    artemis,
)

ALL_BUT_MANAGE = [right for right in RIGHTS if right != "manage"]


class Case(CommandTestCase):
    version = LATEST

    def setUp(self):
        self.artemis = artemis(self.version)
        self.use()

    def use(self, app="", url=None):
        self.configure(f'[brokers.main]\nkind = "amqp"\nurl = "{url or self.artemis.url}"\n', app)

    def subscription(self, topic):
        name = self.artemis.name(self, "subscription")
        self.artemis.declare(f"{name}:global", topic, multicast=True)
        return f"{name}:global"

    def depths(self, *queues):
        return [self.artemis.depth(queue) for queue in queues]


class RedriveChecks:
    def fill(self, settings, operation):
        """One AMQP and one CORE message die in a queue, and in one of a topic's subscriptions."""
        queue, topic = self.artemis.queue(self, **settings), self.artemis.topic(self, **settings)
        sibling = self.artemis.name(self)
        own, other = self.subscription(topic), self.subscription(topic)
        self.artemis.send(queue, ["amqp"])
        self.artemis.send(topic, ["amqp"], multicast=True)
        for each in (queue, own):
            self.artemis.send_core(each, b"core")
            self.artemis.manage(f"queue.{each}", operation, "")
        self.artemis.declare(sibling, queue)
        self.artemis.manage(f"queue.{other}", "removeAllMessages")
        return queue, own, sibling, other

    def assert_each_returns(self, setting, operation):
        dead = self.artemis.queue(self)
        queues = self.fill({setting: dead}, operation)
        until(lambda: self.depths(dead) == [4])
        self.assertEqual(self.json("redrive", dead)["moved"], 4)
        self.assertEqual(self.depths(dead, *queues), [0, 2, 2, 0, 0])
        for queue in queues[:2]:
            messages = self.artemis.receive(queue, 2)
            self.assertEqual(sorted(each.body for each in messages), [b"amqp", b"core"])
            names = [
                n for m in messages for noted in (m.annotations, m.properties) for n in noted or ()
            ]
            self.assertEqual([name for name in names if "ORIG" in name or "EXPIRY" in name], [])

    def test_dead_letter_returns_to_its_own_queue_whichever_protocol_sent_it(self):
        self.assert_each_returns("deadLetterAddress", "sendMessagesToDeadLetterAddress")

    def test_expired_message_returns_to_its_own_queue(self):
        self.assert_each_returns("expiryAddress", "expireMessages")

    def test_multicast_queue_as_the_destination_gets_the_messages(self):
        dead, topic = self.artemis.queue(self), self.artemis.topic(self)
        own, other = self.subscription(topic), self.subscription(topic)
        self.artemis.send(dead, ["a", "b"])
        self.cli("redrive", dead, "--to", f"{topic}::{own}")
        self.cli("publish", f"{topic}::{own}", "1")
        self.assertEqual(self.depths(dead, own, other), [0, 3, 0])


class OldestTests(RedriveChecks, Case):
    version = OLDEST


class RedriveTests(RedriveChecks, Case):
    def test_dead_letter_of_a_wildcard_subscription_returns_to_it_alone(self):
        dead, root = self.artemis.queue(self), self.artemis.name(self)
        self.artemis.configure(self, f"{root}.#", deadLetterAddress=dead)
        for name in (f"{root}.*", f"{root}.eu"):
            self.addCleanup(self.artemis.delete, name)
        own, other = self.subscription(f"{root}.*"), self.subscription(f"{root}.*")
        self.artemis.send(f"{root}.eu", ["a"], multicast=True)
        self.artemis.manage(f"queue.{own}", "sendMessagesToDeadLetterAddress", "")
        self.cli("redrive", dead)
        self.assertEqual(self.depths(dead, own, other), [0, 1, 1])

    def test_topic_s_name_does_not_drain_a_wildcard_s_subscription(self):
        queue, root = self.artemis.queue(self), self.artemis.name(self)
        for name in (f"{root}.*", f"{root}.eu"):
            self.addCleanup(self.artemis.delete, name)
        own = self.subscription(f"{root}.*")
        self.artemis.send(f"{root}.eu", ["a"], multicast=True)
        self.assertIn("multicast", self.refusal("redrive", f"{root}.eu", "--to", queue, code=1))
        self.assertEqual(self.depths(own), [1])

    def test_dead_letter_whose_queue_is_gone_stays(self):
        dead = self.artemis.queue(self)
        own = self.subscription(self.artemis.topic(self, deadLetterAddress=dead))
        self.artemis.send_core(own, b"a")
        self.artemis.manage(f"queue.{own}", "sendMessagesToDeadLetterAddress", "")
        self.artemis.delete(own)
        self.assertIn("does not exist", self.cli("redrive", dead, code=1)[1])
        self.assertEqual(self.depths(dead), [1])

    def test_topic_with_no_subscription_is_no_destination(self):
        dead, topic = self.artemis.queue(self), self.artemis.topic(self)
        self.artemis.send(dead, ["a"])
        error = self.refusal("redrive", dead, "--to", topic, "--topic", code=1)
        self.assertIn("no subscription", error)
        self.assertEqual(self.depths(dead), [1])

    def test_queue_with_a_filter_takes_only_what_came_from_it(self):
        dead = self.artemis.queue(self)
        picky = self.artemis.name(self, deadLetterAddress=dead)
        self.artemis.declare(picky, filter_string="region = 'eu'")
        self.artemis.send(picky, [Message("own", properties={"region": "eu"})])
        self.artemis.manage(f"queue.{picky}", "sendMessagesToDeadLetterAddress", "")
        self.artemis.send(dead, ["stranger"])
        self.assertIn("has a filter", self.refusal("redrive", dead, "--to", picky, code=1))
        self.cli("redrive", dead, code=1)
        self.assertEqual(self.depths(dead, picky), [1, 1])

    def test_dead_letter_does_not_replace_a_newer_value(self):
        dead = self.artemis.queue(self)
        prices = self.artemis.name(self, deadLetterAddress=dead)
        self.artemis.declare(prices, last_value_key="sku")
        self.artemis.send(prices, [Message("old", properties={"sku": "lamp"})])
        self.artemis.manage(f"queue.{prices}", "sendMessagesToDeadLetterAddress", "")
        self.artemis.send(prices, [Message("new", properties={"sku": "lamp"})])
        self.assertIn("last-value-key", self.cli("redrive", dead, code=1)[1])
        self.assertEqual([each.body for each in self.artemis.receive(prices)], ["new"])

    def test_queue_is_itself_under_its_qualified_name(self):
        dead = self.artemis.queue(self)
        self.assertIn("itself", self.refusal("redrive", dead, "--to", f"{dead}::{dead}"))

    def test_ruststream_s_dead_letter_starts_with_a_fresh_count(self):
        dead, queue = self.artemis.queue(self), self.artemis.queue(self)
        counts = [{"x-ruststream-retry-count": count, "own": "kept"} for count in ("5", b"5")]
        self.artemis.send(dead, [Message("a", properties=each) for each in counts])
        self.cli("redrive", dead, "--to", queue)
        arrived = [each.properties for each in self.artemis.receive(queue, 2)]
        self.assertEqual(arrived, [{"own": "kept"}] * 2)

    def test_search_of_a_paged_queue_says_how_many_it_did_not_see(self):
        dead, queue = self.artemis.queue(self, **PAGING), self.artemis.queue(self)
        self.artemis.send(dead, [*(["x" * 1000] * 599), "wanted"])
        out, err = self.cli("redrive", dead, "--to", queue, "--match", "wanted", code=1)
        self.assertRegex(out, r"\d+ left: not reached")
        self.assertRegex(err, r"\d+ messages not seen.*max-read-page-bytes")
        self.assertEqual(self.depths(dead), [600])


class PeekTests(Case):
    def test_redelivery_delay_hides_nothing_from_the_next_look(self):
        queue = self.artemis.queue(self, redeliveryDelay=60_000)
        self.artemis.send(queue, list("abc"))
        for _ in range(2):
            seen = [(m["body"], m["metadata"]["delivery_count"]) for m in self.peeked(queue)]
            self.assertEqual(seen, [("a", 0), ("b", 0), ("c", 0)])

    def test_message_that_artemis_cannot_convert_is_reported(self):
        dead = self.artemis.name(self)
        self.artemis.configure(self, dead, deadLetterAddress=dead)
        self.artemis.declare(dead)
        queue = self.artemis.queue(self, deadLetterAddress=dead)
        self.artemis.send_core(queue, struct.pack(">bi2s", 4, 2, b"ab"), STREAM_MESSAGE)
        for name in (queue, dead):
            self.assertRegex(self.cli("peek", name)[1], "1 message not seen.*cannot convert")
            self.assertEqual(self.depths(queue, dead), [0, 1])

    def test_multicast_queue_goes_by_its_own_name_or_its_qualified_one(self):
        topic = self.artemis.topic(self)
        own = self.subscription(topic)
        self.artemis.send(topic, ["a"], multicast=True)
        for name in (own, f"{topic}::{own}"):
            self.assertEqual([each["body"] for each in self.peeked(name)], ["a"])
        self.assertNotIn(own, self.artemis.addresses())

    def test_queue_that_has_all_its_consumers_is_refused(self):
        queue = self.artemis.name(self)
        self.artemis.declare(queue, max_consumers=1)
        with self.artemis.connect() as connection:
            _reader = connection.create_receiver(queue)
            self.assertIn("Maximum Consumer Limit", self.refusal("peek", queue, code=1))


class MisspellingTests(Case):
    def test_no_command_creates_a_queue(self):
        dead, wrong = self.artemis.queue(self), self.artemis.name(self)
        self.artemis.send(dead, ["a"])
        self.use(f'handler("h", "{wrong}")')
        for command in (
            ["peek", wrong],
            ["redrive", wrong],
            ["redrive", dead, "--to", wrong],
            ["redrive", dead, "--to", f"{dead}::{wrong}", "--dry-run"],
            ["publish", wrong, "1"],
            ["check"],
        ):
            self.assertIn("does not exist", "".join(self.cli(*command, code=1)), command)
        self.assertNotIn(wrong, [*self.artemis.queues(), *self.artemis.addresses()])
        self.assertEqual(self.depths(dead), [1])

    def test_user_who_may_not_ask_is_warned(self):
        queue = self.artemis.queue(self)
        self.use(f'handler("h", "{queue}")', self.artemis.user(*ALL_BUT_MANAGE).url)
        self.assertIn("a misspelt name", self.cli("peek", queue)[1])
        self.assertRegex(self.cli("check")[0], "note .*a misspelt name")


class CheckTests(Case):
    def findings(self, app, code=0):
        self.use(app)
        return [each["detail"] for each in self.json("check", code=code)["findings"]]

    def test_each_setting_that_discards_is_reported(self):
        name, queue = self.artemis.name, self.artemis.queue
        purged, ring = name(self), name(self)
        self.artemis.declare(purged, purge_on_no_consumers=True)
        self.artemis.declare(ring, ring_size=5)
        sources = {
            "no dead-letter address": queue(self, **NO_DEAD_LETTERS),
            "has no queue": queue(self, deadLetterAddress=name(self)),
            "drops new messages": queue(self, addressFullMessagePolicy="DROP"),
            "set expiry-address": queue(self, expiryDelay=1000, expiryAddress=""),
            "purge-on-no-consumers": purged,
            "ring-size": ring,
        }
        found = self.findings("".join(f'handler("{q}", "{q}")\n' for q in sources.values()))
        self.assertEqual([w for w in sources if sum(w in each for each in found) != 1], [])

    def test_destination_that_discards_is_reported(self):
        queue, disabled = self.artemis.queue(self), self.artemis.name(self)
        dropping = self.artemis.queue(self, addressFullMessagePolicy="DROP")
        self.artemis.declare(disabled, enabled=False)
        app = f'handler("h", "{queue}", dead_letter="{dropping}", reply_to="{disabled}")'
        found = "\n".join(self.findings(app))
        self.assertIn(f'"{dropping}" drops new messages', found)
        self.assertIn("is disabled", found)

    def test_safe_app_has_no_remark_and_nothing_is_created(self):
        queue, new = self.artemis.queue(self), self.artemis.name(self)
        app = f'handler("h", "{queue}", dead_letter=AmqpAddress.queue("{new}", create=True))'
        self.assertEqual(self.findings(app)[1:], ["", "will be created"])
        self.assertNotIn(new, self.artemis.addresses())

    def test_topic_that_would_discard_or_lose_its_subscription_is_reported(self):
        topic = self.artemis.topic(self, **NO_DEAD_LETTERS)
        taken = self.subscription(self.artemis.topic(self)).removesuffix(":global")
        app = f'handler("a", AmqpAddress.topic("{topic}", subscription="{taken}"))\n'
        found = "\n".join(self.findings(f'{app}handler("b", AmqpAddress.topic("{topic}"))', 1))
        self.assertIn("Artemis would delete it", found)
        self.assertIn("no dead-letter address", found)
