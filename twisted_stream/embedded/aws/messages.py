"""A message, its attributes, and how both look in an answer."""

import base64
import hashlib
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec

from twisted_stream.aws import limits
from twisted_stream.aws.wire import md5_of
from twisted_stream.embedded.aws.errors import Refusal

ACCOUNT_ID = "000000000000"
ALL = ("All",)

Json = dict[str, Any]

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,4})?", re.ASCII)


class Attribute(msgspec.Struct, rename="pascal", frozen=True):
    data_type: str = ""
    string_value: str = ""
    binary_value: bytes = b""

    @property
    def kind(self) -> str:
        """The data type without its custom label."""
        return self.data_type.partition(".")[0]

    @property
    def value(self) -> str | bytes:
        return self.binary_value if self.kind == "Binary" else self.string_value

    @property
    def text(self) -> str:
        value = self.value
        return base64.b64encode(value).decode() if isinstance(value, bytes) else value

    def problem(self) -> str | None:
        if self.kind not in ("String", "Number", "Binary") or len(self.data_type) > 256:
            return "must have the type String, Number or Binary, with an optional .label"
        if not self.value:
            return f"must contain a non-empty value of type '{self.kind}'"
        if not limits.is_allowed_text(self.data_type + self.string_value):
            return "contains invalid characters"
        if self.kind == "Number" and not _is_number(self.string_value):
            return "must be a number of up to 38 digits between 1e-128 and 1e126"
        return None

    def trimmed(self) -> "Attribute":
        """As SQS stores it: a number loses its leading and trailing zeros."""
        if self.kind != "Number":
            return self
        digits = f"{Decimal(self.string_value):f}"
        return Attribute(
            self.data_type, digits.rstrip("0").rstrip(".") if "." in digits else digits
        )


def _is_number(text: str) -> bool:
    if not _NUMBER.fullmatch(text):
        return False
    number = Decimal(text).copy_abs()
    digits = "".join(map(str, number.as_tuple().digits)).strip("0")
    return not digits or (len(digits) <= 38 and Decimal("1e-128") <= number <= Decimal("1e126"))


def check_attributes(attributes: Mapping[str, Attribute], code: str) -> None:
    for name, attribute in attributes.items():
        problem = attribute.problem() if limits.is_attribute_name(name) else "has an invalid name"
        if problem:
            raise Refusal(code, f"The message attribute {name[:256]!r} {problem}.")


def size_of(body: str, attributes: Mapping[str, Attribute]) -> int:
    return limits.message_size(body, ((n, a.data_type, a.value) for n, a in attributes.items()))


def md5_of_attributes(attributes: Mapping[str, Attribute]) -> str:
    def counted(value: str | bytes) -> bytes:
        data = value if isinstance(value, bytes) else value.encode()
        return len(data).to_bytes(4, "big") + data

    digest = hashlib.md5(usedforsecurity=False)
    for name, attribute in sorted(attributes.items()):
        transport = b"\2" if attribute.kind == "Binary" else b"\1"
        digest.update(counted(name) + counted(attribute.data_type))
        digest.update(transport + counted(attribute.value))
    return digest.hexdigest()


def content_id(body: str) -> str:
    """The deduplication id of a queue or topic that deduplicates by content."""
    return hashlib.sha256(body.encode(errors="surrogatepass")).hexdigest()


def new_id() -> str:
    return str(uuid.uuid4())


def sequence_number(position: int) -> str:
    return str(10**19 + position)


@dataclass(eq=False, slots=True)
class Message:
    """A message as a queue or a topic's history keeps it."""

    id: str
    body: str
    attributes: Mapping[str, Attribute]
    sent_at: float
    group: str | None = None
    dedup_id: str | None = None
    trace_header: str | None = None
    sequence_number: str | None = None
    dead_letter_source: str | None = None
    receive_count: int = 0
    first_received_at: float | None = None
    # These three belong to the queue that holds the message now.
    position: int = 0
    received_at: float | None = None
    revision: int = 0  # counts receives and visibility changes

    def describe(self, system_names: Sequence[str] = ALL, names: Sequence[str] = ALL) -> Json:
        """An entry of ReceiveMessage's answer, without its handle, with the attributes named."""
        entry: Json = {"MessageId": self.id, "MD5OfBody": md5_of(self.body), "Body": self.body}
        system = {
            name: value
            for name, value in self._system_attributes().items()
            if value is not None and ("All" in system_names or name in system_names)
        }
        if system:
            entry["Attributes"] = system
        chosen = {name: a for name, a in self.attributes.items() if _is_asked_for(name, names)}
        if chosen:
            entry["MD5OfMessageAttributes"] = md5_of_attributes(chosen)
            entry["MessageAttributes"] = {
                name: {
                    "DataType": a.data_type,
                    "BinaryValue" if a.kind == "Binary" else "StringValue": a.text,
                }
                for name, a in chosen.items()
            }
        return entry

    def _system_attributes(self) -> dict[str, str | None]:
        first = self.first_received_at
        return {
            "SenderId": ACCOUNT_ID,
            "SentTimestamp": _milliseconds(self.sent_at),
            "ApproximateReceiveCount": str(self.receive_count),
            "ApproximateFirstReceiveTimestamp": None if first is None else _milliseconds(first),
            "MessageGroupId": self.group,
            "MessageDeduplicationId": self.dedup_id,
            "SequenceNumber": self.sequence_number,
            "AWSTraceHeader": self.trace_header,
            "DeadLetterQueueSourceArn": self.dead_letter_source,
        }


def _milliseconds(seconds: float) -> str:
    return str(round(seconds * 1000))


def _is_asked_for(name: str, patterns: Sequence[str]) -> bool:
    return any(
        pattern in ("All", "*", name) or (pattern.endswith(".*") and name.startswith(pattern[:-2]))
        for pattern in patterns
    )
