"""Turns an outgoing message into a batch entry, refusing here what AWS would refuse there."""

import math
import os
import re
from base64 import b64encode
from collections.abc import Collection
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from typing import Any
from uuid import uuid4

import msgspec

from twisted_stream.aws import limits
from twisted_stream.aws.address import AwsAddress
from twisted_stream.aws.encoding import (
    BASE64,
    ENCODING,
    ENVELOPE,
    Attributes,
    read_value,
    write_body,
)
from twisted_stream.aws.pointers import read_pointer
from twisted_stream.codecs import BINARY
from twisted_stream.errors import USE_THE_OUTBOX, Refused
from twisted_stream.headers import (
    CONTENT_TYPE,
    CRASHES,
    DUE,
    MESSAGE_ID,
    PARTITION_KEY,
    RETRY_COUNT,
)
from twisted_stream.interfaces import Outgoing
from twisted_stream.message import Message
from twisted_stream.plumbing.logs import printable

GROUP_ID = "MessageGroupId"
DEDUP_ID = "MessageDeduplicationId"

_Sized = tuple[dict[str, str], int]
"""An attribute, and the bytes that it counts for, with its name."""

_YIELD_IN_A_COPY = (PARTITION_KEY, CONTENT_TYPE, MESSAGE_ID)  # the last goes first
_IN_A_STAND_IN = frozenset({RETRY_COUNT, DUE, CRASHES})
"""These mark a copy that takes its original's place, and so must be whole or not be made."""
_ID_BYTES = 16
_ID_SIZE = len(MESSAGE_ID) + len("String") + 2 * _ID_BYTES
_ID_RULE = "1 to 128 ASCII letters, digits and punctuation marks"
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


class TooLarge(Refused):
    """The message is over its destination's limit."""


def write_entry(
    message: Outgoing, destination: AwsAddress, room: int, limit: int, in_base64: bool = False
) -> tuple[dict[str, Any], int]:
    """The entry's fields and its size, or ``Refused``.

    Optional headers go in as far as ``room`` bytes; the message itself may take up ``limit``.
    ``in_base64`` says that the body points to an object which is.
    """
    body, encoded = write_body(message.body)
    fields: dict[str, Any] = {"Message" if destination.is_topic else "MessageBody": body}
    if not (
        encoded
        or message.headers
        or message.optional_headers
        or message.key is not None
        or message.dedup_id is not None
        or message.delay
        or message.sets_delay
        or message.origin is not None
        or message.content_type is None
        or destination.fifo
    ):
        # Most messages are a body and its type, and need none of the weighing below.
        attribute, size = _content_type(message.content_type)
        if (size := size + _ID_SIZE + len(message.body)) <= room:
            fields["MessageAttributes"] = {
                CONTENT_TYPE: attribute,
                MESSAGE_ID: {"DataType": "String", "StringValue": _new_id()},
            }
            return fields, size
    required = dict(message.headers) if message.headers else {}
    optional = dict(message.optional_headers) if message.optional_headers else {}
    if message.content_type is not None:
        optional.setdefault(CONTENT_TYPE, message.content_type)
    if message.origin is None and MESSAGE_ID not in optional:
        optional[MESSAGE_ID] = _new_id()
    is_stand_in = message.origin is not None and not _IN_A_STAND_IN.isdisjoint(required)
    if message.delay:
        fields["DelaySeconds"] = _delay(message.delay, destination)
    elif (message.sets_delay or is_stand_in) and not (destination.is_topic or destination.fifo):
        fields["DelaySeconds"] = 0  # in place of the queue's own
    if destination.fifo:
        key = required.pop(PARTITION_KEY, None)
        _add_fifo_ids(fields, message, key if message.key is None else message.key)
    elif message.dedup_id is not None:
        raise Refused('dedup_id needs a FIFO destination, whose name ends in ".fifo"')
    elif message.key is not None:
        required[PARTITION_KEY] = message.key
        fields[GROUP_ID] = _as_fifo_id(message.key)  # for fair queues

    if message.origin is not None:
        _keep_system_attributes(fields, message.origin, destination)
        if wrapping := (getattr(message.origin, "attributes", None) or {}).get(ENVELOPE):
            (required if is_stand_in else optional)[ENVELOPE] = read_value(wrapping)
        yielding = () if is_stand_in else _YIELD_IN_A_COPY
        kept = {name: required.pop(name) for name in yielding if name in required}
        optional = kept | {name: value for name, value in optional.items() if name not in kept}
        attributes, size = _copied(required, message)
    elif ENCODING in required:
        raise Refused(f"the header {ENCODING!r} is reserved; publish bytes, and it is set for you")
    else:
        attributes, size = {}, 0
        for name, value in required.items():
            attributes[name], cost = _attribute(name, value)
            size += cost
    if encoded or in_base64:
        attributes[ENCODING], cost = _attribute(ENCODING, BASE64)
        size += cost
    size += len(body) if encoded else len(message.body)
    _check_count(attributes)
    if size > limit:
        raise TooLarge(
            f"the message takes {size} bytes with its headers{', in base64' if encoded else ''}, "
            f"and the limit is {limit}"
        )

    for name, value in optional.items():
        if name not in attributes and len(attributes) < limits.MAX_ATTRIBUTES:
            if name == CONTENT_TYPE and message.origin is None and isinstance(value, str):
                attribute, cost = _content_type(value)
            else:
                attribute, cost = _lenient(name, value, message.origin)
            if size + cost <= room:
                attributes[name] = attribute
                size += cost
    if attributes:
        fields["MessageAttributes"] = attributes
    return fields, size


