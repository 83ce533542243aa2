"""One subscription's life, as a machine of named states.

new → opening → open → taking ⇄ (pausing → paused) → draining → finishing → closing → stopped

A stop is allowed in every state. From those before ``taking`` it goes straight to ``closing``.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto

from twisted.application.service import Service
from twisted.internet.defer import Deferred, maybeDeferred, succeed
from twisted.logger import Logger
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.errors import BrokerError, ConfigError
from twisted_stream.interfaces import Capabilities, Delivery, IRecipient, ISubscription
from twisted_stream.plumbing.waiting import Latch, Timer, within
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.pipeline import Pipeline
from twisted_stream.runtime.consume.policy import Policy
from twisted_stream.runtime.parts import ServiceParts

_log = Logger("twisted_stream.runtime")


class State(Enum):
    NEW = auto()
    OPENING = auto()
    """The broker is finding the source."""
    OPEN = auto()
    """It waits for the service's other subscriptions."""
    TAKING = auto()
    PAUSING = auto()
    """Intake is off, but messages may be on their way."""
    PAUSED = auto()
    DRAINING = auto()
    """As ``PAUSING``, for a stop."""
    FINISHING = auto()
    """Calls and copies are running out."""
    CLOSING = auto()
    STOPPED = auto()


_STARTING = {State.NEW, State.OPENING, State.OPEN}
_WORKING = {State.TAKING, State.PAUSING, State.PAUSED}


