"""HTTP exchanges with large bodies, through treq. Each can be aborted at any stage."""

from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from typing import Any
from weakref import WeakSet

from treq.client import HTTPClient
from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.internet.protocol import Protocol, connectionDone
from twisted.internet.task import deferLater
from twisted.python.failure import Failure
from twisted.web.client import Agent, HTTPConnectionPool, ProxyAgent, ResponseDone
from twisted.web.http_headers import Headers
from twisted.web.iweb import IBodyProducer
from zope.interface import implementer

from twisted_stream.aws.ways import Way
from twisted_stream.interfaces.delivery import Understated

PIECE = 512 * 1024
MAX_IDLE_CONNECTIONS = 64
IDLE_TIMEOUT = 4
"""S3 closes an idle connection within seconds."""
_MAX_ERROR_BYTES = 64 * 1024


class Pool(HTTPConnectionPool):
    """Knows its busy connections too, so that it can close them all at once."""

    maxPersistentPerHost = MAX_IDLE_CONNECTIONS
    cachedConnectionTimeout = IDLE_TIMEOUT
    retryAutomatically = False

    def __init__(self, reactor: Any) -> None:
        super().__init__(reactor)  # type: ignore[no-untyped-call]
        self.reactor = reactor
        self.connections: WeakSet[Any] = WeakSet()

    def close(self) -> Deferred[Any]:
        """Fires once every socket is closed, whatever the other end does."""
        # This may be inside a connection's own connectionLost, where its abort() would never fire.
        return deferLater(self.reactor, 0, self._abort_all)

    def _abort_all(self) -> Deferred[Any]:
        closed = [self.closeCachedConnections()]  # type: ignore[no-untyped-call]
        for connection in [it for it in self.connections if it.state != "CONNECTION_LOST"]:
            closed.append(connection.abort())
            connection.transport.abortConnection()
        return DeferredList(closed)


class Transfer(Protocol):
    """One request and its response, of which a success may have ``most`` bytes.

    ``on_failure`` gets ``Understated`` for a longer one, and otherwise the reason as text.
    """

    has_moved = False
    """Set whenever bytes come or go."""
    _connection: Any = None
    _response: Any = None
    _over = False

    def __init__(
        self,
        most: int,
        on_response: Callable[[Any, bytes], None],
        on_failure: Callable[[Understated | str], None],
    ) -> None:
        self._room = most
        self._on_response = on_response
        self._on_failure = on_failure
        self._body = BytesIO()

    def start(
        self,
        pool: Pool,
        way: Way,
        url: str,
        headers: Mapping[bytes, Sequence[bytes]],
        upload: bytes | None,
    ) -> None:
        """A GET, or with ``upload`` a PUT."""
        agent: Any = _PlainAgent(pool, way, self._connected)
        self._request = HTTPClient(agent).request(
            "GET" if upload is None else "PUT",
            url,
            headers=Headers({**headers, **way.headers}),
            data=None if upload is None else _Upload(upload, self._moved),
            allow_redirects=False,
            unbuffered=True,
            reactor=pool.reactor,
        )
        self._request.addCallbacks(self._read_body, self._fail)

    def abort(self, _: object = None) -> None:
        """Close the socket. Neither callback is called after this."""
        if self._over:
            return
        self._over = True
        self._body.close()
        if self._connection is None:
            self._request.cancel()
        else:
            self._connection.transport.abortConnection()

    def dataReceived(self, data: bytes) -> None:
        self.has_moved = True
        self._room -= len(data)
        if self._room < 0:
            self._refuse(None)
        elif not self._over:
            self._body.write(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        # An answer that only the end of its connection ends could be any part of a payload.
        if reason.type is not ResponseDone:
            self._fail(reason)
        elif not self._over:
            self._over = True
            body = self._body.getvalue()
            self._body.close()
            self._on_response(self._response, body)

    def _connected(self, connection: Any) -> Any:
        self._connection = connection
        return connection

    def _moved(self) -> None:
        self.has_moved = True

    def _read_body(self, response: Any) -> None:
        self._response = response
        if response.code != 200:
            self._room = _MAX_ERROR_BYTES
        if isinstance(response.length, int) and response.length > self._room:
            self._refuse(response.length)
        elif isinstance(response.length, int):
            # Filled in place and handed over uncopied, so that a payload is never held twice.
            self._body = BytesIO(bytes(response.length))
        response.deliverBody(self)

    def _refuse(self, size: int | None) -> None:
        if not self._over:
            self.abort()
            if self._response.code == 200:
                self._on_failure(Understated(size))
            else:
                self._on_response(self._response, b"")

    def _fail(self, reason: Failure) -> None:
        if not self._over:
            self._over = True
            self._body.close()
            while causes := getattr(reason.value, "reasons", None):
                reason = causes[0]
            self._on_failure(f"{type(reason.value).__name__}: {reason.getErrorMessage()}")


@implementer(IStreamClientEndpoint)
class _PlainAgent:
    """An agent for one request, which goes by ``way`` and gets the body as it is stored.

    It is its inner agent's pool and endpoint too, which is how it learns the connection.
    """

    persistent = True

    def __init__(self, pool: Pool, way: Way, on_connection: Callable[[Any], Any]) -> None:
        self._pool = pool
        self._way = way
        self._on_connection = on_connection

    def request(self, *arguments: Any, **options: Any) -> Any:
        reactor, own = self._pool.reactor, self
        agent: Any = (
            ProxyAgent(own, reactor, own)
            if self._way.is_forwarded
            else Agent.usingEndpointFactory(reactor, own, own)
        )
        return agent.request(*arguments, **options).addCallback(_as_stored)

    def endpointForURI(self, uri: object) -> IStreamClientEndpoint:
        return self

    def getConnection(self, key: object, endpoint: object) -> Any:
        return self._pool.getConnection(self._way.endpoint, self).addCallback(self._on_connection)

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        protocolFactory.noisy = False  # type: ignore[attr-defined]
        return self._way.endpoint.connect(protocolFactory).addCallback(self._note)

    def _note(self, connection: Any) -> Any:
        self._pool.connections.add(connection)
        transport = connection.transport
        # Twisted's small reads and writes would cost a turn of the reactor for every 64 KiB.
        socket = getattr(transport, "transport", transport)
        socket.bufferSize, socket.SEND_LIMIT = PIECE, 2 * PIECE
        return connection


def _as_stored(response: Any) -> Any:
    # Or treq would unpack it, with no bound, and as no other reader of the object does.
    response.headers.removeHeader(b"content-encoding")
    return response


@implementer(IBodyProducer)
class _Upload:
    """Writes as fast as the socket takes. treq's own producer runs on the global reactor."""

    def __init__(self, content: bytes, on_progress: Callable[[], None]) -> None:
        self.length = len(content)
        self._content = content
        self._on_progress = on_progress
        self._written = 0
        self._is_paused = False
        self._consumer: Any = None
        self._done: Deferred[None] = Deferred()

    def startProducing(self, consumer: Any) -> Deferred[None]:
        self._consumer = consumer
        self.resumeProducing()
        return self._done

    def pauseProducing(self) -> None:
        self._is_paused = True

    def resumeProducing(self) -> None:
        self._is_paused = False
        while self._consumer is not None and not self._is_paused:
            self._on_progress()
            start, self._written = self._written, self._written + PIECE
            if start < self.length:
                self._consumer.write(self._content[start : self._written])
            else:
                self.stopProducing()
                self._done.callback(None)

    def stopProducing(self) -> None:
        self._consumer, self._content = None, b""
