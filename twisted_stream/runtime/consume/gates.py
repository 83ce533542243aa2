"""A ``Rate`` and a ``Breaker`` at work, each shared by the subscribers that were given it."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

from twisted.logger import Logger

from twisted_stream.backoff import Backoff
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.limits import Breaker, Rate
from twisted_stream.plumbing.logs import describe
from twisted_stream.plumbing.waiting import Timer
from twisted_stream.runtime.consume.policy import Excused, Held, Results, Unrun
from twisted_stream.runtime.consume.settlement import SHORT_WAIT
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.stats import Stats

Wake = Callable[[], None]

PROBES = Backoff(1, 30, jitter=0)
_TICK = 0.001
"""The shortest wait, since a timer set for ``due - now`` can fire a hair short of ``due``."""

_log = Logger("twisted_stream.runtime")


class Gate:
    """Lets calls through when their time has come. Those that had to wait take turns."""

    def __init__(self, reactor: Any) -> None:
        self._now = reactor.seconds
        self._waiting: dict[Wake, None] = {}
        self._turn: Wake | None = None
        self._timer = Timer(reactor, self._wake)

    def wait(self) -> float:
        """The seconds until a call may pass."""
        raise NotImplementedError

    def note_call(self) -> None:
        raise NotImplementedError

    def refund(self) -> None:
        """The call that was just noted will not be made."""
        raise NotImplementedError

    def appointment(self) -> float:
        """The seconds after which a call that cannot wait here should come back."""
        return self.wait()

    def admits(self, wake: Wake) -> bool:
        """Whether a call may pass now. If not, ``wake`` is called when it is worth asking again."""
        is_first = not self._waiting or self._turn == wake
        if is_first and self.wait() <= 0:
            self._turn = None
            return True
        self._waiting[wake] = None
        self._timer.ensure(max(_TICK, self.wait()))
        return False

    def leave(self, wake: Wake) -> None:
        self._waiting.pop(wake, None)
        if not self._waiting:
            self._timer.cancel()

    def _wake(self) -> None:
        while self._waiting and self.wait() <= 0:
            self._turn = wake = next(iter(self._waiting))
            del self._waiting[wake]
            wake()
        self._turn = None
        if self._waiting:
            self._timer.reset(max(_TICK, self.wait()))


class Limiter(Gate):
    """Remembers when the latest calls began, so that no window holds too many."""

    def __init__(self, reactor: Any, rate: Rate) -> None:
        super().__init__(reactor)
        self.per_second = min(rate.count, math.ceil(rate.count / rate.per))
        self._rate = rate
        self._booked_until = self._standby_until = 0.0
        self._calls: deque[float] = deque(maxlen=rate.count)

    def wait(self) -> float:
        calls, now = self._calls, self._now()
        if calls and calls[-1] > now:
            # The wall clock has stepped back.
            calls.extend([now] * len(calls))
        return 0 if len(calls) < self._rate.count else float(calls[0] + self._rate.per - now)

    def note_call(self) -> None:
        self._calls.append(self._now())

    def refund(self) -> None:
        self._calls.pop()

    def appointment(self) -> float:
        # Spaced as the rate allows, or all would come back at once, again and again.
        now: float = self._now()
        wait = self.wait()
        if wait <= SHORT_WAIT and self._standby_until <= now < self._booked_until - wait:
            # It may be a little early for its own turn, which would otherwise go unused.
            self._standby_until = now + wait
            return wait
        due = max(now + wait, self._booked_until)
        self._booked_until = due + self._rate.per / self._rate.count
        return due - now


class Circuit(Gate):
    """Counts failures in a row. Once open, it lets only probes through."""

    def __init__(self, reactor: Any, breaker: Breaker) -> None:
        super().__init__(reactor)
        self.cause: str | None = None
        """What the calls failed with, while it is open."""
        self._breaker = breaker
        self._failures = self._probes = 0
        self._probed_at = self._next_probe = 0.0

    def wait(self) -> float:
        left = self._next_probe - self._now()
        return left if self.cause and left <= PROBES.maximum + 1 else 0

    def note_call(self) -> None:
        if self.cause:
            self._probes += 1
            self._probed_at = self._now()
            self._next_probe = self._probed_at + PROBES.maximum

    def refund(self) -> None:
        if self.cause:
            self._probes -= 1
            self._next_probe = self._now()

    def excuses(self, result: object, subscriber: str) -> bool:
        """Take note of a call's result. Returns whether it failed with the breaker open."""
        if not isinstance(result, self._breaker.on):
            self._failures = 0
            if self.cause:
                self.cause = None
                _log.info("{subscriber}: the breaker has closed", subscriber=subscriber)
                if self._waiting:
                    self._timer.reset(0)
            return False
        self._failures += 1
        if self._failures < self._breaker.after:
            return False
        if not self.cause:
            self._probes, self._probed_at = 0, self._now()
            text = "{subscriber}: the breaker has opened after {count} failures: {error}"
            _log.warn(text, subscriber=subscriber, count=self._failures, error=describe(result))
        self.cause = type(result).__name__
        soonest = self._now() + PROBES(self._probes + 1)
        self._next_probe = min(soonest, self._probed_at + PROBES.maximum)
        if self._waiting:
            self._timer.reset(max(_TICK, self.wait()))
        return True


class Gates:
    """One subscriber's breaker and rate, in the order in which a call meets them."""

    def __init__(
        self, name: str, circuit: Circuit | None, limiter: Limiter | None, stats: Stats
    ) -> None:
        self.circuit = circuit
        self.limiter = limiter
        self._all: list[Gate] = [gate for gate in (circuit, limiter) if gate]
        self._name = name
        self._stats = stats
        self._is_holding = False

    @classmethod
    def of(cls, parts: ServiceParts, subscriber: Subscriber, stats: Stats) -> "Gates | None":
        rate, breaker = subscriber.options["rate"], subscriber.options["breaker"]
        circuit = limiter = None
        if breaker is not None:
            circuit = parts.gates.setdefault(breaker, Circuit(parts.reactor, breaker))
        if rate is not None:
            limiter = parts.gates.setdefault(rate, Limiter(parts.reactor, rate))
        return cls(subscriber.name, circuit, limiter, stats) if circuit or limiter else None

    @property
    def cause(self) -> str | None:
        """What opened the breaker, while it is open."""
        return self.circuit.cause if self.circuit else None

    def admit(self, wake: Wake) -> bool:
        """For a subscription of its own, where the whole line can wait for ``wake``."""
        for gate in self._all:
            if not gate.admits(wake):
                self._stats.rate_waits += gate is self.limiter and not self._is_holding
                self._is_holding = True
                return False
        self._note_call()
        return True

    def refund(self) -> None:
        """What ``admit`` has just let through is not for the handler after all."""
        for gate in self._all:
            gate.refund()

    def admit_or_hold(self) -> Held | None:
        """For a shared subscription, where other handlers' messages must get past."""
        for gate in self._all:
            if gate.wait() > 0:
                self._stats.rate_waits += gate is self.limiter
                return Held(max(_TICK, gate.appointment()))
        self._note_call()
        return None

    def judge(self, results: Results) -> Results:
        """Tell the breaker how a call went, and excuse a failure while it is open."""
        if self.circuit is None or isinstance(results, Unrun | Held):
            return results
        excused = self.circuit.excuses(results, self._name)
        return Excused(results) if excused and isinstance(results, BaseException) else results

    def leave(self, wake: Wake) -> None:
        for gate in self._all:
            gate.leave(wake)

    def _note_call(self) -> None:
        self._is_holding = False
        for gate in self._all:
            gate.note_call()
