"""What ActiveMQ Classic does its own way, on the real broker."""

from tests.amqp.cases import Case, app_reading
from tests.conformance.rigs import OnClassic, new_name
from twisted_stream import ConfigError, Outcome, Refused
from twisted_stream.amqp import AmqpAddress
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.testing.conformance_harness import numbered


class ClassicTests(OnClassic, Case):
    async def test_each_replica_gets_every_message_of_a_topic(self):
        topic = AmqpAddress.topic(new_name())
        probes = [await self.consume(topic) for _ in range(2)]
        await self.send(topic, "a", "b")
        for probe in probes:
            await self.called(probe, 2)
            self.assertEqual(probe.payloads, ["a", "b"])

    async def test_named_subscription_is_refused_and_a_virtual_topic_does_its_work(self):
        name = f"VirtualTopic.{new_name()}"
        app = app_reading(AmqpAddress.topic(name, subscription="s"))
        self.assertIn("Consumer.s.VirtualTopic", str(await self.refusal_to_start(app, ConfigError)))
        queue = AmqpAddress.queue(f"Consumer.s.{name}")
        await (await self.consume(queue)).service.stopService()
        await self.send(AmqpAddress.topic(name), "a")
        self.assertEqual([call.payload for call in await self.take(queue, 1)], ["a"])

    async def test_selector_on_a_queue_leaves_the_rest(self):
        queue = self.make_queue(selector="region = 'eu'")
        for region in ("us", "eu"):
            await self.send(queue, region, headers={"region": region})
        probe = await self.consume(queue)
        await self.called(probe, 1)
        await self.leaves(probe, queue, 1)
        self.assertEqual(probe.payloads, ["eu"])

    async def test_pause_gives_up_what_was_prefetched(self):
        queue, gate = self.make_queue(), Latch()
        await self.send(queue, *numbered(30))
        paused = await self.consume(queue, lambda text, _: gate.wait() if text == "00015" else None)
        await self.called(paused, 16)
        await self.sleep(0.1)
        paused.service.pause("probe")
        other = await self.consume(queue)
        await self.called(other, 14)
        gate.set(None)
        self.assertEqual(sorted(paused.payloads + other.payloads), numbered(30))
        self.assertEqual(set(other.attempts), {1})


class SchedulerOffTests(OnClassic, Case):
    schedules = False

    async def test_delay_is_refused_and_a_retry_still_waits(self):
        queue = self.make_queue()
        probe = await self.consume(
            queue, lambda _, ctx: Outcome.retry_after(1.2) if ctx.attempt == 1 else None
        )
        error = await self.failure(probe.service.publish(queue, "late", delay=3), Refused)
        self.assertIn("schedulerSupport", str(error))
        await probe.service.publish(queue, "a")
        await self.called(probe, 2)
        self.assertGreater(probe.calls[1].at - probe.calls[0].at, 1.19)
