"""Messages to and from AMQP's sections, by the wire conventions."""

import threading
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import count
from random import Random
from typing import Any
from uuid import UUID

import proton

from twisted_stream.amqp import sections
from twisted_stream.amqp.dialects import SHED_ANNOTATIONS, SHED_PROPERTIES
from twisted_stream.amqp.dialects.generic import Annotations
from twisted_stream.amqp.native import Envelope
from twisted_stream.errors import Refused
from twisted_stream.headers import (
    CONTENT_TYPE,
    CORRELATION_ID,
    MESSAGE_ID,
    PARTITION_KEY,
    REPLY_TO,
    RETRY_COUNT,
)
from twisted_stream.interfaces import Delivery, Outgoing
from twisted_stream.message import Headers, Message

_IDENTITY = (MESSAGE_ID, CORRELATION_ID, CONTENT_TYPE, REPLY_TO, PARTITION_KEY)
_TEXT_FIELDS = ((CONTENT_TYPE, "content_type"), (REPLY_TO, "reply_to"), (PARTITION_KEY, "group_id"))
_HEADER_TYPES = (str, bytes, int, float, UUID, type(None))
_ID_DIGITS = 12
_MAX_TEMPLATES = 64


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
    def metadata(self) -> Mapping[str, Any]:
        envelope = self.envelope()
        fields = ("durable", "priority", "ttl", "first_acquirer", "delivery_count")
        return {
            **{name: getattr(envelope.message, name) for name in fields},
            "subject": envelope.subject(),
            "annotations": _tolerantly(envelope.annotations),
        }

    def envelope(self) -> Envelope:
        """Valid until this thread's next call, for any message."""
        envelope = _scratch.envelope
        envelope.decode(self.encoded, max(0, self.body_at))
        return envelope

    def mentions(self, name: bytes) -> bool:
        """A quick test, with no false negatives, for a header or an annotation."""
        return self.encoded.find(name, 0, max(0, self.body_at)) >= 0

    def header(self, name: str) -> Any:
        return self.headers.get(name) if name in _IDENTITY or self.mentions(name.encode()) else None

    def _read_headers(self) -> Headers:
        envelope = self.envelope()
        headers = _tolerantly(envelope.properties)
        try:
            identity = envelope.identity()
        except UnicodeDecodeError:
            return headers
        for name, value in zip(_IDENTITY, identity, strict=True):
            if value is not None:
                headers[name] = value
        return headers


def _tolerantly(read: Any) -> dict[Any, Any]:
    # One malformed section must not keep a message from being handled or dead-lettered.
    try:
        found: dict[Any, Any] = read()
    except Exception:
        return {}
    return found


