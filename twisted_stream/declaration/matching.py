"""The ``when`` option: which messages of a shared source are one handler's."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from twisted_stream.errors import ConfigError

Conditions = Mapping[str, frozenset[str]]
"""For each header, the values that match. Every header has to."""

_VALUES = (str, bytes, int, Enum)


def conditions_of(option: str, when: Any) -> Conditions:
    shape = f'{option} must map header names to a value or a set of them, as {{"type": "paid"}}'
    if not (isinstance(when, Mapping) and when):
        raise ConfigError(shape)
    conditions = {}
    for name, wanted in when.items():
        values = wanted if isinstance(wanted, set | frozenset | list | tuple) else [wanted]
        if not (isinstance(name, str) and values and all(isinstance(v, _VALUES) for v in values)):
            raise ConfigError(shape)
        conditions[name] = frozenset(map(as_text, values))
    return conditions


def as_text(value: object) -> str:
    """Senders type a header as they please, so values are compared as text."""
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        return as_text(value.value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, int) else str(value)


def overlap(one: Conditions, other: Conditions) -> bool:
    """Whether some message could match both."""
    return all(one[name] & other[name] for name in one.keys() & other.keys())
