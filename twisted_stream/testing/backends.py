"""The servers beneath a test, behind one face. They outlive a crash of the service."""

from collections.abc import Mapping
from typing import Any

from twisted.internet.interfaces import IReactorTime

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.aws.address import AwsAddress
from twisted_stream.aws.encoding import read_entry, read_headers
from twisted_stream.embedded.amqp import AmqpServer
from twisted_stream.embedded.amqp.broker import Kind
from twisted_stream.embedded.aws import Account
from twisted_stream.embedded.brokers import EmbeddedAmqpBroker, EmbeddedSqsBroker
from twisted_stream.headers import PARTITION_KEY
from twisted_stream.interfaces import Address
from twisted_stream.message import Message


def short_name(address: Address) -> str:
    """The name that a server knows, even where the address is a URL or an ARN."""
    return address.location.short_name if isinstance(address, AwsAddress) else address.name


def subscription_of(address: Address) -> str | None:
    return address.subscription if isinstance(address, AmqpAddress) else None


def _kind(address: Address) -> Kind:
    return "topic" if address.is_topic else "queue"


class AmqpBackend:
    kind = "amqp"

    def __init__(self, clock: IReactorTime) -> None:
        self.server = AmqpServer(clock, record=True)

    def connect(self) -> EmbeddedAmqpBroker:
        return EmbeddedAmqpBroker(self.server)

    def published(self, address: Address) -> list[Message]:
        return [AmqpMessage(each) for each in self.server.published(address.name, _kind(address))]

    def queued(self, address: Address) -> list[Message]:
        if subscription := subscription_of(address):
            held = self.server.queued(subscription, "subscription")
        else:
            held = self.server.queued(address.name, _kind(address))
        return [AmqpMessage(each) for each in held]

    def given_up(self, address: Address) -> list[Message]:
        return [AmqpMessage(each) for each in self.server.rejected(address.name, _kind(address))]

    def fail_next_settle(self, address: Address) -> None:
        self.server.fail_next_settle(address.name)

    def lose_client(self, broker: Any) -> None:
        broker.endpoint.hang_up("server")

    def dispose_of(self, broker: Any) -> None:
        """Proton frees a connection only once it is told of the end."""
        broker.running = False
        broker.endpoint.hang_up("server")
        broker.endpoint.hang_up("client")


class SqsBackend:
    kind = "sqs"

    def __init__(self, clock: IReactorTime) -> None:
        self.server = Account(clock, record=True)

    def connect(self) -> EmbeddedSqsBroker:
        return EmbeddedSqsBroker(self.server)

    def published(self, address: Address) -> list[Message]:
        name = short_name(address)
        # A queue may have the same name, so a topic goes by its ARN.
        holder = self.server.declare_topic(name) if address.is_topic else name
        return [_SqsMessage(each) for each in self.server.published(holder)]

    def queued(self, address: Address) -> list[Message]:
        entries = [] if address.is_topic else self.server.queued(short_name(address))
        return [_SqsMessage(each) for each in entries]

    def given_up(self, address: Address) -> list[Message]:
        return [_SqsMessage(each) for each in self.server.redriven(short_name(address))]

    def fail_next_settle(self, address: Address) -> None:
        self.server.fail_next_entry(
            "DeleteMessage", "ReceiptHandleIsInvalid", sender_fault=True, name=short_name(address)
        )

    def lose_client(self, broker: Any) -> None:
        self.server.end_polls()

    def dispose_of(self, broker: Any) -> None:
        """The garbage collector can do it all."""


Backend = AmqpBackend | SqsBackend
BACKENDS: Mapping[str, type[Backend]] = {"amqp": AmqpBackend, "sqs": SqsBackend}


class _SqsMessage(Message):
    def __init__(self, entry: Mapping[str, Any]) -> None:
        self._entry = entry
        body, attributes = read_entry(entry["Body"], entry["MessageAttributes"])
        headers = read_headers(attributes)
        if "MessageDeduplicationId" in self.metadata:
            headers[PARTITION_KEY] = self.metadata["MessageGroupId"]
        super().__init__(body, headers)

    @property
    def id(self) -> str:
        return str(self._entry["MessageId"])

    @property
    def sent_at(self) -> float:
        return int(self.metadata["SentTimestamp"]) / 1000

    @property
    def metadata(self) -> Mapping[str, Any]:
        system: Mapping[str, Any] = self._entry["Attributes"]
        return system
