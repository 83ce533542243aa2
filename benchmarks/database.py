"""A contender's own database on PostgreSQL, as the harness uses it: fill, wait and count."""

import time

import psycopg

from benchmarks.job import APP
from tests.support import postgres
from twisted_stream.sql.schema import OUTBOX, POSTGRESQL

_KEY = "'key-' || n %% nullif(%(keys)s, 0)"
_SERIES = "from generate_series(1, %(count)s) as n"
_OURS = (
    f"insert into {OUTBOX} (app, destination, key, body, content_type, due_at) "
    f"select '{APP}', %(target)s, {_KEY}, %(body)s, 'application/json', "
    f"extract(epoch from now()) + cast(%(delay)s as integer) {_SERIES}"
)
_TXOUTBOX = (
    f"insert into outbox (topic, key, payload) select %(target)s, {_KEY}, %(body)s {_SERIES}"
)
_OURS_LEFT = (
    f"select min(seq + 0) from {OUTBOX} where app = '{APP}' and due_at is null and not held"
)
_OURS_HELD = f"select min(seq + 0) from {OUTBOX} where app = '{APP}' and held"
_TXOUTBOX_LEFT = "select min(id) from outbox"


class Database:
    def __init__(self, is_ours):
        postgres.install()
        self.url = postgres.postgres().new_database()
        self._insert = _OURS if is_ours else _TXOUTBOX
        self._left = (
            f"select coalesce(({_OURS_LEFT}), ({_OURS_HELD}))" if is_ours else _TXOUTBOX_LEFT
        )
        self._connection = psycopg.connect(self.url, autocommit=True, prepare_threshold=None)
        self._connection.execute(POSTGRESQL.tables())
        self._connection.execute("create table effects (sku text)")

    def fill(self, job, count, delay=None):
        values = {"target": job.target, "keys": job.keys, "body": job.body}
        self._connection.execute(self._insert, values | {"count": count, "delay": delay})

    def empty_time(self):
        """The time now, or a brief wait and `TimeoutError` while any row is due."""
        if self._one(self._left) is not None:
            time.sleep(0.02)
            raise TimeoutError
        return time.monotonic()

    def effects(self):
        return self._one("select count(*) from effects")

    def close(self):
        name = self._connection.info.dbname
        self._connection.close()
        with postgres.postgres().connect(autocommit=True) as connection:
            connection.execute(f"drop database {name} with (force)")

    def _one(self, query):
        return self._connection.execute(query).fetchone()[0]
