"""POSTs over one persistent pool, each of which can be aborted at any stage."""

import os
import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from twisted.internet.defer import Deferred, DeferredList, succeed
from twisted.internet.endpoints import wrapClientTLS
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.internet.protocol import Protocol, connectionDone
from twisted.internet.ssl import OpenSSLDefaultPaths, optionsForClientTLS
from twisted.internet.task import deferLater
from twisted.python.failure import Failure
from twisted.web.client import HTTPConnectionPool, Request, ResponseDone  # type: ignore[attr-defined]
from twisted.web.http import PotentialDataLoss
from twisted.web.http_headers import Headers
from zope.interface import implementer

from twisted_stream.aws.proxies import TunnelEndpoint, proxy_for
from twisted_stream.plumbing.hosts import check_host, host_endpoint
from twisted_stream.plumbing.tls import read_trust_root

MAX_IDLE_CONNECTIONS = 1024
IDLE_TIMEOUT = 30
"""Short, since a NAT gateway or a load balancer forgets an idle connection without a word."""

_Way = tuple[IStreamClientEndpoint, bytes, Mapping[bytes, Sequence[bytes]]]
"""Where to connect, the request's target, and the headers that a proxy needs."""


class ResponseReader(Protocol):
    """Collects one request's response."""

    _response: Any = None
    _over = False

    def __init__(
        self, on_response: Callable[[Any, bytearray], None], on_failure: Callable[[str], None]
    ) -> None:
        self._on_response = on_response
        self._on_failure = on_failure
        self._chunks: list[bytes] = []

    def follow(self, request: Deferred[Any]) -> None:
        self._request = request
        request.addCallbacks(self._read_body, self._fail)

    def abort(self) -> None:
        """Close the socket. Neither callback is called after this."""
        if self._over:
            return
        self._over = True
        if self.transport is None:
            self._request.cancel()
        else:
            # Cancelling does nothing once the headers are in.
            self.transport.stopProducing()  # type: ignore[attr-defined]

    def dataReceived(self, data: bytes) -> None:
        self._chunks.append(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if reason.type is not ResponseDone and reason.type is not PotentialDataLoss:
            self._fail(reason)
        elif not self._over:
            self._over = True
            response, self._response = self._response, None
            body = bytearray().join(self._chunks)
            self._chunks.clear()
            self._on_response(response, body)

    def _read_body(self, response: Any) -> None:
        self._response = response
        response.deliverBody(self)

    def _fail(self, reason: Failure) -> None:
        if not self._over:
            self._over = True
            while causes := getattr(reason.value, "reasons", None):
                reason = causes[0]
            self._on_failure(f"{type(reason.value).__name__}: {reason.getErrorMessage()}")


class _SignedHeaders(Headers):
    """Sent exactly as they were signed, which also saves normalising each on every request."""

    def __init__(self, headers: Mapping[bytes, Sequence[bytes]]) -> None:
        self._headers = headers

    def getRawHeaders(self, name: Any, default: Any = None) -> Any:
        return self._headers.get(name.lower(), default)

    def getAllRawHeaders(self) -> Any:
        return self._headers.items()


class _Post(Request):
    """A body that is already in memory needs no producer, which would cost four Deferreds."""

    def __init__(self, path: bytes, headers: Mapping[bytes, Sequence[bytes]], body: bytes) -> None:
        signed = _SignedHeaders(headers)
        super().__init__(b"POST", path, signed, None, persistent=True)  # type: ignore[no-untyped-call]
        self._body = body

    def writeTo(self, transport: Any) -> Deferred[None]:
        length = b"Content-Length: %d\r\n" % len(self._body)
        self._writeHeaders(transport, length)  # type: ignore[no-untyped-call]
        transport.write(self._body)
        return succeed(None)


class Transport:
    """Reaches ``urls``, through ``via`` if that is given, or else the environment's proxy.

    It asks Twisted's pool for a connection as ``Agent`` does. ``Agent`` would also parse the
    URL anew for each request, which is a tenth of what a request costs.
    """

    def __init__(
        self,
        reactor: Any,
        urls: Iterable[str],
        ca_file: str | None,
        via: IStreamClientEndpoint | None,
    ) -> None:
        self._reactor = reactor
        self._connections: WeakSet[Any] = WeakSet()
        self._ca_file = ca_file
        self._ways = {url.encode(): self._way_to(url, via) for url in set(urls)}
        self._pool = HTTPConnectionPool(reactor)
        self._pool.maxPersistentPerHost = MAX_IDLE_CONNECTIONS
        self._pool.cachedConnectionTimeout = IDLE_TIMEOUT
        self._pool.retryAutomatically = False

    def post(
        self,
        url: bytes,
        headers: Mapping[bytes, Sequence[bytes]],
        body: bytes,
        reader: ResponseReader,
    ) -> None:
        endpoint, target, for_proxy = self._ways[url]
        request = _Post(target, {**headers, **for_proxy} if for_proxy else headers, body)
        reader.follow(self._pool.getConnection(url, endpoint).addCallback(_send, request))

    def close(self) -> Deferred[Any]:
        """Fires once every socket is closed, whatever the other end does."""
        if all(connection.state == "CONNECTION_LOST" for connection in self._connections):
            return self._abort_all()
        # This may be inside a connection's own connectionLost, where its abort() would never fire.
        return deferLater(self._reactor, 0, self._abort_all)

    def _way_to(self, url: str, via: IStreamClientEndpoint | None) -> _Way:
        parts = urlsplit(url)
        host, secure = parts.hostname or "", parts.scheme == "https"
        port, target = parts.port or (443 if secure else 80), parts.path or "/"
        proxy = None if via else proxy_for(url)
        if secure or not (via or proxy):
            check_host(host, "endpoint_url, AWS_ENDPOINT_URL or the AWS profile")
        if proxy is None:
            endpoint = via or host_endpoint(self._reactor, host, port)
        else:
            endpoint = host_endpoint(self._reactor, proxy.host, proxy.port)
            endpoint = self._with_tls(endpoint, proxy.host) if proxy.secure else endpoint
            if secure:
                endpoint = TunnelEndpoint(endpoint, proxy, host, port)
            else:
                target = f"http://{parts.netloc}{target}"
        endpoint = self._with_tls(endpoint, host) if secure else endpoint
        for_proxy = proxy.headers if proxy and not secure else {}
        return _RecordingEndpoint(endpoint, self._connections), target.encode(), for_proxy

    def _with_tls(self, endpoint: IStreamClientEndpoint, host: str) -> IStreamClientEndpoint:
        if self._ca_file:
            trust = read_trust_root(self._ca_file, "ca_file or AWS_CA_BUNDLE")
        else:
            trust = _SystemOrBundle()
        return wrapClientTLS(optionsForClientTLS(host, trust), endpoint)

    def _abort_all(self) -> Deferred[Any]:
        closed = [self._pool.closeCachedConnections()]
        for connection in list(self._connections):
            if connection.state != "CONNECTION_LOST":
                closed.append(connection.abort())
                connection.transport.abortConnection()
        return DeferredList(closed)


class _SystemOrBundle(OpenSSLDefaultPaths):
    """The system's authorities, and where it has none, as in a bare container, botocore's."""

    def _addCACertsToContext(self, context: Any) -> None:
        super()._addCACertsToContext(context)  # type: ignore[no-untyped-call]
        system = ssl.get_default_verify_paths()
        if not (system.cafile or (system.capath and os.listdir(system.capath))):
            from botocore.httpsession import get_cert_path

            context.load_verify_locations(get_cert_path(True))


def _send(connection: Any, request: Any) -> Any:
    return connection.request(request)


@implementer(IStreamClientEndpoint)
class _RecordingEndpoint:
    """Notes each connection: the pool knows only the idle ones, and closes those politely."""

    def __init__(self, endpoint: IStreamClientEndpoint, connections: WeakSet[Any]) -> None:
        self._endpoint = endpoint
        self._connections = connections

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        protocolFactory.noisy = False  # type: ignore[attr-defined]
        return self._endpoint.connect(protocolFactory).addCallback(self._note)

    def _note(self, connection: IProtocol) -> IProtocol:
        self._connections.add(connection)
        return connection
