"""Pointers to payloads in S3, as AWS's extended clients write them."""

import re
from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from twisted_stream.errors import ConfigError

MAX_PAYLOAD = 64 * 1024 * 1024
MAX_BASE64 = -(-MAX_PAYLOAD // 3) * 4

SIZE = "ExtendedPayloadSize"
SIZES = (SIZE, "SQSLargePayloadSize")
"""Either attribute marks a pointer, and declares its object's length."""
IN_EVERY_SIZE = "PayloadSize"

_CLASS = "software.amazon.payloadoffloading.PayloadS3Pointer"
_BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
_MAX_KEY_BYTES = 1024


class Pointer(msgspec.Struct, frozen=True):
    """Where a payload is."""

    bucket: str = msgspec.field(name="s3BucketName")
    key: str = msgspec.field(name="s3Key")

    def write(self) -> bytes:
        return msgspec.json.encode((_CLASS, self))

    @property
    def has_plain_key(self) -> bool:
        """In a URL, any other could come to mean a listing, or another bucket."""
        is_sized = 0 < len(self.key.encode()) <= _MAX_KEY_BYTES
        return is_sized and {".", ".."}.isdisjoint(self.key.split("/"))


_read = msgspec.json.Decoder(
    tuple[
        Literal[
            "software.amazon.payloadoffloading.PayloadS3Pointer",
            "com.amazon.sqs.javamessaging.MessageS3Pointer",
        ],
        Pointer,
    ]
).decode


def read_pointer(body: bytes, header_names: Collection[str] | None) -> Pointer | None:
    """The pointer, if the message is one: that takes both the marker and the body."""
    if not (header_names and any(name in header_names for name in SIZES)):
        return None
    try:
        return _read(body)[1]
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def read_buckets(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The option ``payload_bucket``."""
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not (names and all(isinstance(it, str) and _BUCKET.fullmatch(it) for it in names)):
        raise ConfigError(
            f"payload_bucket={given!r:.200} must be the name of an S3 bucket, such as "
            '"shop-payloads", or a list of them; not a URL or an ARN'
        )
    return tuple(map(str, names))
