import json
from dataclasses import replace
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.cases import Case
from tests.conformance.rigs import OnMinistack, new_name
from tests.support.ministack import ministack
from twisted_stream import App, ConfigError, DecodeError, Message, S3Event, S3Events, S3Record
from twisted_stream.testing import TestApp

KEY = "in/red flower+100%41 é.jpg"


def read(value):
    return Message(json.dumps(value).encode()).decode(S3Event, S3Events())


def bridged(detail_type, **detail):
    stored = {"key": KEY, "version-id": "v1"}
    return {
        "source": "aws.s3",
        "detail-type": detail_type,
        "time": "2024-05-06T07:08:09Z",
        "region": "eu-west-1",
        "detail": {"bucket": {"name": "b"}, "object": stored, **detail},
    }


class CodecTests(SynchronousTestCase):
    def start(self):
        app, self.got = App("photos"), []

        @app.subscriber("in", codec=S3Events(), dead_letter="dead", reply_to="out")
        def handle(event: S3Event) -> dict:
            self.got.append(event)
            return {"records": len(event.records)}

        return TestApp(app, self)

    @settings(derandomize=True, deadline=None, database=None, max_examples=50)
    @given(st.text(min_size=1))
    def test_any_key_arrives_as_it_was(self, key):
        event = S3Event([S3Record("b", key, size=0, etag="e", version_id="v", sequencer="0A")])
        self.assertEqual(Message(S3Events().encode(event)).decode(S3Event, S3Events()), event)

    def test_a_reply_is_json(self):
        t = self.start()
        t.publish("in", S3Event([S3Record("b", "1"), S3Record("b", "2")]))
        self.assertEqual(t.published("out")[0].decode(), {"records": 2})

    def test_the_test_event_is_acked_unhandled(self):
        t = self.start()
        t.publish("in", {"Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": "b"})
        self.assertEqual((self.got, t.queued("in"), t.published("dead")), ([], [], []))

    def test_an_object_named_like_the_test_event_is_handled(self):
        event = bridged("Object Created", object={"key": "s3:TestEvent"}, reason="PutObject")
        self.start().publish("in", event)
        self.assertEqual(self.got[0].records[0].key, "s3:TestEvent")

    def test_eventbridge_s_names_become_s3_s(self):
        marker = {"reason": "DeleteObject", "deletion-type": "Delete Marker Created"}
        expired = {"reason": "Lifecycle Expiration", "deletion-type": "Permanently Deleted"}
        when = datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)
        for detail_type, detail, name in [
            ("Object Created", {"reason": "POST Object"}, "ObjectCreated:Post"),
            ("Object Deleted", marker, "ObjectRemoved:DeleteMarkerCreated"),
            ("Object Deleted", expired, "LifecycleExpiration:Delete"),
            ("Object Tags Added", {}, "ObjectTagging:Put"),
            ("Something New", {}, "Something New"),
        ]:
            record = S3Record("b", KEY, name, when, "eu-west-1", version_id="v1")
            self.assertEqual(read(bridged(detail_type, **detail)).records, [record])

    def test_another_service_s_event_is_undecodable(self):
        with self.assertRaisesRegex(DecodeError, "no S3 event"):
            read(bridged("Object Created") | {"source": "aws.ec2"})

    def test_a_record_that_lacks_a_field_names_it(self):
        with self.assertRaisesRegex(DecodeError, r"eventName.*Records\[0\]"):
            read({"Records": [{}]})

    def test_another_annotation_is_refused(self):
        def handle(event: dict) -> None: ...

        with self.assertRaisesRegex(ConfigError, "gives an S3Event"):
            App("photos").include(handle, "in", codec=S3Events())


def open_to_all(arn, action):
    grant = {"Effect": "Allow", "Principal": "*", "Action": action, "Resource": arn}
    return json.dumps({"Version": "2012-10-17", "Statement": [grant]})


class MinistackTests(OnMinistack, Case):
    def open_queue(self):
        sqs, queue = ministack().client("sqs"), self.make_queue()
        url = sqs.get_queue_url(QueueName=queue.name)["QueueUrl"]
        found = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])
        arn = found["Attributes"]["QueueArn"]
        policy = open_to_all(arn, "sqs:SendMessage")
        sqs.set_queue_attributes(QueueUrl=url, Attributes={"Policy": policy})
        return queue, arn

    def notify(self, bucket, direct, raw, wrapped, bridge):
        s3, sns, events = map(ministack().client, ("s3", "sns", "events"))
        topic = sns.create_topic(Name=bucket)["TopicArn"]
        policy = open_to_all(topic, "sns:Publish")
        sns.set_topic_attributes(TopicArn=topic, AttributeName="Policy", AttributeValue=policy)
        for arn, is_raw in ((raw, "true"), (wrapped, "false")):
            delivery = {"RawMessageDelivery": is_raw}
            sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn, Attributes=delivery)
        pattern = {"source": ["aws.s3"], "detail": {"bucket": {"name": [bucket]}}}
        events.put_rule(Name=bucket, EventPattern=json.dumps(pattern))
        events.put_targets(Rule=bucket, Targets=[{"Id": "queue", "Arn": bridge}])
        names = ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]
        s3.put_bucket_notification_configuration(
            Bucket=bucket,
            NotificationConfiguration={
                "QueueConfigurations": [{"QueueArn": direct, "Events": names}],
                "TopicConfigurations": [{"TopicArn": topic, "Events": names}],
                "EventBridgeConfiguration": {},
            },
        )

    async def test_every_route_gives_the_same_records_and_no_test_event(self):
        s3, bucket = ministack().client("s3"), new_name()
        s3.create_bucket(Bucket=bucket)
        queues, arns = zip(*(self.open_queue() for _ in range(4)), strict=True)
        self.notify(bucket, *arns)
        etag = s3.put_object(Bucket=bucket, Key=KEY, Body=b"abc")["ETag"].strip('"')
        s3.delete_object(Bucket=bucket, Key=KEY)
        routes = []
        for queue in queues:
            probe = await self.consume(queue, takes=S3Event, codec=S3Events())
            await self.called(probe, 2)
            await self.leaves(probe, queue, 0)
            records = [record for event in probe.payloads for record in event.records]
            # EventBridge tells the time to the second.
            records = [replace(it, time=it.time.replace(microsecond=0)) for it in records]
            routes.append(sorted(records, key=lambda it: it.name))
        self.assertEqual(routes[1:], routes[:1] * 3)
        put, deleted = routes[0]
        self.assertEqual((put.bucket, put.key, put.size, put.etag), (bucket, KEY, 3, etag))
        self.assertEqual((put.name, deleted.name), ("ObjectCreated:Put", "ObjectRemoved:Delete"))
        self.assertEqual(self.log.count("is ignored: s3:TestEvent"), 3)
