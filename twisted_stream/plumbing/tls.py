"""TLS on a client's connections, and the PEM files that its settings name."""

from pathlib import Path
from typing import Any

from cryptography import x509
from OpenSSL.crypto import X509
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IProtocol, IProtocolFactory, IStreamClientEndpoint
from twisted.internet.ssl import Certificate, trustRootFromCertificates
from twisted.protocols.tls import TLSMemoryBIOFactory
from zope.interface import implementer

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


@implementer(IStreamClientEndpoint)
class TlsEndpoint:
    """As ``wrapClientTLS``, but it times its writes on ``reactor``, not on the global one."""

    def __init__(self, reactor: Any, options: Any, endpoint: IStreamClientEndpoint) -> None:
        self._reactor = reactor
        self._options = options
        self._endpoint = endpoint

    def connect(self, protocolFactory: IProtocolFactory) -> Deferred[IProtocol]:
        factory = TLSMemoryBIOFactory(self._options, True, protocolFactory, clock=self._reactor)
        connecting: Deferred[Any] = self._endpoint.connect(factory)
        return connecting.addCallback(lambda wrapper: wrapper.wrappedProtocol)
