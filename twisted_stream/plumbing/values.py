"""Checks for the plain values that options take."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from twisted_stream.errors import ConfigError

Duration = float | timedelta


def seconds(option: str, value: object, *, zero: bool = True) -> float:
    """Return a duration, given in seconds or as a ``timedelta``, in seconds."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise ConfigError(f"{option}={value!r} is not a duration; give seconds or a timedelta")
    if not 0 <= number < math.inf or not (zero or number):
        least = "zero or more" if zero else "more than zero"
        raise ConfigError(f"{option}={value!r} must be finite and {least}")
    return number


def count(option: str, value: object, *, least: int = 1) -> int:
    """Return ``value`` if it is a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{option}={value!r} must be a whole number, {least} or more")
    return value


def check_names(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            raise ConfigError(f"unknown option {name!r}; {advice}")


def listed_payloads(payloads: Iterable[Any]) -> list[Any]:
    """What ``publish_all`` is given, unless it is one payload that happens to be iterable."""
    is_one = isinstance(payloads, str | bytes | bytearray | memoryview | Mapping)
    if is_one or hasattr(type(payloads), "model_fields") or not isinstance(payloads, Iterable):
        raise ConfigError("publish_all takes a list of payloads; for one, use publish")
    return list(payloads)


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None}
