import json
import socket
import sys
from unittest.mock import patch

from twisted.internet.defer import Deferred
from twisted.internet.endpoints import TCP4ClientEndpoint, UNIXClientEndpoint, connectProtocol
from twisted.internet.protocol import Protocol
from twisted.logger import capturedLogs
from twisted.trial.unittest import SynchronousTestCase, TestCase
from twisted.web.resource import Resource

from tests.ops.clocked import Clocked, get, get_json
from tests.support.waiting import eventually
from twisted_stream import App, ConfigError, StreamService
from twisted_stream.embedded import EmbeddedAmqpBroker, EmbeddedSqsBroker
from twisted_stream.ops import asyncapi, attach_http, status_resource

LOOPBACK = "tcp:0:interface=127.0.0.1"


def warehouse(handler=lambda payload: None):
    app = App("warehouse")
    app.include(handler, "shipments", name="pick")
    return app


class StatusTests(SynchronousTestCase):
    def build(self, app=None, brokers=None):
        run = Clocked(self, app or warehouse(), brokers)
        return run, status_resource(run.service)

    def test_before_the_start_it_is_healthy_but_not_ready(self):
        _, root = self.build()
        self.assertEqual(get_json(root, "healthz"), (200, {"phase": "new"}))
        self.assertEqual(get_json(root, "readyz")[0], 503)

    def test_a_running_service_is_ready(self):
        run, root = self.build()
        run.start()
        expected = {
            "brokers": {"main": None},
            "subscribers": {"pick": None},
            "paused": [],
            "holding_back": {},
            "resources": {},
        }
        self.assertEqual(
            get_json(root, "readyz"), (200, {"ready": True, "phase": "running", **expected})
        )

    def test_an_outage_fails_readiness_but_not_health_until_it_ends(self):
        run, root = self.build()
        endpoint = run.start().service.brokers["main"].endpoint
        endpoint.refuse = True
        endpoint.cut()
        run.advance(5)
        code, body = get_json(root, "readyz")
        self.assertEqual((code, get_json(root, "healthz")[0]), (503, 200))
        self.assertIn("cannot connect", body["subscribers"]["pick"])
        endpoint.refuse = False
        run.advance(30)
        self.assertEqual(get_json(root, "readyz")[0], 200)

    def test_failing_polls_are_named_with_their_reason(self):
        run, root = self.build(brokers={"aws": EmbeddedSqsBroker()})
        run.start().service.brokers["aws"].account.deny("shipments", "ReceiveMessage")
        run.advance(60)
        code, body = get_json(root, "readyz")
        self.assertEqual(code, 503)
        self.assertIn("ReceiveMessage", body["subscribers"]["pick"])
        self.flushLoggedErrors()

    def test_a_draining_service_is_healthy_but_not_ready(self):
        run, root = self.build(warehouse(lambda payload: Deferred()))
        run.start().publish("shipments", 1)
        run.service.stopService()
        run.advance(1)
        code, body = get_json(root, "readyz")
        self.assertEqual((code, body["subscribers"]), (503, {"pick": "draining"}))
        self.assertEqual(get_json(root, "healthz"), (200, {"phase": "draining"}))

    def test_a_stopped_service_is_unhealthy(self):
        run, root = self.build()
        run.start().stop()
        self.assertEqual(get_json(root, "healthz"), (503, {"phase": "stopped"}))

    def test_a_paused_subscriber_is_listed_and_stays_ready(self):
        run, root = self.build()
        run.start().service.pause("pick")
        code, body = get_json(root, "readyz")
        self.assertEqual((code, body["paused"]), (200, ["pick"]))

    def test_it_mounts_under_another_resource(self):
        run, root = self.build()
        site = Resource()
        site.putChild(b"ops", root)
        self.assertEqual(get_json(site, "ops/asyncapi.json"), (200, asyncapi(run.service)))
        for index in ("ops", "ops/"):
            self.assertIn("readyz", get_json(site, index)[1])

    def test_metrics_without_the_library_name_the_extra(self):
        with patch.dict(sys.modules, prometheus_client=None):
            sys.modules.pop("twisted_stream.ops.metrics", None)
            _, root = self.build()
        code, _, body = get(root, "metrics")
        self.assertEqual(code, 501)
        self.assertIn(b"twisted-stream[prometheus]", body)

    def test_a_bad_endpoint_string_is_refused_with_an_example(self):
        run, _ = self.build()
        for listen in ("", "8080", 8080, "0.0.0.0:8080", "tcp", "tcp:http", "tcp:1:colour=red"):
            error = self.assertRaises(ConfigError, attach_http, run.service, listen)
            self.assertIn(f"listen={listen!r}", str(error))
            self.assertIn('"tcp:8080"', str(error))


