"""What users' code is given of a delivery, and told of its settlement."""

from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, Kit, on_both_kinds
from twisted_stream import BrokerError, ConfigError, Context, Json, Message, Outcome


@on_both_kinds
class Received(Kit):
    def test_a_message_cannot_be_settled(self):
        seen = []
        self.mount(
            lambda job, ctx: seen.append(ctx.message),
            after_settle=[lambda it: seen.append(it.message)],
        )
        self.start().publish("jobs", Job(1))
        self.assertEqual([each.decode(Job) for each in seen], [Job(1), Job(1)])
        for name in ("accept", "reject", "retry", "release"):
            self.assertFalse(any(hasattr(each, name) for each in seen), name)

    def test_a_handler_cannot_change_the_headers_of_its_dead_letter(self):
        def work(job: Job, ctx: Context):
            ctx.message.headers.clear()
            return Outcome.drop()

        self.mount(work, dead_letter="dead")
        t = self.start()
        t.publish("jobs", Job(1), headers={"tenant": "a"})
        [letter] = t.queued("dead")
        self.assertEqual((letter.header("tenant"), letter.header("other")), ("a", None))

    def test_a_hook_hears_that_a_settlement_did_not_happen(self):
        handled, gate = [], Deferred()
        self.mount(lambda job: None if handled else gate, after_settle=[handled.append])
        t = self.start()
        t.publish("jobs", Job(1))
        if self.kind == "amqp":
            t.service.brokers["amqp"].endpoint.hang_up("client")
        else:
            t.fail_next_settle("jobs")
        gate.callback(None)
        t.advance(0)
        self.assertIsInstance(handled[0].settle_error, BrokerError)

    def test_a_hook_hears_of_no_error_after_a_plain_ack(self):
        handled = []
        self.mount(lambda job: None, after_settle=[handled.append])
        self.start().publish("jobs", Job(1))
        self.assertEqual([each.settle_error for each in handled], [None])


class ValueTests(SynchronousTestCase):
    def test_an_unknown_outcome_is_refused(self):
        self.assertIn("'nack'", str(self.assertRaises(ConfigError, Outcome, "nack")))
        self.assertRaises(ConfigError, Outcome, "retry", -1)

    def test_a_message_builds_each_decoder_once(self):
        built = []

        class Counting(Json):
            def decoder(self, payload_type):
                built.append(payload_type)
                return super().decoder(payload_type)

        codec = Counting()
        self.assertEqual([Message(b"%d" % n).decode(int, codec) for n in range(3)], [0, 1, 2])
        self.assertEqual(built, [int])
