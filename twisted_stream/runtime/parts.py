"""What a service lends to its consumers, its hooks and its plug-ins."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from twisted.internet.defer import DeferredLock

from twisted_stream.codecs import Codec
from twisted_stream.context import Handled, Middleware, PublishMiddleware
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.runtime.destinations import Destinations
from twisted_stream.runtime.executors import Executors
from twisted_stream.runtime.publish.confirms import Confirms

Handler = Callable[..., Any]
HandlerWrapper = Callable[[Subscriber, Handler], Handler]
Observer = Callable[[Handled], None]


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
    isolation_lock: DeferredLock = field(default_factory=DeferredLock)
    """Held by the subscription that runs a suspect."""
    gates: dict[object, Any] = field(default_factory=dict)
    """For each ``Rate`` and ``Breaker``, its state in this service."""
    middleware: list[Middleware] = field(default_factory=list)
    publish_middleware: list[PublishMiddleware] = field(default_factory=list)
    handler_wrappers: list[HandlerWrapper] = field(default_factory=list)
    observers: list[Observer] = field(default_factory=list)
