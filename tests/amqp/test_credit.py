"""Credit bounds what a subscription holds, and one link never holds up another."""

from twisted.internet.defer import Deferred, gatherResults

from tests.amqp.cases import EmbeddedCase, RabbitCase
from tests.support.windows import skip_slow_start
from twisted_stream import App, Context, Outcome, PublishTimeout, Refused
from twisted_stream.amqp import DEFAULT_CREDIT, AmqpAddress, AmqpBroker, Settle
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.testing.conformance_harness import numbered

ABRUPT = {"shutdown_timeout": 0}


class CreditTests(RabbitCase):
    async def assert_ready_settles_at(self, queue, expected):
        await self.until(lambda: self.depth(queue) == expected, lambda: str(self.depth(queue)))
        await self.sleep(0.1)
        self.assertEqual(self.depth(queue), expected)

    async def test_busy_handler_holds_the_default_credit(self):
        skip_slow_start(self)
        queue = self.make_queue(credit=None)
        self.rabbit.send(queue.name, numbered(1000))
        await self.consume(queue, lambda *_: Deferred(), service=ABRUPT)
        await self.assert_ready_settles_at(queue, 1000 - DEFAULT_CREDIT)

    async def test_credit_is_topped_up_when_half_is_settled(self):
        skip_slow_start(self)
        queue, gates = self.make_queue(credit=10), [Latch() for _ in range(6)]
        self.rabbit.send(queue.name, numbered(30))
        await self.consume(queue, lambda text, _: gates[int(text)].wait(), service=ABRUPT)
        await self.assert_ready_settles_at(queue, 20)
        for gate in gates[:4]:
            gate.set(None)
        await self.assert_ready_settles_at(queue, 20)
        gates[4].set(None)
        await self.assert_ready_settles_at(queue, 15)

    async def test_four_slots_keep_flowing_while_six_of_ten_are_held(self):
        queue = self.make_queue(credit=10)
        self.rabbit.send(queue.name, numbered(500))
        probe = await self.consume(
            queue,
            lambda text, _: Deferred() if int(text) < 6 else None,
            concurrency=10,
            service=ABRUPT,
        )
        await self.called(probe, 500)
        await self.leaves(probe, queue, 6)

    async def test_held_message_does_not_stop_ten_thousand_on_another_queue(self):
        held, flowing, seen = self.make_queue(), self.make_queue(credit=None), []
        app = App("test")

        @app.subscriber(held)
        def hold(text: str):
            seen.append(text)
            return Deferred()

        @app.subscriber(flowing)
        def note(text: str):
            seen.append(text)

        service = await self.start(app, **ABRUPT)
        await service.publish(held, "held")
        await self.until(lambda: seen)
        await gatherResults([service.publish(flowing, text) for text in numbered(10_000)])
        await self.until(lambda: len(seen) > 10_000)
        self.assertEqual(seen, ["held", *numbered(10_000)])

    async def test_retries_that_wait_in_the_process_hold_no_credit(self):
        queue = self.make_queue(credit=2)
        self.rabbit.send(queue.name, numbered(50))
        broker = AmqpBroker(self.rabbit.url, delay_queues=False)
        probe = await self.consume(queue, lambda *_: Outcome.retry_after(600), broker=broker)
        await self.called(probe, 50)
        await self.leaves(probe, queue, 50)

    async def test_rapid_pausing_neither_stalls_nor_duplicates(self):
        for type in ("classic", "quorum"):
            queue = self.make_queue(type)
            self.rabbit.send(queue.name, numbered(300))
            probe = await self.consume(queue, lambda *_: self.sleep(0.001))
            for turn in range(40):
                probe.service.pause("probe")
                await self.sleep(turn % 3 * 0.004)
                probe.service.resume("probe")
                await self.sleep(turn % 4 * 0.004)
            await self.called(probe, 300)
            await self.leaves(probe, queue, 0)
            self.assertEqual(sorted(probe.payloads), numbered(300))

    async def test_at_most_once_is_bounded_by_credit_and_a_stop_handles_what_came(self):
        skip_slow_start(self)
        queue, gate = self.make_queue(credit=10, settle=Settle.AT_MOST_ONCE), Latch()
        self.rabbit.send(queue.name, numbered(30))
        probe = await self.consume(queue, lambda *_: gate.wait())
        await self.assert_ready_settles_at(queue, 20)
        probe.service.stopService()
        await self.sleep(0.05)
        gate.set(None)
        await self.leaves(probe, queue, 20)
        self.assertEqual(probe.payloads, numbered(10))

    async def test_at_most_once_never_redelivers(self):
        queue = self.make_queue("quorum", settle=Settle.AT_MOST_ONCE)
        self.rabbit.send(queue.name, ["retried", "held"])
        probe = await self.consume(
            queue,
            lambda text, _: Outcome.retry() if text == "retried" else Deferred(),
            broker=self.proxied(),
            concurrency=4,
            service=ABRUPT,
        )
        await self.called(probe, 2)
        await self.proxy.cut()
        await probe.service.publish(queue, "last")
        await self.called(probe, 3)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.payloads, ["retried", "held", "last"])
        self.assertIn("no effect at most once", self.log)


