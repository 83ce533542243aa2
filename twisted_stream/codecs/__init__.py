"""Turning bodies into typed payloads and back."""

from twisted_stream.codecs.formats import (
    BINARY,
    JSON,
    MESSAGE_PACK,
    Codec,
    ICodec,
    Json,
    MessagePack,
    Raw,
    decode_error,
    decoder_for,
    encode,
)

__all__ = [
    "BINARY",
    "JSON",
    "MESSAGE_PACK",
    "Codec",
    "ICodec",
    "Json",
    "MessagePack",
    "Raw",
    "decode_error",
    "decoder_for",
    "encode",
]
