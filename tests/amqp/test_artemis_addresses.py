"""Names, rights and limits on real Artemis: each mistake is refused by name, and loses nothing."""

from tests.amqp.cases import ArtemisCase, app_reading
from tests.support.artemis import NO_AUTO_CREATE, NO_DEAD_LETTERS, OLDEST, RIGHTS, private_artemis
from tests.support.servers import is_listening
from twisted_stream import AccessDenied, ConfigError, NotFound, Outcome, Refused
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.headers import DEAD_SOURCE


def drop_a(text, ctx):
    return Outcome.drop() if text == "a" else None


def at_first(result):
    results = iter([result])
    return lambda *_: next(results, None)


class AddressChecks:
    def as_user(self, *rights):
        return AmqpBroker(self.artemis.user(*rights).url)

    async def backlog(self, **options):
        """A subscription that holds one message."""
        name = self.artemis.name(self, "subscription")
        source = AmqpAddress.topic(self.artemis.topic(self), subscription=name, **options)
        await (await self.consume(source)).service.stopService()
        await self.send(source, "kept", headers={"n": 1})
        return source

    def rivals(self, source):
        name = source.subscription
        yield AmqpAddress.topic(self.artemis.topic(self), subscription=name, selector="n = 1")
        yield AmqpAddress.topic(source.name, subscription=name, selector="n  = 1")
        yield AmqpAddress.topic(source.name, subscription=name)

    async def test_subscription_on_other_terms_is_refused_and_the_backlog_stays(self):
        source = await self.backlog(selector="n = 1")
        for rival in self.rivals(source):
            error = await self.refusal_to_start(app_reading(rival), ConfigError)
            self.assertIn(f"""exists on "{source.name}" with the selector 'n = 1'""", str(error))
        probe = await self.consume(source)
        await self.called(probe, 1)

    async def test_user_who_may_neither_ask_nor_delete_is_refused_too(self):
        source = await self.backlog(selector="n = 1")
        rights = set(RIGHTS) - {"manage", "deleteDurableQueue"}
        for rival in self.rivals(source):
            app, broker = app_reading(rival), self.as_user(*rights)
            error = await self.refusal_to_start(app, AccessDenied, broker)
            self.assertIn("another topic or selector", str(error))
        self.assertEqual(self.artemis.depth(f"{source.subscription}:global"), 1)

    async def test_missing_dead_letter_queue_is_fatal_for_a_user_who_may_not_create(self):
        queue = self.make_queue()
        for dead in (self.artemis.name(self), f"{queue.name}::{self.artemis.name(self)}"):
            app, broker = app_reading(queue, dead_letter=dead), self.as_user("send", "consume")
            error = await self.refusal_to_start(app, AccessDenied, broker)
            self.assertRegex(str(error), f"{dead}.*declare it")

    async def test_wrong_routing_type_is_fatal_by_name(self):
        topic, queue = self.artemis.topic(self), self.make_queue()
        cases = [
            (app_reading(AmqpAddress.queue(topic)), "use topic()"),
            (app_reading(AmqpAddress.topic(queue.name)), "use queue()"),
            (app_reading(queue, dead_letter=topic), "use topic()"),
        ]
        for app, advice in cases:
            self.assertIn(advice, str(await self.refusal_to_start(app, Refused)))

    async def test_publish_reaches_a_queue_on_another_address(self):
        queue, address = self.artemis.name(self), self.artemis.name(self)
        self.artemis.declare(queue, address)
        await self.send(AmqpAddress.queue(queue), "a")
        self.assertEqual(self.artemis.depth(queue), 1)

    async def test_publish_to_a_new_qualified_queue_is_kept(self):
        topic = self.artemis.topic(self)
        for broker in (self.make_broker(), self.as_user(*set(RIGHTS) - {"manage"})):
            queue = self.artemis.name(self)
            await (await self.start(None, broker)).publish(f"{topic}::{queue}", "a")
            self.assertEqual(self.artemis.depth(queue), 1)

    async def test_publish_that_would_be_routed_nowhere_fails(self):
        topic, queue = self.artemis.topic(self), self.make_queue()
        empty = self.artemis.name(self, **NO_AUTO_CREATE)
        self.artemis.declare_address(empty)
        asking, humble = await self.start(), await self.start(None, self.as_user("send", "consume"))
        for service in (asking, humble):
            await self.failure(service.publish(f"{topic}::{queue.name}", "a"), NotFound)
        await self.failure(asking.publish(empty, "a"), NotFound)

    async def test_user_who_may_only_send_reaches_a_qualified_queue(self):
        queue = self.make_queue()
        service = await self.start(None, self.as_user("send"))
        await service.publish(f"{queue.name}::{queue.name}", "a")
        self.assertEqual(self.depth(queue), 1)

    async def test_dead_letter_reaches_a_multicast_queue(self):
        queue, topic, dead = self.make_queue(), self.artemis.topic(self), self.artemis.name(self)
        self.artemis.declare(dead, topic, multicast=True)
        await self.send(queue, "a")
        await self.consume(queue, lambda *_: Outcome.drop(), dead_letter=f"{topic}::{dead}")
        await self.until(lambda: self.artemis.depth(dead) == 1)

    async def test_dead_letter_queue_that_would_not_keep_every_message_is_fatal(self):
        flaws = {
            "has a filter": {"filter_string": "_AMQ_ORIG_ADDRESS = 'orders'"},
            "last-value-key": {"last_value_key": "sku"},
            "disabled": {"enabled": False},
        }
        for words, options in flaws.items():
            self.artemis.declare(dead := self.artemis.name(self), **options)
            app = app_reading(self.make_queue(), dead_letter=dead)
            self.assertIn(words, str(await self.refusal_to_start(app, Refused)))

    async def test_dead_letter_waits_until_its_topic_has_a_subscription(self):
        queue, dead = self.make_queue(), AmqpAddress.topic(self.artemis.topic(self))
        await self.send(queue, "a")
        await self.consume(queue, drop_a, dead_letter=dead)
        await self.until(lambda: "has no subscription" in self.log)
        await self.called(await self.consume(dead), 1)

    async def test_dead_letter_reaches_a_wildcard_s_subscription(self):
        queue, root = self.make_queue(), self.artemis.name(self)
        for name in (f"{root}.*", f"{root}.dead"):
            self.addCleanup(self.artemis.delete, name)
        listener = await self.consume(AmqpAddress.topic(f"{root}.*"))
        await self.send(queue, "a")
        await self.consume(queue, drop_a, dead_letter=AmqpAddress.topic(f"{root}.dead"))
        await self.called(listener, 1)


