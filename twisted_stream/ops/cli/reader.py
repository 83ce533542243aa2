"""One pass over the messages that a queue holds now, on any kind of broker."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from random import Random
from uuid import uuid4

from zope.interface import implementer

from twisted_stream.errors import BrokerError, ConfigError, NotFound, Unavailable
from twisted_stream.headers import REDRIVE
from twisted_stream.interfaces import Address, Capabilities, Delivery, IRecipient
from twisted_stream.interfaces.delivery import ReceivedMessage
from twisted_stream.message import Message
from twisted_stream.ops.cli.naming import missing
from twisted_stream.ops.cli.session import Session, existing
from twisted_stream.ops.cli.terminal import counted
from twisted_stream.plumbing.retrying import Retrier
from twisted_stream.plumbing.waiting import Latch, within
from twisted_stream.runtime.destinations import Place

WINDOW = 256
MAX_KEPT = 100_000
"""SQS lets a queue have 120,000 in flight."""
MAX_KEPT_BYTES = 256 * 1024 * 1024
MAX_LEASE = 12 * 3600
QUIET = 1.0
"""With nothing new for this long, ask the broker whether that is all."""
LATE_GRACE = 0.01
RISK_OPTION = "--risk-delivery-limit"


@implementer(IRecipient)
class Abstainer:
    """The recipient of a subscription that is opened and never resumed."""

    name = "twisted-stream"
    capacity = 1
    stop_timeout = 25.0
    max_attempts: int | None = None
    dead_letter: Address | None = None
    wants_dead_letter_queue = ordered = False

    def demand(self) -> tuple[int, int, int] | None:
        return None

    def deliver(self, deliveries: Sequence[Delivery], fresh: bool = False) -> None:
        raise AssertionError("a message arrived unasked")

    def has_room(self) -> bool:
        return True

    def adapt(self, capabilities: Capabilities) -> None:
        """A command goes by the facts that it began with."""

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        """It holds none."""


class Reader(Abstainer):
    """The caller must ``keep`` or ``remove`` each message that it takes.

    What is kept stays unsettled until ``close``, so that the pass does not meet it again.
    """

    capacity = WINDOW
    can: Capabilities

    def __init__(self, session: Session, place: Place, lease: int) -> None:
        self.place = existing(place)
        self.kind = session.config.kinds[place.broker]
        self.window = WINDOW
        self.received = 0
        self.late = 0
        """How many of those came to the queue after the pass began."""
        self._kept: dict[Delivery, None] = {}
        self.error: Exception | None = None
        """Why the pass was cut short, if it was."""
        self.stamp: dict[str, str] = {}
        """The header by which a copy is known if it fails back in, where nothing else tells."""
        self._session = session
        self._retrier = Retrier(session.reactor, Random())
        self._now = session.reactor.seconds
        self._began = self._quiet_since = self._now()
        self._exact_backlog: int | None = None
        self._wanted = 0
        self._waiting: deque[Delivery] = deque()
        self._arrivals: dict[Delivery, None] = {}
        self._kept_bytes = 0
        self._busy = 0
        """Messages that were taken, and are neither kept nor confirmed as settled."""
        self._news: Latch[None] = Latch()
        self._drained: Latch[None] | None = None
        broker = session.service.brokers[place.broker]
        self._subscription = broker.subscribe(self.place.address.for_one_pass(WINDOW, lease), self)
        self._taking = False

    async def open(self) -> None:
        """Find the queue, and take nothing yet."""
        subscription = self._subscription
        try:
            self.can = await self._session.timely(subscription.open(), subscription.problem)
        except NotFound:
            raise missing(self._session.service, self.place) from None
        if self.kind.has_exact_backlog:
            self._exact_backlog = self.can.backlog
        if self._exact_backlog is None and not self.kind.times_arrivals:
            self.stamp = {REDRIVE: uuid4().hex}

    def refuse_if_limited(self, what: str) -> None:
        if self.can.delivery_limit is not None:
            raise ConfigError(
                f'"{self.place.address.name}" has a delivery limit of {self.can.delivery_limit}, '
                f"and {what} counts as a delivery, so the broker could move or discard messages; "
                f"to accept that, add {RISK_OPTION}"
            )

    @property
    def unseen(self) -> int:
        """About how many of the messages that were there have not been received."""
        return max(0, (self.can.backlog or 0) - (self.received - self.late))

    @property
    def shortfall(self) -> str | None:
        """Once ``take`` has found no more: what the broker may have kept from this pass."""
        why = self.can.withholds
        if why is None or self.error or not (self.unseen or self.can.backlog is None):
            return None
        if self.can.backlog is None:
            return f"the queue may hold more than was seen: {why}"
        return f"{counted(self.unseen)} not seen: another reader may have them; or {why}"

    async def take(self, most: int | None, passed_over: int) -> Delivery | None:
        """The next message, or ``None`` at the end. The caller has a use for ``most`` more."""
        # Reach further as more are passed over, or a search for one would go one at a time.
        self._wanted = min(self.window, max(most or WINDOW, passed_over))
        if len(self._waiting) in (0, self._wanted // 2):
            self._subscription.refill()
        if not (self._waiting or self.error):
            await self._wait_for_more()
        if self.error or not self._waiting:
            return None
        self._wanted -= 1
        self._busy += 1
        return self._waiting.popleft()

    async def content_of(self, delivery: Delivery) -> Message:
        """With its payload, if that is kept elsewhere. Waits out an outage as any step does."""
        if delivery.remote_size is None:
            return delivery
        errors: list[Exception] = []
        work = self._retrier.run(delivery.content, errors.append)
        content = await self._session.timely(work, lambda: str(errors[-1]) if errors else None)
        return ReceivedMessage(delivery, content)

    def keep(self, delivery: Delivery) -> None:
        self._hold(delivery)
        self._settled()

    def remove(self, delivery: Delivery) -> None:
        if delivery in self._kept:
            del self._kept[delivery]
            self._busy += 1
        self._arrivals.pop(delivery, None)
        delivery.on_settled = partial(self._removed, delivery)
        delivery.accept()
        self._subscription.refill()

    def cut_short(self, error: Exception) -> None:
        self.error = self.error or error
        self._news.set(None)

    async def stop(self) -> list[Delivery]:
        """Take no more. Returns what has been received and not removed, in the queue's order."""
        await self._drain()
        while self._waiting:
            self._hold(self._waiting.popleft())
        return [each for each in self._arrivals if not each.lost]

    async def close(self) -> None:
        """Hand back whatever has not been removed."""
        staying = await self.stop()
        self._busy -= sum(each not in self._kept for each in self._arrivals)
        # Where a release would send them to the back, closing returns them to their places.
        if staying and not self.can.release_reorders:
            for delivery in staying:
                self._busy += 1
                delivery.on_settled = self._settled
                delivery.release()
        self._subscription.refill()
        while self._busy and await self._wait_for_news(self._session.timeout):
            pass
        if self._busy:
            self.cut_short(Unavailable("the broker did not confirm the last settlements"))
        await self._subscription.close()

    def demand(self) -> tuple[int, int, int] | None:
        room = 0 if self.error else self._wanted - len(self._waiting)
        if self._exact_backlog is not None:
            room = min(room, self._exact_backlog - self.received)
        room = max(0, room)
        return self.capacity - room, room, self.capacity

    def deliver(self, deliveries: Sequence[Delivery], fresh: bool = False) -> None:
        for delivery in deliveries:
            self.received += 1
            self._arrivals[delivery] = None
            if self._is_late(delivery):
                self.late += 1
                self._hold(delivery)
                # Our own copies may crowd out the rest for a while, but others must not for ever.
                if self.late * 2 <= self.received:
                    self._quiet_since = min(self._now(), self._quiet_since + LATE_GRACE)
            else:
                self._waiting.append(delivery)
                self._quiet_since = self._now()
        self._subscription.refill()
        self._news.set(None)

    def lose(self, deliveries: Sequence[Delivery]) -> None:
        why = self._subscription.problem() or "their leases ran out"
        self.cut_short(Unavailable(f"the broker took back the messages in hand: {why}"))

    def _is_late(self, delivery: Delivery) -> bool:
        if self._exact_backlog is not None:
            return False
        sent_at = delivery.sent_at or 0
        if not self.stamp:
            return bool(sent_at > self._began)
        # Here the time is the publisher's, whose clock may be anywhere in the future.
        is_new: bool = self._began < sent_at <= self._now() + QUIET
        return is_new or delivery.headers.get(REDRIVE) == self.stamp[REDRIVE]

    def _hold(self, delivery: Delivery) -> None:
        self._kept[delivery] = None
        self._kept_bytes += len(delivery.body)
        if len(self._kept) > MAX_KEPT or self._kept_bytes > MAX_KEPT_BYTES:
            most = f"{MAX_KEPT:,} messages or {MAX_KEPT_BYTES >> 20} MiB"
            self.cut_short(BrokerError(f"one run can pass over at most {most}"))

    def _removed(self, delivery: Delivery) -> None:
        if delivery.settle_error is not None:
            what = "a message was copied but not deleted, so it is in both places"
            self.cut_short(BrokerError(f"{what}: {delivery.settle_error}"))
        # In a FIFO queue, a delete is what lets the rest of its group out.
        self._quiet_since = self._now()
        self._settled()

    def _settled(self) -> None:
        self._busy -= 1
        # Waking ``take`` costs a timer, and only the last matters to it. ``close`` times each.
        if not (self._busy and self._taking):
            self._news.set(None)

    async def _wait_for_more(self) -> None:
        self._quiet_since = began = self._now()
        while not (self._waiting or self.error or self.received == self._exact_backlog):
            if not self._taking:
                self._taking = True
                self._subscription.resume()
            left = self._quiet_since + QUIET - self._now()
            if left > 0 or self._busy:
                await self._wait_for_news(left if left > 0 else QUIET)
                continue
            # Silence may be a slow broker; the answer to a drain is not.
            await self._drain()
            problem = self._subscription.problem()
            if problem is None:
                return
            if self._now() - began >= self._session.timeout:
                self.cut_short(Unavailable(problem))
            self._quiet_since = self._now()

    async def _wait_for_news(self, seconds: float) -> bool:
        self._news = Latch()
        return await within(self._session.reactor, seconds, self._news.wait())

    async def _drain(self) -> None:
        # Through a latch, so that an interrupt cannot cancel the drain itself.
        if self._taking:
            self._taking = False
            self._drained = Latch()
            self._subscription.drain().addCallback(self._drained.set)
        if self._drained is not None:
            await self._drained.wait()
