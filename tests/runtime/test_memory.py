"""The collector counts objects, not bytes, so a large message must be freed without it."""

import gc
from weakref import WeakSet

from twisted.internet import reactor
from twisted.internet.task import deferLater
from twisted.trial.unittest import TestCase

from tests.support.waiting import eventually
from twisted_stream import App, Context, Outcome, StreamService
from twisted_stream.embedded import EmbeddedAmqpBroker, EmbeddedSqsBroker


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


class AmqpFreeingTests(Freeing, TestCase):
    broker = EmbeddedAmqpBroker


class SqsFreeingTests(Freeing, TestCase):
    broker = EmbeddedSqsBroker
