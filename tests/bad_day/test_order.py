"""A key keeps its order through failures, cuts and restarts."""

from twisted.internet.defer import Deferred

from tests.amqp.cases import app_reading
from tests.bad_day.cases import AT_ONCE, Artemis, Rabbit, Sqs, fail
from tests.support.ministack import ministack
from twisted_stream import App, ConfigError, HandlerTimeout
from twisted_stream.amqp import probation
from twisted_stream.aws import SqsBroker
from twisted_stream.testing.conformance_harness import numbered


class RabbitTests(Rabbit):
    async def test_queue_whose_limit_would_discard_is_refused(self):
        app = app_reading(self.make_queue(), ordered=True)
        error = await self.refusal_to_start(app, ConfigError)
        self.assertIn("x-delivery-limit -1", str(error))

    async def test_failing_head_keeps_its_place_through_cuts_and_restarts(self):
        # There are more messages than credit, and an idle slot that would ask for them.
        queue = self.make_queue("quorum", {"x-delivery-limit": -1}, credit=8)
        self.fill(queue, numbered(13))
        self.patch(probation, "HEALTHY_SPELL", 0)
        for _ in range(12):
            options = {"broker": self.proxied(), "backoff": AT_ONCE, "concurrency": 2}
            probe = await self.consume(queue, fail, ordered=True, **options)
            await self.called(probe, 3)
            self.proxy.refusing = True
            await self.proxy.cut()
            # Until the broker notices the loss, it would send a new link what comes next.
            await self.holds(queue, 13)
            self.proxy.heal()
            await self.called(probe, len(probe.calls) + 2)
            await self.leaves(probe, queue, 13)
            self.assertEqual(set(probe.payloads), {"00000"})
        probe = await self.consume(queue, ordered=True)
        await self.called(probe, 13)
        self.assertEqual(probe.payloads, numbered(13))


class ArtemisTests(Artemis):
    async def test_restart_with_a_backlog_keeps_the_order_under_a_redelivery_delay(self):
        queue, texts, handled = self.make_queue({"redeliveryDelay": 4000}), numbered(600), []
        self.fill(queue, texts)

        async def until_the_stop(text, ctx):
            if text == "00300":
                await self.until(ctx.stopping.is_set)
            handled.append(text)

        probe = await self.consume(queue, until_the_stop, ordered=True)
        await self.called(probe, 301)
        await probe.service.stopService()
        await self.consume(queue, lambda text, _: handled.append(text), ordered=True)
        await self.until_handled(handled, texts)
        self.assertEqual(handled, texts)


class StandardSqsTests(Sqs):
    async def test_redrive_count_caps_the_runs_of_an_ordered_message(self):
        dead = self.make_queue()
        queue = self.make_queue(dead, receives=20)
        self.fill(queue, ["poison"])
        probe = await self.consume(queue, fail, ordered=True, backoff=AT_ONCE)
        await self.holds(dead, 1)
        self.assertEqual(probe.attempts, list(range(1, 21)))


class FifoTests(Sqs):
    fifo = True

    def rolling_back(self, steps):
        async def handle(text: str):
            steps.append(text)
            if text == "stuck":
                try:
                    await Deferred()
                finally:
                    await self.sleep(0.3)
                    steps.append("rolled back")

        return handle

    async def test_next_message_waits_for_the_rollback_after_a_timeout(self):
        queue, app, steps = self.make_queue(), App("test"), []
        self.fill(queue, ["stuck", "next"])
        options = {"timeout": 0.1, "max_attempts": 1, "dead_letter": self.make_queue()}
        app.include(self.rolling_back(steps), queue, concurrency=2, **options)
        await self.start(app)
        await self.until(lambda: len(steps) == 3)
        self.assertEqual(steps, ["stuck", "rolled back", "next"])
        self.flushLoggedErrors(HandlerTimeout)

    async def test_shutdown_hooks_wait_for_the_rollback(self):
        queue, app, steps = self.make_queue(), App("test"), []
        self.fill(queue, ["stuck"])
        app.include(self.rolling_back(steps), queue)

        @app.on_startup
        def pool():
            yield None
            steps.append("pool closed")

        service = await self.start(app, shutdown_timeout=0.1)
        await self.until(lambda: steps)
        await service.stopService()
        self.assertEqual(steps, ["stuck", "rolled back", "pool closed"])

    async def test_denied_redrive_target_takes_no_follower_unhandled(self):
        stack, dead = ministack(), self.make_queue()
        queue = self.make_queue(dead, receives=2)
        self.fill(queue, ["poison", *numbered(3)])
        user = stack.user(["sqs:*"], self.arn(queue))
        keys = {"access_key_id": user.access_key, "secret_access_key": user.secret_key}
        probes = []
        for _ in range(2):
            broker = SqsBroker(region=stack.region, endpoint_url=stack.endpoint_url, **keys)
            probes.append(await self.consume(queue, fail, broker=broker, backoff=AT_ONCE))
        await self.until(lambda: not all(probe.service.status().ready for probe in probes))
        await self.sleep(1.5)
        self.assertEqual([text for probe in probes for text in probe.payloads], ["poison"] * 2)
        self.assertEqual((self.depth(queue), self.depth(dead)), (4, 0))