class Client(Protocol):
    def __init__(self):
        self.received = b""
        self.closed = Deferred()

    def dataReceived(self, data):
        self.received += data

    def connectionLost(self, reason):
        self.closed.callback(None)


class ServerTests(TestCase):
    timeout = 20

    def serve(self, app=None, listen=LOOPBACK, **options):
        self.service = StreamService(app or warehouse(), {"main": EmbeddedAmqpBroker()}, **options)
        self.server = attach_http(self.service, listen)
        self.addCleanup(self.service.stopService)
        self.service.startService()
        return self.service.ready()

    def connect(self):
        reactor, address = self.service.plugin_host.reactor, self.server.port.getHost()
        if hasattr(address, "port"):
            return connectProtocol(TCP4ClientEndpoint(reactor, "127.0.0.1", address.port), Client())
        return connectProtocol(UNIXClientEndpoint(reactor, address.name), Client())

    async def ask(self, line, body=b""):
        client = await self.connect()
        head = f"{line} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
        client.transport.write(head.encode() + body)
        await client.closed
        head, _, body = client.received.partition(b"\r\n\r\n")
        return int(head.split()[1]), body

    async def test_every_page_answers_get_and_head(self):
        await self.serve()
        for path in ("/healthz", "/readyz", "/metrics", "/asyncapi.json"):
            code, body = await self.ask(f"GET {path}")
            self.assertEqual((code, bool(body)), (200, True))
            self.assertEqual(await self.ask(f"HEAD {path}"), (200, b""))

    async def test_other_paths_and_methods_are_refused(self):
        await self.serve()
        self.assertEqual((await self.ask("GET /nothing"))[0], 404)
        self.assertEqual((await self.ask("POST /readyz", b"x" * 200_000))[0], 405)

    async def test_it_listens_on_a_unix_socket(self):
        await self.serve(listen="unix:status.sock")
        self.assertEqual((await self.ask("GET /readyz"))[0], 200)

    async def test_requests_are_not_logged(self):
        await self.serve()
        with capturedLogs() as events:
            await self.ask("GET /healthz")
        from_our_client = "twisted.internet.endpoints.OneShotFactory"
        self.assertEqual([e for e in events if e["log_namespace"] != from_our_client], [])

    async def test_it_answers_from_the_first_hook_to_the_last(self):
        app, phases = warehouse(), []

        async def probe(*_):
            phases.append(json.loads((await self.ask("GET /readyz"))[1])["phase"])

        app.on_startup(probe)
        app.after_shutdown(probe)
        await self.serve(app)
        await self.service.stopService()
        self.assertEqual(phases, ["starting", "draining"])

    async def test_open_connections_do_not_hold_up_a_stop(self):
        await self.serve()
        idle, stalled = await self.connect(), await self.connect()
        stalled.transport.write(b"GET /rea")
        idle.transport.write(b"GET /healthz HTTP/1.1\r\n\r\n")
        await eventually(lambda: idle.received)
        await self.service.stopService()
        await idle.closed
        await stalled.closed
        self.assertIsNone(self.server.port)

    async def test_a_port_in_use_is_fatal(self):
        taken = socket.create_server(("127.0.0.1", 0))
        self.addCleanup(taken.close)
        listen, fatal = f"tcp:{taken.getsockname()[1]}:interface=127.0.0.1", []
        ready = self.serve(listen=listen, on_fatal=fatal.append)
        error = await self.assertFailure(ready, ConfigError)
        self.assertIn(listen, str(error))
        self.assertIn("in use", str(error))
        self.assertEqual([each.value for each in fatal], [error])
