"""A CloudEvent on the wire: binary mode by the AMQP binding, and structured mode as JSON."""

import re
from base64 import b64decode, b64encode
from codecs import BOM_UTF8
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from twisted_stream.errors import DecodeError
from twisted_stream.headers import CONTENT_TYPE

SHOWN = "ce-"
"""Begins the header that shows an attribute to handlers, and that gives one to a publish."""
ON_AMQP = "cloudEvents_"
STRUCTURED = "application/cloudevents+json"
VERSION = "1.0"
REQUIRED = ("specversion", "id", "source", "type")
DATA_TYPE = "datacontenttype"

# The AMQP binding's two spellings, then those of the HTTP and Kafka bindings, which bridges keep.
_PREFIXES = (ON_AMQP, "cloudEvents:", SHOWN, "ce_")
_ANY_FORMAT = re.compile(r"application/cloudevents", re.IGNORECASE)
_JSON_FORMAT = re.compile(r"application/cloudevents\+json\s*(;|$)", re.IGNORECASE)
_JSON = re.compile(r"[^/;]+/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_scalar = msgspec.json.Decoder(str | bool | int | float | None).decode
_text = msgspec.json.Decoder(str).decode


def is_structured(content_type: object) -> bool:
    return isinstance(content_type, str) and bool(_ANY_FORMAT.match(content_type))


def is_json(content_type: object) -> bool:
    return isinstance(content_type, str) and bool(_JSON.match(content_type))


def time_text(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def read_event(body: bytes, headers: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """The data, and the headers with the attributes among them. The mode leaves no trace."""
    attributes, others = {}, {}
    for name, value in headers.items():
        if isinstance(name, str) and name.startswith(_PREFIXES):
            prefix = next(filter(name.startswith, _PREFIXES))
            attributes[name.removeprefix(prefix)] = value
        else:
            others[name] = value
    content_type = others.get(CONTENT_TYPE)
    if is_structured(content_type) and not _JSON_FORMAT.match(str(content_type)):
        raise DecodeError(f"of the formats of CloudEvents, only {STRUCTURED} is read")
    # Few who write to SQS label the body, so no sign of either mode means structured.
    if is_structured(content_type) or "specversion" not in attributes:
        body, attributes = _read_structured(body)
        others.pop(CONTENT_TYPE, None)
    if data_type := attributes.pop(DATA_TYPE, None):
        others[CONTENT_TYPE] = data_type
    _check(attributes)
    if isinstance(milliseconds := attributes.get("time"), int):
        attributes["time"] = time_text(_EPOCH + timedelta(milliseconds=milliseconds))
    return body, others | {SHOWN + name: it for name, it in attributes.items() if it is not None}


def write_structured(attributes: Mapping[str, Any], data: bytes, is_text: bool) -> bytes:
    """``attributes`` include the data's type."""
    if is_json(attributes[DATA_TYPE]):
        carried: dict[str, Any] = {"data": msgspec.json.decode(data, type=msgspec.Raw)}
    elif is_text:
        carried = {"data": data.decode()}
    else:
        carried = {"data_base64": b64encode(data).decode()}
    return msgspec.json.encode({**attributes, **carried})


def _read_structured(body: bytes) -> tuple[bytes, dict[str, Any]]:
    try:
        members = _members(body.removeprefix(BOM_UTF8))
    except msgspec.DecodeError:
        members = {}
    if "specversion" not in members:
        raise DecodeError("it is no CloudEvent: neither a header nor a JSON body has specversion")
    data, encoded = bytes(members.pop("data", b"null")), members.pop("data_base64", b"null")
    try:
        attributes = {name: _scalar(value) for name, value in members.items()}
    except msgspec.ValidationError:
        raise DecodeError("an attribute of the CloudEvent is no text, number or boolean") from None
    if bytes(encoded) != b"null":
        try:
            return b64decode(_text(encoded), validate=True), attributes
        except (ValueError, msgspec.ValidationError):
            raise DecodeError("the CloudEvent's data_base64 is not base64") from None
    # The SDKs write text with no type as a string here, and bare in binary mode.
    if data.startswith(b'"') and not is_json(attributes.get(DATA_TYPE)):
        return _text(data).encode(), attributes
    return b"" if data == b"null" else data, attributes


def _check(attributes: Mapping[str, Any]) -> None:
    for name in REQUIRED:
        if not (isinstance(value := attributes.get(name), str) and value):
            raise DecodeError(f"the CloudEvent's {name} is missing, or is not text")
    if attributes["specversion"] != VERSION:
        raise DecodeError(f"the CloudEvent's specversion is not {VERSION}")
