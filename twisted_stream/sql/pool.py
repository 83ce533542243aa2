"""The connections of handlers' threads, and their wait for a database that is away."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from twisted_stream.backoff import Backoff
from twisted_stream.context import Context
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.sql.connections import Connection, Connector
from twisted_stream.sql.store import outage

T = TypeVar("T")


class Pool:
    """Has at most one connection for each thread at work. With no ``backoff``, none waits."""

    def __init__(self, connector: Connector, log: FaultLog, backoff: Backoff | None) -> None:
        self._connector = connector
        self._log = log
        self._backoff = backoff
        self._idle: list[Connection] = []
        self._waiting: dict[int, str] = {}
        self._is_closed = False

    def problem(self) -> str | None:
        return next(iter(self._waiting.copy().values()), None)

    def begin(
        self, ctx: Context, first: Callable[[Connection, list[str]], T], ids: list[str]
    ) -> tuple[Connection, T] | None:
        """Open a transaction and run ``first`` in it, however long that takes.

        The message waits here, and so the rest at the broker. ``None`` if it is wanted back.
        """
        failures = 0
        try:
            while True:
                db = None
                try:
                    db = self._take()
                    db.begin()
                    return db, first(db, ids)
                except self._connector.error as error:
                    if db is not None:
                        db.close()
                    self._close_idle()
                    failures += 1
                    # The first may only mean that an idle connection had been dropped.
                    if failures > 1:
                        self._waiting[threading.get_ident()] = self.note_outage(error)
                        if not self._backoff or ctx.stopping.wait(self._backoff(failures - 1)):
                            return None
        finally:
            if failures:
                self._waiting.pop(threading.get_ident(), None)

    def note_outage(self, error: Exception) -> str:
        text = str(outage(error))
        self._log.warn("inbox: {error}; this costs the message no attempt", error=text)
        return text

    def give_back(self, db: Connection) -> None:
        db.rollback()
        self._idle.append(db)
        if self._is_closed:
            self._close_idle()

    def close(self) -> None:
        self._is_closed = True
        self._close_idle()

    def _take(self) -> Connection:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        return self._connector.connect()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()
