"""``Policy`` and the examination of suspects, as tables over capabilities and options."""

from itertools import product

from twisted.trial.unittest import SynchronousTestCase

from twisted_stream import BROKER, DISCARD, FAIL_FAST, ConfigError, DecodeError, Outcome
from twisted_stream.aws import SqsQueue
from twisted_stream.declaration.options import completed
from twisted_stream.headers import CRASHES, RETRY_COUNT
from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.runtime.consume.policy import Policy, Step, Unrun
from twisted_stream.runtime.consume.suspicion import Finding, Witness, examine

OWN, DEAD = SqsQueue("own"), SqsQueue("dead")
RABBIT = {"rejects": True, "copy_target": OWN, "keeps_rejected": False}
SOURCES = {
    "classic": RABBIT,
    "quorum": RABBIT | {"delivery_limit": 20},
    "quorum with exchange": RABBIT | {"delivery_limit": 3, "keeps_rejected": True},
    "guessed": RABBIT | {"delivery_limit": 20, "keeps_rejected": None},
    "created": RABBIT | {"redrive_target": DEAD},
    "artemis": {"rejects": True, "copy_target": OWN, "counts_retries": True},
    "routeless": {"rejects": True, "counts_retries": True},
    "at most once": {"rejects": True, "at_most_once": True},
    "standard": {"delays": True, "copy_target": OWN},
    "redriven": {"delays": True, "copy_target": OWN, "redrive_target": DEAD, "redrive_after": 5},
    "fifo": {"delays": True, "ordered": True, "redrive_target": DEAD, "redrive_after": 5},
}
ACK, RETRY, DROP = Outcome.ack(), Outcome.retry(), Outcome.drop()
LATER, DEFER = Outcome.retry_after(60), Outcome.defer(60)
RAISED, JUNK = ValueError(), Unrun(DecodeError("junk"))
CAPPED = {"max_attempts": 3, "dead_letter": "dead"}


class Arrival(Delivery):
    def __init__(self, returns=0, copied=0, record=None, worn=False, counted=True, shared=None):
        headers = {RETRY_COUNT: str(copied)} | ({CRASHES: record} if record else {})
        super().__init__(b"", headers)
        self.returns = lambda: returns
        self.is_worn = lambda: worn
        self.shared_returns = lambda: shared
        self.retry_is_counted = lambda: counted


def policy(source, **options):
    return Policy.of(completed(options), Capabilities(batch_wait=0, **SOURCES[source]))


def step(source, options, result, **arrival):
    return policy(source, **options).decide(result, Arrival(**arrival), float).step


