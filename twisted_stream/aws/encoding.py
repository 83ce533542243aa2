"""Bodies and attributes as SQS and SNS carry them."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal

import msgspec

from twisted_stream.aws.limits import is_allowed_text

Attributes = dict[str, dict[str, str]]
"""``MessageAttributes``, in the shape of SQS's JSON."""

ENCODING = "ruststream-payload-encoding"
BASE64 = "base64"
ENVELOPE = "ruststream-sns-envelope"
"""A copy is sent unwrapped, so this attribute keeps, as JSON, what its envelope said."""
_SIGN = '"TopicArn"'
_REACH = 4096
_EMPTY = "="
"""SQS takes no empty body, so that is sent as padding alone, as in SASL."""


class _EnvelopeAttribute(msgspec.Struct):
    Type: str
    Value: str


class _Envelope(msgspec.Struct):
    """What SNS wraps a message in, where delivery is not raw."""

    Type: Literal["Notification"]
    MessageId: str
    TopicArn: Annotated[str, msgspec.Meta(pattern=r"^arn:[\w-]+:sns:")]
    Message: str
    Timestamp: str
    UnsubscribeURL: str
    Subject: str | None = None
    MessageAttributes: dict[str, _EnvelopeAttribute] = {}


class _Notice(msgspec.Struct):
    """What SNS sends of its own accord, when a subscription begins or ends."""

    Type: Literal["SubscriptionConfirmation", "UnsubscribeConfirmation"]
    TopicArn: Annotated[str, msgspec.Meta(pattern=r"^arn:[\w-]+:sns:")]
    SubscribeURL: str


class Wrapping(msgspec.Struct, omit_defaults=True):
    """What an envelope says of its message."""

    TopicArn: str
    SnsMessageId: str
    Subject: str | None = None


_read_envelope = msgspec.json.Decoder(_Envelope).decode


def write_body(body: bytes) -> tuple[str, bool]:
    """The text to send, and whether it must be marked as base64."""
    try:
        text = body.decode()
    except UnicodeDecodeError:
        text = ""
    if text and is_allowed_text(text):
        return text, False
    return b64encode(body).decode() or _EMPTY, True


def read_entry(body: str, attributes: Attributes | None) -> tuple[bytes, Attributes | None]:
    """A received message's payload and attributes, out of SNS's envelope and out of base64."""
    # SNS puts the attributes inside its envelope, so a message that has its own is no envelope.
    if not attributes and _may_be_envelope(body):
        body, attributes = _unwrap(body)
    if attributes and ENCODING in attributes and attributes[ENCODING].get("StringValue") == BASE64:
        try:
            payload = b"" if body == _EMPTY else b64decode(body, validate=True)
        except ValueError:
            return body.encode(), attributes
        return payload, {name: value for name, value in attributes.items() if name != ENCODING}
    return body.encode(), attributes


def _may_be_envelope(body: str) -> bool:
    # All else in an envelope is short, so a long body need only be searched at its ends.
    return _SIGN in body[:_REACH] or (len(body) > _REACH and _SIGN in body[-_REACH:])


def _unwrap(body: str) -> tuple[str, Attributes | None]:
    try:
        envelope = _read_envelope(body)
    except (msgspec.DecodeError, RecursionError):
        return body, None
    attributes = {
        name: {
            "DataType": attribute.Type,
            "BinaryValue"
            if attribute.Type.startswith("Binary")
            else "StringValue": attribute.Value,
        }
        for name, attribute in envelope.MessageAttributes.items()
    }
    wrapping = Wrapping(envelope.TopicArn, envelope.MessageId, envelope.Subject)
    text = msgspec.json.encode(wrapping).decode()
    return envelope.Message, attributes | {ENVELOPE: {"DataType": "String", "StringValue": text}}


def read_wrapping(attributes: Attributes | None) -> dict[str, str]:
    try:
        text = (attributes or {})[ENVELOPE]["StringValue"]
        return dict(msgspec.to_builtins(msgspec.json.decode(text, type=Wrapping)))
    except (KeyError, msgspec.DecodeError, RecursionError):
        return {}


def describe_notice(body: bytes) -> str | None:
    """Why this is no payload, if it is SNS's own. The token in it is a secret."""
    if len(body) > _REACH or b'"SubscribeURL"' not in body:
        return None
    try:
        notice = msgspec.json.decode(body, type=_Notice)
    except (msgspec.DecodeError, RecursionError):
        return None
    return f"it is SNS's {notice.Type} for {notice.TopicArn[:300]}, not a published message"


def read_headers(attributes: Attributes | None) -> dict[str, Any]:
    """Attributes, as ``read_entry`` returns them, as ``str``, ``bytes`` and numbers."""
    return {name: read_value(it) for name, it in (attributes or {}).items() if name != ENVELOPE}


def read_value(attribute: Mapping[str, str]) -> Any:
    """A value that is not what its type says, as in a forged envelope, stays text."""
    data_type = attribute.get("DataType", "")
    binary = data_type.startswith("Binary")
    text = attribute.get("BinaryValue" if binary else "StringValue") or ""
    try:
        if binary:
            return b64decode(text, validate=True)
        return _read_number(text) if data_type.startswith("Number") else text
    except (ValueError, InvalidOperation):
        return text


def _read_number(text: str) -> int | float | Decimal | str:
    if text.lstrip("+-").isdecimal():
        return int(text)
    exact = Decimal(text)
    if not exact.is_finite():
        return text
    return float(exact) if Decimal(repr(float(exact))) == exact else exact
