"""All that ``ops/`` and ``testing/`` may see of a service, and add to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from twisted_stream.context import Middleware, PublishMiddleware
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import IBroker
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.consumer import Consumer
from twisted_stream.runtime.destinations import Place, Redirect, SenderWrapper
from twisted_stream.runtime.executors import Executors
from twisted_stream.runtime.parts import (
    HandlerWrapper,
    Observer,
    Resource,
    ServiceParts,
    SourceCheck,
)
from twisted_stream.runtime.stats import Histogram
from twisted_stream.runtime.watchdog import Watchdog


@dataclass(frozen=True)
class Plugin:
    """An addition to a service. What it leaves out costs a message nothing."""

    name: str
    middleware: Middleware | None = None
    """Runs outside the app's own."""
    publish_middleware: PublishMiddleware | None = None
    """Runs inside the app's own."""
    on_handled: Observer | None = None
    """Told of every attempt as soon as its outcome is decided."""
    wrap_handler: HandlerWrapper | None = None
    wrap_sender: SenderWrapper | None = None
    redirect: Redirect | None = None
    """Given a destination and the broker of whoever names it, returns the two to look up."""
    executors: Executors | None = None
    """In place of real threads and the reactor's asyncio loop."""
    resource: Resource | None = None
    check_source: SourceCheck | None = None
    """Given a subscriber and its open source, it may raise ``ConfigError``."""


class PluginHost:
    """A service as its plug-ins know it."""

    def __init__(
        self,
        parts: ServiceParts,
        consumers: Sequence[Consumer],
        publications: Sequence[Place],
        watchdog: Watchdog,
    ) -> None:
        self.reactor = parts.reactor
        self.destinations = parts.destinations
        self.confirms = parts.confirms
        self.fail = parts.fail
        self.random = parts.random
        self.resources: Mapping[str, Resource] = parts.resources
        self.bindings: Mapping[str, Binding] = {
            it.name: it for each in consumers for it in each.bindings
        }
        self.stats = {name: parts.stats[name] for name in self.bindings}
        self.publications = publications
        """What ``app.publishes`` declares, in its order."""
        self.accepts_plugins = True
        self._parts = parts
        self._consumers = consumers
        self._watchdog = watchdog
        self._names: set[str] = set()

    @property
    def reactor_lag(self) -> float:
        return self._watchdog.lag

    @property
    def executors(self) -> Executors:
        return self._parts.executors

    def is_breaker_open(self, subscriber: str) -> bool:
        circuit = self._parts.gates.get(self.bindings[subscriber].subscriber.options["breaker"])
        return bool(circuit and circuit.cause)

    def time_handlers(self, durations: Sequence[float], ages: Sequence[float]) -> None:
        """From now on, fill the histograms of ``stats``, which get these bounds."""
        for stats in self.stats.values():
            stats.durations = stats.durations or Histogram(durations)
            stats.ages = stats.ages or Histogram(ages)

    def declared_places(self) -> list[Place]:
        """Every queue and topic that the app names."""
        places = list(self.publications)
        for each in self.bindings.values():
            places += filter(None, (each.source, each.dead_letter, each.reply_to, *each.topics))
        return places

    def add(self, plugin: Plugin) -> None:
        if not self.accepts_plugins:
            raise ConfigError(f"enable {plugin.name} before the service starts or publishes")
        if plugin.name in self._names:
            raise ConfigError(f"{plugin.name} is already enabled for this service")
        self._names.add(plugin.name)
        parts = self._parts
        parts.middleware += filter(None, [plugin.middleware])
        parts.publish_middleware += filter(None, [plugin.publish_middleware])
        parts.observers += filter(None, [plugin.on_handled])
        parts.handler_wrappers += filter(None, [plugin.wrap_handler])
        parts.destinations.sender_wrappers += filter(None, [plugin.wrap_sender])
        parts.destinations.redirects += filter(None, [plugin.redirect])
        parts.source_checks += filter(None, [plugin.check_source])
        parts.executors = plugin.executors or parts.executors
        if plugin.resource is not None:
            parts.resources[plugin.name] = plugin.resource

    def add_broker(self, name: str, broker: IBroker) -> None:
        """One more broker, which runs if the others do. Stopping it falls to the service."""
        brokers = self.destinations.brokers
        started = any(each.running for each in brokers.values())
        brokers[name] = broker
        broker.bind(self.reactor, self._parts.random)
        if started:
            broker.startService()  # type: ignore[no-untyped-call]

    def abandon(self) -> None:
        """For a simulated crash: cancel every call, and tell no hook or observer of anything."""
        for consumer in self._consumers:
            consumer.abandon()
