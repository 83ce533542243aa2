"""A ``Publisher`` in this process, on real brokers."""

import asyncio
import gc
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import psutil
from twisted.internet.endpoints import TCP4ClientEndpoint
from twisted.trial.unittest import SynchronousTestCase

from tests.publisher.rigs import OnRabbitMQ, on_both_brokers
from tests.support.certs import Authority
from tests.support.servers import LOOPBACK
from twisted_stream import (
    AccessDenied,
    App,
    ConfigError,
    EncodeError,
    NotFound,
    PublishAllError,
    Publisher,
    PublishTimeout,
    ServiceStopped,
)
from twisted_stream.amqp import AmqpBroker
from twisted_stream.aws import SqsBroker


def threads():
    return {each for each in threading.enumerate() if each.name == "twisted-stream"}


def texts(count):
    return [str(number) for number in range(count)]


@on_both_brokers
class Calls:
    def test_threads_share_one_session(self):
        publisher, before = self.publisher(), threads()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda text: publisher.publish("orders", text), texts(80)))
        self.assertEqual(len(threads() - before), 1)
        self.assertCountEqual(self.bodies(80), texts(80))

    def test_one_loop_after_another(self):
        publisher = self.publisher()

        async def send(some):
            await asyncio.gather(*(publisher.publish_async("orders", text) for text in some))

        asyncio.run(send(texts(40)[:20]))
        asyncio.run(send(texts(40)[20:]))
        self.assertCountEqual(self.bodies(40), texts(40))

    def test_publish_all_reads_in_the_callers_thread_and_says_which_failed(self):
        def payloads():
            yield threading.current_thread().name
            yield object()

        publish_all = self.publisher().publish_all
        error = self.assertRaises(PublishAllError, publish_all, "orders", payloads())
        self.assertEqual({k: type(v) for k, v in error.failures.items()}, {1: EncodeError})
        self.assertEqual(self.bodies(1), [threading.current_thread().name])

    def test_an_error_is_the_callers_and_harms_no_later_call(self):
        publisher = self.publisher()
        self.assertRaises(NotFound, publisher.publish, "no-such-queue", "a")
        self.assertRaises(EncodeError, publisher.publish, "orders", object())
        self.assertRaises(ConfigError, publisher.publish, "orders", "a", kye="k")
        self.assertRaises(ConfigError, publisher.publish, "orders", "a", timeout=-1)
        self.assertRaises(ConfigError, publisher.publish, None, "a")
        self.assertRaises(NotFound, asyncio.run, publisher.publish_async("no-such-queue", "a"))
        publisher.publish("orders", "b", timeout=1e12)
        self.assertEqual(self.bodies(1), ["b"])

    def test_closing_leaves_no_thread_or_file_and_is_for_good(self):
        gc.collect()
        before = (threads(), psutil.Process().num_fds())
        with Publisher.from_config(self.config) as publisher:
            self.assertEqual((threads(), psutil.Process().num_fds()), before)
            publisher.publish("orders", "a")
        self.assertEqual((threads(), psutil.Process().num_fds()), before)
        publisher.close()
        self.assertRaises(ServiceStopped, publisher.publish, "orders", "b")

    def test_async_with_waits_for_calls_that_began_before_the_connection(self):
        async def main():
            async with Publisher.from_config(self.config) as publisher:
                task = asyncio.create_task(publisher.publish_async("orders", "a"))
                await asyncio.sleep(0)
            await task

        asyncio.run(main())
        self.assertEqual(self.bodies(1), ["a"])


