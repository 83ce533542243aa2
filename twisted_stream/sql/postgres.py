"""The kit's own connections to PostgreSQL. The only module that imports psycopg."""

import re
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, TransactionStatus

from twisted_stream.errors import ConfigError
from twisted_stream.sql.connections import URL_FORMS, Connection, Connector, Kept
from twisted_stream.sql.schema import POSTGRESQL

# Without these, a host that vanishes holds a call for a quarter of an hour.
_DEFAULTS: dict[str, Any] = {
    "fallback_application_name": "twisted_stream",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_SCHEMA_LOCK = 0x7477_7374
_OUTAGES = ("08", "53100", "53200", "53300", "57P", "58", "25006")
"""SQLSTATEs: no connection, no disk, memory or slot, a shutdown, I/O, and a demoted primary."""
# libpq gives no SQLSTATE for a refused connection.
_REFUSED = re.compile(r"authentication failed|no password supplied|does not exist|pg_hba\.conf")


class PostgresConnector(Connector):
    """A server, as libpq reads the URL."""

    dialect = POSTGRESQL
    error = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            # The driver's text may quote the password.
            raise ConfigError(f"{URL_FORMS}, with special characters %-encoded") from None
        # libpq would take the rest of such a password for the host, and its errors show that.
        if any("@" in str(given.get(part, ""))[1:] for part in ("host", "port", "dbname")):
            raise ConfigError(f'{URL_FORMS}; in a password, write "@" as %40 and "/" as %2F')
        self._options = _DEFAULTS | given
        self.label = f"{given.get('host', 'localhost')}/{given.get('dbname', '')}"

    def connect(self, create: bool = False) -> Connection:
        return _Postgres(_KeptPostgres.connect(autocommit=True, **self._options))

    def open(self, create: bool = False) -> Any:
        return psycopg.connect(**self._options)

    def is_mistake(self, error: Exception) -> bool:
        if state := getattr(error, "sqlstate", None):
            return not state.startswith((*_OUTAGES, "40", "55"))
        return bool(_REFUSED.search(str(error)))


class _KeptPostgres(Kept, psycopg.Connection[Any]):
    """What a handler gets as ``ctx.db``."""


class _Postgres(Connection):
    """Sets nothing beyond a transaction, so that it works behind a pooler."""

    dialect = POSTGRESQL

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        self._cursor = raw.cursor()
        self._prepares: bool | None = None

    def begin(self) -> None:
        self._prepares = None
        # At a third of the cost of a cursor's call, which shows in a small transaction.
        if self.raw.pgconn.exec_(b"begin").status != ExecStatus.COMMAND_OK:
            raise psycopg.OperationalError(self.raw.pgconn.error_message.decode(errors="replace"))

    def commit(self) -> None:
        psycopg.Connection.commit(self.raw)

    def rollback(self) -> None:
        if self.raw.pgconn.transaction_status != TransactionStatus.IDLE:
            try:
                psycopg.Connection.rollback(self.raw)
            except psycopg.Error:
                self.close()

    @property
    def can_commit(self) -> bool:
        return bool(self.raw.pgconn.transaction_status == TransactionStatus.INTRANS)

    def is_outage(self, error: BaseException) -> bool:
        state = error.sqlstate if isinstance(error, psycopg.Error) else None
        return bool(self.raw.closed or (state and state.startswith(_OUTAGES)))

    def lock_schema(self) -> None:
        self.read("select pg_advisory_xact_lock(?)", _SCHEMA_LOCK)

    def close(self) -> None:
        psycopg.Connection.close(self.raw)

    def _prepare(self, patience: float) -> None:
        # The table swings between empty and huge, so neither statistics nor an old plan will do.
        self._prepares = False
        self._cursor.execute(
            "begin isolation level read committed; set local jit = off; "
            "set local enable_seqscan = off; set local enable_bitmapscan = off; "
            "set local enable_sort = off; "
            f"set local idle_in_transaction_session_timeout = {int(patience * 1000)}",
            prepare=False,
        )

    def _execute(self, sql: str, values: Sequence[Any]) -> Any:
        query: Any = sql.replace("?", "%s")
        return self._cursor.execute(query, values or None, prepare=self._prepares, binary=True)
