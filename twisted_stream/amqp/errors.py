"""AMQP's error conditions as the kit's errors."""

from typing import Any, NamedTuple

from twisted_stream.errors import AccessDenied, BrokerError, NotFound, Refused, Unavailable
from twisted_stream.plumbing.logs import printable


class Occupied(Unavailable):
    """The queue has as many consumers as it allows."""


class Redirected(Refused):
    """The broker sends the client elsewhere. To follow would hand the password to that host."""

    port: object = None
    host: object = None


class Refusal(NamedTuple):
    """What a broker means by refusing a link with these words, whatever condition it gives."""

    words: str
    kind: type[BrokerError]
    advice: str = ""


_KINDS: dict[str, type[BrokerError]] = {
    "amqp:not-found": NotFound,
    "amqp:unauthorized-access": AccessDenied,
    "amqp:invalid-field": Refused,
    "amqp:not-allowed": Refused,
    "amqp:not-implemented": Refused,
    "amqp:precondition-failed": Refused,
    "amqp:decode-error": Refused,
    "amqp:link:message-size-exceeded": Refused,
}


def from_condition(
    condition: Any, what: str, otherwise: type[BrokerError] = Unavailable
) -> BrokerError:
    if condition is None:
        return otherwise(what)
    if condition.name in ("amqp:connection:redirect", "amqp:link:redirect"):
        return _redirect(what, condition.info or {})
    detail = (
        f"{condition.name}: {condition.description}" if condition.description else condition.name
    )
    return _KINDS.get(condition.name, otherwise)(f"{what} ({printable(detail)[:300]})")


def _redirect(what: str, info: Any) -> Redirected:
    host, port = info.get("network-host"), info.get("port")
    there = printable(f"{host}:{int(port) if isinstance(port, int) else '?'}")[:300]
    error = Redirected(f"{what} with a redirect to {there}, which is not followed; list it in url")
    error.host, error.port = host, port
    return error