class DecisionTests(SynchronousTestCase):
    def test_the_step_for_each_result(self):
        table = [
            ("classic", {}, ACK, {}, Step.ACCEPT),
            ("classic", {}, RETRY, {}, Step.COPY),
            ("classic", {}, RAISED, {}, Step.COPY),
            ("classic", {}, JUNK, {}, Step.COPY),
            ("classic", {}, DROP, {}, Step.REJECT),
            ("classic", {"dead_letter": DISCARD}, DROP, {}, Step.ACCEPT),
            ("classic", {"dead_letter": DISCARD}, JUNK, {}, Step.COPY),
            ("classic", {"dead_letter": BROKER}, JUNK, {}, Step.REJECT),
            ("classic", CAPPED, JUNK, {}, Step.DEAD_LETTER),
            ("classic", CAPPED, RAISED, {"copied": 1}, Step.COPY),
            ("classic", CAPPED, RAISED, {"copied": 2}, Step.DEAD_LETTER),
            ("classic", CAPPED, DEFER, {"copied": 2}, Step.COPY),
            ("classic", {"ordered": True}, LATER, {}, Step.RERUN),
            ("classic", {"ordered": True}, DEFER, {}, Step.RERUN),
            ("classic", {"on_error": FAIL_FAST}, RAISED, {}, Step.HALT),
            ("quorum", {}, RETRY, {"copied": 500}, Step.COPY),
            ("quorum with exchange", {}, RETRY, {"copied": 2}, Step.COPY),
            ("quorum with exchange", {}, RETRY, {"copied": 3}, Step.REJECT),
            ("quorum with exchange", {"max_attempts": 9}, RETRY, {"copied": 3}, Step.COPY),
            ("guessed", {}, RETRY, {"copied": 500}, Step.COPY),
            ("created", {"max_attempts": 1}, RAISED, {}, Step.DEAD_LETTER),
            ("artemis", {}, RETRY, {"returns": 8}, Step.HAND_BACK),
            ("artemis", {}, RAISED, {}, Step.COPY),
            ("artemis", {}, LATER, {}, Step.COPY),
            ("artemis", {"on_error": RETRY}, RAISED, {}, Step.COPY),
            ("artemis", {"max_attempts": 15}, RETRY, {"returns": 3}, Step.HAND_BACK),
            ("artemis", {"max_attempts": 15}, RETRY, {"returns": 4}, Step.COPY),
            ("artemis", {"max_attempts": 3}, RETRY, {"counted": False}, Step.COPY),
            ("artemis", {}, RETRY, {"record": "2/0"}, Step.COPY),
            ("routeless", {}, RAISED, {}, Step.RERUN),
            ("routeless", {}, RETRY, {}, Step.HAND_BACK),
            ("at most once", {}, RETRY, {}, Step.ACCEPT),
            ("at most once", {}, DEFER, {}, Step.ACCEPT),
            ("standard", {}, LATER, {}, Step.HAND_BACK),
            ("standard", {}, RAISED, {}, Step.HAND_BACK),
            ("standard", {}, DEFER, {}, Step.COPY),
            ("standard", {}, DROP, {}, Step.REJECT),
            ("redriven", {}, DROP, {}, Step.DEAD_LETTER),
            ("redriven", {}, RAISED, {"returns": 4}, Step.HAND_BACK),
            ("redriven", {}, RAISED, {"copied": 4}, Step.DEAD_LETTER),
            ("redriven", {"ordered": True}, RAISED, {"returns": 4}, Step.DEAD_LETTER),
            ("fifo", {}, DEFER, {}, Step.RERUN),
            ("fifo", {}, RAISED, {"returns": 4}, Step.DEAD_LETTER),
        ]
        for source, options, result, arrival, expected in table:
            row = (source, options, result, arrival)
            self.assertIs(step(source, options, result, **arrival), expected, row)

    def test_the_options_that_a_source_refuses(self):
        table = [
            ("classic", {"max_attempts": 3}, "to BROKER"),
            ("classic", {"max_attempts": 3, "dead_letter": BROKER}, None),
            ("classic", {"max_attempts": 3, "dead_letter": DISCARD}, None),
            ("classic", {"ordered": True}, None),
            ("quorum", {"ordered": True}, "delivery_limit=-1"),
            ("quorum", {"ordered": True, **CAPPED}, "delivery_limit=-1"),
            ("quorum", {"ordered": True, "dead_letter": BROKER}, None),
            ("quorum with exchange", {"ordered": True, "max_attempts": 3}, None),
            ("guessed", {"ordered": True, "max_attempts": 3}, None),
            ("artemis", {"max_attempts": 3}, None),
            ("at most once", {"max_attempts": 3}, "at-most-once"),
            ("standard", {"max_attempts": 3}, "no redrive policy"),
            ("standard", {"dead_letter": BROKER}, "no redrive policy"),
            ("redriven", {"max_attempts": 6}, "maxReceiveCount=5"),
            ("fifo", {"max_attempts": 6}, None),
            ("fifo", {"ordered": str}, "remove the key function"),
        ]
        for source, options, cure in table:
            if cure is None:
                self.assertIsInstance(policy(source, **options), Policy)
            else:
                self.assertIn(cure, str(self.assertRaises(ConfigError, policy, source, **options)))

    def test_no_failure_removes_a_message_unless_a_target_keeps_it_or_the_user_said_so(self):
        options = product([None, 1, 3], [None, "dead", BROKER], [False, True])
        for source, (cap, target, ordered) in product(SOURCES.keys() - {"at most once"}, options):
            try:
                rules = policy(source, max_attempts=cap, dead_letter=target, ordered=ordered)
            except ConfigError:
                continue
            is_kept = rules.source.rejects and (
                target is BROKER or rules.source.keeps_rejected is not False
            )
            for result, count in product([RAISED, JUNK, RETRY, LATER, DEFER], [0, 2, 50]):
                taken = rules.decide(result, Arrival(count, count), float).step
                row = (source, cap, target, ordered, result, count)
                self.assertIsNot(taken, Step.ACCEPT, row)
                self.assertTrue(taken is not Step.REJECT or is_kept, row)

    def test_each_way_to_discard_is_named_as_a_risk(self):
        for source, options, word in [
            ("classic", {}, "drop() deletes"),
            ("standard", {}, "drop() deletes"),
            ("artemis", {"dead_letter": DISCARD}, "DISCARD"),
            ("artemis", {"on_error": ACK}, "on_error"),
            ("at most once", {}, "at most once"),
        ]:
            [risk] = policy(source, **options).risks()
            self.assertIn(word, risk)
        self.assertEqual(policy("redriven").risks(), [])


