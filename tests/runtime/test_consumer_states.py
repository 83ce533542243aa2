"""A stop ends cleanly, whichever state it finds a consumer in."""

from random import Random

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from tests.torture.scripted_broker import DRAIN_TIME, SOURCE, ScriptedBroker, Stored
from twisted_stream import App, StreamService
from twisted_stream.runtime.consume.consumer import Consumer, State


class StopTests(SynchronousTestCase):
    def setUp(self):
        self.calls, self.hooks = [], []
        self.clock = Clock()
        self.broker = ScriptedBroker("quorum", lambda delivery, how: True)
        self.broker.queue_contents += [Stored(n, "key", b"1") for n in range(3)]
        app = App("states")
        app.publishes("log")
        app.include(self.work, SOURCE, name="work")
        app.on_startup(lambda: None)
        app.after_shutdown(lambda: self.hooks.append("after_shutdown"))
        brokers = {"main": self.broker}
        self.service = StreamService(app, brokers, reactor=self.clock, random=Random(0))
        [self.consumer] = [child for child in self.service if isinstance(child, Consumer)]

    def work(self, number: int):
        self.calls.append(Deferred())
        return self.calls[-1]

    def wait(self, seconds=0):
        self.clock.pump([0, 0, seconds, 0, 0, 0, 0])

    def start(self):
        self.service.startService()
        self.wait()

    def take(self):
        self.start()
        self.broker.offer(3)

    def stop_in(self, state, then=lambda: None, left=2):
        self.assertIs(self.consumer.state, state)
        stopped = self.service.stopService()
        self.wait()
        for call in self.calls:
            if not call.called:
                call.callback(None)
        then()
        self.wait(DRAIN_TIME)
        self.successResultOf(stopped)
        self.assertIs(self.consumer.state, State.STOPPED)
        self.assertEqual((self.broker.held, self.broker.breaches), ([], []))
        self.assertEqual(len(self.broker.queue_contents), left)
        self.assertEqual(self.clock.getDelayedCalls(), [])

    def test_there_is_a_test_for_each_state(self):
        self.assertEqual([it for it in State if not hasattr(self, f"test_{it.name.lower()}")], [])

    def test_new(self):
        self.stop_in(State.NEW, left=3)

    def test_opening(self):
        self.broker.open = Deferred
        self.start()
        self.stop_in(State.OPENING, left=3)
        self.assertTrue(self.broker.closed)

    def test_open(self):
        self.broker.prepare = Deferred
        self.start()
        self.stop_in(State.OPEN, left=3)
        self.assertTrue(self.broker.closed)

    def test_taking(self):
        self.take()
        self.stop_in(State.TAKING)

    def test_pausing(self):
        self.take()
        self.service.pause("work")
        self.stop_in(State.PAUSING)

    def test_paused(self):
        self.take()
        self.service.pause("work")
        self.wait(DRAIN_TIME)
        self.stop_in(State.PAUSED)

    def test_draining(self):
        self.take()
        self.service.stopService()
        self.wait()
        self.stop_in(State.DRAINING)

    def test_finishing(self):
        self.take()
        self.service.stopService()
        self.wait(DRAIN_TIME)
        self.stop_in(State.FINISHING)

    def test_closing(self):
        closing = Deferred()
        self.broker.close = lambda time_left: closing
        self.take()
        self.service.stopService()
        self.wait()
        self.calls[0].callback(None)
        self.wait(DRAIN_TIME)
        self.stop_in(State.CLOSING, lambda: closing.callback(None))

    def test_stopped(self):
        self.take()
        self.stop_in(State.TAKING)
        self.stop_in(State.STOPPED)

    def test_resume_during_a_stop_takes_nothing(self):
        self.take()
        self.service.pause("work")
        self.stop_in(State.PAUSING, lambda: self.service.resume("work"))
        self.assertEqual((len(self.calls), self.broker.credit), (1, 0))

    def test_a_subscription_that_raises_does_not_end_the_stop(self):
        self.broker.drain = self.broker.close = lambda *_: 1 / 0
        self.take()
        self.stop_in(State.TAKING)
        self.assertEqual(len(self.flushLoggedErrors(ZeroDivisionError)), 2)
        self.assertEqual((self.hooks, self.broker.running), (["after_shutdown"], 0))
