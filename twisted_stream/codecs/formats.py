"""The codec interface, and the plain body formats."""

import sys
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, Literal, Protocol

import msgspec
from twisted.python.reflect import safe_str
from zope.interface import Attribute, Interface, implementer

from twisted_stream.codecs.payload_types import Decoder, pydantic_adapter, tagged_decoder
from twisted_stream.errors import ConfigError, DecodeError, EncodeError

TEXT = "text/plain; charset=utf-8"
BINARY = (bytes, bytearray, memoryview)


class ICodec(Interface):
    """A body format. ``bytes`` and ``str`` payloads pass by every codec untouched."""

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


class _Msgspec:
    def __init__(
        self,
        module: Any,
        decimal_format: Literal["string", "number"],
        enc_hook: Callable[[Any], Any] | None,
        dec_hook: Callable[[type, Any], Any] | None,
    ) -> None:
        self._module = module
        self._enc_hook = enc_hook
        self._dec_hook = dec_hook
        self._encode = module.Encoder(enc_hook=self._plain, decimal_format=decimal_format).encode

    def encode(self, payload: Any) -> bytes:
        body: bytes = self._encode(payload)
        return body

    def decoder(self, payload_type: Any) -> Decoder:
        adapter = pydantic_adapter(payload_type)
        if adapter is not None:
            return self._pydantic_decoder(adapter)
        return tagged_decoder(payload_type, self._decoder) or self._decoder(payload_type)

    def _decoder(self, payload_type: Any) -> Decoder:
        decode: Decoder = self._module.Decoder(payload_type, dec_hook=self._dec_hook).decode
        unknown = isinstance(msgspec.inspect.type_info(payload_type), msgspec.inspect.CustomType)
        if unknown and self._dec_hook is None and payload_type is not object:
            raise TypeError("use a dataclass, Struct, attrs class, TypedDict or pydantic model")
        return decode

    def _pydantic_decoder(self, adapter: Any) -> Decoder:
        plain = self._module.Decoder().decode
        return lambda body: adapter.validate_python(plain(body))

    def _plain(self, value: Any) -> Any:
        pydantic = sys.modules.get("pydantic")
        if pydantic is not None and isinstance(value, pydantic.BaseModel):
            return self._pydantic_value(value)
        if self._enc_hook is None:
            raise TypeError(f"{type(value).__name__} is not a type that can be encoded")
        return self._enc_hook(value)

    def _pydantic_value(self, model: Any) -> Any:
        return model.model_dump(mode="json", by_alias=True)


@implementer(ICodec)
class Json(_Msgspec):
    """JSON, the default codec.

    ``text=True`` sends an AMQP string body, which JMS reads as a ``TextMessage``. The other
    arguments are msgspec's.
    """

    def __init__(
        self,
        *,
        text: bool = False,
        decimal_format: Literal["string", "number"] = "string",
        enc_hook: Callable[[Any], Any] | None = None,
        dec_hook: Callable[[type, Any], Any] | None = None,
    ) -> None:
        super().__init__(msgspec.json, decimal_format, enc_hook, dec_hook)
        self.content_type: str | None = "application/json"
        self.text = text

    def _pydantic_decoder(self, adapter: Any) -> Decoder:
        decode: Decoder = adapter.validator.validate_json
        return decode

    def _pydantic_value(self, model: Any) -> Any:
        return msgspec.Raw(model.model_dump_json(by_alias=True))


@implementer(ICodec)
class MessagePack(_Msgspec):
    """MessagePack, for the same payload types as JSON. The arguments are msgspec's."""

    def __init__(
        self,
        *,
        enc_hook: Callable[[Any], Any] | None = None,
        dec_hook: Callable[[type, Any], Any] | None = None,
    ) -> None:
        super().__init__(msgspec.msgpack, "string", enc_hook, dec_hook)
        self.content_type: str | None = "application/msgpack"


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


JSON = Json()
MESSAGE_PACK = MessagePack()


def decoder_for(codec: Codec, payload_type: Any) -> Decoder:
    try:
        return _cached_decoder(codec, payload_type)
    except TypeError:
        # The codec or the annotation cannot be hashed.
        return _decoder(codec, payload_type)


def _decoder(codec: Codec, payload_type: Any) -> Decoder:
    if payload_type is bytes:
        return bytes
    if payload_type is str:
        return bytes.decode
    try:
        return codec.decoder(payload_type)
    except Exception as error:
        raise ConfigError(
            f"the {type(codec).__name__} codec cannot decode {payload_type!r}: {error}"
        ) from None


_cached_decoder: Callable[..., Decoder] = lru_cache(256)(_decoder)


def encode(codec: Codec, payload: Any) -> tuple[bytes, str | None, bool]:
    """Return the body, its content type, and whether it travels as an AMQP string."""
    try:
        if isinstance(payload, BINARY):
            return bytes(payload), codec.content_type if isinstance(codec, Raw) else None, False
        if isinstance(payload, str) and not isinstance(payload, Enum):
            return payload.encode(), (isinstance(codec, Raw) and codec.content_type) or TEXT, True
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


def decode_error(error: Exception) -> DecodeError:
    """Say what is wrong with a body without quoting it, since the text reaches logs."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is not None and isinstance(error, pydantic.ValidationError):
        first = error.errors(include_input=False)[0]
        path = "".join(f".{step}" for step in first["loc"])
        return DecodeError(f"{first['type']} - at `${path}`")
    if isinstance(error, RecursionError):
        return DecodeError("the body is nested too deeply")
    text = safe_str(error)
    if isinstance(error, msgspec.ValidationError) and text.startswith(_QUOTING):
        _, at, path = text.rpartition(" - at `$")
        text = "Not one of the allowed values" + (at + path if at else "")
    return DecodeError(text[:300] or type(error).__name__)


_QUOTING = ("Invalid enum value ", "Invalid value ")
