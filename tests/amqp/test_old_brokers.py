"""A RabbitMQ that is too old says so. The embedded broker, or a bare socket, plays it."""

from proton import Connection, symbol
from twisted.internet.endpoints import TCP4ServerEndpoint
from twisted.internet.protocol import Factory, Protocol

from tests.amqp.cases import EmbeddedCase
from twisted_stream import Refused
from twisted_stream.amqp import AmqpBroker


class OnlyOldAmqp(Protocol):
    """What 3.13.7 does without its AMQP 1.0 plugin."""

    def dataReceived(self, data):
        self.transport.write(b"AMQP\x00\x00\x09\x01")
        self.transport.loseConnection()


class OldRabbitTests(EmbeddedCase):
    def claim(self, version):
        stated = {symbol("product"): "RabbitMQ", symbol("version"): version}
        self.patch(Connection, "remote_properties", stated)

    async def test_broker_with_no_amqp_1_0_is_fatal(self):
        endpoint = TCP4ServerEndpoint(self.reactor, 0, interface="127.0.0.1")
        port = await endpoint.listen(Factory.forProtocol(OnlyOldAmqp))
        self.addCleanup(port.stopListening)
        broker = AmqpBroker(f"amqp://127.0.0.1:{port.getHost().port}")
        self.assertIn(
            "RabbitMQ 4.0 or later", str(await self.refusal_to_start(None, Refused, broker))
        )

    async def test_3_13_with_its_plugin_is_fatal(self):
        self.claim("3.13.7")
        error = await self.refusal_to_start(None, Refused)
        self.assertIn("needs RabbitMQ 4.0 or later, and this is 3.13", str(error))

    async def test_request_on_4_0_names_the_version_that_it_needs(self):
        self.claim("4.0.9")
        error = await self.failure((await self.start()).request("quotes", "a", str), Refused)
        self.assertIn("request() needs RabbitMQ 4.1 or later", str(error))
