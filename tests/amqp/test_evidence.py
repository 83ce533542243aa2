"""What a delivery shows of its past and its expiry, on each broker."""

import time
from random import Random

from proton import Message, symbol
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.cases import ArtemisCase, EmbeddedCase, RabbitCase
from tests.amqp.recipient import Recipient
from twisted_stream.amqp import sections
from twisted_stream.headers import RETRY_COUNT


def message(body=b"x", **fields):
    return Message(body, inferred=True, durable=True, **fields)


class Evidence:
    async def history(self, queue, settlements, read, sent=b"x"):
        """What `read` finds in one message, at first and after each settlement."""
        self.plain.send(queue.name, [sent])
        self.recipient = await Recipient.open(self, queue)
        delivery = await self.recipient.next()
        found = [read(delivery)]
        for settlement in settlements:
            delivery.retry(0) if settlement == "retry" else delivery.release()
            delivery = await self.recipient.next()
            found.append(read(delivery))
        return found

    async def test_only_a_message_with_no_past_expiry_or_kit_header_is_fresh(self):
        queue, later = self.make_queue(), time.time() + 60
        marked = [
            message(ttl=60),
            message(expiry_time=later),
            message(expiry_time=later, creation_time=later - 60, group_id="k"),
            message(properties={RETRY_COUNT: 1}),
        ]
        plain = [message(), message(creation_time=1.7e9, group_id="k")]
        self.plain.send(queue.name, [*plain, *marked, *plain])
        recipient = await Recipient.open(self, queue)
        for _ in range(7):
            (await recipient.next()).accept()
        (await recipient.next()).retry(0)
        await recipient.next()
        self.assertEqual(recipient.fresh, [True] * 2 + [False] * 4 + [True] * 2 + [False])

    async def test_expiry_is_the_absolute_time_or_else_the_ttl_from_receipt(self):
        queue, later = self.make_queue(), int(time.time()) + 600
        self.plain.send(queue.name, [message(), message(ttl=9, expiry_time=later), message(ttl=60)])
        recipient = await Recipient.open(self, queue, 3)
        never, absolute, relative = [(await recipient.next()).expires_at for _ in range(3)]
        self.assertEqual((never, absolute), (None, later))
        self.assertApproximates(relative, time.time() + 60, 5)


class RabbitTests(Evidence, RabbitCase):
    @property
    def plain(self):
        return self.rabbit

    async def test_classic_redelivery_is_one_crash_and_worn(self):
        def read(each):
            return each.returns(), each.crashes(), each.is_worn(), each.retry_is_counted()

        found = await self.history(self.make_queue(), ["retry", "release"], read)
        self.assertEqual(found, [(0, 0, False, False), *[(0, 1, True, False)] * 2])

    async def test_quorum_counts_failures_and_not_releases(self):
        found = await self.history(
            self.make_queue("quorum"),
            ["release", "retry", "retry"],
            lambda each: (each.returns(), each.crashes()),
        )
        self.assertEqual(found, [(0, 0), (0, 0), (1, 1), (2, 2)])

    async def test_quorum_is_worn_before_any_limit_seen_or_hidden(self):
        for limit, returns in {-1: 2, 20: 2, 3: 2, 2: 1, 1: 1}.items():
            queue = self.make_queue("quorum", {"x-delivery-limit": limit})
            found = await self.history(queue, ["release"] * returns, lambda each: each.is_worn())
            self.assertEqual(found, [False] * returns + [True], limit)

    async def test_at_a_limit_of_zero_a_message_is_worn_only_once_intake_stops(self):
        queue = self.make_queue("quorum", {"x-delivery-limit": 0})
        [delivery] = await self.history(queue, [], lambda each: each)
        self.assertFalse(delivery.is_worn())
        await self.recipient.subscription.drain()
        self.assertTrue(delivery.is_worn())

    async def test_expired_message_goes_to_the_dead_letter_exchange_and_is_new_there(self):
        dead = self.make_queue()
        route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead.name}
        queue = self.make_queue("quorum", route)
        self.rabbit.send(queue.name, [message(expiry_time=1.7e9)])
        recipient = await Recipient.open(self, queue)
        (await recipient.next()).release()
        (await recipient.next()).expire()
        recipient.subscription.refill()
        letter = await (await Recipient.open(self, dead)).next()
        self.assertEqual((letter.crashes(), letter.is_worn()), (0, False))

    async def test_copy_that_waited_out_a_ttl_has_not_crashed(self):
        queue = self.make_queue()
        route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue.name}
        level = self.make_queue("quorum", {**route, "x-message-ttl": 0})
        self.rabbit.send(level.name, [message(properties={RETRY_COUNT: 1})])
        copy = await (await Recipient.open(self, queue)).next()
        self.assertEqual((copy.crashes(), copy.is_worn()), (0, True))


class ArtemisTests(Evidence, ArtemisCase):
    @property
    def plain(self):
        return self.artemis

    async def test_failures_are_counted_and_never_wear(self):
        found = await self.history(
            self.make_queue(),
            ["release", "retry", "retry"],
            lambda each: (each.returns(), each.crashes(), each.is_worn()),
        )
        self.assertEqual(found, [(0, 0, False), (0, 0, False), (1, 1, False), (2, 2, False)])

    async def test_retry_is_said_to_be_counted_just_where_it_is(self):
        for size, counted in {99_000: True, 103_000: False}.items():
            found = await self.history(
                self.make_queue(),
                ["retry"],
                lambda each: (each.retry_is_counted(), each.returns()),
                bytes(size),
            )
            self.assertEqual(found, [(counted, 0), (counted, int(counted))])

    async def test_message_expired_by_our_clock_waits_for_the_brokers_and_does_not_return(self):
        expired = self.make_queue()
        queue = self.make_queue({"expiryAddress": expired.name})
        self.artemis.send(queue.name, [message(expiry_time=time.time() + 2), b"next"])
        recipient = await Recipient.open(self, queue)
        (await recipient.next()).expire()
        self.assertEqual((await recipient.next()).body, b"next")
        self.assertEqual([each.body for each in await self.receive(expired)], [b"x"])


class EmbeddedTests(EmbeddedCase):
    async def test_expired_message_leaves_the_queue(self):
        queue = self.make_queue()
        recipient = await Recipient.open(self, queue)
        self.server.put(queue.name, bytes(message(ttl=1).encode()))
        (await recipient.next()).expire()
        recipient.subscription.refill()
        await self.until(lambda: self.depth(queue) == 0)
        self.assertEqual(recipient.held, [])


class QuickTestTests(SynchronousTestCase):
    def test_no_absolute_expiry_is_missed(self):
        random = Random(12)
        for _ in range(500):
            fields = {
                "id": "i" * random.randrange(400),
                "creation_time": random.uniform(1, 2e9),
                "group_id": "k",
                "reply_to_group_id": "g",
                "properties": {"a": 1},
                "annotations": {symbol("x-opt-a"): 1},
            }
            chosen = dict(random.sample(sorted(fields.items()), random.randrange(len(fields))))
            raw = bytes(message(expiry_time=random.uniform(1, 4e9), **chosen).encode())
            self.assertTrue(sections.may_expire(raw[: sections.split(raw)[0]]), raw)

    def test_creation_times_are_not_taken_for_expiries(self):
        each = [message(creation_time=1.8e9 + n / 1000).encode() for n in range(300)]
        header = b"\x00Sp\xc0\x06\x05A@@AC"
        heads = [raw[raw.index(b"\x00Ss") : sections.split(bytes(raw))[0]] for raw in each]
        self.assertFalse(sections.may_expire(header.join(heads)))
