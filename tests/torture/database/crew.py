"""Writers, relays and consumers as real processes, and what can happen to them."""

import json
import os
import signal
from contextlib import suppress

import psutil
from twisted.internet.defer import DeferredLock
from twisted.internet.task import LoopingCall
from twisted.internet.threads import deferToThread

from tests.support.waiting import eventually, sleep
from tests.torture.database.books import WRITERS
from tests.torture.faults import Fault
from tests.torture.fleet import Fleet, Replica, together, twistd
from tests.torture.ledger import Ledger


class Member(Replica):
    """A process with no proxies, run with these arguments."""

    def __init__(self, crew, name, arguments):
        self.process, self.lock, self.log = None, DeferredLock(), crew.folder / f"{name}.log"
        self._fleet, self._is_wanted, self._arguments = crew, False, arguments


class Crew(Fleet):
    """Two of each role. The queue has a single active consumer, so the other stands by."""

    def __init__(self, target, postgres, folder, **setup):
        self.target, self.postgres, self.folder = target, postgres, folder
        self.ledger, self.problems = Ledger(folder / "ledger"), []
        self.setup = json.dumps({"folder": str(folder), **setup})
        self.writers = [
            Member(self, f"writer-{n}", ["-m", "tests.torture.database.writer", str(n)])
            for n in range(WRITERS)
        ]
        self.relays = [self._service(f"relay-{n}", "shop", setup["url"]) for n in range(2)]
        self.consumers = [self._service(app, app, setup["url"]) for app in ("singly", "in_batches")]
        self.replicas = self.relays + self.consumers
        self._members = self.replicas + self.writers
        self._watching = LoopingCall(lambda: [member.watch() for member in self._members])
        (folder / "leader").touch()
        (folder / "allowed").touch()

    def _service(self, name, app, url):
        target, config = self.target, self.folder / f"{name}.toml"
        settings = target.settings([target.admin], impatient=False, is_replica=True)
        tables = {
            "brokers.main": {"kind": target.kind, **settings},
            "names": {"jobs": target.names["jobs"]},
            "database": {"url": url},
        }
        return Member(self, name, twistd(config, f"tests.torture.database.services:{app}", tables))

    async def start(self):
        self._watching.start(0.1)
        await together(member.start() for member in self._members)

    def allow(self, count):
        """Let the writers go on to that many transactions. A file's size changes atomically."""
        os.truncate(self.folder / "allowed", count)

    def leader(self):
        pid = (self.folder / "leader").read_text()
        return next((relay for relay in self.relays if str(relay.process.pid) == pid), None)

    def close(self):
        if self._watching.running:
            self._watching.stop()
        for member in self._members:
            if member.process:
                member.process.kill()


async def _kill(member):
    await member.end("kill")
    await member.start()


async def kill_writer(crew, random):
    await _kill(random.choice(crew.writers))


async def kill_consumers(crew, random):
    """Both, since only the broker knows which is active."""
    await together(map(_kill, crew.consumers))


async def kill_after_commit(crew, random):
    """The consumer that commits next kills itself before its ack, so a repeat is certain."""
    trap = crew.folder / "trap"
    trap.touch()
    await eventually(lambda: not trap.exists(), 120)


async def kill_relay(crew, random):
    await _kill(await eventually(crew.leader, 120))


async def freeze_relay(crew, random):
    """It wakes, with its rows in hand, once the other has taken the lease and gone ahead."""
    frozen = await eventually(crew.leader, 120)
    os.kill(frozen.process.pid, signal.SIGSTOP)
    await eventually(lambda: crew.leader() not in (None, frozen), 120)
    await sleep(random.uniform(0, 2))
    os.kill(frozen.process.pid, signal.SIGCONT)


async def kill_broker(crew, random):
    await crew.target.faults["broker kill -9"](random)


async def kill_postgres(crew, random):
    def strike(server):
        parent = psutil.Process(server.pid)
        parent.suspend()  # or it would start backends that are not on the list
        processes = [*parent.children(), parent]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.kill()

    await deferToThread(strike, crew.postgres)
    await sleep(random.uniform(0.5, 2))
    await deferToThread(crew.postgres.start)


FAULTS = {
    "writer kill -9": Fault(kill_writer),
    "relay kill -9": Fault(kill_relay, needs="relay"),
    "relay frozen": Fault(freeze_relay, needs="relay"),
    "consumer kill -9": Fault(kill_consumers, needs="consumer"),
    "consumer kill -9 before its ack": Fault(kill_after_commit, needs="consumer"),
    "broker kill -9": Fault(kill_broker),
    "PostgreSQL kill -9": Fault(kill_postgres),
}
