"""`make interop`: messages exchanged with a RustStream program, on Artemis and ministack.

It writes what RustStream sent to recorded/, for test_replay.py. Trial does not find this module by
itself, since the program takes minutes to build.
"""

import json
import tempfile
from base64 import b64encode
from pathlib import Path

from twisted.internet.threads import deferToThread

from tests.amqp.cases import ArtemisCase, Case
from tests.conformance.rigs import OnMinistack
from tests.interop.orders import FORMATS, LABELS, NEXT, ORDER, RECORDED, Order
from tests.ops.cli.harness import CommandTestCase, Sqs
from tests.support import servers
from tests.support.artemis import artemis
from tests.support.ministack import ministack
from twisted_stream import MessagePack
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SqsQueue

PROGRAM = servers.TOOLS / "ruststream" / "debug" / "ruststream-peer"
QUEUES = [f"rs-{it}" for it in (*FORMATS, "ask", "question", "doom", "failing", "dead", "out")]
ANSWERS = "rs-answers.fifo"


class Peer:
    def __init__(self, kind):
        self._folder = tempfile.TemporaryDirectory(prefix="ruststream-")
        self._environ = {"HOME": self._folder.name, "AWS_EC2_METADATA_DISABLED": "true"}
        self._process = None
        for name in [*QUEUES, ANSWERS]:
            if kind == "amqp":
                artemis().declare(name)
            else:
                fifo = {"FifoQueue": "true"} if name == ANSWERS else {}
                ministack().client("sqs").create_queue(QueueName=name, Attributes=fifo)
        if kind == "amqp":
            self._command = [PROGRAM, kind, artemis().url]
        else:
            self._command = [PROGRAM, kind, ministack().endpoint_url]
            self._environ |= ministack().environ()

    def start(self):
        log = Path(self._folder.name, "peer.log")
        self._process = self._process or servers.Process(self._command, env=self._environ, log=log)
        assert self._process.running, log.read_text()

    def close(self):
        self._process.kill()
        self._folder.cleanup()


peer = servers.shared(lambda kind: Peer(kind))


class Exchanges:
    def setUp(self):
        super().setUp()
        peer(self.kind)
        self.addCleanup(peer, self.kind)

    async def answer(self, name, payload, codec, **options):
        await self.send(self.queue(f"rs-{name}"), payload, codec=codec, **options)
        probe = await self.consume(self.queue(ANSWERS), takes=type(payload), codec=codec)
        await self.called(probe, 1)
        await probe.service.stopService()
        return probe.calls[0]

    async def test_every_format_goes_both_ways_with_its_key_and_headers(self):
        for name, (codec, sent, expected) in FORMATS.items():
            call = await self.answer(name, sent, codec, **LABELS)
            self.assertEqual((call.payload, call.message.key), (expected, LABELS["key"]))
            self.assertEqual(call.message.headers["tenant"], LABELS["headers"]["tenant"])

    async def test_message_pack_maps_are_read_too(self):
        self.assertEqual((await self.answer("msgpack", ORDER, MessagePack())).payload, NEXT)

    async def fails_three_times(self):
        await self.until(lambda: self.depth(self.queue("rs-dead")) == 1)
        await self.take(self.queue("rs-out"), 3, Order)

    async def redrive(self, to):
        command = CommandTestCase()
        command.mktemp, command.addCleanup = self.mktemp, self.addCleanup
        command.configure(self.table())
        result = await deferToThread(command.json, "redrive", "rs-dead", "--to", to)
        self.assertEqual(result["moved"], 1)

    async def test_its_dead_letters_redrive_with_a_fresh_count_for_it_and_for_us(self):
        await self.send(self.queue("rs-doom"), ORDER)
        await self.fails_three_times()
        await self.redrive("rs-failing")
        await self.fails_three_times()
        ours = self.make_queue()
        await self.redrive(ours.name)
        [call] = await self.take(ours, 1, Order)
        self.assertEqual((call.payload, call.attempt), (ORDER, 1))

    async def test_record_what_it_sends(self):
        recorded = {}
        for name, (codec, sent, _) in FORMATS.items():
            await self.send(self.queue(f"rs-{name}"), sent, codec=codec, **LABELS)
            recorded[name] = await deferToThread(self.capture, ANSWERS)
        await self.send(self.queue("rs-doom"), ORDER)
        await self.fails_three_times()
        recorded["dead letter"] = await deferToThread(self.capture, "rs-dead")
        text = json.dumps(recorded, indent=1, sort_keys=True)
        (RECORDED / f"{self.kind}.json").write_text(f"{text}\n")


class ArtemisTests(Exchanges, ArtemisCase):
    kind, queue = "amqp", AmqpAddress.queue

    def table(self):
        return f'[brokers.main]\nkind = "amqp"\nurl = "{self.artemis.url}"\n'

    def capture(self, name):
        with self.artemis.connect() as connection:
            receiver = connection.create_receiver(name, handler=object())
            link = receiver.link
            link.flow(1)
            connection.wait(lambda: link.current and not link.current.partial)
            delivery = link.current
            encoded = bytes(link.recv(delivery.pending))
            delivery.update(delivery.ACCEPTED)
            delivery.settle()
            receiver.close()
        return b64encode(encoded).decode()

    async def test_it_answers_our_request(self):
        service = await self.start()
        self.assertEqual(await service.request("rs-json", ORDER, Order), NEXT)

    async def test_we_answer_its_request(self):
        def answer(order, ctx):
            return {"asked": order.id}

        await self.consume(self.queue("rs-question"), answer, Order)
        await self.send(self.queue("rs-ask"), ORDER)
        [call] = await self.take(self.queue("rs-out"), 1, dict)
        self.assertEqual(call.payload, {"asked": ORDER.id})


class MinistackTests(Exchanges, OnMinistack, Case):
    kind = "sqs"

    def queue(self, name):
        return SqsQueue(name, wait=1)

    def table(self):
        return Sqs.on_ministack().table

    def capture(self, name):
        sqs = ministack().client("sqs")
        url = sqs.get_queue_url(QueueName=name)["QueueUrl"]
        asked = {"QueueUrl": url, "WaitTimeSeconds": 20, "MessageAttributeNames": ["All"]}
        [message] = sqs.receive_message(**asked, AttributeNames=["MessageGroupId"])["Messages"]
        sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
        attributes = message.get("MessageAttributes", {})
        group = {k: v for k, v in message.get("Attributes", {}).items() if k == "MessageGroupId"}
        return {"MessageBody": message["Body"], "MessageAttributes": attributes, **group}
