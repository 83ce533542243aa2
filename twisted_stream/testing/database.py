"""The app's database in a test: the real relay and inbox, on the test's clock."""

import math

from twisted_stream.runtime.plugins import PluginHost
from twisted_stream.sql.connections import MEMORY, Connection, Connector, SqliteConnector
from twisted_stream.sql.database import Database, connector_for
from twisted_stream.sql.polling import Want
from twisted_stream.sql.relay import Pace
from twisted_stream.sql.schema import INBOX, OUTBOX
from twisted_stream.sql.store import Changes, Round, Store
from twisted_stream.testing.clock import EPOCH, SteppedClock

AHEAD = 4_000_000_000
"""The test's time starts here in the tables, so that a row with a real time is seen to be new."""


class TestDatabase:
    """Outlives the service's runs, as a server would."""

    __test__ = False

    def __init__(self, url: str | None, clock: SteppedClock) -> None:
        self._connector = connector = connector_for(url or f"sqlite:{MEMORY}")
        if isinstance(connector, SqliteConnector):
            # Whoever has the lock runs in this thread, and cannot give it up meanwhile.
            connector.patience = 0
        self._clock = clock
        self._run: tuple[Database, Store] | None = None
        # First, since memory lasts only as long as some connection to it.
        self.connection = connector.open(create=True)
        store = _ClockedStore(connector, "", clock)
        try:
            store.open(create=True)
        finally:
            store.close()

    def attach(self, host: PluginHost, app: str) -> None:
        store = _ClockedStore(self._connector, app, self._clock)
        database = Database(host, store, False, Pace(busy=0, idle=math.inf), backoff=None)
        database.attach()
        self._run = database, store

    def poll(self) -> None:
        """The test or a handler may have committed rows."""
        if self._run is not None:
            self._run[0].relay.poll()

    def kill(self) -> None:
        if self._run is not None:
            (database, store), self._run = self._run, None
            database.relay.abandon()
            database.pool.close()
            store.close()

    def close(self) -> None:
        self.connection.close()


class _ClockedStore(Store):
    """Moves each new row from the database's time to the test's, keeping its delay."""

    def __init__(self, connector: Connector, app: str, clock: SteppedClock) -> None:
        # One holder for all runs, so that none waits for the lease of a crashed one.
        super().__init__(connector, app, "TestApp")
        self._clock = clock

    def exchange(self, changes: Changes, want: Want | None) -> Round:
        answer = super().exchange(changes, want)
        answer.lease = answer.lease and math.inf
        return answer

    def present(self, db: Connection, now: float) -> float:
        now = AHEAD + self._clock.seconds() - EPOCH
        new = f"created_at = ? where created_at < {AHEAD} and app = ?"
        delay = "round((due_at - created_at) * 1000) / 1000"
        db.write(f"update {OUTBOX} set due_at = ? + {delay}, {new}", now, now, self.app)
        db.write(f"update {INBOX} set {new}", now, self.app)
        return now
