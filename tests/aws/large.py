"""An account whose S3 is slow or silent on request, and messages that point into it."""

import json
from random import Random

from twisted.web.server import NOT_DONE_YET

from tests.aws.receiving import ReceivingTestCase, WatchedAccount
from twisted_stream import App
from twisted_stream.embedded import EmbeddedSqsBroker

MIB = 1024 * 1024
BUCKET = "payloads"
NEW = "software.amazon.payloadoffloading.PayloadS3Pointer"
OLD = "com.amazon.sqs.javamessaging.MessageS3Pointer"
SIZE = "ExtendedPayloadSize"
BINARY = Random(1).randbytes(2 * MIB)


def large(start, size=2 * MIB):
    return start.ljust(size, ".")


def pointer_to(key, bucket=BUCKET, kind=NEW):
    return json.dumps([kind, {"s3BucketName": bucket, "s3Key": key}])


class SlowS3(WatchedAccount):
    """While ``holds`` is true of an S3 request, it is kept in ``held`` until ``answer``."""

    def __init__(self, clock):
        super().__init__(clock)
        self.holds = lambda request: False
        self.held = []

    def render(self, request):
        if request.method == b"POST":
            return (
                super().render(request)
                if request.getHeader("x-amz-target")
                else self.inner.render(request)
            )
        if not self.holds(request):
            return self.inner.render(request)
        self.held.append(request)
        request.notifyFinish().addBoth(lambda _: self.held.remove(request))
        return NOT_DONE_YET

    def hold(self, *keys):
        self.holds = lambda request: not keys or request.postpath[-1].decode() in keys

    def answer(self):
        self.holds = lambda request: False
        for request in list(self.held):
            request.render(self.inner)


class LargeTestCase(ReceivingTestCase):
    def setUp(self):
        super().setUp()
        self.account = SlowS3(self.clock)
        self.objects = self.account.bucket(BUCKET)
        self.publisher = self.start(App("publisher"))

    def build(self, app=None, broker=None, bucket=BUCKET, **options):
        broker = broker or EmbeddedSqsBroker(self.account, payload_bucket=bucket)
        return super().build(app, broker, **options)

    def publish(self, queue, payload, **options):
        sent = self.publisher.publish(queue, payload, **options)
        self.advance(0)
        return sent

    def point(self, queue, name, content=None, *, size=None, marker=SIZE, **pointer):
        """As another client would. On a FIFO queue, the name's first letter is the group."""
        content = self.objects[name] = name.encode() if content is None else content
        headers = {marker: len(content) if size is None else size}
        key = name[0] if queue.endswith(".fifo") else None
        sent = self.publish(queue, pointer_to(name, **pointer), headers=headers, key=key)
        self.successResultOf(sent)

    def reader(self, queue="jobs", **options):
        @self.app.subscriber(queue, **options)
        def read(body: bytes, ctx) -> None:
            self.note(body[:20].decode().rstrip("."), ctx)

    def reasons(self, queue="dead"):
        attributes = (each["MessageAttributes"] for each in self.account.queued(queue))
        return [each["x-ruststream-dead-reason"]["StringValue"] for each in attributes]
