"""POSTs over one pool of connections, each of which can be aborted at any stage."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.internet.protocol import Factory
from twisted.python.failure import Failure

from twisted_stream.aws.http import Asker, HttpConnection
from twisted_stream.aws.ways import Way, way_to
from twisted_stream.plumbing.waiting import Timer

IDLE_TIMEOUT = 30
"""Short, since a NAT gateway or a load balancer forgets an idle connection without a word."""


class Pool:
    """The connections to one URL. The latest idle one is used next, so that the rest can close."""

    def __init__(self, reactor: Any, endpoint: IStreamClientEndpoint, start: bytes) -> None:
        self._now = reactor.seconds
        self._endpoint = endpoint
        self._start = start
        self._factory: Factory = Factory.forProtocol(self._new_connection)
        self._factory.noisy = False
        self._open: set[HttpConnection] = set()
        self._idle: dict[HttpConnection, None] = {}
        self._connecting: dict[Asker, Deferred[Any]] = {}
        self._expiry = Timer(reactor, self._close_stale)

    def post(self, head: bytes, body: bytes, asker: Asker) -> None:
        """``head`` is whole header lines."""
        request = b"%b%bcontent-length: %d\r\n\r\n%b" % (self._start, head, len(body), body)
        if self._idle:
            self._idle.popitem()[0].ask(request, asker)
        else:
            connecting: Deferred[Any] = self._endpoint.connect(self._factory)
            self._connecting[asker] = connecting
            connecting.addBoth(self._connected, request, asker)

    def abort(self, asker: Asker) -> None:
        """Close the socket that carries its request, if any. It is told nothing more."""
        if (connecting := self._connecting.pop(asker, None)) is not None:
            connecting.cancel()
        elif asker.connection is not None and asker.connection.asker is asker:
            asker.connection.abort()

    def close(self) -> Deferred[Any]:
        """Fires once every socket is closed, whatever the other end does."""
        for asker in list(self._connecting):
            self.abort(asker)
        closing = [connection.closed.wait() for connection in self._open]
        for connection in list(self._open):
            connection.abort()
        self._expiry.cancel()
        return DeferredList(closing)

    def _new_connection(self) -> HttpConnection:
        return HttpConnection(self._keep, self._forget)

    def _connected(self, result: HttpConnection | Failure, request: bytes, asker: Asker) -> None:
        is_wanted = self._connecting.pop(asker, None) is not None
        if isinstance(result, Failure):
            if is_wanted:
                asker.disconnected(f"{type(result.value).__name__}: {result.getErrorMessage()}")
            return
        self._open.add(result)
        result.closed.wait().addCallback(lambda _: self._open.discard(result))
        if not is_wanted:
            result.abort()
        elif result.closed.is_set:
            asker.disconnected("the connection was closed at once")
        else:
            result.ask(request, asker)

    def _keep(self, connection: HttpConnection) -> None:
        connection.idle_since = self._now()
        self._idle[connection] = None
        self._expiry.ensure(IDLE_TIMEOUT)

    def _forget(self, connection: HttpConnection) -> None:
        self._idle.pop(connection, None)

    def _close_stale(self) -> None:
        for connection in list(self._idle):
            left = connection.idle_since + IDLE_TIMEOUT - self._now()
            if left > 1:
                self._expiry.ensure(min(left, IDLE_TIMEOUT))
                return
            connection.abort()


class Transport:
    """Reaches ``urls``, through ``via`` if that is given, or else the environment's proxy."""

    def __init__(
        self,
        reactor: Any,
        urls: Iterable[str],
        ca_file: str | None,
        via: IStreamClientEndpoint | None,
    ) -> None:
        self.pools = {
            url: _pool(reactor, url, way_to(reactor, url, ca_file, via)) for url in set(urls)
        }

    def close(self) -> Deferred[Any]:
        return DeferredList([pool.close() for pool in self.pools.values()])


def _pool(reactor: Any, url: str, way: Way) -> Pool:
    parts = urlsplit(url)
    target = parts.path or "/"
    if way.is_forwarded:
        target = f"http://{parts.netloc}{target}"
    start = b"POST %b HTTP/1.1\r\n%b" % (target.encode(), header_lines(way.headers))
    return Pool(reactor, way.endpoint, start)


def header_lines(headers: Mapping[bytes, Sequence[bytes]]) -> bytes:
    return b"".join([b"%b: %b\r\n" % (name, value) for name, [value] in headers.items()])