class PublishingTests(RabbitCase):
    async def test_thousand_handlers_publish_to_an_address_not_yet_attached(self):
        source, target, gate = self.make_queue(credit=None), self.make_queue(), Latch()

        async def forward(text, ctx):
            await gate.wait()
            await ctx.publish(target, text)

        self.rabbit.send(source.name, numbered(1000))
        probe = await self.consume(source, forward, concurrency=1000)
        await self.called(probe, 1000)
        gate.set(None)
        await self.leaves(probe, source, 0)
        self.assertEqual(self.depth(target), 1000)

    async def test_two_hundred_subscriptions_and_three_hundred_destinations(self):
        # Each plain topic subscription is a queue, which the broker expires by itself.
        prefix, seen, app = self.rabbit.name(self), [], App("test")

        def note(text: str, ctx: Context):
            seen.append((ctx.source.name, text))

        for number in range(200):
            app.include(note, AmqpAddress.topic(f"{prefix}.{number}.*"), name=f"s{number}")
        self.patience = 90
        service = await self.start(app)
        sent = [(f"{prefix}.{number % 200}.*", str(number)) for number in range(300)] * 2
        await gatherResults(
            [service.publish(AmqpAddress.topic(name[:-1] + text), text) for name, text in sent]
        )
        await self.until(lambda: len(seen) >= len(sent))
        self.assertEqual(sorted(seen), sorted(sent))
        self.assertEqual(service.brokers["main"].counters["reconnects", ""], 0)

    async def test_oversized_message_fails_alone(self):
        queue = self.make_queue()
        service = await self.start()
        for _ in ("while attaching", "once attached"):
            bodies = [b"before", bytes(17 * 2**20), b"after"]
            before, huge, after = (service.publish(queue, body) for body in bodies)
            self.assertIn("at most 16777216", str(await self.failure(huge, Refused)))
            await gatherResults([before, after])
        self.assertEqual([c.payload for c in await self.take(queue, 4)], ["before", "after"] * 2)

    async def test_full_queue_refuses_instead_of_confirming(self):
        queue = self.make_queue(arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
        service = await self.start()
        await service.publish(queue, "fits")
        self.assertIn(queue.name, str(await self.failure(service.publish(queue, "no"), Refused)))


class SenderCreditTests(EmbeddedCase):
    async def test_publishes_without_credit_time_out_while_other_links_move(self):
        starved, other = self.make_queue(), self.make_queue()
        probe = await self.consume(other)
        service = probe.service
        await service.publish(starved, "first")
        self.server.withhold_credit(starved.name)
        await self.sleep(0.02)
        waiting = [service.publish(starved, text, timeout=0.3) for text in numbered(100)]
        await service.publish(other, "moves")
        await self.called(probe, 1)
        for each in waiting:
            await self.failure(each, PublishTimeout)
        self.server.withhold_credit(starved.name, False)
        await service.publish(starved, "last")
        self.assertEqual([c.payload for c in await self.take(starved, 2)], ["first", "last"])
