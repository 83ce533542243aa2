"""A small web server for probes and scrapes: it logs no requests, and stops at once."""

from collections.abc import Callable
from typing import Any

from twisted.application.service import Service
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IListeningPort
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure
from twisted.web.http import HTTPChannel
from twisted.web.resource import Resource
from twisted.web.server import Request, Site

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.waiting import Latch

IDLE_TIMEOUT = 120


class HttpServer(Service):
    """Listens while it runs, and drops its connections when it stops."""

    port: IListeningPort | None = None
    """While listening. ``port.getHost()`` tells what ``tcp:0`` has picked."""

    def __init__(
        self, reactor: Any, listen: str, root: Resource, on_error: Callable[[Exception], None]
    ) -> None:
        try:
            self._endpoint = serverFromString(reactor, listen)
        except Exception as error:
            # Each kind of endpoint has its own parser, with errors of its own.
            raise ConfigError(
                f"http: listen={listen!r} is not a usable server endpoint ({printable(error)}); "
                'write it like "tcp:8080" or "tcp:8080:interface=127.0.0.1"'
            ) from None
        self._listen = listen
        self._on_error = on_error
        self._site = _Site(root, reactor)

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        self._listening = maybeDeferred(self._endpoint.listen, self._site)
        self._listening.addCallbacks(self._listens, self._cannot_listen)

    def stopService(self) -> Deferred[None]:
        super().stopService()  # type: ignore[no-untyped-call]
        self._listening.cancel()
        return Deferred.fromCoroutine(self._close())

    def _listens(self, port: IListeningPort) -> None:
        self.port = port

    def _cannot_listen(self, failure: Failure) -> None:
        if self.running:
            error = failure.value
            cause = error.socketError if isinstance(error, CannotListenError) else error
            self._on_error(
                ConfigError(
                    f"http: cannot listen on {self._listen!r} ({printable(cause)}); "
                    "free the address or choose another"
                )
            )

    async def _close(self) -> None:
        port, self.port = self.port, None
        if port is not None:
            await maybeDeferred(port.stopListening)
        for closed in [channel.abort() for channel in list(self._site.channels)]:
            await closed


class _Request(Request):
    def handleContentChunk(self, data: bytes) -> None:
        """No page reads a body, and Twisted would spool one of any size to disk."""


class _Channel(HTTPChannel):
    """A connection that the site can abort, and wait for."""

    site: "_Site"
    transport: Any

    def connectionMade(self) -> None:
        super().connectionMade()  # type: ignore[no-untyped-call]
        self._closed: Latch[None] = Latch()
        self.site.channels.add(self)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        super().connectionLost(reason)  # type: ignore[no-untyped-call]
        self.site.channels.discard(self)
        self._closed.set(None)

    def timeoutConnection(self) -> None:
        # Twisted would log each scraper's idle connection.
        self.abort()

    def abort(self) -> Deferred[None]:
        self.transport.abortConnection()
        return self._closed.wait()


class _Site(Site):
    """A site that knows its open connections, and logs no request."""

    protocol = _Channel  # type: ignore[assignment]
    noisy = False

    def __init__(self, root: Resource, reactor: Any) -> None:
        super().__init__(root, _Request, reactor=reactor)  # type: ignore[no-untyped-call]
        self.timeOut = IDLE_TIMEOUT
        self.channels: set[_Channel] = set()

    def logPrefix(self) -> str:
        return "HTTP status"

    def acceptableProtocols(self) -> list[bytes]:
        return [b"http/1.1"]

    def log(self, request: object) -> None:
        """Probes come every few seconds, and would bury the log."""
