"""How a process of a run learns its setup, and writes to the ledger."""

import json
import os
from pathlib import Path

from tests.torture.ledger import READY, STOPPED
from twisted_stream import App

SETUP = json.loads(os.environ["TORTURE"])
FOLDER = Path(SETUP["folder"])


def record(event, number, ctx, details=""):
    # One unbuffered append: a kill cannot lose it, nor another replica split it.
    os.write(ctx.state, f"{event} {number}{details}\n".encode())


def open_ledger(service):
    return os.open(FOLDER / "ledger", os.O_WRONLY | os.O_APPEND)


def announce(service):
    record(READY, os.getpid(), service)


def sign_off(service):
    record(STOPPED, os.getpid(), service)


def reporting_app(name):
    app = App(name)
    app.on_startup(open_ledger)
    app.after_startup(announce)
    app.after_shutdown(sign_off)
    return app
