"""Attempts and delivery limits on RabbitMQ's queue types."""

from uuid import uuid4

from proton import Message
from twisted.internet.defer import Deferred

from tests.amqp.cases import RabbitCase, app_reading
from tests.amqp.wire import DATA, section
from twisted_stream import AccessDenied, Outcome
from twisted_stream.amqp import AmqpBroker, probation
from twisted_stream.plumbing.waiting import Latch

PAST_THE_LIMIT = 24


def retry(*_):
    return Outcome.retry()


def hold(*_):
    return Deferred()


class AttemptTests(RabbitCase):
    def make_rejecting_queue(self, type, arguments=None):
        """A queue, and the one that its dead-letter exchange leads to."""
        dead = self.make_queue()
        policy = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead.name}
        return self.make_queue(type, policy | (arguments or {})), dead

    async def test_fifth_delivery_is_rejected_to_the_broker_s_dead_letter_exchange(self):
        for type in ("classic", "quorum"):
            queue, dead = self.make_rejecting_queue(type)
            self.rabbit.send(queue.name, ["a"])
            probe = await self.consume(queue, retry, max_attempts=5)
            [letter] = await self.receive(dead)
            await self.leaves(probe, queue, 0)
            self.assertEqual((letter.body, probe.attempts), (b"a", [1, 2, 3, 4, 5]))

    async def test_message_with_no_header_section_gets_five_deliveries_too(self):
        for type in ("classic", "quorum"):
            queue, dead = self.make_rejecting_queue(type)
            self.send_encoded(queue, section(DATA, b"a"))
            probe = await self.consume(queue, retry, max_attempts=5)
            self.assertEqual(len(await self.receive(dead)), 1)
            self.assertEqual(probe.attempts, [1, 2, 3, 4, 5])

    async def test_retry_count_of_another_service_is_carried_on(self):
        queue = self.make_queue()
        counts = {"3": 4, "-1": 1, "many": 1, "9" * 30: 1}
        self.rabbit.send(
            queue.name, [Message(c, properties={"x-ruststream-retry-count": c}) for c in counts]
        )
        self.assertEqual({c.payload: c.attempt for c in await self.take(queue, 4)}, counts)

    async def test_low_delivery_limit_loses_nothing(self):
        for limit in (0, 1, 3):
            queue = self.make_queue("quorum", {"x-delivery-limit": limit})
            self.rabbit.send(queue.name, ["a"])
            probe = await self.consume(queue, retry)
            await self.called(probe, 10)
            await self.leaves(probe, queue, 1)
            self.assertEqual(probe.attempts[:10], list(range(1, 11)))

    async def test_delivery_limit_with_a_dead_letter_exchange_is_left_to_apply(self):
        queue, dead = self.make_rejecting_queue("quorum", {"x-delivery-limit": 3})
        self.rabbit.send(queue.name, ["a"])
        probe = await self.consume(queue, retry)
        self.assertEqual(len(await self.receive(dead)), 1)
        self.assertEqual(probe.attempts, [1, 2, 3, 4])

    async def test_repeated_stops_lose_nothing_to_the_default_limit_and_cost_no_attempt(self):
        queue = self.make_queue("quorum")
        self.rabbit.send(queue.name, ["a", "b", "c"])
        for _ in range(PAST_THE_LIMIT):
            probe = await self.consume(queue, hold, service={"shutdown_timeout": 0.05})
            await self.called(probe, 1)
            await probe.service.stopService()
        calls = await self.take(queue, 3)
        self.assertEqual({c.payload: c.attempt for c in calls}, {"a": 1, "b": 1, "c": 1})

    async def test_repeated_lost_connections_lose_nothing_to_the_default_limit(self):
        self.patch(probation, "HEALTHY_SPELL", 0)
        queue = self.make_queue("quorum", credit=50)
        self.rabbit.send(queue.name, ["a"])
        options = {"concurrency": 50, "service": {"shutdown_timeout": 0}}
        probe = await self.consume(queue, hold, broker=self.proxied(), **options)
        for cuts in range(1, PAST_THE_LIMIT):
            await self.called(probe, cuts)
            await self.proxy.cut()
        await self.called(probe, PAST_THE_LIMIT)
        await probe.service.stopService()
        self.assertEqual([message.body for message in await self.receive(queue)], [b"a"])

    async def test_full_queue_that_refuses_the_copy_keeps_the_original(self):
        full = {"x-max-length": 1, "x-overflow": "reject-publish"}
        queue, gate = self.make_queue(arguments=full, credit=1), Latch()
        probe = await self.consume(queue, lambda *_: None if gate.is_set else gate.wait())
        await probe.service.publish(queue, "a")
        await self.called(probe, 1)
        probe.service.pause("probe")
        await probe.service.publish(queue, "b")
        gate.set(Outcome.retry())
        await self.until(lambda: "a retry copy failed" in self.log)
        await self.leaves(probe, queue, 2)

    async def test_reader_without_write_permission_retries_in_place_and_says_so(self):
        user, queue, closed = f"reader-{uuid4().hex[:8]}", self.make_queue(), self.make_queue()
        self.rabbit.ctl("add_user", user, "s3cret")
        self.rabbit.ctl("set_permissions", user, "^$", "^$", f"^{queue.name}$")

        def login():
            return AmqpBroker(self.rabbit.url, username=user, password="s3cret")

        self.rabbit.send(queue.name, ["a"])
        outcomes = [Outcome.ack(), Outcome.retry(), Outcome.retry()]
        probe = await self.consume(queue, lambda *_: outcomes.pop(), broker=login())
        await self.called(probe, 3)
        await self.failure(probe.service.publish(queue, "b"), AccessDenied)
        await self.leaves(probe, queue, 0)
        self.assertEqual(self.log.count("a retry copy failed, so retries wait in this process"), 1)
        error = await self.refusal_to_start(app_reading(closed), AccessDenied, login())
        self.assertIn(closed.name, str(error))
