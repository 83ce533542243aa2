"""AMQP's error conditions as the kit's errors."""

from typing import Any

from twisted_stream.errors import AccessDenied, BrokerError, NotFound, Refused, Unavailable
from twisted_stream.plumbing.logs import printable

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
    detail = (
        f"{condition.name}: {condition.description}" if condition.description else condition.name
    )
    return _KINDS.get(condition.name, otherwise)(f"{what} ({printable(detail)[:300]})")
