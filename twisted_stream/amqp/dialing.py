"""Connecting, as an endpoint that ``ClientService`` can retry."""

from collections.abc import Callable, Sequence
from itertools import cycle
from random import Random
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.endpoints import HostnameEndpoint, wrapClientTLS
from twisted.internet.error import ConnectingCancelledError
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.internet.protocol import Factory, Protocol, connectionDone
from zope.interface import implementer

from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.settings import Security, Server
from twisted_stream.errors import StreamError, Unavailable
from twisted_stream.plumbing.waiting import within

CONNECT_TIMEOUT = 15


def quiet_factory(build: Callable[[], Protocol]) -> Factory:
    factory: Factory = Factory.forProtocol(build)
    factory.noisy = False
    return factory


@implementer(IStreamClientEndpoint)
class Dialer:
    """Tries the next server in turn. Only an open AMQP connection counts as connected.

    ``ClientService`` resets its backoff on connecting, so the handshake has to happen in here.
    """

    def __init__(
        self,
        reactor: Any,
        random: Random,
        servers: Sequence[Server],
        security: Security,
        heartbeat: float,
        endpoint: IStreamClientEndpoint | None,
        on_connected: Callable[[Connection], None],
        on_failed: Callable[[Server, StreamError], None],
    ) -> None:
        self._reactor = reactor
        self._random = random
        self._servers = cycle(servers)
        self._security = security
        self._heartbeat = heartbeat
        self._endpoint = endpoint
        self._on_connected = on_connected
        self._on_failed = on_failed

    def __repr__(self) -> str:
        return "the AMQP broker"

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        return Deferred.fromCoroutine(self._connect(protocolFactory))

    async def _connect(self, factory: Any) -> Any:
        server = next(self._servers)
        connection = Connection(
            self._reactor,
            server,
            self._security.mechanism_for(server),
            f"twisted-stream-{self._random.getrandbits(64):016x}",
            self._heartbeat,
        )
        try:
            opening = Deferred.fromCoroutine(self._open(connection))
            if not await within(self._reactor, CONNECT_TIMEOUT, opening):
                raise Unavailable(f"no answer within {CONNECT_TIMEOUT} s")
        except Exception as error:
            if connection.transport is not None:
                await connection.abort(Unavailable("the handshake failed"))
            if not isinstance(error, CancelledError | ConnectingCancelledError):
                known = error if isinstance(error, StreamError) else Unavailable(str(error))
                self._on_failed(server, known)
            raise
        # ClientService gets a stand-in, and takes the connection for its transport to close.
        presence: Any = factory.buildProtocol(connection.transport.getPeer())
        presence.makeConnection(connection)
        # Not before ClientService has it: what waits for a connection may stop that service.
        self._reactor.callLater(0, self._announce, connection, presence)
        return presence

    def _announce(self, connection: Connection, presence: IProtocol) -> None:
        self._on_connected(connection)
        connection.closed.wait().addCallback(lambda _: presence.connectionLost(connectionDone))

    async def _open(self, connection: Connection) -> None:
        server = connection.server
        endpoint = self._endpoint or HostnameEndpoint(self._reactor, server.host, server.port)
        if server.tls:
            endpoint = wrapClientTLS(self._security.tls_options(server), endpoint)
        await endpoint.connect(quiet_factory(lambda: connection))
        await connection.opened.wait()
