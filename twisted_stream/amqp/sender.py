"""Pipelined, confirmed publishing, on a link for each destination."""

from collections import OrderedDict
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.amqp import native
from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.connector import Connector
from twisted_stream.amqp.dialects.generic import Annotations, Dialect
from twisted_stream.amqp.dialects.management import Stalled
from twisted_stream.amqp.encoder import Encoder
from twisted_stream.amqp.errors import from_condition
from twisted_stream.amqp.key_turns import KeyTurns
from twisted_stream.amqp.links import Link, Terminus
from twisted_stream.amqp.sender_pool import SenderPool
from twisted_stream.errors import BrokerError, NotFound, Refused, Unavailable
from twisted_stream.interfaces import ISender, Outgoing
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.waiting import Latch

WINDOW = 1024
WINDOW_BYTES = 16 * 1024 * 1024
STALL_PATIENCE = 10


@implementer(ISender)
class AmqpSender:
    """Sends to one destination, and sends again what a lost link left unconfirmed."""

    _connection: Connection

    def __init__(
        self, address: AmqpAddress, connector: Connector, encoder: Encoder, pool: SenderPool
    ) -> None:
        self.address = address
        self._connector = connector
        self._encoder = encoder.for_topic(address.name) if address.is_topic else encoder
        self._pool = pool
        self._link: Link | None = None
        self._attaching: Deferred[None] | None = None
        self._attached: Latch[None] = Latch()
        self._credit = 0
        self._max_size = 0
        self._tags = count()
        self._waiting: OrderedDict[Outgoing, bytes] = OrderedDict()
        self._unconfirmed: dict[native.Pointer, tuple[Outgoing, bytes]] = {}
        self._unconfirmed_bytes = 0
        self._now = connector.reactor.seconds
        self._moved_at = self._now()
        self._dialect: Dialect | None = None
        self._turns: KeyTurns | None = None
        self._failure: str | None = None
        """Why the latest try at an attach failed."""
        self._is_awaited = False

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._unconfirmed or self._attaching or self._turns)

    def problem(self) -> str | None:
        waited = self._now() - self._moved_at
        if self.is_idle or (waited < STALL_PATIENCE and not (self._failure and self._is_awaited)):
            return None
        return f"{self._label}: {self._holdup()}"

    def prepare(self) -> Deferred[None]:
        if self._link is not None:
            return succeed(None)
        if self.is_idle:
            self._moved_at = self._now()
        attached, self._is_awaited = self._attached.wait(), True
        self._connect()
        return attached

    def send(self, message: Outgoing) -> None:
        if message.delay:
            self._pool.get(self.address, DelayedSender).schedule(message)
            return
        encoded = self._encoder.encode(message)
        if message.key and (dialect := self._connector.dialect) and dialect.reorders_publishes:
            if self._turns is None:
                self._turns = KeyTurns(self._connector.reactor, self._offer)
            self._turns.add(message, encoded)
        elif self._credit > 0 and not self._waiting and self._has_window():
            self._transfer(message, encoded)
        else:
            self._offer(message, encoded)

    def withdraw(self, message: Outgoing) -> None:
        sender = self._pool.get(self.address, DelayedSender) if message.delay else self
        # One that has been sent keeps its place in the window until the broker answers.
        sender._waiting.pop(message, None)
        if self._turns and self._turns.holds(message):
            message.holdup = "it was not sent, since one key's messages go one confirm at a time"
        else:
            message.holdup = self._connector.problem() or sender._holdup()

    def close(self) -> None:
        if self._turns is not None:
            self._turns.close()
        if self._attaching is not None:
            self._attaching.cancel()
        if self._link is not None:
            self._link.close()
            self._forget_link()

    def _holdup(self) -> str:
        if self._failure:
            return self._failure
        what = "confirmed nothing" if self._unconfirmed else "given no credit"
        what = "not taken a link" if self._link is None else what
        return (
            f"the broker has {what} for {self._now() - self._moved_at:.0f} s; it may be short of "
            "memory or disk, the queue may be full, or its cluster may have no majority"
        )

    def _offer(self, message: Outgoing, encoded: bytes) -> None:
        if self._credit > 0 and not self._waiting and self._has_window():
            self._transfer(message, encoded)
            return
        # A link that has no credit has been held up since it last moved, idle or not.
        if self.is_idle and self._link is None:
            self._moved_at = self._now()
        self._waiting[message] = encoded
        self._connect()

    def _delay(self, message: Outgoing) -> Annotations | None:
        return None

    def _has_window(self) -> bool:
        return len(self._unconfirmed) < WINDOW and self._unconfirmed_bytes < WINDOW_BYTES

    def _transfer(self, message: Outgoing, encoded: bytes) -> None:
        assert self._link is not None
        if len(encoded) > self._max_size > 0:
            size, forms = len(encoded), self._encoder.smaller(message, self._delay(message))
            encoded = next((form for form in forms if len(form) <= self._max_size), b"")
            if not encoded:
                limit = f"the broker takes at most {self._max_size}"
                message.finish(Refused(f"{self._label}: the message has {size} bytes; {limit}"))
                return
        delivery = native.transfer(self._link.pointer, next(self._tags).to_bytes(8), encoded)
        if not self._unconfirmed:
            self._moved_at = self._now()
        self._unconfirmed[delivery] = (message, encoded)
        self._unconfirmed_bytes += len(encoded)
        self._credit -= 1
        self._connection.wake()

    def _news(self) -> None:
        link = self._link
        assert link is not None
        updates, link.updates = link.updates or [], []
        ended: list[tuple[Outgoing, BrokerError | None]] = []
        for delivery in updates:
            if delivery in self._unconfirmed:
                state = native.remote_state(delivery)
                if state >= native.ACCEPTED or native.remotely_settled(delivery):
                    error = None if state == native.ACCEPTED else self._refusal(delivery, state)
                    message, encoded = self._unconfirmed.pop(delivery)
                    self._unconfirmed_bytes -= len(encoded)
                    native.settle(delivery)
                    ended.append((message, error))
        if ended:
            self._moved_at = self._now()
        self._credit = native.credit(link.pointer)
        # Proton rescans transfers that lack credit on every write, so they wait here instead.
        while self._waiting and self._credit > 0 and self._has_window():
            self._transfer(*self._waiting.popitem(last=False))
        # Artemis takes credit back from a full address, and detaches a sender that keeps it.
        if link.alive and native.answer_drain(link.pointer):
            self._credit, self._moved_at = 0, self._now()
            self._connection.wake()
        for message, error in ended:
            message.finish(error)
        self._pool.make_room()

    def _refusal(self, delivery: native.Pointer, state: int) -> BrokerError | None:
        if state == native.RELEASED:
            message, _ = self._unconfirmed[delivery]
            # A copy is the only one left of its message, and a delay has queues of its own.
            is_news = self.address.is_topic and message.origin is None and not message.delay
            if is_news and self._connector.traits().releases_unrouted:
                self._connector.counters["unrouted", ""] += 1
                return None
            return NotFound(f"{self._label}: the broker had no queue to put the message in")
        what = f"{self._label}: the broker refused the message"
        return from_condition(native.rejection(delivery), what, Refused)

    @property
    def _label(self) -> str:
        return f'cannot publish to "{printable(self.address.name)}"'

    def _connect(self, *, again: bool = False) -> None:
        if self._link is None and self._attaching is None:
            self._attaching = attaching = self._connector.run(
                self._attach, on_error=self._attach_failed, again=again
            )
            attaching.addBoth(self._attach_ended)

    def _attach_failed(self, error: Exception) -> None:
        """It is tried again, unless this raises."""
        if not (self._waiting or self._is_awaited):
            raise error
        if self._connector.problem() is None:
            self._failure = str(error)
            self._pool.log.warn("{what}: {error}; trying again", what=self._label, error=str(error))

    async def _target(self, dialect: Dialect) -> Terminus:
        return await dialect.target(self.address)

    async def _attach(self, dialect: Dialect) -> None:
        if dialect is not self._dialect:
            self._dialect, self._moved_at = dialect, self._now()
        await self._pool.admit(self)
        connection = dialect.connection
        link = connection.new_link(await self._target(dialect), receiver=False)
        await connection.attach(link)
        link.updates = []
        link.on_news = self._news
        link.on_lost = self._lost
        self._max_size = link.endpoint.remote_max_message_size
        self._connection, self._link = connection, link

    def _attach_ended(self, result: Failure | None) -> None:
        self._attaching, self._failure, self._is_awaited = None, None, False
        attached, self._attached = self._attached, Latch()
        if result is None:
            self._news()
            attached.set(None)
            return
        error = result.value
        assert isinstance(error, Exception)
        if not isinstance(error, CancelledError):
            error.args = (f"{self._label}: {error}",)
        self._pool.leave(self)
        waiting, self._waiting = self._waiting, OrderedDict()
        for message in waiting:
            message.finish(error)
        attached.set(error)

    def _lost(self, error: BrokerError) -> None:
        unconfirmed = self._forget_link()
        refused = not isinstance(error, Unavailable)
        if not refused:
            resend = [entry for entry in unconfirmed if entry[0].on_finish is not None]
            self._waiting = OrderedDict([*resend, *self._waiting.items()])
        if self._waiting:
            self._connect(again=True)
        for message, _ in unconfirmed if refused else ():
            message.finish(type(error)(f"{self._label}: {error}"))

    def _forget_link(self) -> list[tuple[Outgoing, bytes]]:
        unconfirmed = list(self._unconfirmed.values())
        self._link = None
        self._credit = self._unconfirmed_bytes = 0
        self._unconfirmed = {}
        self._pool.leave(self)
        return unconfirmed


class DelayedSender(AmqpSender):
    """Has a link of its own, so that a delay which cannot be kept holds up no other message."""

    _dialect: Dialect

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._due: WeakKeyDictionary[Outgoing, float] = WeakKeyDictionary()

    def schedule(self, message: Outgoing) -> None:
        self._due[message] = self._connector.reactor.seconds() + message.delay
        message.headers = message.headers and dict(message.headers)
        self._offer(message, b"")

    def _transfer(self, message: Outgoing, encoded: bytes) -> None:
        # Encoded only now, for the broker that is there and the time that is left.
        try:
            encoded = self._encoder.encode(message, self._delay(message))
        except Refused as error:
            message.finish(Refused(f"{self._label}: {error}"))
        else:
            super()._transfer(message, encoded)

    def _delay(self, message: Outgoing) -> Annotations:
        return self._dialect.delay(self._due[message])

    def _attach_failed(self, error: Exception) -> None:
        if isinstance(error, Stalled):
            raise Unavailable(f"delay cannot be honoured at present: {error}")
        super()._attach_failed(error)

    async def _target(self, dialect: Dialect) -> Terminus:
        self._dialect = dialect
        return await dialect.delay_target(self.address)
