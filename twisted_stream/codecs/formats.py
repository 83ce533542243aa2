"""JSON and MessagePack, and what any format shares that carries the same payload types."""

from codecs import BOM_UTF8
from decimal import Decimal
from typing import Any, Literal

import msgspec
from zope.interface import implementer

from twisted_stream.codecs.interface import ICodec
from twisted_stream.codecs.lookalikes import check_as_arrays
from twisted_stream.codecs.mending import mended
from twisted_stream.codecs.payload_types import DecHook, Decoder, typed_decoder
from twisted_stream.codecs.reasons import charset_reason, java_reason
from twisted_stream.codecs.writing import EncHook, Writers
from twisted_stream.errors import DecodeError


class Format:
    """A codec made of a syntax. A body that decodes at once pays nothing for those that do not."""

    is_json = False

    def __init__(self, writers: Writers, dec_hook: DecHook | None) -> None:
        self._writers = writers
        self._dec_hook = dec_hook
        # A subclass's own encode() must not be passed by.
        self._known_writers = writers.chosen if type(self).encode is Format.encode else None

    def encode(self, payload: Any) -> bytes:
        return self._writers.for_class(type(payload))(payload)

    def decoder(self, payload_type: Any) -> Decoder:
        read = typed_decoder(payload_type, self, self._dec_hook)

        def decode(body: bytes) -> Any:
            try:
                return read(body)
            except (ValueError, msgspec.DecodeError) as error:
                return self._try_again(body, error, read, payload_type)

        return decode

    def typed(self, annotation: Any, dec_hook: DecHook) -> Decoder:
        raise NotImplementedError

    def load(self, body: bytes) -> Any:
        raise NotImplementedError

    def dump(self, plain: Any) -> bytes:
        raise NotImplementedError

    def _try_again(self, body: bytes, error: Exception, read: Decoder, payload_type: Any) -> Any:
        if reason := java_reason(body):
            raise DecodeError(reason) from None
        plain = self.load(body)
        better = mended(plain, payload_type, serde=not self.is_json)
        if better == plain:
            raise error
        return read(self.dump(better))


@implementer(ICodec)
class Json(Format):
    """JSON, the default codec.

    ``text=True`` sends an AMQP string body, which JMS reads as a ``TextMessage``.
    ``strict=False`` reads ``"1"`` as a number. The other arguments are msgspec's.
    """

    is_json = True

    def __init__(
        self,
        *,
        text: bool = False,
        strict: bool = True,
        decimal_format: Literal["string", "number"] = "string",
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None:
        writers = Writers(
            lambda hook: msgspec.json.Encoder(enc_hook=hook, decimal_format=decimal_format).encode,
            enc_hook,
            finite=(float, Decimal) if decimal_format == "number" else (float,),
            is_json=True,
        )
        super().__init__(writers, dec_hook)
        self.content_type: str | None = "application/json"
        self.text = text
        self._strict = strict

    def typed(self, annotation: Any, dec_hook: DecHook) -> Decoder:
        return msgspec.json.Decoder(annotation, strict=self._strict, dec_hook=dec_hook).decode

    def load(self, body: bytes) -> Any:
        # Numbers stay as they were written, for a Decimal's sake.
        return msgspec.json.Decoder(float_hook=msgspec.Raw).decode(body)

    def dump(self, plain: Any) -> bytes:
        return msgspec.json.encode(plain)

    def _try_again(self, body: bytes, error: Exception, read: Decoder, payload_type: Any) -> Any:
        if reason := java_reason(body) or charset_reason(body):
            raise DecodeError(reason) from None
        if body.startswith(BOM_UTF8):
            body = body.removeprefix(BOM_UTF8)
            try:
                return read(body)
            except msgspec.ValidationError as next_error:
                error = next_error
        if not str(error).startswith("Invalid RFC3339"):
            raise error
        return super()._try_again(body, error, read, payload_type)


@implementer(ICodec)
class MessagePack(Format):
    """MessagePack, for the same payload types as JSON.

    A record is read from a map or an array. ``arrays=True`` writes as Rust's rmp-serde does:
    records as arrays, UUIDs as bytes and times as text. The other arguments are msgspec's.
    """

    def __init__(
        self,
        *,
        arrays: bool = False,
        enc_hook: EncHook | None = None,
        dec_hook: DecHook | None = None,
    ) -> None:
        uuids: Literal["bytes", "canonical"] = "bytes" if arrays else "canonical"
        writers = Writers(
            lambda hook: msgspec.msgpack.Encoder(enc_hook=hook, uuid_format=uuids).encode,
            enc_hook,
            arrays=arrays,
        )
        super().__init__(writers, dec_hook)
        self.content_type: str | None = "application/msgpack"
        self._arrays = arrays

    def decoder(self, payload_type: Any) -> Decoder:
        if self._arrays:
            check_as_arrays(payload_type)
        return super().decoder(payload_type)

    def typed(self, annotation: Any, dec_hook: DecHook) -> Decoder:
        return msgspec.msgpack.Decoder(annotation, dec_hook=dec_hook).decode

    def load(self, body: bytes) -> Any:
        return msgspec.msgpack.decode(body)

    def dump(self, plain: Any) -> bytes:
        return msgspec.msgpack.encode(plain)


JSON = Json()
MESSAGE_PACK = MessagePack()
