"""Finding the values that msgspec or pydantic would change in silence on the way out."""

from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import NoneType
from typing import Any, get_args
from uuid import UUID

import msgspec

from twisted_stream.codecs.annotations import (
    class_of,
    fields_of,
    is_pydantic,
    keys_read,
    literal_values,
    parts,
    pydantic_fields,
)

_EXACT = frozenset(
    {str, int, bool, NoneType, bytes, bytearray, date, datetime, time, timedelta, UUID}
    | {msgspec.UnsetType}
)
COLLECTIONS = (list, tuple, set, frozenset)


def risks(annotation: Any) -> set[Any]:
    """What its values need a look for: ``float``, ``Decimal``, or ``Any`` for all the rest."""
    found: set[Any] = set()
    for part, _ in parts(annotation, into_pydantic=True):
        cls = class_of(part)
        if part in (float, Decimal):
            found.add(part)
        elif fields_of(cls) is not None:
            if is_pydantic(cls) or _flaw(cls) or _has_class_tag(cls):
                found.add(Any)
        elif not get_args(part) and not (
            isinstance(part, type) and (part in _EXACT or issubclass(part, (Enum, PurePath)))
        ):
            found.add(Any)
    return found


class Finder:
    """Looks through a value, skipping the fields whose annotations rule out a loss."""

    def __init__(self, *finite: type) -> None:
        """``finite`` are the kinds of number for which the format has no infinity or NaN."""
        self.finite = frozenset(finite)
        self._safe = _EXACT | ({float, Decimal} - self.finite)
        self.watched = lru_cache(1024)(self._watched)

    def find(self, value: Any, found: list[Any]) -> list[Any]:
        """Add the numbers that are not finite, the secrets, the outermost pydantic objects, and
        the dataclasses whose tag msgspec would leave out.

        Raises ``TypeError`` at an object whose class cannot make the trip.
        """
        cls: Any = type(value)
        if isinstance(value, dict):
            items: Any = value.values()
        elif isinstance(value, COLLECTIONS):
            items = value
        elif isinstance(value, (float, Decimal)):
            if cls not in self._safe and not Decimal(value).is_finite():
                found.append(value)
            return found
        elif (names := self.watched(cls)) is None:
            found.append(value)
            return found
        else:
            if _has_class_tag(cls):
                found.append(value)
            items = [getattr(value, name, None) for name in names]
        safe = self._safe
        for item in items:
            kind = type(item)
            # Only a finite float less itself is zero.
            if kind not in safe and (kind is not float or item - item):
                self.find(item, found)
        return found

    def within(self, model: Any) -> list[Any]:
        """The numbers, as text, and the secrets that ``find`` sees in a pydantic object."""
        cls: Any = type(model)
        if not (names := _model_fields(cls, self.finite)):
            return []
        fragile = []
        for each in self.find([getattr(model, name, None) for name in names], []):
            if is_pydantic(type(each)):
                fragile += self.within(each)
            elif isinstance(each, (float, Decimal)):
                fragile.append(str(each))
            elif is_secret(each):
                fragile.append(each)
        return fragile

    def _watched(self, cls: type) -> tuple[str, ...] | None:
        """The fields to look in; ``None`` for an object that is itself a find."""
        if is_pydantic(cls) or is_secret(cls):
            return None
        return _risky_fields(cls, self.finite)


def _risky_fields(cls: type, finite: frozenset[type]) -> tuple[str, ...]:
    if flaw := _flaw(cls):
        raise TypeError(flaw)
    return tuple(f.name for f in fields_of(cls) or () if risks(f.annotation) & {Any, *finite})


@lru_cache(1024)
def _model_fields(cls: type, finite: frozenset[type]) -> tuple[str, ...]:
    infos = pydantic_fields(cls)
    names = [name for name in _risky_fields(cls, finite) if infos[name].exclude is not True]
    return (*names, "__pydantic_extra__") if _config(cls).get("extra") == "allow" else (*names,)


def is_secret(value: Any) -> bool:
    return hasattr(value, "get_secret_value")


@lru_cache(1024)
def _has_class_tag(cls: Any) -> bool:
    """Whether a ``Literal`` field has ``init=False``: its default stays on the class."""
    return (
        is_dataclass(cls)
        and "__slots__" not in vars(cls)
        and any(not f.argument and literal_values(f.annotation) for f in fields_of(cls) or ())
    )


def _config(cls: type) -> Any:
    return getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})


def _flaw(cls: type) -> str | None:
    """Why no instance of a class arrives whole."""
    for field in getattr(cls, "__attrs_attrs__", ()):
        if field.name.startswith("_") and field.init:
            return (
                f"{cls.__name__}.{field.name} is private, and would be left out; "
                "drop the underscore, or give it init=False if it need not travel"
            )
    if not is_pydantic(cls):
        return None
    config = _config(cls)
    by_name = config.get("populate_by_name") or config.get("validate_by_name")
    for name, info in pydantic_fields(cls).items():
        written = info.serialization_alias or info.alias or name
        read = keys_read(name, info) if config.get("validate_by_alias", True) else [name]
        if written not in read and not (by_name and written == name) and info.exclude is not True:
            return (
                f'{cls.__name__}.{name} is written as "{written}" but not read by that name; '
                "give it one alias for both ways, or publish the dict from model_dump()"
            )
    return None
