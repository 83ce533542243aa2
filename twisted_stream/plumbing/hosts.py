"""Telling a host that is down from one that can never be reached."""

import re
import socket

import idna
from twisted.internet.abstract import isIPv6Address

from twisted_stream.errors import ConfigError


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
