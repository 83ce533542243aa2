"""twisted_stream with a database: the relay alone, or a handler that writes a row a message."""

import threading

import msgspec
import psycopg

from benchmarks.job import APP, Job, Order
from benchmarks.meter import Meter
from twisted_stream import App, Context

NOTE = "insert into twisted_stream_inbox (app, subscriber, id)"
ITEMS = "from json_array_elements_text(cast(%s as json))"

job = Job.given()
meter = Meter(job)
app = App(APP)


class Own(threading.local):
    """The connection of a thread that runs the inbox's SQL by hand."""

    db = None

    def connection(self):
        self.db = self.db or psycopg.connect(job.database)
        return self.db


own = Own()


def write(db, order):
    db.execute("insert into effects values (%s)", [order.sku])
    meter.take(order)


def write_all(db, orders):
    db.execute(f"insert into effects select value {ITEMS}", [as_json([it.sku for it in orders])])
    for order in orders:
        meter.take(order)


def as_json(texts):
    # psycopg takes far longer over a list.
    return msgspec.json.encode(texts).decode()


def handle(order: Order, ctx: Context) -> None:
    write(ctx.db, order)


def handle_batch(orders: list[Order], ctx: Context) -> None:
    write_all(ctx.db, orders)


def by_hand(order: Order, ctx: Context) -> None:
    db, key = own.connection(), [APP, "by_hand", ctx.message.id]
    if db.execute(f"{NOTE} values (%s, %s, %s) on conflict do nothing", key).rowcount:
        write(db, order)
    db.commit()


def batch_by_hand(orders: list[Order], ctx: Context) -> None:
    db, ids = own.connection(), [message.id for message in ctx.messages]
    query = f"{NOTE} select %s, %s, value {ITEMS} on conflict do nothing returning id"
    new = {id for (id,) in db.execute(query, [APP, "by_hand", as_json(ids)]).fetchall()}
    write_all(db, [order for order, id in zip(orders, ids, strict=True) if id in new])
    db.commit()


if job.inbox:
    options = {"threads": job.threads} | ({"batch": job.batch} if job.batch else {})
    if job.inbox == "by hand":
        app.include(batch_by_hand if job.batch else by_hand, job.sources[0], **options)
    else:
        app.include(handle_batch if job.batch else handle, job.sources[0], inbox=True, **options)
