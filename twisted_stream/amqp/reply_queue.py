"""Receiving the replies to our requests, and addressing our replies to others'."""

import re
from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from twisted_stream.amqp import native
from twisted_stream.amqp.address import DEFAULT_CREDIT, AmqpAddress, ReplyAddress, TemporaryAddress
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.connector import Connector
from twisted_stream.amqp.dialects.generic import Dialect
from twisted_stream.amqp.encoder import TemporaryQueue
from twisted_stream.amqp.encoding import (
    JMS_QUEUE,
    JMS_TEMPORARY_QUEUE,
    JMS_TEMPORARY_TOPIC,
    REPLY_KIND,
    AmqpMessage,
)
from twisted_stream.amqp.links import Link
from twisted_stream.errors import AccessDenied
from twisted_stream.headers import MESSAGE_ID
from twisted_stream.message import Message
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.waiting import Latch

_OPENWIRE_ID = "__HDR_MESSAGE_ID"
_BROKER_MADE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
"""Artemis names a temporary queue by a UUID."""


def reply_address(reply_to: str, request: Message) -> AmqpAddress:
    """Artemis takes a bare name that it does not know for a topic, which keeps nothing."""
    kind = request.annotation(REPLY_KIND) if isinstance(request, AmqpMessage) else None
    if reply_to.startswith("/") or "://" in reply_to:
        return AmqpAddress.raw(reply_to)
    if kind == JMS_QUEUE:
        return AmqpAddress.queue(reply_to)
    if kind is None:
        return (TemporaryAddress if _BROKER_MADE.search(reply_to) else ReplyAddress).raw(reply_to)
    is_temporary = kind in (JMS_TEMPORARY_QUEUE, JMS_TEMPORARY_TOPIC)
    return (TemporaryAddress if is_temporary else AmqpAddress).raw(reply_to)


def known_id(request: Message) -> Any:
    """Artemis gives an OpenWire client's message a new id, and keeps the client's apart."""
    own = request.header(_OPENWIRE_ID)
    return own if isinstance(own, str) else request.header(MESSAGE_ID)


class ReplyQueue:
    """The one temporary queue that all of a service's requests share."""

    def __init__(self, connector: Connector, on_reply: Callable[[Message], None]) -> None:
        self._connector = connector
        self._on_reply = on_reply
        self._log = FaultLog("twisted_stream.amqp", connector.reactor)
        self._address: Latch[str] | None = None

    def address(self) -> Deferred[str]:
        """Attaches on first use, and again after a loss, when the address changes."""
        latch = self._address
        if latch is None:
            latch = self._address = Latch()
            attaching = self._connector.run(self._attach, on_error=self._failed)
            attaching.addCallbacks(latch.set, self._refused, errbackArgs=(latch,))
        return latch.wait()

    async def _attach(self, dialect: Dialect) -> str:
        connection, traits = dialect.connection, dialect.traits
        connection.require(traits.requests_from, traits.title, "request()")
        # Not a subscription's session: that may be full for want of these very replies.
        session = None if connection.error else connection.sessions.session_for("reply")
        link = connection.new_link(dialect.reply_source, receiver=True, session=session)
        await connection.attach(link)
        link.on_news = lambda: self._receive(connection, link)
        link.on_lost = self._forget
        self._receive(connection, link)
        connection.wake()
        return TemporaryQueue(link.remote_terminus.address)

    def _receive(self, connection: Connection, link: Link) -> None:
        replies = connection.engine.receive(link.pointer)
        for delivery, _ in replies:
            native.update(delivery, native.ACCEPTED)
            native.settle(delivery)
        if (used := DEFAULT_CREDIT - native.credit(link.pointer)) * 2 >= DEFAULT_CREDIT:
            native.grant(link.pointer, used)
        for _, encoded in replies:
            self._on_reply(AmqpMessage(encoded))

    def _forget(self, _: object) -> None:
        self._address = None

    def _failed(self, error: Exception) -> None:
        self._log.warn("cannot make a queue for replies: {error}; trying again", error=str(error))

    def _refused(self, failure: Failure, latch: Latch[str]) -> None:
        if failure.check(AccessDenied):
            why = f"a request needs the right to make a temporary queue: {failure.value}"
            failure = Failure(AccessDenied(why))
        self._address = None
        latch.set(failure)
