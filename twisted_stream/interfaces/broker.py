"""What the runtime and a broker know of each other."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from twisted.application.service import IService
from twisted.internet.defer import Deferred
from zope.interface import Attribute, Interface

from twisted_stream.interfaces.address import Address
from twisted_stream.interfaces.delivery import Delivery
from twisted_stream.interfaces.outgoing import Outgoing
from twisted_stream.message import Message


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What an open subscription can do. The runtime fits its policy to this."""

    batch_wait: float = 0.01
    """Seconds that a batch may take to fill."""
    delays: bool = False
    """``retry(delay)`` counts the attempt and keeps the delay, so a failure needs no copy."""
    counts_retries: bool = False
    """``retry(0)`` is this broker's own way to say ``Outcome.retry()``."""
    rejects: bool = False
    """``reject`` applies a policy on the broker. If not, it deletes."""
    keeps_rejected: bool | None = True
    """Whether that policy is seen to keep a message, at the limit too. ``None`` if unknown."""
    ordered: bool = False
    """Messages of one key must be handled in order."""
    pins_keys: bool = False
    """Each key's messages go to one consumer at a time."""
    has_one_consumer: bool = False
    """All messages do."""
    at_most_once: bool = False
    """Deliveries arrive settled."""
    copy_target: Address | None = None
    """Where a copy is known to reach this subscription and no other."""
    copy_delay: float = 0
    """The longest ``delay`` that the broker will keep for such a copy."""
    origin: str | None = None
    """The queue that a dead letter names as its source, where there is no ``copy_target``."""
    redrive_target: Address | None = None
    """The source's own dead-letter queue, which stands in for a ``dead_letter``."""
    redrive_after: int | None = None
    """After this many deliveries, the broker itself moves a message there."""
    delivery_limit: int | None = None
    """After about this many returns, even untried ones, the broker moves or discards a message."""
    release_reorders: bool = False
    """A released message goes to the back; one left unsettled at ``close`` keeps its place."""
    backlog: int | None = None
    """About how many messages were waiting at ``open``, where the broker says."""
    withholds: str | None = None
    """Why a reader that settles nothing may be given fewer messages than the queue holds."""
    risks: tuple[str, ...] = ()
    """Each of the source's settings under which the broker could discard a message."""


class IRecipient(Interface):
    """The runtime's end of a subscription."""

    name: str = Attribute("The subscriber's name, for logs and errors.")
    capacity: int = Attribute("How many messages the handlers take at once: slots times batch.")
    max_attempts: int | None = Attribute("The user's cap, if any.")
    dead_letter: Address | None = Attribute("The user's target, which exists by ``open``.")
    ordered: bool = Attribute(
        "Whether it keeps the order of arrival, which a return must not upset."
    )
    wants_dead_letter_queue: bool = Attribute(
        "Whether the user left it open where dead letters go, so that ``open`` may make a queue."
    )
    stop_timeout: float = Attribute("How long a stop will wait for ``drain``.")

    def demand() -> tuple[int, int, int] | None:
        """Return (held, vacancies, window), or ``None`` if it can take no more.

        These count messages: those that it holds, those that idle slots could start, and the
        most that may be held and asked for together, whatever the source's own limit allows.
        """

    def has_room() -> bool:
        """Whether it is under its bound in bytes. If not, leave what arrives unread if possible."""

    def deliver(deliveries: Sequence[Delivery], fresh: bool = False) -> None:
        """Take deliveries, in the broker's order. Some may be settled before this returns.

        ``fresh`` spares a look at each: it promises that none has been delivered before, has an
        expiry or a ``remote_size``, or has a header that begins with ``headers.KIT_PREFIX``.
        """

    def adapt(capabilities: Capabilities) -> None:
        """The source's facts have changed since ``open``. Raises ``ConfigError`` to refuse them."""

    def lose(deliveries: Sequence[Delivery]) -> None:
        """These unsettled deliveries have just been marked ``lost``. An idle link loses none."""


class ISubscription(Interface):
    """A broker's end of a subscription. Once open, it recovers by itself for ever."""

    def open() -> Deferred[Capabilities]:
        """Find the source, creating it if its descriptor says so, and take nothing yet.

        Waits out an unreachable broker, until cancelled. Fails with ``BrokerError`` or
        ``ConfigError`` where waiting would not help.
        """

    def resume() -> None:
        """Start taking messages, as the consumer's demand allows."""

    def refill() -> None:
        """Demand may have changed, or settlements are waiting to be sent."""

    def drain() -> Deferred[None]:
        """Stop taking messages. Fires once no more can arrive; never fails."""

    def close(time_left: float = 0) -> Deferred[None]:
        """Send what is settled and abandon the rest, in any state.

        Ends within ``time_left``, or within a few seconds if that is longer.
        """

    def problem() -> str | None:
        """Why messages cannot arrive at present, if so."""


class ISender(Interface):
    """Publishes to one destination. It holds nothing while idle, so it is never closed."""

    def prepare() -> Deferred[None]:
        """Check the destination, creating it if its descriptor says so; as for ``open``."""

    def send(message: Outgoing) -> None:
        """Try, in order, until ``message.finish`` can be called or the message is withdrawn.

        May raise ``StreamError`` for a message that can never be sent.
        """

    def withdraw(message: Outgoing) -> None:
        """Nobody waits for this unfinished message any longer: forget it where possible."""


class IBroker(IService):
    """A connection to a broker. Building one does no I/O; ``stopService`` ends within seconds."""

    kind: str = Attribute("Matches the ``kind`` of the descriptors that this serves.")
    counters: Counter[tuple[str, str]] = Attribute(
        "Running totals by (metric, label): api_calls by operation, lease_extensions and "
        "leases_lost by subscriber, reconnects, unrouted."
    )

    def bind(reactor: Any, random: Random) -> None:
        """Take the reactor and the randomness to use. Called once, before all else."""

    def ready() -> Deferred[None]:
        """Fires once the started broker can be used; waits and fails as ``open`` does."""

    def problem() -> str | None:
        """Why the broker cannot be used at present, if so."""

    def describe() -> dict[str, str]:
        """An AsyncAPI server object (``host``, ``protocol``), with no secret and no I/O."""

    def queue(name: str) -> Address:
        """The descriptor that a bare name stands for."""

    def subscribe(source: Address, consumer: IRecipient) -> ISubscription:
        """A subscription that is not yet open."""

    def sender(destination: Address) -> ISender:
        """A sender. Those for one destination share its order and its batches."""


class IReplyingBroker(IBroker):
    """A broker that can carry a request and its reply."""

    def reply_queue(on_reply: Callable[[Message], None]) -> Deferred[str]:
        """The present ``reply-to`` value whose messages reach ``on_reply``."""

    def reply_address(reply_to: str, request: Message) -> Address:
        """The descriptor for a request's ``reply-to``."""

    def known_id(request: Message) -> Any:
        """The id by which its sender knows a request, and so its reply, or ``None``."""