class SuspicionTests(SynchronousTestCase):
    def test_the_finding_for_each_history(self):
        run, alone, recopy, condemn, acquit = Finding
        ordered = CAPPED | {"ordered": True}
        held, solved = {"can_copy": False}, {"can_copy": False, "has_culprit": True}
        table = [
            ("classic", {}, {}, {}, run, "0/0"),
            ("classic", {}, {"returns": 1, "worn": True}, {}, recopy, "1/0"),
            ("classic", {}, {"record": "1/0"}, {}, run, "1/0"),
            ("classic", {}, {"returns": 1, "record": "1/0", "worn": True}, {}, recopy, "2/0"),
            ("quorum", CAPPED | {"max_attempts": 1}, {"returns": 1}, {}, run, "1/0"),
            ("quorum", CAPPED, {"returns": 9}, {}, recopy, "9/0"),
            ("quorum", CAPPED, {"record": "9/0"}, {}, alone, "9/0"),
            ("quorum", CAPPED, {"returns": 1, "record": "2/0"}, {}, recopy, "3/1"),
            ("quorum", CAPPED, {"returns": 1, "record": "3/1"}, {}, condemn, "4/2"),
            (
                "quorum",
                CAPPED,
                {"returns": 1, "record": "3/1"},
                {"may_blame": False},
                recopy,
                "4/1",
            ),
            (
                "quorum",
                CAPPED | {"max_attempts": 9},
                {"returns": 1, "record": "3/1"},
                {},
                recopy,
                "4/2",
            ),
            ("quorum", {}, {"returns": 1, "record": "50/48"}, {}, recopy, "51/49"),
            ("quorum", {}, {"record": "junk/x"}, {}, run, "0/0"),
            ("classic", ordered, {"returns": 2}, {"can_copy": False}, alone, "2/0"),
            ("classic", ordered, {"returns": 4}, {"can_copy": False}, condemn, "4/2"),
            ("classic", ordered, {"returns": 4, "shared": 4}, held, condemn, "4/2"),
            ("classic", ordered, {"returns": 4, "shared": 4}, solved, acquit, "4/2"),
            ("classic", ordered, {"returns": 4, "shared": 5}, held, alone, "4/2"),
            ("classic", ordered, {"returns": 6, "shared": 6}, held, alone, "6/4"),
            ("classic", ordered, {"returns": 7, "shared": 7}, held, condemn, "7/5"),
            ("artemis", {}, {"returns": 2}, {}, recopy, "2/0"),
            ("artemis", {}, {"returns": 8}, {"hands_back": True}, run, "8/0"),
            ("artemis", CAPPED, {"returns": 2}, {}, run, "2/0"),
            ("artemis", CAPPED, {"returns": 3}, {"hands_back": True}, recopy, "3/0"),
            ("artemis", {"max_attempts": 15}, {"returns": 5}, {}, recopy, "5/0"),
            ("standard", {}, {"returns": 50}, {}, run, "50/0"),
            ("standard", {}, {"returns": 2}, {"is_first": True}, recopy, "2/0"),
            ("standard", CAPPED, {"returns": 3}, {}, recopy, "3/0"),
            ("redriven", {}, {"returns": 4}, {}, recopy, "4/0"),
            ("redriven", {}, {"returns": 4}, {"hands_back": True}, run, "4/0"),
        ]
        for source, options, arrival, known, finding, record in table:
            found, carried = examine(
                policy(source, **options), Arrival(**arrival), Witness(**known)
            )
            self.assertEqual((found, str(carried)), (finding, record), (source, options, arrival))
