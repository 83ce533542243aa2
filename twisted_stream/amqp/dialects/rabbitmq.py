"""RabbitMQ 4."""

from typing import Any
from urllib.parse import quote, unquote

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects.generic import Dialect, Source, Traits
from twisted_stream.amqp.dialects.rabbitmq_management import Management, Stalled
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import CREATE_IT, ConfigError, NotFound
from twisted_stream.plumbing.logs import FaultLog

_DEFAULT_DELIVERY_LIMIT = 20
_ABANDONED_AFTER_MS = 60_000


class RabbitMq(Dialect):
    """Paths for addresses, and a queue of its own for each subscription to a topic."""

    traits = Traits(
        title="RabbitMQ",
        product="RabbitMQ",
        schedules=False,
        virtual_host_prefix="vhost:",
        silent_refusal=2.5,
        annotations=(
            *("x-delivery-count", "x-acquired-count", "x-exchange", "x-routing-key", "x-cc"),
            *("x-opt-deaths", "x-first-death-", "x-last-death-", "x-opt-rabbitmq-"),
        ),
    )

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._management = Management(connection)
        self._log = FaultLog("twisted_stream.amqp", connection.reactor)

    def check_topic(self, address: AmqpAddress) -> None:
        if address.selector is not None:
            raise ConfigError("selector= cannot be honoured: RabbitMQ's queues have no selectors")

    async def source(self, address: AmqpAddress, instance: str) -> Source:
        self.check_topic(address)
        name = _source_name(address, instance)
        if address.is_topic:
            queue = await self._subscribe(address, name)
        else:
            queue = await self._find(name, _QUORUM if address.create else None)
        if queue["type"] == "stream":
            raise ConfigError(f'"{name}" is a stream, where a message cannot be retried or dropped')
        arguments = queue.get("arguments") or {}
        limit = arguments.get("x-delivery-limit", _DEFAULT_DELIVERY_LIMIT)
        is_quorum = queue["type"] == "quorum"
        is_limited = is_quorum and limit >= 0
        awaited = queue is _UNKNOWN and (address.create or address.is_topic)
        return Source(
            Terminus(_queue_path(name), awaited=awaited),
            counts_retries=is_quorum and limit != 0 and queue is not _UNKNOWN,
            delivery_limit=int(limit) if is_limited else None,
            returns_annotation=b"x-delivery-count",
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

    async def copy(self, address: AmqpAddress, instance: str) -> AmqpAddress:
        return AmqpAddress.queue(_source_name(address, instance))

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

    async def _subscribe(self, topic: AmqpAddress, name: str) -> Any:
        queue = await self._find(name, _QUORUM if topic.subscription else _EXPIRING)
        binding = {
            "source": "amq.topic",
            "binding_key": topic.name,
            "destination_queue": name,
            "arguments": {},
        }
        if queue is not _UNKNOWN:
            await self._management.request("POST", "/bindings", binding)
        return queue


_QUORUM = {"durable": True, "arguments": {"x-queue-type": "quorum", "x-delivery-limit": -1}}
_UNKNOWN = {"type": "quorum"}
"""A queue that could not be looked up is taken for the kind that needs most care."""
_EXPIRING = {
    "durable": True,
    "arguments": {"x-queue-type": "classic", "x-expires": _ABANDONED_AFTER_MS},
}


def _source_name(address: AmqpAddress, instance: str) -> str:
    if address.is_topic:
        return f"{address.name}:{address.subscription or instance}"
    if name := _queue_name(address):
        return name
    raise ConfigError(f'RabbitMQ reads only from queues, not from "{address.name}"')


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
