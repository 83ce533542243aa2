"""From this folder: python -m twisted.trial test_orders"""

import json
import os
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import django
import order_checkout
import order_store
from django.conf import settings
from django.db import connection
from django.test import Client
from order_app import Cancelled, Placed, Updated, app
from order_site import site
from twisted.internet import reactor
from twisted.internet.task import deferLater
from twisted.trial.unittest import SynchronousTestCase, TestCase
from twisted.web.client import Agent, FileBodyProducer, readBody

from twisted_stream import Unavailable
from twisted_stream.ops import service_from_config
from twisted_stream.testing import TestApp

HERE = Path(__file__).resolve().parent


class HandlerTests(SynchronousTestCase):
    def setUp(self):
        self.t = TestApp(app, self, state=None)
        order_store.prepare(self.t.db)

    def books(self):
        return self.t.db.execute("select units from stock where sku = 'book'").fetchone()[0]

    def statuses(self):
        return [each.decode(Updated).status for each in self.t.published("order-updates")]

    def test_an_order_reserves_its_stock(self):
        self.t.publish("orders", Placed("1", "book", 3))
        self.assertEqual((self.books(), self.statuses()), (7, ["confirmed"]))

    def test_an_order_beyond_the_stock_reserves_nothing(self):
        self.t.publish("orders", Placed("1", "book", 11))
        self.assertEqual((self.books(), self.statuses()), (10, ["out of stock"]))

    def test_a_duplicate_reserves_nothing_more(self):
        self.t.duplicate_next("orders")
        self.t.publish("orders", Placed("1", "book", 3))
        self.assertEqual((self.books(), self.statuses()), (7, ["confirmed"]))

    def test_an_order_sent_again_reserves_nothing_more(self):
        self.t.publish_all("orders", [Placed("1", "book", 3)] * 2)
        self.assertEqual((self.books(), self.statuses()), (7, ["confirmed"]))

    def test_an_order_cancelled_beforehand_reserves_nothing(self):
        self.t.publish_all("orders", [Cancelled("1"), Placed("1", "book", 3)])
        self.assertEqual((self.books(), self.statuses()), (10, ["cancelled", "cancelled"]))

    def test_a_cancellation_waits_behind_its_order_s_retry(self):
        self.t.expect_errors()
        self.t.db.execute("alter table stock rename to away")
        self.t.publish_all("orders", [Placed("1", "book", 3), Cancelled("1")])
        self.t.db.execute("alter table away rename to stock")
        self.t.advance(1)
        self.assertEqual((self.books(), self.statuses()), (10, ["confirmed", "cancelled"]))

    def test_updates_keep_their_order_through_a_failed_publish(self):
        self.t.expect_errors()
        self.t.fail_next_publish("order-updates", error=Unavailable("down"))
        self.t.publish_all("orders", [Placed("1", "book", 3), Cancelled("1")])
        self.t.advance(1)
        self.assertEqual((self.books(), self.statuses()), (10, ["confirmed", "cancelled"]))

    def test_an_unknown_event_is_dead_lettered(self):
        self.t.publish("orders", {"type": "gift-wrapped", "order_id": "1"})
        self.assertEqual(len(self.t.dead_letters("orders")), 1)
        self.assertEqual(self.statuses(), [])


class CheckOutTests(SynchronousTestCase):
    """Django and the service on one file, each with its own connection."""

    def setUp(self):
        if not settings.configured:
            order_checkout.configure()
            django.setup()
        path = os.path.abspath(self.mktemp())
        self.enterContext(patch.dict(connection.settings_dict, NAME=path))
        self.addCleanup(connection.close)
        self.t = TestApp(app, self, state=None, database=f"sqlite:{path}")
        order_store.prepare(self.t.db)

    def buy(self, **form):
        client = Client(raise_request_exception=False, SERVER_NAME="localhost")
        response = client.post("/checkout", form)
        self.t.advance(1)
        return response

    def test_a_purchase_becomes_a_confirmed_order(self):
        order_id = self.buy(sku="book", quantity=2).json()["order_id"]
        self.assertEqual(order_store.status(self.t.db, order_id), "confirmed")

    def test_a_purchase_that_is_not_saved_sends_nothing(self):
        self.t.db.execute("drop table purchases")
        self.assertEqual(self.buy(sku="book", quantity=2).status_code, 500)
        self.assertEqual(self.t.deliveries("orders"), [])

    def test_a_bad_purchase_is_refused_with_its_field(self):
        response = self.buy(sku="book", quantity=0)
        self.assertEqual((response.status_code, list(response.json())), (400, ["quantity"]))


class SiteTests(TestCase):
    """The whole service: a real port, a real file, and adbapi."""

    timeout = 20

    async def setUp(self):
        self.enterContext(patch.dict(os.environ, ORDERS_DB=os.path.abspath(self.mktemp())))
        service = service_from_config(HERE / "orders.toml")
        service.startService()
        self.addCleanup(service.stopService)
        await service.ready()
        self.port = reactor.listenTCP(0, site(service), interface="127.0.0.1")
        self.addCleanup(self.port.stopListening)

    async def ask(self, method, path, body=b""):
        url = f"http://127.0.0.1:{self.port.getHost().port}{path}".encode()
        response = await Agent(reactor).request(method, url, None, FileBodyProducer(BytesIO(body)))
        return response.code, json.loads(await readBody(response))

    async def test_an_order_put_is_soon_confirmed(self):
        code, _ = await self.ask(b"PUT", "/orders/7", b'{"sku": "pen", "quantity": 2}')
        self.assertEqual(code, 202)
        while (answer := await self.ask(b"GET", "/orders/7"))[0] == 404:
            await deferLater(reactor, 0.01)
        self.assertEqual(answer, (200, {"status": "confirmed"}))

    async def test_a_bad_order_is_refused_with_its_field(self):
        code, body = await self.ask(b"PUT", "/orders/7", b'{"sku": "pen", "quantity": 0}')
        self.assertEqual(code, 400)
        self.assertIn("quantity", body["status"])

    async def test_an_order_needs_an_id(self):
        code, _ = await self.ask(b"PUT", "/orders/", b'{"sku": "pen", "quantity": 2}')
        self.assertEqual(code, 404)

    async def test_the_site_serves_readiness(self):
        code, _ = await self.ask(b"GET", "/status/readyz")
        self.assertEqual(code, 200)
