"""The servers that a run is made against, and the faults that are theirs alone."""

import json
import os
import sys
import time
from contextlib import ExitStack, asynccontextmanager, closing
from http.client import HTTPConnection
from uuid import uuid4

from twisted.internet.threads import deferToThread

from tests.support.artemis import NO_DEAD_LETTERS, artemis
from tests.support.clusters import ArtemisPair, RabbitCluster
from tests.support.rabbitmq import rabbitmq
from tests.support.servers import LOOPBACK, ROOT, Process, free_port
from tests.torture.conditions import (
    HIDDEN_POLICY,
    NO_CAP,
    NO_DEAD_ADDRESS,
    ORDERED,
    PAGING,
    READ_ONLY,
)
from twisted_stream.amqp import AmqpBroker
from twisted_stream.aws import SqsBroker

QUEUES = ("jobs", "dead", "forwarded", "probes")


def python(arguments, log, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    return Process([sys.executable, *arguments], env=environment, log=log)


class Target:
    """A broker, with queues for one run. ``open`` sets its ``ports`` and its ``faults``."""

    offers = ()
    """The conditions that it can be run under."""
    counts_held = False
    takes_large_bodies = True
    shows_crashes = True

    def __init__(self, conditions):
        self.conditions = conditions
        self.is_ordered = ORDERED in conditions
        self.prefix = f"torture-{uuid4().hex[:8]}"
        self.names = {name: f"{self.prefix}-{name}" for name in QUEUES}
        self.cleanups = ExitStack()

    def tuning(self, impatient):
        return {}

    def reply_headers(self, number):
        return None


class Amqp(Target):
    kind = "amqp"
    broker_class = AmqpBroker
    black_hole_seconds = (2.5, 4)
    reader = None
    """The name and password of the replicas' user, if it may only read."""

    def settings(self, proxies, impatient, is_replica):
        name, password = (is_replica and self.reader) or (self.admin.username, self.admin.password)
        return {
            "url": [f"amqp://{LOOPBACK}:{proxy.port}" for proxy in proxies],
            "username": name,
            "password": password,
            "heartbeat": 1 if impatient else 30,
        }

    def left(self):
        return deferToThread(lambda: sum(map(self.admin.depth, self.names.values())))

    def use_alone(self, server):
        """Use this process's shared server, and leave nothing on it."""
        self.admin, self.ports = server, [server.port]
        self.faults = {
            "broker restart": _blocking(lambda random: server.restart()),
            "broker kill -9": _blocking(lambda random: (server.kill(), server.start())),
        }
        for name in self.names.values():
            self.cleanups.callback(server.delete, name)
        self.cleanups.callback(server.start)


class Quorum(Amqp):
    """RabbitMQ's quorum queues, by default with its limit of 20 and no dead-letter exchange."""

    title = "RabbitMQ quorum"
    offers = (NO_CAP, ORDERED, READ_ONLY, HIDDEN_POLICY)
    type = "quorum"

    def open(self, folder):
        self.use_alone(rabbitmq())
        self.declare()

    def declare(self):
        admin, conditions, jobs = self.admin, self.conditions, self.names["jobs"]
        arguments = {"x-single-active-consumer": True} if self.is_ordered else {}
        if self.type == "quorum" and conditions & {ORDERED, HIDDEN_POLICY}:
            arguments["x-delivery-limit"] = -1
        for name in self.names.values():
            admin.declare(name, self.type, arguments if name == jobs else None)
        admin.bind(self.names["forwarded"], "amq.topic", f"{self.prefix}.*")
        if HIDDEN_POLICY in conditions:
            # With no copies, a run's own stops and cuts would pass a limit of 5.
            policy = json.dumps({"delivery-limit": 50 if READ_ONLY in conditions else 5})
            admin.ctl("set_policy", "--apply-to", "quorum_queues", jobs, f"^{jobs}$", policy)
        if READ_ONLY in conditions:
            self.reader = self.prefix, "reader-s3cret"
            admin.ctl("add_user", *self.reader)
            admin.ctl("set_permissions", self.prefix, "^$", "^$", ".*")

    def reply_headers(self, number):
        return {"reply-to": f"/exchanges/amq.topic/{self.prefix}.{number}"}


class Classic(Quorum):
    title = "RabbitMQ classic"
    offers = (NO_CAP, ORDERED, READ_ONLY)
    type = "classic"

    @property
    def shows_crashes(self):
        """It counts no deliveries, so only a copy can carry a count of crashes."""
        return not self.is_ordered


class Cluster(Quorum):
    title = "RabbitMQ, 3 nodes"

    def open(self, folder):
        self._cluster = cluster = RabbitCluster()
        self.cleanups.callback(cluster.close)
        cluster.start()
        self.admin, self.ports = cluster.nodes[0], [node.port for node in cluster.nodes]
        self.faults = {
            "node restart": _blocking(lambda random: self._take_down(1, "stop", random)),
            "node kill -9": _blocking(lambda random: self._take_down(1, "kill", random)),
            "no majority": _blocking(lambda random: self._take_down(2, "kill", random)),
        }
        self.declare()

    def _take_down(self, count, how, random):
        for node in random.sample(self._cluster.nodes, count):
            getattr(node, how)()
        time.sleep(random.uniform(0, 2))
        self._cluster.start()


class Artemis(Amqp):
    """What Artemis itself gives up on goes to the run's dead letters, unless it is discarded."""

    title = "Artemis"
    offers = (NO_CAP, ORDERED, READ_ONLY, PAGING, NO_DEAD_ADDRESS)

    def open(self, folder):
        self.use_alone(artemis())
        self.declare()

    def declare(self):
        admin, settings = self.admin, {"deadLetterAddress": self.names["dead"]}
        if NO_DEAD_ADDRESS in self.conditions:
            settings |= NO_DEAD_LETTERS
        if PAGING in self.conditions:
            settings |= {"maxSizeBytes": 2**18, "pageSizeBytes": 2**17}
        admin.manage("broker", "addAddressSettings", self.names["jobs"], json.dumps(settings))
        for name in self.names.values():
            admin.declare(name)
        if READ_ONLY in self.conditions:
            user = admin.user("consume")
            self.reader = user.name, user.password


class Pair(Artemis):
    title = "Artemis with a backup"

    def open(self, folder):
        self._pair = pair = ArtemisPair()
        self.cleanups.callback(pair.close)
        pair.start()
        self.ports = [node.port for node in pair.nodes]
        self.faults = dict.fromkeys(["failover", "failback"], _blocking(lambda _: pair.fail_over()))
        self.declare()

    @property
    def admin(self):
        return self._pair.active


class Sqs(Target):
    """The embedded account in a process of its own. It keeps nothing on disk, so never restarts."""

    title = "SQS standard"
    kind = "sqs"
    broker_class = SqsBroker
    counts_held = True
    black_hole_seconds = (5, 8)
    takes_large_bodies = False
    offers = (NO_CAP,)

    def open(self, folder):
        _, self._control_port = ports = free_port(), free_port()
        self.ports = ports[:1]
        arguments = ["-m", "tests.torture.sqs_server", *map(str, ports)]
        server = python(arguments, folder / "sqs.log")
        self.cleanups.callback(server.kill)
        server.wait_for_ports(*ports)
        self.faults = {
            "throttling": lambda random: self._fail("fail_next", "RequestThrottled", random),
            "5xx": lambda random: self._fail("fail_next", "InternalError", random),
            "partial batches": lambda random: self._fail(
                "fail_next_entry", "InternalError", random
            ),
        }

    def settings(self, proxies, impatient, is_replica):
        return {
            "region": "us-east-1",
            "endpoint_url": f"http://{LOOPBACK}:{proxies[0].port}",
            "access_key_id": "testing",
            "secret_access_key": "testing",
        }

    def tuning(self, impatient):
        return {"wait": 1, "visibility": 4 if impatient else 30}

    def left(self):
        names = self.names.values()
        return deferToThread(lambda: sum(len(self._control("queued", name=n)) for n in names))

    async def _fail(self, method, code, random):
        operations = ["SendMessage", "DeleteMessage", "ChangeMessageVisibility"]
        for operation in operations + ["ReceiveMessage"] * (method == "fail_next"):
            times = random.randint(5, 15)
            await deferToThread(self._control, method, operation=operation, code=code, times=times)

    def _control(self, method, **arguments):
        with closing(HTTPConnection(LOOPBACK, self._control_port, timeout=60)) as connection:
            connection.request("POST", "/", json.dumps([method, arguments]))
            return json.load(connection.getresponse())


class Fifo(Sqs):
    title = "SQS FIFO"

    def __init__(self, conditions):
        super().__init__(conditions)
        self.is_ordered = True
        self.names |= {name: f"{self.names[name]}.fifo" for name in ("jobs", "dead")}


TARGETS = {
    "classic": Classic,
    "quorum": Quorum,
    "cluster": Cluster,
    "artemis": Artemis,
    "backup": Pair,
    "standard": Sqs,
    "fifo": Fifo,
}


@asynccontextmanager
async def opened(name, conditions, folder):
    folder.mkdir(parents=True)
    target = TARGETS[name](set(conditions))
    try:
        await deferToThread(target.open, folder)
        yield target
    finally:
        await deferToThread(target.cleanups.close)


def _blocking(fault):
    return lambda random: deferToThread(fault, random)
