"""Handlers fail for a long time, on queues whose limits would discard their messages."""

from collections import Counter
from dataclasses import dataclass
from uuid import uuid4

from proton import Message
from twisted.internet.threads import deferToThread

from tests.amqp.cases import app_reading
from tests.amqp.wire import DATA, section
from tests.bad_day.cases import AT_ONCE, Artemis, Outage, Rabbit, Sqs, fail
from tests.support.artemis import KILL_SLOW_CONSUMERS, NO_DEAD_LETTERS
from twisted_stream import Backoff, Breaker, ConfigError, Outcome
from twisted_stream.amqp import AmqpAddress, AmqpBroker
from twisted_stream.testing.conformance_harness import numbered


class Dependency:
    """A handler that fails until `is_up` is set, and always for a text that starts with "bad"."""

    def __init__(self, is_up=False):
        self.is_up = is_up
        self.handled = []

    def __call__(self, text, ctx):
        if not self.is_up or text.startswith("bad"):
            raise Outage
        self.handled.append(text)


class Breaking:
    async def test_open_breaker_spends_no_attempts(self):
        queue, dead, dependency = self.make_queue(), self.make_queue(), Dependency()
        self.fill(queue, numbered(30))
        options = {"max_attempts": 5, "dead_letter": dead, "backoff": AT_ONCE}
        probe = await self.consume(
            queue, dependency, breaker=Breaker(after=3, on=Outage), **options
        )
        await self.called(probe, 4)
        dependency.is_up = True
        await self.until_handled(dependency.handled, numbered(30))
        await self.leaves(probe, queue, 0)
        self.assertEqual(self.depth(dead), 0)
        self.assertGreater(probe.calls[3].at - probe.calls[2].at, 0.5)


class OnAmqp(Breaking):
    async def assert_outage_loses_nothing(self, queue, **options):
        """Each message fails more often than any default limit allows."""
        dependency, texts = Dependency(), numbered(10)
        self.fill(queue, texts)
        probe = await self.consume(queue, dependency, backoff=AT_ONCE, **options)
        await self.until(
            lambda: all(Counter(probe.payloads)[text] > 22 for text in texts),
            lambda: f"{Counter(probe.payloads)}\n{self.log}",
        )
        dependency.is_up = True
        await self.until_handled(dependency.handled, texts)
        await self.leaves(probe, queue, 0)

    async def assert_restarts_keep_a_delay(self, queue):
        def later(text, ctx):
            return Outcome.retry_after(3) if ctx.attempt == 1 else None

        self.fill(queue, ["a"])
        options = {"max_attempts": 5, "dead_letter": self.make_queue()}
        probes = [await self.consume(queue, later, **options)]
        await self.called(probes[0], 1)
        for _ in range(11):
            await probes[-1].service.stopService()
            probes.append(await self.consume(queue, later, **options))
        await self.until(lambda: sum(len(probe.calls) for probe in probes) >= 2)
        await self.leaves(probes[-1], queue, 0)
        first, second = [call for probe in probes for call in probe.calls]
        self.assertEqual((first.attempt, second.attempt), (1, 2))
        self.assertGreaterEqual(second.at - first.at, 3)


