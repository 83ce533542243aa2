"""The kit's own connections. Every method blocks, so none is for the reactor's thread."""

import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from twisted_stream.errors import ConfigError
from twisted_stream.sql.schema import SQLITE, Dialect

MEMORY = ":memory:"
URL_FORMS = 'url must be "postgresql://USER:PASSWORD@HOST/NAME" or "sqlite:PATH"'


class Kept:
    """Mixed into a driver's connection, so that a handler cannot end our transaction early."""

    def commit(self, *_: object) -> NoReturn:
        raise ConfigError(
            "the handler's outcome ends ctx.db's transaction, so leave out commit, rollback, "
            "close, executescript and `with ctx.db`; to undo a part, use a savepoint"
        )

    rollback = close = executescript = __enter__ = commit


class Connection:
    """One thread's connection."""

    dialect: Dialect
    raw: Any
    """The driver's."""

    def read(self, sql: str, *values: Any) -> list[Any]:
        return list(self._execute(sql, values).fetchall())

    def write(self, sql: str, *values: Any) -> int:
        """Returns how many rows it changed."""
        return int(self._execute(sql, values).rowcount)

    @contextmanager
    def transaction(self, patience: float) -> Iterator[None]:
        """For the kit's own statements. If it idles for ``patience``, its locks may be taken."""
        try:
            self._prepare(patience)
            yield
            self.commit()
        except BaseException:
            self.rollback()
            raise

    def begin(self) -> None:
        """Open a transaction that will write."""
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def rollback(self) -> None:
        """Never raises."""
        raise NotImplementedError

    @property
    def can_commit(self) -> bool:
        """Whether the transaction is still open, and has not been aborted."""
        raise NotImplementedError

    def is_outage(self, error: BaseException) -> bool:
        """Whether the database failed, rather than the statement. Ask before ``rollback``."""
        raise NotImplementedError

    def lock_schema(self) -> None:
        """Keep other processes from creating the tables meanwhile."""
        self.begin()

    def close(self) -> None:
        raise NotImplementedError

    def _prepare(self, patience: float) -> None:
        raise NotImplementedError

    def _execute(self, sql: str, values: Sequence[Any]) -> Any:
        raise NotImplementedError


class Connector:
    """A database, by its URL. Building one does no I/O."""

    dialect: Dialect
    error: type[Exception]
    """The base of the driver's errors."""
    label: str
    """Names it with no secret."""

    def connect(self, create: bool = False) -> Connection:
        raise NotImplementedError

    def open(self, create: bool = False) -> Any:
        """A connection as the driver makes it."""
        raise NotImplementedError

    def exists(self) -> bool:
        """False for one that ``create`` would make."""
        return True

    def is_mistake(self, error: Exception) -> bool:
        """Whether waiting would not mend this failure of a start."""
        raise NotImplementedError


def sqlite_path(url: str) -> str:
    path = url.removeprefix("sqlite:")
    if not path or path.startswith("//") or "\0" in path:
        raise ConfigError(f'{URL_FORMS}, as in "sqlite:shop.db" or "sqlite:/var/lib/shop.db"')
    return path


class SqliteConnector(Connector):
    """A file, or memory that this object's connections share. ``patience`` is for its lock."""

    dialect = SQLITE
    error = sqlite3.Error

    def __init__(self, path: str, patience: float = 5) -> None:
        self.label = path
        self.patience = patience
        # SQLite's own waiting is by sleeps, in which busy threads starve the rest.
        self.turn = threading.Lock()
        self._is_file = path != MEMORY
        self._uri = (
            f"{Path(path).absolute().as_uri()}?mode=rw"
            if self._is_file
            else f"file:/{os.urandom(8).hex()}?vfs=memdb&mode=rw"
        )

    def open(self, create: bool = False, **options: Any) -> Any:
        uri = self._uri + "c" * (create or not self._is_file)
        return sqlite3.connect(
            uri, timeout=self.patience, uri=True, check_same_thread=False, **options
        )

    def connect(self, create: bool = False) -> Connection:
        raw = self.open(create, isolation_level=None, factory=_KeptSqlite)
        try:
            if self._is_file:
                raw.execute("pragma journal_mode = wal")
        except sqlite3.Error:
            sqlite3.Connection.close(raw)
            raise
        return _Sqlite(raw, self)

    def exists(self) -> bool:
        return not self._is_file or os.path.exists(self.label)

    def is_mistake(self, error: Exception) -> bool:
        return _code(error) not in _BUSY


class _KeptSqlite(Kept, sqlite3.Connection):
    """What a handler gets as ``ctx.db``."""


_BUSY = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL}
_OUTAGES = {*_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN}


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class _Sqlite(Connection):
    """Takes the write lock only when it first writes, so that a poll blocks no writer."""

    dialect = SQLITE

    def __init__(self, raw: sqlite3.Connection, connector: SqliteConnector) -> None:
        self.raw = raw
        self._connector = connector
        self._has_turn = False
        self._cursor = raw.cursor()

    def write(self, sql: str, *values: Any) -> int:
        if not self._has_turn:
            self.begin()
        return super().write(sql, *values)

    def begin(self) -> None:
        if not self._connector.turn.acquire(timeout=self._connector.patience):
            error = sqlite3.OperationalError("database is locked")
            error.sqlite_errorcode = sqlite3.SQLITE_BUSY
            raise error
        self._has_turn = True
        self._cursor.execute("begin immediate")

    def commit(self) -> None:
        if self._has_turn:
            self._cursor.execute("commit")
            self._end_turn()

    def rollback(self) -> None:
        with suppress(sqlite3.Error):
            sqlite3.Connection.rollback(self.raw)
        self._end_turn()

    @property
    def can_commit(self) -> bool:
        return bool(self.raw.in_transaction)

    def is_outage(self, error: BaseException) -> bool:
        return _code(error) in _OUTAGES

    def close(self) -> None:
        sqlite3.Connection.close(self.raw)
        self._end_turn()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._connector.turn.release()

    def _prepare(self, patience: float) -> None:
        """The first write begins the transaction."""

    def _execute(self, sql: str, values: Sequence[Any]) -> Any:
        return self._cursor.execute(sql, values)
