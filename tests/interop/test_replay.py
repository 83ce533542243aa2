"""What a RustStream program really sent, as `make interop` recorded it."""

import json
from base64 import b64decode

from twisted.trial.unittest import SynchronousTestCase

from tests.embedded.account_client import Exchange, url
from tests.interop.orders import FORMATS, LABELS, ORDER, RECORDED, Order
from twisted_stream import App, Json
from twisted_stream.testing import TestApp


class Replays:
    def replay(self, name, takes, codec):
        def handle(payload):
            pass

        handle.__annotations__["payload"] = takes
        app = App("replay")
        app.include(handle, self.queue, codec=codec)
        t = TestApp(app, self, kind=self.kind)
        self.put(
            t.server(self.queue), json.loads((RECORDED / f"{self.kind}.json").read_text())[name]
        )
        t.advance(1)
        [handled] = t.deliveries(self.queue)
        return handled

    def test_every_format_arrives_with_its_key_and_headers(self):
        for name, (codec, _, expected) in FORMATS.items():
            handled = self.replay(name, type(expected), codec)
            self.assertEqual((handled.payload, handled.message.key), (expected, LABELS["key"]))
            self.assertEqual(handled.message.headers["tenant"], LABELS["headers"]["tenant"])

    def test_we_write_the_bytes_that_it_writes(self):
        for name in ("json", "cbor", "msgpack"):
            codec, _, payload = FORMATS[name]
            self.assertEqual(self.replay(name, bytes, codec).payload, codec.encode(payload))


class AmqpTests(Replays, SynchronousTestCase):
    kind, queue = "amqp", "in"

    def put(self, server, recorded):
        server.put(self.queue, b64decode(recorded))

    def test_its_count_of_attempts_is_ours(self):
        handled = self.replay("dead letter", Order, Json())
        self.assertEqual((handled.payload, handled.attempt), (ORDER, 4))


class SqsTests(Replays, SynchronousTestCase):
    kind, queue = "sqs", "in.fifo"

    def put(self, account, recorded):
        call = {"QueueUrl": url(self.queue), "MessageDeduplicationId": "1", **recorded}
        target = {"X-Amz-Target": "AmazonSQS.SendMessage"}
        Exchange(account.site(), target, json.dumps(call).encode())
