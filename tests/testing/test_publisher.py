"""The stand-in for a ``Publisher``."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase

from tests.runtime.kinds import Job, ids, jobs
from twisted_stream import App, MessagePack, PublishAllError, Refused, ServiceStopped
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SnsTopic, SqsQueue
from twisted_stream.testing import RecordingPublisher


class RecordingTests(SynchronousTestCase):
    def test_every_way_of_publishing_is_recorded(self):
        with RecordingPublisher() as publisher, ThreadPoolExecutor(4) as pool:
            publisher.publish_all("jobs", jobs(2))
            asyncio.run(publisher.publish_async("jobs", Job(2)))
            list(pool.map(lambda job: publisher.publish("jobs", job), jobs(9)[3:]))
        self.assertCountEqual(ids(publisher.published("jobs")), range(9))
        self.assertEqual(publisher.published("other"), [])
        self.assertRaises(ServiceStopped, publisher.publish, "jobs", Job(9))

    def test_descriptors_of_any_kind_work(self):
        publisher = RecordingPublisher()
        for number, place in enumerate([AmqpAddress.queue("a"), SqsQueue("b"), SnsTopic("c")]):
            publisher.publish(place, Job(number), delay=None)
            self.assertEqual(ids(publisher.published(place)), [number])
            self.assertEqual(ids(publisher.published(place.name)), [number])

    def test_it_refuses_what_the_broker_would(self):
        self.assertRaises(Refused, RecordingPublisher().publish, "jobs.fifo", Job(1))

    def test_a_publish_can_be_made_to_fail(self):
        publisher = RecordingPublisher()
        publisher.fail_next_publish("jobs")
        error = self.assertRaises(PublishAllError, publisher.publish_all, "jobs", jobs(2))
        self.assertEqual((error.payloads, ids(publisher.published("jobs"))), ([Job(0)], [1]))

    def test_it_uses_the_apps_codec(self):
        publisher = RecordingPublisher(app=App("shop", codec=MessagePack()))
        publisher.publish("jobs", {"id": 1})
        self.assertEqual(publisher.published("jobs")[0].body, b"\x81\xa2id\x01")

    def test_a_config_gives_the_kind_and_the_names(self):
        path = Path(self.mktemp())
        path.write_text(
            '[brokers.main]\nkind = "amqp"\nurl = "amqp://broker.invalid"\n[names]\njobs = "real"'
        )
        publisher = RecordingPublisher.from_config(path)
        publisher.publish("jobs", Job(1))
        self.assertEqual(ids(publisher.published("jobs")), [1])
        error = self.assertRaises(Refused, publisher.publish, "jobs", Job(2), ttl=10**9)
        self.assertIn("AMQP", str(error))
