"""Deliveries that end with no outcome: taken back by the broker, or left on a link that ends."""

from dataclasses import replace

from tests.amqp.cases import EmbeddedCase, RabbitCase
from twisted_stream.ops.cli.reader import Abstainer
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.testing.conformance_harness import numbered


class ConsumerTimeoutTests(EmbeddedCase):
    async def test_what_was_taken_back_unstarted_runs_once_and_intake_goes_on(self):
        def act(text, ctx):
            return gate.wait() if text == "00010" else None

        queue, gate = self.make_queue(), Latch()
        await self.send(queue, *numbered(20))
        probe = await self.consume(queue, act)
        await self.called(probe, 11)
        await self.sleep(0.05)
        self.server.time_out_consumers(queue.name)
        await self.until(lambda: "took back" in self.log)
        gate.set(None)
        await self.called(probe, 21)
        await self.leaves(probe, queue, 0)
        self.assertEqual(sorted(probe.payloads), sorted([*numbered(20), "00010"]))
        self.assertRegex(self.log, r"took back ([2-9]|10) deliveries")


class Hoarder(Abstainer):
    def __init__(self):
        self.held = []

    def demand(self):
        return len(self.held), 1, 10

    def deliver(self, deliveries, fresh=False):
        self.held += deliveries


class SharedSessionTests(RabbitCase):
    async def assert_neighbours_keep_their_work(self, end):
        """Sixty subscriptions put two or more on each of RabbitMQ's sessions."""
        busy, doomed = self.make_queue(), self.make_queue()
        await self.send(busy, *numbered(60))
        await self.send(doomed, "a")
        service = await self.start()
        recipients, subscriptions = [Hoarder() for _ in range(61)], []
        for number, recipient in enumerate(recipients):
            source = replace(busy if number else doomed, credit=1)
            subscriptions.append(service.brokers["main"].subscribe(source, recipient))
            self.addCleanup(subscriptions[-1].close)
            await subscriptions[-1].open()
            subscriptions[-1].resume()
        await self.until(lambda: all(each.held for each in recipients))
        await end(subscriptions[0], doomed)
        await self.sleep(self.quiet)
        self.assertEqual([each for each in recipients[1:] if each.held[0].lost], [])

    async def test_link_that_we_close(self):
        await self.assert_neighbours_keep_their_work(lambda subscription, _: subscription.close())

    async def test_link_whose_queue_is_deleted(self):
        async def delete(subscription, queue):
            self.rabbit.delete(queue.name)
            await self.until(subscription.problem)

        await self.assert_neighbours_keep_their_work(delete)
