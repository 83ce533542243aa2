"""Readiness tells an idle quorum queue from one that has lost its majority."""

from twisted.internet.threads import deferToThread

from tests.amqp.cases import RabbitCase
from tests.amqp.recipient import Recipient
from tests.support import servers
from tests.support.clusters import RabbitCluster
from tests.support.waiting import eventually
from twisted_stream import App
from twisted_stream.amqp import AmqpAddress, AmqpBroker, pulse


class MajorityTests(RabbitCase):
    timeout = 240

    def setUp(self):
        super().setUp()
        self.patch(pulse, "INTERVAL", 0.05)
        self.patch(pulse, "PATIENCE", 1)

    def quorum_queue(self, arguments=None):
        return AmqpAddress.queue(self.rabbit.queue(self, "quorum", arguments))

    async def test_idle_subscription_stays_well_and_gets_each_message_once(self):
        queue = self.quorum_queue()
        recipient = await Recipient.open(self, queue)
        for body in (b"a", b"b", b"c"):
            await self.sleep(0.5)
            self.assertIsNone(recipient.subscription.problem())
            await deferToThread(self.rabbit.send, queue.name, [body])
            delivery = await recipient.next()
            self.assertEqual((delivery.body, delivery.returns()), (body, 0))
            delivery.accept()
            recipient.subscription.refill()

    async def test_standby_of_a_single_active_consumer_stays_well_and_takes_over(self):
        queue = self.quorum_queue({"x-single-active-consumer": True})
        active, standby = [await Recipient.open(self, queue) for _ in range(2)]
        await self.sleep(1.3)
        self.assertIsNone(standby.subscription.problem())
        await active.subscription.close()
        self.rabbit.send(queue.name, ["a"])
        self.assertEqual((await standby.next()).body, b"a")

    async def test_app_that_only_consumes_is_unready_until_the_majority_is_back(self):
        with servers.needed():
            cluster = RabbitCluster()
        self.addCleanup(cluster.close)
        await deferToThread(cluster.start)
        leader, *followers = cluster.nodes
        leader.declare("jobs", "quorum")
        app, handled = App("test"), []

        @app.subscriber("jobs")
        def work(text: str):
            handled.append(text)

        service = await self.start(app, AmqpBroker(leader.url))
        await self.sleep(2)
        self.assertTrue(service.status().ready)
        for node in followers:
            node.kill()
        await self.until(lambda: not service.status().ready)
        self.assertIn("a majority of its nodes", str(service.status()))
        await deferToThread(cluster.start)
        await eventually(lambda: service.status().ready, 60)
        await deferToThread(leader.send, "jobs", ["a"])
        await self.until(lambda: handled == ["a"], lambda: f"{handled}, {service.status()}")
