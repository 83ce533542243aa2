"""What the SQS broker tells the runtime, and what it does with the runtime's demand."""

from zope.interface import implementer

from tests.aws.scripted import ScriptedCase
from tests.embedded.account_client import redrive
from twisted_stream import Refused
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.headers import CRASHES, DUE, RETRY_COUNT
from twisted_stream.interfaces import IRecipient, Outgoing
from twisted_stream.message import Message

DAY = 86_400


@implementer(IRecipient)
class Recipient:
    """Holds what it is given, within a window that the test sets."""

    name = "reader"
    capacity = window = 100
    max_attempts = dead_letter = None
    stop_timeout = 25

    def __init__(self):
        self.held = []
        self.freshness = []
        self.losses = []

    def demand(self):
        return len(self.held), self.capacity - len(self.held), self.window

    def has_room(self):
        return True

    def deliver(self, deliveries, fresh=False):
        self.held += deliveries
        self.freshness.append(fresh)
        self.subscription.refill()

    def adapt(self, capabilities):
        raise AssertionError("a queue's facts are read once")

    def lose(self, deliveries):
        self.losses.append(len(deliveries))


class ContractCase(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.broker = self.started_broker()
        self.recipient = Recipient()
        self.account.declare_queue("jobs")

    def open(self, source="jobs"):
        source = SqsQueue(source) if isinstance(source, str) else source
        subscription = self.recipient.subscription = self.broker.subscribe(source, self.recipient)
        self.addCleanup(lambda: self.finish(subscription.close(), within=5))
        return self.finish(subscription.open())

    def take(self):
        self.open()
        self.recipient.subscription.resume()
        self.advance()

    def send(self, message=None, to="jobs"):
        message = message or Outgoing(b"1", "text/plain")
        errors = []
        message.on_finish = lambda _, error: errors.append(error)
        self.broker.sender(SqsQueue(to)).send(message)
        self.advance(1)
        self.assertEqual(errors, [None])

    def ack_all(self):
        held, self.recipient.held = self.recipient.held, []
        for delivery in held:
            delivery.accept()
        self.recipient.subscription.refill()
        self.advance(1)
        return len(held)


class CopyTests(ContractCase):
    def stand_in(self, original):
        copy = Outgoing.copy_of(original)
        copy.headers |= {RETRY_COUNT: "2", DUE: "5", CRASHES: "1/0"}
        return copy

    def test_a_standard_queue_takes_copies_by_a_route_that_creates_nothing(self):
        source = SqsQueue("jobs", create=True, topics=[SnsTopic("news", create=True)])
        facts = self.open(source)
        self.assertEqual((facts.copy_target, facts.copy_delay), (SqsQueue("jobs"), 900))

    def test_a_fifo_queue_takes_none(self):
        facts = self.open(SqsQueue("jobs.fifo", create=True))
        self.assertEqual((facts.copy_target, facts.copy_delay), (None, 0))

    def test_a_foreign_message_keeps_its_id_through_copies(self):
        self.take()
        self.send(Outgoing.copy_of(Message(b"1")))
        self.send(self.stand_in(self.recipient.held[0]))
        self.send(Outgoing.copy_of(self.recipient.held[1]))
        first = self.account.published("jobs")[0]["MessageId"]
        self.assertEqual([each.id for each in self.recipient.held], [first] * 3)
        self.assertEqual(len({each.metadata["MessageId"] for each in self.recipient.held}), 3)

    def test_an_id_from_another_broker_is_kept(self):
        self.take()
        originals = [Message(b"1", {"message-id": id}) for id in ("order-7", 7, b"\xff")]
        for original in originals:
            self.send(Outgoing.copy_of(original))
        self.assertEqual([each.id for each in self.recipient.held], ["order-7", "7", "ff"])

    def test_a_publish_that_is_sent_twice_has_one_id(self):
        self.take()
        for headers in (None, {"a": "b"}):
            self.front.next("SendMessageBatch", self.front.lose_answer)
            message = Outgoing(b"1", "text/plain")
            message.headers = headers
            self.send(message)
        one, two, three, four = (each.id for each in self.recipient.held)
        self.assertEqual((one, three), (two, four))
        self.assertNotEqual(one, three)

    def test_a_stand_in_that_would_lose_a_header_is_refused(self):
        headers = {"message-id": "a", "content-type": "b"} | {f"h{n}": "x" for n in range(6)}
        with self.assertRaisesRegex(Refused, "11 headers"):
            self.send(self.stand_in(Message(b"1", headers)))

    def test_two_copies_of_one_id_both_reach_a_fifo_queue(self):
        self.account.declare_queue("dead.fifo")
        for _ in range(2):
            self.send(Outgoing.copy_of(Message(b"1", {"message-id": "a"})), to="dead.fifo")
        self.assertEqual(len(self.account.queued("dead.fifo")), 2)

    def test_only_a_first_delivery_of_an_original_is_fresh(self):
        self.take()
        self.send()
        self.recipient.held[0].release()
        self.advance(1)
        self.send(self.stand_in(self.recipient.held[0]))
        self.assertEqual(self.recipient.freshness, [True, False, False])


class RiskTests(ContractCase):
    def risk(self, receives=5, dead_kept=14 * DAY, **attributes):
        self.account.declare_queue("dead", {"MessageRetentionPeriod": dead_kept})
        self.account.declare_queue(
            "jobs", {"RedrivePolicy": redrive("dead", receives)} | attributes
        )
        return "\n".join(self.open().risks)

    def test_a_queue_that_create_made_has_none(self):
        self.assertEqual(self.open(SqsQueue("new", create=True)).risks, ())

    def test_no_redrive_policy(self):
        [risk] = self.open().risks
        self.assertIn("still failing after 4 days; add one", risk)

    def test_a_cap_stands_in_for_a_redrive_policy(self):
        self.recipient.max_attempts = 5
        self.assertEqual(self.open().risks, ())

    def test_a_short_retention(self):
        self.assertIn("after 60 s", self.risk(MessageRetentionPeriod=60))

    def test_a_count_that_a_stop_uses_up(self):
        self.assertIn("maxReceiveCount=1", self.risk(receives=1))

    def test_a_dead_letter_queue_that_keeps_no_longer(self):
        self.assertIn('"dead" keeps messages for 4 days', self.risk(dead_kept=4 * DAY))

    def test_a_dead_letter_queue_that_cannot_be_seen_is_not_guessed_at(self):
        self.account.deny("dead", "GetQueueAttributes")
        self.assertEqual(self.risk(dead_kept=60), "")

    def test_a_dead_letter_queue_that_is_gone(self):
        self.account.fail_next("GetQueueAttributes", "QueueDoesNotExist", name="dead")
        self.assertIn('"dead" does not exist', self.risk())


class WindowTests(ContractCase):
    def test_each_window_is_filled_and_never_passed(self):
        for _ in range(100):
            self.send()
        self.recipient.window = 0
        self.take()
        for window in (0, 1, 2, 4, 9, 16, 1, 0, 32):
            self.recipient.window = window
            self.ack_all()
            polls = self.account.calls["ReceiveMessage"]
            self.advance(5)
            self.assertEqual(len(self.recipient.held), window)
            self.assertEqual(self.account.calls["ReceiveMessage"], polls)

    def test_a_wide_window_brings_full_receives_back(self):
        for _ in range(60):
            self.send()
        self.recipient.window = 1
        self.take()
        for _ in range(9):
            self.ack_all()
        polls = self.account.calls["ReceiveMessage"]
        self.recipient.window = 50
        self.ack_all()
        self.assertEqual(len(self.recipient.held), 50)
        self.assertEqual(self.account.calls["ReceiveMessage"] - polls, 5)

    def test_an_idle_queue_gets_one_long_poll_whatever_the_window(self):
        self.recipient.window = 1
        self.take()
        self.advance(100)
        self.assertEqual(self.account.calls["ReceiveMessage"], 6)
