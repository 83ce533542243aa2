"""The real brokers, wired through memory to a server in the same process."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.python.components import proxyForInterface
from zope.interface import implementer

from twisted_stream.amqp.broker import AmqpBroker
from twisted_stream.aws.address import SqsQueue
from twisted_stream.aws.broker import SqsBroker
from twisted_stream.embedded.amqp import AmqpServer
from twisted_stream.embedded.aws import Account
from twisted_stream.embedded.memory import MemoryEndpoint
from twisted_stream.interfaces import Address, IRecipient, ISubscription
from twisted_stream.plumbing.waiting import Timer


@implementer(IStreamClientEndpoint)
class _Wiring:
    """An endpoint for a server that can be built only once the reactor is known."""

    memory: MemoryEndpoint

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        return self.memory.connect(protocolFactory)

    def close(self, _: object) -> Deferred[None]:
        return Deferred.fromCoroutine(self.memory.close())


class EmbeddedAmqpBroker(AmqpBroker):
    """An AMQP broker in memory. Brokers given one ``server`` share its queues."""

    server: AmqpServer
    endpoint: MemoryEndpoint

    def __init__(self, server: AmqpServer | None = None) -> None:
        self._wiring = _Wiring()
        super().__init__("amqp://embedded", heartbeat=0, endpoint=self._wiring)
        self._given = server

    def bind(self, reactor: Any, random: Random) -> None:
        self.server = self._given or AmqpServer(reactor)
        self.endpoint = self._wiring.memory = MemoryEndpoint(self.server, reactor)
        super().bind(reactor, random)

    def stopService(self) -> Deferred[None]:
        stopped = super().stopService().addCallback(self._wiring.close)
        return stopped if self._given else stopped.addCallback(lambda _: self.server.close())

    def dispose(self) -> None:
        """End at once, on a clock that has stopped. Proton frees nothing until it is told."""
        self.running = False
        self.endpoint.hang_up("server")
        self.endpoint.hang_up("client")


class EmbeddedSqsBroker(SqsBroker):
    """SQS and SNS in memory. Brokers given one ``account`` share its queues and topics."""

    account: Account
    endpoint: MemoryEndpoint

    def __init__(
        self,
        account: Account | None = None,
        *,
        region: str = "us-east-1",
        payload_bucket: str | Sequence[str] | None = None,
    ) -> None:
        self._wiring = _Wiring()
        self._given = account
        self._region = account.region if account else region
        super().__init__(
            region=self._region,
            endpoint_url="http://embedded",
            access_key_id="embedded",
            secret_access_key="embedded",
            endpoint=self._wiring,
            payload_bucket=payload_bucket,
        )

    def bind(self, reactor: Any, random: Random) -> None:
        self.account = self._given or Account(reactor, self._region)
        self.endpoint = self._wiring.memory = MemoryEndpoint(self.account.site(), reactor)
        super().bind(reactor, random)

    def stopService(self) -> Deferred[None]:
        return super().stopService().addCallback(self._wiring.close)

    def subscribe(self, source: Address, consumer: IRecipient) -> ISubscription:
        assert isinstance(source, SqsQueue)
        end_polls = partial(self.account.end_polls, source.location.short_name)
        return _QuickToDrain(super().subscribe(source, consumer), self.client.reactor, end_polls)


class _QuickToDrain(proxyForInterface(ISubscription)):  # type: ignore[misc]
    """Has the account answer a subscription's open polls at a stop, which AWS takes 20 s to do."""

    def __init__(
        self, original: ISubscription, reactor: Any, end_polls: Callable[[], None]
    ) -> None:
        self.original = original
        self._reactor = reactor
        self._end_polls = end_polls

    def drain(self) -> Deferred[None]:
        def end_polls() -> None:
            self._end_polls()
            # A poll may still be on its way to the account.
            again.ensure(0.001)

        again = Timer(self._reactor, end_polls)
        again.ensure(0)
        return self.original.drain().addCallback(lambda _: again.cancel())
