"""The relays' app, and the consumers': one takes changes singly, and the other in batches."""

import os
import signal
from dataclasses import astuple

import psycopg
from twisted.logger import formatEvent, globalLogPublisher

from tests.torture.database.books import Change
from tests.torture.ledger import DYING, HANDLED
from tests.torture.reporting import FOLDER, SETUP, record, reporting_app
from twisted_stream import Context, Outcome

TRAP = str(FOLDER / "trap")
_EFFECT = "insert into effects (number, key, version) values (%s, %s, %s)"

shop, singly, in_batches = map(reporting_app, ["shop", "bank", "bank"])


@shop.on_startup
def tell_who_leads(service):
    def observe(event):
        if formatEvent(event) == "outbox: this relay took the lease":
            (FOLDER / "leader").write_text(str(os.getpid()))

    globalLogPublisher.addObserver(observe)


async def witness(payload, ctx, call_next):
    """It runs between the commit and the ack, and for repeats too."""
    changes = list(payload) if isinstance(payload, list) else [payload]
    outcome = await call_next(payload)
    outcomes = outcome if isinstance(outcome, list) else [outcome] * len(changes)
    for change, each in zip(changes, outcomes, strict=True):
        if each in (None, Outcome.ack()):
            record(HANDLED, change.number, ctx)
            if os.access(TRAP, os.F_OK):
                os.unlink(TRAP)
                record(DYING, os.getpid(), ctx)
                os.kill(os.getpid(), signal.SIGKILL)
    return outcome


def book_all(changes: list[Change], ctx: Context):
    def book_on(connection):
        for change in changes:
            connection.execute(_EFFECT, astuple(change))

    if SETUP["inbox"]:
        book_on(ctx.db)
    else:
        with psycopg.connect(SETUP["url"]) as connection:
            book_on(connection)


def book(change: Change, ctx: Context):
    book_all([change], ctx)


_OPTIONS = {"name": "book", "threads": 4, "ordered": True, "middleware": [witness]}
singly.include(book, "jobs", inbox=SETUP["inbox"], **_OPTIONS)
in_batches.include(book_all, "jobs", inbox=SETUP["inbox"], batch=20, **_OPTIONS)
