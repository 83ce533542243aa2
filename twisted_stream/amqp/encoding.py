"""Reading a message from AMQP's sections, by the wire conventions."""

import re
import threading
from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import proton

from twisted_stream.amqp import decimals, dialects, sections
from twisted_stream.amqp.native import Envelope
from twisted_stream.headers import (
    CONTENT_ENCODING,
    CONTENT_TYPE,
    CORRELATION_ID,
    MESSAGE_ID,
    PARTITION_KEY,
    REPLY_TO,
)
from twisted_stream.message import Headers, Message

HEADER_TYPES = (str, bytes, int, float, Decimal, UUID, type(None))
FIRST_ADDRESS = "x-opt-first-address"
"""On a copy, the annotation that keeps the address which its original was published to."""
REPLY_KIND = "x-opt-jms-reply-to"
"""The annotation that tells what ``reply-to`` names."""
JMS_QUEUE, JMS_TEMPORARY_QUEUE, JMS_TEMPORARY_TOPIC = 0, 2, 3

_IDENTITY = (MESSAGE_ID, CORRELATION_ID, CONTENT_TYPE, REPLY_TO, PARTITION_KEY, CONTENT_ENCODING)
# A quick test with no false negatives: "x-", unless it begins a broker's name of that very length.
_find_x_header = re.compile(
    "x-(?!opt-{})".format(
        "".join(
            rf"|(?<=\x{len(it):02x}x-){re.escape(it[2:])}" for it in sorted(dialects.NOT_HEADERS)
        )
    ).encode()
).search


class _Scratch(threading.local):
    """A C message for each thread, since a handler's thread may read headers."""

    def __init__(self) -> None:
        self.envelope = Envelope()


_scratch = _Scratch()


class AmqpMessage(Message):
    """Decodes what surrounds its body only when asked."""

    cut_off = b""
    """The end of the message, where ``encoded`` lacks it so that a large body is held once."""

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.body_at, self.body = sections.split(encoded)

    @property
    def sent_at(self) -> float | None:
        return self.envelope().message.creation_time or None

    @property
    def expires_at(self) -> float | None:
        return self.envelope().message.expiry_time or None

    @property
    def metadata(self) -> Mapping[str, Any]:
        envelope = self.envelope()
        fields, annotations = envelope.message, envelope.annotations()
        address = first_address(envelope, annotations)
        annotations |= {name: address for name in dialects.ADDRESSES if name in annotations}
        plain = ("durable", "priority", "ttl", "first_acquirer", "delivery_count")
        return {
            **{name: getattr(fields, name) for name in plain},
            "subject": envelope.subject() or _first_text(annotations, dialects.SUBJECTS),
            "address": address,
            "group_id": envelope.identity()[4],
            "group_sequence": fields.group_sequence or None,
            "annotations": annotations,
            "controls": {
                name: _plain(value)
                for name, value in envelope.properties().items()
                if name in dialects.SHED_PROPERTIES
            },
        }

    def envelope(self) -> Envelope:
        """Valid until this thread's next call, for any message."""
        envelope = _scratch.envelope
        envelope.decode(self.encoded, max(0, self.body_at))
        return envelope

    def mentions(self, name: bytes) -> bool:
        """A quick test, with no false negatives, for a header or an annotation."""
        return self.encoded.find(name, 0, max(0, self.body_at)) >= 0

    def annotation(self, name: str) -> Any:
        return self.envelope().annotations().get(name) if self.mentions(name.encode()) else None

    def header(self, name: str) -> Any:
        if self._headers is not None:
            return self._headers.get(name)
        if self.mentions(name.encode()):
            return self.headers.get(name)
        if name == CONTENT_ENCODING:
            return self.envelope().content_encoding()
        return self.headers.get(name) if name in _IDENTITY else None

    def _read_headers(self) -> Headers:
        envelope = self.envelope()
        headers = envelope.properties()
        for name, value in tuple(headers.items()):
            if name in dialects.SHED_PROPERTIES:
                del headers[name]
            elif type(value) is not str:
                headers[name] = _plain(value)
        if _find_x_header(self.encoded, 0, self.body_at):
            for name, value in envelope.annotations().items():
                if is_header(name, value):
                    headers.setdefault(str(name), _plain(value))
        # RabbitMQ makes the group-id from AMQP 0-9-1's app_id, which names a program, not a key.
        key = headers.get(PARTITION_KEY)
        for name, value in zip(_IDENTITY, envelope.identity(), strict=True):
            if value is not None:
                headers[name] = value
        if key is not None:
            headers[PARTITION_KEY] = key
        return headers


def is_header(annotation: Any, value: Any) -> bool:
    """RabbitMQ turns an AMQP 0-9-1 header into an annotation if its name begins with "x-"."""
    return (
        isinstance(annotation, str)
        and annotation.startswith("x-")
        and not (annotation in dialects.NOT_HEADERS or annotation.startswith(dialects.RESERVED))
        and isinstance(value, HEADER_TYPES)
    )


def first_address(envelope: Envelope, annotations: Mapping[Any, Any]) -> str | None:
    """Where the message was published, whatever copies have been made since."""
    return _first_text(annotations, (FIRST_ADDRESS, *dialects.ADDRESSES)) or envelope.address()


def _first_text(annotations: Mapping[Any, Any], names: tuple[str, ...]) -> str | None:
    return next((annotations[name] for name in names if type(annotations.get(name)) is str), None)


def _plain(value: Any) -> Any:
    # Proton's own class would print as "int32(7)".
    if type(value) is proton.int32:
        return int(value)
    return decimals.read(value) if type(value) in decimals.FORMATS else value
