"""Running a subscription's handler on its waiting deliveries, as slots allow."""

import contextvars
from collections.abc import Callable, Iterable
from functools import partial
from types import CoroutineType
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from twisted_stream.context import Context
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import HandlerTimeout
from twisted_stream.interfaces import Delivery
from twisted_stream.outcome import ACK, Outcome
from twisted_stream.plumbing.values import seconds
from twisted_stream.plumbing.waiting import Linger, Timer
from twisted_stream.runtime.flow import Flow
from twisted_stream.runtime.policy import Junk
from twisted_stream.runtime.scope import Scope, await_publishes
from twisted_stream.runtime.stats import Stats
from twisted_stream.runtime.tasks import Task
from twisted_stream.runtime.verdicts import Verdicts

TURN = 0.02
"""Handlers that never wait give the reactor a turn this often, for acks and heartbeats."""


class Job:
    """A handler call that did not end at once."""

    __slots__ = ("ctx", "started", "taken", "timer", "work")

    def __init__(self, taken: list[Delivery], ctx: Context | None, started: float) -> None:
        self.taken = taken
        self.ctx = ctx
        self.started = started
        self.work: Task | Deferred[Any] | None = None
        self.timer: IDelayedCall | None = None


class Dispatcher:
    def __init__(
        self,
        reactor: Any,
        subscriber: Subscriber,
        call: Callable[..., Any],
        takes_context: bool,
        batch_wait: float,
        scope: Scope,
        flow: Flow,
        verdicts: Verdicts,
        stats: Stats,
        on_progress: Callable[[], None],
    ) -> None:
        self.enabled = False
        """Whether new calls may start."""
        self.in_flight = 0
        """Deliveries in a call, or waiting for the publishes of one."""
        self._reactor = reactor
        self._now = reactor.seconds
        self._call = call
        self._takes_context = takes_context
        self._slots = subscriber.slots
        self._batched = subscriber.batch is not None
        self._size = subscriber.batch or 1
        self._timeout = subscriber.timeout and seconds("timeout", subscriber.timeout)
        self._in_threads = subscriber.threads is not None
        self._batch_wait = batch_wait
        self._scope = scope
        self._flow = flow
        self._verdicts = verdicts
        self._stats = stats
        self._on_progress = on_progress
        # Each call gets its own copy of this, not of whichever handler happened to wake us.
        self._variables = contextvars.copy_context()
        self._running: dict[Job, None] = {}
        self._confirming: dict[Job, None] = {}
        self._pumping = False
        self._stopping = False
        self._batch_is_due = False
        self._batch_timer = Linger(reactor, self._batch_waited)
        self._next_turn = Timer(reactor, self.pump)

    @property
    def vacancies(self) -> int:
        """How many more deliveries the idle slots could start."""
        free = (self._slots - len(self._running)) * self._size - self._flow.backlog.runnable
        return free if free > 0 else 0

    def pump(self) -> None:
        """Start all that can start, then report progress."""
        if self._pumping:
            return
        self._pumping = True
        try:
            if not self._next_turn.is_set:
                self._start_waiting()
        finally:
            self._pumping = False
        self._on_progress()

    def interrupt(self, lost: Iterable[Delivery] | None = None) -> None:
        """Set ``ctx.stopping`` for the calls that hold a lost delivery, or for all from now on."""
        self._stopping |= lost is None
        for job in self._running:
            if job.ctx and (lost is None or any(delivery.lost for delivery in job.taken)):
                job.ctx._interrupt()

    def cancel_all(self) -> int:
        """End every call, handing its deliveries back. Returns how many calls there were."""
        self.enabled = False
        self._batch_timer.cancel()
        self._next_turn.cancel()
        running, confirming = list(self._running), list(self._confirming)
        self._confirming.clear()
        for job in running:
            self._vacate(job)
        self.in_flight = 0
        for job in confirming:
            self._flow.abandon(job.taken)
        for job in running:
            # A thread is still at work, and a release would start a second run beside it.
            if not self._in_threads:
                self._flow.abandon(job.taken)
                _cancel(job)
        return len(running) + len(confirming)

    def _start_waiting(self) -> None:
        take = self._take_batch if self._batched else self._flow.backlog.take
        clock, running, slots = self._now, self._running, self._slots
        durations = self._stats.durations
        now = clock()
        turn_ends = now + TURN
        while len(running) < slots and self.enabled and (taken := take(self._size)):
            started = now
            ended = self._start(taken, started)
            now = clock()
            if ended and durations is not None:
                durations.add(now - started)
            if now > turn_ends:
                self._next_turn.ensure(0)
                break
        filling = self._batched and self.enabled and not self._batch_is_due
        if filling and self._flow.backlog.runnable:
            self._batch_timer.ensure(self._batch_wait)

    def _take_batch(self, size: int) -> list[Delivery]:
        backlog = self._flow.backlog
        if backlog.runnable < size and not (self._batch_is_due or self._stopping):
            return []
        self._batch_is_due = False
        self._batch_timer.cancel()
        return backlog.take(size)

    def _batch_waited(self) -> None:
        self._batch_is_due = True
        self.pump()

    def _start(self, taken: list[Delivery], now: float) -> bool:
        """Call the handler. Returns whether it ended at once, as most do, needing no job."""
        payload = taken[0].payload
        if type(payload) is Junk:
            self._flow.conclude(taken, payload)
            return False
        if self._batched:
            payload = [delivery.payload for delivery in taken]
        variables = self._variables.copy()
        ctx = coroutine = None
        try:
            if self._takes_context:
                ctx = Context(self._scope, taken)
                if self._stopping:
                    ctx._interrupt()
                result = variables.run(self._call, payload, ctx)
            else:
                result = variables.run(self._call, payload)
            if type(result) is CoroutineType:
                try:
                    coroutine, result = result, variables.run(result.send, None)
                except StopIteration as stop:
                    result = stop.value
        except BaseException:
            result = Failure()

        # None first: Deferred is an abstract class's child, so isinstance is slow to say no.
        if coroutine is None and (result is None or not isinstance(result, Deferred)):
            if (result is None or result is ACK) and (ctx is None or ctx._publishes is None):
                self._flow.conclude(taken, ACK)
            else:
                self._returned(taken, ctx, result)
                del result  # A failure refers to this frame, and the cycle would keep the message.
            return True

        job = Job(taken, ctx, now)
        self._running[job] = None
        self.in_flight += len(taken)
        if self._timeout:
            left = max(0, now + self._timeout - self._now())
            job.timer = self._reactor.callLater(left, self._time_out, job)
        if coroutine is None:
            job.work = result
            result.addBoth(self._ended, job)
        else:
            job.work = task = Task(coroutine, variables, partial(self._ended, job=job))
            task.wait_on(result)
        return False

    def _ended(self, result: Any, job: Job) -> None:
        job.work = None
        if job not in self._running:
            # Its outcome was decided without it.
            if job.ctx is not None:
                await_publishes(job.ctx, lambda failure: None)
            return
        self._vacate(job)
        self._returned(job.taken, job.ctx, result)
        self.pump()

    def _time_out(self, job: Job) -> None:
        job.timer = None
        # The slot's next call must not start before this one has cleaned up.
        self._next_turn.ensure(0)
        self._vacate(job)
        self._fail(job.taken, Failure(HandlerTimeout(f"no outcome within {self._timeout:g} s")))
        _cancel(job)
        self.pump()

    def _vacate(self, job: Job) -> None:
        del self._running[job]
        self.in_flight -= len(job.taken)
        if job.timer is not None:
            job.timer.cancel()
        if self._stats.durations is not None:
            self._stats.durations.add(self._now() - job.started)

    def _returned(self, taken: list[Delivery], ctx: Context | None, result: Any) -> None:
        if result is None:
            result = ACK
        elif not (self._batched or isinstance(result, (Outcome, Failure))):
            ctx = ctx or Context(self._scope, taken)
            try:
                result = self._scope.outcome(result, taken[0], ctx)
            except Exception:
                result = Failure()
        if ctx is None or ctx._publishes is None:
            self._conclude(taken, result)
            return
        # The slot is free meanwhile, so that one confirmation's round trip does not set the pace.
        job = Job(taken, ctx, 0)
        self._confirming[job] = None
        self.in_flight += len(taken)
        await_publishes(ctx, partial(self._confirmed, job, result))

    def _confirmed(self, job: Job, result: Any, failure: Failure | None) -> None:
        if job in self._confirming:
            del self._confirming[job]
            self.in_flight -= len(job.taken)
            self._conclude(job.taken, result if isinstance(result, Failure) else failure or result)
            self.pump()

    def _conclude(self, taken: list[Delivery], result: Any) -> None:
        if isinstance(result, Failure):
            self._fail(taken, result)
        else:
            self._flow.conclude(taken, result)

    def _fail(self, taken: list[Delivery], failure: Failure) -> None:
        self._verdicts.log_failure(failure, taken[0])
        assert failure.value is not None
        self._flow.conclude(taken, failure.value)


def _cancel(job: Job) -> None:
    if job.ctx is not None:
        job.ctx._interrupt()
    if job.work is not None:
        job.work.cancel()
