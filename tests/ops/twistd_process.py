"""`twistd ruststream` in a process of its own."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WAREHOUSE = ROOT / "examples" / "warehouse"
TWISTD = ["-c", "from twisted.scripts.twistd import run; run()"]
EMBEDDED = '[brokers.main]\nkind = "amqp"\nembedded = true\n'
PATIENCE = 60

_PRELUDE = """\
import atexit, logging, sys, time
from twisted.internet import defer, reactor, task
from twisted.logger import Logger
from twisted_stream import *
app = App("shop")
log = Logger("shop")
"""


def new_folder(test):
    folder = Path(test.mktemp()).absolute()
    folder.mkdir()
    return folder


def write_app(test, code="", config=EMBEDDED):
    """Return the config file of an app made of `code`, which follows the six lines above."""
    folder = new_folder(test)
    (folder / "shop.py").write_text(_PRELUDE + textwrap.dedent(code), encoding="utf-8")
    (folder / "app.toml").write_text(f'app = "shop:app"\n{config}', encoding="utf-8")
    return folder / "app.toml"


def wait_until(condition, describe):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting:\n{describe()}")
        time.sleep(0.02)


class Twistd:
    """Runs in a new folder, so that nothing is found through the working directory."""

    def __init__(
        self, test, config, *options, daemon=False, flags=(), python=sys.executable, **environ
    ):
        self.folder = new_folder(test)
        self.pidfile = self.folder / "twistd.pid"
        arguments = ["--config", config, *flags] if config else []
        command = [python, *TWISTD, *([] if daemon else ["-n"]), *options, "ruststream", *arguments]
        with open(self.folder / "out", "wb") as out, open(self.folder / "err", "wb") as err:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**os.environ, "PYTHONPATH": str(ROOT), **environ},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        test.addCleanup(self.process.wait)
        test.addCleanup(self.process.kill)

    def read(self, name):
        path = self.folder / name
        return path.read_text(encoding="utf-8") if path.exists() else ""

    @property
    def output(self):
        return self.read("out") + self.read("err")

    def wait_for(self, text):
        wait_until(
            lambda: text in self.output or self.process.poll() is not None, lambda: self.output
        )
        assert text in self.output, self.output
        return self

    def exit_code(self):
        wait_until(lambda: self.process.poll() is not None, lambda: self.output)
        return self.process.returncode
