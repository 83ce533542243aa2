"""A program with no reactor, which makes its share of the transactions. The writers share keys."""

import os
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psycopg

from tests.torture.database.books import ENDED, KEYS, WRITERS, Change, doomed
from tests.torture.database.services import shop
from tests.torture.ledger import READY
from tests.torture.reporting import FOLDER, SETUP, open_ledger, record
from twisted_stream.sql import Outbox

outbox = Outbox(shop)
DOOMED = doomed(SETUP["transactions"], SETUP["seed"])


def transact(connection, number):
    key = number // WRITERS % KEYS
    [(version,)] = connection.execute(
        "with noted as (insert into commits values (%s)) "
        "update accounts set version = version + 1 where key = %s returning version",
        [number, key],
    )
    outbox.add(connection, "jobs", Change(number, key, version), key=f"account-{key}")
    if number in DOOMED:
        connection.rollback()
    else:
        connection.commit()


def carry_on(connection, writer, ledger):
    """Only the database knows whether a commit that was cut short took place."""
    query = "select coalesce(max(number), %s) from commits where mod(number, %s) = %s"
    [(last,)] = connection.execute(query, [writer - WRITERS, WRITERS, writer])
    connection.commit()
    if last >= 0:
        record(ENDED, last, ledger)
    allowed = 0
    for number in range(last + WRITERS, sys.maxsize, WRITERS):
        while number >= allowed and number >= (allowed := (FOLDER / "allowed").stat().st_size):
            time.sleep(0.02)
        transact(connection, number)
        record(ENDED, number, ledger)


def main(writer):
    ledger = SimpleNamespace(state=open_ledger(None))
    record(READY, os.getpid(), ledger)
    while True:
        # The last commit of a killed writer may land after its successor has looked.
        with (
            suppress(psycopg.OperationalError, psycopg.errors.UniqueViolation),
            psycopg.connect(SETUP["url"]) as connection,
        ):
            carry_on(connection, writer, ledger)
        time.sleep(0.1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
