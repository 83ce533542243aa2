"""The embedded AMQP broker, as ``TestApp`` uses it."""

from typing import Any

from twisted.internet.interfaces import IReactorTime

from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.embedded.amqp import AmqpServer
from twisted_stream.embedded.amqp.broker import Kind
from twisted_stream.embedded.brokers import EmbeddedAmqpBroker
from twisted_stream.interfaces import Address, StandIn
from twisted_stream.message import Message


class AmqpStandIn(StandIn):
    """An ``AmqpServer`` that records all that it is sent."""

    server: AmqpServer

    def __init__(self, clock: IReactorTime) -> None:
        self.server = AmqpServer(clock, record=True)

    def connect(self) -> EmbeddedAmqpBroker:
        return EmbeddedAmqpBroker(self.server)

    def published(self, address: Address) -> list[Message]:
        return [AmqpMessage(each) for each in self.server.published(address.name, _kind(address))]

    def queued(self, address: Address) -> list[Message]:
        if subscription := address.subscription_name:
            held = self.server.queued(subscription, "subscription")
        else:
            held = self.server.queued(address.name, _kind(address))
        return [AmqpMessage(each) for each in held]

    def given_up(self, address: Address) -> list[Message]:
        return [AmqpMessage(each) for each in self.server.rejected(address.name, _kind(address))]

    def duplicate_next(self, address: Address) -> None:
        self.server.duplicate_next(address.name)

    def shuffle(self, address: Address, seed: int) -> None:
        self.server.shuffle(address.name, seed)

    def fail_next_settle(self, address: Address) -> None:
        self.server.fail_next_settle(address.name)

    def lose_client(self, broker: Any) -> None:
        broker.endpoint.hang_up("server")

    def dispose_of(self, broker: Any) -> None:
        broker.dispose()


def _kind(address: Address) -> Kind:
    return "topic" if address.is_topic else "queue"
