"""The broker that serves ``AmqpAddress``."""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from random import Random
from typing import Any, TypeVar

from twisted.application.internet import ClientService
from twisted.application.service import Service
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.internet.protocol import Protocol
from twisted.logger import Logger
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects import Dialect, dialect_of
from twisted_stream.amqp.dialing import Dialer, quiet_factory
from twisted_stream.amqp.encoding import Encoder
from twisted_stream.amqp.reply_queue import ReplyQueue
from twisted_stream.amqp.sender import Senders
from twisted_stream.amqp.settings import Security, Server
from twisted_stream.amqp.subscription import AmqpSubscription
from twisted_stream.errors import ConfigError, ServiceStopped, StreamError, Unavailable
from twisted_stream.interfaces import Address, IRecipient, IReplyingBroker, ISender, ISubscription
from twisted_stream.message import Message
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import RECOVERY, Retrier
from twisted_stream.plumbing.values import Duration, seconds
from twisted_stream.plumbing.waiting import Latch

T = TypeVar("T")
Path = str | os.PathLike[str]

_NAMESPACE = "twisted_stream.amqp"


@implementer(IReplyingBroker)
class AmqpBroker(Service):
    """One connection to an AMQP 1.0 broker, restored whenever it is lost.

    Several URLs are tried in turn. The SASL ``mechanism`` is by default PLAIN with a username,
    EXTERNAL with only a client certificate, and otherwise ANONYMOUS. A broker that is silent for
    twice ``heartbeat`` counts as lost. ``endpoint`` connects in place of the URL's host and port.
    """

    kind = "amqp"

    def __init__(
        self,
        url: str | Sequence[str] = "amqp://localhost",
        *,
        username: str | None = None,
        password: str | None = None,
        virtual_host: str | None = None,
        mechanism: str | None = None,
        ca_file: Path | None = None,
        cert_file: Path | None = None,
        key_file: Path | None = None,
        heartbeat: Duration = 30,
        endpoint: IStreamClientEndpoint | None = None,
    ) -> None:
        urls = [url] if isinstance(url, str) else url
        if not urls:
            raise ConfigError("url must name at least one server")
        self._servers = [Server.parse(each, username, password, virtual_host) for each in urls]
        files = [os.fspath(file) if file else None for file in (ca_file, cert_file, key_file)]
        self._security = Security(mechanism and mechanism.upper(), *files)
        for server in self._servers:
            self._security.check(server)
        self._heartbeat = seconds("heartbeat", heartbeat)
        self._endpoint = endpoint
        self.counters: Counter[tuple[str, str]] = Counter()
        self.delays = True
        self._dialect: Dialect | None = None
        self._connected: Latch[Dialect] = Latch()
        self._ready: Latch[None] = Latch()
        self._problem = "connecting"
        self._senders = Senders(self)
        self._reply_queue: ReplyQueue | None = None

    def bind(self, reactor: Any, random: Random) -> None:
        self.reactor = reactor
        self.random = random
        self.retrier = Retrier(reactor, random)
        self.encoder = Encoder(reactor, random)
        self._log = FaultLog(_NAMESPACE, reactor)
        dialer = Dialer(
            reactor,
            random,
            self._servers,
            self._security,
            self._heartbeat,
            self._endpoint,
            self._on_connected,
            self._on_failed,
        )
        self._client = ClientService(dialer, quiet_factory(Protocol), self._redial_delay, reactor)

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        self._client.startService()

    def stopService(self) -> Deferred[None]:
        return Deferred.fromCoroutine(self._stop())

    def ready(self) -> Deferred[None]:
        return self._ready.wait()

    def problem(self) -> str | None:
        if self._dialect is None:
            return self._problem
        error = self._dialect.connection.error
        return None if error is None else str(error)

    def describe(self) -> dict[str, str]:
        server = self._servers[0]
        described = {"host": server.authority, "protocol": "amqp1", "protocolVersion": "1.0"}
        return described | ({"pathname": f"/{server.virtual_host}"} if server.virtual_host else {})

    def queue(self, name: str) -> Address:
        return AmqpAddress.queue(name)

    def subscribe(self, source: Address, consumer: IRecipient) -> ISubscription:
        assert isinstance(source, AmqpAddress)
        return AmqpSubscription(self, source, consumer)

    def sender(self, destination: Address) -> ISender:
        assert isinstance(destination, AmqpAddress)
        return self._senders.get(destination)

    def reply_queue(self, on_reply: Callable[[Message], None]) -> Deferred[str]:
        self._reply_queue = self._reply_queue or ReplyQueue(self, on_reply)
        return self._reply_queue.address()

    def reply_address(self, reply_to: str) -> Address:
        return AmqpAddress.raw(reply_to)

    def check_topic(self, address: AmqpAddress) -> Deferred[None]:
        """Fails if subscribing would, for want of a feature. Declares and attaches nothing."""
        return self._connected.wait().addCallback(lambda dialect: dialect.check_topic(address))

    def on_connection(self, step: Callable[[Dialect], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
        """``step`` as an attempt for ``retrier``, which first waits for a connection."""

        async def attempt() -> T:
            return await step(await self._connected.wait())

        return attempt

    def unless_cancelled(self, failure: Failure) -> None:
        if not failure.check(CancelledError, ServiceStopped):
            self._log.error("reattaching failed for good", failure)

    async def _stop(self) -> None:
        super().stopService()  # type: ignore[no-untyped-call]
        self._senders.close()
        self.retrier.stop()
        if self._client.running:
            await self._client.stopService()
        self._problem = "stopped"

    def _redial_delay(self, failures: int) -> float:
        # Back off by rounds, so that a standby is tried at once.
        return RECOVERY(1 + (failures - 1) // len(self._servers), self.random.random())

    def _on_connected(self, connection: Connection) -> None:
        self._dialect = dialect = dialect_of(connection)
        self.delays = dialect.delays
        connection.closed.wait().addCallback(self._on_closed, connection)
        Logger(_NAMESPACE).info("connected to {server}", server=connection.server.authority)
        if self._ready.is_set:
            self.counters["reconnects", ""] += 1
        self._connected.set(dialect)
        self._ready.set(None)

    def _on_closed(self, _: None, connection: Connection) -> None:
        self._dialect = None
        self._connected = Latch()
        self._problem = f"lost {connection.server.authority}: {connection.error}"
        if self.running:
            self._log.warn("{problem}; reconnecting", problem=self._problem)

    def _on_failed(self, server: Server, error: StreamError) -> None:
        self._problem = f"cannot connect to {server.authority}: {error}"
        if self._ready.is_set or isinstance(error, Unavailable):
            self._log.warn("{problem}; trying again", problem=self._problem)
        else:
            self._ready.set(type(error)(self._problem))
