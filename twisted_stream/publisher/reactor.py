"""A reactor for one thread, which the rest of the process does not know of."""

import math
import threading
from collections.abc import Callable
from select import POLLOUT
from typing import Any

from twisted.internet.pollreactor import PollReactor
from twisted.logger import Logger

_LONGEST_SLEEP = 3600

_log = Logger("twisted_stream.publisher")


class PrivateReactor(PollReactor):
    """Spends few system calls and wake-ups on a call from another thread.

    It uses ``poll``, whose state is all in the process. A forked child would share an epoll.
    """

    is_private = True
    """Tells ``host_endpoint`` to keep clear of the global reactor."""
    _registerAsIOThread = False
    waker: Any

    def __init__(self, before_sleep: Callable[[], None]) -> None:
        self.awake = threading.RLock()
        """Held by the reactor's thread, except while it sleeps."""
        self._before_sleep = before_sleep
        self._asleep = False
        # Re-entrant, since a signal handler may publish.
        self._waking = threading.RLock()
        super().__init__()  # type: ignore[no-untyped-call]

    def run_until_stopped(self) -> None:
        try:
            with self.awake:
                self.run(installSignalHandlers=False)
        finally:
            self.dispose()

    def dispose(self) -> None:
        # Under the lock, or a late caller could write to a number that another file has taken.
        with self._waking:
            self._asleep = False
            self.waker.connectionLost(None)

    def wakeUp(self) -> None:
        with self._waking:
            if self._asleep:
                self.waker.wakeUp()

    def mainLoop(self) -> None:
        while self._started:
            try:
                self._turn()
            except BaseException:
                _log.failure("unexpected error in the publisher's reactor")

    def _turn(self) -> None:
        self.runUntilCurrent()
        handle: Any = self._doReadOrWrite
        selectables = self._selectables
        # A socket nearly always has room, so write without asking first.
        for fd in list(self._writes):
            if getattr(writer := selectables.get(fd), "connected", False):
                handle(writer, fd, POLLOUT)
        timeout = self.timeout() if self.running else 0
        self._before_sleep()
        # A caller queues and then looks at this flag, so set it and then look at the queue.
        self._asleep = True
        if self.threadCallQueue:
            timeout = 0
        seconds = _LONGEST_SLEEP if timeout is None else min(timeout, _LONGEST_SLEEP)
        self.awake.release()
        try:
            events = self._poller.poll(math.ceil(seconds * 1000))
        finally:
            self._asleep = False
            self.awake.acquire()
        for fd, event in events:
            if fd in selectables:
                handle(selectables[fd], fd, event)
