"""Writing a message, or a copy of one, as AMQP's sections."""

from collections.abc import Callable, Iterator
from copy import copy
from decimal import Decimal
from random import Random
from typing import Any, Self
from uuid import UUID

import proton

from twisted_stream.amqp import dialects, sections
from twisted_stream.amqp.dialects.generic import Annotations, Dialect, Traits
from twisted_stream.amqp.encoding import (
    FIRST_ADDRESS,
    HEADER_TYPES,
    JMS_TEMPORARY_QUEUE,
    REPLY_KIND,
    AmqpMessage,
    first_address,
    is_header,
)
from twisted_stream.amqp.native import Envelope
from twisted_stream.errors import Refused
from twisted_stream.headers import (
    CONTENT_ENCODING,
    CONTENT_TYPE,
    CORRELATION_ID,
    KIT_PREFIX,
    MESSAGE_ID,
    PARTITION_KEY,
    REPLY_TO,
    RETRY_COUNT,
)
from twisted_stream.interfaces import Outgoing
from twisted_stream.plumbing.ids import Ids

_TEXT_FIELDS = (
    (CONTENT_TYPE, "content_type"),
    (CONTENT_ENCODING, "content_encoding"),
    (REPLY_TO, "reply_to"),
    (PARTITION_KEY, "group_id"),
)
_MAX_TEMPLATES = 256
_LONGEST_TTL = (2**32 - 1) / 1000


class TemporaryQueue(str):
    """A ``reply-to`` that a JMS responder is to see as a temporary queue."""


