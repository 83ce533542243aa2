"""A message that a receive has returned."""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from twisted.internet.task import LoopingCall

from twisted_stream.aws.encoding import read_entry, read_headers
from twisted_stream.headers import KIT_PREFIX, MESSAGE_ID, PARTITION_KEY
from twisted_stream.interfaces import Delivery
from twisted_stream.message import Headers


class ReceivedEntry(msgspec.Struct, gc=False):
    """One message, as ReceiveMessage writes it."""

    MessageId: str
    ReceiptHandle: str
    Body: str
    Attributes: dict[str, str] = {}
    MessageAttributes: dict[str, Any] | None = None


class ReceiveResponse(msgspec.Struct):
    Messages: list[ReceivedEntry] | None = None


decode_received = msgspec.json.Decoder(ReceiveResponse).decode


class ReceivedTogether:
    """The unsettled messages of one receive call, which share a clock."""

    __slots__ = ("at", "held")

    def __init__(self, at: float) -> None:
        self.at = at
        self.held: dict[SqsDelivery, None] = {}


class Settler(Protocol):
    """Whoever holds a delivery's lease, and so can end it."""

    fifo: bool

    def delete(self, delivery: "SqsDelivery") -> None: ...
    def retry(self, delivery: "SqsDelivery", delay: float) -> None: ...
    def release(self, delivery: "SqsDelivery") -> None: ...


class SqsDelivery(Delivery):
    """A message and its receipt handle."""

    # The lease's state, which ``Leases`` keeps.
    renewal: LoopingCall | None = None
    renewed_until = 0.0
    extending = False
    settling = False
    deferred_visibility: float | None = None

    def __init__(self, leases: Settler, receive: ReceivedTogether, entry: ReceivedEntry) -> None:
        self._leases = leases
        self.receive = receive
        self.handle = entry.ReceiptHandle
        self.stable_id = entry.MessageId
        self._system = entry.Attributes
        self.body, self.attributes = read_entry(entry.Body, entry.MessageAttributes)
        entry.Body = ""  # so that a large body is not held twice

    @property
    def id(self) -> str | None:
        # A copy, or a send that was repeated, has a MessageId of its own.
        return super().id if MESSAGE_ID in (self.attributes or ()) else self.stable_id

    @property
    def key(self) -> str | None:
        return self._group() or super().key

    @property
    def sent_at(self) -> float | None:
        sent = self._system.get("SentTimestamp")
        return int(sent) / 1000 if sent else None

    @property
    def metadata(self) -> Mapping[str, Any]:
        return {"MessageId": self.stable_id, **self._system}

    def returns(self) -> int:
        return int(self._system.get("ApproximateReceiveCount", 1)) - 1

    def accept(self) -> None:
        self._leases.delete(self)

    def retry(self, delay: float) -> None:
        self._leases.retry(self, delay)

    def reject(self) -> None:
        self._leases.delete(self)

    def release(self) -> None:
        self._leases.release(self)

    def _group(self) -> str | None:
        # On a standard queue a group names a tenant, and is no key.
        return self._system.get("MessageGroupId") if self._leases.fifo else None

    def _read_headers(self) -> Headers:
        headers = read_headers(self.attributes) if self.attributes else {}
        if group := self._group():
            headers[PARTITION_KEY] = group
        return headers


def are_fresh(deliveries: list[SqsDelivery]) -> bool:
    """Whether each is here for the first time, and is no copy of the kit's."""
    for each in deliveries:
        if each._system.get("ApproximateReceiveCount") != "1" or (
            each.attributes and KIT_PREFIX in "".join(each.attributes)
        ):
            return False
    return True
