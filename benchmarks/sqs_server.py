"""Every contender's SQS, SNS and S3: `python -m benchmarks.sqs_server PORT TLS_PORT PEM`.

The harness controls it through operations of its own, `Fill`, `Feed`, `State` and `Forget`.
"""

import asyncio
import gc
import re
import ssl
import sys
import time
from collections import Counter
from functools import partial
from urllib.parse import parse_qsl

import msgspec

from benchmarks.job import ACCOUNT
from benchmarks.meter import stamped
from benchmarks.sqs_queues import Queue, content_of

_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_TARGET = re.compile(rb"(?i)\r\nx-amz-target: *\w+\.(\w+)")
_ACCESS_KEY = re.compile(rb"Credential=([^/]+)")
_JSON = b"application/x-amz-json-1.0"


class Service:
    """One method an operation. A topic is the queue of the same name."""

    def __init__(self):
        self.calls = Counter()
        self.round_trips = {}
        self.objects = {}
        self._queues = {}

    def queue(self, url):
        name = url.rpartition("/")[2]
        return self._queues.get(name) or self._queues.setdefault(name, Queue(name))

    def perform(self, operation, request, origin, answer):
        if operation == "GetQueueUrl":
            answer({"QueueUrl": f"{origin}/{ACCOUNT}/{request['QueueName']}"})
            return
        queue = self.queue(request.get("QueueUrl", ""))
        if operation.endswith("Batch"):
            each = getattr(self, operation.removesuffix("Batch"))
            done = [{"Id": entry["Id"], **each(queue, entry)} for entry in request["Entries"]]
            answer({"Successful": done, "Failed": []})
        elif (result := getattr(self, operation)(queue, request)) or not request.get(
            "WaitTimeSeconds"
        ):
            answer(result)
        else:
            queue.poll(request, answer)
        queue.serve_polls()

    def GetQueueAttributes(self, queue, request):
        return {"Attributes": queue.attributes()}

    def ReceiveMessage(self, queue, request):
        return queue.receive(request)

    def DeleteMessage(self, queue, request):
        queue.delete(request["ReceiptHandle"])
        return {}

    def ChangeMessageVisibility(self, queue, request):
        if not request["VisibilityTimeout"]:
            queue.release(request["ReceiptHandle"])
        return {}

    def SendMessage(self, queue, request):
        content = content_of(request["MessageBody"], request.get("MessageAttributes"))
        message_id = queue.add(content, request.get("MessageGroupId"))
        return {"MessageId": message_id, "MD5OfMessageBody": content["MD5OfBody"]}

    def publish(self, form):
        """SNS's operations, from a form to XML."""
        action, queue = form["Action"], self.queue(form["TopicArn"].rpartition(":")[2])

        def add(body):
            return f"<MessageId>{queue.add(content_of(body, None))}</MessageId>"

        result = add(form["Message"]) if action == "Publish" else ""
        if action == "PublishBatch":
            members = [key.removesuffix("Id") for key in form if key.endswith(".Id")]
            done = "".join(
                f"<member><Id>{form[f'{each}Id']}</Id>{add(form[f'{each}Message'])}</member>"
                for each in members
            )
            result = f"<Successful>{done}</Successful><Failed/>"
        return (
            f'<{action}Response xmlns="http://sns.amazonaws.com/doc/2010-03-31/">'
            f"<{action}Result>{result}</{action}Result></{action}Response>"
        ).encode()

    def Fill(self, _, request):
        queues, keys = [self.queue(name) for name in request["queues"]], request["keys"]
        contents = [content_of(request["body"], each) for each in request["attributes"]]
        for number in range(request["count"]):
            content = contents[number % len(contents)]
            queues[number % len(queues)].add(content, f"key-{number % keys}" if keys else None)
        for queue in queues:
            queue.serve_polls()
        return {}

    def Feed(self, queue, request):
        def add():
            queue.add(content_of(stamped(request["body"].encode()).decode(), None))
            queue.serve_polls()

        for number in range(request["count"]):
            asyncio.get_running_loop().call_later(number / request["rate"], add)
        return {}

    def State(self, _, request):
        self.round_trips[request["key"].encode()] = request["round_trip"]
        return {
            "depth": sum(self.queue(name).depth for name in request["queues"]),
            "calls": self.calls[request["key"].encode()],
            "cpu": time.process_time(),
        }

    def Forget(self, _, request):
        for name in request["queues"]:
            self._queues.pop(name, None)
        return {}


class Connection(asyncio.Protocol):
    """HTTP/1.1 for clients that send a content-length and await each answer."""

    def __init__(self, service, origin):
        self._service = service
        self._origin = origin
        self._buffer = bytearray()

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._buffer += data
        start = self._buffer.find(b"\r\n\r\n") + 4
        head = bytes(self._buffer[:start])
        length = _LENGTH.search(head)
        if start < 4 or len(self._buffer) < start + int(length[1] if length else 0):
            if len(self._buffer) == start and b"100-continue" in head:
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return
        body, self._buffer = self._buffer[start:], bytearray()
        key = (found := _ACCESS_KEY.search(head)) and found[1]
        self._service.calls[key] += 1
        delay = self._service.round_trips.get(key, 0)
        method, path, _ = head.split(b" ", 2)
        if method == b"GET":
            self._answer(delay, b"binary/octet-stream", self._service.objects[path])
        elif method == b"PUT":
            if key is None:  # only the harness's objects are ever read
                self._service.objects[path] = bytes(body)
            self._answer(delay, b"text/xml", b"")
        elif target := _TARGET.search(head):
            self._service.perform(
                target[1].decode(),
                msgspec.json.decode(body),
                self._origin,
                lambda result: self._answer(delay, _JSON, msgspec.json.encode(result)),
            )
        else:
            self._answer(delay, b"text/xml", self._service.publish(dict(parse_qsl(body.decode()))))

    def _answer(self, delay, content_type, body):
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\ncontent-length: %d\r\n\r\n"
        response = head % (content_type, len(body)) + body
        if delay:
            asyncio.get_running_loop().call_later(delay, self._transport.write, response)
        else:
            self._transport.write(response)


async def serve(port, tls_port, pem_file):
    gc.disable()  # a collection over a large backlog would show up as the client's latency
    service, loop = Service(), asyncio.get_running_loop()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem_file)
    for scheme, number, context in [("http", port, None), ("https", tls_port, tls)]:
        factory = partial(Connection, service, f"{scheme}://127.0.0.1:{number}")
        await loop.create_server(factory, "127.0.0.1", int(number), ssl=context, backlog=2048)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
