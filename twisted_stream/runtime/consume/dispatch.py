"""Calling a handler, and following the calls that have to wait."""

import contextvars
from collections.abc import Callable, Iterable
from functools import partial
from types import CoroutineType
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from twisted_stream.context import Context
from twisted_stream.errors import HandlerTimeout
from twisted_stream.interfaces import Delivery
from twisted_stream.outcome import ACK, Outcome
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.values import seconds
from twisted_stream.plumbing.waiting import Timer
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.context_host import ContextHost, await_publishes
from twisted_stream.runtime.consume.middleware import wrapped
from twisted_stream.runtime.consume.ordering import KeyedLine, Line
from twisted_stream.runtime.consume.policy import Results, Undecodable
from twisted_stream.runtime.consume.reporting import Reporter
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.stats import Stats
from twisted_stream.runtime.tasks import Task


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
    """Makes one subscriber's calls, and turns each into results.

    Those that ``call`` does not return go to the ``line``. ``on_vacancy`` says that more may start.
    """

    def __init__(
        self,
        parts: ServiceParts,
        binding: Binding,
        reporter: Reporter,
        stats: Stats,
        log: FaultLog,
        line: Line | KeyedLine,
        on_vacancy: Callable[[], None],
    ) -> None:
        self.running: dict[Job, None] = {}
        """The calls that hold a slot."""
        self.next_turn = Timer(parts.reactor, on_vacancy)
        """While it is set, no call may start."""
        options = binding.subscriber.options
        threads, timeout = options["threads"], options["timeout"]
        self._reactor = parts.reactor
        self._now = parts.reactor.seconds
        self._workers = parts.executors.workers(binding.name, threads) if threads else None
        self._host = ContextHost(parts, binding, self._workers, log)
        self._call, self._takes_context = wrapped(
            parts, binding.subscriber, self._host, self._workers
        )
        self._batched = binding.subscriber.batched
        self._timeout = timeout and seconds("timeout", timeout)
        self._reporter = reporter
        self._stats = stats
        self._line = line
        self._on_vacancy = on_vacancy
        # Each call gets its own copy of this, not of whichever handler happened to wake us.
        self._variables = contextvars.copy_context()
        self._confirming: dict[Job, None] = {}
        self._stopping = False

    def call(self, taken: list[Delivery]) -> Results | None:
        """Returns the results if the call ends at once, as most do, needing no job."""
        payload = taken[0].payload
        if type(payload) is Undecodable:
            return payload
        if self._batched:
            payload = [delivery.payload for delivery in taken]
        durations = self._stats.durations
        started = self._now()
        variables = self._variables.copy()
        ctx = coroutine = None
        try:
            if self._takes_context:
                ctx = Context(self._host, taken)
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
            if durations is not None:
                durations.add(self._now() - started)
            if (result is None or result is ACK) and (ctx is None or ctx._publishes is None):
                return ACK
            self._returned(taken, ctx, result)
            del result  # A failure refers to this frame, and the cycle would keep the message.
            return None

        job = Job(taken, ctx, started)
        self.running[job] = None
        self._stats.in_flight += len(taken)
        if self._timeout:
            left = max(0, started + self._timeout - self._now())
            job.timer = self._reactor.callLater(left, self._time_out, job)
        if coroutine is None:
            job.work = result
            result.addBoth(self._ended, job)
        else:
            job.work = task = Task(coroutine, variables, partial(self._ended, job=job))
            task.wait_on(result)
        return None

    def interrupt(self, lost: Iterable[Delivery] | None = None) -> None:
        """Set ``ctx.stopping`` for the calls that hold a lost delivery, or for all from now on."""
        self._stopping |= lost is None
        for job in self.running:
            if job.ctx and (lost is None or any(delivery.lost for delivery in job.taken)):
                job.ctx._interrupt()

    def cancel_all(self) -> int:
        """End every call. Returns how many there were."""
        running, confirming = list(self.running), list(self._confirming)
        self._confirming.clear()
        for job in running:
            self._vacate(job)
        self._stats.in_flight = 0
        for job in confirming:
            self._line.hand_back(job.taken)
        # A thread is still at work, and handing its delivery back would start a second run.
        for job in running if self._workers is None else ():
            self._line.hand_back(job.taken)
            _cancel(job)
        return len(running) + len(confirming)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.stop()

    def _ended(self, result: Any, job: Job) -> None:
        job.work = None
        if job in self.running:
            self._vacate(job)
            self._returned(job.taken, job.ctx, result)
            self._on_vacancy()
        elif job.ctx is not None:
            # Its outcome was decided without it.
            await_publishes(job.ctx, lambda failure: None)

    def _time_out(self, job: Job) -> None:
        job.timer = None
        # The slot's next call must not start before this one has cleaned up.
        self.next_turn.ensure(0)
        self._vacate(job)
        self._conclude(job.taken, Failure(HandlerTimeout(f"no outcome within {self._timeout:g} s")))
        _cancel(job)
        self._on_vacancy()

    def _vacate(self, job: Job) -> None:
        del self.running[job]
        self._stats.in_flight -= len(job.taken)
        if job.timer is not None:
            job.timer.cancel()
        if self._stats.durations is not None:
            self._stats.durations.add(self._now() - job.started)

    def _returned(self, taken: list[Delivery], ctx: Context | None, result: Any) -> None:
        if result is None:
            result = ACK
        elif not (self._batched or isinstance(result, (Outcome, Failure))):
            ctx = ctx or Context(self._host, taken)
            try:
                result = self._host.outcome(result, taken[0], ctx)
            except Exception:
                result = Failure()
        if ctx is None or ctx._publishes is None:
            self._conclude(taken, result)
            return
        # The slot is free meanwhile, so that one confirmation's round trip does not set the pace.
        job = Job(taken, ctx, 0)
        self._confirming[job] = None
        self._stats.in_flight += len(taken)
        await_publishes(ctx, partial(self._confirmed, job, result))

    def _confirmed(self, job: Job, result: Any, failure: Failure | None) -> None:
        if job in self._confirming:
            del self._confirming[job]
            self._stats.in_flight -= len(job.taken)
            self._conclude(job.taken, result if isinstance(result, Failure) else failure or result)
            self._on_vacancy()

    def _conclude(self, taken: list[Delivery], result: Any) -> None:
        if isinstance(result, Failure):
            self._reporter.failed(taken[0], result)
            result = result.value
        self._line.settle(taken, result)


def _cancel(job: Job) -> None:
    if job.ctx is not None:
        job.ctx._interrupt()
    if job.work is not None:
        job.work.cancel()