def _new_id() -> str:
    """SQS's own id differs if a send is repeated. The system's randomness is safe across a fork."""
    return os.urandom(_ID_BYTES).hex()


def _check_count(headers: Collection[object]) -> None:
    if len(headers) > limits.MAX_ATTRIBUTES:
        extra = ", ".join(map(str, list(headers)[limits.MAX_ATTRIBUTES :]))
        raise Refused(
            f"{len(headers)} headers are more than the {limits.MAX_ATTRIBUTES} that SQS carries; "
            f"no room for {printable(extra[:300])}"
        )


def _delay(delay: float, destination: AwsAddress) -> int:
    if destination.is_topic:
        raise Refused(f"SNS cannot delay a message; {USE_THE_OUTBOX}")
    if destination.fifo:
        raise Refused(f"a FIFO queue cannot delay one message; {USE_THE_OUTBOX}")
    if delay > limits.MAX_DELAY:
        raise Refused(
            f"delay={delay:g} is more than SQS's {limits.MAX_DELAY} seconds; {USE_THE_OUTBOX}"
        )
    return math.ceil(delay)


def _keep_system_attributes(
    fields: dict[str, Any], origin: Message, destination: AwsAddress
) -> None:
    # Another broker's metadata is its senders' own, and could be anything.
    metadata = origin.metadata if hasattr(origin, "attributes") else {}
    if (group := metadata.get(GROUP_ID)) and not destination.fifo:
        fields[GROUP_ID] = group
    if (trace := metadata.get("AWSTraceHeader")) and not destination.is_topic:
        attribute = {"DataType": "String", "StringValue": trace}
        fields["MessageSystemAttributes"] = {"AWSTraceHeader": attribute}


def _add_fifo_ids(fields: dict[str, Any], message: Outgoing, key: object) -> None:
    origin = message.origin
    if origin is not None:
        key = _as_fifo_id(str(key or origin.id or uuid4().hex))
    elif key is None:
        raise Refused("a FIFO destination needs key=, the group that the message is ordered in")
    for field, option, value in ((GROUP_ID, "key", key), (DEDUP_ID, "dedup_id", message.dedup_id)):
        if value is not None:
            if not (isinstance(value, str) and limits.is_fifo_id(value)):
                raise Refused(f"{option}={value!r:.140} must be {_ID_RULE}, with no space")
            fields[field] = str.__str__(value)
    if message.dedup_id is None:
        if message.default_dedup_id is not None:
            fields[DEDUP_ID] = _as_fifo_id(message.default_dedup_id)
        elif origin is not None:
            # Two originals with one body are two messages, whatever the destination thinks.
            fields[DEDUP_ID] = uuid4().hex


def _as_fifo_id(text: str) -> str:
    if limits.is_fifo_id(text):
        return text
    return sha256(text.encode(errors="surrogatepass")).hexdigest()


