"""Apache Artemis on loopback. `artemis()` gives this process's shared broker.

Every method blocks. Use `deferToThread` where the reactor has to keep running meanwhile.
"""

import base64
import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4
from xml.etree import ElementTree

from proton import UNDESCRIBED, Array, Data, Message, ProtonException, symbol
from proton.reactor import LinkOption

from tests.support import servers
from tests.support.amqp_client import PlainClient
from tests.support.servers import LOOPBACK, Process, free_port

LATEST, OLDEST = "2.57.0", "2.40.0"
_GROUPS = {LATEST: "org.apache.artemis", OLDEST: "org.apache.activemq"}
_LAUNCHER = Path(__file__).with_name("Broker.java")
_POM = Path(__file__).with_name("artemis.pom.xml")

# In the order of addSecuritySettings's parameters.
RIGHTS = (
    *("send", "consume", "createDurableQueue", "deleteDurableQueue", "createNonDurableQueue"),
    *("deleteNonDurableQueue", "manage", "browse", "createAddress", "deleteAddress"),
)

BYTES_MESSAGE, STREAM_MESSAGE = 4, 6

# Settings for `configure` and `queue`, by the names that Artemis's management gives them.
NO_DEAD_LETTERS = {"deadLetterAddress": ""}
NO_AUTO_CREATE = {"autoCreateQueues": False, "autoCreateAddresses": False}
PAGING = {"maxSizeBytes": 64 * 1024, "pageSizeBytes": 16 * 1024, "maxReadPageBytes": 32 * 1024}
KILL_SLOW_CONSUMERS = {
    "slowConsumerPolicy": "KILL",
    "slowConsumerThreshold": 5,
    "slowConsumerCheckPeriod": 1,
}

# The addresses and their settings are those of `artemis create`.
_CONFIG = """\
<core>
  <name>test{broker.port}</name>
  <journal-type>NIO</journal-type>
  <journal-file-size>2M</journal-file-size>
  <journal-pool-files>10</journal-pool-files>
  <journal-buffer-timeout>100000</journal-buffer-timeout>
  <journal-datasync>false</journal-datasync>
  <max-disk-usage>-1</max-disk-usage>
  <jmx-management-enabled>false</jmx-management-enabled>
  <message-expiry-scan-period>500</message-expiry-scan-period>
  <authorization-cache-size>0</authorization-cache-size>
  <acceptors>
    <acceptor name="main">tcp://127.0.0.1:{broker.port}?protocols=AMQP,CORE{options}</acceptor>
  </acceptors>
  <security-settings>
    <security-setting match="#">{permissions}</security-setting>
  </security-settings>
  <address-settings>
    <address-setting match="#">
      <dead-letter-address>DLQ</dead-letter-address>
      <expiry-address>ExpiryQueue</expiry-address>
      <address-full-policy>PAGE</address-full-policy>
      <page-size-bytes>10M</page-size-bytes>
      <max-read-page-bytes>20M</max-read-page-bytes>
      <auto-delete-queues>false</auto-delete-queues>
      <auto-delete-addresses>false</auto-delete-addresses>
    </address-setting>
  </address-settings>
  <addresses>
    <address name="DLQ"><anycast><queue name="DLQ"/></anycast></address>
    <address name="ExpiryQueue"><anycast><queue name="ExpiryQueue"/></anycast></address>
  </addresses>
</core>
"""
_LISTS = {"acceptors", "security-settings", "address-settings", "addresses"}

