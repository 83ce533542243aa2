"""What each broker's sources can do, and where their copies go."""

import math

from proton import Message, byte, symbol

from tests.amqp.cases import ArtemisCase, EmbeddedCase, RabbitCase
from tests.support.artemis import NO_DEAD_LETTERS, OLDEST
from twisted_stream import DISCARD, ConfigError, Outcome
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.headers import DEAD_SOURCE
from twisted_stream.ops.cli.reader import Abstainer


class Routes:
    async def facts(self, source, broker=None):
        service = await self.start(None, broker)
        subscription = service.brokers["main"].subscribe(source, Abstainer())
        try:
            return await subscription.open()
        finally:
            await subscription.close()
            await service.stopService()


class SubscriptionChecks(Routes):
    async def test_scheduled_copy_reaches_its_subscription_alone(self):
        topic = self.topic_name()
        own, other = (AmqpAddress.topic(topic, subscription=f"{topic}-{n}") for n in "ab")
        target = (await self.facts(own)).copy_target
        probes = [await self.consume(source) for source in (own, other)]
        began = self.reactor.seconds()
        await probes[0].service.publish(target, "a", delay=0.3)
        await self.called(probes[0], 1)
        await self.sleep(self.quiet)
        self.assertEqual([probe.payloads for probe in probes], [["a"], []])
        self.assertGreater(probes[0].calls[0].at - began, 0.29)

    async def test_dead_letter_names_a_queue_that_leads_back_to_its_subscription(self):
        topic, dead = self.topic_name(), self.make_queue()
        source = AmqpAddress.topic(topic, subscription=f"{topic}-a")
        probe = await self.consume(source, lambda *_: Outcome.drop(), dead_letter=dead)
        await probe.service.publish(source, "a")
        [letter] = await self.take(dead, 1)
        await probe.service.publish(letter.message.headers[DEAD_SOURCE], "b")
        await self.called(probe, 2)
        self.assertEqual(probe.payloads, ["a", "b"])

    async def test_subscription_that_ends_with_its_link_has_no_route(self):
        facts = await self.facts(AmqpAddress.topic(self.topic_name()))
        self.assertEqual((facts.copy_target, facts.copy_delay), (None, 0))


class EmbeddedTests(SubscriptionChecks, EmbeddedCase):
    def topic_name(self):
        return "news"


class ArtemisChecks(SubscriptionChecks):
    def topic_name(self):
        return self.artemis.topic(self)

    def lasting_queues(self):
        # The others are the temporary ones that management answers to.
        return {name for name in self.artemis.queues() if name.count("-") != 4}

    async def assert_copy_reaches(self, source, queue, broker=None):
        """And that finding the route has made no queue."""
        before = self.lasting_queues()
        facts = await self.facts(source, broker)
        await self.send(facts.copy_target, "a")
        self.assertEqual(self.artemis.depth(queue), 1)
        self.assertEqual(self.lasting_queues(), before)

    async def test_facts_of_a_queue(self):
        queue = self.make_queue()
        facts = await self.facts(queue)
        self.assertEqual((facts.copy_target.name, facts.copy_delay), (queue.name, math.inf))
        self.assertEqual((facts.delivery_limit, facts.risks), (None, ()))
        self.assertTrue(facts.counts_retries and facts.keeps_rejected and facts.release_reorders)

    async def test_missing_dead_letter_address_is_a_risk(self):
        [risk] = (await self.facts(self.make_queue(NO_DEAD_LETTERS))).risks
        self.assertIn("dead-letter-address", risk)

    async def test_copy_passes_over_the_other_queues_of_its_address(self):
        queue, sibling = self.make_queue(), self.artemis.name(self)
        self.artemis.declare(sibling, queue.name)
        await self.send((await self.facts(queue)).copy_target, "a", "b")
        self.assertEqual((self.depth(queue), self.artemis.depth(sibling)), (2, 0))

    async def test_copy_reaches_a_queue_on_another_address(self):
        queue, address = self.artemis.name(self), self.artemis.name(self)
        self.artemis.declare(queue, address)
        await self.assert_copy_reaches(AmqpAddress.queue(queue), queue)

    async def test_copy_reaches_an_address_s_only_queue_of_another_name(self):
        queue, address = self.artemis.name(self), self.artemis.name(self)
        self.artemis.declare(queue, address)
        await self.assert_copy_reaches(AmqpAddress.queue(address), queue)

    async def test_copy_reaches_a_qualified_queue_of_either_kind_with_no_right_to_manage(self):
        url = self.artemis.user("send", "consume").url
        for multicast in (False, True):
            queue, address = self.artemis.name(self), self.artemis.name(self)
            self.artemis.declare(queue, address, multicast=multicast)
            source = AmqpAddress.queue(f"{address}::{queue}")
            await self.assert_copy_reaches(source, queue, AmqpBroker(url))

    async def test_bare_name_has_no_route_without_the_right_to_manage(self):
        for more in ((), ("createNonDurableQueue", "createAddress", "createDurableQueue")):
            url = self.artemis.user("send", "consume", *more).url
            self.events.clear()
            self.assertIsNone((await self.facts(self.make_queue(), AmqpBroker(url))).copy_target)
            self.assertIn("ADDRESS::QUEUE", self.log)

    async def test_wildcard_subscription_has_no_route(self):
        name = self.artemis.name(self)
        self.addCleanup(self.artemis.delete, f"{name}.*")
        facts = await self.facts(AmqpAddress.topic(f"{name}.*", subscription=name))
        self.assertIsNone(facts.copy_target)

    async def test_queue_whose_filter_a_copy_could_fail_has_no_route(self):
        name = self.artemis.name(self)
        self.artemis.declare(name, filter_string="AMQDurable = 'NON_DURABLE'")
        self.assertIsNone((await self.facts(AmqpAddress.queue(name))).copy_target)

    async def test_dead_letter_of_a_jms_topic_message_arrives(self):
        topic, dead = self.topic_name(), self.make_queue()
        source = AmqpAddress.topic(topic, subscription=topic)
        await self.consume(source, lambda *_: Outcome.drop(), dead_letter=dead)
        marks = {"x-opt-jms-dest": byte(1), "x-opt-routing-type": byte(0)}
        messages = [Message("a", annotations={symbol(k): v}) for k, v in marks.items()]
        self.artemis.send(topic, messages, multicast=True)
        await self.until(lambda: self.depth(dead) == 2)


