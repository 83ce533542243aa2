"""Bodies over a destination's limit, on their way to S3."""

import json
from base64 import b64encode

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from twisted.trial.unittest import SynchronousTestCase

from tests.aws.large import BINARY, BUCKET, MIB, NEW, SIZE, LargeTestCase, large
from twisted_stream import AccessDenied, App, ConfigError, PublishTimeout, Refused, ServiceStopped
from twisted_stream.aws import SnsTopic, SqsBroker
from twisted_stream.aws.s3 import bucket_url
from twisted_stream.aws.signing import Keys, Signer


class PublishingTests(LargeTestCase):
    def stored(self, queue):
        """The queue's bodies, each pointer replaced by the start of its object."""
        return [
            self.objects[json.loads(body)[1]["s3Key"]][:2].decode() if body[0] == "[" else body
            for body in self.queued(queue)
        ]

    def test_the_message_is_a_pointer_and_a_size(self):
        self.successResultOf(self.publish("jobs", large("é"), headers={"tenant": "a"}))
        [message], [(key, content)] = self.account.queued("jobs"), self.objects.items()
        self.assertEqual(json.loads(message["Body"]), [NEW, {"s3BucketName": BUCKET, "s3Key": key}])
        self.assertEqual(content, large("é").encode())
        attributes = message["MessageAttributes"]
        self.assertEqual(attributes[SIZE], {"DataType": "Number", "StringValue": str(2 * MIB + 1)})
        self.assertEqual(set(attributes), {SIZE, "tenant", "content-type", "message-id"})

    def test_what_fits_does_not_go_to_s3(self):
        self.successResultOf(self.publish("jobs", large("a", MIB)))
        self.assertEqual(self.objects, {})

    def test_headers_and_base64_count_toward_the_limit(self):
        self.successResultOf(self.publish("jobs", large("a", MIB), headers={"a": "b"}))
        self.successResultOf(self.publish("jobs", BINARY[:900_000]))
        self.assertEqual(list(self.objects.values())[1:], [b64encode(BINARY[:900_000])])

    def test_the_limit_is_the_destinations_own(self):
        self.account.declare_queue("small", {"MaximumMessageSize": 1024})
        self.successResultOf(self.publish("small", large("a", 2000)))
        self.successResultOf(self.publish(SnsTopic("news", create=True), large("b", 300_000)))
        self.assertEqual(list(map(len, self.objects.values())), [2000, 300_000])

    def test_the_first_of_several_buckets_is_written_to(self):
        self.publisher = self.start(App("other"), bucket=["first", BUCKET])
        self.successResultOf(self.publish("jobs", large("a")))
        self.assertEqual((len(self.account.bucket("first")), self.objects), (1, {}))

    def test_without_a_bucket_the_refusal_names_the_option(self):
        self.publisher = self.start(App("other"), bucket=None)
        failure = self.failureResultOf(self.publish("jobs", large("a")), Refused)
        self.assertIn("set payload_bucket", str(failure.value))

    def test_what_cannot_be_sent_is_not_uploaded(self):
        ten = {f"h{number}": "x" for number in range(10)}
        self.failureResultOf(self.publish("jobs", large("a"), headers=ten), Refused)
        self.failureResultOf(self.publish("jobs.fifo", large("a")), Refused)
        self.failureResultOf(self.publish("jobs", bytes(64 * MIB + 1)), Refused)
        self.assertEqual(self.account.calls["PutObject"], 0)

    def test_only_its_own_group_waits_for_an_upload(self):
        self.account.hold()
        bodies = [large("a1"), "a2", large("a3"), "a4", "b1"]
        sent = [self.publish("jobs.fifo", body, key=body[0]) for body in bodies]
        self.account.held[1].render(self.account.inner)
        self.advance(1)
        self.assertEqual(self.queued("jobs.fifo"), ["b1"])
        self.account.answer()
        self.advance(1)
        self.assertEqual([self.successResultOf(each) for each in sent], [None] * 5)
        self.assertEqual(self.stored("jobs.fifo"), ["b1", "a1", "a2", "a3", "a4"])

    def test_an_outage_is_waited_out_in_order(self):
        self.account.fail_next("PutObject", "SlowDown", times=5)
        sent = [self.publish("jobs.fifo", body, key="a") for body in (large("a1"), "a2")]
        self.advance(20)
        self.successResultOf(sent[1])
        self.assertEqual(self.stored("jobs.fifo"), ["a1", "a2"])

    def test_a_denied_upload_fails_its_publish_alone(self):
        self.account.deny(BUCKET, "PutObject")
        first = self.publisher.publish("jobs.fifo", large("a1"), key="a")
        self.successResultOf(self.publish("jobs.fifo", "a2", key="a"))
        error = self.failureResultOf(first, AccessDenied).value
        self.assertRegex(str(error), r'PutObject on "payloads" failed with AccessDenied.*\(request')

    def test_a_timeout_ends_the_upload_and_frees_its_group(self):
        self.account.hold()
        first = self.publish("jobs.fifo", large("a1"), key="a", timeout=2)
        self.publish("jobs.fifo", "a2", key="a")
        self.advance(3)
        self.failureResultOf(first, PublishTimeout)
        self.assertEqual((self.queued("jobs.fifo"), self.account.held), (["a2"], []))

    def test_a_stop_waits_for_an_upload(self):
        self.account.hold()
        sent, stopped = self.publish("jobs", large("a1")), self.publisher.stopService()
        self.advance(1)
        self.account.answer()
        self.advance(1)
        self.successResultOf(sent)
        self.successResultOf(stopped)

    def test_a_stop_gives_up_on_uploads_that_hang(self):
        self.account.hold()
        sent = [self.publish("jobs", large("a", MIB + 1), timeout=99) for _ in range(20)]
        self.assertEqual(len(self.account.held), 16)
        self.publisher.stopService()
        self.advance(40)
        for each in sent:
            self.failureResultOf(each, ServiceStopped)
        self.assertEqual(self.account.held, [])

    def test_readiness_follows_s3_with_no_further_publish(self):
        self.account.fail_next("PutObject", times=99)
        sent = self.publish("jobs", large("a"), timeout=2)
        self.advance(2)
        self.failureResultOf(sent, PublishTimeout)
        self.assertIn("S3 is not answering", self.publisher.status().brokers["aws"])
        self.advance(6)
        self.assertIsNone(self.publisher.status().brokers["aws"])


