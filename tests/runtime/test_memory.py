"""The collector counts objects, not bytes, so a large message must be freed without it."""

import gc
from dataclasses import dataclass
from weakref import WeakSet, ref

from twisted.internet import reactor
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase

from tests.support.waiting import eventually
from twisted_stream import App, Backoff, Context, Outcome, StreamService
from twisted_stream.embedded import EmbeddedAmqpBroker, EmbeddedSqsBroker


@dataclass
class Job:
    id: int


class Freeing:
    timeout = 30

    async def check(self, work, **options):
        held, settled = WeakSet(), []

        def handle(body: bytes, ctx: Context):
            held.add(ctx.message._delivery)
            return work(ctx)

        app = App("shop")
        hooks = [lambda handled: settled.append(handled.attempt)]
        app.include(handle, "jobs", after_settle=hooks, **options)
        service = StreamService(app, {"main": self.broker()})
        service.startService()
        self.addCleanup(service.stopService)
        gc.disable()
        self.addCleanup(gc.enable)
        for _ in range(3):
            await service.publish("jobs", b"large")
        await eventually(lambda: len(settled) == 3)
        errors = len(self.flushLoggedErrors(ZeroDivisionError))
        await eventually(lambda: not held)
        return errors

    async def test_after_an_ack(self):
        await self.check(lambda ctx: None)

    async def test_after_a_publish(self):
        await self.check(lambda ctx: ctx.publish("log", b"done"))

    async def test_after_a_reply(self):
        await self.check(lambda ctx: b"answer", reply_to="answers")

    async def test_after_a_dead_letter(self):
        await self.check(lambda ctx: Outcome.drop(), dead_letter="dead")

    async def test_after_an_exception(self):
        self.assertEqual(await self.check(lambda ctx: 1 / 0, on_error=Outcome.ack()), 3)

    async def test_after_an_exception_that_follows_a_wait(self):
        async def work(ctx):
            await deferLater(reactor, 0)
            return 1 / 0

        self.assertEqual(await self.check(work, on_error=Outcome.ack()), 3)

    async def test_an_ordered_message_that_keeps_failing_keeps_no_old_payloads(self):
        payloads, app = [], App("shop")

        @app.subscriber("jobs", ordered=True, backoff=Backoff(0.001, 0.001))
        def handle(job: Job):
            payloads.append(ref(job))
            raise ZeroDivisionError

        service = StreamService(app, {"main": self.broker()})
        service.startService()
        self.addCleanup(self.flushLoggedErrors, ZeroDivisionError)
        self.addCleanup(service.stopService)
        await service.publish("jobs", Job(1), key="k")
        await eventually(lambda: len(payloads) > 50)
        self.flushLoggedErrors(ZeroDivisionError)
        gc.collect()
        self.assertLess(sum(each() is not None for each in payloads), 5)


class AmqpFreeingTests(Freeing, TestCase):
    broker = EmbeddedAmqpBroker


class SqsFreeingTests(Freeing, TestCase):
    broker = EmbeddedSqsBroker
