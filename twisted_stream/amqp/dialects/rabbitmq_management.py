"""RabbitMQ's management node: HTTP-like requests over a pair of links."""

from itertools import count
from typing import Any

import proton
from twisted.internet.defer import DeferredLock

from twisted_stream.amqp import native, sections
from twisted_stream.amqp.connection import ANSWER_TIMEOUT, Connection
from twisted_stream.amqp.links import Link, Terminus
from twisted_stream.errors import AccessDenied, BrokerError, NotFound, Refused, Unavailable
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.waiting import Latch, within

LOOKUP_TIMEOUT = 5

_NODE = "/management"
_STALLED = "RabbitMQ does not answer management requests; it may be in a memory or disk alarm"
_ERRORS: dict[int, type[BrokerError]] = {400: Refused, 403: AccessDenied, 404: NotFound}


class Stalled(Unavailable):
    """In a memory or disk alarm RabbitMQ takes no transfers, and so no requests."""


class Management:
    """Asks about queues and declares them, one request at a time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # A refusal ends the session, so with one request at a time it is clear whose it was.
        self._turn = DeferredLock()
        self._links: list[Link] = []
        self._ids = count()
        self._asked = ""
        self._answer: Latch[proton.Message] = Latch()
        self._overdue = False

    async def request(self, method: str, path: str, body: Any = None) -> Any:
        """Return the answer's body, or raise by its status."""
        async with self._turn:
            if self._overdue and not self._answer.is_set:
                raise Stalled(_STALLED)
            self._overdue = False
            self._answer = Latch()
            self._asked = str(next(self._ids))
            sender, receiver = await self._pair()
            message = proton.Message(
                body, id=self._asked, subject=method, address=path, reply_to="$me"
            )
            # Proton omits a null body, and RabbitMQ insists on one.
            encoded = bytes(message.encode()) + (sections.NULL_BODY if body is None else b"")
            native.grant(receiver.pointer, 1)
            native.settle(native.transfer(sender.pointer, self._asked.encode(), encoded))
            self._connection.wake()
            timeout = LOOKUP_TIMEOUT if method == "GET" else ANSWER_TIMEOUT
            if not await within(self._connection.reactor, timeout, self._answer.wait()):
                self._overdue = True
                raise Stalled(_STALLED)
            answer = await self._answer.wait()
        status = int(answer.subject)
        if status >= 300:
            detail = printable(answer.body)[:300]
            raise _ERRORS.get(status, Unavailable)(f"{method} {path}: {status} {detail}")
        return answer.body

    async def _pair(self) -> list[Link]:
        if self._links and all(link.alive for link in self._links):
            return self._links
        for link in self._links:
            link.close()
        self._links = []
        connection = self._connection
        session = None if connection.error else connection.sessions.session_for("manage")
        name = f"management-{self._asked}"
        for receiver in (False, True):
            link = connection.new_link(
                Terminus(_NODE), receiver=receiver, session=session, name=name
            )
            endpoint = link.endpoint
            Terminus(_NODE).write(endpoint.target if receiver else endpoint.source)
            endpoint.snd_settle_mode = proton.Link.SND_SETTLED
            endpoint.properties = {proton.symbol("paired"): True}
            self._links.append(link)
            await connection.attach(link)
        link.session.is_one_conversation = True
        link.on_news = lambda: self._read(link)
        link.on_lost = lambda error: self._answer.set(error)
        return self._links

    def _read(self, receiver: Link) -> None:
        for delivery, encoded in self._connection.engine.receive(receiver.pointer):
            if receiver.alive:
                native.settle(delivery)
            answer = proton.Message()
            answer.decode(encoded)
            if answer.correlation_id == self._asked:
                self._answer.set(answer)