class SessionTests(OnRabbitMQ, SynchronousTestCase):
    def with_middleware(self, middleware):
        app = App("shop", publish_middleware=[middleware])
        brokers = {"main": AmqpBroker(self.server.url)}
        return self.enterContext(Publisher(brokers, app=app, names={"orders": self.queue}))

    def test_a_fatal_start_is_the_callers_error_and_a_later_call_tries_again(self):
        user = f"user-{self.queue}"
        url = f"amqp://{user}:s3cret@{LOOPBACK}:{self.server.port}"
        self.configure(url=url)
        publisher = self.publisher()
        error = self.assertRaises(AccessDenied, publisher.publish, "orders", "a")
        self.assertIn("broker main", str(error))
        self.assertRaises(AccessDenied, publisher.publish_all, "orders", ["b"])
        self.server.ctl("add_user", user, "s3cret")
        self.server.ctl("set_permissions", user, ".*", ".*", ".*")
        publisher.publish("orders", "c")
        self.assertEqual(self.bodies(1), ["c"])

    def test_each_address_of_a_host_is_tried(self):
        refusing = self.enterContext(socket.socket())
        refusing.bind((LOOPBACK, 0))
        ports = [refusing.getsockname()[1], self.server.port]
        found = [
            each for p in ports for each in socket.getaddrinfo(LOOPBACK, p, 0, socket.SOCK_STREAM)
        ]
        patch = self.patch(socket, "getaddrinfo", lambda *_: found)
        self.publisher().publish("orders", "a", timeout=10)
        patch.restore()
        self.assertEqual(self.bodies(1), ["a"])

    def test_a_missing_queue_is_reported_however_soon_it_is_tried_again(self):
        publisher = self.publisher()
        for _ in range(150):
            self.assertRaises(NotFound, publisher.publish, "no-such-queue", "a", timeout=10)

    def test_a_long_batch_keeps_its_order(self):
        self.publisher().publish_all("orders", texts(5000))
        self.assertEqual(self.bodies(5000), texts(5000))

    def test_a_publisher_that_is_dropped_ends_its_thread(self):
        before = threads()
        Publisher.from_config(self.config).publish("orders", "a")
        gc.collect()
        for thread in threads() - before:
            thread.join(10)
        self.assertEqual(threads(), before)

    def test_middleware_has_the_callers_context(self):
        tenant = ContextVar("tenant")

        async def stamp(publication, call_next):
            publication.payload = tenant.get()
            await call_next(publication)

        publisher = self.with_middleware(stamp)
        for name in ("acme", "zenith"):
            tenant.set(name)
            publisher.publish("orders", "")
        self.assertEqual(self.bodies(2), ["acme", "zenith"])

    def test_middleware_that_calls_its_own_publisher_is_refused(self):
        async def again(publication, call_next):
            publisher.publish("orders", "b")

        publisher = self.with_middleware(again)
        error = self.assertRaises(ConfigError, publisher.publish, "orders", "a")
        self.assertIn("wait for itself", str(error))

    def test_the_timeout_holds_while_the_thread_is_blocked(self):
        gate = threading.Event()

        async def block(publication, call_next):
            gate.wait(20)
            await call_next(publication)

        publisher = self.with_middleware(block)
        self.addCleanup(gate.set)
        began = time.monotonic()
        self.assertRaises(PublishTimeout, publisher.publish, "orders", "a", timeout=0.3)
        late = publisher.publish_async("orders", "late", timeout=0.1)
        self.assertRaises(PublishTimeout, asyncio.run, late)
        self.assertLess(time.monotonic() - began, 5)
        gate.set()
        publisher.publish("orders", "b")
        self.assertNotIn("late", self.bodies(self.server.depth(self.queue)))

    def test_cancelling_withdraws_what_is_not_yet_sent(self):
        gate = threading.Event()

        async def block(publication, call_next):
            gate.wait(20)
            await call_next(publication)

        async def main():
            task = asyncio.create_task(publisher.publish_async("orders", "a"))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            gate.set()
            await publisher.publish_async("orders", "b")
            return task.cancelled()

        publisher = self.with_middleware(block)
        self.assertTrue(asyncio.run(main()))
        self.assertEqual(self.bodies(1), ["b"])

    def test_of_the_configs_app_only_the_codec_and_the_middleware_are_used(self):
        (self.folder / "publishing_shop.py").write_text(SHOP)
        self.patch(sys, "path", list(sys.path))
        self.addCleanup(sys.modules.pop, "publishing_shop", None)
        self.configure('app = "publishing_shop:app"')
        publisher = self.publisher()
        self.assertNotIn("publishing_shop", sys.modules)
        publisher.publish("orders", {"id": 1})
        self.assertEqual(self.server.info(self.queue)["consumer_count"], 0)
        publisher.close()
        [message] = self.server.receive(self.queue)
        self.assertEqual(bytes(message.body), b"\x81\xa2id\x01")
        self.assertEqual(message.properties["signed"], "yes")
        self.assertEqual(sys.modules["publishing_shop"].ran, [])


