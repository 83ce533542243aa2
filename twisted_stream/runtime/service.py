"""The Twisted service that runs an app."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, Literal, TypeVar, Unpack, cast

from twisted.application.service import IService, MultiService, Service
from twisted.internet.defer import (
    CancelledError,
    Deferred,
    maybeDeferred,
    succeed,
)
from twisted.internet.interfaces import IReactorThreads
from twisted.internet.task import deferLater
from twisted.logger import Logger
from twisted.python.failure import Failure

from twisted_stream.app import App
from twisted_stream.context import PublishOptions
from twisted_stream.errors import BrokerError, ConfigError, ServiceStopped
from twisted_stream.interfaces import Destination, IBroker
from twisted_stream.plumbing.values import Duration, seconds
from twisted_stream.plumbing.waiting import Latch, together, within
from twisted_stream.runtime.consumer import Consumer
from twisted_stream.runtime.executors import Executors
from twisted_stream.runtime.lifecycle import LEAST_TIME, Lifecycle
from twisted_stream.runtime.outbox import Outbox, Receipt
from twisted_stream.runtime.publishing import Publisher
from twisted_stream.runtime.requests import Requests
from twisted_stream.runtime.routing import Place, Routing, checked_brokers
from twisted_stream.runtime.shared import Shared
from twisted_stream.runtime.tuning import no_such_subscriber, tuned_subscribers
from twisted_stream.runtime.watchdog import Watchdog

T = TypeVar("T")
Phase = Literal["new", "starting", "running", "draining", "stopped"]

_log = Logger("twisted_stream.runtime")
_announcing: ContextVar[object] = ContextVar("announcing")
_FROM_HOOKS: Any = object()


@dataclass(frozen=True)
class Status:
    phase: Phase
    brokers: Mapping[str, str | None]
    """What is wrong with each broker, or ``None``."""
    subscribers: Mapping[str, str | None]
    """What is wrong with each subscription, or ``None``."""
    paused: tuple[str, ...]

    @property
    def ready(self) -> bool:
        problems = [*self.brokers.values(), *self.subscribers.values()]
        return self.phase == "running" and not any(problems)


class StreamService(MultiService):
    """Runs ``app`` on ``brokers``, once. Building it does no I/O, and raises ``ConfigError``.

    ``names`` maps the names in the code to this environment's, and ``tuning`` changes options
    by subscriber name. A ``state`` takes the place of the ``on_startup`` hooks. After a fatal
    error the service stops itself; ``on_fatal`` is told first, and by default logs it.
    """

    def __init__(
        self,
        app: App,
        brokers: Mapping[str, IBroker | Service],
        *,
        names: Mapping[str, str] | None = None,
        tuning: Mapping[str, Mapping[str, Any]] | None = None,
        shutdown_timeout: Duration = 25,
        on_fatal: Callable[[Failure], object] | None = None,
        state: Any = _FROM_HOOKS,
        reactor: Any = None,
        random: Random | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if reactor is None:
            from twisted.internet import reactor
        random = random or Random()
        self.app = app
        self.brokers = checked_brokers(brokers)
        self.on_fatal = on_fatal or _log_fatal
        self._shutdown_timeout = seconds("shutdown_timeout", shutdown_timeout)
        self._phase: Phase = "new"
        self._ready: Latch[None] = Latch()
        self._stopped: Latch[None] = Latch()
        self._starting: Deferred[None] | None = None
        self._has_state = self._has_run = self._has_failed = False

        routing = Routing(self.brokers, dict(names or {}))
        # shared, consumers, destinations and watchdog serve ops/ and testing/, not users.
        self.shared = Shared(
            reactor, random, routing, Outbox(reactor), app.codec, Executors(reactor), self._fatal
        )
        self.shared.state = state
        self._lifecycle = Lifecycle(self.shared, self)
        self._requests = Requests(reactor, random, routing)
        for broker in self.brokers.values():
            broker.bind(reactor, random)
            broker.setServiceParent(self)  # type: ignore[no-untyped-call]
        subscribers = tuned_subscribers(app, routing, tuning or {})
        self.consumers = {each.name: Consumer(self.shared, each) for each in subscribers}
        for consumer in self.consumers.values():
            consumer.setServiceParent(self)  # type: ignore[no-untyped-call]
        self.destinations = [routing.locate(each.destination) for each in app.publications]
        self.destinations += filter(None, (c.places.reply_to for c in self.consumers.values()))
        self.watchdog = Watchdog(reactor, subscribers)
        if IReactorThreads.providedBy(reactor):
            self.watchdog.setServiceParent(self)  # type: ignore[no-untyped-call]

    @property
    def state(self) -> Any:
        """What ``on_startup`` returned; ``None`` until then."""
        return None if self.shared.state is _FROM_HOOKS else self.shared.state

    def ready(self) -> Deferred[None]:
        """Fires once started, hooks and all; fails if the start does, or is cut short."""
        # An after_startup hook that asks would be waiting for itself.
        return succeed(None) if _announcing.get(None) is self else self._ready.wait()

    def status(self) -> Status:
        return Status(
            self._phase,
            {name: broker.problem() for name, broker in self.brokers.items()},
            {name: consumer.problem() for name, consumer in self.consumers.items()},
            tuple(name for name, consumer in self.consumers.items() if consumer.paused),
        )

    def publish(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        """Fires when the broker has accepted the message. Before the start, it waits."""
        return self._publisher.publish(destination, payload, options).for_caller()

    def request(
        self,
        destination: Destination,
        payload: Any,
        reply_type: type[T],
        **options: Unpack[PublishOptions],
    ) -> Deferred[T]:
        """Publish a request on AMQP, and fire with its reply, or ``RequestTimeout``."""
        asking = self._requests.ask(self._publisher, destination, payload, options)
        codec = options.get("codec") or self.app.codec
        reply = Deferred.fromCoroutine(asking).addCallback(lambda m: m.decode(reply_type, codec))
        receipt: Any = Receipt(lambda _: reply.cancel()).for_caller()
        reply.chainDeferred(receipt)
        return cast(Deferred[T], receipt)

    def pause(self, subscriber: str) -> None:
        """Start no more calls of this handler until ``resume``; those running finish."""
        self._consumer(subscriber).set_paused(True)

    def resume(self, subscriber: str) -> None:
        self._consumer(subscriber).set_paused(False)

    def startService(self) -> None:
        if self._phase != "new":
            raise ConfigError(f"a StreamService runs once, and this one is {self._phase}")
        Service.startService(self)
        self._phase = "starting"
        # Children that others attached, such as the HTTP status service, see the whole start.
        for child in self._other_children():
            child.startService()
        # twistd calls this before its reactor runs, and hooks expect a running one.
        self._starting = deferLater(self.shared.reactor, 0).addCallback(
            lambda _: Deferred.fromCoroutine(self._start())
        )
        self._starting.addErrback(self._start_failed)

    def stopService(self) -> Deferred[None]:
        """Fires when all has stopped. Safe in any state, and more than once."""
        if self._phase not in ("draining", "stopped"):
            self._phase = "draining"
            # From a fresh turn, since the caller may be a hook or a handler of this service.
            stopping = deferLater(self.shared.reactor, 0).addCallback(
                lambda _: Deferred.fromCoroutine(self._stop())
            )
            stopping.addErrback(lambda failure: _log.failure("the stop failed", failure))
            stopping.addCallback(self._has_stopped)
        return self._stopped.wait()

    @cached_property
    def _publisher(self) -> Publisher:
        shared = self.shared
        middleware = [*self.app.publish_middleware, *shared.publish_middleware]
        return Publisher(shared.routing, shared.outbox, shared.codec, middleware)

    async def _start(self) -> None:
        if self.shared.state is _FROM_HOOKS:
            states = await self._lifecycle.start(self.app.on_startup)
            if len(states) > 1:
                raise ConfigError("several on_startup hooks return a state; only one may")
            self.shared.state = states[0] if states else None
        self._has_state = True
        self._check_still_starting()
        for broker in self.brokers.values():
            broker.startService()  # type: ignore[no-untyped-call]
        await together(self._reach(name) for name in self.brokers)
        # What creates a queue goes first, since the rest may read it or publish to it.
        for creating in (True, False):
            consumers = self.consumers.values()
            await together(
                c.open() for c in consumers if c.places.source.address.create == creating
            )
            await together(
                self.shared.routing.prepare(place)
                for place in self.destinations
                if place.address.create == creating
            )
        self._check_still_starting()
        self._phase = "running"
        self._has_run = True
        self.shared.outbox.open()
        for consumer in self.consumers.values():
            consumer.startService()
        _announcing.set(self)
        await self._lifecycle.start(self.app.after_startup)
        _log.info("{app} {version} is ready", app=self.app.name, version=self.app.version)
        self._ready.set(None)

    def _check_still_starting(self) -> None:
        if self._phase != "starting":
            raise CancelledError

    async def _reach(self, name: str) -> None:
        try:
            await self.brokers[name].ready()
        except (BrokerError, ConfigError) as error:
            error.args = (f"broker {name}: {error}",)
            raise

    def _start_failed(self, failure: Failure) -> None:
        if self._phase in ("starting", "running") or not failure.check(CancelledError):
            self._fatal(failure)

    def _fatal(self, error: Failure | Exception) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        failure = error if isinstance(error, Failure) else Failure(error)
        self.stopService()
        try:
            self.on_fatal(failure)
        finally:
            self._ready.set(failure)

    async def _stop(self) -> None:
        reactor, outbox = self.shared.reactor, self.shared.outbox
        deadline = reactor.seconds() + self._shutdown_timeout
        if self._starting is not None:
            self._starting.cancel()
        for consumer in self.consumers.values():
            consumer.begin_stop()
        finishing = together(each.finish_stop(deadline) for each in self.consumers.values())
        if self._has_run:
            await self._lifecycle.stop(self.app.on_shutdown, deadline)
        await finishing
        await within(reactor, max(LEAST_TIME, deadline - reactor.seconds()), outbox.emptied())
        await deferLater(reactor, 0)
        self._requests.close()
        outbox.close()
        await _stop_in_reverse(self.brokers.values())
        if self._has_state:
            await self._lifecycle.stop(self.app.after_shutdown, deadline)
        await self._lifecycle.close(deadline)
        await _stop_in_reverse(self._other_children())

    def _has_stopped(self, _: object) -> None:
        Service.stopService(self)
        self._phase = "stopped"
        if self._has_run:
            _log.info("{app} has stopped", app=self.app.name)
        self._ready.set(ServiceStopped("the service stopped before it was ready"))
        self._stopped.set(None)

    def _other_children(self) -> list[IService]:
        own = {*self.brokers.values(), *self.consumers.values()}
        return [child for child in self if child not in own]

    def _consumer(self, name: str) -> Consumer:
        if name not in self.consumers:
            raise no_such_subscriber(name, self.consumers)
        return self.consumers[name]


def declared_places(service: StreamService) -> list[Place]:
    """Every queue and topic that the app names, as this environment knows it."""
    places = list(service.destinations)
    for consumer in service.consumers.values():
        own = consumer.places
        places += filter(None, (own.source, own.dead_letter, *own.topics))
    return places


def _log_fatal(failure: Failure) -> None:
    _log.critical("stopping: {error}", error=str(failure.value), log_failure=failure)


async def _stop_in_reverse(services: Iterable[IService]) -> None:
    for service in reversed(list(services)):
        if service.running:
            await maybeDeferred(service.stopService).addErrback(
                lambda failure: _log.failure("a child service failed to stop", failure)
            )
