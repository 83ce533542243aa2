"""A service's database: its tables, its relay and its handlers' transactions."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.backoff import Backoff
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import Retrier
from twisted_stream.plumbing.waiting import within
from twisted_stream.runtime.executors import Workers
from twisted_stream.runtime.plugins import Plugin, PluginHost
from twisted_stream.runtime.service import StreamService
from twisted_stream.sql.connections import URL_FORMS, Connector, SqliteConnector, sqlite_path
from twisted_stream.sql.pool import Pool
from twisted_stream.sql.relay import RECONNECT, Pace, Relay
from twisted_stream.sql.schema import POSTGRESQL, SQLITE, Dialect
from twisted_stream.sql.store import MAX_COUNTED, Store
from twisted_stream.sql.transactions import Transactional


def attach_database(service: StreamService, url: str, *, create: bool = False) -> None:
    """Give a service that has not started what ``[database]`` would. It does no I/O.

    With ``create``, the start makes the tables if they are missing.
    """
    store = Store(connector_for(url), service.app.name, os.urandom(8).hex())
    Database(service.plugin_host, store, create, Pace(), RECONNECT).attach()


def dialect_of(url: object) -> Dialect:
    scheme = url.partition(":")[0] if isinstance(url, str) else None
    if scheme not in ("postgresql", "postgres", "sqlite"):
        raise ConfigError(URL_FORMS)
    return SQLITE if scheme == "sqlite" else POSTGRESQL


def connector_for(url: str) -> Connector:
    if dialect_of(url) is SQLITE:
        return SqliteConnector(sqlite_path(url))
    try:
        from twisted_stream.sql.postgres import PostgresConnector
    except ImportError as error:
        raise ConfigError(
            "PostgreSQL needs an extra: pip install 'twisted-stream[postgres]'"
        ) from error
    return PostgresConnector(url)


class Database:
    """The service's resource. The store has a thread to itself."""

    def __init__(
        self, host: PluginHost, store: Store, create: bool, pace: Pace, backoff: Backoff | None
    ) -> None:
        self.relay = Relay(host, store, self._submit, pace)
        self._host = host
        self._store = store
        self._create = create
        self._log = FaultLog("twisted_stream.sql", host.reactor)
        self.pool = Pool(store.connector, self._log, backoff)
        self._thread: Workers | None = None
        self._problem: str | None = "not connected yet"

    def attach(self) -> None:
        self._host.add(Plugin("database", resource=self, wrap_handler=self._wrap))

    async def open(self) -> None:
        def failed(error: Exception) -> None:
            self._problem = str(error)
            self._log.warn("{error}; trying again", error=self._problem)

        self._thread = self._host.executors.workers("database", 1)
        retrier = Retrier(self._host.reactor, self._host.random, RECONNECT)
        await retrier.run(lambda: self._submit(self._store.open, self._create), failed)
        self._problem = None

    def start(self) -> None:
        self.relay.start()

    async def close(self, deadline: float) -> None:
        await self.relay.stop(deadline)
        if self._thread is not None:
            self._submit(self.pool.close)
            closing = self._submit(self._store.close)
            self._thread.stop()
            # The thread may be stuck on a server that is gone; it closes when it can.
            await within(self._host.reactor, 0.5, closing)

    def problem(self) -> str | None:
        return self._problem or self.relay.problem() or self.pool.problem()

    def gauges(self) -> Iterator[tuple[str, str, float]]:
        relay = self.relay
        yield "outbox_oldest_seconds", "How long the oldest due row has waited.", relay.oldest
        yield "outbox_refused", f"Rows set aside, up to {MAX_COUNTED}.", relay.backlog.refused
        yield "outbox_leader", "1 while this process is the relay.", relay.leads

    def _wrap(self, subscriber: Subscriber, handler: Callable[..., Any]) -> Callable[..., Any]:
        has_inbox = subscriber.options["inbox"]
        return Transactional(subscriber, handler, self.pool) if has_inbox else handler

    def _submit(self, function: Callable[..., Any], *args: Any) -> Deferred[Any]:
        assert self._thread is not None
        return self._thread.submit(function, *args)
