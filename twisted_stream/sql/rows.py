"""A message and its destination, to and from an outbox row."""

import math
import os
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import fields, replace
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from twisted_stream.errors import ConfigError, Refused
from twisted_stream.headers import MESSAGE_ID
from twisted_stream.interfaces import Address, Destination, Outgoing, name_of
from twisted_stream.kinds import load_kind
from twisted_stream.message import Headers
from twisted_stream.runtime.destinations import Destinations, Place, Route
from twisted_stream.sql.schema import OUTBOX, Dialect

MAX_TEXT = 1024
"""Bytes in a key or an id, both of which have to fit an index."""

_OPTIONS = frozenset({"text", *Outgoing.__annotations__}) - {
    *("headers", "key", "default_dedup_id", "delay", "sets_delay", "holdup", "origin", "on_finish"),
    "holdup",
}
_TAGGED: dict[str, Callable[[str], Any]] = {
    "base64": lambda text: b64decode(text, validate=True),
    "uuid": UUID,
    "decimal": Decimal,
}
_read_object = msgspec.json.Decoder(dict[str, Any]).decode


class Row(NamedTuple):
    """What the relay reads. It gets plain tuples, in this order."""

    seq: int
    id: str
    destination: str
    address: str | None
    key: str | None
    body: bytes
    content_type: str | None
    headers: str | None
    options: str | None


def insert(dialect: Dialect) -> str:
    return (
        f"insert into {OUTBOX} "
        "(app, id, destination, address, key, body, content_type, headers, options, due_at) "
        f"values (?, ?, ?, ?, ?, ?, ?, ?, ?, {dialect.now} + ?)"
    )


def values_of(app: str, destination: Destination | Route, message: Outgoing) -> tuple[Any, ...]:
    """The parameters of ``insert``. The second is the message's id."""
    headers = dict(message.headers or ())
    given_id = headers.pop(MESSAGE_ID, None)
    options = {k: v for k, v in vars(message).items() if k in _OPTIONS and v is not None}
    if not message.text:
        del options["text"]
    if optional := options.pop("optional_headers", None):
        options["optional_headers"] = _plain(optional)
    try:
        return (
            app,
            os.urandom(16).hex() if given_id is None else storable("id", given_id),
            *_place_of(destination),
            None if message.key is None else storable("key", message.key),
            message.body,
            message.content_type,
            _json(_plain(headers)),
            _json(options),
            float(message.delay) or None,
        )
    except UnicodeError:
        raise ConfigError("a header has a lone surrogate, which is not text; give bytes") from None


def storable(option: str, value: object) -> str:
    """Checked here, since the database's refusal would abort the caller's transaction."""
    if not is_storable(value):
        raise ConfigError(
            f"{option} must be a string of 1 to {MAX_TEXT} bytes in UTF-8, with no NUL in it"
        )
    return str.__str__(value)


def is_storable(value: object) -> bool:
    try:
        return isinstance(value, str) and 0 < len(value.encode()) <= MAX_TEXT and "\0" not in value
    except UnicodeError:
        return False


def add_details(message: Outgoing, headers: str | None, options: str | None) -> None:
    """Put a row's two JSON columns on its message, or raise ``Refused``."""
    try:
        if headers:
            message.headers = {**_typed(_read_object(headers)), **(message.headers or {})}
        if options:
            given = _read_object(options)
            if unknown := given.keys() - _OPTIONS:
                raise ValueError(f"there is no option {min(unknown)!r:.100}")
            vars(message).update(given)
            message.optional_headers = message.optional_headers and _typed(message.optional_headers)
    except (ValueError, TypeError, ArithmeticError, AttributeError, msgspec.DecodeError) as error:
        raise Refused(f"the row's headers or options cannot be read: {error}") from None


def route_of(destinations: Destinations, name: str, address: str | None) -> Route:
    if address is None:
        return destinations.route(name)
    given = _read_object(address)
    kind, topic, exact = given.pop("kind", None), given.pop("topic", 0), given.pop("exact", 0)
    brokers = [it for it in destinations.brokers.values() if kind in (None, it.kind)]
    if kind is None and given.get("broker") in destinations.brokers:
        brokers = [destinations.brokers[given["broker"]]]
    elif kind is None and len(brokers) > 1:
        raise ConfigError('there are several brokers, so the address needs "kind" or "broker"')
    found = load_kind(kind or brokers[0].kind).address(brokers and brokers[0], name, bool(topic))
    found = replace(found, **given)
    if exact and found.broker in destinations.brokers:
        return destinations.route_to(Place(found, found.broker))
    return destinations.route(found)


def _place_of(destination: Destination | Route) -> tuple[str, str | None]:
    if isinstance(destination, str):
        return storable("the destination", destination), None
    if isinstance(destination, Address):
        return name_of(destination), _json(_described(destination))
    # Already renamed for this environment, which must not happen twice.
    found = {**_described(destination.address), "broker": destination.broker, "exact": True}
    return destination.address.name, _json(found)


def _described(address: Address) -> dict[str, Any]:
    described: dict[str, Any] = {"kind": address.kind}
    if address.is_topic:
        described["topic"] = True
    # What is no scalar, such as a queue's topics, concerns only those who read from it.
    for field in fields(address):
        value = getattr(address, field.name)
        is_scalar = type(value) in (str, int, float, bool)
        if is_scalar and field.name != "name" and value != field.default:
            described[field.name] = value
    return described


def _json(fields: dict[str, Any]) -> str | None:
    return msgspec.json.encode(fields).decode() if fields else None


def _plain(headers: Headers) -> dict[str, Any]:
    return {str.__str__(name): _plain_value(name, value) for name, value in headers.items()}


def _plain_value(name: str, value: object) -> object:
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": b64encode(value).decode()}
    if isinstance(value, UUID | Decimal):
        return {"uuid" if isinstance(value, UUID) else "decimal": str(value)}
    raise ConfigError(
        f"the header {name!r} is a {type(value).__name__}; use str, bytes or a finite number"
    )


def _typed(headers: Headers) -> dict[str, Any]:
    return {
        name: _untagged(value) if type(value) is dict else value for name, value in headers.items()
    }


def _untagged(value: dict[str, str]) -> Any:
    if len(value) != 1 or not value.keys() <= _TAGGED.keys():
        raise ValueError(f"an object must have one key, of: {', '.join(_TAGGED)}")
    [(tag, text)] = value.items()
    return _TAGGED[tag](text)
