"""Connections through memory: a client endpoint that needs no socket, only a clock."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import cycle
from typing import Literal

from twisted.internet import defer, error
from twisted.internet.address import IPv4Address
from twisted.internet.interfaces import (
    IConsumer,
    IProducer,
    IProtocol,
    IProtocolFactory,
    IPushProducer,
    IReactorTime,
    IStreamClientEndpoint,
    ITransport,
)
from twisted.internet.task import deferLater
from twisted.logger import Logger
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.plumbing.waiting import Timer

_log = Logger()
_SERVER_ADDRESS = IPv4Address("TCP", "127.0.0.1", 1)
_PAUSE_PRODUCER_ABOVE = 64 * 1024


@implementer(IStreamClientEndpoint)
class MemoryEndpoint:
    """Joins each client protocol to a new protocol from `server_factory`.

    Bytes and disconnections arrive on a later turn of `clock`, so `Clock.advance(0)` runs a
    whole exchange. While `refuse` is true, `connect` fails with `ConnectionRefusedError`.
    """

    def __init__(self, server_factory: IProtocolFactory, clock: IReactorTime) -> None:
        self.refuse = False
        self._server_factory = server_factory
        self._clock = clock
        self._open: dict[_Transport, None] = {}
        self._client_ports = cycle(range(49152, 65536))

    def connect(self, protocolFactory: IProtocolFactory) -> defer.Deferred[IProtocol]:
        """Return a Deferred that has already fired, with the connected protocol or a failure."""
        return defer.execute(self._join, protocolFactory)

    def cut(self) -> None:
        """Drop every open connection as a crash would, discarding undelivered bytes."""
        for transport in self._open:
            transport.break_off(error.ConnectionLost())

    def hang_up(self, side: Literal["client", "server"]) -> None:
        """Tell one side at once that its connections are lost, for when the clock has stopped."""
        for transport in list(self._open):
            if (transport.getHost() is _SERVER_ADDRESS) == (side == "server"):
                transport.finish(error.ConnectionLost())

    async def close(self) -> None:
        """Cut what is still open, and wait until both sides have been told."""
        self.cut()
        while self._open:
            await deferLater(self._clock, 0)

    def _join(self, client_factory: IProtocolFactory) -> IProtocol:
        address = IPv4Address("TCP", "127.0.0.1", next(self._client_ports))
        server = None if self.refuse else self._server_factory.buildProtocol(address)
        if server is None:
            raise error.ConnectionRefusedError()
        client = client_factory.buildProtocol(_SERVER_ADDRESS)
        if client is None:
            raise error.NoProtocol()
        near = _Transport(client, address, self._clock, self._open)
        far = _Transport(server, _SERVER_ADDRESS, self._clock, self._open)
        near.peer, far.peer = far, near
        server.makeConnection(far)
        try:
            client.makeConnection(near)
        except Exception:
            near.abortConnection()
            raise
        return client


@implementer(ITransport, IConsumer, IPushProducer)
class _Transport:
    """One end of a connection. Its protocol is called on a turn of the clock, never by `write`."""

    peer: _Transport

    def __init__(
        self,
        protocol: IProtocol,
        address: IPv4Address,
        clock: IReactorTime,
        open_transports: dict[_Transport, None],
    ) -> None:
        self.protocol = protocol
        self.connected = True
        self.disconnecting = False
        self._address = address
        self._open = open_transports
        self._open[self] = None
        self._inbox = bytearray()
        self._reading = True
        self._broken: Exception | None = None
        self._next_turn = Timer(clock, self._turn)
        self._producer: IProducer | None = None
        self._streaming = False
        self._producer_waits = False

    def getHost(self) -> IPv4Address:
        return self._address

    def getPeer(self) -> IPv4Address:
        return self.peer._address

    def write(self, data: bytes) -> None:
        if not (data and self.connected and self.peer.connected) or self._broken:
            return
        self.peer._inbox += data
        self.peer._wake()
        if self._producer is None or self._producer_waits:
            return
        if not self._streaming:
            self._producer_waits = True
        elif len(self.peer._inbox) > _PAUSE_PRODUCER_ABOVE:
            self._producer_waits = True
            self._producer.pauseProducing()  # type: ignore[attr-defined]

    def writeSequence(self, data: Iterable[bytes]) -> None:
        self.write(b"".join(data))

    def loseConnection(self) -> None:
        self.disconnecting = True
        self._wake()

    def abortConnection(self) -> None:
        if self.connected:
            self.break_off(error.ConnectionAborted())
            self.peer.break_off(error.ConnectionLost())

    def break_off(self, reason: Exception) -> None:
        self._broken = self._broken or reason
        self._wake()

    def finish(self, reason: Exception) -> None:
        self.connected = False
        self._inbox.clear()
        del self._open[self]
        self.peer._wake()
        producer = self._producer
        self.unregisterProducer()
        if producer is not None:
            producer.stopProducing()
        self.protocol.connectionLost(Failure(reason))

    def registerProducer(self, producer: IProducer, streaming: bool) -> None:
        if self._producer is not None:
            raise RuntimeError(f"cannot register {producer!r}: unregister {self._producer!r} first")
        if not self.connected:
            producer.stopProducing()
            return
        self._producer, self._streaming = producer, streaming
        if not streaming:
            self._resume_producer()

    def unregisterProducer(self) -> None:
        self._producer, self._producer_waits = None, False
        if self.disconnecting:
            self._wake()

    def pauseProducing(self) -> None:
        self._reading = False

    def resumeProducing(self) -> None:
        self._reading = True
        self._wake()

    def stopProducing(self) -> None:
        self.loseConnection()

    def _wake(self) -> None:
        if self.connected:
            self._next_turn.ensure(0)

    def _turn(self) -> None:
        with _log.failuresHandled("A protocol on a memory connection failed") as operation:
            self._exchange()
        if operation.failed:
            self.abortConnection()

    def _exchange(self) -> None:
        if self._broken:
            self.finish(self._broken)
            return
        if self._inbox and (self._reading or self.disconnecting):
            data, self._inbox = bytes(self._inbox), bytearray()
            if self.peer._producer_waits:
                self.peer._resume_producer()
                self.peer._wake_if_ending()
            if not self.disconnecting:
                self.protocol.dataReceived(data)
            self._wake_if_ending()
        elif self._may_finish():
            self.finish(error.ConnectionDone())

    def _may_finish(self) -> bool:
        if self.peer.connected:
            # As over TCP, a producer that was held back has its say before the close.
            return self.disconnecting and not self._producer_waits
        return self.disconnecting or self._reading

    def _wake_if_ending(self) -> None:
        if self._may_finish():
            self._wake()

    def _resume_producer(self) -> None:
        self._producer_waits = False
        self._producer.resumeProducing()  # type: ignore[union-attr]
