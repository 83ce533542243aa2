"""Finding the rows that may be sent, at a cost that the size of the table does not change."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twisted_stream.sql.connections import Connection
from twisted_stream.sql.rows import Row
from twisted_stream.sql.schema import DELAYED, FOLLOWING, OUTBOX, POSITION, READY, REFUSED, Dialect

SMALL_BODY = 16 * 1024
"""A larger one is read apart, as far as there is room for it."""

_KEYS_A_ROUND = 200
_ROWS_A_KEY = 200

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
    f"select found, (select 1 from {OUTBOX} where app = ? and key = found and {REFUSED} limit 1), "
    f"(select destination from {OUTBOX} where app = ? and key = found and {FOLLOWING} "
    f"order by {POSITION} limit 1) from keys where found is not null limit {_KEYS_A_ROUND}"
)


class Want(NamedTuple):
    """What the relay has room for, and what it has in hand already."""

    rows: int
    bytes: int
    seqs: list[int]
    keys: Collection[Any]
    silent: Collection[str] = ()
    """Destinations whose held rows are to stay in the table."""


@dataclass
class Found:
    """What a poll has read, and when another is worth making."""

    rows: list[Any] = field(default_factory=list)
    more: bool = False
    next_due: float | None = None
    """Seconds until the next delayed row is due."""


class Poller:
    """Reads one app's rows, and marks as held those that have to wait behind others.

    A key's held rows always precede its others, so that reading those first keeps its order.
    """

    def __init__(self, dialect: Dialect, app: str) -> None:
        self._dialect = dialect
        self._app = app
        self._fields = _FIELDS.format(binary=dialect.binary, body=f"cast(body as {dialect.binary})")
        self._swept_to = ""
        self._keyless_swept_to = 0

    def read(self, db: Connection, want: Want, now: float, result: Found) -> None:
        def unheld(state: str, order: str, most: int, *values: Any, lock: str = "") -> list[Any]:
            found = db.read(
                f"select {self._fields}, {_IS_BEHIND} from {OUTBOX} as o where app = ? and {state} "
                f"and seq {dialect.is_not_among} order by {order} limit {most}{lock}",
                *(self._app, *values, in_hand),
            )
            result.more |= len(found) == most
            if behind := [row[0] for row in found if row[-1]]:
                hold(db, behind)
                result.more = True
                return [row for row in found if not row[-1]]
            return found

        dialect, in_hand = self._dialect, self._dialect.listed(want.seqs)
        rows = self._following(db, want.rows // 2, want, result)
        rows += self._held_keyless(db, (want.rows - len(rows)) // 2, want, result)
        # A subquery each, since SQLite would not use the index for "or".
        soonest = f"select due_at from {OUTBOX} where app = ? and {DELAYED} and due_at {{}} ?"
        [(is_due, next_due)] = db.read(
            f"select ({soonest.format('<=')} order by due_at limit 1), "
            f"({soonest.format('>')} order by due_at limit 1)",
            *(self._app, now) * 2,
        )
        result.next_due = next_due - now if is_time(next_due) else None
        if is_due is not None:
            most = (want.rows - len(rows)) // 2
            state = f"{DELAYED} and due_at <= ?"
            rows += unheld(state, "due_at, seq", most, now, lock=dialect.unlocked)
        rows += unheld(READY, POSITION, want.rows - len(rows))
        result.rows = self._with_large_bodies(db, rows, want.bytes, result)

    def _following(self, db: Connection, most: int, want: Want, result: Found) -> list[Any]:
        """The first held rows of keys that are free to go on. Each round looks at a few keys."""
        keys = db.read(_FOLLOWED_KEYS, self._app, self._swept_to, *[self._app] * 3)
        rows: list[Any] = []
        for key, is_refused, destination in keys:
            if len(rows) >= most:
                break
            self._swept_to = key
            if not (is_refused or key in want.keys or destination in want.silent):
                rows += db.read(
                    f"select {self._fields}, null from {OUTBOX} where app = ? and key = ? "
                    f"and {FOLLOWING} order by {POSITION} "
                    f"limit {min(_ROWS_A_KEY, most - len(rows))}",
                    *(self._app, key),
                )
        else:
            if len(keys) < _KEYS_A_ROUND:
                self._swept_to = ""
        result.more |= bool(rows)
        return rows

    def _held_keyless(self, db: Connection, most: int, want: Want, result: Found) -> list[Any]:
        """Those left for a silent destination. While there is one, each round looks at a few."""
        page = db.read(
            f"select seq, destination from {OUTBOX} where app = ? and key is null and {FOLLOWING} "
            f"and {POSITION} > ? order by key, {POSITION} limit {most}",
            *(self._app, self._keyless_swept_to if want.silent else 0),
        )
        self._keyless_swept_to = page[-1][0] if page and len(page) == most else 0
        free = {seq for seq, name in page if name not in want.silent}
        free.difference_update(want.seqs if free else ())
        if not free:
            return []
        result.more = True
        return db.read(
            f"select {self._fields}, null from {OUTBOX} where seq {self._dialect.is_among}",
            self._dialect.listed(list(free)),
        )

    def _with_large_bodies(
        self, db: Connection, rows: list[Any], room: int, result: Found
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


def hold(db: Connection, seqs: list[int], error: str | None = None) -> None:
    if seqs:
        db.write(
            # An empty key is no key, and held rows with none are looked for by null alone.
            f"update {OUTBOX} set held = true, error = ?, key = nullif(key, '') "
            f"where seq {db.dialect.is_among}",
            *(error, db.dialect.listed(seqs)),
        )


def is_time(value: object) -> bool:
    # SQLite lets another program put anything in a column.
    return isinstance(value, float)
