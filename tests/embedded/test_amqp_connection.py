from proton import Message
from proton.utils import BlockingConnection
from twisted.internet import reactor, threads
from twisted.trial.unittest import TestCase

from tests.embedded.amqp_client import BrokerTestCase, Client, bodies
from tests.embedded.test_memory import Recorder
from twisted_stream.amqp.dialects.artemis import PLAIN_ROUTES
from twisted_stream.embedded.amqp import AmqpServer

SASL_HEADER = b"AMQP\x03\x01\x00\x00"


class ConnectionTests(BrokerTestCase):
    def test_every_mechanism_and_none_is_let_in(self):
        for mechanism in ("PLAIN", "ANONYMOUS", "EXTERNAL", None):
            connection = self.connect(mechanism=mechanism).connection
            self.assertEqual(connection.remote_properties, {"product": "apache-activemq-artemis"})
            offered = list(connection.remote_offered_capabilities)
            self.assertEqual(offered, ["SHARED-SUBS", "DELAYED_DELIVERY", PLAIN_ROUTES])

    def test_handshake_may_arrive_byte_by_byte(self):
        client = self.join(Client(self.clock, mechanism="PLAIN"))
        client.flush = lambda: None
        while client.engine.pending() > 0:
            client.transport.write(bytes(client.engine.peek(1)))
            client.engine.pop(1)
            self.clock.advance(0)
        self.assertEqual(client.connection.remote_container, "twisted-stream embedded")

    def test_nonsense_is_hung_up_on(self):
        for nonsense in (
            b"GET / HTTP/1.1\r\n\r\n",
            b"AMQP\x00\x01\x00\x00" + b"\xff" * 16,
            SASL_HEADER + b"\xff" * 16,
            SASL_HEADER + b"\x00" * 16,
        ):
            peer = self.join(Recorder())
            peer.transport.write(nonsense)
            self.clock.advance(0)
            self.assertEqual(len(peer.lost), 1, nonsense)

    def test_heartbeats_keep_an_idle_client_alive(self):
        client = self.connect(idle_timeout=4)
        for _ in range(60):
            self.clock.advance(1)
            client.engine.tick(self.clock.seconds())
        self.assertEqual((client.engine.condition, client.lost), (None, False))

    def test_no_heartbeat_is_asked_for_or_sent_unasked(self):
        self.assertEqual(self.client.engine.remote_idle_timeout, 0)
        self.assertEqual(self.clock.getDelayedCalls(), [])


class LoopbackTests(TestCase):
    timeout = 30

    async def test_blocking_proton_client_sends_and_receives(self):
        server = AmqpServer(reactor)
        port = reactor.listenTCP(0, server, interface="127.0.0.1")
        self.addCleanup(port.stopListening)
        self.addCleanup(server.close)
        large = "x" * 500_000

        def converse():
            url = f"amqp://anyone:anything@127.0.0.1:{port.getHost().port}"
            connection = BlockingConnection(
                url, timeout=20, allowed_mechs="PLAIN", allow_insecure_mechs=True
            )
            try:
                sender = connection.create_sender("q")
                sender.send(Message(body=large))
                sender.send(Message(body="kept"))
                receiver = connection.create_receiver("q")
                body = receiver.receive().body
                receiver.accept()
                receiver.close()
                return body
            finally:
                connection.close()

        self.assertEqual(await threads.deferToThread(converse), large)
        self.assertEqual(bodies(server.queued("q")), ["kept"])
