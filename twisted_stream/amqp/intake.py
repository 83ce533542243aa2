"""Reading a receiver link no faster than its recipient has room."""

from collections import deque
from collections.abc import Callable

from twisted_stream.amqp import native
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.links import Link
from twisted_stream.plumbing.waiting import Timer

SLICE = 1024 * 1024
SHARED_PATIENCE = 5

Arrival = tuple[native.Pointer, bytes]


class Intake:
    """Keeps what arrives while there is no room, and narrows the session's window by as much.

    To leave it in Proton would close the window too, but every delivery that Proton recycles
    would then keep a buffer as large as the largest body that it ever held.
    """

    def __init__(
        self,
        connection: Connection,
        link: Link,
        has_room: Callable[[], bool],
        deliver: Callable[[list[Arrival]], None],
    ) -> None:
        self.waiting: deque[Arrival] = deque()
        self.is_held_up = False
        """Whether ``read`` has work to do as soon as there is room."""
        self._link = link
        self._receive = connection.engine.receive
        self._session = native.pointer(link.session.endpoint)
        self._has_room = has_room
        self._deliver = deliver
        self._parts: list[bytes] = []
        self._is_excused = False
        self._patience = Timer(connection.reactor, self._spare_neighbours)

    @property
    def is_midway(self) -> bool:
        return bool(self._parts)

    def read(self) -> None:
        link = self._link
        if not self.is_held_up and native.unread(self._session) <= SLICE and self._has_room():
            if arrived := self._receive(link.pointer, self._parts):
                self._deliver(arrived)
            return
        self._hand_over()
        if not link.alive:
            return
        session, has_room = link.session, self._has_room()
        if has_room or self._is_excused or not session.is_full:
            before = native.unread(self._session)
            self.waiting += self._receive(link.pointer, self._parts)
            # Only bytes that leave Proton may be charged, or frames on their way would not fit.
            if not self._is_excused:
                session.keep(link, link.kept + before - native.unread(self._session))
            self._hand_over()
        if link.alive:
            self._review()

    def close(self) -> None:
        """Drop what waits, and what is still to come: a closed window could hold up the detach."""
        self._patience.cancel()
        self._link.abandoned += [delivery for delivery, _ in self.waiting]
        self.waiting.clear()
        if self._link.alive:
            self._link.session.keep(self._link, 0)
            self._link.on_leftovers = self._discard
            self._discard()

    def _discard(self) -> None:
        arrived = self._receive(self._link.pointer, self._parts)
        self._link.abandoned += [delivery for delivery, _ in arrived]
        self._parts.clear()

    def _hand_over(self) -> None:
        waiting, link = self.waiting, self._link
        while waiting and link.alive and self._has_room():
            arrived, size = [], 0
            while waiting and size < SLICE:
                arrived.append(waiting.popleft())
                size += len(arrived[-1][1])
            link.session.keep(link, max(0, link.kept - size))
            self._deliver(arrived)

    def _review(self) -> None:
        link = self._link
        self.is_held_up = bool(self.waiting) or not self._has_room()
        if not self.is_held_up:
            # The start of the next message is not charged, so one always fits.
            self._is_excused = False
            link.session.keep(link, 0)
        if self.is_held_up and link.session.is_full:
            self._patience.ensure(SHARED_PATIENCE)
        else:
            self._patience.cancel()

    def _spare_neighbours(self) -> None:
        """Read on, as far as the credit that is out: this link's handlers may wait for theirs."""
        if len(self._link.session.links) > 1:
            self._is_excused = True
            self._link.session.keep(self._link, 0)
        self.read()
