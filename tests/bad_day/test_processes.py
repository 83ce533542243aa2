"""Whole programs under `twistd`: the warehouse on each AMQP broker, and a log that blocks."""

import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase

from tests.bad_day.cases import Artemis, Rabbit
from tests.ops.twistd_process import ROOT, TWISTD, WAREHOUSE, Twistd, wait_until, write_app
from twisted_stream.amqp import AmqpAddress


class Warehouse:
    async def test_warehouse_picks_retries_drops_and_restocks(self):
        server = self.server
        names = {name: server.name(self) for name in ("shipments", "pick-log", "restock")}
        shipments, dead = AmqpAddress.queue(names["shipments"]), self.dead_queue(names["shipments"])
        config = write_app(self)
        renames = "".join(f'{name} = "{real}"\n' for name, real in names.items())
        config.write_text(f"{(WAREHOUSE / 'warehouse.toml').read_text()}[names]\n{renames}")
        config.with_name("warehouse.py").write_bytes((WAREHOUSE / "warehouse.py").read_bytes())
        twistd = Twistd(self, config, AMQP_URL=server.url).wait_for("is ready")
        orders = [(1, "book", 2), (2, "pen", 0), (3, "lamp", 1)]
        self.fill(shipments, [json.dumps({"id": n, "sku": s, "quantity": q}) for n, s, q in orders])
        server.send(names["restock"], ['{"sku": "pen", "quantity": 5}'])
        await self.holds(dead, 2)
        twistd.wait_for("pick of shipment 1 logged").wait_for("5 units").process.terminate()
        self.assertEqual(twistd.exit_code(), 0)
        self.assertEqual(re.findall(r"lamp in stock on attempt (\d+)", twistd.output), [*"12345"])
        await self.holds(shipments, 0)


class RabbitTests(Warehouse, Rabbit):
    @property
    def server(self):
        return self.rabbit

    def dead_queue(self, source):
        self.addCleanup(self.rabbit.delete, f"{source}-dead")
        return AmqpAddress.queue(f"{source}-dead")


class ArtemisTests(Warehouse, Artemis):
    @property
    def server(self):
        return self.artemis

    def dead_queue(self, source):
        dead = self.make_queue()
        self.artemis.configure(self, source, deadLetterAddress=dead.name)
        return dead


ASLEEP = re.compile(r"State:\s+S.*ShdPnd:\s+0+\n", re.DOTALL)
CHATTY = """
@app.after_startup
def chatter():
    reactor.callLater(0, lambda: [log.info("{text}", text="x" * 1000) for _ in range(1000)])
"""


class BlockedOutputTests(SynchronousTestCase):
    skip = None if sys.platform == "linux" else "it reads /proc"

    def test_second_signal_ends_a_process_whose_output_nobody_reads(self):
        reader, writer = os.pipe()
        for end in (reader, writer):
            self.addCleanup(os.close, end)
        command = [sys.executable, "-u", *TWISTD, "-n", "--pidfile=", "ruststream"]
        process = subprocess.Popen(
            [*command, "--config", write_app(self, CHATTY)],
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            stdout=writer,
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        wait_until(lambda: not select.select([], [writer], [], 0)[1], lambda: "the pipe has room")
        status = Path(f"/proc/{process.pid}/status")
        for _ in range(2):
            # Asleep with no signal pending: two that came together would count as one.
            wait_until(lambda: ASLEEP.search(status.read_text()), status.read_text)
            process.terminate()
        wait_until(lambda: process.poll() is not None, lambda: "it lives")
        self.assertEqual(process.returncode, 128 + signal.SIGTERM)
