"""Conformance: sharing a queue, holding back, pausing, stopping and order."""

# Trial's assertions have no annotations.
# mypy: allow-untyped-calls

from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.context import Context
from twisted_stream.outcome import Outcome
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.testing.conformance_harness import Harness, numbered


class FlowChecks(Harness):
    async def test_service_is_ready_while_it_runs(self) -> None:
        probe = await self.consume(self.make_queue())
        self.assertTrue(probe.service.status().ready)
        await probe.service.stopService()
        self.assertFalse(probe.service.status().ready)

    async def test_service_can_be_stopped_while_it_starts(self) -> None:
        for turns in range(6):
            service = self.launch()
            for _ in range(turns):
                await self.sleep(0)
            await service.stopService().addTimeout(self.patience, self.reactor)
            self.assertEqual(service.status().phase, "stopped")

    async def test_concurrency_is_reached_and_not_passed(self) -> None:
        queue, gate = self.make_queue(), Latch[None]()
        await self.send(queue, *numbered(12))
        probe = await self.consume(queue, lambda *_: gate.wait(), concurrency=4)
        await self.called(probe, 4)
        await self.sleep(self.quiet)
        self.assertEqual(len(probe.calls), 4)
        gate.set(None)
        await self.called(probe, 12)
        await self.leaves(probe, queue, 0)

    async def test_competing_consumers_handle_each_message_once(self) -> None:
        queue, gate = self.make_queue(), Latch[None]()
        one, other = [await self.consume(queue, lambda *_: gate.wait()) for _ in range(2)]
        await self.send(queue, *numbered(60))
        await self.until(lambda: one.calls and other.calls)
        gate.set(None)
        await self.until(lambda: len(one.calls) + len(other.calls) >= 60)
        await one.service.stopService()
        await self.leaves(other, queue, 0)
        self.assertEqual(sorted(one.payloads + other.payloads), numbered(60))

    async def test_busy_handler_leaves_the_backlog_to_other_replicas(self) -> None:
        queue, gate = self.make_queue(), Latch[None]()
        total = 1 + self.intake + 30
        await self.send(queue, *numbered(total))
        busy = await self.consume(queue, lambda *_: gate.wait())
        await self.called(busy, 1)
        await self.sleep(self.quiet)
        free = await self.consume(queue)
        await self.called(free, 30)
        gate.set(None)
        await self.until(lambda: len(busy.calls) + len(free.calls) >= total)
        self.assertEqual(sorted(busy.payloads + free.payloads), numbered(total))

    async def test_stop_releases_what_has_not_started_and_awaits_what_has(self) -> None:
        queue, gate = self.make_queue(), Latch[None]()
        await self.send(queue, *numbered(8))
        leaving = await self.consume(queue, lambda *_: gate.wait(), service=self._unhurried)
        await self.called(leaving, 1)
        stopping = leaving.service.stopService()
        staying = await self.consume(queue)
        await self.called(staying, 7)
        self.assertNoResult(stopping)
        gate.set(None)
        await stopping
        await self.leaves(staying, queue, 0)
        self.assertEqual(sorted(leaving.payloads + staying.payloads), numbered(8))

    async def test_stops_under_load_cause_no_duplicate(self) -> None:
        queue = self.make_queue()
        await self.send(queue, *numbered(150))
        handled: list[str] = []
        for _ in range(3):
            probe = await self.consume(queue, lambda *_: self.sleep(0.02), concurrency=4)
            await self.called(probe, 10)
            await probe.service.stopService()
            handled += probe.payloads
        handled += [call.payload for call in await self.take(queue, 150 - len(handled))]
        self.assertEqual(sorted(handled), numbered(150))

    async def test_handler_cancelled_by_a_stop_leaves_its_message(self) -> None:
        queue = self.make_queue()
        await self.send(queue, "a")
        probe = await self.consume(queue, lambda *_: Deferred(), service={"shutdown_timeout": 0.1})
        await self.called(probe, 1)
        await self.leaves(probe, queue, 1)

    async def test_pause_starts_nothing_until_resume(self) -> None:
        queue = self.make_queue()
        probe = await self.consume(queue)
        probe.service.pause("probe")
        await self.send(queue, *numbered(5))
        await self.sleep(self.quiet)
        self.assertEqual(probe.calls, [])
        probe.service.resume("probe")
        await self.called(probe, 5)
        await self.leaves(probe, queue, 0)
        self.assertEqual(sorted(probe.payloads), numbered(5))

    async def test_pause_leaves_the_queue_to_other_replicas(self) -> None:
        self.require(not self.fifo, "an ordered subscription keeps what it holds through a pause")
        queue, gate = self.make_queue(), Latch[None]()
        await self.send(queue, *numbered(8))
        paused = await self.consume(queue, lambda *_: gate.wait())
        await self.called(paused, 1)
        paused.service.pause("probe")
        gate.set(None)
        other = await self.consume(queue)
        await self.called(other, 7)
        self.assertEqual(sorted(paused.payloads + other.payloads), numbered(8))

    async def test_key_stays_in_order_through_retries(self) -> None:
        failing = {"00000", "00007", "00019"}

        def act(text: str, ctx: Context) -> Any:
            if text in failing:
                failing.remove(text)
                return Outcome.retry()
            return self.sleep(0)

        expected = sorted([*numbered(25), *failing])
        queue = self.make_queue()
        options = self._in_order
        await self.send(queue, *numbered(25), key="k")
        probe = await self.consume(queue, act, concurrency=4, **options)
        await self.called(probe, len(expected))
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.payloads, expected)

    async def test_slow_key_holds_up_no_other(self) -> None:
        queue, gate = self.make_queue(), Latch[None]()
        options = self._in_order
        await self.send(queue, "slow-1", "slow-2", key="slow")
        await self.send(queue, *numbered(15), key="quick")
        probe = await self.consume(
            queue, lambda text, _: gate.wait() if "slow" in text else None, concurrency=2, **options
        )
        await self.called(probe, 16)
        self.assertEqual([text for text in probe.payloads if text != "slow-1"], numbered(15))
        gate.set(None)
        await self.called(probe, 17)
        await self.leaves(probe, queue, 0)

    async def test_key_stays_in_order_across_a_stop(self) -> None:
        queue = self.make_queue()
        options = self._in_order
        await self.send(queue, *numbered(30), key="k")
        first = await self.consume(queue, lambda *_: self.sleep(0.05), concurrency=4, **options)
        await self.called(first, 2)
        await first.service.stopService()
        second = await self.consume(queue, concurrency=4, **options)
        await self.called(second, 30 - len(first.calls))
        self.assertEqual(first.payloads + second.payloads, numbered(30))

    @property
    def _in_order(self) -> dict[str, Any]:
        self.require(self.fifo or self.keeps_arrival_order, "the queues promise no order")
        return {} if self.fifo else {"ordered": True}

    @property
    def _unhurried(self) -> dict[str, Any]:
        return {"shutdown_timeout": self.patience}
