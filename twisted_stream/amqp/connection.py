"""One AMQP connection, from its handshake to its end."""

import re
from itertools import count
from typing import Any

import proton
from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectionClosed
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from twisted_stream.amqp import native
from twisted_stream.amqp.errors import Refusal, from_condition
from twisted_stream.amqp.links import MAX_FRAME, Link, Session, Sessions, Terminus
from twisted_stream.amqp.settings import Server
from twisted_stream.errors import AccessDenied, BrokerError, Refused, Unavailable
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.waiting import Latch, Linger, Timer, within

LINGER = 0.005
ANSWER_TIMEOUT = 30
CLOSE_TIMEOUT = 2
_TLS_ADVICE = {
    "certificate verify failed": "; for a private CA, set ca_file",
    "wrong version number": "; is that the port for amqp:// rather than amqps://?",
}
_OLD_GREETING = r"AMQP\x00\x00\x09\x01"
"""The header of AMQP 0-9-1, as Proton quotes it."""
_ABOUT_TO_CLOSE = "amqp:connection-establishment-failed"
_DISTRUST = ("certificate", "verif", "unknown ca", "access denied")


class Connection(Protocol):
    """Proton's engine, driven by the reactor."""

    transport: Any

    def __init__(
        self,
        reactor: Any,
        server: Server,
        mechanism: str,
        container_id: str,
        heartbeat: float,
        virtual_host_prefix: str,
        silent_refusal: float,
    ) -> None:
        self.reactor = reactor
        self.server = server
        self.opened: Latch[None] = Latch()
        self.closed: Latch[None] = Latch()
        self.error: BrokerError | None = None
        """Why the connection is over, once it is."""
        self.refusals: tuple[Refusal, ...] = ()
        """The dialect's, once that is known."""
        self._mechanism = mechanism
        self._heartbeat = heartbeat
        self._silent_refusal = silent_refusal
        self._serials = count(1)
        self._reading = False
        self._connected_at = 0.0
        self._flusher = Timer(reactor, self.flush)
        self._lingerer = Linger(reactor, self.flush)
        self._ticker = Timer(reactor, self._tick)
        self._hang_up = Timer(reactor, lambda: self.abort(Unavailable("the connection is closed")))

        self.peer = connection = native.owned(proton.Connection())
        connection.container = container_id
        virtual_host = server.virtual_host
        connection.hostname = virtual_host_prefix + virtual_host if virtual_host else server.host
        if mechanism == "PLAIN":
            connection.user, connection.password = server.username, server.password
        self._collector = native.owned(proton.Collector())
        connection.collect(self._collector)
        self._wire = wire = native.owned(proton.Transport())
        wire.max_frame_size = MAX_FRAME
        # Proton asks for a frame every half of this, and gives up after the whole.
        wire.idle_timeout = 2 * heartbeat
        self._sasl = native.owned(wire.sasl())
        self._sasl.allowed_mechs(mechanism)
        # TLS is Twisted's, so Proton cannot know that PLAIN is protected.
        self._sasl.allow_insecure_mechs = True
        wire.bind(connection)
        connection.open()
        self.engine = native.Engine(wire, self._collector)
        self.sessions = Sessions(connection, self.wake)

    def connectionMade(self) -> None:
        self._connected_at = self.reactor.seconds()
        if hasattr(self.transport, "setTcpNoDelay"):
            self.transport.setTcpNoDelay(True)
        self.flush()

    def dataReceived(self, data: bytes) -> None:
        if self.error is not None:
            return
        self._reading = True
        try:
            self.engine.push(data)
            self._dispatch()
        finally:
            self._reading = False
        self.flush()
        # Proton reports a failed login only as it writes.
        if not self.opened.is_set and self._wire.condition is not None:
            self._review()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._end(self._explain(reason))
        self.closed.set(None)

    def require(self, least: tuple[int, ...], title: str, what: str) -> None:
        """Raise ``Refused`` if the broker says that it is older than that."""
        stated = str((self.peer.remote_properties or {}).get("version", ""))
        found = re.match(r"(\d{1,9})\.(\d{1,9})", stated)
        if found and tuple(map(int, found.groups())) < least:
            wanted = ".".join(map(str, least))
            raise Refused(f"{what} needs {title} {wanted} or later, and this is {found[0]}")

    def wake(self) -> None:
        """Write soon. Whatever else happens in this turn of the reactor shares the write."""
        if not self._reading and self.error is None:
            self._flusher.ensure(0)

    def linger(self) -> None:
        """Write before long, in the hope that more will share the write."""
        if not self._reading and self.error is None:
            self._lingerer.ensure(LINGER)

    def flush(self) -> None:
        self._flusher.cancel()
        if self.error is None and (chunks := self.engine.pull()):
            self.transport.writeSequence(chunks)

    def new_link(
        self,
        terminus: Terminus,
        *,
        receiver: bool,
        session: Session | None = None,
        name: str | None = None,
    ) -> Link:
        """A link whose ``endpoint`` may be adjusted before ``attach``."""
        if self.error is not None:
            raise Unavailable(str(self.error))
        session = session or self.sessions.session_for("receive" if receiver else "send")
        create = session.endpoint.receiver if receiver else session.endpoint.sender
        endpoint = native.owned(create(name or self._link_name(terminus)))
        terminus.write(endpoint.source if receiver else endpoint.target)
        endpoint.snd_settle_mode = proton.Link.SND_UNSETTLED
        link = self.sessions.links[native.pointer(endpoint)] = Link(session, endpoint, terminus)
        return link

    async def attach(self, link: Link) -> None:
        try:
            await self._open(link)
            if not await within(self.reactor, ANSWER_TIMEOUT, link.attached.wait()):
                self.abort(Unavailable(f"no answer to an attach within {ANSWER_TIMEOUT} s"))
            if not link.alive:
                raise Unavailable(str(self.error or "the link was detached at once"))
        except BaseException as error:
            link.close()
            for words, kind, advice in self.refusals if isinstance(error, BrokerError) else ():
                if words in str(error):
                    raise kind(f"{error}; {advice}" if advice else str(error)) from None
            raise

    def loseConnection(self) -> None:
        """Say goodbye, and wait briefly for the answer, which shows that all before it arrived."""
        if self.error is None:
            self.peer.close()
            self.flush()
            self._hang_up.ensure(CLOSE_TIMEOUT)

    def abort(self, error: BrokerError) -> Deferred[None]:
        self._end(error)
        if not self.closed.is_set:
            self.transport.abortConnection()
        return self.closed.wait()

    async def _open(self, link: Link) -> None:
        session = link.session
        try:
            if not session.has_begun:
                freed = Deferred.fromCoroutine(self.sessions.channels_freed())
                await within(self.reactor, CLOSE_TIMEOUT, freed)
        finally:
            # Even if cancelled: only the broker's answer to a detach clears a link away.
            if self.error is None:
                if not session.has_begun:
                    session.endpoint.open()
                if link.alive:
                    link.endpoint.open()
                self.wake()

    def _link_name(self, terminus: Terminus) -> str:
        if terminus.subscription is None:
            return f"{self.peer.container}-{next(self._serials)}"
        # A suffix keeps the links of one subscription apart.
        taken = {link.name for link in self.sessions.links.values()}
        names = (f"{terminus.subscription}{n if n > 1 else ''}" for n in count(1))
        return next(name for name in names if name not in taken)

    def _dispatch(self) -> None:
        touched, wider = self.engine.events(self.sessions.links)
        for link, ending in touched.items():
            if link.pointer in self.sessions.links:
                link.changed(ending)
        if wider and self.error is None:
            self._review()

    def _review(self) -> None:
        state = self.peer.state
        if state & proton.Endpoint.REMOTE_CLOSED:
            error = from_condition(self.peer.remote_condition, "the broker closed the connection")
            self.peer.close()
            self.transport.writeSequence(self.engine.pull())
        elif (condition := self._wire.condition) is not None:
            error = self._explain_condition(condition)
        else:
            self.sessions.review()
            is_new = state & proton.Endpoint.REMOTE_ACTIVE and not self.opened.is_set
            if is_new and not (self.peer.remote_properties or {}).get(_ABOUT_TO_CLOSE):
                self.sessions.limit = max(1, (self._wire.remote_channel_max - 7) // 2)
                self._tick()
                self.opened.set(None)
            return
        # What ended an open connection is no verdict on any one link.
        self.abort(Unavailable(str(error)) if self.opened.is_set else error)

    def _tick(self) -> None:
        # Proton reads time zero, where a Clock starts, as "never".
        now = self.reactor.seconds() + 1
        deadline = self._wire.tick(now)
        if self._wire.condition is not None:
            self.abort(Unavailable("the broker has gone silent: no heartbeat came in time"))
            return
        if deadline:
            # Proton notes input only when ticked, so rare ticks would notice silence late.
            self._ticker.reset(max(0.01, min(deadline - now, self._heartbeat / 2 or deadline)))
        self.wake()

    def _end(self, error: BrokerError) -> None:
        if self.error is not None:
            return
        self.error = error
        self._flusher.cancel()
        self._ticker.cancel()
        self._hang_up.cancel()
        self._lingerer.cancel()
        self.sessions.lose(error)
        self._wire.unbind()
        self._collector.release()
        self.opened.set(error)

    def _explain_condition(self, condition: Any) -> BrokerError:
        outcome = self._sasl.outcome
        if outcome in (proton.SASL.SYS, proton.SASL.TEMP):
            return Unavailable("the broker cannot check credentials at present")
        if condition.name == "amqp:unauthorized-access":
            who = f' as "{self.server.username}"' if self._mechanism == "PLAIN" else ""
            return AccessDenied(f"the broker refused to log in{who} with SASL {self._mechanism}")
        if _OLD_GREETING in (condition.description or ""):
            return Refused(
                "the broker speaks only AMQP 0-9-1; this client needs AMQP 1.0, as in RabbitMQ 4.0 "
                "or later"
            )
        return from_condition(condition, "the peer does not speak AMQP 1.0 as expected")

    def _explain(self, reason: Failure) -> BrokerError:
        if self.error is not None or self.opened.is_set:
            return Unavailable("the connection was lost")
        if not reason.check(ConnectionClosed):
            detail = printable(reason.getErrorMessage())[:300] or reason.type
            advice = next((each for sign, each in _TLS_ADVICE.items() if sign in str(detail)), "")
            about_trust = any(sign in f"{reason.type} {detail}".lower() for sign in _DISTRUST)
            return (AccessDenied if about_trust else Unavailable)(f"TLS failed: {detail}{advice}")
        waited = self.reactor.seconds() - self._connected_at
        if self._sasl.outcome == proton.SASL.OK and waited >= self._silent_refusal:
            host = self.server.virtual_host or "/"
            return AccessDenied(f'the virtual host "{host}" is missing, or closed to this user')
        return Unavailable("the peer hung up before the AMQP handshake was over")
