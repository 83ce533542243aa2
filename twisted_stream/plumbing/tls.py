"""Reading the PEM files that TLS settings name."""

from pathlib import Path
from typing import Any

from cryptography import x509
from OpenSSL.crypto import X509
from twisted.internet.ssl import Certificate, trustRootFromCertificates

from twisted_stream.errors import ConfigError


def read_certificates(path: str, option: str) -> list[X509]:
    try:
        certificates = x509.load_pem_x509_certificates(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it holds no PEM certificate"
        raise ConfigError(f"cannot use {path!r} ({option}): {reason}") from None
    return [X509.from_cryptography(certificate) for certificate in certificates]


def read_trust_root(path: str, option: str) -> Any:
    return trustRootFromCertificates(list(map(Certificate, read_certificates(path, option))))
