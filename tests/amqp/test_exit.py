"""What the client does to the end of its process."""

import subprocess
import sys
from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase

# What a fork hook refers to is freed last of all, when cffi can no longer call into Python.
SERVICE = """
import os
from twisted.internet.defer import Deferred
from twisted_stream import App
from twisted_stream.amqp import AmqpAddress
from twisted_stream.testing import TestApp

app = App("test")
app.include(lambda job: Deferred(), AmqpAddress.queue("held"), name="holder")
app.include(lambda job: job, AmqpAddress.queue("echo"), name="echo")
t = TestApp(app, shutdown_timeout=1)
t.publish_all("held", [1, 2])
t.service.request("echo", 3, int)
t.advance(1)
os.register_at_fork(before=lambda t=t: None)
"""

NEIGHBOUR = """
import atexit, cproton, proton

def free_late():
    connection, collector = proton.Connection(), proton.Collector()
    connection.collect(collector)
    connection.open()
    held = cproton.retained_count()
    del connection, collector
    print(held - cproton.retained_count())

atexit.register(free_late)
import twisted_stream.amqp
"""


def run(code):
    root = Path(__file__).resolve().parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, check=False
    )
    return done.returncode, done.stdout, done.stderr


class ExitTests(SynchronousTestCase):
    def test_running_service_ends_quietly(self):
        self.assertEqual(run(SERVICE), (0, "", ""))

    def test_stopped_service_ends_quietly(self):
        self.assertEqual(run(SERVICE + "t.stop()"), (0, "", ""))

    def test_proton_objects_of_others_are_still_freed(self):
        self.assertEqual(run(NEIGHBOUR), (0, "1\n", ""))
