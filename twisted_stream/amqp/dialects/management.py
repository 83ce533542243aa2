"""Requests to a broker's management node, whatever its language."""

from itertools import count

import proton
from twisted.internet.defer import DeferredLock

from twisted_stream.amqp import native, sections
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.errors import from_condition
from twisted_stream.amqp.links import Link, Session
from twisted_stream.errors import Refused, Unavailable
from twisted_stream.plumbing.waiting import Latch, within

LOOKUP_TIMEOUT = 5


class Stalled(Unavailable):
    """A broker that is short of memory or disk takes no transfers, and so no requests."""


class Conversation:
    """One request at a time, over a pair of links on a session of their own."""

    silence: str
    """What it means if no answer comes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # A refusal may end the session, so with one request at a time it is clear whose it was.
        self._turn = DeferredLock()
        self._links: list[Link] = []
        self._ids = count()
        self._asked = ""
        self._answer: Latch[proton.Message] = Latch()
        self._overdue = False

    def _new_link(self, session: Session | None, *, receiver: bool) -> Link:
        raise NotImplementedError

    async def _exchange(self, request: proton.Message, timeout: float) -> proton.Message:
        async with self._turn:
            if self._overdue and not self._answer.is_set:
                raise Stalled(self.silence)
            self._overdue = False
            self._answer = Latch()
            request.id = self._asked = str(next(self._ids))
            sender, receiver = await self._pair()
            request.reply_to = request.reply_to or receiver.remote_terminus.address
            # Proton omits a null body, and RabbitMQ insists on one.
            encoded = bytes(request.encode()) + (sections.NULL_BODY * (request.body is None))
            native.grant(receiver.pointer, 1)
            delivery = native.transfer(sender.pointer, self._asked.encode(), encoded)
            if sender.endpoint.snd_settle_mode == proton.Link.SND_SETTLED:
                native.settle(delivery)
            self._connection.wake()
            if not await within(self._connection.reactor, timeout, self._answer.wait()):
                self._overdue = True
                raise Stalled(self.silence)
            return await self._answer.wait()

    def _hang_up(self) -> None:
        for link in self._links:
            link.close()
        self._links = []

    async def _pair(self) -> list[Link]:
        if len(self._links) == 2 and all(link.alive for link in self._links):
            return self._links
        self._hang_up()
        connection = self._connection
        session = None
        for is_receiver in (False, True):
            if not connection.error:
                session = session or connection.sessions.session_for("manage")
            self._links.append(self._new_link(session, receiver=is_receiver))
            await connection.attach(self._links[-1])
        sender, receiver = self._links
        if not sender.alive:
            raise Unavailable("the broker detached its management link")
        receiver.session.is_one_conversation = True
        sender.updates = []
        sender.on_news = lambda: self._read_outcomes(sender)
        receiver.on_news = lambda: self._read_answers(receiver)
        sender.on_lost = receiver.on_lost = lambda error: self._answer.set(error)
        return self._links

    def _read_outcomes(self, sender: Link) -> None:
        updates, sender.updates = sender.updates or [], []
        for delivery in dict.fromkeys(updates):
            if sender.alive and native.remotely_settled(delivery):
                refused = native.remote_state(delivery) != native.ACCEPTED
                condition = native.rejection(delivery)
                native.settle(delivery)
                if refused:
                    self._answer.set(from_condition(condition, "the request was refused", Refused))

    def _read_answers(self, receiver: Link) -> None:
        for delivery, encoded in self._connection.engine.receive(receiver.pointer):
            if receiver.alive:
                native.update(delivery, native.ACCEPTED)
                native.settle(delivery)
            answer = proton.Message()
            answer.decode(encoded)
            if answer.correlation_id == self._asked:
                self._answer.set(answer)
