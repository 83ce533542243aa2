"""Blocking access to a broker's queues through plain Proton: a client that is not ours."""

import contextlib
import time
from urllib.parse import quote, unquote, urlsplit
from uuid import uuid4

from proton import Delivery, Link, Message, Timeout, symbol
from proton.reactor import LinkOption
from proton.utils import BlockingConnection

# RabbitMQ wants a body section even on a GET, and Proton leaves out a null one.
_NULL_BODY = b"\x00\x53\x77\x40"
_WINDOW = 1000


class ManagementError(Exception):
    def __init__(self, request, status, detail):
        super().__init__(f"{request}: {status} {detail}")
        self.status = status


class _ManagementLink(LinkOption):
    def apply(self, link):
        link.source.address = link.target.address = "/management"
        link.snd_settle_mode = Link.SND_SETTLED
        link.properties = {symbol("paired"): True}


def queue_address(name):
    return f"/queues/{quote(name, safe='')}"


def _as_message(item):
    if isinstance(item, Message):
        return item
    body = item.encode() if isinstance(item, str) else item
    return Message(body=body, inferred=True, durable=True)


class PlainClient:
    """Each call opens a connection of its own, so calls survive restarts and suit any thread."""

    def __init__(self, url, vhost=None):
        self.url = url
        parts = urlsplit(url)
        self.host = parts.hostname
        self.port = parts.port or (5671 if parts.scheme == "amqps" else 5672)
        self.username = parts.username and unquote(parts.username)
        self.password = parts.password and unquote(parts.password)
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._vhost = vhost

    def connect(self, timeout=30):
        """A Proton `BlockingConnection`, for use in a `with` statement."""
        return contextlib.closing(
            BlockingConnection(
                self._address,
                timeout=timeout,
                user=self.username,
                password=self.password,
                allowed_mechs="PLAIN" if self.username else "ANONYMOUS",
                allow_insecure_mechs=True,
                virtual_host=self._vhost and f"vhost:{self._vhost}",
            )
        )

    def _send(self, address, messages, options=None):
        with self.connect() as connection:
            sender = connection.create_sender(address, options=options).link
            pending = []

            def confirm():
                connection.wait(lambda: not pending or pending[-1].settled)
                for delivery in pending:
                    if not delivery.settled:
                        connection.wait(lambda delivery=delivery: delivery.settled)
                    if delivery.remote_state != Delivery.ACCEPTED:
                        raise RuntimeError(f"{address} answered {delivery.remote_state}")
                    delivery.settle()
                pending.clear()

            for item in messages:
                pending.append(sender.send(_as_message(item)))
                if len(pending) == _WINDOW:
                    confirm()
            confirm()

    def _receive(self, address, count, timeout):
        messages = []
        with self.connect() as connection:
            receiver = connection.create_receiver(address, credit=0)
            receiver.link.flow(count)
            deadline = time.monotonic() + timeout
            fetcher = receiver.fetcher
            with contextlib.suppress(Timeout):
                while len(messages) < count:
                    left = max(deadline - time.monotonic(), 0.001)
                    connection.wait(lambda: fetcher.has_message, timeout=left)
                    message = fetcher.pop()
                    if isinstance(message.body, memoryview):
                        message.body = bytes(message.body)
                    messages.append(message)
                    receiver.accept()
            # RabbitMQ takes the settlements before it answers the detach; a bare close may not.
            receiver.close()
        return messages


class AmqpClient(PlainClient):
    """The queues of a RabbitMQ."""

    def in_vhost(self, vhost):
        return AmqpClient(self.url, vhost)

    def manage(self, method, path, body=None):
        """Ask the `/management` node, and return the body of its reply."""
        request = Message(id=1, subject=method, address=path, reply_to="$me", body=body)
        with self.connect() as connection:
            link = {"address": "/management", "name": "management", "options": _ManagementLink()}
            sender = connection.create_sender(**link).link
            receiver = connection.create_receiver(credit=1, **link)
            connection.wait(lambda: sender.credit)
            delivery = sender.delivery("1")
            sender.stream(bytes(request.encode()) + (_NULL_BODY if body is None else b""))
            sender.advance()
            delivery.settle()
            reply = receiver.receive()
        if not reply.subject.startswith("2"):
            raise ManagementError(f"{method} {path}", int(reply.subject), reply.body)
        return reply.body

    def declare(self, name, type="classic", arguments=None):
        arguments = {"x-queue-type": type, **(arguments or {})}
        self.manage("PUT", queue_address(name), {"durable": True, "arguments": arguments})

    def delete(self, name):
        """Delete the queue, if there is one."""
        self.manage("DELETE", queue_address(name))

    def bind(self, queue, exchange, key=""):
        binding = {"source": exchange, "destination_queue": queue, "binding_key": key}
        self.manage("POST", "/bindings", {**binding, "arguments": {}})

    def info(self, name):
        """The queue's `type`, `arguments`, `message_count` and `consumer_count`, or None."""
        try:
            return self.manage("GET", queue_address(name))
        except ManagementError as error:
            if error.status == 404:
                return None
            raise

    def depth(self, name):
        """How many messages are ready. Those that a consumer holds unsettled do not count."""
        return int(self.manage("GET", queue_address(name))["message_count"])

    def name(self, test, prefix="queue"):
        """A new queue name, undeclared. Such a queue is deleted when `test` ends."""
        name = f"{prefix}-{uuid4().hex[:12]}"
        test.addCleanup(self._clean_up, name)
        return name

    def queue(self, test, type="classic", arguments=None, prefix="queue"):
        """Declare a queue that lasts as long as `test`, and return its name."""
        name = self.name(test, prefix)
        self.declare(name, type, arguments)
        return name

    def _clean_up(self, name):
        self.delete(name)

    def send(self, queue, messages):
        """Send bytes, text (both as a durable data section) or Proton messages, all confirmed."""
        self._send(queue_address(queue), messages)

    def receive(self, queue, count=1, timeout=10):
        """Take and accept up to `count` Proton messages; fewer if `timeout` passes first."""
        return self._receive(queue_address(queue), count, timeout)