@implementer(IRecipient)
class Consumer(Service):
    """Turns a broker's subscription on and off. Its ``Pipeline`` carries the messages."""

    _subscription: ISubscription | None = None
    _pipeline: Pipeline | None = None

    def __init__(self, parts: ServiceParts, bindings: Sequence[Binding]) -> None:
        caps = [each.subscriber.options["max_attempts"] for each in bindings]
        self.name: str = bindings[0].name
        self.bindings = bindings
        self.source = bindings[0].source
        self.capacity = bindings[0].subscriber.capacity
        self.max_attempts = None if None in caps else max(filter(None, caps))
        self.wants_dead_letter_queue = any(
            it.subscriber.options["dead_letter"] is None for it in bindings
        )
        targets = [each.dead_letter.address for each in bindings if each.dead_letter]
        self.dead_letter = targets[0] if targets and not self.wants_dead_letter_queue else None
        self.ordered = any(each.subscriber.options["ordered"] for each in bindings)
        self.stop_timeout = parts.stop_timeout
        self.state = State.NEW
        self.paused = False
        """What the user has asked for, which the state follows as soon as it can."""
        self._parts = parts
        self._held: Latch[None] | None = None
        """While a suspect needs intake off; set once it is."""
        self._finished: Latch[None] = Latch()
        self._finish_check = Timer(parts.reactor, self._check_finished)

    async def open(self) -> None:
        """Check the addresses and the options against the broker, and take nothing yet."""
        parts, source = self._parts, self.source
        if self.state is not State.NEW:
            return
        self.state = State.OPENING
        for binding in self.bindings:
            with _blaming(binding):
                if binding.subscriber.options["asyncio"]:
                    parts.executors.event_loop()
                if dead := binding.dead_letter:
                    # A topic's subscriptions may be yet to come.
                    dead = dead if dead.address.is_topic else dead.for_copies()
                    await parts.destinations.prepare(dead, "dead_letter: ")
        with _blaming(self.bindings[0]):
            broker = parts.destinations.brokers[source.broker]
            self._subscription = broker.subscribe(source.address, self)
            found = await self._subscription.open()
        for binding in self.bindings:
            with _blaming(binding):
                Policy.of(binding.subscriber.options, found)
                for check in parts.source_checks:
                    check(binding, found)
        with _blaming(self.bindings[0]):
            self._pipeline = Pipeline(
                parts, self.bindings, found, self._progressed, self._hold_intake
            )
        self.state = State.OPEN

    def startService(self) -> None:
        assert self._pipeline is not None
        super().startService()  # type: ignore[no-untyped-call]
        self.state = State.PAUSED
        self._pipeline.start()
        self.set_paused(self.paused)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._steer_intake()
        if self.state in _WORKING and self._pipeline is not None:
            self._pipeline.set_paused(paused)

    def begin_stop(self) -> None:
        """Stop intake, and hand back what has not started."""
        if self.state in _STARTING:
            self.state = State.CLOSING
            self._finished.set(None)
        elif self.state in _WORKING:
            assert self._pipeline is not None
            was, self.state = self.state, State.DRAINING
            if was is State.TAKING:
                self._drain()
            elif was is State.PAUSED:
                self.state = State.FINISHING
            self._pipeline.begin_stop()

    async def finish_stop(self, deadline: float) -> None:
        """Let handlers finish until ``deadline``, cancel the rest, and close. Never fails."""
        reactor, pipeline = self._parts.reactor, self._pipeline
        in_time = await within(reactor, deadline - reactor.seconds(), self._finished.wait())
        if pipeline is not None and not in_time:
            await pipeline.cancel_stragglers()
        self.state = State.CLOSING
        if self._subscription is not None:
            closing = maybeDeferred(self._subscription.close, deadline - reactor.seconds())
            await closing.addErrback(self._misbehaved)
        if pipeline is not None:
            await pipeline.close(deadline)
        self._finish_check.cancel()
        self.state = State.STOPPED
        self.stopService()  # type: ignore[no-untyped-call]

    def abandon(self) -> None:
        if self._pipeline is not None:
            self._pipeline.abandon()

    def problem(self) -> str | None:
        if self.state not in _STARTING | _WORKING:
            return "draining" if self.running else "stopped"
        problem = self._subscription.problem() if self._subscription else None
        if problem or self._pipeline is None or self.state in _STARTING:
            return problem or "starting"
        return self._pipeline.problem()

    def holding_back(self) -> dict[str, str]:
        return {} if self._pipeline is None else self._pipeline.holding_back()

    def demand(self) -> tuple[int, int, int] | None:
        return None if self._pipeline is None else self._pipeline.demand()

    def deliver(self, deliveries: Sequence[Delivery], fresh: bool = False) -> None:
        assert self._pipeline is not None
        self._pipeline.advance(deliveries, fresh)

    def has_room(self) -> bool:
        return self._pipeline is None or self._pipeline.has_room()

    def adapt(self, capabilities: Capabilities) -> None:
        if self._pipeline is not None:
            self._pipeline.adapt(capabilities)

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        if self._pipeline is not None:
            self._pipeline.lose(deliveries)

    def _hold_intake(self, hold: bool) -> Deferred[None]:
        held = self._held = Latch() if hold else None
        self._steer_intake()
        return succeed(None) if held is None else held.wait()

    def _steer_intake(self) -> None:
        wanted = not self.paused and self._held is None
        if self.state is State.TAKING and not wanted:
            self.state = State.PAUSING
            self._drain()
        elif self.state is State.PAUSED and wanted and self._subscription is not None:
            self.state = State.TAKING
            self._subscription.resume()
        elif self.state is State.PAUSED and self._held is not None:
            self._held.set(None)

    def _drain(self) -> None:
        assert self._subscription is not None
        draining: Deferred[None] = maybeDeferred(self._subscription.drain)
        draining.addErrback(self._misbehaved).addCallback(self._drained)

    def _drained(self, _: object) -> None:
        if self.state is State.PAUSING:
            self.state = State.PAUSED
            self._steer_intake()
        elif self.state is State.DRAINING:
            self.state = State.FINISHING
            self._progressed()

    def _progressed(self) -> None:
        assert self._subscription is not None
        self._subscription.refill()
        if self.state is State.FINISHING:
            # Not now: progress is also reported midway through settling a batch.
            self._finish_check.ensure(0)

    def _check_finished(self) -> None:
        if self._pipeline is not None and self._pipeline.is_idle:
            self._finished.set(None)

    def _misbehaved(self, failure: Failure) -> None:
        _log.failure("{subscriber}: its subscription failed to stop", failure, subscriber=self.name)


@contextmanager
def _blaming(binding: Binding) -> Iterator[None]:
    try:
        yield
    except (ConfigError, BrokerError) as error:
        error.args = binding.subscriber.mistake(error).args
        raise
