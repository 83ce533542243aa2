"""What a dialect is, and the one for a broker that we do not know."""

import math
from dataclasses import dataclass, replace
from typing import Any

import proton

from twisted_stream.amqp.address import AmqpAddress, Settle
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.errors import Refusal
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import USE_THE_OUTBOX, ConfigError, Refused
from twisted_stream.interfaces import Capabilities
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.values import seconds

Annotations = dict[proton.symbol, Any]

_LEAST = Capabilities(batch_wait=0, counts_retries=True, keeps_rejected=None)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What is true of every broker of one make."""

    title: str
    product: str | None = None
    """What it calls itself in its ``open`` frame."""
    schedules: bool | None = None
    """Whether it keeps a message until its delivery time. ``None`` believes what it offers."""
    virtual_host_prefix: str = ""
    silent_refusal: float = math.inf
    """A hang-up after the login, and this many seconds in, refuses the virtual host."""
    marks_redelivery: bool = False
    """It sets ``first-acquirer`` itself, rather than pass on the publisher's."""
    death_annotation: str = ""
    """Tells why it dead-lettered a message."""
    counted_size: float = math.inf
    """A message of more bytes than this shows no count of its deliveries."""
    expires_returned: bool = False
    """It expires a message that is handed back past its absolute expiry time."""
    keeps_returns: bool = False
    """What is handed back stays with its link, out of other consumers' reach, until that ends."""
    paging_size: float = math.inf
    """An address that is paging delivers no more while about this many bytes are unsettled."""
    sends_strings: bool = True
    """Text goes as a string value, which JMS takes for a TextMessage. If not, as data."""
    serves_jms: bool = False
    """Its readers may be JMS clients, so a header must have one of their types."""
    dedup_property: str = ""
    """It discards a message whose value for this application property it has seen lately."""
    address_annotation: str = ""
    """Tells where a message was published."""
    subject_annotation: str = ""
    """Stands for the subject in its other protocols."""
    releases_unrouted: bool = False
    """It settles a publish that it has no queue for as ``released``."""
    least_version: tuple[int, ...] = ()
    requests_from: tuple[int, ...] = ()
    """The first version that makes a temporary queue."""
    annotations: tuple[str, ...] = ()
    """The annotations that it adds or obeys. One that ends in "-" is a prefix."""
    properties: tuple[str, ...] = ()
    """The application properties that it adds or obeys."""
    refusals: tuple[Refusal, ...] = ()


@dataclass(frozen=True)
class Source:
    """How to attach to a source, and how it treats what is handed back, as of one attach."""

    terminus: Terminus
    counts_retries: bool = True
    counts_returns: bool = True
    """If not, a message shows only whether it has been delivered before."""
    queues_returns: bool = False
    """What a link leaves unsettled goes behind what earlier links left, not to its old place."""
    delivery_limit: int | None = None
    returns_annotation: bytes = b""
    """Tells how far a message has come toward the limit."""
    needs_majority: bool = False
    """Without most of its nodes it delivers nothing, yet leaves its links attached."""
    capabilities: Capabilities | None = None
    """Those that were found before the attach."""


class Dialect:
    """Names the routes on one connection, assuming only AMQP and its JMS mapping."""

    traits = Traits(title="this broker", annotations=("x-opt-delivery-",))
    reply_source = Terminus(None, ("temporary-queue",))

    def __init__(self, connection: Connection, *, delay_queues: bool) -> None:
        self.connection = connection
        connection.refusals = self.traits.refusals
        self._log = FaultLog("twisted_stream.amqp", connection.reactor)
        self._offered = set(connection.peer.remote_offered_capabilities or ())
        self._subscriptions: dict[str, tuple[str, str | None]] = {}

    @property
    def reorders_publishes(self) -> bool:
        """Whether it may store a message ahead of an earlier one that it has yet to confirm."""
        return False

    def check_topic(self, address: AmqpAddress) -> None:
        name, terms = address.subscription, (address.name, address.selector)
        if name is not None and "SHARED-SUBS" not in self._offered:
            raise ConfigError("subscription= needs shared subscriptions, which this broker lacks")
        # The name alone identifies it, so the second would replace the first and its messages.
        if name is not None and self._subscriptions.setdefault(name, terms) != terms:
            raise ConfigError(
                f'subscription="{name}" is used with two topics or selectors; '
                "on this broker each needs a name of its own"
            )

    async def inspect_topic(self, address: AmqpAddress) -> None:
        """Fail if subscribing would, as far as can be told with nothing created."""
        self.check_topic(address)

    async def source(self, address: AmqpAddress, instance: str, *, wants_dead: bool) -> Source:
        """``instance`` tells this subscription from every other, and outlives a connection.

        With ``wants_dead``, a source that we may create gets a queue for its dead letters.
        """
        if address.subscription is None:
            return Source(Terminus(address.name, _capabilities(address), address.selector))
        self.check_topic(address)
        link_name = f"{address.subscription}|global"
        capabilities = ("topic", "shared", "global")
        return Source(Terminus(address.name, capabilities, address.selector, link_name))

    async def target(self, address: AmqpAddress) -> Terminus:
        return Terminus(address.name, _capabilities(address))

    async def capabilities(self, address: AmqpAddress, source: Source) -> Capabilities:
        """What can be done with a ``source`` that the broker has just shown to exist."""
        known = replace(
            source.capabilities or _LEAST,
            batch_wait=seconds("batch_wait", address.batch_wait),
            rejects=True,
        )
        if address.settle is Settle.AT_MOST_ONCE:
            return replace(known, at_most_once=True, copy_target=None, copy_delay=0)
        return await self._describe(address, source, known)

    async def _describe(
        self, address: AmqpAddress, source: Source, known: Capabilities
    ) -> Capabilities:
        # No ``copy_delay``: some brokers offer DELAYED_DELIVERY with their scheduler off.
        copy = AmqpAddress.queue(address.name) if address.routing == "queue" else None
        return known if source.capabilities else replace(known, copy_target=copy)

    async def delay_target(self, address: AmqpAddress) -> Terminus:
        """Where to send what is to reach ``address`` later. Raises ``Refused`` if nowhere."""
        schedules = self.traits.schedules
        if not ("DELAYED_DELIVERY" in self._offered if schedules is None else schedules):
            why = f"{self.traits.title} does not schedule messages"
            raise Refused(f"delay cannot be honoured: {why}; {USE_THE_OUTBOX}")
        return await self.target(address)

    def delay(self, due: float) -> Annotations:
        """What has the broker hold a message, sent to a ``delay_target``, until that time."""
        return {proton.symbol("x-opt-delivery-time"): int(due * 1000)}


def _capabilities(address: AmqpAddress) -> tuple[str, ...]:
    return () if address.routing == "raw" else (address.routing,)
