"""More work than a process can hold: the rest stays at the broker, for other replicas."""

import sys

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.threads import deferToThread

from tests.bad_day.cases import Artemis, Rabbit
from tests.bad_day.replicas import Replicas
from twisted_stream import StreamError
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.testing.conformance_harness import numbered


class Load:
    async def test_large_bodies_stay_under_250_mb(self):
        self.require(sys.platform == "linux", "it reads /proc")
        queue, texts = self.make_queue(), numbered(60)
        # Small messages first earn it the whole credit.
        self.fill(queue, [*["small"] * 300, "slow"])
        for text in texts:
            self.fill(queue, [text.ljust(5_000_000)])
        replicas, peak = Replicas(self, queue), 0
        replicas.start()
        await replicas.until(lambda: "slow" in replicas.bodies)
        while peak < (peak := replicas.peak_megabytes()):
            await self.sleep(0.5)
        replicas.hurry()
        await replicas.until(lambda: set(replicas.bodies) > set(texts))
        self.assertLess(replicas.peak_megabytes(), 250)

    async def test_second_replica_gets_what_a_busy_one_has_not_started(self):
        queue, gate = self.make_queue(), Latch()
        self.fill(queue, numbered(50))
        busy = await self.consume(queue, lambda *_: gate.wait())
        self.addCleanup(gate.set, None)
        await self.called(busy, 1)
        await self.called(await self.consume(queue), 49)


class RabbitTests(Load, Rabbit):
    async def test_an_ordered_stop_does_not_gather_the_bodies_that_it_leaves(self):
        queue = self.make_queue("quorum", {"x-delivery-limit": -1})
        self.fill(queue, ["slow"])
        for text in numbered(50):
            self.fill(queue, [text.ljust(5_000_000)])
        replicas = Replicas(self, queue, ordered=True)
        process = replicas.start()
        await replicas.until(lambda: "slow" in replicas.bodies)
        await self.sleep(1)
        process.terminate()
        await self.sleep(3)
        self.assertLess(replicas.peak_megabytes(), 250)
        replicas.hurry()
        await self.until(lambda: process.poll() is not None)
        await self.holds(queue, 50)

    async def test_slow_hooks_hold_intake_back(self):
        queue, hooks = self.make_queue(credit=8), []

        def hook(handled):
            hooks.append(Deferred())
            return hooks[-1]

        self.fill(queue, numbered(100))
        probe = await self.consume(queue, after_settle=[hook])
        for ended in range(100):
            await self.until(lambda ended=ended: len(hooks) > ended)
            if ended == 20:
                await self.sleep(self.quiet)
            self.assertLessEqual(len(hooks) - ended, 8)
            hooks[ended].callback(None)
        await self.leaves(probe, queue, 0)

    async def test_publishes_that_nobody_awaits_are_bounded_in_an_outage(self):
        queue, refusals = self.make_queue("classic"), []
        service = await self.start(None, self.proxied(), shutdown_timeout=0)
        await service.publish(queue, "first")
        await self.proxy.close()
        sending = [service.publish(queue, b"", timeout=600) for _ in range(100_010)]
        for each in sending:
            each.addErrback(lambda failure: refusals.append(failure.trap(StreamError)))
        self.assertEqual(len(refusals), 10)

    async def test_four_threads_publish_at_once(self):
        queue, service = self.make_queue("classic"), await self.start()
        texts = [text * 100 for text in numbered(400)]

        def publish(share):
            for text in share:
                self.assertTrue(service.publish(queue, text, headers={"echo": text}).called)

        await gatherResults([deferToThread(publish, texts[n::4]) for n in range(4)])
        arrived = await self.receive(queue, 400)
        self.assertEqual(sorted(message.properties["echo"] for message in arrived), texts)
        bodies = [m.body if isinstance(m.body, str) else m.body.decode() for m in arrived]
        self.assertEqual(bodies, [message.properties["echo"] for message in arrived])

    async def test_redelivered_messages_are_handled_in_a_memory_alarm(self):
        queues = [self.make_queue(type) for type in ("classic", "quorum")]
        for queue in queues:
            self.fill(queue, numbered(20))
            for _ in range(2):
                with self.rabbit.connect() as connection:
                    receiver = connection.create_receiver(f"/queues/{queue.name}", credit=20)
                    for _ in range(20):
                        receiver.receive()
        self.addCleanup(self.rabbit.ctl, "set_vm_memory_high_watermark", "0.6")
        self.rabbit.ctl("set_vm_memory_high_watermark", "0.00001")
        probes = await gatherResults([Deferred.fromCoroutine(self.consume(q)) for q in queues])
        await self.until(
            lambda: all(set(probe.payloads) == set(numbered(20)) for probe in probes),
            lambda: f"{[probe.payloads for probe in probes]}\n{self.log}",
        )
        self.rabbit.ctl("set_vm_memory_high_watermark", "0.6")


class ArtemisTests(Load, Artemis):
    pass
