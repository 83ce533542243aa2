"""How many messages a subscription may hold and ask for: few at first, and bounded in bytes."""

from collections.abc import Callable
from typing import Any

from twisted_stream.plumbing.waiting import Timer
from twisted_stream.runtime.consume.admission import Admission
from twisted_stream.runtime.consume.dispatch import Dispatcher
from twisted_stream.runtime.consume.handlers import Handlers
from twisted_stream.runtime.consume.ordering import KeyedLine, Line
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.preparation import Preparation

MAX_BYTES = 64 * 1024 * 1024
MAX_PARKED = 1000
FIRST_BATCHES = 1
PROBATION = 10
"""Seconds after which redeliveries that are still running are taken for long jobs."""
_FADING = 0.75
"""How quickly one large message stops standing for those to come."""


class Window:
    """Starts at one batch, so that a crash harms few and other replicas get work.

    Each fresh arrival widens it by one, which doubles it every round trip, until the slots are
    full. Redeliveries must first outlive ``PROBATION``. Past the slots, only outcomes widen it.
    """

    def __init__(
        self,
        reactor: Any,
        handlers: Handlers,
        preparation: Preparation,
        line: Line | KeyedLine,
        admission: Admission,
        dispatcher: Dispatcher,
        parking: Parking,
        on_widened: Callable[[], None],
    ) -> None:
        self._subscriber = handlers.lead.binding.subscriber
        self._outcomes = handlers.outcomes
        self._running_hooks = handlers.running_hooks
        self._preparation = preparation
        self._line = line
        self._admission = admission
        self._dispatcher = dispatcher
        self._parking = parking
        self._on_widened = on_widened
        self._probation = Timer(reactor, self._survived)
        self._typical_bytes = 1
        self.reset()

    def reset(self) -> None:
        """Start again, with room for one batch beside the calls that are running."""
        self._probation.cancel()
        first = FIRST_BATCHES * self._subscriber.batch_size
        self._base = first + self._dispatcher.in_flight - self._outcomes()

    def note(self, count: int, fresh: int, size: int) -> None:
        """``count`` messages have arrived, with ``size`` bytes in all."""
        self._typical_bytes = max(size // count, int(self._typical_bytes * _FADING), 1)
        unfilled = self._subscriber.capacity - self._base - self._outcomes()
        if unfilled > 0:
            self._base += min(fresh, unfilled)
            if fresh < count:
                self._probation.ensure(PROBATION)

    def close(self) -> None:
        self._probation.cancel()

    def room(self) -> int:
        """In bytes, for whatever is not in line yet."""
        return MAX_BYTES - self._line.bytes - self._dispatcher.bytes - self._parking.bytes

    def is_full(self) -> bool:
        """Whether it is the waiting, rather than the work, that keeps more from coming."""
        if not self._parking.count:
            return False
        is_working = self._dispatcher.in_flight or self._line.runnable
        return self._has_set_enough_aside() or not (is_working or self.room() > 0)

    def demand(self) -> tuple[int, int, int]:
        line, admission, preparation = self._line, self._admission, self._preparation
        vacancies, room = admission.vacancies, self.room() - preparation.bytes
        held = (
            self._dispatcher.in_flight
            + line.runnable
            + preparation.count
            + len(self._running_hooks)
        )
        # While a slot idles, one key's long queue must not keep other keys at the broker.
        if line.blocked and (not vacancies or self._has_set_enough_aside()):
            held += line.blocked
        # Rounded up, so that one message always fits.
        fitting = -(-room // self._typical_bytes) if room > 0 else 0
        window = min(self._base + self._outcomes(), held + fitting)
        return held, vacancies, admission.narrowed(window, held) if admission.gates else window

    def _survived(self) -> None:
        unfilled = self._subscriber.capacity - self._base - self._outcomes()
        self._base += max(0, min(self._dispatcher.in_flight, unfilled))
        self._on_widened()

    def _has_set_enough_aside(self) -> bool:
        return self._parking.count + self._line.blocked >= MAX_PARKED
