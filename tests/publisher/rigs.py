"""A queue on a real broker, and a config file that calls it "orders"."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from uuid import uuid4

from twisted.trial.unittest import SynchronousTestCase

from tests.support.ministack import ministack
from tests.support.rabbitmq import rabbitmq
from tests.support.servers import ROOT
from twisted_stream import Publisher

PRELUDE = """\
import os, sys, threading, time
from twisted_stream import Publisher
publisher = Publisher.from_config("shop.toml")
"""


class Rig:
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.config = self.folder / "shop.toml"
        self.environ = {**os.environ, "PYTHONPATH": str(ROOT)}
        self.prepare()
        self.configure()

    def configure(self, top="", **changes):
        keys = [f"{key} = {json.dumps(value)}" for key, value in (self.keys | changes).items()]
        lines = [top, "[brokers.main]", *keys, "[names]", f'orders = "{self.queue}"']
        self.config.write_text("\n".join(lines))

    def publisher(self):
        return self.enterContext(Publisher.from_config(self.config))

    def bodies(self, count):
        return [body for body, _ in self.take(count)]

    def spawn(self, code):
        (self.folder / "main.py").write_text(PRELUDE + textwrap.dedent(code))
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        child = subprocess.Popen(
            [sys.executable, "main.py"], cwd=self.folder, env=self.environ, text=True, **pipes
        )
        self.enterContext(child)
        self.addCleanup(child.kill)
        return child

    def script(self, code):
        """Run it in a new interpreter, which must end well and quietly. Returns its output."""
        child = self.spawn(code)
        output, errors = child.communicate(timeout=40)
        self.assertEqual((child.returncode, errors), (0, ""))
        return output


class OnRabbitMQ(Rig):
    def prepare(self):
        self.server = rabbitmq()
        self.queue = self.server.queue(self)
        self.keys = {"kind": "amqp", "url": self.server.url}

    def take(self, count):
        """The body and the id of each message, of which there must be ``count``."""
        messages = self.server.receive(self.queue, count) if count else []
        self.assertEqual((len(messages), self.server.depth(self.queue)), (count, 0))
        return [(bytes(each.body).decode(), each.id) for each in messages]


class OnMinistack(Rig):
    def prepare(self):
        self.server = server = ministack()
        self.queue = f"orders-{uuid4().hex}"
        self.url = server.client("sqs").create_queue(QueueName=self.queue)["QueueUrl"]
        self.keys = {"kind": "sqs", "region": server.region, "endpoint_url": server.endpoint_url}
        self.keys |= {"access_key_id": server.access_key, "secret_access_key": server.secret_key}

    def take(self, count):
        request = {
            "QueueUrl": self.url,
            "MaxNumberOfMessages": 10,
            "MessageAttributeNames": ["All"],
        }
        messages = []
        while more := self.server.client("sqs").receive_message(**request).get("Messages"):
            messages += more
        self.assertEqual(len(messages), count)
        return [(m["Body"], m["MessageAttributes"]["message-id"]["StringValue"]) for m in messages]


def on_both_brokers(mixin):
    """Define a test case for each broker beside the mixin."""
    for rig in (OnRabbitMQ, OnMinistack):
        name, fields = f"{mixin.__name__}{rig.__name__}Tests", {"__module__": mixin.__module__}
        case = type(name, (mixin, rig, SynchronousTestCase), fields)
        setattr(sys.modules[mixin.__module__], name, case)
    return mixin