def _copied(headers: dict[str, Any], message: Outgoing) -> tuple[Attributes, int]:
    """A copy's headers come from another broker's rules, so they are made to fit these."""
    _check_count(headers)
    attributes: Attributes = {}
    size = 0
    for original, value in headers.items():
        name = str.__str__(original) if isinstance(original, str) else str(original)
        # Only from SQS, or beside a pointer, does the marker describe the payload as it stands.
        foreign_marker = name == ENCODING and not (
            hasattr(message.origin, "attributes") or read_pointer(message.body, headers)
        )
        if foreign_marker or not limits.is_attribute_name(name):
            name = _NOT_IN_A_NAME.sub("_", name)[:250]
            while not name or name in headers or name in attributes:
                name += "_"
        attributes[name], cost = _lenient(name, value, message.origin)
        size += cost
    return attributes, size


def _lenient(name: str, value: object, origin: Message | None) -> _Sized:
    """An attribute for any value: as it was received if it was, else typed, else as JSON."""
    if origin is not None:
        received = (getattr(origin, "attributes", None) or {}).get(name)
        if received is not None and read_value(received) == value:
            field = "BinaryValue" if isinstance(value, bytes) else "StringValue"
            data_type, text = received.get("DataType", ""), received.get(field)
            # What came out of an envelope has not been checked by SQS.
            if text and _is_sound(data_type, text, value):
                content = value if isinstance(value, bytes) else text
                size = limits.message_size("", [(name, data_type, content)])
                return {"DataType": data_type, field: text}, size
    try:
        return _attribute(name, value)
    except Refused:
        return _attribute(name, _spelled_out(value))


def _is_sound(data_type: str, text: str, value: object) -> bool:
    kind = "Binary" if isinstance(value, bytes) else "String" if value == text else "Number"
    return data_type.partition(".")[0] == kind and limits.is_allowed_text(data_type + text)


def _spelled_out(value: object) -> str | bytes:
    if value is None or isinstance(value, list | tuple | dict):
        try:
            text = msgspec.json.encode(value, enc_hook=str).decode()
        except (TypeError, ValueError):
            text = str(value)
    else:
        text = "" if isinstance(value, bytes) else str(value)
    # SQS takes no empty value, and some characters only as binary.
    return (text or '""') if limits.is_allowed_text(text) else text.encode(errors="surrogatepass")


def _attribute(name: str, value: object) -> _Sized:
    if not (isinstance(name, str) and _is_attribute_name(name)):
        raise Refused(
            f'the header name {name!r:.270} must be up to 256 letters, digits, "_", "-" and inner '
            'dots, and not start with "AWS." or "Amazon."'
        )
    if isinstance(value, str):
        data_type, text = "String", str.__str__(value)
        if not limits.is_allowed_text(text):
            raise Refused(f"the header {name!r} has a character that SQS forbids; give it as bytes")
    elif isinstance(value, bool):
        data_type, text = "String", "true" if value else "false"
    elif isinstance(value, int | float | Decimal):
        data_type, text = "Number", _number(name, value)
    elif isinstance(value, BINARY):
        data_type, text = "Binary", b64encode(value).decode()
    else:
        kind = type(value).__name__
        raise Refused(f"the header {name!r} is of type {kind}; give a str, bytes or a number")
    if not text:
        raise Refused(f"the header {name!r} is empty, which SQS forbids; leave it out")
    size = len(name) + len(data_type)
    if isinstance(value, BINARY):
        return {"DataType": data_type, "BinaryValue": text}, size + len(bytes(value))
    return {"DataType": data_type, "StringValue": text}, size + limits.byte_length(text)


_is_attribute_name = lru_cache(256)(limits.is_attribute_name)


@lru_cache(16)
def _content_type(value: str) -> _Sized:
    """Cached, since nearly every message has one, and of few kinds."""
    return _lenient(CONTENT_TYPE, value, None)


def _number(name: str, value: int | float | Decimal) -> str:
    number = Decimal(repr(float(value))) if isinstance(value, float) else Decimal(value)
    digits = bytes(number.as_tuple().digits).strip(b"\0")
    if not number.is_finite() or len(digits) > 38 or not -128 <= number.adjusted() <= 125:
        raise Refused(
            f"the header {name!r} is not a number that SQS carries: "
            "up to 38 digits, from 1e-128 to 1e126 in size"
        )
    return str(number)
