"""Calling a handler, and following the calls that have to wait."""

import contextvars
from collections.abc import Callable, Iterable
from functools import partial
from types import CoroutineType
from typing import Any

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from twisted_stream.context import Context
from twisted_stream.errors import HandlerTimeout
from twisted_stream.interfaces import Delivery
from twisted_stream.outcome import ACK, Outcome
from twisted_stream.plumbing.waiting import Latch, Timer, within
from twisted_stream.runtime.consume.context_host import await_publishes
from twisted_stream.runtime.consume.handlers import Handler, Handlers
from twisted_stream.runtime.consume.ordering import size_of
from twisted_stream.runtime.consume.policy import Failed, Results, Unrun
from twisted_stream.runtime.tasks import Task

KEY_CLEANUP = 10
"""Seconds that a key's next message waits for a call that timed out to end."""
STOP_CLEANUP = 3
"""Seconds that a stop waits for the calls that it has cancelled to end."""


class Job:
    """A handler call that did not end at once."""

    __slots__ = ("cleaned", "ctx", "handler", "size", "started", "taken", "timer", "work")

    def __init__(
        self, handler: Handler, taken: list[Delivery], ctx: Context | None, started: float
    ) -> None:
        self.handler = handler
        self.taken = taken
        self.size = len(taken[0].body) + taken[0].opened_size if len(taken) == 1 else size_of(taken)
        self.ctx = ctx
        self.started = started
        self.work: Task | Deferred[Any] | None = None
        self.timer: IDelayedCall | None = None
        self.cleaned: Latch[None] | None = None


