"""Connecting to a host by name, in a process that has no global reactor."""

from typing import Any

from twisted.internet.address import IPv4Address, IPv6Address
from twisted.internet.defer import Deferred, FailureGroup, race
from twisted.internet.endpoints import TCP4ClientEndpoint, TCP6ClientEndpoint
from twisted.internet.error import DNSLookupError
from twisted.internet.interfaces import (
    IProtocol,
    IProtocolFactory,
    IResolutionReceiver,
    IStreamClientEndpoint,
)
from twisted.internet.task import deferLater
from zope.interface import implementer

STAGGER = 0.3


@implementer(IStreamClientEndpoint)
class Dialler:
    """As ``HostnameEndpoint``, whose ``LoopingCall`` would install the global reactor."""

    def __init__(self, reactor: Any, host: str, port: int) -> None:
        self._reactor = reactor
        self._host = host
        self._port = port

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        return Deferred.fromCoroutine(self._connect(protocolFactory))

    async def _connect(self, factory: IProtocolFactory) -> IProtocol:
        found = _Addresses()
        self._reactor.nameResolver.resolveHostName(found, self._host, self._port)
        await found.complete
        if not found.addresses:
            raise DNSLookupError(f"no results for hostname lookup: {self._host}")
        attempts = [
            deferLater(self._reactor, STAGGER * turn, self._dial, address, factory)
            for turn, address in enumerate(found.addresses)
        ]
        try:
            winner: tuple[int, IProtocol] = await race(attempts)
        except FailureGroup as group:
            group.failures[-1].raiseException()
        return winner[1]

    def _dial(self, address: IPv4Address | IPv6Address, factory: IProtocolFactory) -> Any:
        kind: Any = TCP6ClientEndpoint if isinstance(address, IPv6Address) else TCP4ClientEndpoint
        return kind(self._reactor, address.host, address.port).connect(factory)


@implementer(IResolutionReceiver)
class _Addresses:
    def __init__(self) -> None:
        self.addresses: list[Any] = []
        self.complete: Deferred[None] = Deferred()

    def resolutionBegan(self, resolutionInProgress: object) -> None:
        pass

    def addressResolved(self, address: object) -> None:
        self.addresses.append(address)

    def resolutionComplete(self) -> None:
        self.complete.callback(None)
