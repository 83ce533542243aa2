"""Receiving the replies to requests."""

from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from twisted_stream.amqp import native
from twisted_stream.amqp.address import DEFAULT_CREDIT
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.connector import Connector
from twisted_stream.amqp.dialects.generic import Dialect
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.amqp.links import Link
from twisted_stream.message import Message
from twisted_stream.plumbing.waiting import Latch


class ReplyQueue:
    """The one temporary queue that all of a service's requests share."""

    def __init__(self, connector: Connector, on_reply: Callable[[Message], None]) -> None:
        self._connector = connector
        self._on_reply = on_reply
        self._address: Latch[str] | None = None

    def address(self) -> Deferred[str]:
        """Attaches on first use, and again after a loss, when the address changes."""
        latch = self._address
        if latch is None:
            latch = self._address = Latch()
            attaching = self._connector.run(self._attach)
            attaching.addCallbacks(latch.set, self._refused, errbackArgs=(latch,))
        return latch.wait()

    async def _attach(self, dialect: Dialect) -> str:
        connection = dialect.connection
        # Not a subscription's session: that may be full for want of these very replies.
        session = None if connection.error else connection.sessions.session_for("reply")
        link = connection.new_link(dialect.reply_source, receiver=True, session=session)
        await connection.attach(link)
        link.on_news = lambda: self._receive(connection, link)
        link.on_lost = self._forget
        self._receive(connection, link)
        connection.wake()
        return str(link.remote_terminus.address)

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

    def _refused(self, failure: Failure, latch: Latch[str]) -> None:
        self._address = None
        latch.set(failure)
