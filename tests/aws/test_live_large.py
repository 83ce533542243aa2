"""Large messages on real sockets: ministack, with AWS's extended clients at the other end."""

import importlib
from base64 import b64decode
from unittest import mock
from urllib.parse import urlsplit
from uuid import uuid4

import boto3
from twisted.internet import reactor
from twisted.trial.unittest import TestCase

from tests.aws import test_live_publishing, test_networks
from tests.aws.large import BINARY, BUCKET, SIZE, large
from tests.aws.scripted import KEYS
from tests.ops.cli.harness import CommandTestCase, ServedAmqp, Sqs
from tests.support.ministack import ministack
from tests.support.waiting import eventually
from twisted_stream import AccessDenied, App, Refused, StreamService
from twisted_stream.aws import SnsTopic, SqsBroker, SqsQueue
from twisted_stream.embedded.aws import Account

TEXT = large("é", 1_200_000)


def extended(test, service, bucket):
    aws = ministack()
    test.enterContext(mock.patch.dict("os.environ", aws.environ()))
    # Importing either package replaces boto3's Session for the whole process.
    with mock.patch.dict(vars(boto3)), mock.patch.dict(vars(boto3.session)):
        package = importlib.import_module(f"{service}_extended_client")
    client = getattr(package, f"{service.upper()}ExtendedClientSession")().client(service)
    client.large_payload_support = bucket
    test.addCleanup(client.close)
    test.addCleanup(client.s3_client.close)
    return client


def new_bucket():
    name = uuid4().hex
    ministack().client("s3").create_bucket(Bucket=name)
    return name


class ExtendedClientTests(TestCase):
    timeout = 30
    start = test_live_publishing.LiveTests.start
    reader = test_live_publishing.LiveTests.reader
    queue = test_live_publishing.LiveTests.queue
    subscribe = test_live_publishing.LiveTests.subscribe

    def setUp(self):
        self.aws, self.bucket, self.name, self.got = ministack(), new_bucket(), uuid4().hex, []
        self.sqs, self.sns = self.aws.client("sqs"), self.aws.client("sns")

    def received(self, url):
        client = extended(self, "sqs", self.bucket)
        answer = client.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=2)
        return [each["Body"] for each in answer["Messages"]]

    async def test_they_read_ours_in_order(self):
        url, service = self.queue(".fifo", FifoQueue="true"), await self.start()
        await service.publish_all(f"{self.name}.fifo", [TEXT, "small", BINARY], key="a")
        text, small, binary = self.received(url)
        self.assertEqual((text, small, b64decode(binary)), (TEXT, "small", BINARY))

    async def test_they_read_ours_from_a_topic(self):
        topic = self.subscribe(url := self.queue(), raw=True)
        await (await self.start()).publish(SnsTopic(topic), TEXT[:300_000])
        self.assertEqual(self.received(url), [TEXT[:300_000]])

    async def test_we_read_theirs_by_either_name_and_any_key(self):
        url, client = self.queue(), extended(self, "sqs", self.bucket)
        client.send_message(QueueUrl=url, MessageBody=TEXT)
        client.use_legacy_attribute = True
        key = {"S3Key": {"DataType": "String", "StringValue": "a b/é+c=d&e"}}
        client.send_message(QueueUrl=url, MessageBody=TEXT, MessageAttributes=key)
        await self.start(self.reader())
        await eventually(lambda: len(self.got) == 2)
        self.assertEqual([body for body, _ in self.got], [TEXT.encode()] * 2)
        self.assertEqual(self.aws.client("s3").list_objects_v2(Bucket=self.bucket)["KeyCount"], 2)

    async def read_from_topic(self, raw):
        topic = self.subscribe(self.queue(), raw)
        extended(self, "sns", self.bucket).publish(TopicArn=topic, Message=TEXT)
        await self.start(self.reader())
        await eventually(lambda: self.got)
        self.assertEqual(self.got, [(TEXT.encode(), {})])

    async def test_we_read_theirs_from_a_topic(self):
        await self.read_from_topic(raw=True)

    async def test_we_read_theirs_in_an_envelope(self):
        await self.read_from_topic(raw=False)

    async def test_a_user_who_may_not_write_is_told(self):
        self.queue()
        service = await self.start(user=self.aws.user(["sqs:*"]))
        error = await self.assertFailure(service.publish(self.name, TEXT), AccessDenied)
        self.assertIn(f'PutObject on "{self.bucket}"', str(error))

    async def test_a_missing_bucket_is_named(self):
        self.queue()
        self.bucket = "no-such-bucket"
        error = await self.assertFailure((await self.start()).publish(self.name, TEXT), Refused)
        self.assertIn('"no-such-bucket" failed with NoSuchBucket', str(error))


