"""The order service's messages and handlers."""

from collections.abc import AsyncIterator
from typing import Annotated

import order_store
from msgspec import Meta, Struct
from twisted.enterprise.adbapi import ConnectionPool

from twisted_stream import App, Context, Router
from twisted_stream.amqp import AmqpAddress


class Placed(Struct, tag="placed"):
    order_id: str
    sku: str
    quantity: Annotated[int, Meta(gt=0, le=1000)]


class Cancelled(Struct, tag="cancelled"):
    order_id: str


class Updated(Struct):
    order_id: str
    status: str


ORDERS = AmqpAddress.queue("orders", create=True)
UPDATES = AmqpAddress.queue("order-updates", create=True)

orders = Router(max_attempts=5, dead_letter="orders-dead")


@orders.subscriber(
    ORDERS,
    threads=1,  # SQLite takes one writer at a time
    # Not the message's id: a client that sends its request again makes a new message.
    inbox=lambda event: (type(event).__name__, event.order_id),
    ordered=lambda event: event.order_id,
)
def apply(event: Placed | Cancelled, ctx: Context) -> None:
    """Apply each of an order's events once and in order, and announce its status."""
    if isinstance(event, Placed):
        status = order_store.place(ctx.db, event.order_id, event.sku, event.quantity)
    else:
        status = order_store.cancel(ctx.db, event.order_id)
    ctx.log.info("order {order!r} is {status}", order=event.order_id, status=status)
    # An outbox row: it commits with the change, and is sent afterwards.
    ctx.publish(UPDATES, Updated(event.order_id, status), key=event.order_id)


app = App("orders", version="0.1.0")
app.include(orders)
app.publishes(ORDERS, Placed | Cancelled)
app.publishes(UPDATES, Updated)


@app.on_startup
async def open_pool() -> AsyncIterator[ConnectionPool]:
    """The site reads through this pool. The handler has `ctx.db`."""
    pool = ConnectionPool("sqlite3", order_store.path(), check_same_thread=False, cp_min=1)
    try:
        pool.start()
        await pool.runWithConnection(order_store.prepare)
        yield pool
    finally:
        pool.close()
