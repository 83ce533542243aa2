"""Putting a package's folder on the path, as installing it would, for one test."""

import sys
from importlib import import_module
from pathlib import Path

from tests.ops.twistd_process import new_folder
from twisted_stream.kinds import load_kind

SITE = Path(__file__).with_name("site")


def install(test, site):
    test.patch(sys, "path", [*sys.path, str(site)])
    test.addCleanup(load_kind.cache_clear)


def install_toy(test):
    install(test, SITE)
    return import_module("toy_broker")


def install_kind(test, entry, code=""):
    """`entry` is a line of entry_points.txt, and `code` the module `odd_broker`."""
    site = new_folder(test)
    info = site / "odd_broker-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: odd-broker\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[twisted_stream.brokers]\n{entry}\n")
    (site / "odd_broker.py").write_text(f"from twisted_stream.interfaces import *\n{code}")
    load_kind.cache_clear()
    install(test, site)
    test.addCleanup(sys.modules.pop, "odd_broker", None)