class OldestTests(AddressChecks, ArtemisCase):
    artemis_version = OLDEST


class LatestTests(AddressChecks, ArtemisCase):
    async def test_selector_on_a_queue_leaves_the_rest_and_outlives_a_copy(self):
        queue = self.make_queue(selector="region = 'eu'")
        for region in ("us", "eu"):
            await self.send(queue, region, headers={"region": region})
        probe = await self.consume(
            queue, lambda _, ctx: Outcome.retry_after(0.01) if ctx.attempt == 1 else None
        )
        await self.called(probe, 2)
        await self.leaves(probe, queue, 1)
        self.assertEqual(probe.payloads, ["eu", "eu"])

    async def test_dead_letter_leads_back_to_a_subscription_that_has_no_route_for_copies(self):
        root, humble = self.artemis.name(self), set(RIGHTS) - {"manage"}
        topic = AmqpAddress.topic(f"{root}.eu")
        for name, rights in ((topic.name, humble), (f"{root}.*", RIGHTS)):
            self.addCleanup(self.artemis.delete, name)
            own, other = (
                AmqpAddress.topic(name, subscription=self.artemis.name(self)) for _ in "ab"
            )
            dead, broker = self.make_queue(), self.as_user(*rights)
            probe = await self.consume(own, drop_a, broker=broker, dead_letter=dead)
            neighbour = await self.consume(other)
            await self.send(topic, "a")
            [letter] = await self.take(dead, 1)
            await probe.service.publish(letter.message.headers[DEAD_SOURCE], "b")
            await self.called(probe, 2)
            self.assertEqual((probe.payloads, neighbour.payloads), (["a", "b"], ["a"]))

    async def test_retry_is_no_copy_where_that_could_push_out_a_newer_message(self):
        for options in ({"last_value_key": "sku"}, {"ring_size": 1}):
            queue = AmqpAddress.queue(self.artemis.name(self))
            self.artemis.declare(queue.name, **options)
            await self.send(queue, "old", headers={"sku": "lamp"})
            probe = await self.consume(queue, at_first(Outcome.retry_after(0.01)))
            await self.called(probe, 2)
            self.assertEqual(self.artemis.attribute(f"queue.{queue.name}", "messagesAdded"), 1)

    async def test_retry_survives_a_queue_that_takes_no_more(self):
        disabled = self.make_queue()
        full = self.make_queue({"addressFullMessagePolicy": "DROP", "maxSizeMessages": 1})
        for queue in (disabled, full):
            await self.send(queue, "a", "b")
        self.artemis.manage(f"queue.{disabled.name}", "disable")
        for queue in (disabled, full):
            probe = await self.consume(queue, at_first(Outcome.retry_after(0.01)))
            await self.until(lambda probe=probe: probe.payloads.count("a") == 2)

    async def test_half_a_qualified_name_is_refused(self):
        name, service = self.artemis.name(self), await self.start()
        for half in (f"{name}::", f"::{name}"):
            error = await self.failure(service.publish(half, "a", timeout=5), Refused)
            self.assertIn("each side", str(error))

    async def test_selector_that_artemis_cannot_parse_is_fatal(self):
        app = app_reading(self.make_queue(selector="region = "))
        self.assertIn("selector", str(await self.refusal_to_start(app, Refused)).lower())

    async def test_cap_is_refused_where_artemis_is_seen_to_discard(self):
        app = app_reading(self.make_queue(NO_DEAD_LETTERS), max_attempts=3)
        self.assertIn("would delete", str(await self.refusal_to_start(app, ConfigError)))

    async def test_second_replica_stands_by_while_its_other_subscribers_work(self):
        single, other, seen = AmqpAddress.queue(self.artemis.name(self)), self.make_queue(), []
        self.artemis.declare(single.name, max_consumers=1)
        first = await self.consume(single)

        def handle(text: str) -> None:
            seen.append(text)

        app = app_reading(self.make_queue())
        for name, source in (("single", single), ("other", other)):
            app.include(handle, source, name=name)
        second = await self.start(app)
        await second.publish(other, "other")
        await self.until(lambda: seen)
        self.assertTrue(second.status().ready)
        self.assertIn("standing by", self.log)
        await first.service.stopService()
        await second.publish(single, "taken over")
        await self.until(lambda: seen == ["other", "taken over"])

    async def test_redirect_is_fatal_by_name_unless_its_target_is_listed(self):
        there = self.artemis
        router = private_artemis(self, config=REDIRECT.format(there), acceptor={"router": "r"})
        router.start(wait=False)
        await self.until(lambda: is_listening(router.port))
        error = await self.refusal_to_start(None, Refused, AmqpBroker(router.url))
        self.assertIn(f"redirect to 127.0.0.1:{there.port}", str(error))
        queue = self.make_queue()
        await (await self.start(None, AmqpBroker([router.url, there.url]))).publish(queue, "a")
        self.assertEqual(self.depth(queue), 1)


REDIRECT = """
<connectors><connector name="there">tcp://127.0.0.1:{0.port}</connector></connectors>
<connection-routers>
  <connection-router name="r">
    <policy name="FIRST_ELEMENT"/>
    <pool>
      <username>{0.username}</username>
      <password>{0.password}</password>
      <check-period>200</check-period>
      <static-connectors><connector-ref>there</connector-ref></static-connectors>
    </pool>
  </connection-router>
</connection-routers>
"""
