"""One open subscription's deliveries, from their receipt to their settlement."""

from collections.abc import Callable, Sequence

from twisted.logger import Logger

from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.waiting import within
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.admission import Admission
from twisted_stream.runtime.consume.decoding import decode_all
from twisted_stream.runtime.consume.dispatch import Dispatcher
from twisted_stream.runtime.consume.ordering import KeyedLine, Line
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.policy import Policy
from twisted_stream.runtime.consume.reporting import Reporter
from twisted_stream.runtime.consume.settlement import Settler
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.stats import Stats

MAX_PARKED = 1000
MAX_PARKED_BYTES = 64 * 1024 * 1024
LAST_COPIES = 2
"""Seconds past the deadline for the copies that handing back a cancelled delivery may need."""

_NAMESPACE = "twisted_stream.runtime"


class Pipeline:
    """Owns the stages, and moves deliveries through them. ``advance`` shows the way."""

    def __init__(
        self,
        parts: ServiceParts,
        binding: Binding,
        capabilities: Capabilities,
        stats: Stats,
        on_progress: Callable[[], None],
    ) -> None:
        subscriber, reactor = binding.subscriber, parts.reactor
        self._parts = parts
        self._binding = binding
        self._stats = stats
        self._on_progress = on_progress
        self._decode = subscriber.decode
        self._log = log = FaultLog(
            _NAMESPACE, reactor, subscriber=binding.name, source=binding.source.address.name
        )
        self._policy = policy = Policy.of(subscriber, capabilities)
        self._parking = Parking(reactor, parts.random, stats, log, on_progress)
        self._reporter = Reporter(parts, binding, stats, log)
        self._settler = settler = Settler(
            parts, binding, policy, self._parking, self._reporter, log, self._halt
        )
        self._line: Line | KeyedLine = (
            KeyedLine(subscriber, settler, self.advance) if policy.ordered else Line(settler)
        )
        self._dispatcher = Dispatcher(
            parts, binding, self._reporter, stats, log, self._line, self.advance
        )
        self._admission = Admission(
            reactor, subscriber, capabilities.batch_wait, self._line, self._dispatcher, self.advance
        )
        self._keeps_arrivals = True
        self._advancing = False
        self._was_full = False

    def advance(self, arrived: Sequence[Delivery] = (), fresh: bool = False) -> None:
        """A delivery's way: receive → decode → wait in line → admit → call → decide → settle."""
        line = self._line
        if arrived:
            self._reporter.arrived(arrived[0])
            if not fresh and self._policy.capabilities.delivery_limit:
                arrived = self._settler.rescue(arrived)
            if self._keeps_arrivals:
                line.add(arrived, decode_all(arrived, self._decode))
            else:
                self._settler.hand_back(arrived)
        if self._advancing:
            return
        self._advancing = True
        try:
            call = self._dispatcher.call
            for taken in self._admission.admitted():
                results = call(taken)
                # A call that has to wait is settled in the same way when it ends.
                if results is not None:
                    line.settle(taken, results)
        finally:
            self._advancing = False
        self._on_progress()

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        self._settler.hand_back(self._line.forget(deliveries))
        self._dispatcher.interrupt(deliveries)
        self._parking.give_up(deliveries)
        self.advance()

    def demand(self) -> tuple[int, int, int] | None:
        was_full, self._was_full = self._was_full, self._is_full
        if self._was_full:
            if not was_full:
                self._log.warn("{subscriber}: {problem}", problem=self.problem())
            return None
        line, vacancies = self._line, self._admission.vacancies
        held = self._stats.in_flight + line.runnable
        # While a slot idles, one key's long queue must not keep other keys at the broker.
        if line.blocked and not (vacancies and self._can_set_more_aside()):
            held += line.blocked
        return held, vacancies, 2**31

    def problem(self) -> str | None:
        if not self._is_full:
            return None
        error = self._settler.copy_error
        cause = f"cannot be dead-lettered: {error}" if error else "wait to be retried"
        return f"intake is paused: the most messages that may be held {cause}"

    @property
    def is_idle(self) -> bool:
        """Whether a stop has nothing left to wait for."""
        return not (
            self._stats.in_flight
            or self._stats.parked
            or self._line.settling
            or (self._policy.at_most_once and self._line.runnable)
        )

    def announce(self) -> None:
        Logger(_NAMESPACE).info(
            '{subscriber}: reading "{source}"; max_attempts: {max_attempts}; dropped: {target}',
            subscriber=self._binding.name,
            source=self._binding.source.address.name,
            max_attempts=self._policy.max_attempts or "no cap",
            target=self._settler.describe_drops(),
        )

    def set_paused(self, paused: bool) -> None:
        self._admission.open = not paused
        # Handing back in a pause could reorder a key.
        self._keep(not paused or self._policy.ordered)
        self.advance()

    def begin_stop(self) -> None:
        # What arrived settled cannot go back, so it still has to run.
        self._admission.open = self._policy.at_most_once
        self._admission.hurry()
        self._line.closing = not self._policy.at_most_once
        self._dispatcher.interrupt()
        self._keep(False)
        self._parking.retrier.hurry()
        self.advance()

    async def cancel_stragglers(self) -> None:
        unhandled = self._stats.in_flight + self._line.runnable + self._line.blocked
        cancelled = self._cancel_calls()
        if self._policy.at_most_once and unhandled:
            self._log.error(
                "{subscriber}: shutdown_timeout has passed, so {count} messages that were "
                "received at most once are lost",
                count=unhandled,
            )
        elif cancelled:
            self._log.warn(
                "{subscriber}: {count} handler calls outlasted shutdown_timeout; "
                "their messages stay in the queue",
                count=cancelled,
            )
        await within(self._parts.reactor, LAST_COPIES, self._parking.emptied())

    async def close(self, deadline: float) -> None:
        reactor = self._parts.reactor
        self._cancel_calls()
        self._dispatcher.close()
        await within(reactor, deadline - reactor.seconds(), self._reporter.hooks_ended())

    def abandon(self) -> None:
        self._reporter.silence()
        self._cancel_calls()

    def _keep(self, keep: bool) -> None:
        """Whether deliveries that have not started stay here, instead of going back."""
        self._keeps_arrivals = keep or self._policy.at_most_once
        if not self._keeps_arrivals:
            self._settler.hand_back(self._line.take_all())

    def _cancel_calls(self) -> int:
        self._admission.close()
        return self._dispatcher.cancel_all()

    def _halt(self, error: Exception) -> None:
        self._admission.open = False
        self._parts.fail(error)

    @property
    def _is_full(self) -> bool:
        return bool(self._stats.parked) and not self._can_set_more_aside()

    def _can_set_more_aside(self) -> bool:
        return (
            self._stats.parked + self._line.blocked < MAX_PARKED
            and self._parking.bytes + self._line.blocked_bytes < MAX_PARKED_BYTES
        )
