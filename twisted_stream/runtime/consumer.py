"""One subscription's life: opening, taking messages, pausing, stopping."""

from collections.abc import Sequence
from dataclasses import replace

from twisted.application.service import Service
from twisted.internet.defer import DeferredList
from twisted.logger import Logger
from zope.interface import implementer

from twisted_stream.declaration.subscriber import Subscriber, same_place
from twisted_stream.errors import BrokerError, ConfigError
from twisted_stream.interfaces import (
    Delivery,
    Destination,
    IRecipient,
    IReplyingBroker,
    ISubscription,
)
from twisted_stream.outcome import DISCARD
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.waiting import Latch, Timer, within
from twisted_stream.runtime.pipeline import Pipeline, Places
from twisted_stream.runtime.routing import Place, Routing
from twisted_stream.runtime.shared import Shared
from twisted_stream.runtime.stats import Stats

AGE_SAMPLE_INTERVAL = 0.01
LAST_COPIES = 2
"""Seconds past the deadline for the copies that releasing a cancelled delivery may need."""

_NAMESPACE = "twisted_stream.runtime"


@implementer(IRecipient)
class Consumer(Service):
    _pipeline: Pipeline

    def __init__(self, shared: Shared, subscriber: Subscriber) -> None:
        self.name: str = subscriber.name
        self.subscriber = subscriber
        try:
            self.places = _places(shared.routing, subscriber)
        except ConfigError as error:
            raise subscriber.mistake(error) from None
        self.capacity = subscriber.slots * (subscriber.batch or 1)
        self.max_attempts = subscriber.max_attempts
        self.dead_letter = self.places.dead_letter.address if self.places.dead_letter else None
        self.stats = Stats()
        self.paused = False
        self._shared = shared
        self._source_name = self.places.source.address.name
        self._log = FaultLog(
            _NAMESPACE, shared.reactor, subscriber=self.name, source=self._source_name
        )
        self._subscription: ISubscription | None = None
        self._opened = False
        self._taking = False
        self._draining = False
        self._stopping = False
        self._was_full = False
        self._next_age_sample = 0.0
        self._finished: Latch[None] = Latch()
        self._finish_check = Timer(shared.reactor, self._check_finished)

    @property
    def in_flight(self) -> int:
        return self._pipeline.dispatcher.in_flight if self._opened else 0

    @property
    def parked(self) -> int:
        return len(self._pipeline.settler.parked) if self._opened else 0

    async def open(self) -> None:
        """Check the addresses and the options against the broker, and take nothing yet."""
        source = self.places.source
        routing = self._shared.routing
        try:
            if self.subscriber.asyncio:
                self._shared.executors.event_loop()
            if self.places.dead_letter:
                await routing.prepare(self.places.dead_letter, "dead_letter: ")
            self._subscription = routing.brokers[source.broker].subscribe(source.address, self)
            can = await self._subscription.open()
            self._pipeline = Pipeline(
                self._shared,
                self.subscriber,
                self.places,
                can,
                self.stats,
                self._log,
                self._progressed,
                self._fail_fast,
            )
        except (ConfigError, BrokerError) as error:
            error.args = self.subscriber.mistake(error).args
            raise
        self._opened = True

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        Logger(_NAMESPACE).info(
            '{subscriber}: reading "{source}"; max_attempts: {max_attempts}; dropped: {target}',
            subscriber=self.name,
            source=self._source_name,
            max_attempts=self._pipeline.policy.max_attempts or "no cap",
            target=self._describe_drops(),
        )
        self._follow_pause()

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._follow_pause()

    def begin_stop(self) -> None:
        """Stop intake, and hand back what has not started."""
        if self._stopping:
            return
        self._stopping = True
        if not self.running:
            self._finished.set(None)
            return
        pipeline = self._pipeline
        self._stop_taking()
        pipeline.dispatcher.interrupt()
        # What arrived settled cannot go back, so it still has to run.
        pipeline.dispatcher.enabled = pipeline.can.at_most_once
        pipeline.flow.closing = not pipeline.can.at_most_once
        self._hand_back()
        pipeline.settler.hurry()
        pipeline.dispatcher.pump()

    async def finish_stop(self, deadline: float) -> None:
        """Let handlers finish until ``deadline``, cancel the rest, and close."""
        reactor = self._shared.reactor
        self.begin_stop()
        if not await within(reactor, deadline - reactor.seconds(), self._finished.wait()):
            await self._cancel_stragglers()
        if self._subscription is not None:
            await self._subscription.close(deadline - reactor.seconds())
        if self._opened:
            self._pipeline.dispatcher.cancel_all()
            if self._pipeline.workers is not None:
                self._pipeline.workers.stop()
            hooks = DeferredList(list(self._pipeline.verdicts.running_hooks))
            await within(reactor, deadline - reactor.seconds(), hooks)
        self._finish_check.cancel()
        self.stopService()  # type: ignore[no-untyped-call]

    def abandon(self) -> None:
        """For a simulated crash: cancel every call, and tell no hook or observer of anything."""
        self._pipeline.verdicts.watched = False
        for delivery in self._pipeline.settler.parked:
            delivery.on_settled = None
        self._pipeline.dispatcher.cancel_all()

    def problem(self) -> str | None:
        if self._stopping:
            return "draining" if self.running else "stopped"
        problem = self._subscription.problem() if self._subscription else None
        if problem or not self.running:
            return problem or "starting"
        if self._pipeline.is_full:
            error = self._pipeline.settler.copy_error
            cause = f"cannot be dead-lettered: {error}" if error else "wait to be retried"
            return f"intake is paused: the most messages that may be held {cause}"
        return None

    def demand(self) -> tuple[int, int] | None:
        if not self._opened:
            return None
        was_full, self._was_full = self._was_full, self._pipeline.is_full
        if not self._was_full:
            return self._pipeline.demand()
        if not was_full:
            self._log.warn("{subscriber}: {problem}", problem=self.problem())
        return None

    def deliver(self, deliveries: Sequence[Delivery], at_risk: bool = False) -> None:
        pipeline = self._pipeline
        if self.stats.ages is not None:
            self._sample_age(deliveries[0])
        if at_risk:
            deliveries = pipeline.settler.rescue(deliveries)
        if self._taking or self._keeps_backlog():
            pipeline.flow.admit(deliveries)
        else:
            pipeline.settler.release(deliveries)
        pipeline.dispatcher.pump()

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        pipeline = self._pipeline
        pipeline.settler.release(pipeline.flow.backlog.forget(deliveries))
        pipeline.dispatcher.interrupt(deliveries)
        pipeline.settler.give_up(deliveries)
        pipeline.dispatcher.pump()

    def _follow_pause(self) -> None:
        if not self.running or self._stopping or self._subscription is None:
            return
        dispatcher = self._pipeline.dispatcher
        dispatcher.enabled = not self.paused
        if self.paused:
            self._stop_taking()
            self._hand_back()
        elif not (self._taking or self._draining):
            self._taking = True
            self._subscription.resume()
        dispatcher.pump()

    def _stop_taking(self) -> None:
        if self._taking and self._subscription is not None:
            self._taking = False
            self._draining = True
            self._subscription.drain().addCallback(self._drained)

    def _drained(self, _: None) -> None:
        self._draining = False
        self._follow_pause()
        self._progressed()

    def _keeps_backlog(self) -> bool:
        """Whether deliveries stay here while intake is off, instead of going back."""
        if self._pipeline.can.at_most_once:
            return True
        # Handing back in a pause could reorder a key.
        return not self._stopping and (self._pipeline.can.ordered or not self.paused)

    def _hand_back(self) -> None:
        if not self._keeps_backlog():
            self._pipeline.settler.release(self._pipeline.flow.backlog.take_all())

    def _progressed(self) -> None:
        assert self._subscription is not None
        self._subscription.refill()
        if self._stopping and self.running:
            # Not now: progress is also reported midway through settling a batch.
            self._finish_check.ensure(0)

    def _check_finished(self) -> None:
        pipeline = self._pipeline
        if pipeline.is_idle and not self._draining:
            self._finished.set(None)

    async def _cancel_stragglers(self) -> None:
        pipeline = self._pipeline
        unhandled = (
            pipeline.dispatcher.in_flight
            + pipeline.flow.backlog.runnable
            + pipeline.flow.backlog.blocked
        )
        cancelled = pipeline.dispatcher.cancel_all()
        if pipeline.can.at_most_once and unhandled:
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
        copies = DeferredList(list(pipeline.settler.parked.values()))
        await within(self._shared.reactor, LAST_COPIES, copies)

    def _fail_fast(self, error: Exception) -> None:
        self._pipeline.dispatcher.enabled = False
        self._shared.fatal(error)

    def _sample_age(self, delivery: Delivery) -> None:
        now = self._shared.reactor.seconds()
        if now >= self._next_age_sample and self.stats.ages is not None:
            self._next_age_sample = now + AGE_SAMPLE_INTERVAL
            if (sent_at := delivery.sent_at) is not None:
                self.stats.ages.add(max(0, now - sent_at))

    def _describe_drops(self) -> str:
        targets, can = self._pipeline.targets, self._pipeline.can
        if targets.dead_letter is not None:
            name = targets.dead_letter.address.name
            name = name.rpartition("/")[2] if targets.dead_letter_is_redrive else name
            redrive = f" (redrive after {can.redrive_after})" if can.redrive_after else ""
            return f'to "{name}"{redrive}'
        if can.rejects and not (targets.discard or can.at_most_once):
            return "rejected, for the broker's dead-letter policy"
        return "deleted"


def _places(routing: Routing, subscriber: Subscriber) -> Places:
    source = routing.locate(subscriber.source)
    source.address.check_source(subscriber.batch or 1)
    dead_letter = None
    if subscriber.dead_letter is not None and subscriber.dead_letter is not DISCARD:
        dead_letter = _target(routing, "dead_letter", subscriber.dead_letter, source)
        if source.address.create and dead_letter.broker == source.broker:
            dead_letter = Place(replace(dead_letter.address, create=True), source.broker)
    reply_to = None
    if subscriber.reply_to:
        reply_to = _target(routing, "reply_to", subscriber.reply_to, source)
    answers = reply_to or IReplyingBroker.providedBy(routing.brokers[source.broker])
    if subscriber.signature.reply_types and not answers:
        raise ConfigError("the handler is annotated to return a reply, but has no reply_to")
    return Places(source, dead_letter, reply_to)


def _target(routing: Routing, option: str, destination: Destination, source: Place) -> Place:
    target = routing.locate(destination, source.broker)
    if target.broker == source.broker and same_place(target.address, source.address):
        raise ConfigError(f'{option} is the source itself, "{source.address.name}"')
    return target
