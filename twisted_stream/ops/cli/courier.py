"""Sending many messages at once, with a bound, and in order where order matters."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from twisted.python.failure import Failure

from twisted_stream.errors import StreamError
from twisted_stream.interfaces import Outgoing
from twisted_stream.ops.cli.session import Session
from twisted_stream.plumbing.lanes import Lane, Lanes
from twisted_stream.plumbing.waiting import Latch
from twisted_stream.runtime.destinations import Route

MAX_PENDING = 512
MAX_PENDING_BYTES = 32 * 1024 * 1024

Done = Callable[[BaseException | None], None]


class HeldBack(StreamError):
    """The message was not sent, since it would have overtaken one that failed."""


class _Parcel(NamedTuple):
    route: Route
    message: Outgoing
    lane: str | None
    done: Done


class Courier:
    """A lane sends one message at a time, since in a batch one can fail while the next passes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pending = 0
        self._pending_bytes = 0
        self._lanes: Lanes[_Parcel] = Lanes()
        self._progress: Latch[None] = Latch()

    def send(self, route: Route, message: Outgoing, lane: str | None, done: Done) -> None:
        """``done`` is told how it ended. A ``lane`` of ``None`` is no lane."""
        parcel = _Parcel(route, message, lane, done)
        self._pending += 1
        self._pending_bytes += len(message.body)
        if lane is None:
            self._dispatch(parcel)
        else:
            self._lanes.add(lane, parcel)
            self._dispatch_next()

    async def room(self) -> None:
        while self._pending >= MAX_PENDING or self._pending_bytes >= MAX_PENDING_BYTES:
            await self._progressed()

    async def finish(self) -> None:
        while self._pending:
            await self._progressed()

    def withhold(self) -> None:
        """Give up what waits in a lane. What is with a broker still gets its answer."""
        self._hold_back(self._lanes.by_key.values(), "the command stopped first")

    async def _progressed(self) -> None:
        self._progress = Latch()
        await self._progress.wait()

    def _dispatch_next(self) -> None:
        for parcel in self._lanes.take(1):
            self._dispatch(parcel)

    def _dispatch(self, parcel: _Parcel) -> None:
        session = self._session
        session.confirms.send(parcel.route, parcel.message, session.timeout).addBoth(
            self._answered, parcel
        )

    def _answered(self, failure: Failure | None, parcel: _Parcel) -> None:
        self._end(parcel, failure.value if failure else None)
        if (lane := self._lanes.by_key.get(parcel.lane)) is not None:
            if failure:
                self._hold_back([lane], "an earlier message of its group failed")
            self._lanes.unblock(lane)
            self._dispatch_next()
        # Last, since whoever waits may send at once.
        self._progress.set(None)

    def _hold_back(self, lanes: Collection[Lane[_Parcel]], why: str) -> None:
        # Until none is left, since whoever is told may send more at once.
        while parcels := self._lanes.empty(lanes):
            for parcel in parcels:
                self._end(parcel, HeldBack(why))

    def _end(self, parcel: _Parcel, error: BaseException | None) -> None:
        self._pending -= 1
        self._pending_bytes -= len(parcel.message.body)
        parcel.done(error)
