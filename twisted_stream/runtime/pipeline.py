"""Putting together the parts that carry one open subscription's deliveries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from twisted.python.failure import Failure

from twisted_stream.backoff import Backoff
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.headers import TOPIC_SOURCE
from twisted_stream.interfaces import Capabilities
from twisted_stream.outcome import DISCARD
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.values import seconds
from twisted_stream.runtime.backlog import Lanes
from twisted_stream.runtime.dispatch import Dispatcher
from twisted_stream.runtime.executors import Workers
from twisted_stream.runtime.flow import Flow, OrderedFlow
from twisted_stream.runtime.invocation import invocation
from twisted_stream.runtime.policy import Policy
from twisted_stream.runtime.publishing import Publisher
from twisted_stream.runtime.routing import Place
from twisted_stream.runtime.scope import Scope
from twisted_stream.runtime.settlement import Settler, Targets
from twisted_stream.runtime.shared import Shared
from twisted_stream.runtime.stats import Stats
from twisted_stream.runtime.verdicts import Verdicts

MAX_PARKED = 1000
MAX_PARKED_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True)
class Places:
    """A subscriber's addresses in this environment."""

    source: Place
    dead_letter: Place | None
    reply_to: Place | None

    @property
    def topics(self) -> list[Place]:
        """The topics that the source's descriptor subscribes it to."""
        source = self.source
        return [Place(topic, source.broker) for topic in getattr(source.address, "topics", ())]


class Pipeline:
    """backlog (``flow``) → ``dispatcher`` → handler → ``verdicts`` → ``settler``."""

    def __init__(
        self,
        shared: Shared,
        subscriber: Subscriber,
        places: Places,
        can: Capabilities,
        stats: Stats,
        log: FaultLog,
        on_progress: Callable[[], None],
        fail_fast: Callable[[Exception], None],
    ) -> None:
        self.policy = Policy.of(subscriber, can, partial(_delay, subscriber, shared, log))
        self.can = can = replace(can, ordered=can.ordered or bool(subscriber.ordered))
        self.targets = _targets(shared, subscriber, places, can)
        self.settler = Settler(
            shared.reactor, shared.random, shared.outbox, can, self.targets, log, on_progress
        )
        self.verdicts = Verdicts(
            subscriber,
            places.source.address,
            self.policy,
            self.settler,
            can.at_most_once,
            stats,
            log,
            shared.observers,
            fail_fast,
        )
        self.flow = self._flow(subscriber, stats)

        loop = shared.executors.event_loop() if subscriber.asyncio else None
        self.workers: Workers | None = None
        if subscriber.threads:
            self.workers = shared.executors.workers(subscriber.name, subscriber.threads)
        scope = _scope(shared, subscriber, places, self.workers, log)
        middleware = [*shared.middleware, *subscriber.middleware]
        self.dispatcher = Dispatcher(
            shared.reactor,
            subscriber,
            *invocation(subscriber, middleware, scope, self.workers, loop),
            can.batch_wait,
            scope,
            self.flow,
            self.verdicts,
            stats,
            on_progress,
        )

    @property
    def is_full(self) -> bool:
        return bool(self.settler.parked) and not self._can_set_more_aside()

    @property
    def is_idle(self) -> bool:
        """Whether a stop has nothing left to wait for."""
        return not (
            self.dispatcher.in_flight
            or self.settler.parked
            or self.flow.unsettled_results
            or (self.can.at_most_once and self.flow.backlog.runnable)
        )

    def demand(self) -> tuple[int, int]:
        """The deliveries that count against credit, and those that idle slots could start."""
        backlog = self.flow.backlog
        vacancies = self.dispatcher.vacancies
        held = self.dispatcher.in_flight + backlog.runnable
        # While a slot idles, one key's long queue must not keep other keys at the broker.
        if backlog.blocked and not (vacancies and self._can_set_more_aside()):
            held += backlog.blocked
        return held, vacancies

    def _can_set_more_aside(self) -> bool:
        settler, backlog = self.settler, self.flow.backlog
        return (
            len(settler.parked) + backlog.blocked < MAX_PARKED
            and settler.parked_bytes + backlog.blocked_bytes < MAX_PARKED_BYTES
        )

    def _flow(self, subscriber: Subscriber, stats: Stats) -> Flow:
        parts = (subscriber.decode, self.verdicts, self.settler, stats)
        if not self.can.ordered:
            return Flow(*parts)
        key_of = subscriber.ordered if callable(subscriber.ordered) else None
        lanes = Lanes(key_of, batched=subscriber.batch is not None)
        return OrderedFlow(*parts, lanes, self.can.at_most_once, lambda: self.dispatcher.pump())


def _targets(shared: Shared, subscriber: Subscriber, places: Places, can: Capabilities) -> Targets:
    home = places.source.broker
    route_to = shared.routing.route_to
    redrive = subscriber.dead_letter is None and can.redrive_target
    dead_letter = Place(redrive, home) if redrive else places.dead_letter
    # A redrive must reach this subscription alone, so a topic is never named as if a queue.
    source = can.copy_target or places.source.address
    return Targets(
        source_name=TOPIC_SOURCE + source.name if source.is_topic else source.name,
        retry=route_to(Place(can.copy_target, home)) if can.copy_target else None,
        dead_letter=route_to(dead_letter) if dead_letter else None,
        dead_letter_is_redrive=bool(redrive),
        discard=subscriber.dead_letter is DISCARD,
    )


def _scope(
    shared: Shared, subscriber: Subscriber, places: Places, workers: Workers | None, log: FaultLog
) -> Scope:
    home = places.source.broker
    middleware = [*subscriber.publish_middleware, *shared.publish_middleware]
    return Scope(
        subscriber,
        places.source,
        shared.routing.brokers[home],
        shared.routing.route_to(places.reply_to) if places.reply_to else None,
        Publisher(shared.routing, shared.outbox, shared.codec, middleware, home),
        workers,
        shared.state,
        log,
    )


def _delay(subscriber: Subscriber, shared: Shared, log: FaultLog, attempt: int) -> float:
    backoff = subscriber.backoff
    if not isinstance(backoff, Backoff):
        try:
            return seconds("backoff", backoff(attempt))
        except Exception:
            log.error("{subscriber}: its backoff failed, so the default applies", Failure())
            backoff = Backoff()
    return backoff(attempt, shared.random.random())
