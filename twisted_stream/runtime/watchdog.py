"""Naming the handler that blocks the reactor."""

import inspect
import sys
import threading
import time
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from twisted.application.service import Service

from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.waiting import Timer

BEAT = 0.2
HANDLER_LIMIT = 0.3
OTHER_LIMIT = 2


class Watchdog(Service):
    """Watches from a thread: that costs a message nothing, and sees a call that never returns."""

    def __init__(self, reactor: Any, subscribers: Iterable[Subscriber]) -> None:
        self.lag = 0.0
        """How late the reactor was for its latest beat, in seconds."""
        self._log = FaultLog("twisted_stream.runtime", reactor)
        self._timer = Timer(reactor, self._beat)
        self._stopped = threading.Event()
        self._due = 0.0
        self._handlers: dict[CodeType | None, list[str]] = {}
        for each in subscribers:
            for function in (each.handler, *each.options["middleware"]):
                self._handlers.setdefault(_code_of(function), []).append(each.name)

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        self._due = time.monotonic()
        self._beat()
        threading.Thread(
            target=self._watch, args=[threading.get_ident()], name="watchdog", daemon=True
        ).start()

    def stopService(self) -> None:
        super().stopService()  # type: ignore[no-untyped-call]
        self._timer.cancel()
        self._stopped.set()

    def _beat(self) -> None:
        now = time.monotonic()
        self.lag = max(0, now - self._due)
        self._due = now + BEAT
        self._timer.ensure(BEAT)

    def _watch(self, reactor_thread: int) -> None:
        reported = None
        while not self._stopped.wait(BEAT):
            due = self._due
            late = time.monotonic() - due
            if late > HANDLER_LIMIT and due != reported:
                frame = sys._current_frames().get(reactor_thread)
                if frame is not None and self._report(frame, late):
                    reported = due

    def _report(self, innermost: FrameType, late: float) -> bool:
        frame: FrameType | None = innermost
        while frame is not None and frame.f_code not in self._handlers:
            frame = frame.f_back
        if frame is not None:
            self._log.warn(
                "{subscriber}: its handler has blocked the reactor for {seconds:.1f} s at {where}, "
                "which holds up every connection; make it a plain `def` with threads=N",
                subscriber=" or ".join(self._handlers[frame.f_code]),
                seconds=late,
                where=_where(frame),
            )
        elif late > OTHER_LIMIT:
            self._log.warn(
                "the reactor has been blocked for {seconds:.1f} s at {where}",
                seconds=late,
                where=_where(innermost),
            )
        return frame is not None or late > OTHER_LIMIT


def _code_of(function: Any) -> CodeType | None:
    function = inspect.unwrap(getattr(function, "func", function))
    return getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None)


def _where(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
