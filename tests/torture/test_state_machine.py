"""The runtime under any order of deliveries, outcomes, confirmations, losses, pauses and stops."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import Clock
from twisted.logger import formatEvent, globalLogPublisher
from twisted.trial.unittest import SynchronousTestCase

from tests.torture.scripted_broker import AHEAD, SOURCE, STYLES, ScriptedBroker, Stored
from twisted_stream import (
    DISCARD,
    App,
    Backoff,
    Context,
    Outcome,
    Refused,
    StreamError,
    StreamService,
)

EXAMPLES = 800
SHUTDOWN_TIMEOUT = 5
LONGEST_STOP = SHUTDOWN_TIMEOUT + 10

OUTCOMES = st.sampled_from(
    [Outcome.ack(), Outcome.retry(), Outcome.retry_after(3), Outcome.defer(2), Outcome.drop()]
)
PICK = st.integers(0, 11)
FATES = st.sampled_from([None] * 8 + ["junk", Outcome.ack(), Outcome.retry(), Outcome.drop()])
MESSAGES = st.lists(st.tuples(st.sampled_from("AAB"), FATES), min_size=1, max_size=6)
OPTIONS = st.fixed_dictionaries(
    {
        "concurrency": st.integers(1, 3),
        "batch": st.sampled_from([None, 3]),
        "ordered": st.booleans(),
        "timeout": st.sampled_from([None, 2]),
        "max_attempts": st.sampled_from([None, 1, 3]),
        "dead_letter": st.sampled_from(["dead", None, DISCARD]),
    }
)


class Boom(Exception):
    pass


@dataclass(eq=False)
class Call:
    ctx: Context
    result: Deferred = field(default_factory=Deferred)


class Machine(RuleBasedStateMachine):
    service = None

    @initialize(
        style=st.sampled_from(list(STYLES)), options=OPTIONS, hooked=st.booleans(), first=MESSAGES
    )
    def start(self, style, options, hooked, first):
        if style in ("standard", "fifo") and options["max_attempts"]:
            options["dead_letter"] = options["dead_letter"] or DISCARD
        self.options = options
        self.ordered = options["ordered"] or style == "fifo"
        self.clock = Clock()
        self.broker = ScriptedBroker(style, self.may_remove)
        self.breaches = self.broker.breaches
        self.calls = []
        self.published = 0
        self.instant = {}
        """The outcomes of first calls that end without waiting, by message."""
        self.results = {}
        """What the latest call said of each delivery, and the publish that it left running."""
        self.runs = Counter()
        self.succeeded = set()
        self.refused = set()
        self.paused = False
        self.stopped = None

        async def one(number: int, ctx: Context):
            return (await self.handle(ctx))[0]

        async def many(numbers: list[int], ctx: Context):
            return await self.handle(ctx)

        app = App("machine")
        hooks = [lambda handled: None] if hooked else []
        handler = many if options["batch"] else one
        app.include(handler, SOURCE, backoff=Backoff(1, 4), after_settle=hooks, **options)
        self.name = handler.__name__
        self.service = StreamService(
            app,
            {"main": self.broker},
            shutdown_timeout=SHUTDOWN_TIMEOUT,
            reactor=self.clock,
            random=Random(0),
        )
        globalLogPublisher.addObserver(self.observe)
        self.service.startService()
        self.wait(0)
        assert self.service.status().ready
        self.publish(first)

    def observe(self, event):
        failure = event.get("log_failure")
        if failure and not failure.check(Boom, StreamError):
            self.breaches.append(f"{formatEvent(event)}: {failure.getTraceback()}")

    async def handle(self, ctx):
        deliveries = [message._delivery for message in ctx.messages]
        self.check_call(deliveries)
        for delivery in deliveries:
            self.runs[delivery] += 1
            self.results[delivery] = ("running", None)
        outcomes, publishes = [self.instant.pop(deliveries[0].number, None)], False
        if outcomes == [None]:
            self.calls.append(call := Call(ctx))
            try:
                outcomes, publishes = await call.result
            except CancelledError:
                return [Outcome.ack()] * len(ctx.messages)
            finally:
                self.calls.remove(call)
        outcomes = (outcomes * len(ctx.messages))[: len(ctx.messages)]
        receipt = ctx.publish("log", "text") if publishes else None
        if receipt is not None:
            receipt.addErrback(lambda failure: self.refused.add(receipt) or failure)
        for delivery, outcome in zip(deliveries, outcomes, strict=True):
            self.results[delivery] = (outcome.kind, receipt)
            if outcome.kind == "ack":
                self.succeeded.add(delivery.number)
        return outcomes

    def check_call(self, deliveries):
        breach = self.breaches.append
        if self.paused or self.stopped:
            breach(f"{deliveries} started in a pause or a stop")
        if len(deliveries) > (self.options["batch"] or 1):
            breach(f"{deliveries} is too large a batch")
        if any(each.lost or each.settled_by for each in deliveries):
            breach(f"{deliveries} started though lost or settled")
        if not self.ordered:
            return
        busy = {each.key for call in self.calls for each in call.ctx.messages}
        passed = set(self.succeeded)
        for delivery in deliveries:
            if delivery.key in busy:
                breach(f"{delivery} started while its key was running")
            for stored in self.broker.queue_contents:
                is_earlier = stored.key == delivery.key and stored.number < delivery.number
                if is_earlier and stored.number not in passed:
                    breach(f"{delivery} overtook message {stored.number}")
            passed.add(delivery.number)

    def may_remove(self, delivery, how):
        """Without a confirmed copy."""
        kind, receipt = self.results.get(delivery, ("junk", None))
        if receipt is not None and not receipt.called:
            return False
        if receipt in self.refused:
            kind = "retry"
        if kind == "ack":
            return how == "accept"
        cap, target = self.options["max_attempts"], self.options["dead_letter"]
        if kind == "junk":
            exhausted = delivery.body == b"junk" and cap and delivery.attempt >= cap
        else:
            exhausted = (
                cap and delivery.copied_attempts() + delivery.count + self.runs[delivery] - 1 >= cap
            )
        allowed = target is DISCARD if how == "accept" else target is None
        return allowed and (kind == "drop" or exhausted)

    def wait(self, seconds):
        clock = self.clock
        end = clock.seconds() + seconds
        while clock.calls and (due := min(call.getTime() for call in clock.calls)) <= end:
            clock.advance(max(0, due - clock.seconds()))
        clock.advance(end - clock.seconds())

    @precondition(lambda self: len(self.broker.queue_contents) < 12)
    @rule(messages=MESSAGES)
    def publish(self, messages):
        for key, fate in messages:
            number = self.published = self.published + 1
            # With nowhere to go, junk rightly holds up its key for ever.
            is_junk = fate == "junk" and (
                self.options["max_attempts"] or self.options["dead_letter"] == "dead"
            )
            body = b"junk" if is_junk else b"%d" % number
            self.broker.queue_contents.append(Stored(number, key, body))
            if isinstance(fate, Outcome):
                self.instant[number] = fate
        self.broker.offer(len(messages))

    @precondition(lambda self: self.broker.credit and self.broker.queue_contents)
    @rule(most=st.integers(1, 10))
    def deliver(self, most):
        self.broker.offer(most)

    @precondition(lambda self: self.calls)
    @rule(pick=PICK, outcomes=st.lists(OUTCOMES, min_size=1, max_size=3), publishes=st.booleans())
    def finish_a_call(self, pick, outcomes, publishes):
        self.calls[pick % len(self.calls)].result.callback((outcomes, publishes))

    @precondition(lambda self: self.calls)
    @rule(pick=PICK)
    def fail_a_call(self, pick):
        self.calls[pick % len(self.calls)].result.errback(Boom())

    @precondition(lambda self: self.broker.sends)
    @rule(pick=PICK, confirmed=st.booleans())
    def finish_a_send(self, pick, confirmed):
        sends = self.broker.sends
        self.broker.finish_send(sends[pick % len(sends)], None if confirmed else Refused("no"))

    @precondition(lambda self: self.broker.held and not self.broker.closed)
    @rule(pick=PICK)
    def lose(self, pick):
        """SQS loses leases one by one, and AMQP a whole link's deliveries."""
        held = self.broker.held
        singly = self.broker.style == "fifo" or not self.ordered
        self.broker.lose([held[pick % len(held)]] if singly and pick else held)

    @precondition(lambda self: self.paused or self.broker.held)
    @rule()
    def pause_or_resume(self):
        self.paused = not self.paused
        (self.service.pause if self.paused else self.service.resume)(self.name)

    @rule(seconds=st.sampled_from([0, 0.5, 1, 3, 31]))
    def advance(self, seconds):
        self.wait(seconds)

    @precondition(lambda self: self.published > 8 and not self.stopped)
    @rule()
    def stop(self):
        stopped = self.service.stopService()
        self.wait(0)
        self.stopped = stopped

    @precondition(lambda self: self.published > 4 and not self.stopped)
    @rule()
    def recover(self):
        """Once all goes well again, the queue empties."""
        if self.paused:
            self.pause_or_resume()
        for _ in range(40 + 10 * len(self.broker.queue_contents)):
            if not self.broker.queue_contents:
                return
            self.broker.offer(10)
            while self.calls:
                self.finish_a_call(0, [Outcome.ack()], publishes=False)
            while self.broker.sends:
                self.finish_a_send(0, confirmed=True)
            self.wait(1)
        raise AssertionError(f"stalled with {self.broker.queue_contents}")

    @invariant()
    def the_contract_holds(self):
        assert not self.breaches, self.breaches

    @invariant()
    def the_bounds_hold(self):
        assert len(self.calls) <= self.options["concurrency"]
        parked = self.service.plugin_host.stats[self.name].parked
        if not (self.ordered or self.stopped):
            waited = sum(bool(each.due or each.reruns) for each in self.broker.held)
            assert len(self.broker.held) - waited - parked <= self.broker.consumer.capacity + AHEAD

    def teardown(self):
        if self.service is None:
            return
        try:
            if not self.stopped:
                self.stop()
            self.wait(LONGEST_STOP)
            assert self.service.status().phase == "stopped"
            assert not self.clock.getDelayedCalls(), self.clock.getDelayedCalls()
            assert not (self.calls or self.broker.sends)
            assert not self.broker.held, f"the stop left {self.broker.held} unsettled"
            self.the_contract_holds()
        finally:
            globalLogPublisher.removeObserver(self.observe)


