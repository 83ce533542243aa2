"""Turning bodies into typed payloads and back."""

from twisted_stream.codecs.cbor import Cbor
from twisted_stream.codecs.content_types import codec_for
from twisted_stream.codecs.formats import JSON, MESSAGE_PACK, Json, MessagePack
from twisted_stream.codecs.interface import BINARY, Codec, ICodec, Raw, decoder_for, encode
from twisted_stream.codecs.reasons import decode_error

__all__ = [
    "BINARY",
    "JSON",
    "MESSAGE_PACK",
    "Cbor",
    "Codec",
    "ICodec",
    "Json",
    "MessagePack",
    "Raw",
    "codec_for",
    "decode_error",
    "decoder_for",
    "encode",
]
