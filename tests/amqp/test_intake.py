"""What a subscription takes in is bounded in bytes, and one message always fits."""

import gc
import tracemalloc
from random import Random

from twisted.internet.threads import deferToThread
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.cases import ArtemisCase, EmbeddedCase, RabbitCase
from tests.amqp.recipient import Recipient
from twisted_stream.amqp import intake, links
from twisted_stream.amqp.subscription import credit_to_grant

MIB = 1024 * 1024


def bodies(count, size=MIB):
    return [bytes([number]) * size for number in range(count)]


class Bounded:
    def setUp(self):
        super().setUp()
        self.patch(links, "WINDOW_BYTES", 2 * MIB)

    async def full(self, count=16, broker=None):
        """A recipient with credit for all of `count` large messages, and room for one."""
        self.queue = self.make_queue(credit=100)
        await self.send(self.queue, *bodies(count))
        recipient = await Recipient.open(self, self.queue, 100, room=1, broker=broker)
        await self.until(lambda: recipient.held)
        await self.sleep(0.3)
        return recipient

    async def test_what_waited_for_room_arrives_whole_and_in_order(self):
        recipient = await self.full()
        self.assertEqual(len(recipient.held), 1)
        for body in bodies(16):
            delivery = await recipient.next()
            self.assertTrue(delivery.body == body)
            delivery.accept()
        self.assertEqual(recipient.broker.counters["reconnects", ""], 0)

    async def test_message_larger_than_the_window_fits(self):
        queue = self.make_queue()
        await self.send(queue, *bodies(3, 5 * MIB))
        recipient = await Recipient.open(self, queue, 10, room=1)
        for body in bodies(3, 5 * MIB):
            self.assertTrue((await recipient.next()).body == body)

    async def test_drain_ends_as_room_is_made_and_a_resume_brings_all_back(self):
        recipient = await self.full()
        drained = []
        recipient.subscription.drain().addCallback(drained.append)
        deadline = self.reactor.seconds() + 4
        while recipient.held or not drained:
            self.assertLess(self.reactor.seconds(), deadline)
            if recipient.held:
                recipient.held.pop().release()
            recipient.subscription.refill()
            await self.sleep(0.01)
        recipient.window = 1
        recipient.subscription.resume()
        again = [(await recipient.next()).body[0] for _ in range(16)]
        self.assertEqual(sorted(again), list(range(16)))

    async def test_full_subscription_closes_promptly_and_loses_nothing(self):
        recipient = await self.full()
        recipient.held[0].accept()
        await recipient.subscription.close(30).addTimeout(5, self.reactor)
        await self.until(lambda: self.depth(self.queue) == 15)

    async def test_neighbour_on_a_shared_session_is_not_held_up_for_long(self):
        self.patch(intake, "SHARED_PATIENCE", 0.5)
        session_for = links.Sessions.session_for

        def crowded(sessions, use):
            sessions.limit = 1
            return session_for(sessions, use)

        self.patch(links.Sessions, "session_for", crowded)
        recipient, other = await self.full(), self.make_queue()
        await self.send(other, b"a", b"b")
        neighbour = await Recipient.open(self, other, broker=recipient.broker)
        self.assertEqual([(await neighbour.next()).body for _ in range(2)], [b"a", b"b"])
        self.assertEqual(len(recipient.held), 1)


class Measured(Bounded):
    async def taken_in(self, room):
        """MiB of this process's memory that 16 MiB of messages come to."""
        queue = self.make_queue(credit=100)
        await deferToThread(self.plain.send, queue.name, bodies(16))
        recipient = await Recipient.open(self, queue, 0, room=room)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        recipient.window = 100
        recipient.subscription.refill()
        await self.until(lambda: len(recipient.held) == 16 or not recipient.has_room())
        await self.sleep(0.5)
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / MIB

    async def test_with_no_room_the_rest_stays_at_the_broker(self):
        self.assertLess(await self.taken_in(room=1), 5)

    async def test_body_is_held_once(self):
        self.assertLess(await self.taken_in(room=100 * MIB), 18)


class EmbeddedTests(Bounded, EmbeddedCase):
    pass


class RabbitTests(Measured, RabbitCase):
    queue_type = "quorum"

    @property
    def plain(self):
        return self.rabbit


class ArtemisTests(Measured, ArtemisCase):
    @property
    def plain(self):
        return self.artemis


class GrantTests(SynchronousTestCase):
    def test_grant_stays_in_a_changing_window_and_never_starves_an_idle_slot(self):
        random = Random(5)
        for _ in range(2000):
            window = random.choice([1, 2, 3, 8, 256])
            held, outstanding, vacancies = (random.randrange(10) for _ in range(3))
            more = credit_to_grant(window, held, outstanding, vacancies)
            self.assertIn(more, range(max(0, window - held - outstanding) + 1))
            if held < window and (vacancies or not held):
                self.assertGreater(outstanding + more, 0)
