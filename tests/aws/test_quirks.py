"""AWS as it really behaves: reads that lag, policies with limits, envelopes and digests."""

import json

from tests.aws.scripted import ScriptedCase
from tests.embedded.account_client import redrive
from twisted_stream import App, Context, Outcome, Refused, Unavailable
from twisted_stream.aws import SnsTopic, SqsQueue

NEWS, SPORT = SnsTopic("news", create=True), SnsTopic("sport", create=True)
URL = "http://aws.test/000000000000/orders"
OPEN = {"Effect": "Allow", "Principal": "*", "Action": "sqs:SendMessage", "Resource": "*"}
X_RAY = "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1"


class QuirkCase(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.client = self.started_broker().client
        self.got = []

    def launch(self, source="orders", outcomes=(), **options):
        app, outcomes = App("a"), iter(outcomes)

        @app.subscriber(source, **options)
        def read(body: bytes, ctx: Context):
            self.got.append(ctx.message)
            return next(outcomes, None)

        return self.start(app)

    def bodies(self):
        return [message.body.decode() for message in self.got]

    def publish(self, *arguments, **options):
        self.finish(self.service.publish(*arguments, **options), within=3)

    def sqs(self, operation, **request):
        return self.client.sqs(operation, {"QueueUrl": URL} | request, resource="orders")

    def sns(self, operation, **request):
        return self.finish(self.client.sns(operation, request, resource="news"), within=1)

    def policy(self):
        answer = self.finish(self.sqs("GetQueueAttributes", AttributeNames=["Policy"]))
        return json.loads(answer["Attributes"]["Policy"])["Statement"]

    def subscribe(self, **attributes):
        topic = self.account.declare_topic("news")
        queue = self.account.declare_queue("orders", {"Policy": json.dumps({"Statement": OPEN})})
        self.sns("Subscribe", TopicArn=topic, Protocol="sqs", Endpoint=queue, Attributes=attributes)
        return topic


class LagTests(QuirkCase):
    def test_the_account_shows_a_new_queue_and_a_change_late(self):
        def delay():
            read = self.sqs("GetQueueAttributes", AttributeNames=["DelaySeconds"])
            return self.finish(read)["Attributes"]["DelaySeconds"]

        self.account.lag()
        self.finish(self.sqs("CreateQueue", QueueName="orders", Attributes={"DelaySeconds": "1"}))
        self.assertEqual(self.failure(self.sqs("PurgeQueue"), Exception).code, "QueueDoesNotExist")
        self.advance(1)
        self.finish(self.sqs("SetQueueAttributes", Attributes={"DelaySeconds": "2"}))
        self.advance(59)
        self.assertEqual(delay(), "1")
        self.advance(1)
        self.assertEqual(delay(), "2")

    def test_a_drop_reaches_a_redrive_target_that_reads_do_not_show_yet(self):
        self.account.lag()
        self.finish(self.launch(SqsQueue("orders", create=True), [Outcome.drop()]), within=10)
        self.publish("orders", "a")
        self.assertEqual([each["Body"] for each in self.account.queued("orders-dead")], ["a"])

    def test_a_cap_is_not_refused_for_a_policy_that_reads_do_not_show_yet(self):
        self.account.lag()
        self.finish(self.launch(SqsQueue("orders", create=True), max_attempts=3), within=10)
        self.assertTrue(self.service.status().ready)

    def test_a_publish_waits_for_the_queue_that_it_has_made(self):
        self.account.lag()
        self.finish(self.start())
        self.publish(SqsQueue("orders", create=True), "a")
        self.assertEqual(len(self.account.queued("orders")), 1)

    def test_a_grant_that_another_service_erased_is_mended(self):
        self.account.declare_queue("orders")
        self.account.lag(new_queues=0)
        for topic, later in ((NEWS, 55), (SPORT, 200)):
            self.finish(self.launch(SqsQueue("orders", create=True, topics=[topic])), within=later)
        self.publish(NEWS, "a")
        self.publish(SPORT, "b")
        self.assertEqual(self.bodies(), ["a", "b"])

    def test_the_checks_come_to_an_end(self):
        self.finish(self.launch(SqsQueue("orders", create=True, topics=[NEWS])), within=300)
        reads = self.account.calls["GetQueueAttributes"]
        self.advance(600)
        self.assertEqual(self.account.calls["GetQueueAttributes"], reads)


class TopicTests(QuirkCase):
    def topics(self, count):
        return [SnsTopic(f"topic-{number}", create=True) for number in range(count)]

    def test_the_account_refuses_a_policy_of_21_statements(self):
        self.account.declare_queue("orders")
        change = {"Policy": json.dumps({"Statement": [OPEN] * 21})}
        error = self.failure(self.sqs("SetQueueAttributes", Attributes=change), Refused)
        self.assertEqual(error.code, "OverLimit")

    def test_many_topics_share_one_statement(self):
        topics = self.topics(30)
        self.finish(self.launch(SqsQueue("orders", create=True, topics=topics)))
        for topic in topics:
            self.publish(topic, "a")
        self.assertEqual((len(self.got), len(self.policy())), (30, 1))

    def test_more_topics_than_a_policy_holds_end_the_start(self):
        starting = self.launch(SqsQueue("orders", create=True, topics=self.topics(200)))
        self.assertIn("OverLimit", str(self.failure(starting, Refused)))

    def test_a_statement_for_one_topic_is_folded_in(self):
        news = self.account.declare_topic("news")
        old = OPEN | {"Sid": "sns" + "0" * 16, "Condition": {"ArnEquals": {"aws:SourceArn": news}}}
        self.account.declare_queue("orders", {"Policy": json.dumps({"Statement": [old]})})
        self.finish(self.launch(SqsQueue("orders", create=True, topics=[SPORT])))
        [grant] = self.policy()
        sources = grant["Condition"]["ArnEquals"]["aws:SourceArn"]
        self.assertEqual(sources, [news, self.account.declare_topic("sport")])

    def test_a_filter_replaces_one_on_the_body(self):
        self.subscribe(FilterPolicyScope="MessageBody", FilterPolicy='{"a": {"b": ["c"]}}')
        source = SqsQueue("orders", create=True, topics=[NEWS], filter={"kind": ["a"]})
        self.finish(self.launch(source))
        for kind in "ab":
            self.publish(NEWS, kind, headers={"kind": kind})
        self.assertEqual(self.bodies(), ["a"])

    def test_an_envelope_shows_in_the_metadata_through_a_defer(self):
        topic = self.subscribe()
        self.finish(self.launch(outcomes=[Outcome.defer(5)]))
        sent = self.sns("Publish", TopicArn=topic, Message="a", Subject="hi")
        self.advance(10)
        names = ("TopicArn", "Subject", "SnsMessageId")
        said = [[message.metadata[name] for name in names] for message in self.got]
        self.assertEqual(said, [[topic, "hi", sent["MessageId"]]] * 2)
        self.assertEqual(self.got[0].headers, {})
        self.assertEqual(self.got[0].id, self.got[1].id)

    def test_a_subscription_confirmation_is_undecodable_by_name(self):
        topic = self.subscribe()
        self.account.declare_queue("dead")
        self.finish(self.launch(dead_letter="dead"))
        notice = {"Type": "SubscriptionConfirmation", "TopicArn": topic, "SubscribeURL": "secret"}
        self.finish(self.sqs("SendMessage", MessageBody=json.dumps(notice)), within=1)
        [letter] = self.account.queued("dead")
        reason = letter["MessageAttributes"]["x-ruststream-dead-reason"]["StringValue"]
        self.assertIn("SubscriptionConfirmation", reason)
        self.assertEqual((self.got, "secret" in reason), ([], False))


class MessageTests(QuirkCase):
    def setUp(self):
        super().setUp()
        self.account.declare_queue("orders")

    def test_a_url_may_end_in_a_slash(self):
        self.account.declare_queue("orders.fifo")
        self.finish(self.launch(URL + ".fifo/"))
        self.publish(URL + ".fifo/", "a", key="k")
        self.assertEqual([message.key for message in self.got], ["k"])

    def test_a_key_names_the_tenant_of_a_fair_queue(self):
        self.finish(self.launch(SqsQueue("orders", create=True, topics=[NEWS])))
        for destination, key in (("orders", "a"), (NEWS, "b"), ("orders", "é é")):
            self.publish(destination, "x", key=key)
        self.assertEqual([message.key for message in self.got], ["a", "b", "é é"])
        a, b, hashed = (message.metadata["MessageGroupId"] for message in self.got)
        self.assertEqual((a, b, len(hashed)), ("a", "b", 64))

    def test_a_delay_of_zero_replaces_the_queues(self):
        self.account.declare_queue("orders", {"DelaySeconds": 60})
        self.finish(self.launch())
        self.publish("orders", "late")
        self.publish("orders", "now", delay=0)
        self.assertEqual(self.bodies(), ["now"])

    def test_a_dead_letter_keeps_its_group_and_its_trace(self):
        self.account.declare_queue("dead")
        self.account.declare_queue("orders", {"RedrivePolicy": redrive("dead", 5)})
        self.finish(self.launch(outcomes=[Outcome.drop()]))
        trace = {"AWSTraceHeader": {"DataType": "String", "StringValue": X_RAY}}
        request = {"MessageBody": "a", "MessageGroupId": "g", "MessageSystemAttributes": trace}
        self.finish(self.sqs("SendMessage", **request), within=1)
        kept = self.account.queued("dead")[0]["Attributes"]
        self.assertEqual((kept["MessageGroupId"], kept["AWSTraceHeader"]), ("g", X_RAY))

    def test_a_body_that_was_changed_on_its_way_here_is_not_handled(self):
        def corrupt(seen):
            return self.front.forward(seen).replace(b"pay 10", b"pay 99")

        self.finish(self.sqs("SendMessage", MessageBody="pay 10"))
        self.front.next("ReceiveMessage", corrupt)
        self.finish(self.launch(), within=60)
        self.assertEqual(self.bodies(), ["pay 10"])

    def test_a_send_whose_digest_is_wrong_is_repeated(self):
        def claim_another(seen):
            return b'{"Successful": [{"Id": "0", "MD5OfMessageBody": "00"}]}'

        self.finish(self.launch())
        self.front.next("SendMessageBatch", claim_another)
        self.publish("orders", "a")
        self.assertEqual(self.bodies(), ["a"])

    def test_an_error_has_its_request_id_even_inside_a_batch(self):
        self.finish(self.start())
        self.account.fail_next("PurgeQueue", times=3)
        whole = self.failure(self.sqs("PurgeQueue"), Unavailable, within=5)
        self.account.fail_next_entry("SendMessage", "InvalidMessageContents", sender_fault=True)
        entry = self.failure(self.service.publish("orders", "a"), Refused, within=1)
        for error, operation in ((whole, "PurgeQueue"), (entry, "SendMessageBatch")):
            headers = self.front.calls(operation)[-1].request.responseHeaders
            self.assertIn(headers.getRawHeaders("x-amzn-requestid")[0], str(error))
