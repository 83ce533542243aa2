"""A message that a receive has returned."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from twisted.internet.defer import Deferred
from twisted.internet.task import LoopingCall

from twisted_stream.aws.encoding import describe_notice, read_entry, read_headers, read_wrapping
from twisted_stream.aws.payloads import Payloads, objection_to
from twisted_stream.aws.pointers import IN_EVERY_SIZE, MAX_BASE64, SIZES, Pointer, read_pointer
from twisted_stream.aws.wire import md5_of
from twisted_stream.errors import DecodeError
from twisted_stream.headers import KIT_PREFIX, MESSAGE_ID, PARTITION_KEY, read_count
from twisted_stream.interfaces import Delivery
from twisted_stream.message import Headers, Message

_X_RAY = re.compile(
    r"(?=.*\bRoot=1-([0-9a-f]{8})-([0-9a-f]{24}))(?=.*\bParent=([0-9a-f]{16}))(?=.*\bSampled=1)"
)
"""Only if sampled: AWS passes unsampled ones on by default, and they would silence our spans."""


class ReceivedEntry(msgspec.Struct, gc=False):
    """One message, as ReceiveMessage writes it."""

    MessageId: str
    ReceiptHandle: str
    Body: str
    MD5OfBody: str = ""
    Attributes: dict[str, str] = {}
    MessageAttributes: dict[str, Any] | None = None


class ReceiveResponse(msgspec.Struct):
    Messages: list[ReceivedEntry] | None = None


decode_received = msgspec.json.Decoder(ReceiveResponse).decode


def decode_checked(body: bytes) -> ReceiveResponse:
    response = decode_received(body)
    for entry in response.Messages or ():
        if entry.MD5OfBody and entry.MD5OfBody != md5_of(entry.Body):
            raise ValueError(f"message {entry.MessageId} does not have the MD5 that SQS gave")
    return response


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
    def hand_back(self, delivery: "SqsDelivery", delay: float) -> None: ...
    def release(self, delivery: "SqsDelivery") -> None: ...


class SqsDelivery(Delivery):
    """A message and its receipt handle."""

    # The lease's state, which ``Leases`` keeps.
    renewal: LoopingCall | None = None
    renewed_until = 0.0
    extending = False
    settling = False
    deferred_visibility: float | None = None

    _pointer: Pointer
    _payloads: Payloads

    def __init__(self, leases: Settler, receive: ReceivedTogether, entry: ReceivedEntry) -> None:
        self._leases = leases
        self.receive = receive
        self.handle = entry.ReceiptHandle
        self.stable_id = entry.MessageId
        self._system = entry.Attributes
        self.body, self.attributes = read_entry(entry.Body, entry.MessageAttributes)
        if not self.attributes and (notice := describe_notice(self.body)):
            self.payload = DecodeError(notice)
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
        return {"MessageId": self.stable_id, **self._system, **read_wrapping(self.attributes)}

    def header(self, name: str) -> Any:
        value = super().header(name)
        if value is None and name == "traceparent":
            ids = _X_RAY.match(self._system.get("AWSTraceHeader", ""))
            return ids and f"00-{ids[1]}{ids[2]}-{ids[3]}-01"
        return value

    def returns(self) -> int:
        return int(self._system.get("ApproximateReceiveCount", 1)) - 1

    def look_for_pointer(self, payloads: Payloads | None) -> None:
        if (pointer := read_pointer(self.body, self.attributes)) is None:
            return
        if objection := objection_to(pointer, payloads):
            self.payload = DecodeError(objection)
        elif payloads is not None:
            self._pointer, self._payloads = pointer, payloads
            self.remote_size = max(read_count(self.header(name), MAX_BASE64 + 1) for name in SIZES)

    def fetch(self, most: int | None = None) -> Deferred[Message]:
        return Deferred.fromCoroutine(self._payloads.fetch(self._pointer, self.headers, most))

    def accept(self) -> None:
        self._leases.delete(self)

    def retry(self, delay: float) -> None:
        self._leases.hand_back(self, delay)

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
    """Whether each is here for the first time, and is no copy of the kit's and no pointer."""
    for each in deliveries:
        if each._system.get("ApproximateReceiveCount") != "1" or (
            each.attributes
            and (KIT_PREFIX in (names := "".join(each.attributes)) or IN_EVERY_SIZE in names)
        ):
            return False
    return True
