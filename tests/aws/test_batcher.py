from random import Random
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from tests.aws.scripted import ScriptedCase, answer, refuse, say_nothing
from twisted_stream import AccessDenied, Refused, ServiceStopped, Unavailable
from twisted_stream.aws.batcher import MAX_CALLS, Batcher

DELETE = "DeleteMessageBatch"


def all_well(seen):
    return answer({"Successful": [{"Id": entry["Id"]} for entry in seen.entries]})(seen)


def first_fails(code, sender_fault):
    def act(seen):
        first, *rest = [{"Id": entry["Id"]} for entry in seen.entries]
        failed = first | {"Code": code, "SenderFault": sender_fault}
        return answer({"Successful": rest, "Failed": [failed]})(seen)

    return act


class BatcherTests(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.front.always = all_well
        self.broker = self.started_broker()
        self.batcher = self.broker.batcher(DELETE, "http://aws.test/0/orders", "orders")
        self.results = {}

    def add(self, handles):
        return [
            self.batcher.add({"ReceiptHandle": h}, lambda e, h=h: self.results.update({h: e}))
            for h in handles
        ]

    def batches(self):
        return ["".join(e["ReceiptHandle"] for e in seen.entries) for seen in self.front.seen]

    def test_ten_go_at_once_and_the_rest_linger(self):
        self.add("abcdefghijkl")
        self.advance()
        self.assertEqual((self.batches(), len(self.results)), (["abcdefghij"], 10))
        self.advance(0.021)
        self.assertEqual((self.batches(), len(self.results)), (["abcdefghij", "kl"], 12))

    def test_flush_does_not_linger(self):
        self.add("a")
        self.batcher.flush()
        self.advance()
        self.assertEqual(self.results, {"a": None})

    def test_equal_entries_get_distinct_ids(self):
        self.add("aa")
        self.advance(1)
        self.assertEqual(len({entry["Id"] for entry in self.front.seen[0].entries}), 2)

    def test_refused_entry_fails_alone(self):
        self.front.next(DELETE, first_fails("ReceiptHandleIsInvalid", True))
        self.add("ab")
        self.advance(5)
        self.assertEqual(
            (self.results["a"].code, self.results["b"]), ("ReceiptHandleIsInvalid", None)
        )

    def test_entry_that_the_server_failed_is_retried_alone(self):
        self.front.next(DELETE, first_fails("SomethingNew", False))
        self.add("ab")
        self.advance(5)
        self.assertEqual((self.batches(), self.results), (["ab", "a"], {"a": None, "b": None}))

    def test_entry_that_spoils_the_call_fails_alone(self):
        spoilt = refuse("InvalidParameterValue")
        self.front.always = lambda seen: (spoilt if b'"x"' in seen.body else all_well)(seen)
        self.add("axb")
        self.advance(1)
        self.assertIsInstance(self.results.pop("x"), Refused)
        self.assertEqual(self.results, {"a": None, "b": None})

    def test_entry_missing_from_the_response_is_not_a_success(self):
        self.front.always = answer({"Successful": [{"Id": "other"}]})
        self.add("a")
        self.advance(115)
        self.assertEqual(self.results, {})
        self.advance(30)
        self.assertIsInstance(self.results["a"], Unavailable)

    def test_denied_call_fails_each_entry_at_once(self):
        self.front.always = refuse("AccessDeniedException")
        self.add("ab")
        self.advance(1)
        self.assertEqual([isinstance(e, AccessDenied) for e in self.results.values()], [True] * 2)

    def test_withdrawn_entry_is_not_retried(self):
        self.front.next(DELETE, first_fails("InternalError", False))
        first, _ = self.add("ab")
        self.advance(0.03)
        self.batcher.withdraw(first)
        self.advance(5)
        self.assertEqual((self.batches(), self.results), (["ab"], {"b": None}))

    def test_faulty_callback_does_not_harm_its_neighbours(self):
        self.batcher.add({"ReceiptHandle": "x"}, lambda error: 1 / 0)
        self.add("a")
        self.advance(1)
        self.assertEqual(self.results, {"a": None})
        self.assertEqual(len(self.flushLoggedErrors(ZeroDivisionError)), 1)

    def test_calls_in_flight_are_bounded_and_a_stop_fails_every_entry(self):
        self.front.always = say_nothing
        self.add(map(str, range(1000)))
        self.advance(1)
        self.assertEqual(self.front.connections, MAX_CALLS)
        self.finish(self.broker.stopService())
        self.assertEqual(sum(isinstance(e, ServiceStopped) for e in self.results.values()), 1000)
        self.assertEqual((self.front.connections, self.clock.getDelayedCalls()), (0, []))


steps = st.one_of(
    st.tuples(st.just("add"), st.sampled_from([None, "a", "b"]), st.integers(0, 120)),
    st.tuples(st.sampled_from(["flush", "answer", "withdraw"]), st.none(), st.integers(0, 50)),
)


class OrderTests(SynchronousTestCase):
    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.lists(steps, min_size=20, max_size=80))
    def test_every_entry_leaves_once_in_order_with_one_batch_out_for_a_group(self, history):
        added, sent, out = [], [], []

        def call(request):
            batch = [added[fields["number"]] for fields in request]
            groups = {entry.group for entry in batch} - {None}
            self.assertFalse(groups & set().union(*(busy for busy, _, _ in out)))
            self.assertTrue(len(batch) == 1 or sum(entry.size for entry in batch) <= 100)
            sent.extend(batch)
            out.append((groups, request, Deferred()))
            return out[-1][2]

        def reply(index):
            _, request, response = out.pop(index % len(out))
            response.callback({"Successful": request})

        batcher, errors, withdrawn = Batcher(Clock(), Random(1), "Send", "q", call), [], []
        batcher.max_bytes = 100
        for step, group, number in history:
            waiting = [entry for entry in added if entry not in sent]
            if step == "add":
                added.append(SimpleNamespace(number=len(added), group=group, size=number))
                fields = {"number": added[-1].number}
                added[-1].entry = batcher.add(fields, errors.append, number, group)
            elif step == "flush":
                batcher.flush()
            elif step == "answer" and out:
                reply(number)
            elif step == "withdraw" and waiting:
                withdrawn.append(waiting[number % len(waiting)])
                batcher.withdraw(withdrawn[-1].entry)
        while out or batcher.waiting:
            reply(0) if out else batcher.flush()
        self.assertEqual(errors, [None] * len(sent))
        for group in (None, "a", "b"):
            self.assertEqual(
                [entry for entry in sent if entry.group == group],
                [entry for entry in added if entry.group == group and entry not in withdrawn],
            )