class Encoder:
    """Encodes durable messages, each with an id and a creation time, as the broker likes them."""

    def __init__(
        self, reactor: Any, random: Random, traits: Callable[[], Traits] = lambda: Dialect.traits
    ) -> None:
        self._now = reactor.seconds
        self._traits = traits
        self._ids = Ids(random)
        self._envelope = Envelope()
        self._topic: str | None = None
        self._templates: dict[object, tuple[bytes, ...]] = {}

    def for_topic(self, name: str) -> Self:
        """One whose messages name the topic, which Artemis does not tell a wildcard's reader."""
        encoder = copy(self)
        encoder._topic, encoder._templates = name, {}
        return encoder

    def encode(
        self, message: Outgoing, delay: Annotations | None = None, lean: bool = False
    ) -> bytes:
        """Raises ``Refused`` for what AMQP cannot carry. A ``lean`` copy notes no address."""
        origin, headers, key = message.origin, message.headers, message.key
        if origin is not None and not (isinstance(origin, AmqpMessage) and origin.body_at >= 0):
            origin = None
        if origin is not None:
            frame, body = origin.encoded[origin.body_at :], origin.cut_off
        else:
            is_string, body = message.text and self._traits().sends_strings, message.body
            frame = sections.frame(sections.STRING if is_string else sections.BINARY, len(body))
        try:
            if (
                origin
                or (headers and not _is_only_an_id(headers))
                or message.optional_headers
                or (key and not _is_short_text(key))
                or message.dedup_id
                or message.priority is not None
                or message.ttl
                or message.subject
                or delay
            ):
                return b"".join((self._envelope_for(message, origin, delay, lean), frame, body))
            shape: object
            if headers or key:
                own_id = headers[MESSAGE_ID].encode() if headers else next(self._ids.source)
                group = key.encode() if key else b""
                shape = (message.content_type, len(own_id), len(group))
            else:
                own_id, group, shape = next(self._ids.source), b"", message.content_type
            if (template := self._templates.get(shape)) is None:
                template = self._template(message.content_type, len(own_id), len(group))
                self._templates[shape] = template
        except (ValueError, TypeError, OverflowError, KeyError, proton.ProtonException) as error:
            raise Refused(f"a header cannot be sent over AMQP: {error}") from None
        to_id, to_time, to_key, rest = template
        now = int(self._now() * 1000).to_bytes(8)
        return b"".join((to_id, own_id, to_time, now, to_key, group, rest, frame, body))

    def smaller(self, message: Outgoing, delay: Annotations | None) -> Iterator[bytes]:
        """Ever smaller forms of a message that is too large, each with less of what we add."""
        message.optional_headers = None
        yield (encoded := self.encode(message, delay, lean=True))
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

    def _template(self, content_type: str | None, id_size: int, key_size: int) -> tuple[bytes, ...]:
        """Proton's encoding of a plain envelope, cut where the id, the time and the key go."""
        moment = 0x0102030405
        envelope = self._begin(None)
        envelope.message.id = "?" * id_size
        envelope.message.address = self._topic
        envelope.message.content_type = content_type
        envelope.message.creation_time = moment
        envelope.message.group_id = "?" * key_size or None
        to_id, rest = _cut(envelope.encode().partition, id_size)
        to_time, _, rest = rest.partition((moment * 1000).to_bytes(8))
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        return (to_id, to_time, *(_cut(rest.rpartition, key_size) if key_size else (rest, b"")))

    def _begin(self, origin: AmqpMessage | None) -> Envelope:
        envelope = self._envelope
        envelope.decode(*((origin.encoded, origin.body_at) if origin else (b"", 0)))
        envelope.message.durable = True
        return envelope

    def _envelope_for(
        self, message: Outgoing, origin: AmqpMessage | None, delay: Annotations | None, lean: bool
    ) -> bytes:
        envelope = self._begin(origin)
        fields = envelope.message
        headers = {**(message.optional_headers or {}), **(message.headers or {})}
        if message.content_type:
            headers.setdefault(CONTENT_TYPE, message.content_type)
        if message.key:
            headers.setdefault(PARTITION_KEY, message.key)

        given_id = headers.pop(MESSAGE_ID, None)
        if given_id is not None:
            fields.id = _identifier(given_id)
        elif origin is None:
            fields.id = next(self._ids.source).decode()
        if (correlation_id := headers.pop(CORRELATION_ID, None)) is not None:
            fields.correlation_id = _identifier(correlation_id)
        if origin is None:
            annotations = self._fill(message, headers, is_delayed=delay is not None)
            priority = message.priority
        else:
            annotations = _make_a_copy(envelope, origin, headers)
            if lean:
                annotations.pop(proton.symbol(FIRST_ADDRESS), None)
            priority = sections.priority(origin.encoded) if origin.mentions(b"\x50\x04") else None
        if origin or annotations or delay:
            envelope.set_annotations(annotations | (delay or {}))
        if origin or headers:
            envelope.set_properties(headers)
        encoded = envelope.encode()
        # Proton leaves the default priority out, and RabbitMQ then takes it for the lowest.
        return sections.with_priority(encoded, priority) if priority == 4 else encoded

    def _fill(self, message: Outgoing, headers: dict[str, Any], *, is_delayed: bool) -> Annotations:
        """Set a new message's fields, and leave its application properties in ``headers``."""
        fields, traits = self._envelope.message, self._traits()
        annotations: Annotations = {}
        fields.creation_time = now = self._now()
        if message.origin is not None:
            for name in dialects.SHED_PROPERTIES:
                headers.pop(name, None)
        if self._topic is not None:
            fields.address = self._topic
        if type(headers.get(REPLY_TO)) is TemporaryQueue:
            annotations[proton.symbol(REPLY_KIND)] = proton.byte(JMS_TEMPORARY_QUEUE)
        for name, field in _TEXT_FIELDS:
            value = headers.get(name)
            if _is_text(value):
                setattr(fields, field, headers.pop(name))
            elif value is not None and message.origin is None:
                # In a copy it stays an ordinary header: a copy that failed would never leave.
                raise TypeError(f"{name} must be text, with no NUL in it")
        for name, value in headers.items():
            if type(value) is not str:
                headers[name] = _header_value(name, value, traits)
        if message.dedup_id is not None:
            if not traits.dedup_property:
                raise Refused(f"dedup_id cannot be honoured: {traits.title} does not deduplicate")
            headers[traits.dedup_property] = message.dedup_id
        if message.priority is not None:
            fields.priority = message.priority
        if message.subject is not None:
            if not _is_text(message.subject):
                raise Refused("subject must have no NUL in it")
            fields.subject = message.subject
            if traits.subject_annotation:
                if len(message.subject.encode()) > 255:
                    raise Refused(f"subject can have at most 255 bytes on {traits.title}")
                annotations[proton.symbol(traits.subject_annotation)] = message.subject
        if message.ttl is not None:
            if message.ttl > _LONGEST_TTL:
                raise Refused(f"ttl={message.ttl:g} is more than AMQP's 49 days")
            fields.expiry_time = now + message.ttl
            # On RabbitMQ a ttl would cut the delay short.
            if not is_delayed:
                fields.ttl = max(message.ttl, 0.001)
        return annotations


