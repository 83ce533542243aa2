"""All that differs between RabbitMQ and brokers in Artemis's style."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.links import Terminus
from twisted_stream.amqp.management import Management, Stalled
from twisted_stream.errors import CREATE_IT, ConfigError, NotFound
from twisted_stream.plumbing.logs import FaultLog

_DEFAULT_DELIVERY_LIMIT = 20
_ABANDONED_AFTER_MS = 60_000


@dataclass(frozen=True)
class Source:
    """How to attach to a source, and how it treats what is handed back."""

    terminus: Terminus
    copy_target: AmqpAddress | None
    counts_retries: bool = True
    delivery_limit: int | None = None
    discards: bool = False
    """Whether a message past the limit is gone, rather than dead-lettered."""
    release_reorders: bool = False
    backlog: int | None = None


class Dialect:
    """Artemis's style: plain names, and a capability that picks the routing."""

    delays = True

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._subscriptions: dict[str, tuple[str, str | None]] = {}

    def check_topic(self, address: AmqpAddress) -> None:
        offered = self.connection.peer.remote_offered_capabilities or ()
        if address.subscription is not None and "SHARED-SUBS" not in offered:
            raise ConfigError("subscription= needs shared subscriptions, which this broker lacks")
        terms = (address.name, address.selector)
        # The name alone identifies it, so the second would replace the first and its messages.
        name = address.subscription
        if name is not None and self._subscriptions.setdefault(name, terms) != terms:
            raise ConfigError(
                f'subscription="{name}" is used with two topics or selectors; '
                "on this broker each needs a name of its own"
            )

    async def source(self, address: AmqpAddress, instance: str) -> Source:
        """``instance`` tells this subscription from every other, and outlives a connection."""
        if address.subscription is None:
            terminus = Terminus(address.name, _capabilities(address), address.selector)
            return Source(terminus, address if address.routing == "queue" else None)
        self.check_topic(address)
        capabilities = ("topic", "shared", "global")
        return Source(
            Terminus(address.name, capabilities, address.selector, address.subscription), None
        )

    async def target(self, address: AmqpAddress) -> Terminus:
        return Terminus(address.name, _capabilities(address))


class RabbitMq(Dialect):
    """Paths for addresses, and a queue of its own for each subscription to a topic."""

    delays = False

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._management = Management(connection)
        self._log = FaultLog("twisted_stream.amqp", connection.reactor)

    def check_topic(self, address: AmqpAddress) -> None:
        if address.selector is not None:
            raise ConfigError("selector= cannot be honoured: RabbitMQ's queues have no selectors")

    async def source(self, address: AmqpAddress, instance: str) -> Source:
        self.check_topic(address)
        if address.is_topic:
            name, queue = await self._subscribe(address, instance)
        else:
            name = _queue_name(address) or ""
            if not name:
                raise ConfigError(f'RabbitMQ reads only from queues, not from "{address.name}"')
            queue = await self._find(name, _QUORUM if address.create else None)
        if queue["type"] == "stream":
            raise ConfigError(f'"{name}" is a stream, where a message cannot be retried or dropped')
        arguments = queue.get("arguments") or {}
        limit = arguments.get("x-delivery-limit", _DEFAULT_DELIVERY_LIMIT)
        is_quorum = queue["type"] == "quorum"
        is_limited = is_quorum and limit >= 0
        return Source(
            Terminus(
                _queue_path(name),
                awaited=queue is _UNKNOWN and (address.create or address.is_topic),
            ),
            AmqpAddress.queue(name),
            counts_retries=is_quorum and limit != 0 and queue is not _UNKNOWN,
            delivery_limit=int(limit) if is_limited else None,
            discards=is_limited and "x-dead-letter-exchange" not in arguments,
            release_reorders=is_quorum,
            backlog=None if queue is _UNKNOWN else int(queue.get("message_count", 0)),
        )

    async def target(self, address: AmqpAddress) -> Terminus:
        if address.is_topic:
            return Terminus(f"/exchanges/amq.topic/{quote(address.name, safe='')}")
        name = _queue_name(address)
        if name is None:
            return Terminus(address.name)
        unknown = address.create and await self._find(name, _QUORUM) is _UNKNOWN
        return Terminus(_queue_path(name), awaited=unknown)

    async def _find(self, name: str, declaration: dict[str, Any] | None) -> Any:
        try:
            return await self._management.request("GET", _queue_path(name))
        except Stalled as error:
            # Consumers are what ends an alarm, so they cannot wait for its end.
            self._log.warn('{error}; taking "{queue}" as it is', error=str(error), queue=name)
            return _UNKNOWN
        except NotFound:
            pass
        if declaration is None:
            raise NotFound(f'the queue "{name}" does not exist; {CREATE_IT}')
        return await self._management.request("PUT", _queue_path(name), declaration)

    async def _subscribe(self, topic: AmqpAddress, instance: str) -> tuple[str, Any]:
        name = f"{topic.name}:{topic.subscription or instance}"
        queue = await self._find(name, _QUORUM if topic.subscription else _EXPIRING)
        binding = {
            "source": "amq.topic",
            "binding_key": topic.name,
            "destination_queue": name,
            "arguments": {},
        }
        if queue is not _UNKNOWN:
            await self._management.request("POST", "/bindings", binding)
        return name, queue


_QUORUM = {"durable": True, "arguments": {"x-queue-type": "quorum", "x-delivery-limit": -1}}
_UNKNOWN = {"type": "quorum"}
"""A queue that could not be looked up is taken for the kind that needs most care."""
_EXPIRING = {
    "durable": True,
    "arguments": {"x-queue-type": "classic", "x-expires": _ABANDONED_AFTER_MS},
}


def dialect_of(connection: Connection) -> Dialect:
    properties = connection.peer.remote_properties or {}
    return (RabbitMq if properties.get("product") == "RabbitMQ" else Dialect)(connection)


def _capabilities(address: AmqpAddress) -> tuple[str, ...]:
    return () if address.routing == "raw" else (address.routing,)


def _queue_name(address: AmqpAddress) -> str | None:
    """Sent as they are, a bare name and the old /queue/ form would create the queue."""
    if address.routing == "queue" or not address.name.startswith("/"):
        return address.name
    for prefix in ("/queues/", "/queue/", "/amq/queue/"):
        if address.name.startswith(prefix):
            return unquote(address.name.removeprefix(prefix))
    return None


def _queue_path(name: str) -> str:
    return f"/queues/{quote(name, safe='')}"