class AddressingTests(SynchronousTestCase):
    def test_a_bucket_is_a_name(self):
        for wrong in ("s3://b", "arn:aws:s3:::b", "a/b", "", [], ["good", 3], 7):
            error = self.assertRaises(ConfigError, SqsBroker, payload_bucket=wrong)
            self.assertIn("must be the name of an S3 bucket", str(error))

    def test_only_aws_itself_is_addressed_by_host(self):
        aws = "s3.eu-west-1.amazonaws.com"
        self.assertEqual(bucket_url(f"https://{aws}", "big"), f"https://big.{aws}/")
        self.assertEqual(bucket_url(f"https://{aws}", "a.b"), f"https://{aws}/a.b/")
        self.assertEqual(bucket_url("http://127.0.0.1:1/", "big"), "http://127.0.0.1:1/big/")

    def test_the_signature_is_botocores(self):
        path, keys = "/a%20b//%C3%A9%2B", ("key", "secret", "token")
        signed = Signer("s3", "eu-west-1", "https://big.test/").sign_object(
            Keys(*keys), 1_800_000_000, "GET", path, b"UNSIGNED-PAYLOAD"
        )
        headers = {name.decode(): value.decode() for name, [value] in signed.items()}
        authorization = headers.pop("authorization")
        request = AWSRequest("GET", f"https://big.test{path}", headers)
        request.context["timestamp"] = headers["x-amz-date"]
        auth = S3SigV4Auth(Credentials(*keys), "s3", "eu-west-1")
        text = auth.string_to_sign(request, auth.canonical_request(request))
        self.assertEqual(authorization.rpartition("=")[2], auth.signature(text, request))
