"""The embedded AWS account, as ``TestApp`` uses it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from twisted.internet.interfaces import IReactorTime

from twisted_stream.aws.encoding import read_entry, read_headers
from twisted_stream.aws.payloads import read_object
from twisted_stream.aws.pointers import read_pointer
from twisted_stream.embedded.aws import Account
from twisted_stream.embedded.brokers import EmbeddedSqsBroker
from twisted_stream.errors import ConfigError, DecodeError
from twisted_stream.headers import PARTITION_KEY
from twisted_stream.interfaces import Address, StandIn
from twisted_stream.message import Message


class SqsStandIn(StandIn):
    """An ``Account`` that records all that it is sent."""

    server: Account

    def __init__(self, clock: IReactorTime) -> None:
        self.server = Account(clock, record=True)
        self._bucket: str | Sequence[str] | None = None

    def use_payload_bucket(self, bucket: str | Sequence[str]) -> None:
        self._bucket = bucket

    def connect(self) -> EmbeddedSqsBroker:
        return EmbeddedSqsBroker(self.server, payload_bucket=self._bucket)

    def published(self, address: Address) -> list[Message]:
        name = address.short_name
        # A queue may have the same name, so a topic goes by its ARN.
        holder = self.server.declare_topic(name) if address.is_topic else name
        return [_SqsMessage(each, self.server) for each in self.server.published(holder)]

    def queued(self, address: Address) -> list[Message]:
        entries = [] if address.is_topic else self.server.queued(address.short_name)
        return [_SqsMessage(each, self.server) for each in entries]

    def given_up(self, address: Address) -> list[Message]:
        return [_SqsMessage(each, self.server) for each in self.server.redriven(address.short_name)]

    def duplicate_next(self, address: Address) -> None:
        self.server.duplicate_next(_delivering(address))

    def shuffle(self, address: Address, seed: int) -> None:
        self.server.shuffle(_delivering(address), seed)

    def fail_next_settle(self, address: Address) -> None:
        self.server.fail_next_entry(
            "DeleteMessage", "ReceiptHandleIsInvalid", sender_fault=True, name=_delivering(address)
        )

    def lose_client(self, broker: Any) -> None:
        self.server.end_polls()


def _delivering(address: Address) -> str:
    """The queue for a fault in delivery. One that never happened would pass a test unearned."""
    if address.is_topic:
        raise ConfigError(
            f'"{address.name}" is an SNS topic, which delivers only through queues; '
            "give the fault to one of them"
        )
    return address.short_name


class _SqsMessage(Message):
    def __init__(self, entry: Mapping[str, Any], account: Account) -> None:
        self._entry = entry
        body, attributes = read_entry(entry["Body"], entry["MessageAttributes"])
        headers = read_headers(attributes)
        if "MessageDeduplicationId" in self.metadata:
            headers[PARTITION_KEY] = self.metadata["MessageGroupId"]
        content, pointer = Message(body, headers), read_pointer(body, headers)
        if pointer and pointer.key in (objects := account.bucket(pointer.bucket)):
            with suppress(DecodeError):
                content = read_object(objects[pointer.key], headers)
        super().__init__(content.body, content.headers)

    @property
    def id(self) -> str:
        return super().id or str(self._entry["MessageId"])

    @property
    def sent_at(self) -> float:
        return int(self.metadata["SentTimestamp"]) / 1000

    @property
    def metadata(self) -> Mapping[str, Any]:
        system: Mapping[str, Any] = self._entry["Attributes"]
        return system
