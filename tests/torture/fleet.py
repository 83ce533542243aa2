"""Replicas as real processes and a publisher in this one, each behind proxies of its own."""

import json
import time
from contextlib import suppress
from itertools import islice

import psutil
from twisted.internet.defer import Deferred, DeferredLock, gatherResults
from twisted.internet.task import LoopingCall
from twisted.internet.threads import deferToThread

from tests.support.proxy import Proxy
from tests.support.waiting import eventually, sleep
from tests.torture.jobs import FATES, payload_of
from tests.torture.ledger import DYING, READY, STOPPED, Ledger, group_of
from tests.torture.targets import python
from twisted_stream import App, StreamError, StreamService

PUBLISH_WINDOW = 500
PATIENCE = 60
"""With no debt in the ledger paid for this long, what is still owed counts as lost."""
RESIDENT_LIMIT = 250 * 2**20

_TWISTD = ["-c", "from twisted.scripts.twistd import run; run()", "-n", "--pidfile="]


def proxies_to(target, first):
    """One for each of the target's servers, so that clients start on different ones."""
    ports = target.ports
    return [Proxy(ports[(first + index) % len(ports)]) for index in range(len(ports))]


def twistd(config, app, tables):
    """Write a config file, and return the arguments with which Python runs it."""
    lines = [f'app = "{app}"']
    for name, table in tables.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(v)}" for key, v in table.items())]
    config.write_text("\n".join(lines))
    return [*_TWISTD, "ruststream", "--config", str(config)]


class Replica:
    """A process that is started again if it dies, as an orchestrator would."""

    def __init__(self, fleet, number):
        self.proxies = proxies_to(fleet.target, number)
        self.process = None
        self.lock = DeferredLock()
        self._fleet = fleet
        self._is_wanted = False
        self.log = fleet.folder / f"replica-{number}.log"
        target, impatient = fleet.target, fleet.impatient
        settings = target.settings(self.proxies, impatient, is_replica=True)
        tables = {"brokers.main": {"kind": target.kind, **settings}, "names": target.names}
        for subscriber in ("work", "bury", "follow", "measure"):
            tables[f"subscribers.{subscriber}"] = target.tuning(impatient)
        config = fleet.folder / f"replica-{number}.toml"
        self._arguments = twistd(config, "tests.torture.replica:app", tables)

    async def start(self):
        self._spawn()
        await self._ready()

    async def end(self, how):
        """``how`` is "stop" for SIGTERM, or "kill"."""
        await self._ready()
        process, self._is_wanted = self.process, False
        await deferToThread(getattr(process, how))
        if how == "stop" and not (self._said(STOPPED) or self._said(DYING)):
            self._fleet.problems.append(f"a replica did not stop cleanly; see {self.log}")

    def watch(self):
        """Be the out-of-memory killer, and replace the process if a message has ended it."""
        process, problems = self.process, self._fleet.problems
        if process and process.running and (resident := self._resident()) > RESIDENT_LIMIT:
            process.kill()
            if not self._said(DYING):
                problems.append(f"a replica grew to {resident / 2**20:.0f} MiB; see {self.log}")
        elif self._is_wanted and not process.running and not self._said(DYING):
            self._is_wanted = self._said(READY)
            problems.append(f"a replica ended by itself; see {self.log}")
        if self._is_wanted and not process.running:
            process.kill()
            self._spawn()

    def _spawn(self):
        self.process = python(self._arguments, self.log, TORTURE=self._fleet.setup)
        self._is_wanted = True

    async def _ready(self):
        await eventually(lambda: self._said(READY) or not self._is_wanted, 120)
        if not self._is_wanted:
            raise RuntimeError(f"a replica did not start:\n{self.log.read_text()[-2000:]}")

    def _said(self, event):
        return self._fleet.ledger.has(event, self.process.pid)

    def _resident(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).memory_info().rss
        return 0


class Fleet:
    """``impatient`` shortens heartbeats and leases, so that a short fault outlasts them.

    ``planted`` maps a message's number to the outcome that a bug puts in place of its retry.
    Without ``backs_off`` a replica reconnects promptly, however often it is cut off.
    """

    def __init__(self, target, folder, size, impatient, planted=None, backs_off=True):
        (folder / "waits").mkdir(parents=True)
        self.target = target
        self.folder = folder
        self.impatient = impatient
        self.ledger = Ledger(folder / "ledger")
        setup = {"folder": str(folder), "conditions": sorted(target.conditions)}
        setup["backs_off"] = backs_off
        self.setup = json.dumps({**setup, "planted": planted, "resident_limit": RESIDENT_LIMIT})
        self.problems = []
        self.replicas = [Replica(self, number) for number in range(size)]
        self.publisher_proxies = own = proxies_to(target, 0)
        self.proxies = own + [proxy for replica in self.replicas for proxy in replica.proxies]
        broker = target.broker_class(**target.settings(own, impatient, is_replica=False))
        self.publisher = StreamService(App("publisher"), {"main": broker}, names=target.names)
        self._watching = LoopingCall(lambda: [replica.watch() for replica in self.replicas])

    async def start(self):
        self._watching.start(0.05)
        self.publisher.startService()
        await self.publisher.ready()
        await together(replica.start() for replica in self.replicas)

    async def publish(self, jobs):
        """Only what the broker confirms goes into the ledger."""

        def send(job):
            def confirmed(_):
                self.ledger.confirm(job.number, *FATES[job.fate][1])

            headers = self.target.reply_headers(job.number) if job.fate == "reply" else None
            key = group_of(job.number) if self.target.is_ordered else None
            sent = self.publisher.publish(
                "jobs", payload_of(job), key=key, headers=headers, timeout=120
            )
            return sent.addCallbacks(confirmed, lambda failure: failure.trap(StreamError))

        jobs = iter(jobs)
        while window := list(islice(jobs, PUBLISH_WINDOW)):
            await gatherResults([send(job) for job in window], consumeErrors=True)

    async def until(self, predicate, seconds):
        """Wait until that is true of the ledger, but no longer than that."""
        deadline = time.monotonic() + seconds
        self.ledger.catch_up()
        while not predicate(self.ledger) and time.monotonic() < deadline:
            await sleep(0.01)
            self.ledger.catch_up()

    def progress(self, lines, seconds):
        return self.until(lambda ledger: ledger.lines >= lines, seconds)

    async def settle(self):
        """Wait until nothing is owed, or nothing more will come."""
        idle = 0
        while (owed := len(self.ledger.owed)) and idle < PATIENCE:
            await self.until(lambda ledger: len(ledger.owed) < owed, 1)
            idle = 0 if len(self.ledger.owed) < owed else idle + 1
            if idle and self.target.counts_held and not await self.target.left():
                return
            await sleep(0.05)

    async def stop(self):
        await together(replica.end("stop") for replica in self.replicas)
        for replica in self.replicas:
            if "Unhandled" in replica.log.read_text():
                self.problems.append(f"a replica logged an unhandled error; see {replica.log}")

    async def close(self):
        if self._watching.running:
            self._watching.stop()
        for replica in self.replicas:
            if replica.process:
                replica.process.kill()
        await self.publisher.stopService()
        await gatherResults([proxy.close() for proxy in self.proxies])


def together(steps):
    return gatherResults([Deferred.fromCoroutine(step) for step in steps], consumeErrors=True)
