"""The Twisted service that runs an app."""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from random import Random, SystemRandom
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
from twisted_stream.declaration.subscriber import NO_DATABASE
from twisted_stream.errors import BrokerError, ConfigError, ServiceStopped
from twisted_stream.interfaces import Destination, IBroker
from twisted_stream.plumbing.values import Duration, listed_payloads, seconds
from twisted_stream.plumbing.waiting import Latch, together, within
from twisted_stream.runtime.bindings import bind_all, no_such_subscriber
from twisted_stream.runtime.consume.consumer import Consumer
from twisted_stream.runtime.destinations import Destinations, checked_brokers
from twisted_stream.runtime.executors import Executors
from twisted_stream.runtime.hooks import LEAST_TIME, HookRunner
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.plugins import PluginHost
from twisted_stream.runtime.publish.confirms import Confirms, Receipt
from twisted_stream.runtime.publish.publisher import Publishing
from twisted_stream.runtime.publish.requests import Requests
from twisted_stream.runtime.sharing import subscriptions_of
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
    holding_back: Mapping[str, str]
    """Why a subscription that is in order holds its calls back, as for an open breaker."""
    resources: Mapping[str, str | None]
    """What is wrong with each plug-in's resource, such as the database, or ``None``."""

    @property
    def ready(self) -> bool:
        problems = [*self.brokers.values(), *self.subscribers.values(), *self.resources.values()]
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
        # A service may be built before a fork, and what it draws must differ in each child.
        random = random or SystemRandom()
        self.app = app
        self.brokers = checked_brokers(brokers)
        self.on_fatal = on_fatal or _log_fatal
        self._shutdown_timeout = seconds("shutdown_timeout", shutdown_timeout)
        self._phase: Phase = "new"
        self._ready: Latch[None] = Latch()
        self._stopped: Latch[None] = Latch()
        self._starting: Deferred[None] | None = None
        self._has_state = self._has_run = self._has_failed = False

        destinations = Destinations(self.brokers, dict(names or {}))
        self._parts = parts = ServiceParts(
            reactor,
            random,
            destinations,
            Confirms(reactor),
            app.codec,
            Executors(reactor),
            self._fatal,
            state,
            self._shutdown_timeout,
        )
        self._hooks = HookRunner(parts, self)
        self._requests = Requests(reactor, random, destinations)
        for broker in self.brokers.values():
            broker.bind(reactor, random)
            broker.setServiceParent(self)  # type: ignore[no-untyped-call]
        bindings = bind_all(app, destinations, tuning or {}).values()
        self._consumers = [Consumer(parts, each) for each in subscriptions_of(bindings)]
        self._by_subscriber = {it.name: each for each in self._consumers for it in each.bindings}
        for consumer in self._consumers:
            consumer.setServiceParent(self)  # type: ignore[no-untyped-call]
        publications = [destinations.locate(each.destination) for each in app.publications]
        self._published_to = [*publications, *(it.reply_to for it in bindings if it.reply_to)]
        watchdog = Watchdog(reactor, [each.subscriber for each in bindings])
        if IReactorThreads.providedBy(reactor):
            watchdog.setServiceParent(self)  # type: ignore[no-untyped-call]
        self.plugin_host = PluginHost(parts, self._consumers, publications, watchdog)

    @property
    def state(self) -> Any:
        """What ``on_startup`` returned; ``None`` until then."""
        return None if self._parts.state is _FROM_HOOKS else self._parts.state

    def ready(self) -> Deferred[None]:
        """Fires once started, hooks and all; fails if the start does, or is cut short."""
        self._parts.executors.check_thread("ready")
        # An after_startup hook that asks would be waiting for itself.
        return succeed(None) if _announcing.get(None) is self else self._ready.wait()

    def status(self) -> Status:
        return Status(
            self._phase,
            {name: broker.problem() for name, broker in self.brokers.items()},
            {name: consumer.problem() for name, consumer in self._by_subscriber.items()},
            tuple(name for name, consumer in self._by_subscriber.items() if consumer.paused),
            {name: why for each in self._consumers for name, why in each.holding_back().items()},
            {name: it.problem() for name, it in self._parts.resources.items()},
        )

    def publish(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        """Fires when the broker has accepted the message. Before the start, it waits.

        Off the reactor's thread the call blocks until then, and raises on failure.
        """
        executors = self._parts.executors
        if executors.off_reactor():
            executors.block_on(lambda: self.publish(destination, payload, **options))
            return succeed(None)
        return self._publisher.publish(destination, payload, options).for_caller()

    def publish_all(
        self, destination: Destination, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        """As ``publish``, for each payload. ``PublishAllError`` says which ones failed."""
        executors = self._parts.executors
        if executors.off_reactor():
            # In this thread, since a lazy sequence may block, or belong to it.
            listed = listed_payloads(payloads)
            executors.block_on(lambda: self.publish_all(destination, listed, **options))
            return succeed(None)
        return self._publisher.publish_all(destination, payloads, options).for_caller()

    def request(
        self,
        destination: Destination,
        payload: Any,
        reply_type: type[T],
        **options: Unpack[PublishOptions],
    ) -> Deferred[T]:
        """Publish a request on AMQP, and fire with its reply, or ``RequestTimeout``."""
        self._parts.executors.check_thread("request")
        asking = self._requests.ask(self._publisher, destination, payload, options)
        codec = options.get("codec") or self.app.codec
        reply = Deferred.fromCoroutine(asking).addCallback(lambda m: m.decode(reply_type, codec))
        receipt: Any = Receipt(lambda _: reply.cancel()).for_caller()
        reply.chainDeferred(receipt)
        return cast(Deferred[T], receipt)

    def pause(self, subscriber: str) -> None:
        """Start no more calls of this handler until ``resume``; those running finish."""
        self._parts.executors.check_thread("pause")
        self._consumer(subscriber).set_paused(True)

    def resume(self, subscriber: str) -> None:
        self._parts.executors.check_thread("resume")
        self._consumer(subscriber).set_paused(False)

    def startService(self) -> None:
        if self._phase != "new":
            raise ConfigError(f"a StreamService runs once, and this one is {self._phase}")
        Service.startService(self)
        self._parts.executors.adopt_thread()
        self._phase = "starting"
        self.plugin_host.accepts_plugins = False
        # Children that others attached, such as the HTTP status service, see the whole start.
        for child in self._other_children():
            child.startService()
        # twistd calls this before its reactor runs, and hooks expect a running one.
        self._starting = deferLater(self._parts.reactor, 0).addCallback(
            lambda _: Deferred.fromCoroutine(self._start())
        )
        self._starting.addErrback(self._start_failed)

    def stopService(self) -> Deferred[None]:
        """Fires when all has stopped. Safe in any state, and more than once."""
        self._parts.executors.check_thread("stopService")
        if self._phase not in ("draining", "stopped"):
            self._phase = "draining"
            # From a fresh turn, since the caller may be a hook or a handler of this service.
            stopping = deferLater(self._parts.reactor, 0).addCallback(
                lambda _: Deferred.fromCoroutine(self._stop())
            )
            stopping.addErrback(lambda failure: _log.failure("the stop failed", failure))
            stopping.addCallback(self._has_stopped)
        return self._stopped.wait()

    @cached_property
    def _publisher(self) -> Publishing:
        self.plugin_host.accepts_plugins = False
        parts = self._parts
        middleware = [*self.app.publish_middleware, *parts.publish_middleware]
        return Publishing(parts.destinations, parts.confirms, parts.codec, middleware)

    async def _start(self) -> None:
        self._parts.executors.adopt_thread()
        for binding in self.plugin_host.bindings.values():
            if binding.subscriber.options["inbox"] and "database" not in self._parts.resources:
                raise binding.subscriber.mistake(NO_DATABASE)
        for resource in self._parts.resources.values():
            await resource.open()
        if self._parts.state is _FROM_HOOKS:
            states = await self._hooks.start(self.app.on_startup)
            if len(states) > 1:
                raise ConfigError("several on_startup hooks return a state; only one may")
            self._parts.state = states[0] if states else None
        self._has_state = True
        self._check_still_starting()
        for broker in self.brokers.values():
            broker.startService()  # type: ignore[no-untyped-call]
        await together(self._reach(name) for name in self.brokers)
        # What creates a queue goes first, since the rest may read it or publish to it.
        for creating in (True, False):
            consumers = self._consumers
            await together(c.open() for c in consumers if c.source.address.create == creating)
            await together(
                self._parts.destinations.prepare(place)
                for place in self._published_to
                if place.address.create == creating
            )
        self._check_still_starting()
        self._phase = "running"
        self._has_run = True
        self._parts.confirms.open()
        for resource in self._parts.resources.values():
            resource.start()
        for consumer in self._consumers:
            consumer.startService()
        _announcing.set(self)
        await self._hooks.start(self.app.after_startup)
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
        reactor, confirms = self._parts.reactor, self._parts.confirms
        deadline = reactor.seconds() + self._shutdown_timeout
        if self._starting is not None:
            self._starting.cancel()
        for consumer in self._consumers:
            consumer.begin_stop()
        finishing = together(each.finish_stop(deadline) for each in self._consumers)
        if self._has_run:
            await self._hooks.stop(self.app.on_shutdown, deadline)
        await finishing
        for resource in self._parts.resources.values():
            await resource.close(max(deadline, reactor.seconds() + LEAST_TIME))
        await within(reactor, max(LEAST_TIME, deadline - reactor.seconds()), confirms.emptied())
        await deferLater(reactor, 0)
        self._requests.close()
        confirms.close()
        await _stop_in_reverse(self.brokers.values())
        if self._has_state:
            await self._hooks.stop(self.app.after_shutdown, deadline)
        await self._hooks.close(deadline)
        await _stop_in_reverse(self._other_children())

    def _has_stopped(self, _: object) -> None:
        Service.stopService(self)
        self._phase = "stopped"
        self._parts.executors.refuse_threads()
        if self._has_run:
            _log.info("{app} has stopped", app=self.app.name)
        self._ready.set(ServiceStopped("the service stopped before it was ready"))
        self._stopped.set(None)

    def _other_children(self) -> list[IService]:
        own = {*self.brokers.values(), *self._consumers}
        return [child for child in self if child not in own]

    def _consumer(self, name: str) -> Consumer:
        if name not in self._by_subscriber:
            raise no_such_subscriber(name, self._by_subscriber)
        return self._by_subscriber[name]


def _log_fatal(failure: Failure) -> None:
    _log.critical("stopping: {error}", error=str(failure.value), log_failure=failure)


async def _stop_in_reverse(services: Iterable[IService]) -> None:
    for service in reversed(list(services)):
        if service.running:
            await maybeDeferred(service.stopService).addErrback(
                lambda failure: _log.failure("a child service failed to stop", failure)
            )
