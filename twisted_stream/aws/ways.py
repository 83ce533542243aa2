"""How a URL is reached: directly or through a proxy, with or without TLS."""

import os
import ssl
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from twisted.internet.interfaces import IStreamClientEndpoint
from twisted.internet.ssl import OpenSSLDefaultPaths, optionsForClientTLS

from twisted_stream.aws.proxies import TunnelEndpoint, proxy_for
from twisted_stream.plumbing.hosts import check_host, host_endpoint
from twisted_stream.plumbing.tls import TlsEndpoint, read_trust_root


class Way(NamedTuple):
    endpoint: IStreamClientEndpoint
    is_forwarded: bool
    """Whether a proxy reads each request, which must then name its whole URL."""
    headers: Mapping[bytes, Sequence[bytes]]
    """What that proxy needs."""


def way_to(reactor: Any, url: str, ca_file: str | None, via: IStreamClientEndpoint | None) -> Way:
    """Through ``via`` if that is given, or else the environment's proxy."""
    parts = urlsplit(url)
    host, secure = parts.hostname or "", parts.scheme == "https"
    port = parts.port or (443 if secure else 80)
    proxy = None if via else proxy_for(url)
    if secure or not (via or proxy):
        check_host(host, "endpoint_url, AWS_ENDPOINT_URL or the AWS profile")
    if proxy is None:
        endpoint = via or host_endpoint(reactor, host, port)
    else:
        endpoint = host_endpoint(reactor, proxy.host, proxy.port)
        endpoint = _with_tls(reactor, endpoint, proxy.host, ca_file) if proxy.secure else endpoint
        if not secure:
            return Way(endpoint, True, proxy.headers)
        endpoint = TunnelEndpoint(endpoint, proxy, host, port)
    return Way(_with_tls(reactor, endpoint, host, ca_file) if secure else endpoint, False, {})


def _with_tls(
    reactor: Any, endpoint: IStreamClientEndpoint, host: str, ca_file: str | None
) -> IStreamClientEndpoint:
    trust = read_trust_root(ca_file, "ca_file or AWS_CA_BUNDLE") if ca_file else _SystemOrBundle()
    return TlsEndpoint(reactor, optionsForClientTLS(host, trust), endpoint)


class _SystemOrBundle(OpenSSLDefaultPaths):
    """The system's authorities, and where it has none, as in a bare container, botocore's."""

    def _addCACertsToContext(self, context: Any) -> None:
        super()._addCACertsToContext(context)  # type: ignore[no-untyped-call]
        system = ssl.get_default_verify_paths()
        if not (system.cafile or (system.capath and os.listdir(system.capath))):
            from botocore.httpsession import get_cert_path

            context.load_verify_locations(get_cert_path(True))
