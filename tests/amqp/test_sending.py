"""A publish's options, and what becomes of one that a broker will not simply take."""

from proton import Message, symbol
from twisted.internet.defer import gatherResults

from tests.amqp.cases import ArtemisCase, EmbeddedCase, RabbitCase
from tests.support.artemis import NO_AUTO_CREATE, RIGHTS
from twisted_stream import (
    AccessDenied,
    App,
    ConfigError,
    Outcome,
    PublishTimeout,
    Refused,
    RequestTimeout,
)
from twisted_stream.amqp import AmqpAddress, AmqpBroker, sender
from twisted_stream.amqp.dialects.artemis import Artemis
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.ops.metrics import Metrics
from twisted_stream.runtime.service import StreamService
from twisted_stream.testing.conformance_harness import numbered


def drop(*_):
    return Outcome.drop()


class OnEitherBroker:
    async def test_higher_priority_goes_first(self):
        queue, service = self.priority_queue(), await self.start()
        for priority in (1, 4, 9):
            await service.publish(queue, str(priority), priority=priority)
        self.assertEqual([call.payload for call in await self.take(queue, 3)], ["9", "4", "1"])

    async def test_broker_expires_a_message_after_its_ttl(self):
        queue = self.make_queue()
        await self.send(queue, "brief", ttl=0.05)
        await self.send(queue, "lasting", ttl=600)
        await self.until(lambda: self.depth(queue) == 1)
        self.assertEqual((await self.take(queue, 1))[0].payload, "lasting")

    async def test_delayed_message_keeps_its_delay_and_its_expiry(self):
        queue = self.make_queue()
        probe, began = await self.consume(queue), self.reactor.seconds()
        await probe.service.publish(queue, "a", delay=1, ttl=600)
        await self.called(probe, 1)
        self.assertGreater(probe.calls[0].at - began, 0.9)
        self.assertApproximates(probe.calls[0].message.expires_at, began + 600, 5)

    async def test_request_expires_with_its_timeout(self):
        queue, service = self.make_queue(), await self.start()
        await self.failure(service.request(queue, "a", str, timeout=0.5), RequestTimeout)
        await self.until(lambda: self.depth(queue) == 0)

    async def test_wildcard_s_reader_sees_where_we_published(self):
        name = self.topic_name()
        probe = await self.consume(AmqpAddress.topic(f"{name}.*"))
        await probe.service.publish(AmqpAddress.topic(f"{name}.eu"), "a")
        await probe.service.publish(AmqpAddress.topic(f"{name}.eu"), "b", key="k")
        await self.called(probe, 2)
        seen = [call.message.metadata["address"] for call in probe.calls]
        self.assertEqual(seen, [f"{name}.eu"] * 2)


class RabbitTests(OnEitherBroker, RabbitCase):
    def priority_queue(self):
        return self.make_queue(arguments={"x-max-priority": 9})

    def topic_name(self):
        return self.rabbit.name(self)

    async def test_publish_to_a_topic_with_no_subscription_is_accepted_and_counted(self):
        service = StreamService(App("test"), {"main": self.make_broker()})
        metrics = Metrics(service)
        self.addCleanup(service.stopService)
        service.startService()
        await service.publish(AmqpAddress.topic(self.topic_name()), "a")
        self.assertIn(b'twisted_stream_unrouted_total{broker="main"} 1.0', metrics.scrape("")[1])

    async def test_dead_letter_to_a_topic_with_no_subscription_is_not_lost(self):
        queue = self.make_queue()
        await self.send(queue, "a")
        probe = await self.consume(queue, drop, dead_letter=AmqpAddress.topic(self.topic_name()))
        await self.until(lambda: "no queue to put the message in" in self.log)
        await self.leaves(probe, queue, 1)

    async def test_text_that_came_as_a_string_value_is_still_read(self):
        queue = self.make_queue()
        self.rabbit.send(queue.name, [Message("é", content_type="text/plain; charset=utf-8")])
        self.assertEqual((await self.take(queue, 1))[0].payload, "é")