class Encoder:
    """Encodes durable messages, each with an id and a creation time."""

    def __init__(self, reactor: Any, random: Random) -> None:
        self._now = reactor.seconds
        self._id_prefix = f"{random.getrandbits(80):020x}"
        self._serials = count()
        self._envelope = Envelope()
        self._templates: dict[str | None, tuple[bytes, bytes, bytes]] = {}

    def encode(self, message: Outgoing, delay: Annotations | None = None) -> bytes:
        """Raises ``Refused`` for what AMQP cannot carry."""
        origin = message.origin
        if not (isinstance(origin, AmqpMessage) and origin.body_at >= 0):
            origin = None
        if origin is not None:
            body = origin.encoded[origin.body_at :] + origin.cut_off
        elif message.text:
            body = sections.string_section(message.body)
        else:
            body = sections.data_section(message.body)
        try:
            if origin or message.headers or message.optional_headers or message.key or delay:
                return self._envelope_for(message, origin, delay or {}) + body
            before_id, before_time, rest = self._template(message.content_type)
        except (ValueError, TypeError, OverflowError, KeyError, proton.ProtonException) as error:
            raise Refused(f"a header cannot be sent over AMQP: {error}") from None
        serial = b"%012x" % next(self._serials)
        now = int(self._now() * 1000).to_bytes(8)
        return b"".join((before_id, serial, before_time, now, rest, body))

    def smaller(self, message: Outgoing, delay: Annotations | None) -> Iterator[bytes]:
        """Ever smaller forms of a message that is too large, each with less of what we add."""
        message.optional_headers = None
        yield (encoded := self.encode(message, delay))
        origin = message.origin
        if not (isinstance(origin, AmqpMessage) and origin.body_at >= 0):
            return
        if delay is None and RETRY_COUNT not in (message.headers or ()):
            # The original did fit, and its dead letter has nowhere else to go.
            own = sections.before_body(encoded)
            body = encoded[sum(map(len, own.values())) :]
            given = sections.before_body(origin.encoded[: origin.body_at])
            bare = b"".join(given[code] for code in given if code > sections.ANNOTATIONS) + body
            annotations = own.get(sections.ANNOTATIONS, b"")
            for prefix in (sections.DURABLE + annotations, annotations, sections.DURABLE, b""):
                yield prefix + bare

    def _template(self, content_type: str | None) -> tuple[bytes, bytes, bytes]:
        """Proton's encoding of a plain envelope, cut where the id's serial and the time go."""
        template = self._templates.get(content_type)
        if template is None:
            serial, moment = "?" * _ID_DIGITS, 0x0102030405
            envelope = self._begin(None)
            envelope.message.id = self._id_prefix + serial
            envelope.message.content_type = content_type
            envelope.message.creation_time = moment
            before_id, _, rest = envelope.encode().partition(serial.encode())
            before_time, _, rest = rest.partition((moment * 1000).to_bytes(8))
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            template = self._templates[content_type] = (before_id, before_time, rest)
        return template

    def _begin(self, origin: AmqpMessage | None) -> Envelope:
        envelope = self._envelope
        envelope.decode(*((origin.encoded, origin.body_at) if origin else (b"", 0)))
        envelope.message.durable = True
        return envelope

    def _envelope_for(
        self, message: Outgoing, origin: AmqpMessage | None, annotations: Annotations
    ) -> bytes:
        envelope = self._begin(origin)
        fields = envelope.message
        headers = {**(message.optional_headers or {}), **(message.headers or {})}
        if origin is None:
            fields.creation_time = self._now()
            headers = {name: _header_value(name, value) for name, value in headers.items()}
        else:
            annotations = _shed_routing(envelope, headers) | annotations
            # A ttl would start afresh, and cut a delay short. A dead letter waits for a person.
            is_retry = RETRY_COUNT in headers
            expiry = origin.expires_at if isinstance(origin, Delivery) and is_retry else None
            fields.ttl, fields.expiry_time = 0, expiry or 0
        if origin or annotations:
            envelope.set_annotations(annotations)

        given_id = headers.pop(MESSAGE_ID, None)
        if given_id is not None or origin is None:
            own_id = f"{self._id_prefix}{next(self._serials):012x}"
            fields.id = own_id if given_id is None else _identifier(given_id)
        if (correlation_id := headers.pop(CORRELATION_ID, None)) is not None:
            fields.correlation_id = _identifier(correlation_id)
        if message.content_type:
            headers.setdefault(CONTENT_TYPE, message.content_type)
        if message.key:
            headers.setdefault(PARTITION_KEY, message.key)
        for name, field in _TEXT_FIELDS:
            value = headers.get(name)
            if isinstance(value, str) and "\0" not in value:
                setattr(fields, field, headers.pop(name))
            elif value is not None and message.origin is None:
                # In a copy it stays an ordinary header: a copy that failed would never leave.
                raise TypeError(f"{name} must be text, with no NUL in it")
        if origin or headers:
            envelope.set_properties(headers)
        return envelope.encode()


def _shed_routing(envelope: Envelope, headers: dict[str, Any]) -> Annotations:
    """Clear what belonged to the original's journey. Returns the annotations to keep."""
    fields = envelope.message
    fields.delivery_count = 0
    fields.first_acquirer = False
    fields.address = None
    # A broker may check this against the user who publishes the copy.
    envelope.clear_user_id()
    for name in SHED_PROPERTIES:
        headers.pop(name, None)
    annotations = _tolerantly(envelope.annotations)
    return {k: v for k, v in annotations.items() if not str(k).startswith(SHED_ANNOTATIONS)}


def _header_value(name: str, value: Any) -> Any:
    if isinstance(value, Decimal):
        return str(value)
    if not isinstance(value, _HEADER_TYPES):
        raise TypeError(f'"{name}" is a {type(value).__name__}; use str, bytes or a number')
    return value


def _identifier(value: Any) -> Any:
    if isinstance(value, (bytes, UUID)) or (isinstance(value, int) and 0 <= value < 2**64):
        return value
    return str(value)
