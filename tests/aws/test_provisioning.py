import json

from twisted.internet.defer import gatherResults

from tests.aws.scripted import ScriptedCase, refuse
from twisted_stream import App, ConfigError, NotFound
from twisted_stream.aws import SnsTopic, SqsQueue

NEWS = SnsTopic("news", create=True)
CHANGES = ("CreateQueue", "SetQueueAttributes", "CreateTopic", "Subscribe")


class ProvisioningTests(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.inspector = self.started_broker()
        self.got = []

    def launch(self, source, **options):
        app = App("a")

        @app.subscriber(source, **options)
        def read(text: str) -> None:
            self.got.append(text)

        return self.start(app)

    def attributes(self, name):
        return self.finish(self.inspector.directory.queue_attributes(SqsQueue(name)))

    def redrive(self, name):
        policy = json.loads(self.attributes(name)["RedrivePolicy"])
        return policy["deadLetterTargetArn"].rpartition(":")[2], int(policy["maxReceiveCount"])

    def publish_kinds(self):
        for kind in "ab":
            self.finish(self.service.publish(NEWS, kind, headers={"kind": kind}), within=1)

    def test_nothing_is_created_unasked(self):
        self.failure(self.launch(SqsQueue("orders")), NotFound)
        self.assertEqual([self.account.calls[operation] for operation in CHANGES], [0] * 4)

    def test_makes_the_queue_and_a_dead_letter_queue_with_the_longest_retention(self):
        for name, dead in [("orders", "orders-dead"), ("orders.fifo", "orders-dead.fifo")]:
            self.finish(self.launch(SqsQueue(name, create=True), max_attempts=5))
            self.assertEqual(self.redrive(name), (dead, 20))
            self.assertEqual(self.attributes(dead)["MessageRetentionPeriod"], "1209600")

    def test_redrives_to_the_named_dead_letter_queue(self):
        graveyard = SqsQueue("graveyard", create=True)
        self.finish(self.launch(SqsQueue("orders", create=True), dead_letter=graveyard))
        self.assertEqual(self.redrive("orders"), ("graveyard", 100))
        self.assertEqual(self.account.calls["CreateQueue"], 2)

    def test_owners_settings_are_kept(self):
        policy = {"deadLetterTargetArn": self.account.declare_queue("theirs"), "maxReceiveCount": 7}
        self.account.declare_queue(
            "orders", {"RedrivePolicy": json.dumps(policy), "DelaySeconds": 9}
        )
        before = self.attributes("orders")
        self.finish(self.launch(SqsQueue("orders", create=True), max_attempts=5))
        self.assertEqual(self.attributes("orders"), before)

    def test_replicas_may_race_and_restart(self):
        source = SqsQueue("orders", create=True, topics=[NEWS])
        self.finish(gatherResults([self.launch(source) for _ in range(3)]))
        writes = self.account.calls["SetQueueAttributes"]
        self.finish(self.launch(source))
        self.assertEqual(self.account.calls["SetQueueAttributes"], writes)
        self.assertEqual(len(json.loads(self.attributes("orders")["Policy"])["Statement"]), 1)
        self.publish_kinds()
        self.assertEqual(self.got, ["a", "b"])

    def test_queue_made_by_somebody_else_at_the_same_moment_is_used(self):
        def lose_the_race(seen):
            self.account.declare_queue("orders", {"DelaySeconds": 9})
            return refuse("QueueNameExists")(seen)

        self.front.next("CreateQueue", lose_the_race)
        self.finish(self.launch(SqsQueue("orders", create=True)))
        self.assertEqual(self.attributes("orders")["DelaySeconds"], "9")

    def test_recently_deleted_name_is_waited_for(self):
        self.account.fail_next("CreateQueue", "QueueDeletedRecently", times=12)
        self.finish(self.launch(SqsQueue("orders", create=True)), within=60)

    def test_grant_is_merged_into_the_owners_policy(self):
        theirs = {"Effect": "Allow", "Principal": {"AWS": "111122223333"}, "Action": "sqs:*"}
        self.account.declare_queue(
            "orders", {"Policy": json.dumps({"Id": "p", "Statement": theirs})}
        )
        self.finish(self.launch(SqsQueue("orders", create=True, topics=[NEWS])))
        policy = json.loads(self.attributes("orders")["Policy"])
        kept, grant = policy["Statement"]
        self.assertEqual((policy["Id"], kept), ("p", theirs))
        source = self.account.declare_topic("news")
        self.assertEqual(grant["Condition"], {"ArnEquals": {"aws:SourceArn": [source]}})

    def test_delivery_is_raw_and_follows_the_latest_filter(self):
        for kind in "ab":
            source = SqsQueue("orders", create=True, topics=[NEWS], filter={"kind": [kind]})
            self.finish(self.launch(source))
            self.publish_kinds()
        self.assertEqual(
            [message["Body"] for message in self.account.published("orders")], ["a", "b"]
        )

    def test_topic_is_made_only_if_it_says_so_itself(self):
        self.account.declare_topic("another")
        source = SqsQueue("orders", create=True, topics=[SnsTopic("news")])
        self.failure(self.launch(source), NotFound)
        self.assertEqual(
            (self.account.calls["CreateTopic"], self.account.calls["Subscribe"]), (0, 1)
        )

    def test_standard_topic_cannot_feed_a_fifo_queue(self):
        source = SqsQueue("orders.fifo", create=True, topics=[NEWS])
        self.assertIn("cannot feed", str(self.failure(self.launch(source), ConfigError)))

    def test_destinations_are_made_without_a_dead_letter_queue(self):
        self.finish(self.start())
        for kind in (SqsQueue, SnsTopic):
            self.finish(self.service.publish(kind("out.fifo", create=True), "a", key="k"))
        self.assertEqual(
            (self.account.calls["CreateQueue"], self.account.calls["CreateTopic"]), (1, 1)
        )
