"""What a codec is, and how the kit calls any codec."""

from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, Protocol

from zope.interface import Attribute, Interface, implementer

from twisted_stream.codecs.payload_types import Decoder, verbatim_decoder
from twisted_stream.errors import ConfigError, EncodeError

TEXT = "text/plain; charset=utf-8"
BINARY = (bytes, bytearray, memoryview)
_VERBATIM = (str, *BINARY)


class ICodec(Interface):
    """A body format. ``bytes`` and ``str`` payloads pass by every codec untouched.

    One that also has ``open(message: Message) -> Message`` is an envelope. That is called first:
    ``when``, the decoder and ``ctx.message`` see what it returns, and copies keep the original.
    If it raises ``Ignored`` the message is logged and acked; any other exception means junk.
    """

    content_type: str | None = Attribute("Sent as ``content-type`` with what this encodes.")

    def encode(payload: Any) -> bytes:
        """Return the body for ``payload``."""

    def decoder(payload_type: Any) -> Decoder:
        """Return a function from a body to ``payload_type``; whatever it raises means junk.

        Called once, when the handler is mounted. Raise here for a type that is not supported.
        """


class Codec(Protocol):
    """``ICodec``, for type checkers."""

    @property
    def content_type(self) -> str | None: ...
    def encode(self, payload: Any, /) -> bytes: ...
    def decoder(self, payload_type: Any, /) -> Decoder: ...


@implementer(ICodec)
class Raw:
    """No encoding: payloads are ``bytes`` or ``str``, and any other type is a mistake."""

    def __init__(self, content_type: str | None = None) -> None:
        self.content_type = content_type

    def encode(self, payload: Any) -> bytes:
        raise TypeError("it takes bytes or str")

    def decoder(self, payload_type: Any) -> Decoder:
        if payload_type is Any:
            return bytes
        raise TypeError("it gives bytes or str")


def is_codec(value: object) -> bool:
    parts = ("content_type", "encode", "decoder")
    return not isinstance(value, type) and all(hasattr(value, part) for part in parts)


def is_envelope(codec: object) -> bool:
    return hasattr(codec, "open")


def decoder_for(codec: Codec, payload_type: Any) -> Decoder:
    try:
        return _cached_decoder(codec, payload_type)
    except TypeError:
        # The codec or the annotation cannot be hashed.
        return _decoder(codec, payload_type)


def _decoder(codec: Codec, payload_type: Any) -> Decoder:
    try:
        return verbatim_decoder(payload_type) or codec.decoder(payload_type)
    except Exception as error:
        raise ConfigError(
            f"the {type(codec).__name__} codec cannot decode {payload_type!r}: {error}"
        ) from None


_cached_decoder: Callable[..., Decoder] = lru_cache(256)(_decoder)


def is_verbatim(cls: type) -> bool:
    return issubclass(cls, _VERBATIM) and not issubclass(cls, Enum)


def content_type_of(codec: Codec, cls: Any) -> str:
    """What a payload of this class is, where that has to be said."""
    content_type = codec.content_type
    if isinstance(cls, type) and is_verbatim(cls):
        content_type = encode(codec, "" if issubclass(cls, str) else b"")[1]
    return content_type or "application/octet-stream"


def encode(codec: Codec, payload: Any) -> tuple[bytes, str | None, bool]:
    """Return the body, its content type, and whether it travels as an AMQP string."""
    try:
        # The kit's own formats keep a function for each class that they have written.
        known = getattr(codec, "_known_writers", None)
        if known and (write := known.get(type(payload))):
            return write(payload), codec.content_type, getattr(codec, "text", False)
        if is_verbatim(payload.__class__):
            label = codec.content_type if isinstance(codec, Raw) else None
            if isinstance(payload, str):
                return payload.encode(), label or TEXT, True
            return bytes(payload), label, False
        body = codec.encode(payload)
        if type(body) is not bytes:
            if not isinstance(body, BINARY):
                raise TypeError(f"its encode() returned {type(body).__name__}, not bytes")
            body = bytes(body)
        return body, codec.content_type, getattr(codec, "text", False)
    except Exception as error:
        raise EncodeError(
            f"the {type(codec).__name__} codec cannot encode a {type(payload).__name__}: {error}"
        ) from error
