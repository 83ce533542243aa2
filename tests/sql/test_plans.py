"""On SQLite, a poll and a cancel do as little in a large table as in a small one."""

from contextlib import closing

from twisted.trial.unittest import SynchronousTestCase

from tests.sql.cases import OnSqlite
from twisted_stream.sql.database import connector_for
from twisted_stream.sql.polling import Want
from twisted_stream.sql.store import Changes, Store


class PlanTests(OnSqlite, SynchronousTestCase):
    def steps(self, rows):
        """How many hundreds of its machine's steps SQLite takes, with that many of each kind."""
        url, steps = self.new_database(), []
        with closing(Store(connector_for(url), "shop", "me")) as store:
            store.open(create=True)
            with store.transaction() as db:
                for state in [
                    "'k', null, true, case when n = 1 then 'no' end",
                    "null, 1e10 + n, false, null",
                    "null, n, false, null",
                    "'key' || n, null, false, null",
                ]:
                    db.write(
                        "with recursive counted (n) as "
                        f"(select 1 union all select n + 1 from counted where n < {rows}) "
                        "insert into twisted_stream_outbox "
                        "(app, destination, body, key, due_at, held, error) "
                        f"select 'shop', 'orders', '', {state} from counted"
                    )
            db.raw.set_progress_handler(lambda: steps.append(1), 100)
            answer = store.exchange(Changes(confirmed=[2]), Want(20, 1000, [], ()))
            with store.transaction():
                db.begin()
                self.outbox.cancel(db.raw, "none")
        self.assertEqual(len(answer.rows), 20)
        return len(steps)

    def test_the_cost_is_flat(self):
        self.assertLess(self.steps(5000), self.steps(50) + 3)
