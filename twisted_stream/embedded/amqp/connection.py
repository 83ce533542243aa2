"""One client's connection."""

from collections.abc import Callable

from proton import (
    Collector,
    Condition,
    Connection,
    Endpoint,
    Event,
    Link,
    Terminus,
    Transport,
    symbol,
)
from twisted.internet.interfaces import ITCPTransport
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from twisted_stream.amqp.dialects.artemis import PLAIN_ROUTES, Artemis
from twisted_stream.amqp.native import owned
from twisted_stream.embedded.amqp.attach import Attach
from twisted_stream.embedded.amqp.broker import Broker, Refusal
from twisted_stream.embedded.amqp.links import DropConnection, Inlet, Outlet
from twisted_stream.embedded.amqp.sasl import Handshake, SaslError
from twisted_stream.plumbing.waiting import Timer

_MAX_FRAME = 128 * 1024
_EMPTY_FRAME = b"\x00\x00\x00\x08\x02\x00\x00\x00"


class AmqpConnection(Protocol):
    """Proton's engine between a Twisted transport and the broker."""

    transport: ITCPTransport

    def __init__(
        self, broker: Broker, attaches: list[Attach], connections: dict["AmqpConnection", None]
    ) -> None:
        self._broker = broker
        self._attaches = attaches
        self._connections = connections
        self._handshake: Handshake | None = None
        self._ended = False
        self._links: dict[Link, Attach] = {}
        self._served: dict[Link, Inlet | Outlet] = {}
        self._draining: dict[Link, None] = {}
        self._heartbeat = Timer(broker.clock, self._beat)
        self._events = owned(Collector())
        self._connection = owned(Connection())
        self._connection.collect(self._events)
        self._engine = owned(Transport())
        self._engine.max_frame_size = _MAX_FRAME
        self._engine.bind(self._connection)
        self._handlers: dict[object, Callable[[Event], None]] = {
            Event.CONNECTION_REMOTE_OPEN: self._on_open,
            Event.CONNECTION_REMOTE_CLOSE: self._on_close,
            Event.SESSION_REMOTE_OPEN: lambda event: event.session.open(),
            Event.SESSION_REMOTE_CLOSE: self._on_end,
            Event.LINK_REMOTE_OPEN: self._on_attach,
            Event.LINK_REMOTE_DETACH: self._on_detach,
            Event.LINK_REMOTE_CLOSE: self._on_detach,
            Event.LINK_FLOW: self._on_flow,
            Event.DELIVERY: self._on_delivery,
        }

    def connectionMade(self) -> None:
        self._connections[self] = None
        self._handshake = Handshake(self.transport.write)
        if ITCPTransport.providedBy(self.transport):
            self.transport.setTcpNoDelay(True)

    def dataReceived(self, data: bytes) -> None:
        if self._ended:
            return
        try:
            if self._handshake is not None:
                rest = self._handshake.feed(data)
                if rest is None:
                    return
                data, self._handshake = rest, None
            self._push(memoryview(data))
        except SaslError:
            self._end()
            self.transport.loseConnection()
        except DropConnection:
            self.abort()
        self._broker.after_dispatch(self._flush)
        self._broker.dispatch()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._connections.pop(self, None)
        self._end()
        self._broker.dispatch()
        # Proton's objects refer to each other in C, where the garbage collector cannot see.
        self._events.release()
        self._engine.unbind()

    def abort(self) -> None:
        if not self._ended:
            self._end()
            self.transport.abortConnection()

    def detach_receivers(self, address: str) -> None:
        for link, served in list(self._served.items()):
            if isinstance(served, Outlet) and served.queue.address == address:
                self._stop_serving(link)
                link.condition = Condition("amqp:link:detach-forced", "detached by the broker")
                link.close()
                self._broker.after_dispatch(self._flush)

    def take_back(self, address: str) -> None:
        for served in self._served.values():
            if isinstance(served, Outlet) and served.queue.address == address:
                served.take_back()

    def adjust_credit(self) -> None:
        for served in self._served.values():
            if isinstance(served, Inlet):
                served.adjust_credit()
                self._broker.after_dispatch(self._flush)

    def _push(self, data: memoryview) -> None:
        while data and (room := self._engine.capacity()) > 0:
            self._engine.push(data[:room])
            data = data[room:]
            self._handle_events()
        if self._engine.capacity() < 0:
            # Nothing more can be read, so nothing more may be dealt to this client.
            self._stop_serving_all(lost=True)

    def _handle_events(self) -> None:
        while event := self._events.peek():
            if handler := self._handlers.get(event.type):
                handler(event)
            self._events.pop()

    def _flush(self) -> None:
        if self._ended:
            return
        size = self._write()
        # Proton forgets to answer a drain that ends while the client's window holds transfers up.
        for link in [link for link in self._draining if not link.queued]:
            del self._draining[link]
            link.drained()
            size = self._write()
        # Writing raises only events of no interest, but they hold on to what they name.
        while self._events.peek():
            self._events.pop()
        if size < 0:
            self._end()
            self.transport.loseConnection()

    def _write(self) -> int:
        """Returns a negative number once the engine has ended."""
        size: int
        while (size := self._engine.pending()) > 0:
            self.transport.write(bytes(self._engine.peek(size)))
            self._engine.pop(size)
        return size

    def _end(self) -> None:
        self._ended = True
        self._heartbeat.cancel()
        self._stop_serving_all(lost=True)
        self._links.clear()

    def _stop_serving(self, link: Link, *, closing: bool = False, lost: bool = False) -> None:
        served = self._served.pop(link, None)
        self._draining.pop(link, None)
        if isinstance(served, Outlet):
            served.stop(closing=closing, lost=lost)

    def _stop_serving_all(self, *, lost: bool) -> None:
        for link in list(self._served):
            self._stop_serving(link, lost=lost)

    def _on_open(self, event: Event) -> None:
        self._connection.container = "twisted-stream embedded"
        self._connection.properties = {symbol("product"): Artemis.traits.product}
        self._connection.offered_capabilities = ["SHARED-SUBS", "DELAYED_DELIVERY", PLAIN_ROUTES]
        self._connection.open()
        # Not Proton's tick(), which takes a time of 0 for "never".
        if timeout := self._engine.remote_idle_timeout:
            self._heartbeat.ensure(timeout / 2)

    def _beat(self) -> None:
        self.transport.write(_EMPTY_FRAME)
        self._heartbeat.ensure(self._engine.remote_idle_timeout / 2)

    def _on_close(self, event: Event) -> None:
        self._stop_serving_all(lost=False)
        self._connection.close()

    def _on_end(self, event: Event) -> None:
        for link in [link for link in self._links if link.session == event.session]:
            self._stop_serving(link)
            del self._links[link]
        event.session.close()
        event.session.free()

    def _on_attach(self, event: Event) -> None:
        link = owned(event.link)
        attach = self._links[link] = Attach.of(link)
        if self._broker.record:
            self._attaches.append(attach)
        link.source.copy(link.remote_source)
        link.target.copy(link.remote_target)
        link.snd_settle_mode = link.remote_snd_settle_mode
        try:
            if link.is_sender:
                link.rcv_settle_mode = link.remote_rcv_settle_mode
                self._served[link] = Outlet(link, attach, self._broker, self._flush)
            else:
                self._served[link] = Inlet(link, attach, self._broker)
        except Refusal as refusal:
            # AMQP refuses a link by answering with no terminus, and then detaching.
            (link.source if link.is_sender else link.target).type = Terminus.UNSPECIFIED
            link.condition = Condition(refusal.condition, refusal.description)
        link.open()
        if link.condition:
            link.close()

    def _on_detach(self, event: Event) -> None:
        link, closing = event.link, event.type is Event.LINK_REMOTE_CLOSE
        if (attach := self._links.pop(link, None)) is None:
            return
        attach.closed = closing
        self._stop_serving(link, closing=closing)
        if closing:
            link.close()
        elif not link.state & Endpoint.LOCAL_CLOSED:
            link.detach()
        link.free()

    def _on_flow(self, event: Event) -> None:
        if isinstance(served := self._served.get(event.link), Outlet):
            self._broker.changed(served.queue)
            if event.link.drain_mode:
                self._draining[event.link] = None

    def _on_delivery(self, event: Event) -> None:
        if served := self._served.get(event.link):
            served.on_delivery(event.delivery)
