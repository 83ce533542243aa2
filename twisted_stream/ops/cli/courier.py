"""Sending many messages at once, with a bound, and in order where order matters."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from twisted.python.failure import Failure

from twisted_stream.errors import StreamError
from twisted_stream.interfaces import Outgoing
from twisted_stream.ops.cli.session import Session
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
        self._lanes: dict[str | None, deque[_Parcel]] = {}
        self._progress: Latch[None] = Latch()

    def send(self, route: Route, message: Outgoing, lane: str | None, done: Done) -> None:
        """``done`` is told how it ended. A ``lane`` of ``None`` is no lane."""
        parcel = _Parcel(route, message, lane, done)
        self._pending += 1
        self._pending_bytes += len(message.body)
        if lane in self._lanes:
            self._lanes[lane].append(parcel)
            return
        if lane is not None:
            self._lanes[lane] = deque()
        self._dispatch(parcel)

    async def room(self) -> None:
        while self._pending >= MAX_PENDING or self._pending_bytes >= MAX_PENDING_BYTES:
            await self._progressed()

    async def finish(self) -> None:
        while self._pending:
            await self._progressed()

    def withhold(self) -> None:
        """Give up what waits in a lane. What is with a broker still gets its answer."""
        for lane in list(self._lanes.values()):
            self._hold_back(lane, "the command stopped first")

    async def _progressed(self) -> None:
        self._progress = Latch()
        await self._progress.wait()

    def _dispatch(self, parcel: _Parcel) -> None:
        session = self._session
        session.confirms.send(parcel.route, parcel.message, session.timeout).addBoth(
            self._answered, parcel
        )

    def _answered(self, failure: Failure | None, parcel: _Parcel) -> None:
        self._end(parcel, failure.value if failure else None)
        if (lane := self._lanes.get(parcel.lane)) is not None:
            if failure:
                self._hold_back(lane, "an earlier message of its group failed")
            if lane:
                self._dispatch(lane.popleft())
            else:
                del self._lanes[parcel.lane]
        # Last, since whoever waits may send at once.
        self._progress.set(None)

    def _hold_back(self, lane: deque[_Parcel], why: str) -> None:
        while lane:
            self._end(lane.popleft(), HeldBack(why))

    def _end(self, parcel: _Parcel, error: BaseException | None) -> None:
        self._pending -= 1
        self._pending_bytes -= len(parcel.message.body)
        parcel.done(error)
