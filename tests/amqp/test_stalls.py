"""Faults that repeat back off, and what stalls says why."""

from itertools import pairwise

from twisted.internet.threads import deferToThread

from tests.amqp.cases import ArtemisCase, Case, EmbeddedCase, RabbitCase
from tests.amqp.recipient import Recipient
from twisted_stream import App, ConfigError
from twisted_stream.amqp import AmqpBroker, probation, sender, subscription
from twisted_stream.testing.conformance_harness import numbered


class RepeatedFaultTests(RabbitCase):
    async def test_connection_that_drops_at_one_message_backs_off(self):
        queue, cuts = self.make_queue(), self.drop_at(b"poison")
        self.rabbit.send(queue.name, ["poison", *numbered(20)])
        probe = await self.consume(queue, broker=self.proxied())
        await self.until(lambda: len(cuts) == 5)
        self.assertGreater(cuts[4] - cuts[3], 1)
        self.assertIn(f'just after probe attached to "{queue.name}"', self.log)
        await self.leaves(probe, queue, 21)

    async def test_other_queue_is_served_while_the_suspect_waits(self):
        bad, good, cuts = self.make_queue(), self.make_queue(), self.drop_at(b"poison")
        app, runs = App("test"), []

        @app.subscriber(bad, name="suspect")
        def never(text: str):
            pass

        @app.subscriber(good, name="bystander")
        async def slow(text: str):
            runs.append(text)
            await self.sleep(0.1)

        self.rabbit.send(bad.name, ["poison"])
        self.rabbit.send(good.name, numbered(30))
        await self.start(app, self.proxied())
        await self.until(lambda: len(set(runs)) == 30 and len(cuts) >= 4)
        self.assertLessEqual(len(runs), 30 + len(cuts))
        self.assertGreater(max(later - earlier for earlier, later in pairwise(cuts)), 4)
        self.assertIn("just after suspect attached", self.log)
        self.assertNotIn("just after bystander", self.log)

    async def test_delay_resets_after_a_healthy_spell(self):
        self.patch(probation, "HEALTHY_SPELL", 0.5)
        service = await self.start(None, self.proxied())
        for times in range(1, 5):
            await self.proxy.cut()
            await self.reconnected(service, times)
        await self.sleep(0.6)
        await self.proxy.cut()
        cut_at = self.reactor.seconds()
        await self.reconnected(service, 5)
        self.assertLess(self.reactor.seconds() - cut_at, 1.5)


class ChangedFactsTests(RabbitCase):
    async def test_same_facts_are_not_told_again(self):
        queue = self.make_queue()
        service = await self.start(None, self.proxied())
        recipient = await Recipient.open(self, queue, broker=service.brokers["main"])
        await self.proxy.cut()
        self.rabbit.send(queue.name, ["a"])
        await recipient.next()
        self.assertEqual(recipient.adapted, [])

    async def test_refused_facts_keep_it_detached_until_they_are_accepted(self):
        queue = self.make_queue()
        recipient = await Recipient.open(self, queue)
        recipient.refusal = ConfigError("it would discard")
        self.rabbit.delete(queue.name)
        self.rabbit.declare(queue.name, "quorum", {"x-delivery-limit": 7})
        self.rabbit.send(queue.name, ["a"])
        await self.until(lambda: len(recipient.adapted) == 2)
        self.assertEqual(recipient.subscription.problem(), "it would discard")
        self.assertEqual((recipient.adapted[0].delivery_limit, recipient.held), (7, []))
        recipient.refusal = None
        self.assertEqual((await recipient.next()).body, b"a")


class PagingTests(ArtemisCase):
    async def test_stall_is_reported_until_some_is_settled(self):
        self.patch(subscription, "PAGING_PATIENCE", 1)
        paging = {"maxSizeBytes": 2**21, "pageSizeBytes": 2**20, "maxReadPageBytes": 20 * 2**20}
        queue = self.make_queue(paging, credit=400)
        await deferToThread(self.artemis.send, queue.name, [bytes(80_000)] * 330)
        recipient = await Recipient.open(self, queue, 400)
        await self.until(recipient.subscription.problem)
        self.assertIn("paging", recipient.subscription.problem())
        self.assertLess(len(recipient.held), 330)
        for _ in range(330):
            (await recipient.next()).accept()
        self.assertIsNone(recipient.subscription.problem())


class WithheldCreditTests(EmbeddedCase):
    async def test_readiness_names_the_destination_until_credit_comes(self):
        self.patch(sender, "STALL_PATIENCE", 0.2)
        queue, service = self.make_queue(), await self.start()
        self.server.withhold_credit(queue.name)
        sending = service.publish(queue, "a")
        self.assertTrue(service.status().ready)
        await self.until(lambda: not service.status().ready)
        self.assertIn(f'{queue.name}": the broker has given no', service.status().brokers["main"])
        self.server.withhold_credit(queue.name, False)
        await sending
        self.assertTrue(service.status().ready)


class WithheldConfirmTests(RabbitCase):
    async def test_readiness_tells_of_publishes_that_are_not_confirmed(self):
        self.patch(sender, "STALL_PATIENCE", 0.3)
        queue, service = self.make_queue(), await self.start(None, self.proxied())
        await service.publish(queue, "a")
        await self.sleep(0.4)
        self.proxy.black_hole()
        sending = service.publish(queue, "b")
        self.assertTrue(service.status().ready)
        await self.until(lambda: "confirmed nothing" in str(service.status().brokers["main"]))
        self.proxy.heal()
        await sending
        self.assertTrue(service.status().ready)


class HopelessUrlTests(Case):
    def test_host_or_port_that_can_never_work_is_refused(self):
        for url, word in {"amqp://u:s3cret@my_broker": "my_broker", "amqp://a:0": "port 0"}.items():
            error = self.assertRaises(ConfigError, AmqpBroker, url)
            self.assertIn(word, str(error))
            self.assertNotIn("s3cret", str(error))

    def test_host_matters_to_an_endpoint_only_with_tls(self):
        broker = AmqpBroker("amqp://my_broker", endpoint=object())
        self.assertEqual(broker.describe()["host"], "my_broker:5672")
        self.assertRaises(ConfigError, AmqpBroker, "amqps://my_broker", endpoint=object())