SHOP = """
from twisted_stream import App, MessagePack

async def sign(publication, call_next):
    publication.headers["signed"] = "yes"
    await call_next(publication)

ran = []
app = App("shop", codec=MessagePack(), publish_middleware=[sign])
app.publishes("no-such-queue")

@app.subscriber("orders")
def take(order: dict):
    ran.append(order)

@app.on_startup
@app.after_shutdown
def hook():
    ran.append("hook")
"""


class NoBrokerTests(SynchronousTestCase):
    def setUp(self):
        # Bound and not listening, so it refuses.
        self.socket = self.enterContext(socket.socket())
        self.socket.bind((LOOPBACK, 0))
        self.address = f"{LOOPBACK}:{self.socket.getsockname()[1]}"

    def test_the_timeout_says_what_is_wrong(self):
        with Publisher({"main": AmqpBroker(f"amqp://{self.address}")}) as publisher:
            for send in (publisher.publish, publisher.publish_all):
                error = self.assertRaises(PublishTimeout, send, "orders", ["a"], timeout=0.5)
                self.assertIn("nothing was sent within 0.5 s", str(error))
            self.assertIn(f"broker main: cannot connect to {self.address}", str(error))

    def test_aws_is_reached_over_tls(self):
        authority = Authority(self.mktemp())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(authority.server(LOOPBACK).pem_file)
        self.socket.listen()
        self.socket.settimeout(10)

        def deny():
            with context.wrap_socket(self.socket.accept()[0], server_side=True) as client:
                client.settimeout(10)
                request = client.recv(65536)
                client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                return request

        url = f"https://{self.address}"
        keys = {"access_key_id": "testing", "secret_access_key": "testing"}
        broker = SqsBroker(region="us-east-1", endpoint_url=url, ca_file=authority.ca_file, **keys)
        with ThreadPoolExecutor(1) as pool, Publisher({"main": broker}) as publisher:
            request = pool.submit(deny)
            self.assertRaises(AccessDenied, publisher.publish, "orders", "a", timeout=10)
        self.assertIn(b"GetQueueUrl", request.result())

    def test_a_silent_aws_is_a_timeout(self):
        self.socket.listen()
        broker = SqsBroker(region="us-east-1", endpoint_url=f"http://{self.address}")
        with Publisher({"main": broker}) as publisher:
            self.assertRaises(PublishTimeout, publisher.publish, "orders", "a", timeout=0.3)

    def test_closing_waits_no_longer_than_the_shutdown_timeout(self):
        async def main():
            brokers = {"main": AmqpBroker(f"amqp://{self.address}")}
            async with Publisher(brokers, shutdown_timeout=0.1) as publisher:
                task = asyncio.create_task(publisher.publish_async("orders", "a"))
                await asyncio.sleep(0)
            await task

        self.assertRaises(ServiceStopped, asyncio.run, main())

    def test_a_broker_on_another_reactor_is_refused(self):
        from twisted.internet import reactor

        endpoint = TCP4ClientEndpoint(reactor, *self.socket.getsockname())
        error = self.assertRaises(ConfigError, Publisher, {"main": AmqpBroker(endpoint=endpoint)})
        self.assertIn("endpoint=", str(error))

    def test_a_config_needs_a_broker(self):
        open(path := self.mktemp(), "w").close()
        error = self.assertRaises(ConfigError, Publisher.from_config, path)
        self.assertIn("there is no broker", str(error))
