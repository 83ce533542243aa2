"""Thread and asyncio handlers, run on the clock."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from twisted_stream.errors import ServiceStopped
from twisted_stream.plumbing.waiting import Timer
from twisted_stream.runtime.executors import Executors, Workers
from twisted_stream.testing.clock import ProcessClock, SteppedClock


class InlineExecutors(Executors):
    """Stands in for threads and the asyncio loop."""

    def __init__(self, clock: SteppedClock, process: ProcessClock) -> None:
        super().__init__(process)
        self._clock = clock
        self._workers = _InlineWorkers(clock, process)
        self._loop: _ClockLoop | None = None

    def workers(self, name: str, count: int) -> Workers:
        return self._workers

    def off_reactor(self) -> bool:
        return self._workers.is_current() or super().off_reactor()

    def block_on(self, publish: Callable[[], Deferred[Any]]) -> None:
        if super().off_reactor():
            super().block_on(publish)
        else:
            self._workers.block_on(publish)

    def event_loop(self) -> Any:
        self._loop = self._loop or _ClockLoop(self._clock)
        return self._loop

    def cancel_tasks(self) -> None:
        if self._loop is not None:
            for task in asyncio.all_tasks(self._loop):
                task.cancel()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.close()


class _InlineWorkers:
    """Runs every subscriber's blocking calls, one at a time, so that they never nest."""

    def __init__(self, clock: SteppedClock, process: ProcessClock) -> None:
        self._clock = clock
        self._calls: deque[tuple[Deferred[Any], Callable[[], Any]]] = deque()
        self._turn = Timer(process, self._run_next)
        self._busy = False
        self._blocked = False

    def submit(self, function: Callable[..., Any], *args: Any) -> Deferred[Any]:
        result: Deferred[Any] = Deferred()
        context = contextvars.copy_context()
        self._calls.append((result, lambda: context.run(function, *args)))
        if not self._busy:
            self._turn.ensure(0)
        return result

    def is_current(self) -> bool:
        return self._busy and not self._blocked

    def block_on(self, function: Callable[[], Deferred[Any]]) -> Any:
        self._blocked = True
        try:
            results: list[Any] = []
            function().addBoth(results.append)
            # The reactor's work must not see the context variables of the call that waits for it.
            contextvars.Context().run(self._clock.run_until, lambda: results)
        finally:
            self._blocked = False
        if not results:
            raise ServiceStopped("the service crashed")
        if isinstance(results[0], Failure):
            results[0].raiseException()
        return results[0]

    def stop(self) -> None:
        """There is no thread to end."""

    def _run_next(self) -> None:
        result, call = self._calls.popleft()
        self._busy = True
        try:
            value = call()
        except BaseException:
            value = Failure()
        self._busy = False
        if self._calls:
            self._turn.ensure(0)
        result.callback(value)


class _ClockLoop(asyncio.BaseEventLoop):
    """An event loop with no sockets or threads: each callback is a turn of the clock."""

    def __init__(self, clock: SteppedClock) -> None:
        super().__init__()
        self._clock = clock
        # By identity, since timer handles compare by value.
        self._calls: dict[int, IDelayedCall] = {}

    def time(self) -> float:
        return self._clock.seconds()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self._schedule(0, asyncio.Handle(callback, args, self, context))

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_soon(callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        return self._schedule(max(0, when - self.time()), handle)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        async def inline() -> Any:
            return func(*args)

        return self.create_task(inline())

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if call := self._calls.pop(id(handle), None):
            call.cancel()

    def _schedule(self, delay: float, handle: asyncio.Handle) -> asyncio.Handle:
        self._calls[id(handle)] = self._clock.callLater(delay, self._run_handle, handle)
        return handle

    def _run_handle(self, handle: asyncio.Handle) -> None:
        del self._calls[id(handle)]
        if handle.cancelled():
            return
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            handle._run()
        finally:
            asyncio._set_running_loop(outer)
