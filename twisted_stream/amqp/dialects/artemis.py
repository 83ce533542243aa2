"""Apache Artemis, which the embedded broker plays too."""

import math
import re
from dataclasses import replace

from twisted_stream.amqp.address import AmqpAddress, QualifiedQueue
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects.artemis_management import Management, Queue
from twisted_stream.amqp.dialects.generic import Dialect, Source, Traits
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import BrokerError, Unavailable
from twisted_stream.interfaces import Capabilities

PLAIN_ROUTES = "twisted-stream:plain-routes"
"""Offered by the embedded broker, where a queue's name alone decides its address."""

_DENIED = "does not have permission"
_CHANGED_IN_A_COPY = re.compile(r"AMQ|JMS(Deliver|Expiration|XDelivery|XUser)|x-ruststream|\bm\.")


class Artemis(Dialect):
    """The JMS mapping's routes, on a broker that accepts even what it routes nowhere."""

    traits = Traits(
        title="Artemis",
        product="apache-activemq-artemis",
        schedules=True,
        counted_size=100_000,
        expires_returned=True,
        paging_size=18 * 1024 * 1024,
        serves_jms=True,
        dedup_property="_AMQ_DUPL_ID",
        annotations=(
            *("x-opt-ORIG-", "x-opt-ingress-time"),
            # Up to 2.43 these route a message, whatever its link says.
            *("x-opt-jms-dest", "x-opt-routing-type", "x-opt-to-type"),
        ),
        properties=(
            # By these it would discard a copy as a duplicate, or have it replace a newer message.
            *("_AMQ_DUPL_ID", "_AMQ_LVQ_NAME"),
            *("_AMQ_ROUTING_TYPE", "_AMQ_SCHED_DELIVERY", "JMSXDeliveryCount"),
        ),
    )

    def __init__(self, connection: Connection, *, delay_queues: bool) -> None:
        super().__init__(connection, delay_queues=delay_queues)
        self._management = Management(connection)
        self._denial: BrokerError | None = None

    @property
    def reorders_publishes(self) -> bool:
        # It does so as an address starts paging.
        return PLAIN_ROUTES not in self._offered

    async def target(self, address: AmqpAddress) -> Terminus:
        if isinstance(address, QualifiedQueue):
            return Terminus(f"{address.home}::{address.name}")
        # With a capability, what is sent to a queue of the other kind is accepted and lost.
        return Terminus(address.name) if "::" in address.name else await super().target(address)

    async def _describe(
        self, address: AmqpAddress, source: Source, known: Capabilities
    ) -> Capabilities:
        copy: AmqpAddress | None = None
        queue = None
        if PLAIN_ROUTES in self._offered:
            copy = _presumed_route(address)
        elif queue := await self._look_up(address):
            copy = _route_to(queue)
        elif "::" in address.name and not address.is_topic:
            # The attach has proved that this queue is on this address.
            copy = AmqpAddress.queue(address.name)
        elif self._denial and (address.routing == "queue" or address.subscription):
            self._log.warn(
                'cannot ask Artemis where "{source}" is ({error}), so its retries wait in this '
                'process; let the user manage, or name the queue as "ADDRESS::QUEUE"',
                source=address.name,
                error=str(self._denial),
            )
        risks = []
        if queue and not queue.has_dead_letter_address:
            risks.append(
                f'"{queue.address}" has no dead-letter address, so Artemis discards a message '
                "that is rejected or that reaches max-delivery-attempts; set dead-letter-address"
            )
        return replace(
            known,
            keeps_rejected=True,
            release_reorders=True,
            copy_target=copy,
            copy_delay=math.inf if copy else 0,
            risks=tuple(risks),
        )

    async def _look_up(self, address: AmqpAddress) -> Queue | None:
        """The queue behind a source that has been attached to, if the user may ask."""
        if self._denial or (address.is_topic and address.subscription is None):
            return None
        try:
            return await self._find(address)
        except BrokerError as error:
            if self.connection.error:
                raise
            if _DENIED in str(error) or not isinstance(error, Unavailable):
                self._denial = error
            else:
                self._log.warn("cannot ask Artemis about a queue: {error}", error=str(error))
            return None
        finally:
            self._management.rest()

    async def _find(self, address: AmqpAddress) -> Queue | None:
        ask = self._management
        home, _, name = address.name.partition("::")
        if address.subscription is not None:
            name = name or f"{address.subscription}:global"
        if name:
            queue = await ask.queue(name)
            return queue if queue and queue.address == home else None
        if address.routing == "raw":
            return None
        # A receiver gets the address's queue of that name, else any of its queues, else the
        # queue of that name elsewhere.
        names = await ask.queues_on(home)
        if home in names or not names:
            return await ask.queue(home)
        return await ask.queue(names[0]) if len(names) == 1 else None


def _route_to(queue: Queue) -> AmqpAddress | None:
    if _is_wild(queue.address) or _CHANGED_IN_A_COPY.search(queue.filter):
        return None
    if queue.address == queue.name:
        return QualifiedQueue(queue.name, home=queue.address)
    return AmqpAddress.queue(f"{queue.address}::{queue.name}")


def _presumed_route(address: AmqpAddress) -> AmqpAddress | None:
    if address.routing == "queue":
        return AmqpAddress.queue(address.name)
    if address.subscription is None:
        return None
    name = f"{address.subscription}:global"
    return _route_to(Queue(name, address.name, address.selector or "", True))


def _is_wild(address: str) -> bool:
    return bool({"*", "#"} & set(address.split(".")))