class RabbitTests(OnAmqp, Rabbit):
    async def test_outage_under_a_hidden_limit_loses_nothing(self):
        queue = self.make_queue("quorum", {"x-delivery-limit": -1})
        self.set_policy(queue, {"delivery-limit": 5})
        await self.assert_outage_loses_nothing(queue)

    async def test_outage_loses_nothing_for_a_user_who_may_not_write(self):
        queue, user = self.make_queue(), f"reader-{uuid4().hex[:8]}"
        self.rabbit.ctl("add_user", user, "s3cret")
        self.rabbit.ctl("set_permissions", user, "^$", "^$", f"^{queue.name}$")
        broker = AmqpBroker(self.rabbit.url, username=user, password="s3cret")
        await self.assert_outage_loses_nothing(queue, broker=broker)

    async def test_message_that_cuts_the_connection_takes_no_neighbour_with_it(self):
        queue = self.make_queue("quorum", {"x-delivery-limit": 2})
        self.drop_at(b"poison")
        self.fill(queue, ["poison", *numbered(20)])
        probe = await self.consume(queue, broker=self.proxied())
        await self.called(probe, 20)
        self.assertEqual(sorted(probe.payloads), numbered(20))

    async def test_created_queue_keeps_what_runs_out_of_attempts(self):
        queue = AmqpAddress.queue(self.rabbit.name(self), create=True)
        dead = AmqpAddress.queue(f"{queue.name}-dead")
        self.addCleanup(self.rabbit.delete, dead.name)
        probe = await self.consume(queue, fail, max_attempts=5, backoff=AT_ONCE)
        self.fill(queue, numbered(10))
        await self.holds(dead, 10)
        self.assertEqual(Counter(probe.payloads), dict.fromkeys(numbered(10), 5))

    async def test_cap_that_would_discard_is_refused(self):
        app = app_reading(self.make_queue(), max_attempts=5)
        self.assertIn("set dead_letter", str(await self.refusal_to_start(app, ConfigError)))

    async def test_restarts_keep_a_delay(self):
        await self.assert_restarts_keep_a_delay(self.make_queue())

    async def test_failing_messages_do_not_starve_good_ones(self):
        queue, dependency = self.make_queue(), Dependency(is_up=True)
        self.fill(queue, [*["bad"] * 1500, *numbered(100)])
        await self.consume(queue, dependency, backoff=Backoff(600, 600))
        await self.until_handled(dependency.handled, numbered(100))

    async def test_undecodable_messages_do_not_starve_good_ones(self):
        queue = self.make_queue()
        self.fill(queue, [*["junk"] * 1500, *map(str, range(100))])
        probe = await self.consume(queue, takes=int)
        await self.called(probe, 100)

    async def test_full_queue_that_refuses_copies_drains_after_an_outage(self):
        queue = self.make_queue("classic", {"x-overflow": "reject-publish"})
        dependency = Dependency()
        self.fill(queue, numbered(1500))
        self.set_policy(queue, {"max-length": 10})
        probe = await self.consume(queue, dependency, backoff=AT_ONCE)
        await self.called(probe, 1000)
        dependency.is_up = True
        await self.until_handled(dependency.handled, numbered(1500))
        await self.leaves(probe, queue, 0)

    async def test_message_that_expires_during_its_delay_is_not_handled_again(self):
        dead = self.make_queue()
        to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead.name}
        queue = self.make_queue("classic", to_dead)
        probe = await self.consume(queue, lambda *_: Outcome.retry_after(2))
        self.fill(queue, [Message("a", ttl=1.5, durable=True)])
        await self.holds(dead, 1)
        self.assertLessEqual(len(probe.calls), 1)

    async def test_exit_or_a_full_memory_in_a_decoder_fails_that_delivery_alone(self):
        queue, dead, errors = self.make_queue(), self.make_queue(), [SystemExit, MemoryError]

        @dataclass
        class Touchy:
            def __post_init__(self):
                if errors:
                    raise errors.pop()

        self.fill(queue, ["{}"] * 3)
        options = {"dead_letter": dead, "backoff": AT_ONCE}
        probe = await self.consume(queue, takes=Touchy, broker=self.proxied(), **options)
        await self.called(probe, 3)
        await self.leaves(probe, queue, 0)
        self.assertEqual((errors, self.proxy.accepted, self.depth(dead)), ([], 1, 0))
        self.flushLoggedErrors(SystemExit, MemoryError)


class ArtemisTests(OnAmqp, Artemis):
    async def test_outage_loses_nothing_with_no_dead_letter_address(self):
        await self.assert_outage_loses_nothing(self.make_queue(NO_DEAD_LETTERS))

    async def test_restarts_keep_a_delay(self):
        await self.assert_restarts_keep_a_delay(self.make_queue(NO_DEAD_LETTERS))

    async def assert_runs_exactly(self, times, queue):
        dead = self.make_queue()
        options = {"max_attempts": times, "dead_letter": dead}
        probe = await self.consume(queue, lambda *_: Outcome.retry(), **options)
        await self.holds(dead, 1)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.attempts, list(range(1, times + 1)))

    async def test_cap_above_the_broker_s_limit_is_exact(self):
        queue = self.make_queue()
        self.fill(queue, ["a"])
        await self.assert_runs_exactly(15, queue)

    async def test_cap_is_exact_for_a_body_that_the_broker_does_not_count(self):
        queue = self.make_queue()
        self.fill(queue, ["a" * 150_000])
        await self.assert_runs_exactly(3, queue)

    async def test_cap_is_exact_with_no_header_section_on_another_address(self):
        address, name = self.artemis.name(self, "address"), self.artemis.name(self)
        self.artemis.declare(name, address)
        with self.artemis.connect() as connection:
            link = connection.create_sender(f"{address}::{name}").link
            delivery = link.delivery("1")
            link.stream(section(DATA, b"a"))
            link.advance()
            connection.wait(lambda: delivery.settled)
        await self.assert_runs_exactly(3, AmqpAddress.queue(name))

    async def test_failing_messages_do_not_stall_a_paging_queue(self):
        paging = {"maxSizeBytes": 2**21, "pageSizeBytes": 2**20, "maxReadPageBytes": 20 * 2**20}
        queue, dependency = self.make_queue(paging), Dependency(is_up=True)
        await deferToThread(self.fill, queue, [*["bad".ljust(80_000)] * 350, *numbered(20)])
        await self.consume(queue, dependency, backoff=Backoff(600, 600))
        await self.until_handled(dependency.handled, numbered(20))

    async def test_slow_consumer_that_is_cut_off_loses_nothing(self):
        queue = self.make_queue(KILL_SLOW_CONSUMERS | NO_DEAD_LETTERS | {"maxDeliveryAttempts": 3})
        self.fill(queue, numbered(20))
        handled = []

        async def slow_until_cut_off(text, ctx):
            await self.until(lambda: self.proxy.accepted > 2)
            handled.append(text)

        probe = await self.consume(queue, slow_until_cut_off, broker=self.proxied())
        await self.until_handled(handled, numbered(20))
        await self.leaves(probe, queue, 0)


class SqsTests(Breaking, Sqs):
    pass
