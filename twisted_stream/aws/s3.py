"""Storing and reading S3 objects, by the rules of the client's other calls."""

import re
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IStreamClientEndpoint

from twisted_stream.aws.client import AwsClient, Call
from twisted_stream.aws.environment import Settings
from twisted_stream.aws.pointers import Pointer
from twisted_stream.aws.signing import Signer
from twisted_stream.aws.transfers import Pool, Transfer
from twisted_stream.aws.ways import Way, way_to
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces.delivery import Understated

STALL = 15
"""A transfer may take any time, but ends once a spell of this many seconds has moved nothing."""
ATTEMPTS = 2
_UNSIGNED = b"UNSIGNED-PAYLOAD"
_AWS_HOST = re.compile(r"s3(-fips)?\.([a-z0-9-]+\.)*amazonaws\.(com|com\.cn|eu)")


def bucket_url(service_url: str, bucket: str) -> str:
    """As AWS's SDKs choose: by host on AWS itself, unless a dot would fail the certificate."""
    parts = urlsplit(service_url)
    if _AWS_HOST.fullmatch(parts.netloc) and "." not in bucket:
        return f"{parts.scheme}://{bucket}.{parts.netloc}/"
    return f"{service_url.rstrip('/')}/{bucket}/"


class _Bucket(NamedTuple):
    url: str
    way: Way
    signer: Signer


class S3:
    """Its calls fail as ``AwsClient``'s do, and can be cancelled."""

    def __init__(self, client: AwsClient, via: IStreamClientEndpoint | None) -> None:
        self.pool = Pool(client.reactor)
        self._client = client
        self._via = via
        self._buckets: dict[str, _Bucket] = {}
        self._latest = ""
        client.probes["s3"] = self._probe

    def put(self, pointer: Pointer, content: bytes) -> Deferred[bytes]:
        return self._call("PutObject", pointer, content, 0)

    def get(self, pointer: Pointer, most: int) -> Deferred[bytes]:
        """Fails with ``Understated``, as early as it can, if there are more than ``most`` bytes."""
        return self._call("GetObject", pointer, None, most)

    def close(self) -> Deferred[Any]:
        return self.pool.close() if self._buckets else succeed(None)

    def bucket(self, name: str, settings: Settings) -> _Bucket:
        if name not in self._buckets:
            url = bucket_url(settings.urls["s3"], name)
            way = way_to(self._client.reactor, url, settings.ca_file, self._via)
            self._buckets[name] = _Bucket(url, way, Signer("s3", settings.region, url))
        return self._buckets[name]

    def _call(
        self, operation: str, pointer: Pointer, upload: bytes | None, most: int
    ) -> Deferred[bytes]:
        self._latest = pointer.bucket
        call = _ObjectCall(self._client, operation, pointer.bucket, bytes, STALL, ATTEMPTS)
        call.s3, call.key, call.most = self, pointer.key, most
        return self._client.start(call, "s3", (), upload or b"")

    def _probe(self) -> Deferred[bytes]:
        return self.get(Pointer(self._latest, "twisted-stream-probe"), 0)


class _ObjectCall(Call):
    """A PUT if it has a body, and otherwise a GET."""

    s3: S3
    key: str
    most: int
    _pool: Any
    """A ``Transfer``."""

    def _send(self) -> None:
        client, body = self._client, self.request[2]
        settings = client.keyring.settings
        assert settings is not None
        try:
            bucket = self.s3.bucket(self._resource, settings)
        except ConfigError as error:
            self._fail(error)
            return
        url = bucket.url + quote(self.key)
        # TLS guards the body already, and hashing it would cost more than sending it.
        digest = _UNSIGNED if url.startswith("https") else sha256(body).hexdigest().encode()
        self._keys, self._signed_at = settings.keys, client.reactor.seconds() + client.skew
        headers = bucket.signer.sign_object(
            self._keys, self._signed_at, "PUT" if body else "GET", urlsplit(url).path, digest
        )
        client.counters["api_calls", self._operation] += 1
        transfer = self._pool = Transfer(self.most, self._transferred, self._broken)
        transfer.start(self.s3.pool, bucket.way, url, headers, body or None)

    def _transferred(self, response: Any, body: bytes) -> None:
        headers = {name.lower(): values[0] for name, values in response.headers.getAllRawHeaders()}
        headers[b"x-amzn-requestid"] = headers.get(b"x-amz-request-id", b"")
        # A payload goes round the buffer that other answers come in, which would be a copy more.
        self._decode = lambda _: body
        self.answered(response.code, headers, bytearray(b"" if response.code == 200 else body))
        # Twisted's objects keep this call in a cycle, which must not keep the payload.
        self._decode = bytes

    def _broken(self, reason: Understated | str) -> None:
        if isinstance(reason, str):
            self.disconnected(reason)
        else:
            self._client.outages.answered("s3")
            self._fail(reason)

    def time_out(self) -> None:
        if self._pool is not None and self._pool.has_moved:
            self._pool.has_moved = False
            self._client.set_deadline(self, self._timeout)
        else:
            super().time_out()
