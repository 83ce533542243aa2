"""One open subscription's deliveries, from their receipt to their settlement."""

import math
from collections.abc import Callable, Sequence

from twisted.internet.defer import Deferred

from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.plumbing.waiting import within
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.admission import Admission
from twisted_stream.runtime.consume.decoding import decode_all, forget_payloads
from twisted_stream.runtime.consume.dispatch import Dispatcher
from twisted_stream.runtime.consume.ordering import KeyedLine, Line, size_of
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.policy import Excused, Results, Unrun
from twisted_stream.runtime.consume.quarantine import Quarantine
from twisted_stream.runtime.consume.reporting import Reporter
from twisted_stream.runtime.consume.settlement import Settler
from twisted_stream.runtime.consume.window import MAX_BYTES, Window
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.stats import Stats

MAX_PARKED = 1000
LAST_COPIES = 2
"""Seconds past the deadline for the copies that handing back a cancelled delivery may need."""


class Pipeline:
    """Owns the stages, and moves deliveries through them. ``advance`` shows the way."""

    def __init__(
        self,
        parts: ServiceParts,
        binding: Binding,
        source: Capabilities,
        stats: Stats,
        on_progress: Callable[[], None],
        hold_intake: Callable[[bool], Deferred[None]],
    ) -> None:
        subscriber = binding.subscriber
        self._parts = parts
        self._name = binding.name
        self._stats = stats
        self._on_progress = on_progress
        self._hold_intake = hold_intake
        self._decode = subscriber.decode
        self._at_most_once = source.at_most_once
        self._reporter = reporter = Reporter(parts, binding, source, stats, on_progress)
        self._parking = Parking(parts.reactor, parts.random, stats, reporter.log, on_progress)
        self.settler = settler = Settler(
            parts, binding, source, self._parking, reporter, self._halt
        )
        self._ordered = ordered = settler.policy.ordered
        self._quarantine = Quarantine(parts, settler, self)
        self._line: Line | KeyedLine = (
            KeyedLine(subscriber, settler, self.advance) if ordered else Line(settler, self._rerun)
        )
        self._settle = (
            self._settle_by_breaker if subscriber.options["breaker"] else self._line.settle
        )
        self._dispatcher = Dispatcher(
            parts, binding, reporter, ordered, self._settle, self._line.hand_back, self.advance
        )
        self._admission = Admission(
            parts, subscriber, source.batch_wait, self._line, self._dispatcher, stats, self.advance
        )
        self._window = Window(subscriber.batch_size, subscriber.capacity, stats)
        self._is_gated = bool(subscriber.options["rate"] or subscriber.options["breaker"])
        self._trying_route: Deferred[None] | None = None
        self._keeps_arrivals = True
        self._advancing = self._may_expire = self._was_full = False

    def advance(self, arrived: Sequence[Delivery] = (), fresh: bool = False) -> None:
        """A delivery's way: receive → screen → decode → wait in line → admit → call → settle."""
        quarantine = self._quarantine
        if arrived:
            self._reporter.arrived(arrived[0])
            size = size_of(arrived)
            self._window.note(len(arrived), len(arrived) if fresh else _count_first(arrived), size)
            if not fresh or quarantine.isolation:
                arrived = self._screen(arrived)
                size = size_of(arrived)
            if self._keeps_arrivals:
                self._line.add(arrived, size, decode_all(arrived, self._decode))
            else:
                self.settler.hand_back(arrived)
        if self._advancing:
            return
        self._advancing = True
        try:
            call, settle = self._dispatcher.call, self._settle
            for admitted in () if quarantine.escapes else self._admission.admitted():
                taken = self._unexpired(admitted) if self._may_expire else admitted
                # A call that has to wait is settled in the same way when it ends.
                if taken and (results := call(taken)) is not None:
                    settle(taken, results)
        finally:
            self._advancing = False
        if quarantine.on_progress is not None:
            quarantine.on_progress()
        self._on_progress()

    def enter(self, deliveries: Sequence[Delivery]) -> None:
        """Take in deliveries that were screened earlier, and have waited since."""
        if self._keeps_arrivals:
            self._line.add(deliveries, size_of(deliveries), decode_all(deliveries, self._decode))
        else:
            self.settler.hand_back(deliveries)
        self.advance()

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        self._quarantine.note_loss()
        self.settler.hands_back = False
        self._window.reset()
        self.settler.hand_back([*self._line.forget(deliveries), *self._quarantine.take_all()])
        self._dispatcher.interrupt(deliveries)
        self._parking.give_up(deliveries)
        self.advance()

    def demand(self) -> tuple[int, int, int] | None:
        held_bytes = self._held_bytes()
        line, can_set_aside = self._line, self._can_set_more_aside(held_bytes)
        was_full, self._was_full = self._was_full, self._is_full(held_bytes)
        if self._was_full:
            if not was_full:
                self._reporter.log.warn("{subscriber}: {problem}", problem=self.problem())
            return None
        vacancies = self._admission.vacancies
        held = self._stats.in_flight + line.runnable + len(self._reporter.running_hooks)
        # While a slot idles, one key's long queue must not keep other keys at the broker.
        if line.blocked and not (vacancies and can_set_aside):
            held += line.blocked
        window = self._window.size(held, held_bytes)
        return held, vacancies, self._admission.narrowed(window, held) if self._is_gated else window

    def has_room(self) -> bool:
        return self._held_bytes() < MAX_BYTES

    def problem(self) -> str | None:
        error = self.settler.dead_letter_error
        if self._is_full(self._held_bytes()):
            cause = f"cannot be dead-lettered: {error}" if error else "wait to be retried"
            return f"intake is paused: the most messages that may be held {cause}"
        if error and self._ordered and self._stats.parked:
            return f"a key is held up by a message that cannot be dead-lettered: {error}"
        return None

    def holding_back(self) -> str | None:
        """Why calls are held back on purpose, if they are."""
        circuit = self._admission.circuit
        if circuit is not None and circuit.cause:
            return f"the breaker is open: calls fail with {circuit.cause}"
        return "a suspect message runs alone" if self._quarantine.isolation else None

    @property
    def is_idle(self) -> bool:
        """Whether a stop has nothing left to wait for."""
        stats, line = self._stats, self._line
        return not (
            stats.in_flight
            or stats.parked
            or line.settling
            or (self._at_most_once and line.runnable)
        )

    @property
    def is_quiet(self) -> bool:
        return self._admission.open and not (self._stats.in_flight or self._line.runnable)

    def hold_intake(self, hold: bool) -> Deferred[None]:
        self._window.reset()
        self._admission.fills_batches = not (hold or self._line.closing)
        return self._hold_intake(hold)

    def start(self) -> None:
        policy, copier = self.settler.policy, self.settler.copier
        self._reporter.announce(policy, copier.dead_route)
        if policy.copies and not policy.source.delays:
            self._trying_route = copier.try_route()

    def set_paused(self, paused: bool) -> None:
        self._admission.open = not paused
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
        unhandled = self._stats.in_flight + self._line.runnable + self._line.blocked
        self._reporter.cancelled(self._cancel_calls(), unhandled)
        await self._dispatcher.cleaned()
        await within(self._parts.reactor, LAST_COPIES, self._parking.emptied())

    async def close(self, deadline: float) -> None:
        reactor = self._parts.reactor
        self._cancel_calls()
        if self._trying_route is not None:
            self._trying_route.cancel()
        await self._dispatcher.cleaned()
        self._dispatcher.close()
        await within(reactor, deadline - reactor.seconds(), self._reporter.hooks_ended())

    def abandon(self) -> None:
        self._reporter.silence()
        self._cancel_calls()

    def _screen(self, arrived: Sequence[Delivery]) -> Sequence[Delivery]:
        """Hold back what is suspect or not yet due, and note what can expire."""
        self._may_expire = self._may_expire or any(it.expires_at is not None for it in arrived)
        if self._at_most_once or not self._keeps_arrivals:
            return arrived
        due = []
        for delivery in arrived:
            if isinstance(self._line, Line) and (waiting := self.settler.postpone(delivery)):
                self._line.follow(delivery, waiting)
            else:
                due.append(delivery)
        return self._quarantine.screen(due)

    def _unexpired(self, taken: list[Delivery]) -> list[Delivery]:
        now = self._parts.reactor.seconds()
        expired = [each for each in taken if (each.expires_at or math.inf) <= now]
        if not expired:
            return taken
        rest = [each for each in taken if (each.expires_at or math.inf) > now]
        for delivery in expired:
            self.settler.expire(delivery)
        self._line.leave_out(expired, rest)
        return rest

    def _settle_by_breaker(self, taken: list[Delivery], results: Results) -> None:
        circuit = self._admission.circuit
        assert circuit is not None
        if not isinstance(results, Unrun) and circuit.excuses(results, self._name):
            assert isinstance(results, BaseException)
            results = Excused(results)
        self._line.settle(taken, results)

    def _rerun(self, delivery: Delivery) -> None:
        forget_payloads([delivery])
        self.enter([delivery])

    def _keep(self, keep: bool) -> None:
        """Whether deliveries that have not started stay here, instead of going back."""
        self._keeps_arrivals = keep or self._at_most_once
        if not self._keeps_arrivals:
            self.settler.hand_back([*self._line.take_all(), *self._quarantine.take_all()])

    def _cancel_calls(self) -> int:
        self._admission.close()
        return self._dispatcher.cancel_all()

    def _halt(self, error: Exception) -> None:
        self._admission.open = False
        self._parts.fail(error)

    def _held_bytes(self) -> int:
        return self._line.bytes + self._dispatcher.bytes + self._parking.bytes

    def _is_full(self, held_bytes: int) -> bool:
        """Whether it is the waiting, rather than the work, that keeps more from coming."""
        stats = self._stats
        is_working = stats.in_flight or self._line.runnable
        return bool(stats.parked) and not self._can_set_more_aside(0 if is_working else held_bytes)

    def _can_set_more_aside(self, held_bytes: int) -> bool:
        return self._stats.parked + self._line.blocked < MAX_PARKED and held_bytes < MAX_BYTES


def _count_first(deliveries: Sequence[Delivery]) -> int:
    """How many are on their first delivery."""
    return sum(not delivery.crashes() for delivery in deliveries)