class CommandTests(CommandTestCase):
    def setUp(self):
        self.bucket, self.aws = new_bucket(), Sqs.on_ministack()
        self.table = f'{self.aws.table}payload_bucket = ["{self.bucket}"]\n'
        self.dead, self.client = self.aws.queue(), extended(self, "sqs", self.bucket)
        self.client.send_message(QueueUrl=self.aws.url(self.dead), MessageBody=TEXT)

    def test_peek_shows_and_matches_the_payload(self):
        self.configure(self.table)
        [shown] = self.peeked(self.dead, "--match", "é...", "--limit", 1)
        self.assertEqual((shown["body"], shown["headers"]), (TEXT, {}))

    def test_redrive_moves_the_pointer(self):
        self.configure(self.table)
        target = self.aws.queue()
        self.assertEqual(self.json("redrive", self.dead, "--to", target, "--limit", 1)["moved"], 1)
        [message] = self.client.receive_message(QueueUrl=self.aws.url(target))["Messages"]
        self.assertEqual(message["Body"], TEXT)
        self.assertEqual(self.client.s3_client.list_objects_v2(Bucket=self.bucket)["KeyCount"], 1)

    def test_redrive_to_another_kind_moves_the_payload(self):
        amqp = ServedAmqp(self)
        self.configure(self.table + amqp.table)
        brokers = ("--broker", "aws", "--to-broker", "main")
        self.cli("redrive", self.dead, "--to", "jobs", *brokers, "--limit", 1)
        [(body, headers)] = amqp.take("jobs", 1)
        self.assertEqual((body, SIZE in headers), (TEXT, False))

    def test_redrive_leaves_a_message_whose_payload_it_may_not_read(self):
        denied = Sqs.on_ministack(["sqs:*"])
        self.configure(f'{denied.table}payload_bucket = "{self.bucket}"\n')
        result = self.json("redrive", self.dead, "--to", self.aws.queue(), "--match", "é", code=1)
        self.assertEqual((result["moved"], result["left"]["failed"]), (0, 1))
        self.assertIn("GetObject", result["errors"][0])


class NetworkTests(test_networks.NetworkCase):
    proxy = test_networks.ProxyTests.proxy

    async def round_trip(self, url, **options):
        app, got = App("live"), []

        @app.subscriber(SqsQueue("jobs", wait=1))
        def read(body: bytes) -> None:
            got.append(body)

        broker = SqsBroker(region="us-east-1", payload_bucket=BUCKET, **KEYS, **options)
        self.environ(AWS_ENDPOINT_URL=url)
        service = StreamService(app, {"aws": broker}, on_fatal=id)
        service.startService()
        self.addCleanup(service.stopService)
        await service.ready()
        await service.publish("jobs", BINARY)
        await eventually(lambda: got)
        self.assertEqual(got, [BINARY])

    async def test_s3_is_reached_through_the_tunnel(self):
        self.proxy()
        account = Account(reactor)
        self.tunnels.server = self.secured(account.site())
        await self.round_trip(f"https://{self.target}", ca_file=self.authority.ca_file)
        self.assertEqual((len(account.bucket(BUCKET)), self.direct.seen), (1, []))

    async def test_s3_has_its_own_endpoint_in_the_environment(self):
        queues, objects = Account(reactor), Account(reactor)
        self.environ(AWS_ENDPOINT_URL_S3=f"http://{self.listen(objects.site())}")
        await self.round_trip(f"http://{self.listen(queues.site())}")
        self.assertEqual((len(objects.bucket(BUCKET)), queues.bucket(BUCKET)), (1, {}))

    async def test_without_tls_the_proxy_is_given_the_whole_url(self):
        site, seen = Account(reactor).site(), []
        find = site.getResourceFor

        def forward(request):
            seen.append((request.method, request.uri, request.getHeader("proxy-authorization")))
            request.path = urlsplit(request.uri).path
            return find(request)

        site.getResourceFor = forward
        target = f"http://{self.listen(Account(reactor).site())}"
        self.environ(http_proxy=f"http://me:p%40ss@{self.listen(site)}", no_proxy="")
        await self.round_trip(target)
        [(_, uri, password)] = [each for each in seen if each[0] == b"PUT"]
        self.assertEqual(uri.decode().rpartition("/")[0], f"{target}/{BUCKET}")
        self.assertEqual(password, test_networks.BASIC)
