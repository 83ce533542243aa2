import time

from proton import ConnectionException, Delivery, Message, ProtonException
from twisted.trial.unittest import SynchronousTestCase

from tests.support.amqp_client import PlainClient
from tests.support.artemis import (
    KILL_SLOW_CONSUMERS,
    NO_AUTO_CREATE,
    NO_DEAD_LETTERS,
    OLDEST,
    PAGING,
    artemis,
    private_artemis,
)
from tests.support.sockets import listening_hosts


class ArtemisTests(SynchronousTestCase):
    def setUp(self):
        self.broker = artemis()

    def bodies(self, queue, count=1, timeout=10):
        return [message.body for message in self.broker.receive(queue, count, timeout)]

    def fail_deliveries(self, queue, count):
        with self.broker.connect() as connection:
            receiver = connection.create_receiver(f"{queue}::{queue}", credit=1)
            for _ in range(count):
                receiver.receive(10)
                receiver.fetcher.unsettled[0].local.failed = True
                receiver.settle(Delivery.MODIFIED)
            receiver.close()

    def refusal(self, user, address):
        with PlainClient(user.url).connect() as connection:
            return str(self.assertRaises(ProtonException, connection.create_receiver, address))

    def test_receive_takes_only_what_was_asked_for(self):
        queue = self.broker.queue(self)
        self.broker.send(queue, [b"a", "b", Message(body="c")])
        self.assertEqual((self.bodies(queue, 2), self.broker.depth(queue)), ([b"a", b"b"], 1))

    def test_topic_copies_to_its_queues_and_takes_them_along_when_deleted(self):
        topic = self.broker.topic(self)
        self.broker.declare(f"{topic}-all", topic, multicast=True)
        self.broker.declare(f"{topic}-none", topic, multicast=True, filter_string="a = 1")
        self.broker.send(topic, ["a"], multicast=True)
        self.assertEqual([self.broker.depth(q) for q in sorted(self.broker.queues(topic))], [1, 0])
        self.assertEqual(self.bodies(f"{topic}-all"), [b"a"])
        self.broker.delete(topic)
        self.assertNotIn(f"{topic}-all", self.broker.queues())

    def test_last_attempt_leads_to_the_dead_letter_queue_unless_there_is_none(self):
        self.broker.manage("queue.DLQ", "removeAllMessages")
        for settings in (NO_DEAD_LETTERS, {}):
            queue = self.broker.queue(self, maxDeliveryAttempts=2, **settings)
            self.broker.send(queue, [queue])
            self.fail_deliveries(queue, 2)
        self.assertEqual(self.bodies("DLQ", 2, timeout=1), [queue.encode()])

    def test_redelivery_waits_for_its_delay(self):
        queue = self.broker.queue(self, redeliveryDelay=500)
        self.broker.send(queue, ["a"])
        began = time.monotonic()
        self.fail_deliveries(queue, 2)
        self.assertGreaterEqual(time.monotonic() - began, 0.49)

    def test_small_address_pages(self):
        queue = self.broker.queue(self, **PAGING)
        self.broker.send(queue, [bytes(1000)] * 200)
        self.assertGreater(self.broker.attribute(f"address.{queue}", "numberOfPages"), 1)

    def test_slow_consumer_is_cut_off(self):
        queue = self.broker.queue(self, **KILL_SLOW_CONSUMERS)
        self.broker.send(queue, ["a"] * 100)
        with self.assertRaises(ProtonException), self.broker.connect() as connection:
            connection.create_receiver(f"{queue}::{queue}", credit=1)
            connection.wait(lambda: False)
        self.assertIn("identified as 'slow.'", self.broker.log_file.read_text())

    def test_missing_address_is_not_created_where_that_is_off(self):
        name = self.broker.name(self, **NO_AUTO_CREATE)
        self.assertRaises(ProtonException, self.broker.send, name, ["a"])
        self.assertNotIn(name, self.broker.addresses())

    def test_user_reads_only_where_that_was_granted(self):
        user, granted, other = self.broker.user("send"), *map(self.broker.queue, [self, self])
        self.broker.grant(user, granted, "consume")
        with PlainClient(user.url).connect() as connection:
            connection.create_sender(f"{granted}::{granted}").send(Message("a"))
            self.assertEqual(connection.create_receiver(granted).receive(10).body, "a")
        self.assertIn("CONSUME", self.refusal(user, other))

    def test_listens_on_loopback_alone(self):
        self.assertEqual(listening_hosts(self.broker.pid), {"127.0.0.1"})


class PrivateBrokerTests(SynchronousTestCase):
    def test_it_has_its_own_settings_and_keeps_messages_over_a_crash_and_a_restart(self):
        address = '<address name="q"><anycast><queue name="q"/></anycast></address>'
        broker = private_artemis(self, OLDEST, f"<name>own</name><addresses>{address}</addresses>")
        broker.start()
        self.assertEqual(broker.attribute("broker", "name"), "own")
        self.assertEqual(broker.attribute("broker", "version"), OLDEST)
        self.assertLessEqual({"q", "DLQ"}, set(broker.queues()))
        broker.send("q", [b"kept"])
        broker.kill()
        self.assertRaises(ConnectionException, broker.depth, "q")
        broker.start()
        broker.restart()
        self.assertEqual([message.body for message in broker.receive("q")], [b"kept"])