def _make_a_copy(envelope: Envelope, origin: AmqpMessage, headers: dict[str, Any]) -> Annotations:
    """Clear what belonged to the original's journey, and leave the rest as it came.

    Returns the copy's annotations, and leaves its application properties in ``headers``.
    """
    fields, given, properties = envelope.message, envelope.annotations(), envelope.properties()
    annotations = {}
    for name, value in given.items():
        if is_header(name, value) and name not in properties:
            if name in headers and not name.startswith(KIT_PREFIX):
                annotations[name] = value
                del headers[name]
        elif not (name in dialects.SHED_ANNOTATIONS or str(name).startswith(dialects.SHED_GROUPS)):
            annotations[name] = value
    if address := first_address(envelope, given):
        annotations[proton.symbol(FIRST_ADDRESS)] = address
    for name, field in _TEXT_FIELDS:
        if _is_text(headers.get(name)) and not (name == PARTITION_KEY and name in properties):
            setattr(fields, field, headers.pop(name))
    read = origin.headers
    headers |= {
        name: typed
        for name, typed in properties.items()
        if name in headers and name in read and headers[name] is read[name]
    }
    fields.delivery_count = 0
    fields.first_acquirer = False
    fields.address = None
    # A broker may check this against the user who publishes the copy.
    envelope.clear_user_id()
    # A ttl would start afresh, and cut a delay short. A dead letter waits for a person.
    expiry = origin.expires_at if RETRY_COUNT in headers else None
    fields.ttl, fields.expiry_time = 0, expiry or 0
    return annotations


def _is_only_an_id(headers: Any) -> bool:
    """Whether they fit a template, as those of a reply or an outbox row do."""
    return len(headers) == 1 and _is_short_text(headers.get(MESSAGE_ID))


def _is_short_text(value: object) -> bool:
    return type(value) is str and 0 < len(value) <= 255 and value.isascii() and "\0" not in value


def _cut(partition: Callable[[bytes], tuple[bytes, ...]], size: int) -> tuple[bytes, bytes]:
    """What stands before and after a short string of ``size`` question marks."""
    head = bytes((0xA1, size))
    before, _, after = partition(head + b"?" * size)
    return before + head, after


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _header_value(name: str, value: Any, traits: Traits) -> Any:
    if not isinstance(value, HEADER_TYPES):
        raise TypeError(f'"{name}" is a {type(value).__name__}; use str, bytes or a number')
    if isinstance(value, Decimal):
        return str(value)
    if not traits.serves_jms or isinstance(value, bool):
        return value
    # A type that JMS lacks stops its consumer, and getIntProperty refuses a long.
    if isinstance(value, UUID | proton.char):
        return str.__str__(value) if isinstance(value, str) else str(value)
    if isinstance(value, int):
        return proton.int32(value) if -(2**31) <= value < 2**31 else int(value)
    return value


def _identifier(value: Any) -> Any:
    if isinstance(value, (bytes, UUID)) or (isinstance(value, int) and 0 <= value < 2**64):
        return value
    return str(value)
