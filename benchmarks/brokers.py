"""The two servers as the harness uses them: prepare, fill, feed, count and forget."""

import contextlib
import http.client
import itertools
import json
import os
import sys
import time
from dataclasses import replace

import psutil
from proton import Message

from benchmarks.job import ACCOUNT, BUCKET, REGION
from benchmarks.meter import stamped
from benchmarks.worker import environment
from tests.support.amqp_client import AmqpClient, queue_address
from tests.support.certs import Authority
from tests.support.rabbitmq import RabbitMQ
from tests.support.servers import LOOPBACK, Process, free_port
from twisted_stream.aws.pointers import SIZE, Pointer

_WINDOW_BYTES = 200_000
_BLANK_ID = "?" * 32


class Amqp:
    """Durable classic queues on a RabbitMQ of its own."""

    def __init__(self, folder):
        self._server = RabbitMQ()
        self._tags = map(str, itertools.count())

    def start(self):
        self._server.start()

    def close(self):
        self._server.close()

    def prepare(self, job):
        with self._management() as management:
            for name in filter(None, [*job.sources, job.target]):
                management.declare(name)
        if job.tls:
            return replace(job, url=self._server.tls_url, ca_file=self._server.ca_file)
        return replace(job, url=self._server.url)

    def fill(self, job, count, body):
        variants = itertools.product(job.sources, range(job.keys or 1), job.header_sets)
        encoded = [_encode(job, *variant, body) for variant in variants]
        # Keys and types alternate, while queues fill in turn, as a backlog is delivered in runs.
        in_runs = (encoded[number * len(encoded) // count] for number in range(count))
        messages = itertools.cycle(encoded) if job.keys or job.types else in_runs
        if job.inbox:
            blank = _BLANK_ID.encode()
            messages = (each.replace(blank, os.urandom(16).hex().encode()) for each in messages)
        window = max(_WINDOW_BYTES // len(body), 1)
        with self._sender(job) as (connection, link):
            previous = None
            # One confirmation a window, awaited a window late, keeps the broker busy.
            for start in range(0, count, window):
                *most, last = itertools.islice(messages, min(window, count - start))
                for message in most:
                    self._transfer(link, message).settle()
                latest = self._transfer(link, last)
                _confirm(connection, previous)
                previous = latest
            _confirm(connection, previous)

    def feed(self, job, count, rate):
        message = _encode(job, job.sources[0], 0, job.sent_headers, job.body)
        with self._sender(job) as (connection, link):
            transport, start = connection.conn.transport, time.monotonic()
            for number in range(count):
                time.sleep(max(start + number / rate - time.monotonic(), 0))
                self._transfer(link, stamped(message)).settle()
                connection.wait(lambda: not link.queued and not transport.pending())
            link.close()
            connection.wait(lambda: link.state & link.REMOTE_CLOSED)

    def await_settlement(self, job):
        """RabbitMQ shows unsettled messages only after their consumer is gone; `depth` will."""
        time.sleep(0.05)

    def depth(self, job, queues):
        """For use once the worker is dead, when whatever it left unsettled is back."""
        total = 0
        with self._management() as management:
            for name in queues:
                while (info := management.info(name))["consumer_count"]:
                    time.sleep(0.02)
                total += int(info["message_count"])
        return total

    def usage(self, job):
        times = psutil.Process(self._server.pid).cpu_times()
        return {"cpu": times.user + times.system, "calls": None}

    def forget(self, queues):
        for name in queues:
            self._server.delete(name)

    @contextlib.contextmanager
    def _management(self):
        with self._server.connect() as connection:
            yield _Management(self._server.url, connection)

    @contextlib.contextmanager
    def _sender(self, job):
        address = queue_address(job.sources[0]) if job.subscriptions == 1 else None
        with self._server.connect(timeout=60) as connection:
            link = connection.create_sender(address).link
            connection.wait(lambda: link.credit)
            yield connection, link

    def _transfer(self, link, message):
        delivery = link.delivery(next(self._tags))
        link.stream(message)
        link.advance()
        return delivery


class _Management(AmqpClient):
    """Keeps one connection and pair of links, since a case may have hundreds of queues."""

    def __init__(self, url, connection):
        super().__init__(url)
        self.wait = connection.wait
        self.create_sender = _once(connection.create_sender)
        self.create_receiver = _once(connection.create_receiver)

    def connect(self):
        return contextlib.nullcontext(self)


def _once(create):
    made = []

    def get(**options):
        if not made:
            made.append(create(**options))
        return made[0]

    return get


def _encode(job, queue, key, headers, body):
    message = Message(body, inferred=True, durable=True, content_type="application/json")
    message.address = queue_address(queue) if job.subscriptions > 1 else None
    message.group_id = f"key-{key}" if job.keys else None
    message.id = _BLANK_ID if job.inbox else None
    message.properties = headers or None
    return bytes(message.encode())


def _confirm(connection, delivery):
    if delivery is not None:
        connection.wait(lambda: delivery.settled)
        delivery.settle()


class Sqs:
    def __init__(self, folder):
        self._folder = folder
        self._authority = Authority(folder / "tls")
        self._ports = free_port(), free_port()
        self._server = None
        self._control = http.client.HTTPConnection(LOOPBACK, self._ports[0], timeout=60)

    def start(self):
        pem_file = self._authority.server(LOOPBACK).pem_file
        command = [sys.executable, "-m", "benchmarks.sqs_server", *map(str, self._ports), pem_file]
        self._server = Process(command, env=environment(), log=self._folder / "sqs-server.log")
        self._server.wait_for_ports(*self._ports)

    def close(self):
        self._control.close()
        if self._server:
            self._server.kill()

    def prepare(self, job):
        self.usage(job)  # tells the server the round trip
        if job.tls:
            url = f"https://{LOOPBACK}:{self._ports[1]}"
            return replace(job, url=url, ca_file=self._authority.ca_file)
        return replace(job, url=f"http://{LOOPBACK}:{self._ports[0]}")

    def fill(self, job, count, body):
        text = _notification(body) if job.sns else body.decode()
        attributes = [
            {name: {"DataType": "String", "StringValue": value} for name, value in headers.items()}
            for headers in job.header_sets
        ]
        if job.s3:
            self._control.request("PUT", f"/{BUCKET}/{job.name}", body)
            self._control.getresponse().read()
            text = Pointer(BUCKET, job.name).write().decode()
            attributes = [{SIZE: {"DataType": "Number", "StringValue": str(len(body))}}]
        self._call(
            "Fill", queues=job.sources, count=count, keys=job.keys, body=text, attributes=attributes
        )

    def feed(self, job, count, rate):
        self._call("Feed", QueueUrl=job.sources[0], count=count, rate=rate, body=job.body.decode())

    def await_settlement(self, job):
        deadline = time.monotonic() + 10
        while self.depth(job, job.sources) and time.monotonic() < deadline:
            time.sleep(0.005)
        # The last answers, and the polls that follow them, belong to this round too.
        time.sleep(0.01 + 2 * job.round_trip)

    def depth(self, job, queues):
        """Visible or in flight."""
        return self.usage(job, queues)["depth"]

    def usage(self, job, queues=()):
        return self._call("State", key=job.name, round_trip=job.round_trip, queues=queues)

    def forget(self, queues):
        self._call("Forget", queues=queues)

    def _call(self, operation, **request):
        self._control.request(
            "POST", "/", json.dumps(request).encode(), {"x-amz-target": f"Harness.{operation}"}
        )
        return json.load(self._control.getresponse())


def _notification(body):
    """What SNS puts in a queue whose subscription is not raw."""
    topic = f"arn:aws:sns:{REGION}:{ACCOUNT}:orders"
    site = f"https://sns.{REGION}.amazonaws.com"
    return json.dumps(
        {
            "Type": "Notification",
            "MessageId": "00000000-0000-4000-8000-000000000000",
            "TopicArn": topic,
            "Message": body.decode(),
            "Timestamp": "2025-01-01T00:00:00.000Z",
            "SignatureVersion": "1",
            "Signature": "A" * 344,
            "SigningCertURL": f"{site}/SimpleNotificationService-{'0' * 32}.pem",
            "UnsubscribeURL": f"{site}/?Action=Unsubscribe&SubscriptionArn={topic}",
        }
    )


BROKERS = {"amqp": Amqp, "sqs": Sqs}
