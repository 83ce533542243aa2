"""What a stop does with the messages and the polls that it finds."""

from tests.aws.receiving import ReceivingTestCase
from tests.support.windows import skip_slow_start
from twisted_stream import App, Context
from twisted_stream.aws import SqsBroker, SqsQueue
from twisted_stream.embedded.memory import MemoryEndpoint


class StopTests(ReceivingTestCase):
    def mount(self, source="jobs", **options):
        """A body is how many seconds its job takes, then its name."""

        @self.app.subscriber(source, **options)
        async def work(body: str, ctx: Context):
            self.note(body, ctx)
            if seconds := float(body.split(maxsplit=1)[0]):
                await self.sleep(seconds)

    def plain_broker(self):
        """Unlike the embedded one, it has no way to end a long poll early."""
        return SqsBroker(
            region="us-east-1",
            endpoint_url="http://embedded",
            access_key_id="testing",
            secret_access_key="testing",
            endpoint=MemoryEndpoint(self.account.site(), self.clock),
        )

    def visible_now(self):
        """What a new replica gets without any time passing."""
        app, seen = App("successor"), []

        @app.subscriber("jobs", concurrency=10)
        def take(body: str):
            seen.append(body)

        self.start(app)
        return sorted(seen)

    def test_finished_and_running_jobs_are_deleted_and_buffered_ones_return_at_once(self):
        skip_slow_start(self)
        self.send("jobs", "0 a", "0 b", "0 c", "5 running", "0 e", "0 f")
        self.mount(SqsQueue("jobs", prefetch=9))
        service = self.start()
        self.assertIn("0 a", self.queued("jobs"))
        stopped = service.stopService()
        self.advance(0.05)
        self.assertEqual(self.visible_now(), ["0 e", "0 f"])
        self.assertNoResult(stopped)
        self.advance(5)
        self.successResultOf(stopped)
        self.assertEqual(self.bodies_run(), ["0 a", "0 b", "0 c", "5 running"])
        self.assertEqual(self.queued("jobs"), [])

    def test_a_lease_is_extended_while_the_stop_waits(self):
        self.send("jobs", "20 long")
        self.mount(SqsQueue("jobs", visibility=4))
        stopped = self.start().stopService()
        self.start()
        self.advance(21)
        self.successResultOf(stopped)
        self.assertEqual((self.bodies_run(), self.queued("jobs")), (["20 long"], []))

    def test_a_job_that_outlasts_the_timeout_is_visible_at_once(self):
        self.send("jobs", "900 endless")
        self.mount()
        stopped = self.start(shutdown_timeout=3).stopService()
        self.advance(3.1)
        self.successResultOf(stopped)
        self.assertEqual(self.visible_now(), ["900 endless"])

    def test_the_embedded_account_ends_its_polls_at_once(self):
        self.mount()
        stopped = self.start().stopService()
        self.advance(0)
        self.successResultOf(stopped)

    def test_an_open_poll_is_awaited_to_its_end(self):
        self.mount()
        stopped = self.start(broker=self.plain_broker()).stopService()
        self.advance(19.9)
        self.assertNoResult(stopped)
        self.advance(0.2)
        self.successResultOf(stopped)
        self.assertEqual(len(self.calls("ReceiveMessage")), 1)

    def test_what_an_open_poll_brings_is_released_unhandled(self):
        self.mount()
        stopped = self.start(broker=self.plain_broker()).stopService()
        self.advance(5)
        self.send("jobs", "0 late")
        self.advance(0.1)
        self.successResultOf(stopped)
        self.assertEqual((self.ran, self.received("jobs")), ([], {"0 late": 1}))
        self.assertEqual(self.visible_now(), ["0 late"])

    def test_a_released_message_does_not_bounce_through_every_open_poll(self):
        self.with_redrive("jobs", "dead", 5)
        for number in range(200):
            self.publisher.publish("jobs", f"0 {number}")
        self.advance(0)
        self.mount(concurrency=100)
        service = self.start(broker=self.plain_broker())
        self.advance(1)
        self.assertGreater(self.open_polls(), 5)
        stopped = service.stopService()
        self.send("jobs", "0 late")
        self.advance(21)
        self.successResultOf(stopped)
        self.assertEqual((self.queued("dead"), self.visible_now()), ([], ["0 late"]))

    def test_shutdown_timeout_bounds_the_wait_for_a_poll(self):
        self.mount()
        stopped = self.start(broker=self.plain_broker(), shutdown_timeout=2).stopService()
        self.advance(2.1)
        self.successResultOf(stopped)
        self.assertEqual(self.open_polls(), 0)

    def test_a_stop_ends_while_sqs_answers_no_delete(self):
        self.send("jobs", "0 a")
        self.account.latency["DeleteMessageBatch"] = 1000
        self.mount()
        stopped = self.start(shutdown_timeout=5).stopService()
        self.advance(10)
        self.successResultOf(stopped)
        self.assertEqual(self.queued("jobs"), ["0 a"])

    def test_a_stop_waits_out_throttled_deletes_within_its_timeout(self):
        self.send("jobs", "0 a")
        self.account.latency["DeleteMessageBatch"] = 0.01
        self.account.fail_next("DeleteMessage", "RequestThrottled", times=10)
        self.mount()
        stopped = self.start(shutdown_timeout=25).stopService()
        self.advance(25)
        self.successResultOf(stopped)
        self.assertEqual(self.queued("jobs"), [])
