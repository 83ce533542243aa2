"""The SQL behind the relay and the commands. Every method blocks, and is for one thread."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twisted_stream.errors import ConfigError, Unavailable
from twisted_stream.plumbing.logs import printable
from twisted_stream.sql.connections import Connection, Connector
from twisted_stream.sql.rows import Row
from twisted_stream.sql.schema import (
    DELAYED,
    FOLLOWING,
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
SMALL_BODY = 16 * 1024
"""A larger one is read apart, as far as there is room for it."""

_KEYS_A_ROUND = 200
_ROWS_A_KEY = 200
_PURGE = 1000

_FIELDS = ", ".join(Row._fields).replace(
    "body", f"case when length(cast(body as {{binary}})) <= {SMALL_BODY} then {{body}} end"
)
_SAME_KEY = f"select 1 from {OUTBOX} where app = o.app and key = o.key"
# Scalar subqueries, which a planner can only run as one probe of an index for each row.
_IS_BEHIND = (
    f"case when key <> '' then coalesce(({_SAME_KEY} and {REFUSED} limit 1), "
    f"({_SAME_KEY} and {FOLLOWING} limit 1)) end"
)
_NEXT_KEY = f"select key from {OUTBOX} where app = ? and {FOLLOWING} and key > {{}} order by key"
_FOLLOWED_KEYS = (
    f"with recursive keys (found) as (select ({_NEXT_KEY.format('?')} limit 1) union all "
    f"select ({_NEXT_KEY.format('found')} limit 1) from keys where found is not null) "
    f"select found, (select 1 from {OUTBOX} where app = ? and key = found and {REFUSED} limit 1) "
    f"from keys where found is not null limit {_KEYS_A_ROUND}"
)


@dataclass
class Changes:
    """What the relay has learnt, and the table has yet to. Writing it twice does no harm."""

    confirmed: list[int] = field(default_factory=list)
    refused: list[tuple[int, str]] = field(default_factory=list)
    held: list[int] = field(default_factory=list)


class Want(NamedTuple):
    """What the relay has room for, and what it has in hand already."""

    rows: int
    bytes: int
    seqs: list[int]
    keys: Collection[Any]


class Backlog(NamedTuple):
    age: float = 0
    """Of the row that has waited longest since it could have gone."""
    refused: int = 0
    """Counted up to ``MAX_COUNTED``."""


@dataclass
class Round:
    """The answer to one call of ``exchange``."""

    lease: float = 0
    """For how long, from the start of the call, the lease is ours."""
    is_new_lease: bool = False
    rows: list[Any] = field(default_factory=list)
    more: bool = False
    next_due: float | None = None
    """Seconds until the next delayed row is due."""
    backlog: Backlog | None = None


def outage(error: BaseException) -> Unavailable:
    # Later lines may quote a row's values.
    return Unavailable(printable(f"the database failed: {error}".partition("\n")[0][:300]))


class Store:
    """One app's rows.

    A key's held rows always precede its others, so that reading those first keeps its order.
    """

    def __init__(self, connector: Connector, app: str, holder: str) -> None:
        self.connector = connector
        self.app = app
        self._holder = holder
        self._dialect = dialect = connector.dialect
        self._fields = _FIELDS.format(binary=dialect.binary, body=f"cast(body as {dialect.binary})")
        self._connection: Connection | None = None
        self._swept_to = ""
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
                self._read(db, want, now, result)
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
        return Backlog(now - min([now, *filter(_is_time, times)]), refused)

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
            self._hold(db, changes.held)
            for error, seqs in by_error.items():
                self._hold(db, seqs, error)

    def _hold(self, db: Connection, seqs: list[int], error: str | None = None) -> None:
        if seqs:
            db.write(
                f"update {OUTBOX} set held = true, error = ? where seq {self._dialect.is_among}",
                *(error, self._dialect.listed(seqs)),
            )

    def _read(self, db: Connection, want: Want, now: float, result: Round) -> None:
        def unheld(state: str, order: str, most: int, *values: Any, lock: str = "") -> list[Any]:
            found = db.read(
                f"select {self._fields}, {_IS_BEHIND} from {OUTBOX} as o where app = ? and {state} "
                f"and seq {dialect.is_not_among} order by {order} limit {most}{lock}",
                *(self.app, *values, in_hand),
            )
            result.more |= len(found) == most
            if behind := [row[0] for row in found if row[-1]]:
                self._hold(db, behind)
                result.more = True
                return [row for row in found if not row[-1]]
            return found

        dialect, in_hand = self._dialect, self._dialect.listed(want.seqs)
        rows = self._following(db, want.rows // 2, want.keys, result)
        # A subquery each, since SQLite would not use the index for "or".
        soonest = f"select due_at from {OUTBOX} where app = ? and {DELAYED} and due_at {{}} ?"
        [(is_due, next_due)] = db.read(
            f"select ({soonest.format('<=')} order by due_at limit 1), "
            f"({soonest.format('>')} order by due_at limit 1)",
            *(self.app, now) * 2,
        )
        result.next_due = next_due - now if _is_time(next_due) else None
        if is_due is not None:
            most = (want.rows - len(rows)) // 2
            state = f"{DELAYED} and due_at <= ?"
            rows += unheld(state, "due_at, seq", most, now, lock=dialect.unlocked)
        rows += unheld(READY, POSITION, want.rows - len(rows))
        result.rows = self._with_large_bodies(db, rows, want.bytes, result)

    def _following(
        self, db: Connection, most: int, busy: Collection[Any], result: Round
    ) -> list[Any]:
        """The first held rows of keys that are free to go on. Each round looks at a few keys."""
        keys = db.read(_FOLLOWED_KEYS, self.app, self._swept_to, self.app, self.app)
        rows: list[Any] = []
        for key, is_refused in keys:
            if len(rows) >= most:
                break
            self._swept_to = key
            if not (is_refused or key in busy):
                rows += db.read(
                    f"select {self._fields}, null from {OUTBOX} where app = ? and key = ? "
                    f"and {FOLLOWING} order by {POSITION} "
                    f"limit {min(_ROWS_A_KEY, most - len(rows))}",
                    *(self.app, key),
                )
        else:
            if len(keys) < _KEYS_A_ROUND:
                self._swept_to = ""
        result.more |= bool(rows)
        return rows

    def _with_large_bodies(
        self, db: Connection, rows: list[Any], room: int, result: Round
    ) -> list[Any]:
        large = [row[0] for row in rows if row[5] is None]
        if not large:
            return rows
        dialect, body = self._dialect, f"cast(body as {self._dialect.binary})"

        def of(column: str, seqs: list[int]) -> dict[int, Any]:
            query = f"select seq, {column} from {OUTBOX} where seq {dialect.is_among}"
            return dict(db.read(query, dialect.listed(seqs)))

        sizes, fitting = of(f"length({body})", large), []
        for seq in large:
            if room <= 0:
                # All that follow wait too, or a small row would pass a large one of its key.
                rows, result.more = rows[: [row[0] for row in rows].index(seq)], True
                break
            room -= sizes.get(seq, 0)
            fitting.append(seq)
        bodies = of(body, fitting)
        return [
            row if row[5] is not None else (*row[:5], bodies[row[0]], *row[6:])
            for row in rows
            if row[5] is not None or row[0] in bodies
        ]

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


def _is_time(value: object) -> bool:
    # SQLite lets another program put anything in a column.
    return isinstance(value, float)
