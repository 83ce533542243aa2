"""The payloads that are too large for a message, and so are kept in S3."""

from base64 import b64decode, b64encode
from typing import Any, Protocol
from uuid import uuid4

from twisted.internet.defer import Deferred

from twisted_stream.aws.encoding import BASE64, ENCODING
from twisted_stream.aws.errors import AwsRefused
from twisted_stream.aws.pointers import MAX_BASE64, MAX_PAYLOAD, SIZES, Pointer
from twisted_stream.errors import DecodeError, Refused
from twisted_stream.interfaces.delivery import Understated
from twisted_stream.message import Headers, Message

_GONE = {"NoSuchKey", "NoSuchBucket", "InvalidObjectState"}


class Objects(Protocol):
    """S3, as far as payloads need it."""

    def put(self, pointer: Pointer, content: bytes) -> Deferred[bytes]: ...
    def get(self, pointer: Pointer, most: int) -> Deferred[bytes]: ...
    def close(self) -> Deferred[Any]: ...


class Payloads:
    """Writes to the first of ``buckets``, reads from all of them, and deletes nothing."""

    def __init__(self, buckets: tuple[str, ...], objects: Objects) -> None:
        self.buckets = buckets
        self.objects = objects

    def new_pointer(self) -> Pointer:
        return Pointer(self.buckets[0], str(uuid4()))

    async def fetch(self, pointer: Pointer, headers: Headers, most: int | None) -> Message:
        """As ``Delivery.fetch``."""
        limit = MAX_BASE64 if headers.get(ENCODING) == BASE64 else MAX_PAYLOAD
        try:
            content = await self.objects.get(pointer, limit if most is None else min(most, limit))
        except Understated as error:
            if error.size is None and most is not None and most < limit:
                raise Understated(limit) from None
            if error.size is not None and error.size <= limit:
                raise
            raise DecodeError(f"its payload in S3 is over {MAX_PAYLOAD >> 20} MiB") from None
        except AwsRefused as error:
            if error.code not in _GONE:
                raise
            where = f"s3://{pointer.bucket}/{pointer.key[:100]}"
            raise DecodeError(f"its payload is not in S3 ({error.code}): {where!r}") from None
        return read_object(content, headers)


def objection_to(pointer: Pointer, payloads: Payloads | None) -> str | None:
    """Why a pointer must not be followed, if it must not."""
    what = f"it points to a payload in the S3 bucket {pointer.bucket!r:.70}"
    if payloads is None:
        return f"{what}; to read that, set payload_bucket on the broker"
    if pointer.bucket not in payloads.buckets:
        return f"{what}, which is not in the broker's payload_bucket; to read that, add it there"
    if not pointer.has_plain_key:
        return f'{what}, by a key that is empty, too long, or has a part "." or ".."'
    return None


def write_object(body: bytes) -> tuple[bytes, bool]:
    """What to store, and whether that is base64. The extended clients read an object as UTF-8."""
    if len(body) > MAX_PAYLOAD:
        raise Refused(
            f"the body takes {len(body)} bytes, and the limit through S3 is {MAX_PAYLOAD}"
        )
    try:
        if not body.isascii():
            body.decode()
    except UnicodeDecodeError:
        return b64encode(body), True
    return body, False


def read_object(content: bytes, headers: Headers) -> Message:
    """The message as it was published, given its object and its pointer's headers."""
    own = {name: value for name, value in headers.items() if name not in SIZES}
    if own.get(ENCODING) == BASE64:
        del own[ENCODING]
        try:
            content = b64decode(content, validate=True)
        except ValueError:
            raise DecodeError("its payload in S3 is marked as base64, and is not") from None
    return Message(content, own)
