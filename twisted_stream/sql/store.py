"""The SQL behind the relay and the commands. Every method blocks, and is for one thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from twisted_stream.errors import ConfigError, Unavailable
from twisted_stream.plumbing.logs import printable
from twisted_stream.sql.connections import Connection, Connector
from twisted_stream.sql.polling import Found, Poller, Want, hold, is_time
from twisted_stream.sql.schema import (
    DELAYED,
    INBOX,
    LEASE,
    OUTBOX,
    POSITION,
    READY,
    REFUSED,
    SCHEMA,
    VERSION,
)

LEASE_TIME = 10
INBOX_TIME = 14 * 24 * 3600
MAX_COUNTED = 1000
_PURGE = 1000


@dataclass
class Changes:
    """What the relay has learnt, and the table has yet to. Writing it twice does no harm."""

    confirmed: list[int] = field(default_factory=list)
    refused: list[tuple[int, str]] = field(default_factory=list)
    held: list[int] = field(default_factory=list)


class Backlog(NamedTuple):
    age: float = 0
    """Of the row that has waited longest since it could have gone."""
    refused: int = 0
    """Counted up to ``MAX_COUNTED``."""


@dataclass
class Round(Found):
    """The answer to one call of ``exchange``."""

    lease: float = 0
    """For how long, from the start of the call, the lease is ours."""
    is_new_lease: bool = False
    backlog: Backlog | None = None


def outage(error: BaseException) -> Unavailable:
    # Later lines may quote a row's values.
    return Unavailable(printable(f"the database failed: {error}".partition("\n")[0][:300]))


class Store:
    """One app's rows, on one connection."""

    def __init__(self, connector: Connector, app: str, holder: str) -> None:
        self.connector = connector
        self.app = app
        self._holder = holder
        self._dialect = connector.dialect
        self._poller = Poller(connector.dialect, app)
        self._connection: Connection | None = None
        self._next_purge = self._next_census = 0.0

    def open(self, create: bool) -> None:
        """Raises ``ConfigError`` unless the tables are there, or could be created."""
        version = self.version(create)
        if version is None and create:
            with self.transaction(starting=True) as db:
                db.lock_schema()
                for statement in self._dialect.tables().split(";")[:-1]:
                    db.write(statement)
            version = self.version()
        check_version(version)

    def version(self, create: bool = False) -> int | None:
        with self.transaction(starting=True, create=create) as db:
            if not db.read(self._dialect.has_table, SCHEMA):
                return None
            [(version,)] = db.read(f"select max(version) from {SCHEMA}")
            for table in (OUTBOX, LEASE, INBOX) if version == VERSION else ():
                db.read(f"select app from {table} limit 0")
            return None if version is None else int(version)

    def exchange(self, changes: Changes, want: Want | None) -> Round:
        """Keep or take the lease, write the changes, and read more rows."""
        result = Round()
        with self.transaction() as db:
            now = self._keep_lease(db, result, renew=bool(changes.refused or changes.held))
            self._write(db, changes, result)
            if result.lease and want is not None:
                if result.is_new_lease:
                    want = want._replace(seqs=[], keys=())
                self._poller.read(db, want, now, result)
            if result.lease and now >= self._next_purge:
                self._purge_inbox(db, now, result)
            if now >= self._next_census:
                self._next_census = now + 1
                result.backlog = self._backlog(db, now)
        return result

    def leave(self, changes: Changes) -> None:
        """Write the last changes, and let the next relay in at once."""
        with self.transaction() as db:
            ours = db.write(
                f"update {LEASE} set expires_at = 0 where app = ? and holder = ?",
                *(self.app, self._holder),
            )
            self._write(db, changes, Round(lease=ours))

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def census(self) -> Backlog:
        with self.transaction() as db:
            return self._backlog(db, db.read(f"select {self._dialect.now}")[0][0])

    def _backlog(self, db: Connection, now: float) -> Backlog:
        def first(since: str, state: str, order: str) -> str:
            return (
                f"(select {since} from {OUTBOX} where app = ? and {state} order by {order} limit 1)"
            )

        [(*times, refused)] = db.read(
            f"select {first('created_at', READY, POSITION)}, {first('due_at', DELAYED, 'due_at')}, "
            f"{first('coalesce(due_at, created_at)', 'held', POSITION)}, (select count(*) from "
            f"(select 1 from {OUTBOX} where app = ? and {REFUSED} limit {MAX_COUNTED}) as counted)",
            *[self.app] * 4,
        )
        return Backlog(now - min([now, *filter(is_time, times)]), refused)

    @contextmanager
    def transaction(self, starting: bool = False, create: bool = False) -> Iterator[Connection]:
        """A driver's error comes out as ``Unavailable``, or at a start maybe ``ConfigError``."""
        try:
            self._connection = self._connection or self.connector.connect(create)
            with self._connection.transaction(LEASE_TIME):
                yield self._connection
        except self.connector.error as error:
            self.close()
            if starting and self.connector.is_mistake(error):
                raise ConfigError(f"{outage(error)}; check [database] url") from None
            raise outage(error) from None

    def present(self, db: Connection, now: float) -> float:
        """The time to go by, given the database's. The test kit has its own."""
        return now

    def _keep_lease(self, db: Connection, result: Round, renew: bool) -> float:
        [(now, holder, expires_at)] = db.read(
            f"select {self._dialect.now}, holder, expires_at "
            f"from (select 1) as one left join {LEASE} on app = ?",
            self.app,
        )
        left = (expires_at or 0) - now
        result.is_new_lease = holder != self._holder
        if not (result.is_new_lease or renew) and left > LEASE_TIME * 2 / 3:
            result.lease = min(left, LEASE_TIME)
        # Only from the holder just seen, or a spell of somebody else's could go unnoticed.
        elif (left <= 0 or not result.is_new_lease) and db.write(
            f"insert into {LEASE} as old (app, holder, expires_at) values (?, ?, ?) "
            "on conflict (app) do update set holder = excluded.holder, "
            "expires_at = excluded.expires_at where old.holder = ? and old.expires_at = ?",
            *(self.app, self._holder, now + LEASE_TIME, holder, expires_at),
        ):
            result.lease = LEASE_TIME
        return self.present(db, now)

    def _write(self, db: Connection, changes: Changes, result: Round) -> None:
        if changes.confirmed:
            db.write(
                f"delete from {OUTBOX} where seq {self._dialect.is_among}",
                self._dialect.listed(changes.confirmed),
            )
        if result.lease and not result.is_new_lease:
            by_error: dict[str, list[int]] = {}
            for seq, error in changes.refused:
                by_error.setdefault(error, []).append(seq)
            hold(db, changes.held)
            for error, seqs in by_error.items():
                hold(db, seqs, error)

    def _purge_inbox(self, db: Connection, now: float, result: Round) -> None:
        old = f"from {INBOX} where created_at <= ? and app = ?"
        query = f"select created_at {old} order by created_at limit {_PURGE}"
        found = db.read(query, now - INBOX_TIME, self.app)
        if found:
            db.write(f"delete {old}", found[-1][0], self.app)
        if len(found) == _PURGE:
            result.more = True
        else:
            self._next_purge = now + 60


def check_version(version: int | None) -> None:
    if version is None:
        raise ConfigError(
            "the database lacks the outbox and inbox tables; run the SQL that `twisted-stream "
            "schema` prints, or set create = true under [database]"
        )
    if version != VERSION:
        raise ConfigError(
            f"the database's tables are of version {version}, and this release of twisted-stream "
            f"reads version {VERSION}; run the release that made them"
        )
