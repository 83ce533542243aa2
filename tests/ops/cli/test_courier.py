from types import SimpleNamespace

from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream import Refused
from twisted_stream.interfaces import Outgoing
from twisted_stream.ops.cli.courier import Courier, HeldBack


class CourierTests(SynchronousTestCase):
    def setUp(self):
        self.sent, self.ended = {}, {}
        confirms = SimpleNamespace(send=lambda _, it, __: self.sent.setdefault(it.body, Deferred()))
        self.courier = Courier(SimpleNamespace(confirms=confirms, timeout=1))
        for body, lane in (b"a1", "a"), (b"a2", "a"), (b"b1", "b"), (b"x", None), (b"y", None):
            self.send(body, lane)

    def send(self, body, lane):
        self.courier.send(
            None, Outgoing(body), lane, lambda it: self.ended.update({body: type(it)})
        )

    def test_a_lane_has_one_message_under_way(self):
        self.assertEqual(list(self.sent), [b"a1", b"b1", b"x", b"y"])
        self.sent[b"a1"].callback(None)
        self.assertIn(b"a2", self.sent)

    def test_a_failure_holds_back_what_waits_in_its_lane(self):
        self.send(b"b2", "b")
        self.sent[b"a1"].errback(Refused())
        self.assertEqual(self.ended, {b"a1": Refused, b"a2": HeldBack})
        self.assertNotIn(b"a2", self.sent)

    def test_what_is_under_way_at_a_stop_still_gets_its_answer(self):
        self.courier.withhold()
        self.assertEqual(self.ended, {b"a2": HeldBack})
        finished = Deferred.fromCoroutine(self.courier.finish())
        for answer in self.sent.values():
            self.assertNoResult(finished)
            answer.callback(None)
        self.successResultOf(finished)
