"""One call, as its caller and the reactor's thread both hold it."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.context import PublishOptions
from twisted_stream.interfaces import Destination
from twisted_stream.runtime.publish.publisher import timeout_of

GRACE = 0.5
"""How long past its timeout a caller waits for the reactor's own, fuller account of it."""


class Call:
    """``method`` of the service, to be called in the caller's context."""

    error: BaseException | None = None
    receipt: Deferred[None] | None = None
    future: asyncio.Future[None] | None = None

    def __init__(
        self,
        method: Callable[..., Deferred[None]],
        destination: Destination,
        payload: Any,
        options: PublishOptions,
    ) -> None:
        self.method = method
        self.destination = destination
        self.payload = payload
        self.options = options
        self.context = copy_context()
        self.timeout = timeout_of(options)
        self.deadline = time.monotonic() + self.timeout
        self.unanswered = threading.Lock()
        self.unanswered.acquire()

    def wait(self) -> bool:
        """Block, and return whether the answer came in time."""
        return self.unanswered.acquire(timeout=min(self._patience(), threading.TIMEOUT_MAX))

    async def wait_async(self) -> bool:
        assert self.future is not None
        timer = self.future.get_loop().call_later(self._patience(), _resolve, [self.future])
        try:
            await self.future
        finally:
            timer.cancel()
        return not self.unanswered.locked()

    def _patience(self) -> float:
        return max(0, self.deadline + GRACE - time.monotonic())


def answer(calls: Iterable[Call]) -> None:
    """Wake the callers; those on one asyncio loop share a wake-up."""
    futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for call in calls:
        call.unanswered.release()
        if call.future is not None:
            futures.setdefault(call.future.get_loop(), []).append(call.future)
    for loop, its_futures in futures.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, its_futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
