"""Running one statement in a caller's transaction, whichever library holds it.

None of those libraries is imported: a connection is known by its class.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import iscoroutinefunction
from typing import Any

from twisted_stream.errors import ConfigError
from twisted_stream.sql.schema import DIALECTS, POSTGRESQL, SQLITE, Dialect

Statement = Callable[[Dialect], str]

_SUPPORTED = (
    "give a connection or a cursor of psycopg, sqlite3, Django or adbapi, a SQLAlchemy session or "
    "connection, or an asyncpg connection"
)
_PSYCOPG = {"psycopg", "psycopg2"}


def execute(connection: Any, statement: Statement, values: Sequence[Any]) -> int:
    """Returns how many rows it changed."""
    libraries = _libraries(connection.__class__)
    if _is_async(connection.__class__):
        raise ConfigError("this connection is for asyncio; await the method's _async form")
    if "sqlalchemy" in libraries:
        return _on_sqlalchemy(connection, statement, values)
    if "django" in libraries:
        return _on_django(getattr(connection, "db", connection), statement, values)
    if "twisted" in libraries and hasattr(connection, "reconnect"):
        # adbapi's wrappers: its transaction stands for a cursor, and its connection has them.
        connection = connection.cursor() if hasattr(connection, "cursor") else connection
    raw = _behind_cursor(connection)
    libraries = _libraries(raw.__class__)
    if "sqlite3" in libraries:
        dialect, mark = SQLITE, "?"
    elif libraries & _PSYCOPG and hasattr(raw, "cursor"):
        dialect, mark = POSTGRESQL, "%s"
    else:
        raise _unsupported(connection)
    _check_transaction(raw, raw)
    # A cursor of our own, so that the caller's keeps its results.
    cursor = raw.cursor()
    try:
        cursor.execute(_spelled(statement, dialect, mark), values)
        return int(cursor.rowcount)
    finally:
        cursor.close()


async def execute_async(connection: Any, statement: Statement, values: Sequence[Any]) -> int:
    libraries = _libraries(connection.__class__)
    if not _is_async(connection.__class__):
        raise ConfigError(
            f"a {type(connection).__name__} is no connection of asyncpg, or async one of psycopg "
            "or SQLAlchemy; for one that blocks, call the method without _async"
        )
    if "sqlalchemy" in libraries:
        session = connection() if callable(connection) else connection
        if not hasattr(session, "run_sync"):
            raise _unsupported(connection)
        return int(await session.run_sync(_on_sqlalchemy, statement, values))
    if "asyncpg" in libraries:
        if not hasattr(connection, "is_in_transaction"):
            raise _unsupported(connection)
        if not connection.is_in_transaction():
            raise _no_transaction()
        status = await connection.execute(_spelled(statement, POSTGRESQL, "${}"), *values)
        return int(status.rpartition(" ")[2])
    raw = _behind_cursor(connection)
    _check_transaction(raw, raw)
    return int((await raw.execute(_spelled(statement, POSTGRESQL, "%s"), values)).rowcount)


def _on_sqlalchemy(connection: Any, statement: Statement, values: Sequence[Any]) -> int:
    if hasattr(connection, "flush"):
        # The order of a key rests on the locks that the pending changes take.
        if connection.autoflush:
            connection.flush()
        connection = connection.connection()
    if not hasattr(connection, "in_transaction"):
        raise _unsupported(connection)
    dialect = _dialect(connection.dialect.name)
    if not connection.in_transaction():
        connection.begin()
    pooled = connection.connection
    _check_transaction(pooled.dbapi_connection, pooled.driver_connection)
    text = sys.modules["sqlalchemy"].text(_spelled(statement, dialect, ":p{}"))
    named = {f"p{number}": value for number, value in enumerate(values, 1)}
    return int(connection.execute(text, named).rowcount)


def _on_django(database: Any, statement: Statement, values: Sequence[Any]) -> int:
    if not hasattr(database, "vendor"):
        raise _unsupported(database)
    dialect = _dialect(database.vendor)
    if not database.in_atomic_block and database.get_autocommit():
        raise _no_transaction("call it inside transaction.atomic()")
    with database.cursor() as cursor:
        cursor.execute(_spelled(statement, dialect, "%s"), values)
        return int(cursor.rowcount)


def _behind_cursor(connection: Any) -> Any:
    return connection.connection if hasattr(connection, "fetchone") else connection


def _check_transaction(dbapi: Any, driver: Any) -> None:
    autocommit = getattr(dbapi, "autocommit", None)
    if not isinstance(autocommit, bool):
        # sqlite3's older switch.
        autocommit = dbapi.isolation_level is None
    if autocommit and not _in_transaction(driver):
        raise _no_transaction()


def _in_transaction(driver: Any) -> bool:
    if hasattr(driver, "in_transaction"):
        return bool(driver.in_transaction)
    if hasattr(driver, "is_in_transaction"):
        return bool(driver.is_in_transaction())
    return bool(driver.info.transaction_status)


@lru_cache(64)
def _libraries(cls: type) -> frozenset[str]:
    return frozenset(each.__module__.partition(".")[0] for each in cls.__mro__)


@lru_cache(64)
def _is_async(cls: type) -> bool:
    libraries = _libraries(cls)
    return "asyncpg" in libraries or (
        not libraries.isdisjoint({"psycopg", "sqlalchemy"})
        and iscoroutinefunction(getattr(cls, "execute", None))
    )


@lru_cache(64)
def _spelled(statement: Statement, dialect: Dialect, mark: str) -> str:
    first, *rest = statement(dialect).split("?")
    return first + "".join(mark.format(number) + part for number, part in enumerate(rest, 1))


def _dialect(name: str) -> Dialect:
    if name not in DIALECTS:
        raise ConfigError(f"the database must be PostgreSQL or SQLite, not {name}")
    return DIALECTS[name]


def _unsupported(connection: object) -> ConfigError:
    return ConfigError(f"a {type(connection).__name__} holds no transaction; {_SUPPORTED}")


def _no_transaction(advice: str = "begin one first") -> ConfigError:
    return ConfigError(
        "the connection is in autocommit with no transaction open, so the row would commit apart "
        f"from your other work; {advice}"
    )
