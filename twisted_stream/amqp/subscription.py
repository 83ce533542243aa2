"""A receiver link that stays attached, and its credit."""

from dataclasses import replace
from random import Random

import proton
from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.amqp import native
from twisted_stream.amqp.address import DEFAULT_CREDIT, AmqpAddress, Settle
from twisted_stream.amqp.connection import CLOSE_TIMEOUT, Connection
from twisted_stream.amqp.connector import Connector
from twisted_stream.amqp.delivery import Ledger
from twisted_stream.amqp.dialects.generic import Dialect, Source
from twisted_stream.amqp.errors import Occupied
from twisted_stream.amqp.intake import Arrival, Intake
from twisted_stream.amqp.links import Link
from twisted_stream.amqp.probation import Standing
from twisted_stream.amqp.pulse import Pulse
from twisted_stream.errors import BrokerError, Refused, ServiceStopped, StreamError, Unavailable
from twisted_stream.interfaces import Capabilities, IRecipient, ISubscription
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.waiting import Latch, Timer, within

DRAIN_TIMEOUT = 5
PAGING_PATIENCE = 10


def credit_to_grant(credit: int, held: int, outstanding: int, vacancies: int) -> int:
    """Top up once half is free, or sooner if what is outstanding cannot fill the idle slots."""
    room = credit - held - outstanding
    return room if room > 0 and (room * 2 >= credit or outstanding < vacancies) else 0


