"""Where a broker is and how to log in: URLs, SASL and TLS."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL
from OpenSSL.crypto import PKey
from twisted.internet.error import VerifyError
from twisted.internet.ssl import Certificate, KeyPair, PrivateCertificate, optionsForClientTLS

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.tls import read_certificates, read_trust_root

_PORTS = {"amqp": 5672, "amqps": 5671}
MECHANISMS = ("PLAIN", "ANONYMOUS", "EXTERNAL")
_SEVERAL = re.compile(r"[\s,;(](amqps?|tcp|ssl)://")
_FORM = "url is not of the form amqp://user:password@host:port/virtual-host"
_ENCODE = "percent-encode special characters, or give the password as `password`"
_NO_HOST = "url must start with amqp:// or amqps:// and name a host"
_ONE_EACH = 'url names several servers in one string; give a list, as in ["amqp://a", "amqp://b"]'


@dataclass(frozen=True)
class Server:
    """One URL's worth of settings."""

    host: str
    port: int
    tls: bool
    username: str | None
    password: str | None = field(repr=False)
    virtual_host: str | None

    @classmethod
    def parse(
        cls, url: str, username: str | None, password: str | None, virtual_host: str | None
    ) -> "Server":
        """The arguments win over the URL. No error quotes the URL, which may hold a password."""
        parts = _split(url)
        try:
            port = parts.port
        except ValueError:
            raise ConfigError(f"{_FORM}: its port must be a number up to 65535") from None
        if not parts.hostname:
            raise ConfigError(_NO_HOST)
        if port == 0:
            raise ConfigError("url has the port 0; give the broker's, or none for the usual one")
        return cls(
            parts.hostname,
            port or _PORTS[parts.scheme],
            parts.scheme == "amqps",
            username or unquote(parts.username or "") or None,
            password or unquote(parts.password or "") or None,
            virtual_host or unquote(parts.path[1:]) or None,
        )

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _split(url: str) -> SplitResult:
    if not isinstance(url, str):
        raise ConfigError(f"url must be text or a list of texts, not {type(url).__name__}")
    if _SEVERAL.search(url.strip()):
        raise ConfigError(_ONE_EACH)
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise ConfigError(f"{_FORM}; close an IPv6 host's brackets, or {_ENCODE}") from None
    if parts.scheme not in _PORTS:
        raise ConfigError(_NO_HOST)
    # An "@" past the host means that a password has cut the URL short, unless it is in an option.
    has_options = "=" in parts.query.partition("@")[0] and "@" in parts.netloc
    if "@" in parts.path + parts.fragment or ("@" in parts.query and not has_options):
        raise ConfigError(f"{_FORM}; {_ENCODE}")
    host = parts.netloc.rpartition("@")[2]
    if parts.query or parts.fragment or "=" in host:
        raise ConfigError(
            f"{_FORM}: it takes no options after ?, ; or #; give each beside it, as `heartbeat` is"
        )
    if "," in host or ";" in host:
        raise ConfigError(_ONE_EACH)
    return parts


@dataclass(frozen=True)
class Security:
    """How to log in, and whom to trust."""

    mechanism: str | None
    ca_file: str | None
    cert_file: str | None
    key_file: str | None

    def check(self, server: Server) -> None:
        if self.mechanism not in (None, *MECHANISMS):
            raise ConfigError(f"mechanism must be one of {', '.join(MECHANISMS)}")
        if (self.ca_file or self.cert_file) and not server.tls:
            raise ConfigError("ca_file and cert_file need an amqps:// url")
        if self.key_file and not self.cert_file:
            raise ConfigError("key_file needs cert_file")
        is_plain = self.mechanism_for(server) == "PLAIN"
        if (is_plain or server.password) and not (server.username and server.password):
            raise ConfigError("give both a username and a password, or neither")

    def mechanism_for(self, server: Server) -> str:
        if self.mechanism is not None:
            return self.mechanism
        return "PLAIN" if server.username else "EXTERNAL" if self.cert_file else "ANONYMOUS"

    def tls_options(self, server: Server) -> Any:
        """Reads the files afresh, so that a reconnect picks up renewed certificates."""
        trust_root = read_trust_root(self.ca_file, "ca_file") if self.ca_file else None
        if self.cert_file is None:
            return optionsForClientTLS(server.host, trust_root)
        leaf, *chain = read_certificates(self.cert_file, "cert_file")
        key_file = self.key_file or self.cert_file
        try:
            key: Any = load_pem_private_key(Path(key_file).read_bytes(), None)
            pair = KeyPair(PKey.from_cryptography_key(key))
            identity = PrivateCertificate.fromCertificateAndKeyPair(Certificate(leaf), pair)
            return optionsForClientTLS(
                server.host, trust_root, identity, extraCertificateOptions={"extraCertChain": chain}
            )
        except OSError as error:
            reason = error.strerror
        except (ValueError, TypeError, SSL.Error, VerifyError):
            reason = "it must hold the certificate's private key, in PEM, unencrypted"
        raise ConfigError(f"cannot use {key_file!r} (key_file): {reason}")
