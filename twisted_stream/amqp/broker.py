"""The broker that serves ``AmqpAddress``."""

import os
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IStreamClientEndpoint
from zope.interface import implementer

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connector import Connector
from twisted_stream.amqp.dialects import DIALECTS
from twisted_stream.amqp.encoder import Encoder
from twisted_stream.amqp.reply_queue import ReplyQueue, known_id, reply_address
from twisted_stream.amqp.sender import AmqpSender
from twisted_stream.amqp.sender_pool import SenderPool
from twisted_stream.amqp.settings import Security, Server
from twisted_stream.amqp.subscription import AmqpSubscription
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, IRecipient, IReplyingBroker, ISender, ISubscription
from twisted_stream.message import Message
from twisted_stream.plumbing.hosts import check_host
from twisted_stream.plumbing.values import Duration, seconds

Path = str | os.PathLike[str]


@implementer(IReplyingBroker)
class AmqpBroker(Service):
    """One connection to an AMQP 1.0 broker, restored whenever it is lost.

    Several URLs are tried in turn. The SASL ``mechanism`` is by default PLAIN with a username,
    EXTERNAL with only a client certificate, and otherwise ANONYMOUS. A broker that is silent
    for twice ``heartbeat`` is lost. ``dialect`` is "rabbitmq", "artemis", "classic" or "generic",
    in place of what the broker says. ``delay_queues`` lets the client declare the queues that
    keep a delay on RabbitMQ. ``container_id`` names the connection in the broker's console.
    ``endpoint`` connects in place of the URL's host and port.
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
        dialect: str | None = None,
        delay_queues: bool = True,
        container_id: str | None = None,
        endpoint: IStreamClientEndpoint | None = None,
    ) -> None:
        urls = [url] if isinstance(url, str) else url
        if not urls:
            raise ConfigError("url must name at least one server")
        self._servers = [Server.parse(each, username, password, virtual_host) for each in urls]
        files = [os.fspath(file) if file else None for file in (ca_file, cert_file, key_file)]
        security = Security(mechanism and mechanism.upper(), *files)
        for server in self._servers:
            security.check(server)
            if endpoint is None or server.tls:
                check_host(server.host, "url")
        if dialect not in (None, *DIALECTS):
            raise ConfigError(f"dialect must be one of {', '.join(DIALECTS)}")
        if container_id is not None and not (
            isinstance(container_id, str)
            and container_id.isprintable()
            and 0 < len(container_id) <= 100
        ):
            raise ConfigError("container_id must be 1 to 100 printable characters")
        beat, given = seconds("heartbeat", heartbeat), DIALECTS.get(dialect or "")
        self._connector = Connector(
            self._servers, security, beat, endpoint, given, delay_queues, container_id
        )
        self.counters = self._connector.counters
        self._reply_queue: ReplyQueue | None = None

    def bind(self, reactor: Any, random: Random) -> None:
        self._random = random
        self._connector.bind(reactor, random)
        self._senders = SenderPool(
            self._connector, Encoder(reactor, random, self._connector.traits)
        )

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        self._connector.start()

    def stopService(self) -> Deferred[None]:
        super().stopService()  # type: ignore[no-untyped-call]
        self._senders.close()
        return Deferred.fromCoroutine(self._connector.stop())

    def ready(self) -> Deferred[None]:
        return self._connector.ready.wait()

    def problem(self) -> str | None:
        return self._connector.problem() or self._senders.problem()

    def describe(self) -> dict[str, str]:
        server = self._servers[0]
        described = {"host": server.authority, "protocol": "amqp1", "protocolVersion": "1.0"}
        return described | ({"pathname": f"/{server.virtual_host}"} if server.virtual_host else {})

    def queue(self, name: str) -> Address:
        return AmqpAddress.queue(name)

    def subscribe(self, source: Address, consumer: IRecipient) -> ISubscription:
        assert isinstance(source, AmqpAddress)
        return AmqpSubscription(self._connector, source, consumer, self._random)

    def sender(self, destination: Address) -> ISender:
        assert isinstance(destination, AmqpAddress)
        return self._senders.get(destination, AmqpSender)

    def reply_queue(self, on_reply: Callable[[Message], None]) -> Deferred[str]:
        self._reply_queue = self._reply_queue or ReplyQueue(self._connector, on_reply)
        return self._reply_queue.address()

    def reply_address(self, reply_to: str, request: Message) -> Address:
        return reply_address(reply_to, request)

    def known_id(self, request: Message) -> Any:
        return known_id(request)

    def check_topic(self, address: AmqpAddress) -> Deferred[None]:
        """Fails if subscribing would, for want of a feature. Declares and attaches nothing."""
        return self._connector.run(lambda dialect: dialect.inspect_topic(address.existing()))