class LatestArtemisTests(ArtemisChecks, ArtemisCase):
    pass


class OldestArtemisTests(ArtemisChecks, ArtemisCase):
    artemis_version = OLDEST


SAFE = {
    "x-dead-letter-exchange": "",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


class RabbitFactsTests(Routes, RabbitCase):
    async def test_limit_is_the_stricter_of_the_argument_and_the_stated_policy(self):
        cases = [(None, None, 20), (-1, None, None), (None, -1, None), (5, -1, 5), (-1, 7, 7)]
        for argument, policy, limit in [*cases, (None, 50, 50), (5, 3, 3)]:
            arguments = {} if argument is None else {"x-delivery-limit": argument}
            queue = self.make_queue("quorum", arguments, delivery_limit=policy)
            self.assertEqual((await self.facts(queue)).delivery_limit, limit, (argument, policy))

    def test_stated_limit_is_checked(self):
        self.assertRaises(ConfigError, AmqpAddress.queue, "a", delivery_limit=-2)

    async def test_rejected_messages_are_kept_where_an_exchange_shows(self):
        for kind in ("classic", "quorum"):
            for arguments in ({}, {"x-dead-letter-exchange": ""}):
                facts = await self.facts(self.make_queue(kind, arguments))
                self.assertIs(facts.keeps_rejected, bool(arguments))
                self.assertFalse(facts.counts_retries)

    async def test_each_setting_that_discards_is_a_risk(self):
        cases = [
            ("quorum", {}, "more than 20 times"),
            ("classic", {"x-message-ttl": 60_000}, "x-message-ttl"),
            ("classic", {"x-max-length": 5}, "x-max-length "),
            ("classic", {"x-max-length-bytes": 5}, "x-max-length-bytes"),
            ("classic", {"x-expires": 60_000}, "x-expires"),
            ("quorum", {"x-dead-letter-exchange": ""}, "at most once"),
        ]
        for kind, arguments, words in cases:
            [risk] = (await self.facts(self.make_queue(kind, arguments))).risks
            self.assertIn(words, risk)

    async def test_queue_that_is_not_durable_is_a_risk(self):
        name = self.rabbit.name(self)
        self.rabbit.manage("PUT", f"/queues/{name}", {"durable": False})
        [risk] = (await self.facts(AmqpAddress.queue(name))).risks
        self.assertIn("not durable", risk)

    async def test_safe_queues_have_no_risk(self):
        cases = [
            ("classic", {"x-max-length": 5, "x-overflow": "reject-publish"}),
            ("quorum", {"x-delivery-limit": -1}),
            ("quorum", {**SAFE, "x-message-ttl": 60_000}),
        ]
        for kind, arguments in cases:
            self.assertEqual((await self.facts(self.make_queue(kind, arguments))).risks, ())


class RabbitDeadQueueTests(Routes, RabbitCase):
    def dead_queue_of(self, name):
        self.addCleanup(self.rabbit.delete, f"{name}-dead")
        return AmqpAddress.queue(f"{name}-dead")

    async def assert_drop_is_kept(self, source, name):
        dead = self.dead_queue_of(name)
        probe = await self.consume(source, lambda *_: Outcome.drop())
        await probe.service.publish(source, "a")
        [letter] = await self.receive(dead)
        self.assertEqual((bytes(letter.body), letter.properties[DEAD_SOURCE]), (b"a", name))

    async def test_created_queue_gets_one(self):
        name = self.rabbit.name(self)
        await self.assert_drop_is_kept(AmqpAddress.queue(name, create=True), name)

    async def test_queue_that_was_created_without_one_gets_one(self):
        queue = self.make_queue("quorum", {"x-delivery-limit": -1}, create=True)
        await self.assert_drop_is_kept(queue, queue.name)

    async def test_named_subscription_gets_one(self):
        topic = self.rabbit.name(self)
        self.addCleanup(self.rabbit.delete, f"{topic}:audit")
        source = AmqpAddress.topic(topic, subscription="audit")
        await self.assert_drop_is_kept(source, f"{topic}:audit")

    async def test_source_with_a_target_or_without_create_gets_none(self):
        cases = [
            (self.make_queue(create=True), {"dead_letter": self.make_queue()}),
            (self.make_queue(create=True), {"dead_letter": DISCARD}),
            (self.make_queue("quorum", SAFE, create=True), {}),
            (self.make_queue(), {}),
        ]
        for queue, options in cases:
            await self.consume(queue, **options)
            self.assertIsNone(self.rabbit.info(self.dead_queue_of(queue.name).name), options)
