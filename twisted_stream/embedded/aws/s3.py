"""The little of S3 that large messages need: whole objects, by path."""

from collections import Counter

from twisted_stream.embedded.aws.errors import Refusal
from twisted_stream.embedded.aws.faults import Faults

_OPERATIONS = {
    ("PUT", False): "CreateBucket",
    ("PUT", True): "PutObject",
    ("GET", True): "GetObject",
    ("DELETE", True): "DeleteObject",
}
"""By the method, and whether the path has a key."""


class S3:
    """Buckets of objects, which never expire."""

    names = frozenset(_OPERATIONS.values())

    def __init__(self, auto_create: bool, faults: Faults, calls: Counter[str]) -> None:
        self.buckets: dict[str, dict[str, bytes]] = {}
        self._auto_create = auto_create
        self._faults = faults
        self._calls = calls

    def perform(self, method: str, bucket: str, key: str, content: bytes) -> bytes:
        operation = _OPERATIONS.get((method, bool(key)))
        if operation is None or not bucket:
            known = ", ".join(sorted(self.names))
            raise Refusal("NotImplemented", f"Of S3, the embedded account has {known}.", 501)
        self._calls[operation] += 1
        self._faults.check_call("s3", operation, bucket)
        if self._auto_create or operation == "CreateBucket":
            self.buckets.setdefault(bucket, {})
        objects = self.buckets.get(bucket)
        if objects is None:
            raise Refusal("NoSuchBucket", "The specified bucket does not exist", 404)
        if operation == "PutObject":
            objects[key] = content
        elif operation == "DeleteObject":
            objects.pop(key, None)
        elif operation == "GetObject":
            if key not in objects:
                raise Refusal("NoSuchKey", "The specified key does not exist.", 404)
            return objects[key]
        return b""
