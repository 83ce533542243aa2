"""RabbitMQ 4."""

from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from twisted_stream.amqp.address import AmqpAddress, Settle
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects.generic import Annotations, Dialect, Source, Traits
from twisted_stream.amqp.dialects.management import Stalled
from twisted_stream.amqp.dialects.rabbitmq_delays import BIT_PREFIX, LONGEST, DelayQueues, bits
from twisted_stream.amqp.dialects.rabbitmq_management import Management, exchange_path, queue_path
from twisted_stream.amqp.dialects.rabbitmq_queues import GUESSED, QueueFacts
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import (
    CREATE_IT,
    USE_THE_OUTBOX,
    AccessDenied,
    ConfigError,
    NotFound,
    Refused,
)
from twisted_stream.interfaces import Capabilities

_ABANDONED_AFTER_MS = 60_000


class RabbitMq(Dialect):
    """Paths for addresses, and a queue of its own for each subscription to a topic."""

    traits = Traits(
        title="RabbitMQ",
        product="RabbitMQ",
        virtual_host_prefix="vhost:",
        silent_refusal=2.5,
        marks_redelivery=True,
        death_annotation="x-last-death-reason",
        # An AMQP 0-9-1 reader would get a string with its AMQP 1.0 framing.
        sends_strings=False,
        address_annotation="x-routing-key",
        subject_annotation="x-basic-type",
        releases_unrouted=True,
        least_version=(4, 0),
        requests_from=(4, 1),
        annotations=(
            *("x-delivery-count", "x-acquired-count", "x-exchange", "x-routing-key", "x-cc"),
            *("x-opt-deaths", "x-opt-rabbitmq-"),
            *("x-first-death-queue", "x-first-death-exchange", "x-first-death-reason"),
            *("x-last-death-queue", "x-last-death-exchange", "x-last-death-reason"),
            BIT_PREFIX,
        ),
    )

    def __init__(self, connection: Connection, *, delay_queues: bool) -> None:
        super().__init__(connection, delay_queues=delay_queues)
        self._management = Management(connection)
        self._delays = DelayQueues(self._management, connection.reactor) if delay_queues else None

    def check_topic(self, address: AmqpAddress) -> None:
        if address.selector is not None:
            raise ConfigError("selector= cannot be honoured: RabbitMQ's queues have no selectors")

    async def source(self, address: AmqpAddress, instance: str, *, wants_dead: bool) -> Source:
        self.check_topic(address)
        name = _source_name(address, instance)
        if address.is_topic:
            queue = await self._subscribe(address, name)
        else:
            queue = await self._find(name, _QUORUM if address.create else None)
        if queue.type == "stream":
            raise ConfigError(f'"{name}" is a stream, where a message cannot be retried or dropped')
        limit = queue.limit(address.delivery_limit)
        is_known, is_quorum = queue is not GUESSED, queue.type == "quorum"
        is_temporary = address.is_topic and address.subscription is None
        found = Capabilities(
            batch_wait=0,
            keeps_rejected=queue.dead_letters if is_known else None,
            copy_target=AmqpAddress.queue(name),
            # A landing queue would outlive a temporary queue, and wait for it for ever.
            copy_delay=LONGEST if self._delays and not is_temporary else 0,
            delivery_limit=limit,
            release_reorders=is_quorum,
            has_one_consumer=bool(queue.arguments.get("x-single-active-consumer", not is_known)),
            backlog=queue.backlog,
            risks=tuple(queue.risks(limit)) if is_known and not is_temporary else (),
        )
        is_ours = address.create or address.subscription is not None
        settles = address.settle is Settle.AT_LEAST_ONCE
        if wants_dead and is_ours and settles and not queue.dead_letters:
            found = replace(found, redrive_target=await self._dead_queue(f"{name}-dead"))
        awaited = not is_known and (address.create or address.is_topic)
        return Source(
            Terminus(queue_path(name), awaited=awaited),
            counts_retries=is_quorum and limit != 0 and is_known,
            delivery_limit=limit,
            counts_returns=is_quorum,
            queues_returns=is_quorum,
            returns_annotation=b"x-delivery-count",
            needs_majority=is_quorum,
            capabilities=found,
        )

    async def target(self, address: AmqpAddress) -> Terminus:
        if address.is_topic:
            return Terminus(exchange_path("amq.topic", address.name))
        name = _queue_name(address)
        if name is None:
            return Terminus(address.name)
        unknown = address.create and await self._find(name, _QUORUM) is GUESSED
        return Terminus(queue_path(name), awaited=unknown)

    async def delay_target(self, address: AmqpAddress) -> Terminus:
        if self._delays is None:
            raise Refused(
                "delay cannot be honoured on RabbitMQ unless delay_queues is true; "
                + USE_THE_OUTBOX
            )
        exchange, key = _exchange_and_key(address)
        await self._delays.check_awake()
        # Once the delay is over, nobody could be told that the destination is missing or forbidden.
        link = self.connection.new_link(await self.target(address), receiver=False)
        await self.connection.attach(link)
        link.close()
        return await self._delays.entrance(exchange, key)

    def delay(self, due: float) -> Annotations:
        return bits(due - self.connection.reactor.seconds())

    async def _find(self, name: str, declaration: dict[str, Any] | None) -> QueueFacts:
        try:
            return QueueFacts.read(await self._management.request("GET", queue_path(name)))
        except Stalled as error:
            # Consumers are what ends an alarm, so they cannot wait for its end.
            self._log.warn('{error}; taking "{queue}" as it is', error=str(error), queue=name)
            return GUESSED
        except NotFound:
            pass
        if declaration is None:
            raise NotFound(f'the queue "{name}" does not exist; {CREATE_IT}')
        return QueueFacts.read(await self._management.request("PUT", queue_path(name), declaration))

    async def _subscribe(self, topic: AmqpAddress, name: str) -> QueueFacts:
        queue = await self._find(name, _QUORUM if topic.subscription else _EXPIRING)
        if queue is not GUESSED:
            await self._management.bind("amq.topic", name, topic.name)
        return queue

    async def _dead_queue(self, name: str) -> AmqpAddress | None:
        try:
            await self._find(name, _QUORUM)
        except (AccessDenied, Refused) as error:
            self._log.warn(
                'cannot create "{queue}" for dead letters ({error}); declare it, or let this user '
                "configure it",
                queue=name,
                error=str(error),
            )
            return None
        return AmqpAddress.queue(name, create=True)


_QUORUM = {"durable": True, "arguments": {"x-queue-type": "quorum", "x-delivery-limit": -1}}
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


def _exchange_and_key(address: AmqpAddress) -> tuple[str, str]:
    if address.is_topic:
        return "amq.topic", address.name
    if name := _queue_name(address):
        return "", name
    match address.name.split("/"):
        case ["", "exchanges", exchange, *key] if len(key) < 2:
            return unquote(exchange), unquote("".join(key))
    raise Refused(
        "delay cannot be honoured: the address must be a queue or /exchanges/NAME/KEY; "
        + USE_THE_OUTBOX
    )


def _queue_name(address: AmqpAddress) -> str | None:
    """Sent as they are, a bare name and the old /queue/ form would create the queue."""
    if address.routing == "queue" or not address.name.startswith("/"):
        return address.name
    for prefix in ("/queues/", "/queue/", "/amq/queue/"):
        if address.name.startswith(prefix):
            return unquote(address.name.removeprefix(prefix))
    return None
