"""The tables, and the little that differs in the SQL of the two databases.

Other programs write these tables, so any change to them needs a new ``VERSION``.
"""

from dataclasses import dataclass

VERSION = 1

SCHEMA = "twisted_stream_schema"
OUTBOX = "twisted_stream_outbox"
LEASE = "twisted_stream_lease"
INBOX = "twisted_stream_inbox"

# Each state of a row has an index of its own, so that no poll steps over rows in another.
READY = "due_at is null and not held"
DELAYED = "due_at is not null and not held"
FOLLOWING = "held and error is null"
REFUSED = "error is not null"
POSITION = "(seq + 0)"
"""Not plain ``seq``, or a planner with stale statistics might walk the primary key."""

_TABLES = """\
create table if not exists {SCHEMA} (version integer primary key);

create table if not exists {OUTBOX} (
    seq {serial},
    app text not null,
    id text not null default ({new_id}),
    destination text not null,
    address text,
    key text,
    body {binary} not null,
    content_type text,
    headers text,
    options text,
    created_at double precision not null default ({now}),
    due_at double precision,
    held boolean not null default false,
    error text
){storage};
create index if not exists {OUTBOX}_ready
    on {OUTBOX} (app, {POSITION}) where {READY};
create index if not exists {OUTBOX}_delayed
    on {OUTBOX} (app, due_at, seq) where {DELAYED};
create index if not exists {OUTBOX}_held
    on {OUTBOX} (app, {POSITION}) where held;
create index if not exists {OUTBOX}_following
    on {OUTBOX} (app, key, {POSITION}) where {FOLLOWING};
create index if not exists {OUTBOX}_refused
    on {OUTBOX} (app, key) where {REFUSED};
create index if not exists {OUTBOX}_cancel
    on {OUTBOX} (id) where due_at is not null or {REFUSED};

create table if not exists {LEASE} (
    app text primary key,
    holder text not null,
    expires_at double precision not null
);

create table if not exists {INBOX} (
    app text not null,
    subscriber text not null,
    id text not null,
    created_at double precision not null default ({now}),
    primary key (app, subscriber, id)
){keyed};
create index if not exists {INBOX}_age on {INBOX} (created_at, app);

insert into {SCHEMA} (version) select {VERSION} where not exists (select 1 from {SCHEMA});
"""


@dataclass(frozen=True, eq=False)
class Dialect:
    """One database's spelling. Statements are written with ``?`` for each parameter."""

    now: str
    """Seconds since the epoch, on the database's clock, which all hosts share."""
    is_among: str
    """Follows a column; its parameter is a list of numbers in ``brackets``."""
    is_not_among: str
    brackets: str
    unlocked: str
    """Ends a select that is to pass over rows which another transaction is deleting."""
    json_items: str
    """A table of the texts in a JSON array, in the column ``value``."""
    has_table: str
    serial: str
    binary: str
    new_id: str
    storage: str = ""
    keyed: str = ""

    def tables(self) -> str:
        """The script that creates what is missing."""
        return _TABLES.format_map(globals() | vars(self))

    def listed(self, numbers: list[int]) -> str:
        # As one string, which costs a driver far less than a list does.
        return self.brackets.replace("*", str(numbers)[1:-1])


POSTGRESQL = Dialect(
    now="date_part('epoch', clock_timestamp())",
    is_among="= any(cast(? as bigint[]))",
    is_not_among="<> all(cast(? as bigint[]))",
    brackets="{*}",
    unlocked=" for key share skip locked",
    json_items="json_array_elements_text(cast(? as json))",
    has_table="select 1 where to_regclass(?) is not null",
    serial="bigint generated always as identity primary key",
    binary="bytea",
    new_id="replace(cast(gen_random_uuid() as text), '-', '')",
    # By a count of dead rows, since a share of a million delayed ones would slow every poll.
    storage=" with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,\n"
    "        vacuum_index_cleanup = on, vacuum_truncate = off)",
)
SQLITE = Dialect(
    now="(julianday('now') - 2440587.5) * 86400",
    is_among="in (select value from json_each(?))",
    is_not_among="not in (select value from json_each(?))",
    brackets="[*]",
    unlocked="",
    json_items="json_each(?)",
    has_table="select 1 from sqlite_master where name = ?",
    # Never reused, so that a relay which wakes late deletes no newer row.
    serial="integer primary key autoincrement",
    binary="blob",
    new_id="lower(hex(randomblob(16)))",
    keyed=" without rowid",
)
DIALECTS = {"postgresql": POSTGRESQL, "sqlite": SQLITE}
