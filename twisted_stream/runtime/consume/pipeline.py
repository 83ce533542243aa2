"""One open subscription's deliveries, from their receipt to their settlement."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

from twisted.internet.defer import Deferred, DeferredList

from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.plumbing.retrying import Retrier
from twisted_stream.plumbing.waiting import within
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.admission import Admission
from twisted_stream.runtime.consume.decoding import decode_all, forget_payloads
from twisted_stream.runtime.consume.dispatch import Dispatcher
from twisted_stream.runtime.consume.handlers import Handlers
from twisted_stream.runtime.consume.ordering import KeyedLine, Line, size_of
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.policy import Results, Unrun
from twisted_stream.runtime.consume.preparation import Preparation
from twisted_stream.runtime.consume.quarantine import Quarantine
from twisted_stream.runtime.consume.window import Window
from twisted_stream.runtime.parts import ServiceParts

LAST_COPIES = 2
"""Seconds past the deadline for the copies that handing back a cancelled delivery may need."""


class Pipeline:
    """Owns the stages, and moves deliveries through them. ``advance`` shows the way."""

    def __init__(
        self,
        parts: ServiceParts,
        bindings: Sequence[Binding],
        source: Capabilities,
        on_progress: Callable[[], None],
        hold_intake: Callable[[bool], Deferred[None]],
    ) -> None:
        self._parts = parts
        self._reactor = reactor = parts.reactor
        self._on_progress = on_progress
        self._hold_intake = hold_intake
        self._at_most_once = source.at_most_once
        self._parking = parking = Parking(reactor, parts.random, self._unparked)
        self._handlers = handlers = Handlers(
            parts, bindings, source, parking, on_progress, self._halt
        )
        self._ordered = ordered = handlers.lead.settler.policy.ordered
        self._quarantine = Quarantine(parts, handlers, self)
        # A key function needs the payload, so until then all may have one key.
        keys_are_known = not callable(handlers.lead.binding.subscriber.options["ordered"])
        key_of = (attrgetter("key") if keys_are_known else _one_key) if ordered else None
        self._preparation = Preparation(
            handlers, Retrier(reactor, parts.random), key_of, self.advance
        )
        self._line = line = (
            KeyedLine(handlers, self.advance) if ordered else Line(handlers, self._rerun)
        )
        has_gates = any(each.gates for each in handlers.all)
        self._settle = self._settle_through_gates if has_gates else line.settle
        self._dispatcher = Dispatcher(reactor, handlers, self._settle, line.hand_back, self.advance)
        self._admission = Admission(
            reactor, handlers, source.batch_wait, line, self._dispatcher, self.advance
        )
        self._window = Window(
            reactor,
            handlers,
            self._preparation,
            line,
            self._admission,
            self._dispatcher,
            parking,
            on_progress,
        )
        self._trying_route: Deferred[None] | None = None
        self._keeps_arrivals = True
        self._advancing = self._may_expire = self._was_full = False

    def advance(self, arrived: Sequence[Delivery] = (), fresh: bool = False) -> None:
        """A delivery's way, from its receipt to its settlement."""
        quarantine, preparation = self._quarantine, self._preparation
        if arrived:
            # Receive.
            self._handlers.lead.reporter.arrived(arrived[0])
            size = size_of(arrived)
            self._window.note(len(arrived), len(arrived) if fresh else _count_first(arrived), size)
            is_plain = (
                fresh and self._keeps_arrivals and not (quarantine.isolation or preparation.count)
            )
            # Screen, prepare, choose a handler, decode, and wait in line. Most need only the last.
            if is_plain and decode_all(arrived, self._handlers):
                self._line.add(arrived, size, all_decoded=True)
            else:
                self._line_up(arrived if is_plain else self._screen(arrived))
        if self._advancing:
            return
        self._advancing = True
        try:
            call, settle = self._dispatcher.call, self._settle
            while True:
                # Admit, call, decide and settle. A call that has to wait is settled as it ends.
                for admitted in () if quarantine.escapes else self._admission.admitted():
                    taken = self._unexpired(admitted) if self._may_expire else admitted
                    if taken and (results := call(taken)) is not None:
                        settle(taken, results)
                if not (preparation.count and (ready := preparation.advance(self._window.room()))):
                    break
                self._decode(ready)
        finally:
            self._advancing = False
        if quarantine.on_progress is not None:
            quarantine.on_progress()
        self._on_progress()

    def enter(self, deliveries: Sequence[Delivery]) -> None:
        """Take in deliveries that were screened earlier, and have waited since."""
        self._line_up(deliveries)
        self.advance()

    def recall(self) -> list[Delivery]:
        recalled = self._line.take_all()
        forget_payloads(recalled)
        return recalled

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        self._quarantine.note_loss()
        self._window.reset()
        given_up = [*self._line.forget(deliveries), *self._preparation.forget(deliveries)]
        self._handlers.hand_back([*given_up, *self._quarantine.take_all()])
        self._dispatcher.interrupt(deliveries)
        self._parking.give_up(deliveries)
        self.advance()

    def adapt(self, source: Capabilities) -> None:
        for handler in self._handlers.all:
            handler.settler.adapt(source)

    def demand(self) -> tuple[int, int, int] | None:
        was_full, self._was_full = self._was_full, self._window.is_full()
        if self._was_full and not was_full:
            self._handlers.lead.reporter.log.warn("{subscriber}: {problem}", problem=self.problem())
        return None if self._was_full else self._window.demand()

    def has_room(self) -> bool:
        return self._window.room() > self._preparation.bytes

    def problem(self) -> str | None:
        errors = (each.settler.dead_letter_error for each in self._handlers.all)
        error = next(filter(None, errors), None) if self._parking.count else None
        if self._window.is_full():
            cause = f"cannot be dead-lettered: {error}" if error else "wait to be retried"
            return f"intake is paused: the most messages that may be held {cause}"
        if error and self._ordered:
            return f"a key is held up by a message that cannot be dead-lettered: {error}"
        if self._preparation.error:
            return f"a message's payload cannot be fetched: {self._preparation.error}"
        return None

    def holding_back(self) -> dict[str, str]:
        """For each subscriber whose calls are held back on purpose, why."""
        reasons = {}
        for handler in self._handlers.all:
            if handler.gates and (cause := handler.gates.cause):
                reasons[handler.binding.name] = f"the breaker is open: calls fail with {cause}"
            elif self._quarantine.isolation:
                reasons[handler.binding.name] = "a suspect message runs alone"
            elif self._ordered and (keys := handler.stats.parked):
                reasons[handler.binding.name] = f"a waiting message holds up {keys} of its keys"
            elif hooks := len(self._handlers.running_hooks):
                reasons[handler.binding.name] = f"{hooks} after_settle hooks count as held"
        return reasons

    @property
    def is_idle(self) -> bool:
        """Whether a stop has nothing left to wait for."""
        must_run = self._at_most_once and (self._line.runnable or self._preparation.count)
        return not (
            self._dispatcher.in_flight or self._parking.count or self._line.settling or must_run
        )

    @property
    def is_busy(self) -> bool:
        waiting = self._line.runnable or self._preparation.count
        return bool(self._dispatcher.in_flight or (waiting and self._admission.open))

    @property
    def is_stuck(self) -> bool:
        gates = self._admission.gates
        return not self._admission.open or bool(gates and gates.cause and self._line.runnable)

    def hold_intake(self, hold: bool) -> Deferred[None]:
        self._window.reset()
        self._admission.fills_batches = not (hold or self._line.closing)
        return self._hold_intake(hold)

    def start(self) -> None:
        for handler in self._handlers.all:
            handler.reporter.announce(handler.settler.policy, handler.settler.copier.dead_route)
        settler = self._handlers.lead.settler
        if settler.policy.copies and not settler.policy.source.delays:
            self._trying_route = settler.copier.try_route()

    def set_paused(self, paused: bool) -> None:
        self._admission.open = not paused
        if paused and not self._ordered:
            self._quarantine.note_pause()
        # Handing back in a pause could reorder a key.
        self._keep(not paused or self._ordered)
        self.advance()

    def begin_stop(self) -> None:
        # What arrived settled cannot go back, so it still has to run.
        self._admission.open = self._at_most_once
        self._line.closing = not self._at_most_once
        self._quarantine.close()
        self._admission.fills_batches = False
        self._dispatcher.interrupt()
        self._keep(False)
        self._parking.retrier.hurry()
        self.advance()

    async def cancel_stragglers(self) -> None:
        unhandled = self._dispatcher.in_flight + self._line.runnable + self._line.blocked
        if not self._ordered:
            unhandled += self._parking.count
        self._handlers.lead.reporter.cancelled(self._cancel_calls(), unhandled)
        await self._dispatcher.cleaned()
        await within(self._reactor, LAST_COPIES, self._parking.emptied())

    async def close(self, deadline: float) -> None:
        self._cancel_calls()
        if self._trying_route is not None:
            self._trying_route.cancel()
        await self._dispatcher.cleaned()
        self._handlers.close()
        hooks = DeferredList(list(self._handlers.running_hooks))
        await within(self._reactor, deadline - self._reactor.seconds(), hooks)

    def abandon(self) -> None:
        for handler in self._handlers.all:
            handler.reporter.silence()
        self._cancel_calls()

    def _screen(self, arrived: Sequence[Delivery]) -> Sequence[Delivery]:
        """Hold back what is suspect or not yet due, and note what can expire."""
        self._may_expire = self._may_expire or any(it.expires_at is not None for it in arrived)
        if self._at_most_once or not self._keeps_arrivals:
            return arrived
        postpone, due = self._handlers.lead.settler.postpone, []
        for delivery in arrived:
            if isinstance(self._line, Line) and (waiting := postpone(delivery)):
                self._line.follow(delivery, waiting)
            else:
                due.append(delivery)
        return self._quarantine.screen(due)

    def _line_up(self, deliveries: Sequence[Delivery]) -> None:
        if self._keeps_arrivals:
            self._decode(self._preparation.admit(deliveries))
        else:
            self._handlers.hand_back(deliveries)

    def _decode(self, deliveries: Sequence[Delivery]) -> None:
        self._line.add(deliveries, size_of(deliveries), decode_all(deliveries, self._handlers))

    def _unexpired(self, taken: list[Delivery]) -> list[Delivery]:
        now = self._reactor.seconds()
        expired = [each for each in taken if (each.expires_at or math.inf) <= now]
        if not expired:
            return taken
        rest = [each for each in taken if (each.expires_at or math.inf) > now]
        if self._admission.gates and not rest and type(taken[0].payload) is not Unrun:
            self._admission.gates.refund()
        for delivery in expired:
            self._handlers.of(delivery).settler.expire(delivery)
        self._line.leave_out(expired, rest)
        return rest

    def _settle_through_gates(self, taken: list[Delivery], results: Results) -> None:
        gates = self._handlers.of(taken[0]).gates
        self._line.settle(taken, gates.judge(results) if gates else results)

    def _rerun(self, delivery: Delivery) -> None:
        forget_payloads([delivery])
        self.enter([delivery])

    def _unparked(self) -> None:
        # Payloads may be waiting for the room that this has made.
        if self._preparation.count:
            self.advance()
        else:
            self._on_progress()

    def _keep(self, keep: bool) -> None:
        """Whether deliveries that have not started stay here, instead of going back."""
        self._keeps_arrivals = keep or self._at_most_once
        if not self._keeps_arrivals:
            stages = (self._line, self._preparation, self._quarantine)
            self._handlers.hand_back([each for stage in stages for each in stage.take_all()])

    def _cancel_calls(self) -> int:
        self._admission.close()
        self._window.close()
        return self._dispatcher.cancel_all()

    def _halt(self, error: Exception) -> None:
        self._admission.open = False
        self._parts.fail(error)


def _one_key(delivery: Delivery) -> None:
    return None


def _count_first(deliveries: Sequence[Delivery]) -> int:
    """How many are on their first delivery."""
    return sum(not delivery.crashes() for delivery in deliveries)
