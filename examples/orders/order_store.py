"""The orders database. The caller owns the transaction, and the inbox keeps repeats away."""

import os
from pathlib import Path
from sqlite3 import Connection

SCHEMA = """
create table if not exists stock (sku text primary key, units integer);
create table if not exists orders (id text primary key, sku, quantity, status);
create table if not exists purchases (order_id text primary key, sku, quantity);
insert or ignore into stock values ('book', 10), ('pen', 100);
"""


def path() -> Path:
    """The file that orders.toml names."""
    return Path(__file__).parent / os.environ.get("ORDERS_DB", "orders.sqlite")


def prepare(db: Connection) -> None:
    db.executescript(SCHEMA)


def status(db: Connection, order_id: str) -> str | None:
    row = db.execute("select status from orders where id = ?", [order_id]).fetchone()
    return str(row[0]) if row else None


def place(db: Connection, order_id: str, sku: str, quantity: int) -> str:
    """Reserve the stock, and give the order's status."""
    if status(db, order_id) == "cancelled":
        return "cancelled"
    reserved = db.execute(
        "update stock set units = units - ?1 where sku = ?2 and units >= ?1", [quantity, sku]
    )
    outcome = "confirmed" if reserved.rowcount else "out of stock"
    db.execute("insert into orders values (?, ?, ?, ?)", [order_id, sku, quantity, outcome])
    return outcome


def cancel(db: Connection, order_id: str) -> str:
    held = "select sku, quantity from orders where id = ? and status = 'confirmed'"
    if row := db.execute(held, [order_id]).fetchone():
        db.execute("update stock set units = units + ?2 where sku = ?1", row)
    # Recorded even for an unknown order, in case its placing is still to come.
    db.execute(
        "insert into orders values (?, '', 0, 'cancelled') "
        "on conflict (id) do update set status = 'cancelled'",
        [order_id],
    )
    return "cancelled"