class Dispatcher:
    """Makes one subscription's calls, and turns each into results.

    Those that ``call`` does not return go to ``settle``, and what is cancelled to ``hand_back``.
    """

    def __init__(
        self,
        reactor: Any,
        handlers: Handlers,
        settle: Callable[[list[Delivery], Results], None],
        hand_back: Callable[[list[Delivery]], None],
        on_vacancy: Callable[[], None],
    ) -> None:
        self.running: dict[Job, None] = {}
        """The calls that hold a slot."""
        self.in_flight = self.bytes = 0
        self.next_turn = Timer(reactor, on_vacancy)
        """While it is set, no call may start."""
        self._reactor = reactor
        self._now = reactor.seconds
        self._lead = lead = handlers.lead
        self._has_gates = handlers.is_shared and any(each.gates for each in handlers.all)
        self._batched = lead.binding.subscriber.batched
        self._ordered = lead.settler.policy.ordered
        self._settle = settle
        self._hand_back = hand_back
        self._on_vacancy = on_vacancy
        # Each call gets its own copy of this, not of whichever handler happened to wake us.
        self._variables = contextvars.copy_context()
        self._confirming: dict[Job, None] = {}
        self._cleaning: dict[Deferred[bool], None] = {}
        self._stopping = False

    def call(self, taken: list[Delivery]) -> Results | None:
        """Returns the results if the call ends at once, as most do, needing no job."""
        first = taken[0]
        payload = first.payload
        if type(payload) is Unrun:
            return payload
        handler: Handler = first.handler or self._lead
        if self._has_gates and handler.gates and (held := handler.gates.admit_or_hold()):
            return held
        if self._batched:
            payload = [delivery.payload for delivery in taken]
        durations = handler.stats.durations
        started = self._now()
        variables = self._variables.copy()
        ctx = coroutine = None
        try:
            if handler.takes_context:
                ctx = Context(handler.host, taken)
                if self._stopping:
                    ctx._interrupt()
                result = variables.run(handler.call, payload, ctx)
            else:
                result = variables.run(handler.call, payload)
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
            self._returned(handler, taken, ctx, result)
            del result  # A failure refers to this frame, and the cycle would keep the message.
            return None

        job = Job(handler, taken, ctx, started)
        self._hold(self.running, job)
        if handler.timeout:
            left = max(0, started + handler.timeout - self._now())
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
        for job in confirming:
            self._release(self._confirming, job)
            self._hand_back(job.taken)
        for job in running:
            self._vacate(job)
        # A thread is still at work, and handing its delivery back would start a second run.
        for job in [each for each in running if not each.handler.in_thread]:
            self._cancel(job, STOP_CLEANUP).addBoth(lambda _, it: self._hand_back(it), job.taken)
        return len(running) + len(confirming)

    def cleaned(self) -> Deferred[bool]:
        """Fires when the cancelled calls have ended, or have had their time."""
        return within(self._reactor, STOP_CLEANUP, DeferredList(list(self._cleaning)))

    def _ended(self, result: Any, job: Job) -> None:
        job.work = None
        if job in self.running:
            self._vacate(job)
            self._returned(job.handler, job.taken, job.ctx, result)
            self._on_vacancy()
            return
        # Its outcome was decided without it.
        if job.ctx is not None:
            await_publishes(job.ctx, lambda failure: None)
        if job.cleaned is not None:
            job.cleaned.set(None)

    def _time_out(self, job: Job) -> None:
        job.timer = None
        failure = Failure(HandlerTimeout(f"no outcome within {job.handler.timeout:g} s"))
        # The slot's next call must not start before this one has been told.
        self.next_turn.ensure(0)
        self._vacate(job)
        if self._ordered:
            self._hold(self._confirming, job)
            self._cancel(job, KEY_CLEANUP).addBoth(lambda _: self._confirmed(job, failure, None))
        else:
            self._conclude(job.taken, failure)
            self._cancel(job, KEY_CLEANUP)
        self._on_vacancy()

    def _cancel(self, job: Job, patience: float) -> Deferred[Any]:
        """Fires once the call has cleaned up and ended, or after ``patience``."""
        job.cleaned = Latch()
        cleaning = within(self._reactor, patience, job.cleaned.wait())
        self._cleaning[cleaning] = None
        cleaning.addBoth(lambda _: self._cleaning.pop(cleaning))
        if job.ctx is not None:
            job.ctx._interrupt()
        if job.work is not None:
            job.work.cancel()
        return cleaning

    def _vacate(self, job: Job) -> None:
        self._release(self.running, job)
        if job.timer is not None:
            job.timer.cancel()
        if (durations := job.handler.stats.durations) is not None:
            durations.add(self._now() - job.started)

    def _hold(self, jobs: dict[Job, None], job: Job) -> None:
        jobs[job] = None
        self.in_flight += len(job.taken)
        job.handler.stats.in_flight += len(job.taken)
        self.bytes += job.size

    def _release(self, jobs: dict[Job, None], job: Job) -> None:
        del jobs[job]
        self.in_flight -= len(job.taken)
        job.handler.stats.in_flight -= len(job.taken)
        self.bytes -= job.size

    def _returned(
        self, handler: Handler, taken: list[Delivery], ctx: Context | None, result: Any
    ) -> None:
        if result is None:
            result = ACK
        elif not (self._batched or isinstance(result, (Outcome, Failure))):
            ctx = ctx or Context(handler.host, taken)
            try:
                result = handler.host.outcome(result, taken[0], ctx)
            except Exception:
                result = Failure()
        if ctx is None or ctx._publishes is None:
            self._conclude(taken, result)
            return
        # The slot is free meanwhile, so that one confirmation's round trip does not set the pace.
        job = Job(handler, taken, ctx, 0)
        self._hold(self._confirming, job)
        await_publishes(ctx, partial(self._confirmed, job, result))

    def _confirmed(self, job: Job, result: Any, failure: Failure | None) -> None:
        if job in self._confirming:
            self._release(self._confirming, job)
            self._conclude(job.taken, result if isinstance(result, Failure) else failure or result)
            self._on_vacancy()

    def _conclude(self, taken: list[Delivery], result: Any) -> None:
        if isinstance(result, Failure):
            result = self._reported(taken[0], result)
        elif type(result) is list and Failed in map(type, result):
            result = [
                self._reported(delivery, each.failure) if type(each) is Failed else each
                for delivery, each in zip(taken, result, strict=True)
            ]
        self._settle(taken, result)

    def _reported(self, delivery: Delivery, failure: Failure) -> BaseException | None:
        (delivery.handler or self._lead).reporter.failed(delivery, failure)
        return failure.value
