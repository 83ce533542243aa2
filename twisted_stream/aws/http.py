"""HTTP/1.1 for small POSTs: one write a request, and httptools for the response.

Twisted's own client costs several Deferreds and a Python parser a request, which would be
most of what a message costs on SQS.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser
from twisted.internet import protocol
from twisted.internet.error import ConnectionDone
from twisted.python.failure import Failure

from twisted_stream.plumbing.waiting import Latch

MAX_RESPONSE = 128 * 1024 * 1024
"""Ten of SQS's largest messages, with every byte escaped, take half of this."""


class Response(NamedTuple):
    code: int
    headers: dict[bytes, bytes]

    def header(self, name: bytes) -> str | None:
        """``name`` is in lower case."""
        values = (value for key, value in self.headers.items() if key.lower() == name)
        return next((value.decode("latin-1") for value in values), None)


class Asker(Protocol):
    """Whoever waits for one response. It is told once, unless it aborts."""

    connection: "HttpConnection | None"
    """The latest that has carried its request."""

    def answered(self, code: int, headers: dict[bytes, bytes], body: bytearray) -> None: ...

    def disconnected(self, reason: str) -> None: ...


class HttpConnection(protocol.Protocol):
    """Carries one request at a time, for as long as the server keeps it alive."""

    transport: Any

    def __init__(
        self,
        on_idle: Callable[["HttpConnection"], None],
        on_closed: Callable[["HttpConnection"], None],
    ) -> None:
        self.asker: Asker | None = None
        self.idle_since = 0.0
        self.closed: Latch[None] = Latch()
        self._on_idle = on_idle
        self._on_closed = on_closed
        self._reading = _Reading()
        self._size = 0

    def connectionMade(self) -> None:
        if hasattr(self.transport, "setTcpNoDelay"):
            self.transport.setTcpNoDelay(True)

    def ask(self, request: bytes, asker: Asker) -> None:
        self.asker, asker.connection = asker, self
        self.transport.write(request)

    def abort(self) -> None:
        self.asker = None
        self._on_closed(self)
        self.transport.abortConnection()

    def dataReceived(self, data: bytes) -> None:
        reading = self._reading
        self._size += len(data)
        try:
            if self.asker is None or self._size > MAX_RESPONSE:
                raise HttpParserError("the server sent more than was asked for")
            reading.feed(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self._fail(f"the answer is not HTTP as expected: {error}")
            return
        if reading.code:
            self._finish()

    def connectionLost(self, reason: Failure = protocol.connectionDone) -> None:
        reading = self._reading
        if self.asker is not None and reason.check(ConnectionDone) and reading.ends_at_close():
            reading.on_message_complete()
            reading.keeps_alive = False
            self._finish()
        asker, self.asker = self.asker, None
        self._on_closed(self)
        reading.close()
        if asker is not None:
            asker.disconnected(f"{type(reason.value).__name__}: {reason.getErrorMessage()}")
        self.closed.set(None)

    def _finish(self) -> None:
        reading, asker = self._reading, self.asker
        assert asker is not None
        code, headers, body = reading.code, reading.headers.copy(), bytearray().join(reading.chunks)
        reading.code = self._size = 0
        reading.headers.clear()
        reading.chunks.clear()
        self.asker = None
        # First, so that a request which this answer leads to can use the connection.
        if reading.keeps_alive:
            self._on_idle(self)
        else:
            self.abort()
        asker.answered(code, headers, body)

    def _fail(self, reason: str) -> None:
        asker = self.asker
        self.abort()
        if asker is not None:
            asker.disconnected(reason)


class _Reading:
    """What the parser calls. Two of the three are C methods, which cost it least."""

    def __init__(self) -> None:
        self.code = 0
        """Set once a response is complete."""
        self.keeps_alive = False
        self.headers: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.on_header = self.headers.__setitem__
        self.on_body = self.chunks.append
        self._parser: Any = HttpResponseParser(self)
        self.feed: Any = self._parser.feed_data

    def on_message_complete(self) -> None:
        if self.code:
            raise HttpParserError("two responses to one request")
        if (code := self._parser.get_status_code()) >= 200:
            self.code, self.keeps_alive = code, self._parser.should_keep_alive()

    def ends_at_close(self) -> bool:
        names = {name.lower() for name in self.headers}
        return bool(self.chunks) and not names & {b"content-length", b"transfer-encoding"}

    def close(self) -> None:
        # The parser holds our methods, in a cycle.
        self._parser = self.feed = None