class ArtemisTests(OnEitherBroker, ArtemisCase):
    def priority_queue(self):
        return self.make_queue()

    def topic_name(self):
        name = self.artemis.name(self)
        self.addCleanup(self.artemis.delete, f"{name}.eu")
        return name

    def as_user(self, *rights):
        return AmqpBroker(self.artemis.user(*rights).url)

    async def test_container_id_shows_at_the_broker_and_replicas_may_share_it(self):
        queue = self.make_queue()
        for _ in range(2):
            await self.consume(queue, broker=AmqpBroker(self.artemis.url, container_id="picker"))
        connections = self.artemis.manage(
            "broker", "listConnections", '{"field":"","operation":"","value":""}', 1, 100
        )
        self.assertEqual(connections.count('"clientID":"picker"'), 2)

    async def test_forwarded_headers_do_not_deduplicate(self):
        source, target = self.make_queue(), self.make_queue()

        def forward(text, ctx):
            for copy in "12":
                ctx.publish(target, text + copy, headers=ctx.message.headers)

        await self.send(source, "a", dedup_id="once")
        probe = await self.consume(source, forward)
        self.assertEqual([call.payload for call in await self.take(target, 2)], ["a1", "a2"])
        self.assertEqual(probe.calls[0].message.metadata["controls"], {"_AMQ_DUPL_ID": "once"})

    def last_value_queue(self):
        name = self.artemis.name(self)
        self.artemis.declare(name, last_value=True)
        return AmqpAddress.queue(name)

    async def test_last_value_name_that_is_asked_for_acts(self):
        queue = self.last_value_queue()
        await self.send(queue, "old", "new", headers={"_AMQ_LVQ_NAME": "price"})
        self.assertEqual((await self.take(queue, 1))[0].payload, "new")

    async def test_dead_letters_do_not_replace_one_another(self):
        queue, dead = self.make_queue(), self.last_value_queue()
        await self.send(queue, *numbered(5), headers={"_AMQ_LVQ_NAME": "price"})
        probe = await self.consume(queue, drop, dead_letter=dead)
        await self.called(probe, 5)
        await self.leaves(probe, queue, 0)
        self.assertEqual(self.depth(dead), 5)

    async def test_one_key_keeps_its_order_as_paging_starts(self):
        queue = self.make_queue({"maxSizeMessages": 300}, credit=256)
        texts = [text * 40 for text in numbered(1500)]
        await self.send(queue, *texts, key="k", timeout=60)
        self.assertTrue(self.artemis.attribute(f"address.{queue.name}", "paging"))
        self.assertEqual([call.payload for call in await self.take(queue, 1500)], texts)

    async def test_request_without_the_right_to_a_temporary_queue_is_denied(self):
        queue, service = self.make_queue(), await self.start(None, self.as_user("send", "consume"))
        error = await self.failure(service.request(queue, "a", str, timeout=5), AccessDenied)
        self.assertIn("temporary queue", str(error))

    async def test_reply_to_a_requester_that_has_gone_is_dropped_with_a_warning(self):
        cases = [
            (self.as_user("send", "consume"), {}),
            (self.as_user(*set(RIGHTS) - {"manage"}), NO_AUTO_CREATE),
            (self.make_broker(), NO_AUTO_CREATE),
            (self.make_broker(), {}),
        ]
        for broker, settings in cases:
            queue, gone = self.make_queue(), self.artemis.name(self, **settings)
            temporary = {symbol("x-opt-jms-reply-to"): 2}
            self.artemis.send(queue.name, [Message("a", reply_to=gone, annotations=temporary)])
            self.events.clear()
            probe = await self.consume(queue, lambda text, _: text, broker=broker)
            await self.until(lambda: "requester cannot be reached" in self.log)
            await self.leaves(probe, queue, 0)
            self.assertEqual(probe.attempts, [1])
            self.assertNotIn(gone, self.artemis.addresses())

    async def test_reply_to_a_bare_name_makes_a_queue_unless_that_is_a_topic(self):
        maker = self.as_user("send", "consume", "createAddress", "createDurableQueue")
        for broker in (self.make_broker(), maker):
            queue, new, topic = self.make_queue(), self.artemis.name(self), self.artemis.topic(self)
            listener = await self.consume(AmqpAddress.topic(topic))
            self.artemis.send(queue.name, [Message(name, reply_to=name) for name in (new, topic)])
            probe = await self.consume(queue, lambda text, _: text, broker=broker)
            await self.called(listener, 1)
            await self.leaves(probe, queue, 0)
            self.assertEqual((await self.take(AmqpAddress.queue(new), 1))[0].payload, new)

    def small_queue(self, policy):
        sizes = {"maxSizeBytes": 10_000, "pageSizeBytes": 1000}
        return self.make_queue({"addressFullMessagePolicy": policy, **sizes}, credit=256)

    async def assert_waits_for_credit(self, service, queue):
        self.patch(sender, "STALL_PATIENCE", 0.2)
        error = await self.failure(service.publish(queue, "a", timeout=0.3), PublishTimeout)
        self.assertIn("given no credit", str(error))
        last = service.publish(queue, "last")
        self.assertIn("given no credit", service.status().brokers["main"])
        probe = await self.consume(queue)
        await last
        await self.until(lambda: "last" in probe.payloads)

    async def test_address_that_blocks_is_named_as_the_cause(self):
        queue, service = self.small_queue("BLOCK"), await self.start()
        await service.publish_all(queue, numbered(1000))  # all the credit that Artemis gives
        await self.assert_waits_for_credit(service, queue)

    async def test_credit_is_given_back_when_a_full_address_asks(self):
        queue, service = self.small_queue("FAIL"), await self.start()
        with self.assertRaises(Refused) as caught:
            for _ in range(100):
                await service.publish(queue, "x" * 2000)
        self.assertIn("full", str(caught.exception))
        await self.sleep(self.quiet)
        await self.assert_waits_for_credit(service, queue)


