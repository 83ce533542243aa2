"""ActiveMQ Classic on loopback. `classic()` gives this process's shared broker.

Every method blocks. Use `deferToThread` where the reactor has to keep running meanwhile.
"""

import os
import shutil
import tempfile
from pathlib import Path

from proton import Message

from tests.support import servers
from tests.support.amqp_client import PlainClient
from tests.support.artemis import _JVM, _java_tools
from tests.support.servers import LOOPBACK, Process, free_port

VERSION = "6.3.3"
_LAUNCHER = Path(__file__).with_name("Classic.java")
_POM = Path(__file__).with_name("classic.pom.xml")


def install():
    """Return the folder of the jars and of the compiled launcher."""
    folder, tools = servers.TOOLS / f"classic-{VERSION.replace('.', '-')}", _java_tools()
    fetch = [
        *("mvn", "--batch-mode", "--quiet", "--file", _POM),
        "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies",
        *(f"-Dclassic.version={VERSION}", f"-DoutputDirectory={folder}", "-DincludeScope=runtime"),
    ]
    build = ["javac", "--release", "17", "-proc:none", "-cp", folder / "*", "-d", folder, _LAUNCHER]
    servers.install(folder, [*tools, *fetch], [*tools, *build])
    return folder


class Classic(PlainClient):
    """A broker with its own folder and port, which lets anybody in. Queues are made on use."""

    def __init__(self, schedules):
        self._jars = install()
        super().__init__(f"amqp://{LOOPBACK}:{free_port()}")
        self.folder = Path(tempfile.mkdtemp(prefix="classic-"))
        self.log_file = self.folder / "classic.log"
        self._schedules = schedules
        self._server = None

    def start(self):
        """Return once the broker listens. Does nothing if it is running."""
        if self._server and self._server.running:
            return
        classes = f"{self._jars}{os.pathsep}{self._jars / '*'}"
        command = [*_java_tools(), "java", *_JVM, "-cp", classes, "Classic"]
        env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        self._server = Process(
            [*command, self.url, str(self._schedules)], env=env, log=self.log_file
        )
        self._server.wait_for_ports(self.port)

    def close(self):
        """End the broker and remove its data."""
        if self._server:
            self._server.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def depth(self, queue):
        """How many messages the queue holds, the unsettled ones included, and no scheduled one."""
        with self.connect() as connection:
            inbox = connection.create_receiver(None, dynamic=True, credit=1)
            question = Message(reply_to=inbox.link.remote_source.address)
            # Only a queue that exists is answered for.
            connection.create_sender(f"queue://{queue}")
            connection.create_sender(f"ActiveMQ.Statistics.Destination.{queue}").send(question)
            return inbox.receive().body["size"]

    def send(self, address, messages):
        """Send bytes, text (both as a durable data section) or Proton messages, all confirmed."""
        self._send(address, messages)

    def receive(self, address, count=1, timeout=10):
        """Take and accept up to `count` Proton messages; fewer if `timeout` passes first."""
        return self._receive(address, count, timeout)


@servers.shared
def classic(schedules=True, /):
    """The running broker of this process. Skips the calling test where there can be none."""
    return Classic(schedules)
