"""Apache Artemis, which the embedded broker plays too."""

import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from twisted_stream.amqp.address import AmqpAddress, QualifiedQueue, ReplyAddress, TemporaryAddress
from twisted_stream.amqp.connection import CLOSE_TIMEOUT, Connection
from twisted_stream.amqp.dialects.artemis_management import Management, Queue, Unanswered
from twisted_stream.amqp.dialects.artemis_survey import (
    USE_QUEUE,
    USE_TOPIC,
    Survey,
    is_wild,
    subscription_queue,
)
from twisted_stream.amqp.dialects.generic import Dialect, Source, Traits
from twisted_stream.amqp.errors import Occupied, Refusal
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import AccessDenied, BrokerError, NotFound, Refused
from twisted_stream.interfaces import Address, Capabilities
from twisted_stream.plumbing.logs import caveat
from twisted_stream.plumbing.waiting import within

T = TypeVar("T")

PLAIN_ROUTES = "twisted-stream:plain-routes"
"""Offered by the embedded broker, where a queue's name alone decides its address."""

_CHANGED_IN_A_COPY = re.compile(r"AMQ|JMS(Deliver|Expiration|XDelivery|XUser)|x-ruststream|\bm\.")
_MAY_NOT_CREATE = "permission='CREATE_"
_TWO_NAMES = 'write a name on each side of "::"'
_WITHHOLDS = (
    "Artemis stops delivering from a paging queue while max-read-page-bytes is unsettled, and "
    "moves a message that it cannot convert to AMQP to its dead-letter address"
)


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
            *("x-opt-ORIG-", "x-opt-ACTUAL-EXPIRY", "x-opt-ingress-time"),
            # Up to 2.43 these route a message, whatever its link says.
            *("x-opt-jms-dest", "x-opt-routing-type", "x-opt-to-type"),
        ),
        properties=(
            # By these it would discard a copy as a duplicate, or have it replace a newer message.
            *("_AMQ_DUPL_ID", "_AMQ_LVQ_NAME"),
            *("_AMQ_ROUTING_TYPE", "_AMQ_SCHED_DELIVERY", "JMSXDeliveryCount"),
            "_AMQ_ACTUAL_EXPIRY",
            *(f"_AMQ_ORIG_{each}" for each in ("ADDRESS", "QUEUE", "ROUTING_TYPE", "MESSAGE_ID")),
        ),
        refusals=(
            Refusal(
                "permission='DELETE_DURABLE_QUEUE'",
                AccessDenied,
                "the subscription exists with another topic or selector; use another name",
            ),
            Refusal(_MAY_NOT_CREATE, AccessDenied, "it does not exist, so declare it"),
            Refusal("does not have permission", AccessDenied),
            Refusal("AMQ229200", Occupied),
            Refusal("Invalid queue name", Refused, _TWO_NAMES),
            Refusal("address can't be null or empty", Refused, _TWO_NAMES),
            Refusal("Invalid filter", Refused, "correct the selector"),
            Refusal("not configured for queue support", Refused, USE_TOPIC),
            Refusal("expecting: ANYCAST", Refused, USE_TOPIC),
            Refusal("not configured for topic support", Refused, USE_QUEUE),
            Refusal(
                "Unable to recreate subscription",
                Refused,
                "it is in use with another topic or selector; use another name",
            ),
        ),
    )

    def __init__(self, connection: Connection, *, delay_queues: bool) -> None:
        super().__init__(connection, delay_queues=delay_queues)
        self._management = Management(connection)
        self._survey = Survey(self._management)
        self._is_plain = PLAIN_ROUTES in self._offered

    async def inspect_topic(self, address: AmqpAddress) -> None:
        async def inspect() -> None:
            if address.subscription is not None:
                await survey.guard_subscription(address, address.subscription)
            dead_end = await survey.dead_end(address.name)
            for risk in filter(None, [dead_end, *await survey.address_risks(address.name)]):
                caveat(address.name, risk)

        survey = self._survey
        self.check_topic(address)
        await self._asking(address, inspect, None)

    async def source(self, address: AmqpAddress, instance: str, *, wants_dead: bool) -> Source:
        source = await super().source(address, instance, wants_dead=wants_dead)
        survey = self._survey
        if (name := address.subscription) is not None:
            await self._asking(address, lambda: survey.guard_subscription(address, name), None)
        elif address.visit and not address.is_topic:
            queue = await self._asking(address, lambda: survey.existing_queue(address), None)
            # By its bare name, the attach could make an address or a second queue.
            if queue is not None:
                return Source(Terminus(queue.full_name, selector=address.selector))
        return source

    @property
    def reorders_publishes(self) -> bool:
        # It does so as an address starts paging.
        return PLAIN_ROUTES not in self._offered

    async def target(self, address: AmqpAddress) -> Terminus:
        if isinstance(address, QualifiedQueue):
            return Terminus(f"{address.home}::{address.name}")
        is_qualified = "::" in address.name
        if isinstance(address, ReplyAddress) and not is_qualified:
            return await self._reply_target(address)
        if isinstance(address, TemporaryAddress) and not is_qualified:
            await self._asking(address, lambda: self._survey.guard_temporary(address.name), None)
        name: str | None = None if is_qualified else address.name
        if is_qualified or address.routing != "raw":
            name = await self._asking(address, lambda: self._survey.route(address), name)
        if name is None:
            await self._prove(name := address.name)
        if address.copies:
            await self._asking(address, lambda: self._survey.guard_copies(address, name), None)
        if address.visit:
            risks = await self._asking(address, lambda: self._survey.target_risks(name), None)
            for risk in risks or ():
                caveat(address.name, risk)
        # With a capability, what is sent to a queue of the other kind is accepted and lost.
        return Terminus(name) if "::" in name else await super().target(address)

    async def _reply_target(self, address: ReplyAddress) -> Terminus:
        """An attach to a missing name would make a topic of it, which keeps nothing."""
        name = address.name
        exists = await self._asking(address, lambda: self._survey.has_address(name), None)
        if exists is False:
            return await self.target(AmqpAddress.queue(name))
        if exists is None:
            await self._prove(name)
        return Terminus(name)

    async def _prove(self, name: str) -> None:
        """Unlike a sender, a receiver makes the queue if it may, and fails if that is elsewhere."""
        if self._is_plain:
            return
        connection = self.connection
        link = connection.new_link(Terminus(name, ("queue",)), receiver=True)
        try:
            await connection.attach(link)
        except BrokerError as error:
            # The user's right to read, or a limit on consumers, says nothing of the route.
            if connection.error or isinstance(error, NotFound) or _MAY_NOT_CREATE in str(error):
                raise
        link.close()
        await within(connection.reactor, CLOSE_TIMEOUT, link.ended.wait())

    async def _asking(
        self, address: AmqpAddress, questions: Callable[[], Awaitable[T]], otherwise: T
    ) -> T:
        if self._is_plain:
            return otherwise
        try:
            return await self._management.inquire(questions)
        except Unanswered as why:
            if address.visit:
                caveat(
                    address.name,
                    f'cannot ask Artemis about "{address.name}", so a misspelt name goes '
                    f"unnoticed and may be created; let the user manage ({why})",
                )
            return otherwise

    async def _describe(
        self, address: AmqpAddress, source: Source, known: Capabilities
    ) -> Capabilities:
        known = replace(known, keeps_rejected=True, release_reorders=True, pins_keys=True)
        copy: Address | None = None
        if self._is_plain:
            copy = _presumed_route(address)
        elif address.subscription is not None or not address.is_topic:
            own = address.subscription and subscription_queue(address.subscription)
            known = replace(known, withholds=_WITHHOLDS, origin=own and f"{address.name}::{own}")
            if "::" in address.name and not address.is_topic:
                # The attach has proved that this queue is on this address.
                copy = AmqpAddress.queue(address.name)
            try:
                known = await self._management.inquire(lambda: self._surveyed(address, known))
            except Unanswered as why:
                if copy is None and address.routing != "raw":
                    self._log.warn(
                        'cannot ask Artemis where "{source}" is ({error}), so its retries wait in '
                        'this process; let the user manage, or name the queue as "ADDRESS::QUEUE"',
                        source=address.name,
                        error=str(why),
                    )
            else:
                copy = known.copy_target
        if _CHANGED_IN_A_COPY.search(address.selector or ""):
            copy = None
        return replace(known, copy_target=copy, copy_delay=math.inf if copy else 0)

    async def _surveyed(self, address: AmqpAddress, known: Capabilities) -> Capabilities:
        survey = self._survey
        is_vague = address.routing == "raw" and "::" not in address.name
        queue = None if is_vague else await survey.queue_behind(address)
        if queue is None:
            return known
        dead_end = await survey.dead_end(queue.address)
        return replace(
            known,
            copy_target=_route_to(queue) if await survey.is_safe_to_copy(queue) else None,
            keeps_rejected=dead_end is None,
            risks=tuple(filter(None, [dead_end, *await survey.queue_risks(queue)])),
            backlog=await survey.backlog(queue) if address.visit == "read" else None,
        )


def _route_to(queue: Queue) -> AmqpAddress | None:
    if is_wild(queue.address) or _CHANGED_IN_A_COPY.search(queue.filter):
        return None
    if queue.address == queue.name:
        return QualifiedQueue(queue.name, home=queue.address)
    return AmqpAddress.queue(queue.full_name)


def _presumed_route(address: AmqpAddress) -> AmqpAddress | None:
    if address.routing == "queue":
        return AmqpAddress.queue(address.name)
    if address.subscription is None:
        return None
    return _route_to(Queue(subscription_queue(address.subscription), address.name))
