"""A receiver link that stays attached, and its credit."""

from typing import TYPE_CHECKING

import proton
from twisted.internet.defer import Deferred, succeed
from zope.interface import implementer

from twisted_stream.amqp import native
from twisted_stream.amqp.address import DEFAULT_CREDIT, AmqpAddress, Settle
from twisted_stream.amqp.connection import CLOSE_TIMEOUT, Connection
from twisted_stream.amqp.delivery import AmqpDelivery
from twisted_stream.amqp.dialects import Dialect, Source
from twisted_stream.amqp.links import Link
from twisted_stream.errors import BrokerError, StreamError
from twisted_stream.interfaces import Capabilities, IRecipient, ISubscription
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.values import seconds
from twisted_stream.plumbing.waiting import Latch, within

if TYPE_CHECKING:
    from twisted_stream.amqp.broker import AmqpBroker

DRAIN_TIMEOUT = 5


def credit_to_grant(credit: int, held: int, outstanding: int, vacancies: int) -> int:
    """Top up once half is free, or sooner if what is outstanding cannot fill the idle slots."""
    room = credit - held - outstanding
    return room if room > 0 and (room * 2 >= credit or outstanding < vacancies) else 0


@implementer(ISubscription)
class AmqpSubscription:
    source: Source
    _connection: Connection

    def __init__(self, broker: "AmqpBroker", address: AmqpAddress, consumer: IRecipient) -> None:
        self.unsettled: dict[AmqpDelivery, native.Pointer] = {}
        self.is_capped = consumer.max_attempts is not None
        self._broker = broker
        self._persist = broker.retrier.run
        self._attach_step = broker.on_connection(self._attach)
        self._address = address
        self._consumer = consumer
        self._credit = address.credit or max(DEFAULT_CREDIT, consumer.capacity)
        self._at_most_once = address.settle is Settle.AT_MOST_ONCE
        self._instance = f"{broker.random.getrandbits(64):016x}"
        self._log = FaultLog(
            "twisted_stream.amqp", broker.reactor, subscriber=consumer.name, source=address.name
        )
        self._link: Link | None = None
        self._attaching: Deferred[None] | None = None
        self._problem: str | None = None
        self._taking = False
        self._drained: Latch[None] | None = None
        self._to_release: list[AmqpDelivery] = []

    def open(self) -> Deferred[Capabilities]:
        self._attaching = self._persist(self._attach_step, self._failed)
        return self._attaching.addCallback(lambda _: self._capabilities())

    def resume(self) -> None:
        self._taking = True
        if self._link is not None:
            self._link.endpoint.drain_mode = False
        self.refill()

    def refill(self) -> None:
        link = self._link
        if link is None:
            return
        more = held = 0
        if self._taking and (demand := self._consumer.demand()):
            held, vacancies = demand
            more = credit_to_grant(self._credit, held, native.credit(link.pointer), vacancies)
        if more:
            native.grant(link.pointer, more)
        if more or not held:
            self._connection.wake()
        else:
            self._connection.linger()

    def drain(self) -> Deferred[None]:
        self._taking = False
        link = self._link
        if link is None or native.credit(link.pointer) <= 0:
            return succeed(None)
        self._drained = Latch()
        link.endpoint.drain_mode = True
        self._connection.wake()
        drained = within(self._broker.reactor, DRAIN_TIMEOUT, self._drained.wait())
        return drained.addCallback(lambda _: self._after_drain())

    def release(self, delivery: AmqpDelivery) -> None:
        if self._drained is None:
            delivery.dispose(native.RELEASED)
        else:
            # While credit is out, it would only come straight back, and count as delivered.
            self._to_release.append(delivery)

    def close(self, time_left: float = 0) -> Deferred[None]:
        self._taking = False
        if self._attaching is not None:
            self._attaching.cancel()
        if self._drained is not None:
            self._drained.set(None)
        link, self._link = self._link, None
        self.unsettled = {}
        if link is None:
            return succeed(None)
        link.close()
        ended = within(self._broker.reactor, max(CLOSE_TIMEOUT, time_left), link.ended.wait())
        return ended.addCallback(lambda _: None)

    def problem(self) -> str | None:
        if self._link is not None:
            return None
        return self._broker.problem() or self._problem or "attaching"

    async def _attach(self, dialect: Dialect) -> None:
        self.source = await dialect.source(self._address, self._instance)
        connection = dialect.connection
        link = connection.new_link(self.source.terminus, receiver=True)
        if self._at_most_once:
            link.endpoint.snd_settle_mode = proton.Link.SND_SETTLED
        await connection.attach(link)
        link.on_news = self._receive
        link.on_lost = self._lost
        self._connection, self._link = connection, link
        if self._problem is not None:
            self._log.info('{subscriber}: attached to "{source}"')
        self._problem = None
        self.refill()

    def _capabilities(self) -> Capabilities:
        return Capabilities(
            batch_wait=seconds("batch_wait", self._address.batch_wait),
            rejects=True,
            at_most_once=self._at_most_once,
            copy_target=None if self._at_most_once else self.source.copy_target,
            delivery_limit=self.source.delivery_limit,
            release_reorders=self.source.release_reorders,
            backlog=self.source.backlog,
        )

    def _receive(self) -> None:
        assert self._link is not None
        link = self._link
        arrived = {
            AmqpDelivery(self, encoded): pointer
            for pointer, encoded in self._connection.engine.receive(link.pointer)
        }
        if arrived:
            self.unsettled.update(arrived)
            deliveries = list(arrived)
            if self._at_most_once:
                for delivery in deliveries:
                    delivery.accept()
            # With a limit of zero a copy would be at the limit too.
            source = self.source
            self._consumer.deliver(deliveries, source.discards and bool(source.delivery_limit))
        if self._drained is not None and link.alive and native.credit(link.pointer) <= 0:
            self._drained.set(None)

    def _after_drain(self) -> None:
        self._drained = None
        waiting, self._to_release = self._to_release, []
        for delivery in waiting:
            delivery.dispose(native.RELEASED)
        if waiting and self._link is not None:
            # Proton writes flow before dispositions, and a resume must not overtake these.
            self._connection.flush()

    def _lost(self, error: BrokerError) -> None:
        self._link = None
        lost, self.unsettled = list(self.unsettled), {}
        for delivery in lost:
            delivery.lost = True
        self._failed(error)
        # Now that it has worked once, even a missing queue may come back.
        self._attaching = self._persist(self._attach_step, self._failed, StreamError, again=True)
        self._attaching.addErrback(self._broker.unless_cancelled)
        if self._drained is not None:
            self._drained.set(None)
        if lost:
            self._consumer.lose(lost)

    def _failed(self, error: Exception) -> None:
        self._problem = str(error)
        if self._broker.problem() is None:
            self._log.warn('{subscriber}: cannot read "{source}": {error}', error=str(error))
