"""What a service lends to its consumers, its hooks and its plug-ins."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol

from twisted.internet.defer import DeferredLock

from twisted_stream.codecs import Codec
from twisted_stream.context import Handled, Middleware, PublishMiddleware
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.interfaces import Capabilities
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.destinations import Destinations
from twisted_stream.runtime.executors import Executors
from twisted_stream.runtime.publish.confirms import Confirms
from twisted_stream.runtime.stats import Stats

Handler = Callable[..., Any]
HandlerWrapper = Callable[[Subscriber, Handler], Handler]
Observer = Callable[[Handled], None]
SourceCheck = Callable[[Binding, Capabilities], None]


class Resource(Protocol):
    """What a plug-in runs beside the brokers, such as a database."""

    def open(self) -> Awaitable[None]:
        """Before the hooks and the brokers. Waits out an outage, until cancelled."""

    def start(self) -> None:
        """Publishing works from now on."""

    def close(self, deadline: float) -> Awaitable[None]:
        """In any state: after the handlers, and before the brokers."""

    def problem(self) -> str | None:
        """Why it cannot be used at present, if so. The service is then not ready."""

    def gauges(self) -> Iterable[tuple[str, str, float]]:
        """Its metrics: a name, a line of help and a value."""


@dataclass
class ServiceParts:
    """The objects of which one service has just one. Plug-ins fill the lists."""

    reactor: Any
    random: Random
    destinations: Destinations
    confirms: Confirms
    codec: Codec
    executors: Executors
    fail: Callable[[Exception], None]
    """Stops the service for good."""
    state: Any
    stop_timeout: float
    stats: defaultdict[str, Stats] = field(default_factory=lambda: defaultdict(Stats))
    """By subscriber."""
    isolation_lock: DeferredLock = field(default_factory=DeferredLock)
    """Held by the subscription that runs a suspect."""
    gates: dict[object, Any] = field(default_factory=dict)
    """For each ``Rate`` and ``Breaker``, its state in this service."""
    resources: dict[str, Resource] = field(default_factory=dict)
    middleware: list[Middleware] = field(default_factory=list)
    publish_middleware: list[PublishMiddleware] = field(default_factory=list)
    handler_wrappers: list[HandlerWrapper] = field(default_factory=list)
    source_checks: list[SourceCheck] = field(default_factory=list)
    observers: list[Observer] = field(default_factory=list)
