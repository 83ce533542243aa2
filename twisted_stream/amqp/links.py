"""Links, and the sessions that carry them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import proton

from twisted_stream.amqp import native
from twisted_stream.amqp.errors import from_condition
from twisted_stream.errors import BrokerError, NotFound, Refused, Unavailable
from twisted_stream.plumbing.waiting import Latch

MAX_FRAME = 32 * 1024
"""Small, since a window counts frames, and even the least message takes one."""
WINDOW_BYTES = 1024 * MAX_FRAME
_SELECTOR = proton.ulong(0x0000468C00000004)


@dataclass(frozen=True)
class Terminus:
    """The broker's end of a link."""

    address: str | None
    """``None`` asks for a temporary queue."""
    capabilities: tuple[str, ...] = ()
    selector: str | None = None
    subscription: str | None = None
    """The link name of a durable subscription."""
    awaited: bool = False
    """We may have yet to declare it, so its absence is worth waiting out."""

    def write(self, terminus: proton.Terminus) -> None:
        if self.address is None:
            terminus.dynamic = True
        else:
            terminus.address = self.address
        if self.subscription is None:
            terminus.expiry_policy = proton.Terminus.EXPIRE_WITH_LINK
        else:
            terminus.durability = proton.Terminus.DELIVERIES
            terminus.expiry_policy = proton.Terminus.EXPIRE_NEVER
            terminus.distribution_mode = proton.Terminus.DIST_MODE_COPY
        if self.capabilities:
            symbols = map(proton.symbol, self.capabilities)
            terminus.capabilities.put_object(
                proton.Array(proton.UNDESCRIBED, proton.Data.SYMBOL, *symbols)
            )
        if self.selector is not None:
            selector = proton.Described(_SELECTOR, self.selector)
            terminus.filter.put_dict({proton.symbol("jms-selector"): selector})


class Link:
    """One attachment. Once it has ended, a new ``Link`` takes its place."""

    updates: list[native.Pointer] | None = None
    kept = 0
    """Bytes that have been read from it, and still count against its session's window."""
    on_leftovers: Callable[[], None] | None = None
    """More has come since ``close``."""

    def __init__(self, session: "Session", endpoint: Any, terminus: Terminus) -> None:
        self.session = session
        self.endpoint = endpoint
        self.pointer = native.pointer(endpoint)
        self.name: str = endpoint.name
        self.terminus = terminus
        self.alive = True
        """While true, this link's pointers, and its unsettled deliveries', may be used."""
        self.attached: Latch[None] = Latch()
        self.ended: Latch[None] = Latch()
        self.on_news: Callable[[], None] | None = None
        """Deliveries, dispositions or credit have come."""
        self.on_lost: Callable[[BrokerError], None] | None = None
        """The link has ended, though not by ``close``."""
        self.abandoned: list[native.Pointer] = []
        """Received deliveries that nobody will settle, now that the link is ending."""
        session.links[self] = None

    @property
    def remote_terminus(self) -> Any:
        endpoint = self.endpoint
        return endpoint.remote_source if endpoint.is_receiver else endpoint.remote_target

    def changed(self, ending: bool) -> None:
        if self.alive and not ending and not self.attached.is_set:
            self._check_attach()
        if self.alive and self.on_news is not None:
            self.on_news()
        elif self.on_leftovers is not None:
            self.on_leftovers()
        if ending:
            what = f'the broker detached "{self.terminus.address or "a reply queue"}"'
            error = from_condition(self.endpoint.remote_condition, what)
            if self.terminus.awaited and isinstance(error, NotFound):
                error = Unavailable(str(error))
            self._detach(closing=bool(self.endpoint.state & proton.Endpoint.REMOTE_CLOSED))
            self.lose(error)

    def close(self) -> None:
        """Detach. What is unsettled returns to the broker; a durable subscription stays."""
        self.on_lost = self.on_news = None
        self._detach(closing=self.terminus.subscription is None)

    def lose(self, error: BrokerError) -> None:
        self.alive = False
        on_lost, self.on_lost, self.on_news = self.on_lost, None, None
        self.session.remove(self)
        self.attached.set(error)
        if on_lost is not None:
            on_lost(error)
        self.session.free(self)
        self.ended.set(None)

    def _check_attach(self) -> None:
        # A broker that refuses answers all the same, with no terminus, and then detaches.
        answered = self.endpoint.state & proton.Endpoint.REMOTE_ACTIVE
        if not answered or self.remote_terminus.type == proton.Terminus.UNSPECIFIED:
            return
        if self.terminus.selector is not None and not self.remote_terminus.filter.next():
            self.attached.set(Refused("the broker does not support selectors"))
        else:
            self.attached.set(None)

    def _detach(self, *, closing: bool) -> None:
        if self.alive:
            self.alive = False
            if closing:
                self.endpoint.close()
            else:
                self.endpoint.detach()
            self.session.pool.wake()