class StateMachineTests(SynchronousTestCase):
    def test_the_guarantees_hold_in_every_state(self):
        # The machine judges logged failures itself, so that it can say what led to one.
        self.addCleanup(self.flushLoggedErrors)
        run_state_machine_as_test(
            Machine,
            settings=settings(
                max_examples=EXAMPLES,
                stateful_step_count=40,
                derandomize=True,
                database=None,
                deadline=None,
                report_multiple_bugs=False,
                suppress_health_check=list(HealthCheck),
            ),
        )


class ReplayTests(SynchronousTestCase):
    """Histories too rare for a short search to meet."""

    def running_batch(self):
        machine = Machine()
        options = {"timeout": None, "max_attempts": None}
        options |= {"concurrency": 1, "batch": 3, "ordered": True, "dead_letter": "dead"}
        machine.start("fifo", options, hooked=False, first=[("A", None)] * 3)
        self.addCleanup(machine.teardown)
        return machine

    def test_a_batch_does_not_run_again_round_a_lost_message(self):
        machine = self.running_batch()
        machine.broker.lose(machine.broker.held[1:2])
        machine.finish_a_call(0, [Outcome.retry()], publishes=False)
        machine.recover()
        self.assertEqual(machine.breaches, [])

    def test_a_lost_head_that_is_dropped_still_holds_up_its_followers(self):
        machine = self.running_batch()
        machine.broker.lose(machine.broker.held[:1])
        machine.finish_a_call(0, [Outcome.drop(), Outcome.retry()], publishes=False)
        machine.recover()
        self.assertEqual(machine.breaches, [])

    def test_a_stop_hands_back_the_head_of_a_batch_that_lost_a_message(self):
        machine = self.running_batch()
        machine.broker.lose(machine.broker.held[1:2])
        machine.stop()
        machine.finish_a_call(0, [Outcome.retry()], publishes=False)
        self.assertEqual(machine.broker.held, [])

    def test_pauses_do_not_condemn_a_message_where_releases_are_counted(self):
        machine = Machine()
        options = {"timeout": None, "max_attempts": 1, "dead_letter": None}
        options |= {"concurrency": 2, "batch": 3, "ordered": False}
        machine.start("routeless", options, hooked=False, first=[("A", None)])
        self.addCleanup(machine.teardown)
        machine.pause_or_resume()
        for _ in range(3):
            machine.deliver(1)
        machine.wait(1)
        machine.recover()
        self.assertEqual((machine.breaches, machine.succeeded), ([], {1}))