class OptionTests(EmbeddedCase):
    async def test_mistaken_option_is_refused_by_name(self):
        queue, service = self.make_queue(), await self.start()
        for options, error in [
            ({"priority": 256}, ConfigError),
            ({"priority": -1}, ConfigError),
            ({"priority": "high"}, ConfigError),
            ({"ttl": 0}, ConfigError),
            ({"ttl": 5, "delay": 5}, ConfigError),
            ({"ttl": 50 * 86400}, Refused),
            ({"subject": ""}, ConfigError),
            ({"subject": "a\0b"}, Refused),
        ]:
            told = await self.failure(service.publish(queue, "a", **options), error)
            self.assertIn(next(iter(options)), str(told))
        self.assertEqual(self.depth(queue), 0)

    async def test_replies_to_messages_with_no_id_have_ids_of_their_own(self):
        queue, out = self.make_queue(), self.make_queue()
        self.patch(AmqpMessage, "id", None)
        probe = await self.consume(queue, lambda text, _: text, reply_to=out)
        await probe.service.publish_all(queue, ["a", "a"])
        ids = {call.message.headers["message-id"] for call in await self.take(out, 2)}
        self.assertEqual(len(ids), 2)


class FailingAttachTests(EmbeddedCase):
    async def test_start_tells_why_a_destination_cannot_be_attached(self):
        self.server.refuse("out", "amqp:internal-error")
        app = App("test")
        app.include(lambda payload: None, self.make_queue(), reply_to="out")
        service = self.launch(app)
        await self.until(lambda: "amqp:internal-error" in (service.status().brokers["main"] or ""))
        self.assertIn('cannot publish to "out": the broker detached', self.log)
        self.server.allow("out")
        await service.ready()

    async def test_timeout_gives_the_reason_and_the_tries_then_end(self):
        self.patch(sender, "STALL_PATIENCE", 0)
        self.server.refuse("out", "amqp:internal-error")
        service = await self.start()
        error = await self.failure(service.publish("out", "a", timeout=0.2), PublishTimeout)
        self.assertIn("amqp:internal-error", str(error))
        await self.until(lambda: service.status().ready)


class KeyTests(EmbeddedCase):
    def setUp(self):
        super().setUp()
        self.patch(Artemis, "reorders_publishes", True)

    async def test_keys_do_not_wait_for_one_another(self):
        queue, service = self.make_queue(), await self.start()
        await gatherResults([service.publish(queue, it, key=it[0]) for it in ("a1", "a2", "b1")])
        self.assertEqual([call.payload for call in await self.take(queue, 3)], ["a1", "b1", "a2"])

    async def test_key_goes_on_after_a_refusal_and_without_what_was_cancelled(self):
        queue, service = self.make_queue(), await self.start()
        self.server.fail_next_publish(queue.name)
        refused, cancelled, last = [service.publish(queue, text, key="k") for text in "abc"]
        cancelled.addErrback(lambda _: None).cancel()
        await self.failure(refused, Refused)
        await last
        self.assertEqual((await self.take(queue, 1))[0].payload, "c")

    async def test_those_that_time_out_together_are_never_sent(self):
        queue, service = self.make_queue(), await self.start()
        self.server.withhold_credit(queue.name)
        for sending in [service.publish(queue, it, key="k", timeout=0.05) for it in "abc"]:
            await self.failure(sending, PublishTimeout)
        self.server.withhold_credit(queue.name, False)
        await service.publish(queue, "d", key="k")
        self.assertEqual((await self.take(queue, 1))[0].payload, "d")
