"""The rows that are set aside, for a person to look at and send again. Every call blocks."""

from collections.abc import Iterator
from contextlib import suppress

from twisted_stream.errors import Refused
from twisted_stream.headers import (
    CONTENT_TYPE,
    DEAD_REASON,
    DEAD_SOURCE,
    MESSAGE_ID,
    PARTITION_KEY,
)
from twisted_stream.interfaces import Outgoing
from twisted_stream.message import Message
from twisted_stream.plumbing.values import present
from twisted_stream.sql.rows import add_details
from twisted_stream.sql.schema import LEASE, OUTBOX, POSITION, READY, REFUSED
from twisted_stream.sql.store import Store

_PAGE = 200


class RefusedRow(Message):
    """Reads as a dead letter does: its source is its destination, and its reason its error."""

    seq: int
    destination: str
    created_at: float

    @property
    def sent_at(self) -> float | None:
        return self.created_at


def refused_rows(store: Store) -> Iterator[RefusedRow]:
    """Oldest first. No transaction stays open between one and the next."""
    after, binary = 0, store.connector.dialect.binary
    while True:
        with store.transaction() as db:
            page = db.read(
                f"select seq, id, destination, key, cast(body as {binary}), content_type, headers, "
                f"created_at, error from {OUTBOX} where app = ? and held and {REFUSED} "
                f"and {POSITION} > ? order by {POSITION} limit {_PAGE}",
                *(store.app, after),
            )
        for seq, id, destination, key, body, content_type, headers, created_at, error in page:
            details = Outgoing(body)
            with suppress(Refused):
                add_details(details, headers, None)
            own = {MESSAGE_ID: id, PARTITION_KEY: key, DEAD_SOURCE: destination, DEAD_REASON: error}
            given = {CONTENT_TYPE: content_type, **(details.headers or {})}
            row = RefusedRow(body, present(given | own))
            row.seq = after = seq
            row.destination, row.created_at = destination, created_at
            yield row
        if len(page) < _PAGE:
            return


def release(store: Store, seqs: list[int], to: tuple[str, str | None] | None = None) -> int:
    """Give rows back to the relay, with a new destination and address if ``to`` has them."""
    dialect = store.connector.dialect
    # A row with a key stays held, which keeps it ahead of those that waited for it.
    changes = "error = null, held = coalesce(key, '') <> ''"
    changes += ", destination = ?, address = ?" if to else ""
    with store.transaction() as db:
        return db.write(
            f"update {OUTBOX} set {changes} where seq {dialect.is_among} and {REFUSED}",
            *(*(to or ()), dialect.listed(seqs)),
        )


def another_app(store: Store) -> str | None:
    """Some other app whose rows are waiting, and which no relay has ever served."""
    with store.transaction() as db:
        name = ""
        query = f"select app from {OUTBOX} where {READY} and app > ? order by app limit 1"
        while found := db.read(query, name):
            [(name,)] = found
            if name != store.app and not db.read(f"select 1 from {LEASE} where app = ?", name):
                return str(name)
    return None
