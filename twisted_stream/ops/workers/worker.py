"""One worker, as its parent knows it."""

import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any, Protocol

from twisted.internet.defer import Deferred
from twisted.internet.error import ProcessExitedAlready
from twisted.internet.protocol import ProcessProtocol
from twisted.logger import Logger
from twisted.python.failure import Failure

from twisted_stream.ops.workers.child import ANSWERS, QUESTIONS, ROLE
from twisted_stream.plumbing.waiting import Latch, Timer, within

ANSWER_TIMEOUT = 2
LAST_OUTPUT = 0.2
"""Seconds for which an ended worker's pipes are read, since its own children may hold them open."""

_TWISTD = "from twisted.scripts.twistd import run; run()"
_log = Logger("twisted_stream.workers")


class Parent(Protocol):
    def write_log(self, level: str, line: str) -> None: ...
    def worker_is_ready(self) -> None: ...
    def worker_ended(self, worker: "Worker", how: str) -> None: ...


class Worker(ProcessProtocol):
    """A ``twistd ruststream`` of its own, spawned rather than forked."""

    transport: Any

    def __init__(self, reactor: Any, parent: Parent, role: str, arguments: list[str]) -> None:
        self.role = role
        self.is_ready = False
        self.fatal: str | None = None
        self.began_at: float = reactor.seconds()
        self.latest: dict[str, Any] = {}
        """Its latest answer to each question."""
        self.ended: Latch[None] = Latch()
        self._reactor = reactor
        self._parent = parent
        self._asked: dict[str, Latch[None]] = {}
        self._unfinished: dict[int, bytes] = {}
        self._closer = Timer(reactor, lambda: self.transport.loseConnection())
        reactor.spawnProcess(
            self,
            sys.executable,
            [sys.executable, "-c", _TWISTD, *arguments],
            env={**os.environ, ROLE: role},
            childFDs={0: "w", 1: "r", 2: "r", QUESTIONS: "w", ANSWERS: "r"},
        )
        self.transport.closeStdin()

    def ask(self, question: str) -> Deferred[bool]:
        """Fires with whether a new answer has come to ``latest`` in time."""
        if question not in self._asked:
            self._asked[question] = Latch()
            with suppress(KeyError):  # It has been told to stop, and hears no more.
                self.transport.writeToChild(QUESTIONS, f"{question}\n".encode())
        return within(self._reactor, ANSWER_TIMEOUT, self._asked[question].wait())

    def stop(self) -> None:
        # Not by a signal: Ctrl-C and systemd send one too, and a second would stop it at once.
        self.transport.closeChildFD(QUESTIONS)

    def kill(self) -> None:
        with suppress(ProcessExitedAlready):
            self.transport.signalProcess("KILL")

    def childDataReceived(self, childFD: int, data: bytes) -> None:
        *lines, self._unfinished[childFD] = (self._unfinished.get(childFD, b"") + data).split(b"\n")
        for line in lines:
            if childFD == ANSWERS:
                self._heard(*json.loads(line))
            else:
                _log.warn(
                    "worker {role}: {text}", role=self.role, text=line.decode(errors="replace")
                )

    def processExited(self, reason: Failure) -> None:
        self._closer.ensure(LAST_OUTPUT)

    def processEnded(self, reason: Failure) -> None:
        self._closer.cancel()
        status: Any = reason.value
        how = (
            f"of {signal.Signals(status.signal).name}"
            if status.signal
            else f"with code {status.exitCode}"
        )
        self._parent.worker_ended(self, how)
        self.ended.set(None)

    def _heard(self, kind: str, value: Any) -> None:
        if kind == "log":
            self._parent.write_log(*value)
        elif kind == "fatal":
            self.fatal = value
        elif kind == "ready":
            self.is_ready = True
            self._parent.worker_is_ready()
        else:
            self.latest[kind] = value
            self._asked.pop(kind, Latch()).set(None)
