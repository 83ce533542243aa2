"""Finding a host, and telling one that is down from one that can never be reached."""

import re
import socket
from collections.abc import Callable
from threading import Thread
from typing import Any

import idna
from twisted.internet._resolver import GAIResolver
from twisted.internet.abstract import isIPv6Address
from twisted.internet.endpoints import HostnameEndpoint
from twisted.internet.interfaces import IReactorPluggableNameResolver, IStreamClientEndpoint
from twisted.python.failure import Failure
from zope.interface import directlyProvides

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.dialling import Dialler


def check_host(host: str, option: str) -> None:
    """Refuse what Twisted will neither look up nor match with a certificate."""
    try:
        if re.fullmatch(r"[0-9.]+", host):
            socket.inet_aton(host)
        elif not isIPv6Address(host):
            idna.encode(host)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"cannot use the host {host!r:.260} ({option}): give an IP address, or a name whose "
            'dotted parts each have 1 to 63 letters, digits and inner "-", and no "_"'
        ) from None


def host_endpoint(reactor: Any, host: str, port: int) -> IStreamClientEndpoint:
    """A ``HostnameEndpoint`` whose look-ups do not queue behind the app's ``deferToThread``s."""
    # A resolver that the app has installed is its own choice.
    if type(getattr(reactor, "nameResolver", None)) is GAIResolver:
        reactor = _WithOwnResolver(reactor)
    if getattr(reactor, "is_private", False):
        return Dialler(reactor, host, port)
    return HostnameEndpoint(reactor, host, port)


class _WithOwnResolver:
    """The reactor, but for its resolver, to which this stands in for the thread pool."""

    def __init__(self, reactor: Any) -> None:
        self._reactor = reactor
        pool: Any = self
        self.nameResolver = GAIResolver(reactor, lambda: pool, socket.getaddrinfo)
        directlyProvides(self, IReactorPluggableNameResolver)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reactor, name)

    def callInThreadWithCallback(
        self, on_result: Callable[[bool, object], None], look_up: Callable[..., object], *args: Any
    ) -> None:
        def work() -> None:
            try:
                found = look_up(*args)
            except Exception:
                on_result(False, Failure())
            else:
                on_result(True, found)

        # A daemon, so that a silent name server cannot hold up an exit.
        Thread(target=work, name="name-lookup", daemon=True).start()