class Session:
    """The links that share a channel. It ends with the last of them."""

    def __init__(self, pool: "Sessions", endpoint: proton.Session) -> None:
        self.pool = pool
        self.endpoint = endpoint
        self.links: dict[Link, None] = {}
        self.is_one_conversation = False
        self._kept = 0

    @property
    def has_begun(self) -> bool:
        return not self.endpoint.state & proton.Endpoint.LOCAL_UNINIT

    @property
    def is_open(self) -> bool:
        return not self.endpoint.state & proton.Endpoint.LOCAL_CLOSED

    @property
    def is_full(self) -> bool:
        return self._kept >= WINDOW_BYTES - MAX_FRAME

    def keep(self, link: Link, size: int) -> None:
        """Count that many of the link's bytes against the window, as if they were unread."""
        if size != link.kept and self.is_open:
            self._kept += size - link.kept
            link.kept = size
            self.endpoint.incoming_capacity = max(MAX_FRAME, WINDOW_BYTES - self._kept)
            self.pool.wake()

    def remove(self, link: Link) -> None:
        self.keep(link, 0)
        del self.links[link]
        del self.pool.links[link.pointer]
        if not self.links and self.is_open:
            self.endpoint.close()
            self.pool.wake()

    def free(self, link: Link) -> None:
        """Freeing settles what is left with no outcome, for which RabbitMQ ends the session."""
        abandoned, link.abandoned = link.abandoned, []
        if self.is_open:
            for delivery in abandoned:
                native.update(delivery, native.RELEASED)
                native.settle(delivery)
            if link.endpoint.unsettled:
                return  # It goes with the session.
        link.endpoint.free()

    def lose(self, error: BrokerError) -> None:
        links = list(self.links)
        self.endpoint.close()
        for link in links:
            link.alive = False
        for link in links:
            # Only one link can have caused a refusal, and which is unknown: let each retry.
            sure = len(links) == 1 or self.is_one_conversation
            link.lose(error if sure else Unavailable(str(error)))


class Sessions:
    """A session for each link, so that one's error or back-pressure leaves the others alone.

    Brokers cap sessions (RabbitMQ at 64), so past its share of them a kind of link doubles up.
    """

    def __init__(self, connection: proton.Connection, wake: Callable[[], None]) -> None:
        self.links: dict[native.Pointer, Link] = {}
        self.wake = wake
        self.limit = 1
        self._reviewed: Latch[None] = Latch()
        self._connection = connection
        self._by_use: Mapping[str, list[Session]] = {
            use: [] for use in ("receive", "send", "manage", "reply")
        }

    def session_for(self, use: str) -> Session:
        sessions = self._by_use[use]
        usable = [session for session in sessions if session.is_open]
        if usable and (len(sessions) >= self.limit or use == "manage"):
            return min(usable, key=lambda session: len(session.links))
        if len(sessions) > self.limit + 1:
            raise Unavailable("the broker has yet to end the sessions that were closed")
        endpoint = native.owned(self._connection.session())
        if use == "receive":
            endpoint.incoming_capacity = WINDOW_BYTES
        sessions.append(Session(self, endpoint))
        return sessions[-1]

    async def channels_freed(self) -> None:
        """Wait for the answers to our ends. Proton would reuse such a channel at once, and
        RabbitMQ ignores a ``begin`` on it until it has answered.
        """
        while any(not each.is_open for group in self._by_use.values() for each in group):
            await self._reviewed.wait()

    def review(self) -> None:
        """Clear away the sessions that the broker has ended."""
        for sessions in self._by_use.values():
            for session in list(sessions):
                if session.endpoint.state & proton.Endpoint.REMOTE_CLOSED:
                    sessions.remove(session)
                    condition = session.endpoint.remote_condition
                    session.lose(from_condition(condition, "the broker ended the session"))
                    session.endpoint.free()
                    self.wake()
        self._announce()

    def lose(self, error: BrokerError) -> None:
        for link in self.links.values():
            link.alive = False
        for sessions in self._by_use.values():
            while sessions:
                sessions.pop().lose(error)
        self._announce()

    def _announce(self) -> None:
        reviewed, self._reviewed = self._reviewed, Latch()
        reviewed.set(None)
