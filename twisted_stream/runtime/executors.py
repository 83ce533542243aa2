"""Where handlers run when not on the reactor: threads, and asyncio's loop."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.python import threadable
from twisted.python.failure import Failure

from twisted_stream.errors import ConfigError, ServiceStopped

_STOPPED = "cannot publish: the service has stopped"


class Workers(Protocol):
    """Runs one subscriber's blocking calls."""

    def submit(self, function: Callable[..., Any], *args: Any) -> Deferred[Any]:
        """Call ``function`` in a copy of the present context."""

    def stop(self) -> None: ...


class Executors:
    """Real threads and the reactor's asyncio loop. The test kit brings its own."""

    def __init__(self, reactor: Any) -> None:
        self._reactor = reactor
        self._blocked: set[SimpleQueue[Any]] = set()
        self._refusing = False
        is_running = getattr(reactor, "running", False)
        self._home = (is_running and threadable.ioThread) or threading.get_ident()

    def adopt_thread(self) -> None:
        """Take the calling thread for the reactor's."""
        self._home = threading.get_ident()

    def off_reactor(self) -> bool:
        return threading.get_ident() != self._home

    def check_thread(self, method: str) -> None:
        if threading.get_ident() != self._home:
            raise ConfigError(
                f"service.{method}() was called off the reactor's thread; "
                "use reactor.callFromThread or threads.blockingCallFromThread"
            )

    def block_on(self, publish: Callable[[], Deferred[Any]]) -> None:
        """From another thread, run ``publish`` on the reactor and wait for its result."""
        if not hasattr(self._reactor, "callFromThread"):
            raise ConfigError("publishing from another thread needs a real reactor, not a Clock")
        results: SimpleQueue[Any] = SimpleQueue()
        self._blocked.add(results)
        try:
            if self._refusing:
                raise ServiceStopped(_STOPPED)
            run = contextvars.copy_context().run
            self._reactor.callFromThread(lambda: maybeDeferred(run, publish).addBoth(results.put))
            if isinstance(result := results.get(), Failure):
                result.raiseException()
        finally:
            self._blocked.discard(results)

    def refuse_threads(self) -> None:
        """The service has stopped, so its reactor may never answer another thread."""
        self._refusing = True
        for results in self._blocked.copy():
            results.put(Failure(ServiceStopped(_STOPPED)))

    def workers(self, name: str, count: int) -> Workers:
        if not hasattr(self._reactor, "callFromThread"):
            raise ConfigError("threads needs a real reactor; on a Clock, use TestApp")
        return _Threads(self._reactor, name, count)

    def event_loop(self) -> Any:
        try:
            return asyncio.get_running_loop()
        except RuntimeError:
            raise ConfigError(
                f"asyncio=True needs the asyncio reactor, not {type(self._reactor).__name__}; "
                "run `twistd --reactor=asyncio`, or call asyncioreactor.install() first"
            ) from None


class _Threads:
    """Daemon threads, so that one which never returns cannot hold the process."""

    def __init__(self, reactor: Any, name: str, count: int) -> None:
        self._reactor = reactor
        self._count = count
        self._calls: SimpleQueue[Any] = SimpleQueue()
        self._results: deque[tuple[Deferred[Any], Any]] = deque()
        self._woken = False
        for number in range(count):
            threading.Thread(target=self._work, name=f"{name}-{number}", daemon=True).start()

    def submit(self, function: Callable[..., Any], *args: Any) -> Deferred[Any]:
        result: Deferred[Any] = Deferred()
        self._calls.put((result, contextvars.copy_context(), function, args))
        return result

    def stop(self) -> None:
        for _ in range(self._count):
            self._calls.put(None)

    def _work(self) -> None:
        for result, context, function, args in iter(self._calls.get, None):
            try:
                value = context.run(function, *args)
            except BaseException:
                value = Failure()
            self._results.append((result, value))
            # Waking the reactor is the dear part, so results that pile up share one wake.
            if not self._woken:
                self._woken = True
                self._reactor.callFromThread(self._report)

    def _report(self) -> None:
        self._woken = False
        for _ in range(len(self._results)):
            result, value = self._results.popleft()
            result.callback(value)
