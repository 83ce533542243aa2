"""Lost links, lost connections and restarts."""

from itertools import count

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.threads import deferToThread

from tests.amqp.cases import EmbeddedCase, RabbitCase
from tests.support.proxy import Proxy
from twisted_stream.amqp import AmqpBroker
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.testing.conformance_harness import numbered


class Holder:
    """A handler whose every call runs until the test ends it."""

    def __init__(self):
        self.running = []

    def __call__(self, payload, ctx):
        self.running.append(Deferred())
        return self.running[-1]


class DetachTests(EmbeddedCase):
    async def test_late_ack_settles_no_other_delivery(self):
        queue, holder = self.make_queue(), Holder()
        await self.send(queue, "a", "b")
        probe = await self.consume(queue, holder, concurrency=4, service={"shutdown_timeout": 0})
        await self.called(probe, 2)
        self.server.detach_receivers(queue.name)
        await self.called(probe, 4)
        for late in holder.running[:2]:
            late.callback(None)
        await self.sleep(0.05)
        await self.leaves(probe, queue, 2)

    async def test_lost_buffer_is_handled_only_once_it_is_delivered_again(self):
        queue, gate = self.make_queue(), Latch()
        await self.send(queue, *numbered(5))
        probe = await self.consume(queue, lambda *_: gate.wait())
        await self.called(probe, 1)
        self.server.detach_receivers(queue.name)
        await self.until(lambda: not probe.service.status().ready)
        gate.set(None)
        await self.called(probe, 6)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.payloads, ["00000", *numbered(5)])


class OutageTests(RabbitCase):
    timeout = 300

    async def test_deleted_queue_is_reported_and_read_again_when_it_returns(self):
        queue, holder = self.make_queue(), Holder()
        await self.send(queue, "old")
        probe = await self.consume(queue, holder, concurrency=2, service={"shutdown_timeout": 0})
        await self.called(probe, 1)
        self.rabbit.delete(queue.name)
        await self.until(lambda: "not exist" in str(probe.service.status().subscribers["probe"]))
        self.rabbit.declare(queue.name)
        await self.send(queue, "new")
        await self.called(probe, 2)
        holder.running[0].callback(None)
        await self.sleep(0.05)
        await self.leaves(probe, queue, 1)
        self.assertEqual(probe.service.brokers["main"].counters["reconnects", ""], 0)

    async def test_heartbeats_keep_an_idle_connection(self):
        service = await self.start(None, self.proxied(heartbeat=1))
        await self.sleep(3)
        self.assertEqual((service.status().ready, self.proxy.accepted), (True, 1))

    async def test_black_hole_is_noticed_and_nothing_is_lost(self):
        queue = self.make_queue()
        probe = await self.consume(queue, broker=self.proxied(heartbeat=1))
        await probe.service.publish(queue, "before")
        self.proxy.black_hole()
        sending = probe.service.publish(queue, "during")
        await self.until(lambda: "silent" in str(probe.service.status().brokers["main"]))
        self.assertNoResult(sending)
        self.proxy.heal()
        await sending
        await self.until(lambda: {"before", "during"} <= set(probe.payloads))

    async def test_stop_ends_in_a_black_hole(self):
        broker, options = self.proxied(), {"shutdown_timeout": 0.2}
        probe = await self.consume(self.make_queue(), broker=broker, service=options)
        self.proxy.black_hole()
        await probe.service.stopService().addTimeout(8, self.reactor)
        self.assertEqual(probe.service.status().phase, "stopped")

    async def test_consumer_can_start_and_empty_a_queue_during_a_memory_alarm(self):
        queue = self.make_queue()
        self.rabbit.send(queue.name, numbered(50))
        self.addCleanup(self.rabbit.ctl, "set_vm_memory_high_watermark", "0.6")
        self.rabbit.ctl("set_vm_memory_high_watermark", "0.00001")
        self.patience = 15
        probe = await self.consume(queue)
        await self.called(probe, 50)
        self.assertEqual(probe.payloads, numbered(50))

    async def test_standby_takes_over(self):
        queue, standby = self.make_queue(), Proxy(self.rabbit.port, self)
        urls = [proxy.url(self.rabbit.url) for proxy in (self.proxy, standby)]
        probe = await self.consume(queue, broker=AmqpBroker(urls))
        self.assertEqual(standby.accepted, 0)
        await self.proxy.close()
        await probe.service.publish(queue, "a")
        await self.called(probe, 1)
        self.assertEqual(standby.connections, 1)

    async def test_unconfirmed_publishes_are_resent_in_order(self):
        queue = self.make_queue()
        service = await self.start(None, self.proxied())
        await service.publish(queue, "00000")
        self.proxy.black_hole()
        sending = [service.publish(queue, text) for text in numbered(500)[1:]]
        await self.sleep(0.05)
        await self.proxy.cut()
        self.proxy.heal()
        await gatherResults(sending)
        self.assertEqual([call.payload for call in await self.take(queue, 500)], numbered(500))

    async def test_five_restarts_under_load_lose_nothing_and_leave_full_credit(self):
        self.patience = 90
        queues = [self.make_queue("classic"), self.make_queue("quorum")]
        holding = []

        def act(*_):
            return holding[0].wait() if holding else None

        probes = [await self.consume(queue, act, concurrency=10) for queue in queues]
        publisher = await self.start()
        serials, confirmed, loaded = count(), [], True

        async def load():
            while loaded:
                text = str(next(serials))
                await gatherResults([publisher.publish(q, text, timeout=200) for q in queues])
                confirmed.append(text)
                await self.sleep(0.02)

        loading = gatherResults([Deferred.fromCoroutine(load()) for _ in range(8)])
        for restarts, end in enumerate(["stop", "kill", "stop", "kill", "stop"], 1):
            goal = len(confirmed) + 50
            await self.until(lambda goal=goal: len(confirmed) >= goal)
            await deferToThread(getattr(self.rabbit, end))
            await deferToThread(self.rabbit.start)
            for probe in probes:
                await self.reconnected(probe.service, restarts)
        loaded = False
        await loading
        await self.until(lambda: all(set(confirmed) <= set(probe.payloads) for probe in probes))

        holding.append(Latch())
        for queue, probe in zip(queues, probes, strict=True):
            await self.send(queue, *["held"] * 15)
            await self.until(
                lambda probe=probe: probe.service.plugin_host.stats["probe"].in_flight == 10
            )
        holding[0].set(None)