_JVM = [
    *("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.log.org.apache.activemq.audit=off",
]


def _has_java():
    if not all(map(shutil.which, ["java", "javac", "mvn"])):
        return False
    done = subprocess.run(["javac", "-version"], capture_output=True, text=True, check=False)
    major = re.match(r"javac (\d+)", done.stdout)
    # Artemis needs 17, and 2.40 calls Subject.getSubject, which throws from 23 on.
    return bool(major) and 17 <= int(major[1]) < 23


@functools.cache
def _java_tools():
    """What goes before `java`, `javac` or `mvn` in a command."""
    if _has_java():
        return []
    prefix = servers.TOOLS / "java"
    servers.install(prefix, servers.conda(prefix, "openjdk=21", "maven"))
    path = os.pathsep.join([str(prefix / "bin"), os.defpath])
    return ["env", f"JAVA_HOME={prefix / 'lib' / 'jvm'}", f"PATH={path}"]


def install(version=LATEST):
    """Return the folder of the version's jars and of the compiled launcher."""
    folder, tools = servers.TOOLS / f"artemis-{version.replace('.', '-')}", _java_tools()
    fetch = [
        *("mvn", "--batch-mode", "--quiet", "--file", _POM),
        "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies",
        f"-Dartemis.group={_GROUPS[version]}",
        f"-Dartemis.version={version}",
        f"-DoutputDirectory={folder}",
        "-DincludeScope=runtime",
    ]
    build = ["javac", "--release", "17", "-proc:none", "-cp", folder / "*", "-d", folder, _LAUNCHER]
    servers.install(folder, [*tools, *fetch], [*tools, *build])
    return folder


class ManagementError(Exception):
    """The broker refused a management request."""


@dataclass(frozen=True)
class User:
    name: str
    password: str
    url: str


class _Routing(LinkOption):
    def __init__(self, capability):
        self._capability = symbol(capability)

    def apply(self, link):
        terminus = link.target if link.is_sender else link.source
        terminus.capabilities.put_object(Array(UNDESCRIBED, Data.SYMBOL, self._capability))


class Artemis(PlainClient, servers.Server):
    """A broker with its own folder and port. Call `start()` and `close()`, or use `with`.

    `config` holds elements for the `<core>` of broker.xml. Each replaces the default of its name,
    but acceptors, addresses and their settings are added to the defaults. `acceptor` holds
    parameters of the acceptor's URL. Give a `port` where two brokers must name each other.
    """

    def __init__(self, version=LATEST, config="", *, acceptor=None, port=None):
        self._jars = install(version)
        super().__init__(f"amqp://tester:artemis-s3cret@{LOOPBACK}:{port or free_port()}")
        self.version = version
        self.folder = Path(tempfile.mkdtemp(prefix="artemis-"))
        self.log_file = self.folder / "artemis.log"
        self._server = None
        self._grants = defaultdict(list)
        self._write_settings(config, acceptor or {})

    def _write_settings(self, config, acceptor):
        permissions = "".join(f'<permission type="{r}" roles="admin,{r}"/>' for r in RIGHTS)
        options = "".join(f";{name}={value}" for name, value in acceptor.items())
        text = _CONFIG.format(broker=self, permissions=permissions, options=options)
        core = ElementTree.fromstring(text)
        for element in ElementTree.fromstring(f"<core>{config}</core>"):
            default = core.find(element.tag)
            if element.tag in _LISTS:
                default.extend(element)
                continue
            if default is not None:
                core.remove(default)
            core.append(element)
        core.set("xmlns", "urn:activemq:core")
        root = ElementTree.Element("configuration", xmlns="urn:activemq")
        root.append(core)
        ElementTree.ElementTree(root).write(self.folder / "broker.xml")

    @property
    def pid(self):
        return self._server.pid

    def start(self, wait=True):
        """Return once the broker answers. Does nothing if it is running.

        A backup answers only when it takes over, so start it with `wait=False`.
        """
        if self._server and self._server.running:
            return
        classes = f"{self._jars}{os.pathsep}{self._jars / '*'}"
        command = [*_java_tools(), "java", *_JVM, "-cp", classes, "Broker", "broker.xml"]
        env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        self._server = Process([*command, self.username, self.password], env=env, log=self.log_file)
        if wait:
            self.wait_until_active()

    def wait_until_active(self, timeout=120):
        self._server.wait_for_ports(self.port, timeout=timeout)
        deadline = time.monotonic() + timeout
        # The port opens a moment before the broker takes sessions.
        while time.monotonic() < deadline:
            with contextlib.suppress(ProtonException, ManagementError):
                if self.attribute("broker", "active"):
                    return
            time.sleep(0.05)
        raise RuntimeError(f"Artemis is not active:\n{self.log_file.read_text()[-4000:]}")

    def stop(self):
        """Shut down in good order, keeping the data and the port."""
        self._server.stop()

    def kill(self):
        """Crash, keeping the data and the port."""
        self._server.kill()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """End the broker and remove its data."""
        if self._server:
            self._server.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def manage(self, resource, operation, *arguments):
        """Call an operation of "broker", "queue.NAME" or "address.NAME", and return its result."""
        return self._ask(resource, {"_AMQ_OperationName": operation}, arguments)

    def attribute(self, resource, name):
        return self._ask(resource, {"_AMQ_Attribute": name}, [])

    def _ask(self, resource, question, arguments):
        properties = {"_AMQ_ResourceName": resource, **question}
        with self.connect() as connection:
            inbox = connection.create_receiver(None, dynamic=True, credit=1)
            reply_to = inbox.link.remote_source.address
            request = Message(json.dumps(arguments), properties=properties, reply_to=reply_to)
            connection.create_sender("activemq.management").send(request)
            reply = inbox.receive()
        if not reply.properties["_AMQ_OperationSucceeded"]:
            raise ManagementError(f"{properties}: {reply.body}")
        return next(iter(json.loads(reply.body or "[]")), None)

    def declare(self, name, address=None, *, multicast=False, **options):
        """Create a durable queue, by default on the address of its own name.

        `options` are Artemis's, such as `filter_string` and `group_buckets`.
        """
        queue = {"name": name, "address": address or name, "routing-type": _routing(multicast)}
        queue |= {option.replace("_", "-"): value for option, value in options.items()}
        self.manage("broker", "createQueue", json.dumps({"auto-create-address": True, **queue}))

    def declare_address(self, name, *, multicast=False):
        self.manage("broker", "createAddress", name, _routing(multicast))

    def delete(self, name):
        """Delete the queue of this name, and the address with all its queues, if there are any."""
        if name in self.addresses():
            self.manage("broker", "deleteAddress", name, True)
        if name in self.queues():
            self.manage("broker", "destroyQueue", name, True)

    def addresses(self):
        return self.attribute("broker", "addressNames")

    def queues(self, address=None):
        """The names of all the queues, or of those on `address`."""
        return self.attribute(f"address.{address}" if address else "broker", "queueNames")

    def depth(self, name):
        """How many messages the queue holds, the unsettled and the scheduled ones included."""
        return self.attribute(f"queue.{name}", "messageCount")

    def configure(self, test, match, **settings):
        """Set address settings, such as `redeliveryDelay` (ms), for as long as `test` lasts."""
        self.manage("broker", "addAddressSettings", match, json.dumps(settings))
        self._at_end(test, self.manage, "broker", "removeAddressSettings", match)

    def name(self, test, prefix="queue", **settings):
        """A new name with these address settings, undeclared. It is deleted when `test` ends."""
        name = f"{prefix}-{uuid4().hex[:12]}"
        if settings:
            self.configure(test, name, **settings)
        self._at_end(test, self.delete, name)
        return name

    def queue(self, test, prefix="queue", **settings):
        """Declare an anycast queue that lasts as long as `test`, and return its name."""
        name = self.name(test, prefix, **settings)
        self.declare(name)
        return name

    def topic(self, test, prefix="topic", **settings):
        """Declare a multicast address that lasts as long as `test`, and return its name."""
        name = self.name(test, prefix, **settings)
        self.declare_address(name, multicast=True)
        return name

    def user(self, *rights):
        """A new user who has `rights`, from `RIGHTS`, on every address."""
        name, password = f"user-{uuid4().hex[:12]}", "user-s3cret"
        self.manage("broker", "addUser", name, password, ",".join([name, *rights]), True)
        return User(name, password, f"amqp://{name}:{password}@{self.host}:{self.port}")

    def grant(self, user, match, *rights):
        """Give `user` more rights, on the addresses that match."""
        self._grants[match] += [(right, user.name) for right in rights]
        roles = [
            ",".join(["admin", right, *(who for r, who in self._grants[match] if r == right)])
            for right in RIGHTS
        ]
        self.manage("broker", "addSecuritySettings", match, *roles)

    def _at_end(self, test, step, *arguments):
        test.addCleanup(step, *arguments)
        test.addCleanup(self.start)  # the test may have failed while the broker was down

    def send(self, address, messages, *, multicast=False):
        """Send bytes, text (both as a durable data section) or Proton messages, all confirmed."""
        self._send(address, messages, _Routing("topic" if multicast else "queue"))

    def send_core(self, queue, body, kind=BYTES_MESSAGE, **properties):
        """Have the broker itself put a message of the CORE protocol in a queue."""
        arguments = (properties, kind, base64.b64encode(body).decode(), True)
        self.manage(f"queue.{queue}", "sendMessage", *arguments, self.username, self.password)

    def receive(self, queue, count=1, timeout=10):
        """Take and accept up to `count` Proton messages; fewer if `timeout` passes first."""
        # Naming the address too reaches a queue of either kind, and creates none.
        address = self.attribute(f"queue.{queue}", "address")
        return self._receive(f"{address}::{queue}", count, timeout)


def _routing(multicast):
    return "MULTICAST" if multicast else "ANYCAST"


@servers.shared
def artemis(version=LATEST, /):
    """The running broker of this process. Skips the calling test where there can be none."""
    return Artemis(version)


def private_artemis(test, version=LATEST, config="", **options):
    """An `Artemis`, not yet started, that is closed when `test` ends. Skips as `artemis` does."""
    with servers.needed():
        broker = Artemis(version, config, **options)
    test.addCleanup(broker.close)
    return broker
