"""Delays that real RabbitMQ keeps."""

from uuid import uuid4

from twisted.internet.defer import gatherResults
from twisted.internet.threads import deferToThread

from tests.amqp.cases import RabbitCase
from tests.amqp.test_routes import Routes
from tests.support.amqp_client import queue_address
from twisted_stream import AccessDenied, NotFound, Refused, Unavailable
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.kinds.amqp import AmqpKind
from twisted_stream.ops.cli.letters import History, history_of
from twisted_stream.testing.conformance_harness import numbered

PREFIX = "twisted-stream.delay."
DAY = 24 * 3600
FORWARDS = {
    "x-queue-type": "quorum",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
}


class DelayTests(Routes, RabbitCase):
    async def assert_only_delays_fail(self, broker, error, words):
        queue, service = self.make_queue(), await self.start(None, broker)
        await self.assert_fails_alone(service, queue, error, words)

    async def assert_fails_alone(self, service, queue, error, words, delay=1):
        for _ in range(2):
            began = self.reactor.seconds()
            later = service.publish(queue, "later", delay=delay)
            now = service.publish(queue, "now")
            self.assertEqual(str(await self.failure(later, error)).count(words), 1)
            await now
            self.assertLess(self.reactor.seconds() - began, 10)
        self.assertEqual([call.payload for call in await self.take(queue, 2)], ["now", "now"])

    async def test_messages_arrive_by_their_delays_and_never_early(self):
        queue = self.make_queue()
        probe, delays = await self.consume(queue), [3, 1.2, 0.1]
        await probe.service.publish(self.make_queue(), "declares the levels", delay=1)
        began = self.reactor.seconds()
        await gatherResults([probe.service.publish(queue, str(n), delay=n) for n in delays])
        await self.called(probe, 3)
        self.assertEqual(probe.payloads, ["0.1", "1.2", "3"])
        self.assertEqual(probe.attempts, [1, 1, 1])
        for call in probe.calls:
            self.assertTrue(0 <= call.at - began - float(call.payload) < 2, call.at - began)

    async def test_topic_and_exchange_path_reach_each_subscription(self):
        topic = AmqpAddress.topic(f"news/{uuid4().hex}")
        probes = [await self.consume(topic) for _ in range(2)]
        path = AmqpAddress.raw(f"/exchanges/amq.topic/{topic.name.replace('/', '%2F')}")
        began = self.reactor.seconds()
        for destination in (topic, path):
            await probes[0].service.publish(destination, "a", delay=1)
        for probe in probes:
            await self.called(probe, 2)
            self.assertGreaterEqual(probe.calls[0].at - began, 1)

    async def test_delayed_message_is_no_dead_letter_to_the_command_line(self):
        queue = self.make_queue()
        await self.send(queue, "a", delay=1)
        [call] = await self.take(queue, 1)
        self.assertEqual(history_of(call.message, AmqpKind()), History())

    async def test_queue_with_the_longest_name_is_reached(self):
        queue = AmqpAddress.queue(self.rabbit.queue(self, prefix="q" * 242))
        await self.send(queue, "a", delay=1)
        self.assertEqual([message.body for message in await self.receive(queue)], [b"a"])

    async def test_stored_format(self):
        queue, top = self.make_queue(), f"{PREFIX}level.24"
        await self.send(queue, "a", delay=365 * DAY)
        [waiting] = self.rabbit.receive(top)
        levels = [int(name[-2:]) for name in waiting.annotations if "stream-delay-" in name]
        self.assertApproximates(sum(2**level for level in levels), 365 * DAY, 5)
        self.assertEqual(waiting.annotations["x-routing-key"], f"{PREFIX}queue.{queue.name}")
        onward = {"x-message-ttl": 1000 * 2**24, "x-dead-letter-exchange": f"{PREFIX}level.23"}
        self.assertEqual(self.rabbit.info(top)["arguments"], FORWARDS | onward)
        home = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue.name}
        landing = self.rabbit.info(f"{PREFIX}queue.{queue.name}")
        self.assertEqual(landing["arguments"], FORWARDS | home | {"x-message-ttl": 0})

    async def test_message_whose_landing_queue_is_deleted_is_an_orphan(self):
        queue = self.make_queue()
        await self.send(queue, "a", delay=2)
        self.rabbit.delete(f"{PREFIX}queue.{queue.name}")
        [orphan] = await self.receive(AmqpAddress.queue(f"{PREFIX}orphans"))
        self.assertEqual(orphan.body, b"a")

    async def test_full_or_deleted_destination_blocks_no_other(self):
        full = self.make_queue("classic", {"x-max-length": 1, "x-overflow": "reject-publish"})
        gone, queue, service = self.make_queue(), self.make_queue(), await self.start()
        for blocked in (full, gone):
            self.addCleanup(self.rabbit.delete, f"{PREFIX}queue.{blocked.name}")
            await gatherResults([service.publish(blocked, n, delay=2) for n in numbered(100)])
        self.rabbit.delete(gone.name)
        await gatherResults([service.publish(queue, n, delay=2) for n in numbered(100)])
        await self.take(queue, 100)

    async def test_missing_queue_is_not_found_and_gets_no_landing_queue(self):
        queue, service = self.missing_queue(), await self.start()
        await self.failure(service.publish(queue, "a", delay=1), NotFound)
        self.assertIsNone(self.rabbit.info(f"{PREFIX}queue.{queue.name}"))

    async def test_missing_queue_is_created_if_its_descriptor_says_so(self):
        queue = AmqpAddress.queue(self.rabbit.name(self), create=True)
        await self.send(queue, "a", delay=1)
        self.assertEqual([message.body for message in await self.receive(queue)], [b"a"])

    async def test_delay_queues_can_be_turned_off(self):
        def broker():
            return AmqpBroker(self.rabbit.url, delay_queues=False)

        await self.assert_only_delays_fail(broker(), Refused, "delay_queues")
        self.assertEqual((await self.facts(self.make_queue(), broker())).copy_delay, 0)
        self.assertEqual((await self.facts(self.make_queue())).copy_delay, 366 * DAY)

    async def test_delay_past_a_year_is_refused(self):
        queue, service = self.make_queue(), await self.start()
        await self.assert_fails_alone(service, queue, Refused, "366 days", delay=367 * DAY)

    async def test_conflicting_declaration_is_refused(self):
        queue, service = self.make_queue(), await self.start()
        landing = f"{PREFIX}queue.{queue.name}"
        self.rabbit.declare(landing)
        self.addCleanup(self.rabbit.manage, "DELETE", queue_address(landing))
        await self.assert_fails_alone(service, queue, Refused, "other arguments")

    def user(self, configure, write, read):
        name = f"user-{uuid4().hex[:8]}"
        self.rabbit.ctl("add_user", name, "s3cret")
        self.rabbit.ctl("set_permissions", name, configure, write, read)
        return AmqpBroker(self.rabbit.url, username=name, password="s3cret")

    async def test_user_without_the_rights_is_told_which(self):
        broker = self.user("^$", r"^amq\.default$", "^$")
        await self.assert_only_delays_fail(broker, AccessDenied, "configure, write and read")

    async def test_documented_rights_are_enough(self):
        ours, queue = r"^twisted-stream\.delay\..*", self.make_queue()
        service = await self.start(None, self.user(ours, rf"{ours}|^amq\.default$", ours))
        await service.publish(queue, "a", delay=1)
        self.assertEqual([message.body for message in await self.receive(queue)], [b"a"])

    async def test_first_delay_in_an_alarm_fails_soon_and_works_after_it(self):
        queue, service = self.make_queue(), await self.start()
        self.addCleanup(self.rabbit.ctl, "set_vm_memory_high_watermark", "0.6")
        await deferToThread(self.rabbit.ctl, "set_vm_memory_high_watermark", "0")
        began = self.reactor.seconds()
        error = await self.failure(service.publish(queue, "a", delay=1), Unavailable)
        self.assertIn("alarm", str(error))
        self.assertLess(self.reactor.seconds() - began, 10)
        await deferToThread(self.rabbit.ctl, "set_vm_memory_high_watermark", "0.6")
        await service.publish(queue, "b")
        await service.publish(queue, "c", delay=1)
        self.assertEqual([message.body for message in await self.receive(queue, 2)], [b"b", b"c"])

    async def test_delay_outlives_a_crash_of_the_broker(self):
        queue = self.make_queue("quorum")
        await self.send(queue, "declares the queues", delay=2)
        await self.receive(queue)
        began = self.reactor.seconds()
        await self.send(queue, *numbered(100), delay=11)
        self.rabbit.kill()
        await deferToThread(self.rabbit.start)
        calls = await self.take(queue, 100)
        self.assertEqual(sorted(call.payload for call in calls), numbered(100))
        self.assertGreaterEqual(calls[0].at - began, 11)
