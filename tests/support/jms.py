"""Real JMS clients in one JVM, and an Artemis that serves all three. `jms()` gives them.

An order runs in a thread and returns a Deferred, so the reactor keeps running meanwhile.
"""

import json
import os
import select
import subprocess
import threading
from pathlib import Path

from twisted.internet.threads import deferToThread

from tests.support import artemis, servers
from tests.support.servers import LOOPBACK, free_port

_HERE = Path(__file__).parent
_FOLDER = servers.TOOLS / "jms"


def install():
    tools = artemis._java_tools()
    fetch = [
        *("mvn", "--batch-mode", "--quiet", "--file", _HERE / "jms.pom.xml"),
        "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies",
        f"-Dartemis.version={artemis.LATEST}",
        f"-DoutputDirectory={_FOLDER}",
        "-DincludeScope=runtime",
    ]
    build = ["javac", "--release", "17", "-proc:none", "-cp", _FOLDER / "*", "-d", _FOLDER]
    sources = [_HERE / "Jms.java", _HERE / "Broker.java"]
    servers.install(_FOLDER, [*tools, *fetch], [*tools, *build, *sources])


class JmsArtemis(artemis.Artemis):
    """A broker that takes OpenWire too, with a JVM of clients that lasts as long as it does."""

    def __init__(self):
        install()
        openwire = f"tcp://{LOOPBACK}:{free_port()}"
        acceptor = f'<acceptor name="openwire">{openwire}?protocols=OPENWIRE</acceptor>'
        super().__init__(config=f"<acceptors>{acceptor}</acceptors>")
        self._jars = _FOLDER
        self._urls = {
            "core": f"tcp://{LOOPBACK}:{self.port}",
            "qpid": f"amqp://{LOOPBACK}:{self.port}",
            "openwire": f"{openwire}?jms.watchTopicAdvisories=false",
        }
        self._turn = threading.Lock()
        classes = f"{_FOLDER}{os.pathsep}{_FOLDER / '*'}"
        with open(self.folder / "clients.log", "ab") as log:
            # It ends with its input, and so with this process.
            self._clients = subprocess.Popen(
                [*artemis._java_tools(), "java", *artemis._JVM, "-cp", classes, "Jms"],
                env={"PATH": os.environ["PATH"], "LANG": "C.UTF-8"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
            )

    def close(self):
        self._clients.kill()
        self._clients.communicate()
        super().close()

    def order(self, client, verb, name, body="", **details):
        """Have "core", "qpid" or "openwire" do something at the queue `name`, or the `topic`.

        "send" gives the `id`, and "request" the `reply` too. Both take `kind` (text, bytes, map or
        object), `type`, `priority`, `ttl` in ms, `properties`, `correlationId` and `replyTo`: a
        queue, "temporary-queue" or "temporary-topic". A temporary one is deleted afterwards.
        "receive" describes a message, and "respond" also answers it with the id named by `echo`.
        """
        order = {"client": client, "verb": verb, "name": name, "body": body, "kind": "text"}
        order |= {"url": self._urls[client], "user": self.username, "password": self.password}
        return deferToThread(self._carry_out, order | {"patience": 10_000} | details)

    def _carry_out(self, order):
        with self._turn:
            print(json.dumps(order), file=self._clients.stdin, flush=True)
            if not select.select([self._clients.stdout], [], [], 60)[0]:
                self._clients.kill()
                raise RuntimeError(f"{order['client']} hangs in {order['verb']}")
            answer = json.loads(self._clients.stdout.readline())
        if answer and "error" in answer:
            raise RuntimeError(f"{order['client']} could not {order['verb']}: {answer['error']}")
        return answer


@servers.shared
def jms():
    """The running broker and clients of this process. Skips as `artemis` does."""
    return JmsArtemis()
