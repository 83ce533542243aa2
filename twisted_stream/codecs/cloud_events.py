"""The codec whose payloads are the data of CloudEvents."""

import builtins
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from uuid import UUID, uuid4

import msgspec
from zope.interface import implementer

from twisted_stream.codecs import event_modes as modes
from twisted_stream.codecs.formats import JSON, Format
from twisted_stream.codecs.interface import (
    Codec,
    ICodec,
    content_type_of,
    encode,
    is_codec,
    is_envelope,
)
from twisted_stream.codecs.payload_types import Decoder
from twisted_stream.errors import ConfigError, EncodeError
from twisted_stream.headers import CONTENT_ENCODING, CONTENT_TYPE, MESSAGE_ID
from twisted_stream.interfaces import Address, Outgoing
from twisted_stream.message import Message

_NAME = re.compile(r"(?!data$)[a-z0-9]+")
_ONLY_TEXT = frozenset({*modes.REQUIRED, modes.DATA_TYPE, "dataschema", "subject", "time"})


@implementer(ICodec)
class CloudEvents:
    """CloudEvents 1.0. Attributes are ``ce-`` headers, and ``data`` is the payload's codec.

    A published event needs a ``source``, and a ``type``: one for all, or one for each class of
    payload. The headers ``ce-source`` and ``ce-type`` take their place.
    """

    def __init__(
        self,
        *,
        source: str | None = None,
        type: str | Mapping[type, str] | None = None,
        data: Codec = JSON,
    ) -> None:
        self._types = dict(type) if isinstance(type, Mapping) else {}
        self._type = None if isinstance(type, Mapping) else type
        if not (source is None or _is_text(source)):
            raise ConfigError('CloudEvents: source must name the publisher, as "urn:shop" does')
        if not (self._type is None or _is_text(self._type)) or not all(
            isinstance(cls, builtins.type) and _is_text(name) for cls, name in self._types.items()
        ):
            raise ConfigError('CloudEvents: type must be a name, or like {Order: "shop.placed"}')
        if not is_codec(data) or is_envelope(data):
            raise ConfigError("CloudEvents: data must be a plain codec, such as MessagePack()")
        self.source = source
        self.data = data
        self.content_type = data.content_type
        self.text = getattr(data, "text", False)

    def type_of(self, cls: Any) -> str | None:
        """The type that a payload of this class is published with, if it has one."""
        return self._types.get(cls, self._type)

    def encode(self, payload: Any) -> bytes:
        return encode(self.data, payload)[0]

    def decoder(self, payload_type: Any) -> Decoder:
        read = self.data.decoder(payload_type)
        if not isinstance(self.data, Format):
            return read
        # An event need not have data.
        nothing = self.data.dump(None)
        return lambda body: read(body or nothing)

    def open(self, message: Message) -> Message:
        return Message(*modes.read_event(message.body, message.headers))

    def seal(self, message: Outgoing, cls: type, to: Address | None, now: float) -> None:
        """Make an event of an encoded payload of this class. Any broker takes structured mode."""
        given = message.headers or {}
        if modes.is_structured(given.get(CONTENT_TYPE)):
            return
        headers = {name: it for name, it in given.items() if not name.startswith(modes.SHOWN)}
        attributes = self._attributes(given, cls, now)
        if "id" not in attributes:
            attributes["id"] = _id_text(headers.setdefault(MESSAGE_ID, str(uuid4())))
        label = headers.pop(CONTENT_TYPE, None) or content_type_of(self.data, cls)
        data_type = attributes.pop(modes.DATA_TYPE, label)
        if to is not None and to.has_event_binding:
            message.content_type = data_type
            message.text = message.text and self.text
            message.headers = headers | {modes.ON_AMQP + k: v for k, v in attributes.items()}
            return
        if CONTENT_ENCODING in headers:
            raise EncodeError(f"a structured CloudEvent cannot have a {CONTENT_ENCODING}")
        attributes[modes.DATA_TYPE] = data_type
        try:
            message.body = modes.write_structured(attributes, message.body, message.text)
        except (msgspec.DecodeError, TypeError, ValueError, RecursionError):
            raise EncodeError(
                f"the CloudEvent's data is not what its {CONTENT_TYPE} says, or some text in it "
                "is not Unicode"
            ) from None
        message.content_type, message.text, message.headers = modes.STRUCTURED, self.text, headers

    def _attributes(self, headers: Mapping[str, Any], cls: type, now: float) -> dict[str, Any]:
        attributes = {
            "specversion": modes.VERSION,
            "source": self.source,
            "type": self.type_of(cls),
            "time": modes.time_text(datetime.fromtimestamp(now, UTC)),
        }
        for header, value in headers.items():
            if header.startswith(modes.SHOWN) and value is not None:
                name = header.removeprefix(modes.SHOWN)
                attributes[name] = _checked(name, value)
        if attributes["type"] is None:
            raise EncodeError(
                f"a CloudEvent needs a type, and {cls.__name__} has none; give CloudEvents "
                f'type={{{cls.__name__}: "NAME"}}, or give the publish the header ce-type'
            )
        if attributes["source"] is None:
            raise EncodeError(
                'a CloudEvent needs a source; give CloudEvents source="URI", '
                "or give the publish the header ce-source"
            )
        return attributes


def _checked(name: str, value: Any) -> Any:
    header = f"the header {modes.SHOWN + name!r:.100}"
    if not _NAME.fullmatch(name):
        raise EncodeError(f"{header} is no attribute: use only a-z and 0-9, and not the name data")
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return modes.time_text(value)
    if name == "time" and not _is_time(value):
        raise EncodeError(f"{header} must be a datetime with a time zone, or RFC 3339 text")
    if name == "specversion" and value != modes.VERSION:
        raise EncodeError(f'{header} can only be "{modes.VERSION}"')
    if name in _ONLY_TEXT and not _is_text(value):
        raise EncodeError(f"{header} must be text, and not empty")
    if isinstance(value, str):
        return str.__str__(value)
    if not (isinstance(value, bytes) or (isinstance(value, int) and -(2**31) <= value < 2**31)):
        raise EncodeError(
            f"{header} must be text, bytes, a boolean, a 32-bit integer or a datetime with a zone"
        )
    return value


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)


def _is_time(value: object) -> bool:
    try:
        return msgspec.convert(value, datetime).utcoffset() is not None
    except msgspec.ValidationError:
        return False


def _id_text(message_id: object) -> str:
    return Message(b"", {MESSAGE_ID: message_id}).id or str(uuid4())
