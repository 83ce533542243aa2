"""Reaching a URL through the proxy that the environment names."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectError
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.internet.protocol import Factory, connectionDone
from twisted.protocols.basic import LineReceiver
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.hosts import check_host
from twisted_stream.plumbing.waiting import Latch


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    secure: bool
    headers: dict[bytes, list[bytes]] = field(repr=False)
    """What the proxy itself needs of a request."""


def proxy_for(url: str) -> Proxy | None:
    """By the standard library's reading of ``HTTPS_PROXY`` and the rest, which botocore uses."""
    target = urlsplit(url)
    setting = getproxies().get(target.scheme)
    if not setting or proxy_bypass(target.netloc):
        return None
    option = f"{target.scheme.upper()}_PROXY"
    try:
        parts = urlsplit(setting if "://" in setting else "http://" + setting)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        port = 0
    if not (port and parts.scheme in ("http", "https") and parts.hostname):
        # Not quoted: it may hold a password.
        raise ConfigError(f"{option} must be like http://host:3128 or http://user:password@host")
    check_host(parts.hostname, option)
    headers = {}
    if parts.username is not None:
        secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers[b"proxy-authorization"] = [b"Basic " + b64encode(secret.encode())]
    return Proxy(parts.hostname, port, parts.scheme == "https", headers)


@implementer(IStreamClientEndpoint)
class TunnelEndpoint:
    """Connects to a host by asking a proxy, which ``way`` reaches. Twisted has no CONNECT."""

    def __init__(self, way: IStreamClientEndpoint, proxy: Proxy, host: str, port: int) -> None:
        self._way = way
        authority = (f"[{host}]:{port}" if ":" in host else f"{host}:{port}").encode()
        lines = [b"CONNECT %b HTTP/1.1" % authority, b"host: " + authority]
        lines += [b"%b: %b" % (name, value) for name, [value] in proxy.headers.items()]
        self._request = b"\r\n".join([*lines, b"", b""])

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        return Deferred.fromCoroutine(self._connect(protocolFactory))

    async def _connect(self, factory: Any) -> Any:
        tunnels = Factory.forProtocol(_Tunnel)
        tunnels.noisy = False
        tunnel: Any = await self._way.connect(tunnels)
        tunnel.transport.write(self._request)
        try:
            await tunnel.opened.wait()
        except Exception:
            tunnel.transport.abortConnection()
            raise
        tunnel.inner = factory.buildProtocol(tunnel.transport.getPeer())
        tunnel.inner.makeConnection(tunnel.transport)
        return tunnel.inner


class _Tunnel(LineReceiver):
    """Reads the proxy's answer, then passes everything to ``inner``."""

    inner: Any = None
    _status = b""

    def __init__(self) -> None:
        self.opened: Latch[None] = Latch()

    def lineReceived(self, line: bytes) -> None:
        self._status = self._status or line.partition(b" ")[2][:3] or b"?"
        if not self._status.startswith(b"2"):
            self.opened.set(ConnectError(string=f"the proxy answered {self._status!r}"))
        elif not line:
            self.setRawMode()  # type: ignore[no-untyped-call]
            self.opened.set(None)

    def rawDataReceived(self, data: bytes) -> None:
        self.inner.dataReceived(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if self.inner is not None:
            self.inner.connectionLost(reason)
        self.opened.set(ConnectError(string="the proxy closed the connection"))