@implementer(ISubscription)
class AmqpSubscription:
    """Grants credit as the consumer has room, and attaches again after a loss."""

    capabilities: Capabilities
    """As found at the latest attach."""
    _connection: Connection
    _intake: Intake

    def __init__(
        self, connector: Connector, address: AmqpAddress, consumer: IRecipient, random: Random
    ) -> None:
        self._ledger = Ledger(connector.reactor)
        self._connector = connector
        self._address = address
        self._consumer = consumer
        self._credit = address.credit or max(DEFAULT_CREDIT, consumer.capacity)
        self._at_most_once = address.settle is Settle.AT_MOST_ONCE
        self._instance = f"{random.getrandbits(64):016x}"
        self._log = FaultLog(
            "twisted_stream.amqp", connector.reactor, subscriber=consumer.name, source=address.name
        )
        self._link: Link | None = None
        self._attaching: Deferred[None] | None = None
        self._problem: str | None = None
        self._stands_by = False
        """Another consumer has the queue, and this one takes over when that leaves."""
        self._drained: Latch[None] | None = None
        self._takes_all_back = self._has_granted = False
        self._pulse: Pulse | None = None
        self._void_credit = 0
        """Artemis ends a drain even midway through a large message. The rest needs new credit,
        and until the next drain the broker counts that message twice."""
        self._read_on = Timer(connector.reactor, self._receive)
        self._standing = Standing(f'{consumer.name} attached to "{address.name}"')

    def open(self) -> Deferred[Capabilities]:
        self._connector.probation.members.add(self._standing)
        self._attaching = self._connector.run(self._attach, on_error=self._failed)
        return self._attaching.addCallback(self._opened)

    def _opened(self, _: None) -> Capabilities:
        if self._stands_by:
            self._keep_attaching()
        return self.capabilities

    def resume(self) -> None:
        self._ledger.is_taking = True
        if self._pulse is not None:
            self._pulse.asked_at = None
        if self._link is not None:
            self._link.endpoint.drain_mode = False
        self.refill()

    def refill(self) -> None:
        link = self._link
        if link is None:
            return
        more = held = 0
        intake = self._intake
        if intake.is_held_up and self._consumer.has_room():
            # Not now: the recipient may be midway through settling.
            self._read_on.ensure(0)
        if self._ledger.is_taking and (demand := self._consumer.demand()):
            held, vacancies, window = demand
            if self._takes_all_back:
                # The order survives a return only if each link takes all that the last one held.
                held = max(held, len(self._ledger.unsettled)) if self._has_granted else 0
                window, self._has_granted = self._credit, True
            if not intake.waiting and (self._pulse is None or self._pulse.asked_at is None):
                credit = min(self._credit, window)
                outstanding = native.credit(link.pointer) - self._void_credit
                more = credit_to_grant(credit, held, outstanding, vacancies)
        if more:
            native.grant(link.pointer, more)
        if more or not held:
            self._connection.wake()
        else:
            self._connection.linger()

    def drain(self) -> Deferred[None]:
        self._ledger.is_taking = False
        link = self._link
        if link is None or self._is_dry(link):
            return succeed(None)
        self._drained = Latch()
        self._ledger.to_release = self._ledger.to_release or []
        link.endpoint.drain_mode = True
        self._connection.wake()
        drained = within(self._connector.reactor, DRAIN_TIMEOUT, self._drained.wait())
        return drained.addCallback(lambda _: self._after_drain())

    def close(self, time_left: float = 0) -> Deferred[None]:
        self._ledger.is_taking = False
        if self._attaching is not None:
            self._attaching.cancel()
        if self._drained is not None:
            self._drained.set(None)
        link, self._link = self._link, None
        if link is not None:
            link.abandoned += self._ledger.pointers()
        self._ledger.forget()
        self._connector.probation.members.discard(self._standing)
        if link is None:
            return succeed(None)
        self._stop_reading()
        link.close()
        ended = within(self._connector.reactor, max(CLOSE_TIMEOUT, time_left), link.ended.wait())
        return ended.addCallback(lambda _: None)

    def problem(self) -> str | None:
        if self._link is not None:
            return (self._pulse and self._pulse.problem()) or self._paging_stall(self._link)
        if self._stands_by:
            # It is ready, or a rolling deploy would never stop the replica that has the queue.
            return self._connector.problem()
        return self._connector.problem() or self._problem or "attaching"

    def _paging_stall(self, link: Link) -> str | None:
        ledger = self._ledger
        quiet = self._connector.reactor.seconds() - ledger.arrived_at
        if quiet < PAGING_PATIENCE or self._intake.is_held_up or native.credit(link.pointer) <= 0:
            return None
        size = ledger.unsettled_size()
        demand = size >= ledger.traits.paging_size and ledger.is_taking and self._consumer.demand()
        if not (demand and demand[1]):
            return None
        return (
            f"nothing has arrived for {quiet:.0f} s while {size / 2**20:.0f} MiB is unsettled; "
            f"if the address is paging, {ledger.traits.title} sends no more until some is "
            "settled: raise its max-read-page-bytes"
        )

    async def _reattach(self, dialect: Dialect) -> None:
        await self._connector.probation.turn(self._standing, dialect.connection)
        await self._attach(dialect, self.capabilities)

    async def _attach(self, dialect: Dialect, known: Capabilities | None = None) -> None:
        address, wants_dead = self._address, self._consumer.wants_dead_letter_queue
        source = await dialect.source(address, self._instance, wants_dead=wants_dead)
        self._ledger.begin(source, dialect.traits)
        connection = dialect.connection
        link = connection.new_link(source.terminus, receiver=True)
        if self._at_most_once:
            link.endpoint.snd_settle_mode = proton.Link.SND_SETTLED
        try:
            await connection.attach(link)
            found = await dialect.capabilities(address, source)
            if not link.alive:
                raise Unavailable("the link was detached at once")
            if known is not None and replace(known, backlog=found.backlog) != found:
                self._consumer.adapt(found)
        except Occupied as error:
            if known is not None:
                raise
            await self._stand_by(dialect, source, error)
            return
        except BaseException:
            link.close()
            raise
        self.capabilities, self._void_credit = found, 0
        self._takes_all_back = source.queues_returns and self._consumer.ordered
        self._has_granted = False
        self._intake = Intake(connection, link, self._consumer.has_room, self._deliver)
        self._pulse = Pulse(connection, link, self._ledger) if source.needs_majority else None
        self._connector.probation.attached(self._standing)
        link.on_news = self._receive
        link.on_lost = self._lost
        self._connection, self._link = connection, link
        if self._problem is not None:
            self._log.info('{subscriber}: attached to "{source}"')
        self._problem, self._stands_by = None, False
        self.refill()

    async def _stand_by(self, dialect: Dialect, source: Source, error: Occupied) -> None:
        if self._address.visit == "read":
            raise Refused(f"{error}; stop a consumer of this queue first")
        self.capabilities = await dialect.capabilities(self._address, source)
        self._failed(error)

    def _receive(self) -> None:
        assert self._link is not None
        link = self._link
        was_held_up = self._intake.is_held_up
        self._intake.read()
        if self._ledger.unsettled and (taken := self._ledger.taken_back()):
            self._log.warn(
                '{subscriber}: the broker took back {count} deliveries from "{source}" that were '
                "unsettled for too long; lower credit, or raise its consumer timeout",
                count=len(taken),
            )
            for delivery in taken:
                delivery.lost = True
            self._consumer.lose(taken)
            self._connection.wake()
            self.refill()
        if was_held_up and not self._intake.waiting:
            self.refill()
        if self._drained is not None and link.alive and self._is_dry(link):
            self._drained.set(None)
        pulse = self._pulse
        if pulse is not None and pulse.asked_at is not None and link.alive and self._is_dry(link):
            pulse.asked_at = None
            if self._ledger.is_taking:
                self.resume()

    def _stop_reading(self) -> None:
        self._intake.close()
        self._read_on.cancel()
        if self._pulse is not None:
            self._pulse.close()

    def _deliver(self, arrived: list[Arrival]) -> None:
        deliveries, fresh = self._ledger.enter(arrived)
        arrived.clear()
        if self._at_most_once:
            for delivery in deliveries:
                delivery.accept()
        self._consumer.deliver(deliveries, fresh)

    def _is_dry(self, link: Link) -> bool:
        if link.endpoint.drained():
            self._void_credit = int(self._intake.is_midway)
        return native.credit(link.pointer) <= self._void_credit and not self._intake.waiting

    def _after_drain(self) -> None:
        self._drained = None
        if self._link is not None and (credit := native.credit(self._link.pointer)) <= 1:
            self._void_credit = credit
        if self._ledger.release_waiting() and self._link is not None:
            # Proton writes flow before dispositions, and a resume must not overtake these.
            self._connection.flush()

    def _lost(self, error: BrokerError) -> None:
        assert self._link is not None
        self._link.abandoned += self._ledger.pointers()
        self._link = None
        self._stop_reading()
        self._connector.probation.detached(self._standing, self._connection)
        lost = self._ledger.forget()
        for delivery in lost:
            delivery.lost = True
        self._failed(error)
        self._keep_attaching()
        if self._drained is not None:
            self._drained.set(None)
        self._consumer.lose(lost)

    def _keep_attaching(self) -> None:
        # Now that it has been found once, even a missing queue may come back.
        self._attaching = self._connector.run(
            self._reattach, on_error=self._failed, passing=StreamError, again=True
        )
        self._attaching.addErrback(self._gave_up)

    def _failed(self, error: Exception) -> None:
        stood_by, self._stands_by = self._stands_by, isinstance(error, Occupied)
        self._problem = str(error)
        if self._stands_by:
            if not stood_by:
                self._log.info('{subscriber}: "{source}" has all its consumers; standing by')
        elif self._connector.problem() is None:
            self._log.warn('{subscriber}: cannot read "{source}": {error}', error=str(error))

    def _gave_up(self, failure: Failure) -> None:
        if not failure.check(CancelledError, ServiceStopped):
            self._log.error("{subscriber}: reattaching failed for good", failure)
