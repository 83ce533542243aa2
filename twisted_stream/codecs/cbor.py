"""CBOR: msgspec checks the types, and cbor2 reads and writes the bytes."""

from io import BytesIO
from typing import Any, NoReturn
from uuid import UUID

import msgspec
from zope.interface import implementer

from twisted_stream.codecs.annotations import parts
from twisted_stream.codecs.formats import Format
from twisted_stream.codecs.interface import ICodec
from twisted_stream.codecs.payload_types import DecHook, Decoder
from twisted_stream.codecs.writing import EncHook, Encode, Writers
from twisted_stream.errors import ConfigError

CONTENT_TYPE = "application/cbor"

_BYTES = (bytes, bytearray)


def _refuse(value: Any, immutable: bool) -> NoReturn:
    raise ValueError


# References let a small body stand for a huge value. Fractions, patterns and MIME cost time to
# build, and are no payload's type.
_REFUSED_TAGS = dict.fromkeys((25, 29, 30, 35, 36), _refuse)


@implementer(ICodec)
class Cbor(Format):
    """CBOR, for the same payload types as JSON. The arguments are msgspec's."""

    def __init__(self, *, enc_hook: EncHook | None = None, dec_hook: DecHook | None = None) -> None:
        try:
            import cbor2
        except ImportError:
            raise ConfigError("CBOR needs its extra: pip install 'twisted-stream[cbor]'") from None
        self._cbor2 = cbor2
        super().__init__(Writers(self._encoder, enc_hook), dec_hook)
        self.content_type: str | None = CONTENT_TYPE

    def typed(self, annotation: Any, dec_hook: DecHook) -> Decoder:
        if any(part is msgspec.Raw for part, _ in parts(annotation, into_pydantic=False)):
            raise TypeError("msgspec.Raw holds only JSON or MessagePack; use Any")
        return lambda body: msgspec.convert(
            self.load(body), annotation, builtin_types=_BYTES, dec_hook=dec_hook
        )

    def load(self, body: bytes) -> Any:
        stream = BytesIO(body)
        try:
            plain = self._cbor2.load(stream, semantic_decoders=_REFUSED_TAGS)
        except self._cbor2.CBORDecodeEOF:
            raise msgspec.DecodeError("CBOR is malformed: the body ends too soon") from None
        except self._cbor2.CBORError:
            # Its message may quote the body.
            raise msgspec.DecodeError(
                "CBOR is malformed, is nested too deeply, or has a tag that is not supported"
            ) from None
        if stream.tell() < len(body):
            raise msgspec.DecodeError(f"CBOR is malformed: trailing data (byte {stream.tell()})")
        return plain

    def dump(self, plain: Any) -> bytes:
        return self._cbor2.dumps(plain)

    def _encoder(self, hook: EncHook) -> Encode:
        # serde reads a UUID only from bytes here, and a time only from text.
        return lambda payload: self.dump(
            msgspec.to_builtins(payload, builtin_types=(*_BYTES, UUID), enc_hook=hook)
        )
