"""What a start and a stop do where queues are missing, or messages cannot go back."""

from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.cases import RabbitCase, app_reading
from tests.runtime.kinds import Job, Kit, jobs
from tests.support.windows import skip_slow_start
from twisted_stream import ConfigError, NotFound, Outcome
from twisted_stream.amqp import AmqpAddress, Settle


class RabbitTests(RabbitCase):
    async def test_one_subscriber_may_read_the_queue_that_another_creates(self):
        source, dead = self.rabbit.name(self), self.rabbit.name(self)
        app = app_reading(dead)
        app.include(lambda job: None, AmqpAddress.queue(source, create=True), dead_letter=dead)
        self.assertTrue((await self.start(app)).status().ready)

    async def test_a_missing_dead_letter_queue_says_what_to_do(self):
        app = app_reading(self.make_queue(), dead_letter=self.rabbit.name(self))
        error = await self.refusal_to_start(app, NotFound)
        self.assertRegex(str(error), "dead_letter: .*set create=True")

    async def test_a_message_at_the_size_limit_is_dead_lettered_without_the_additions(self):
        queue, dead = self.make_queue(), self.make_queue()
        body = bytes(16 * 2**20 - 150)
        probe = await self.consume(queue, lambda *_: Outcome.drop(), bytes, dead_letter=dead)
        await probe.service.publish(queue, body)
        await self.until(lambda: self.rabbit.depth(dead.name) == 1)
        await self.leaves(probe, queue, 0)


class EmbeddedTests(Kit, SynchronousTestCase):
    kind = "amqp"

    def test_a_stop_that_loses_at_most_once_messages_says_how_many(self):
        skip_slow_start(self)
        source = AmqpAddress.queue("jobs", settle=Settle.AT_MOST_ONCE)
        self.mount(lambda job: Deferred(), source)
        t = self.start(shutdown_timeout=2)
        t.publish_all("jobs", jobs(5))
        t.stop()
        self.assertEqual(len(self.logged("5 messages that were received at most once")), 1)

    def test_one_subscription_name_cannot_serve_two_topics(self):
        for topic in "ab":
            self.mount(lambda job: None, AmqpAddress.topic(topic, subscription="s"), name=topic)
        self.assertIn("two topics", str(self.assertRaises(ConfigError, self.start)))

    def test_wildcards_match_by_word(self):
        for name, pattern in {"one": "jobs.*", "any": "jobs.#"}.items():
            self.mount(lambda job: None, AmqpAddress.topic(pattern), name=name)
        t = self.start()
        for number, topic in enumerate(["jobs", "jobs.a", "jobs.a.b", "other.a"]):
            t.publish(AmqpAddress.topic(topic), Job(number))
        heard = [[each.payload["id"] for each in t.deliveries(name)] for name in ("one", "any")]
        self.assertEqual(heard, [[1], [0, 1, 2]])
