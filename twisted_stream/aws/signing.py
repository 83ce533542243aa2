"""Signature Version 4, for POSTs to one URL, and for the S3 objects beneath one."""

import hmac
import time
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from urllib.parse import quote, urlsplit

from twisted_stream.errors import ConfigError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}

_Template = tuple[dict[bytes, Sequence[bytes]], bytes, hmac.HMAC, bytes]
"""The headers, and the starts of the canonical request, the signature and the authorization."""


@dataclass(frozen=True, repr=False)
class Keys:
    """One set of credentials, which has no ``repr`` that could leak them."""

    access_key_id: str
    secret_access_key: str
    session_token: str | None = None

    def __post_init__(self) -> None:
        # A secret that was made with `echo`, or read from a file, ends in a newline.
        vars(self).update({name: key and key.strip() for name, key in vars(self).items()})
        sent = {"access key id": self.access_key_id, "session token": self.session_token or ""}
        for name, key in sent.items():
            if not (key.isascii() and key.isprintable()):
                raise ConfigError(f"the AWS {name} has a line break or a stray character in it")

    def redact(self, text: str) -> str:
        for secret in (self.session_token, self.secret_access_key, self.access_key_id):
            # Emulators take keys such as "test", which would blank out ordinary words.
            if secret and len(secret) >= 8:
                text = text.replace(secret, "***")
        return text


class Signer:
    """Signs for one service. All that does not depend on the body is worked out once a second."""

    def __init__(self, service: str, region: str, url: str) -> None:
        parts = urlsplit(url)
        self._host = parts.netloc.lower().removesuffix(_DEFAULT_PORTS[parts.scheme]).encode()
        self._path = quote(parts.path or "/").encode()
        self._scope = (region.encode(), service.encode(), b"aws4_request")
        self._keys: Keys | None = None
        self._second = 0
        self._stamp = self._signing_key = b""
        self._templates: dict[object, _Template] = {}

    def sign(
        self, keys: Keys, now: float, headers: tuple[tuple[bytes, bytes], ...], body: bytes
    ) -> dict[bytes, Sequence[bytes]]:
        """All of a request's headers, given its own ``headers`` with names in lower case."""
        if int(now) != self._second or keys is not self._keys:
            self._move_to(keys, int(now))
        template = self._templates.get(headers)
        if template is None:
            template = self._templates[headers] = self._template(keys, headers, b"POST", self._path)
        signed, request, signature, authorization = template
        request += sha256(body).hexdigest().encode()
        signature = signature.copy()
        signature.update(sha256(request).hexdigest().encode())
        return {**signed, b"authorization": (authorization + signature.hexdigest().encode(),)}

    def sign_object(
        self, keys: Keys, now: float, method: str, path: str, digest: bytes
    ) -> dict[bytes, Sequence[bytes]]:
        """The headers of a request to S3, which takes ``path`` as it is sent, and a ``digest``."""
        if int(now) != self._second or keys is not self._keys:
            self._move_to(keys, int(now))
        own = ((b"x-amz-content-sha256", digest),)
        signed, request, signature, start = self._template(
            keys, own, method.encode(), path.encode()
        )
        signature.update(sha256(request + digest).hexdigest().encode())
        return {**signed, b"authorization": (start + signature.hexdigest().encode(),)}

    def _move_to(self, keys: Keys, second: int) -> None:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second)).encode()
        if keys is not self._keys or stamp[:8] != self._stamp[:8]:
            self._signing_key = b"AWS4" + keys.secret_access_key.encode()
            for part in (stamp[:8], *self._scope):
                self._signing_key = hmac.digest(self._signing_key, part, "sha256")
        self._keys, self._second, self._stamp = keys, second, stamp
        self._templates.clear()

    def _template(
        self, keys: Keys, own: tuple[tuple[bytes, bytes], ...], method: bytes, path: bytes
    ) -> _Template:
        headers = [*own, (b"host", self._host), (b"x-amz-date", self._stamp)]
        if keys.session_token:
            headers.append((b"x-amz-security-token", keys.session_token.encode()))
        headers.sort()
        names = b";".join(name for name, _ in headers)
        lines = b"".join(b"%b:%b\n" % header for header in headers)
        scope = b"/".join((self._stamp[:8], *self._scope))
        return (
            {name: (value,) for name, value in headers},
            b"%b\n%b\n\n%b\n%b\n" % (method, path, lines, names),
            hmac.new(
                self._signing_key, b"AWS4-HMAC-SHA256\n%b\n%b\n" % (self._stamp, scope), sha256
            ),
            b"AWS4-HMAC-SHA256 Credential=%b/%b, SignedHeaders=%b, Signature="
            % (keys.access_key_id.encode(), scope, names),
        )
