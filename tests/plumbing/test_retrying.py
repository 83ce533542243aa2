from random import Random

from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream import Backoff
from twisted_stream.plumbing.retrying import RetryTimer


class RetryTimerTests(SynchronousTestCase):
    def setUp(self):
        self.clock, self.runs = Clock(), []
        self.timer = RetryTimer(self.clock, Random(1), self.note, Backoff(1, 4, jitter=0))

    def note(self):
        self.runs.append(self.clock.seconds())

    def fail_and_wait(self, together=1):
        for _ in range(together):
            self.timer.failed()
        (call,) = self.clock.getDelayedCalls()
        self.clock.advance(call.getTime() - self.clock.seconds())

    def test_waits_grow_to_the_maximum(self):
        for _ in range(4):
            self.fail_and_wait()
        self.assertEqual(self.runs, [1, 3, 7, 11])

    def test_failures_during_one_wait_count_once(self):
        self.fail_and_wait(together=5)
        self.fail_and_wait()
        self.assertEqual(self.runs, [1, 3])

    def test_success_starts_the_waits_over(self):
        self.fail_and_wait()
        self.timer.succeeded()
        self.fail_and_wait()
        self.assertEqual(self.runs, [1, 2])
