"""One run of a service that only publishes, in a thread of its own."""

import threading
import time
from collections.abc import Callable
from typing import Any

from twisted.python.failure import Failure

from twisted_stream.errors import ConfigError, PublishAllError, PublishTimeout, ServiceStopped
from twisted_stream.interfaces import name_of
from twisted_stream.plumbing.waiting import Timer
from twisted_stream.publisher.calls import Call, answer
from twisted_stream.publisher.reactor import PrivateReactor
from twisted_stream.runtime.service import StreamService

NOTICEABLE = 0.05
"""A longer wait for the reactor is taken off a call's timeout."""
GOODBYE = 5
"""How long the brokers get to close, once the calls have ended."""


class Session:
    """Lasts until ``close`` or a fatal error. The public methods are for other threads."""

    def __init__(self, build: Callable[..., StreamService], shutdown_timeout: float) -> None:
        self.is_over = False
        """It takes no more calls."""
        self.reactor = reactor = PrivateReactor(self._answer)
        self._shutdown_timeout = shutdown_timeout
        self._calls: set[Call] = set()
        self._ended_calls: list[Call] = []
        self._is_ready = self._is_closing = self._is_stopping = self._has_ended = False
        self._fatal: BaseException | None = None
        self._flush_limit = Timer(reactor, self._stop)
        self.thread = threading.Thread(target=self._run, name="twisted-stream", daemon=True)
        try:
            self._service = build(reactor=reactor, on_fatal=self._on_fatal)
        except BaseException:
            reactor.dispose()
            raise

    def start(self) -> None:
        try:
            self.thread.start()
        except BaseException:
            self.begin_close()  # After a Ctrl-C, the thread runs all the same.
            raise

    def submit(self, call: Call) -> None:
        if threading.get_ident() == self.thread.ident and self.thread.is_alive():
            raise ConfigError(
                "a publish middleware or a codec called its own Publisher, which would wait for "
                "itself; in a middleware, call call_next again"
            )
        self.reactor.callFromThread(self._begin, call)
        if self._has_ended and call.unanswered.locked():
            raise self._fatal or _closed(call)

    def cancel(self, call: Call) -> None:
        self.reactor.callFromThread(self._cancel, call)

    def begin_close(self) -> None:
        self.is_over = True
        self.reactor.callFromThread(self._close)

    def join(self) -> None:
        if self.thread.is_alive() and threading.current_thread() is not self.thread:
            self.thread.join(self._shutdown_timeout + GOODBYE)

    def _run(self) -> None:
        try:
            self.reactor.callWhenRunning(self._start)
            self.reactor.run_until_stopped()
        finally:
            self.is_over = self._has_ended = True
            self.reactor.runUntilCurrent()
            self._answer()

    def _start(self) -> None:
        service = self._service
        # The watchdog: there is no handler to watch, and its beats would wake an idle process.
        for child in set(service) - set(service.brokers.values()):
            child.disownServiceParent()
        service.startService()
        service.ready().addCallbacks(self._on_ready, lambda _: None)

    def _on_ready(self, _: None) -> None:
        self._is_ready = True

    def _on_fatal(self, failure: Failure) -> None:
        self._fatal = failure.value
        self.is_over = True
        self._stop()

    def _begin(self, call: Call) -> None:
        self._calls.add(call)
        options, left = call.options, call.deadline - time.monotonic()
        try:
            if self._is_closing or self._is_stopping:
                raise _closed(call)
            if left < call.timeout - NOTICEABLE:
                if left < 0.01:
                    raise PublishTimeout(f"{_label(call)}: it was not sent within its timeout")
                options = {**options, "timeout": round(left, 2)}
            call.receipt = call.context.run(
                call.method, self._service, call.destination, call.payload, **options
            )
        except Exception:
            self._end(Failure(), call)
        else:
            call.receipt.addBoth(self._end, call)

    def _cancel(self, call: Call) -> None:
        if call.receipt is not None:
            call.receipt.cancel()

    def _end(self, failure: Any, call: Call) -> None:
        call.receipt = None
        if failure is not None:
            call.error = self._explained(failure.value, call)
        self._calls.remove(call)
        self._ended_calls.append(call)
        if self._is_closing and not self._calls:
            self._stop()

    def _answer(self) -> None:
        # Left until the reactor is about to sleep, so that a caller wakes to a free interpreter.
        if self._ended_calls:
            calls, self._ended_calls = self._ended_calls, []
            answer(calls)

    def _explained(self, error: BaseException, call: Call) -> BaseException:
        """The service's errors speak of a start and a stop that the caller has not seen."""
        causes = error.failures.values() if isinstance(error, PublishAllError) else [error]
        if self._fatal and not self._is_ready:
            return self._fatal
        if not any(isinstance(each, PublishTimeout) for each in causes):
            return error
        brokers = self._service.status().brokers
        problems = "".join(f"; broker {name}: {it}" for name, it in brokers.items() if it)
        if not self._is_ready:
            what = f"nothing was sent within {call.timeout:g} s"
            return PublishTimeout(f"{_label(call)}: {what}{problems}")
        error.args = (f"{error}{problems}",)
        return error

    def _close(self) -> None:
        self._is_closing = True
        # Not left to the service, whose stop gives up on what waits for its start.
        if self._calls:
            self._flush_limit.ensure(self._shutdown_timeout)
        else:
            self._stop()

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._service.stopService().addCallback(lambda _: self.reactor.stop())


def overdue(call: Call) -> PublishTimeout:
    return PublishTimeout(
        f"{_label(call)}: no answer within {call.timeout:g} s, as the publisher's thread is "
        "held up; the broker may or may not have the message"
    )


def _label(call: Call) -> str:
    return f'cannot publish to "{name_of(call.destination)}"'


def _closed(call: Call) -> ServiceStopped:
    return ServiceStopped(f"{_label(call)}: the publisher is closed")
