"""Connecting, and connecting again."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from random import Random
from typing import Any, TypeVar

from twisted.application.internet import ClientService
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.error import ConnectingCancelledError
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.logger import Logger
from zope.interface import implementer

from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects import BY_PRODUCT, PRESUMED
from twisted_stream.amqp.dialects.generic import Dialect, Traits
from twisted_stream.amqp.errors import Redirected
from twisted_stream.amqp.probation import Probation
from twisted_stream.amqp.settings import Security, Server
from twisted_stream.errors import StreamError, Unavailable
from twisted_stream.plumbing.hosts import host_endpoint
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import Retrier
from twisted_stream.plumbing.tls import TlsEndpoint
from twisted_stream.plumbing.waiting import Latch, within

T = TypeVar("T")

CONNECT_TIMEOUT = 15
_NAMESPACE = "twisted_stream.amqp"


def _quiet_factory(build: Callable[[], Protocol]) -> Factory:
    factory: Factory = Factory.forProtocol(build)
    factory.noisy = False
    return factory


@implementer(IStreamClientEndpoint)
class Connector:
    """Keeps a connection open to one of the servers, for the work that needs one.

    It is its own ``ClientService``'s endpoint. That resets its backoff on connecting, so only an
    open AMQP connection counts as connected.
    """

    def __init__(
        self,
        servers: Sequence[Server],
        security: Security,
        heartbeat: float,
        endpoint: IStreamClientEndpoint | None,
        dialect: type[Dialect] | None,
        delay_queues: bool,
        container_id: str | None,
    ) -> None:
        self.counters: Counter[tuple[str, str]] = Counter()
        self.ready: Latch[None] = Latch()
        self.dialect: Dialect | None = None
        """That of the latest connection, which may have been lost."""
        self._servers = servers
        self._dials = 0
        self._security = security
        self._heartbeat = heartbeat
        self._endpoint = endpoint
        self._given_dialect = dialect
        self._delay_queues = delay_queues
        self._container_id = container_id
        self._connected: Latch[Dialect] = Latch()
        self._problem = "connecting"

    def bind(self, reactor: Any, random: Random) -> None:
        self.reactor = reactor
        self.retrier = Retrier(reactor, random)
        self.probation = Probation(reactor)
        self._random = random
        self._log = FaultLog(_NAMESPACE, reactor)
        self._client = ClientService(self, _quiet_factory(Protocol), self._redial_delay, reactor)

    def start(self) -> None:
        self._client.startService()

    async def stop(self) -> None:
        self.retrier.stop()
        if self._client.running:
            await self._client.stopService()
        self._problem = "stopped"

    def problem(self) -> str | None:
        if self.dialect is None or not self._connected.is_set:
            return self._problem
        error = self.dialect.connection.error
        return None if error is None else str(error)

    def run(self, step: Callable[[Dialect], Awaitable[T]], **how: Any) -> Deferred[T]:
        """Repeat ``step`` as ``Retrier.run`` does, each time first waiting for a connection."""

        async def attempt() -> T:
            return await step(await self.connected())

        return self.retrier.run(attempt, **how)

    def traits(self) -> Traits:
        """Those of the latest connection. A service publishes only once there has been one."""
        return (self.dialect or self._given_dialect or Dialect).traits

    def connected(self) -> Deferred[Dialect]:
        return self._connected.wait()

    def __repr__(self) -> str:
        return "the AMQP broker"

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        return Deferred.fromCoroutine(self._connect(protocolFactory))

    async def _connect(self, factory: Any) -> Any:
        server = self._servers[self._dials % len(self._servers)]
        self._dials += 1
        traits = (self._given_dialect or PRESUMED).traits
        connection = Connection(
            self.reactor,
            server,
            self._security.mechanism_for(server),
            self._container_id or f"twisted-stream-{self._random.getrandbits(64):016x}",
            self._heartbeat,
            traits.virtual_host_prefix,
            traits.silent_refusal,
        )
        try:
            opening = Deferred.fromCoroutine(self._open(connection))
            if not await within(self.reactor, CONNECT_TIMEOUT, opening):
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
        self.reactor.callLater(0, self._on_connected, connection, presence)
        return presence

    async def _open(self, connection: Connection) -> None:
        server = connection.server
        endpoint = self._endpoint or host_endpoint(self.reactor, server.host, server.port)
        if server.tls:
            endpoint = TlsEndpoint(self.reactor, self._security.tls_options(server), endpoint)
        await endpoint.connect(_quiet_factory(lambda: connection))
        await connection.opened.wait()
        traits = self._dialect_of(connection).traits
        connection.require(traits.least_version, traits.title, "this client")

    def _dialect_of(self, connection: Connection) -> type[Dialect]:
        product = str((connection.peer.remote_properties or {}).get("product"))
        return self._given_dialect or BY_PRODUCT.get(product, Dialect)

    def _redial_delay(self, failures: int) -> float:
        # Back off by rounds, so that a standby is tried at once.
        rounds = (failures - 1) // len(self._servers)
        return self.retrier.delay(max(1, self.probation.faults) + rounds)

    def _on_connected(self, connection: Connection, presence: IProtocol) -> None:
        self.dialect = self._dialect_of(connection)(connection, delay_queues=self._delay_queues)
        connection.closed.wait().addCallback(self._on_closed, connection)
        Logger(_NAMESPACE).info("connected to {server}", server=connection.server.authority)
        if self.ready.is_set:
            self.counters["reconnects", ""] += 1
        self.probation.connected()
        self._connected.set(self.dialect)
        self.ready.set(None)
        connection.closed.wait().addCallback(lambda _: presence.connectionLost(connectionDone))

    def _on_closed(self, _: None, connection: Connection) -> None:
        self._connected = Latch()
        self._problem = f"lost {connection.server.authority}: {connection.error}"
        if not self._client.running:
            return
        if suspect := self.probation.disconnected():
            self._problem += f", just after {suspect.label}"
            self._log.warn("{problem}; a message there may be the cause", problem=self._problem)
        else:
            self._log.warn("{problem}; reconnecting", problem=self._problem)

    def _on_failed(self, server: Server, error: StreamError) -> None:
        self._problem = f"cannot connect to {server.authority}: {error}"
        is_listed = isinstance(error, Redirected) and any(
            (each.host, each.port) == (error.host, error.port) for each in self._servers
        )
        if self.ready.is_set or is_listed or isinstance(error, Unavailable):
            self._log.warn("{problem}; trying again", problem=self._problem)
        else:
            self.ready.set(type(error)(self._problem))
