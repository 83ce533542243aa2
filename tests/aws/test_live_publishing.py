"""Against ministack, which checks signatures and policies, with boto3 at the other end."""

import json
from base64 import b64decode
from dataclasses import replace
from uuid import uuid4

from twisted.internet.defer import gatherResults
from twisted.trial.unittest import TestCase

from tests.support.ministack import ministack
from tests.support.waiting import eventually
from twisted_stream import AccessDenied, App, Context, NotFound, StreamService
from twisted_stream.aws import SnsTopic, SqsBroker, SqsQueue

# No binary value: ministack's SNS loses those.
HEADERS = {"text": "é & ü", "count": 3}
ATTRIBUTES = {
    "text": {"DataType": "String", "StringValue": "é & ü"},
    "count": {"DataType": "Number", "StringValue": "3"},
}


class LiveTests(TestCase):
    timeout = 60
    bucket = None

    def setUp(self):
        self.aws = ministack()
        self.sqs, self.sns = self.aws.client("sqs"), self.aws.client("sns")
        self.name = uuid4().hex
        self.got = []

    async def start(self, app=None, user=None):
        user = user or self.aws.admin
        broker = SqsBroker(
            region=self.aws.region,
            endpoint_url=self.aws.endpoint_url,
            access_key_id=user.access_key,
            secret_access_key=user.secret_key,
            payload_bucket=self.bucket,
        )
        service = StreamService(app or App("live"), {"aws": broker}, on_fatal=id)
        service.startService()
        self.addCleanup(service.stopService)
        await service.ready()
        return service

    def reader(self, **options):
        app = App("live")

        @app.subscriber(SqsQueue(self.name, wait=1, **options))
        def read(body: bytes, ctx: Context) -> None:
            self.got.append((body, dict(ctx.message.headers)))

        return app

    def publisher(self, destination):
        app = App("live")
        app.publishes(destination, str)
        return app

    def queue(self, suffix="", **attributes):
        return self.sqs.create_queue(QueueName=self.name + suffix, Attributes=attributes)[
            "QueueUrl"
        ]

    def subscribe(self, url, raw):
        topic = self.sns.create_topic(Name=self.name)["TopicArn"]
        arn = self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])
        arn = arn["Attributes"]["QueueArn"]
        grant = {"Effect": "Allow", "Principal": "*", "Action": "sqs:SendMessage", "Resource": arn}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
        self.sqs.set_queue_attributes(QueueUrl=url, Attributes={"Policy": policy})
        attributes = {"RawMessageDelivery": str(raw).lower()}
        self.sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn, Attributes=attributes)
        return topic

    def drain(self, url):
        messages = []
        while received := self.sqs.receive_message(
            QueueUrl=url, MaxNumberOfMessages=10, MessageAttributeNames=["All"]
        ).get("Messages"):
            messages += received
            for message in received:
                self.sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])
        return messages

    async def test_boto3_reads_what_is_sent_to_a_queue_or_a_topic(self):
        url = self.queue()
        self.subscribe(url, raw=True)
        service = await self.start()
        for destination in (SqsQueue(self.name), SqsQueue(url), SnsTopic(self.name)):
            await service.publish(destination, {"face": "😀"}, headers=HEADERS)
            await service.publish(destination, b"\0\1")
            text, binary = self.drain(url)
            self.assertEqual(json.loads(text["Body"]), {"face": "😀"})
            self.assertEqual(
                {name: text["MessageAttributes"][name] for name in HEADERS}, ATTRIBUTES
            )
            marker = binary["MessageAttributes"]["ruststream-payload-encoding"]["StringValue"]
            self.assertEqual((marker, b64decode(binary["Body"])), ("base64", b"\0\1"))

    async def test_boto3_reads_a_binary_header(self):
        url = self.queue()
        await (await self.start()).publish(self.name, "a", headers={"blob": b"\0\xff"})
        self.assertEqual(self.drain(url)[0]["MessageAttributes"]["blob"]["BinaryValue"], b"\0\xff")

    async def test_reads_what_boto3_sends_directly_and_in_an_envelope(self):
        url = self.queue()
        topic = self.subscribe(url, raw=False)
        self.sqs.send_message(QueueUrl=url, MessageBody="😀", MessageAttributes=ATTRIBUTES)
        self.sns.publish(TopicArn=topic, Message="😀", MessageAttributes=ATTRIBUTES)
        await self.start(self.reader())
        await eventually(lambda: len(self.got) == 2)
        self.assertEqual(self.got, [("😀".encode(), HEADERS)] * 2)

    async def test_provisioned_queue_gets_its_topics_filtered_messages(self):
        topic = SnsTopic(self.name, create=True)
        for _ in ("first start", "restart"):
            app = self.reader(create=True, topics=[topic], filter={"kind": ["b"]})
            service = await self.start(app)
        for kind in "ab":
            await service.publish(topic, kind, headers={"kind": kind})
        await eventually(lambda: self.got)
        self.assertEqual([body for body, _ in self.got], [b"b"])
        self.assertEqual(len(self.sqs.list_queues(QueueNamePrefix=self.name)["QueueUrls"]), 2)

    async def test_fifo_publisher_needs_only_send_and_get_url(self):
        url = self.queue(".fifo", FifoQueue="true")
        queue = SqsQueue(self.name + ".fifo")
        # On AWS an action covers its batch form; ministack wants both named.
        user = self.aws.user(["sqs:SendMessage", "sqs:SendMessageBatch", "sqs:GetQueueUrl"])
        service = await self.start(self.publisher(queue), user)
        bodies = [str(number // 2) for number in range(25)]
        await gatherResults([service.publish(queue, body, key="k") for body in bodies])
        self.assertEqual([message["Body"] for message in self.drain(url)], bodies)

    async def test_topic_publisher_needs_only_publish(self):
        url = self.queue()
        self.subscribe(url, raw=True)
        topic = SnsTopic(self.name)
        user = self.aws.user(["sns:Publish", "sns:PublishBatch"])
        service = await self.start(self.publisher(topic), user)
        await service.publish(topic, "a")
        self.assertEqual([message["Body"] for message in self.drain(url)], ["a"])

    async def test_wrong_secret_is_fatal_and_never_shown(self):
        self.queue()
        user = replace(self.aws.admin, secret_key="wrong-secret")
        with self.assertRaises(AccessDenied) as caught:
            await self.start(self.publisher(SqsQueue(self.name)), user)
        self.assertNotIn("wrong-secret", repr(caught.exception))

    async def test_missing_destination_is_fatal(self):
        for destination in (SqsQueue(self.name), SnsTopic(self.name)):
            with self.assertRaises(NotFound):
                await self.start(self.publisher(destination))
