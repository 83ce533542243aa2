"""The members of a union that look alike in a body. msgspec refuses them, and pydantic guesses."""

import sys
from collections.abc import Collection, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import permutations
from pathlib import PurePath
from types import NoneType
from typing import Any, get_args

import msgspec

from twisted_stream.codecs.annotations import (
    class_of,
    fields_of,
    is_pydantic,
    literal_values,
    members,
    on_the_wire,
    parts,
    pydantic_fields,
)
from twisted_stream.codecs.unions import shared_tag

_ANY_TEXT = (str, bytes, PurePath)
_TIMES = (date, time, timedelta)
_Seen = dict[tuple[type, type], bool]
"""The pairs of records judged so far. One that holds itself counts as alike meanwhile."""


def lookalikes(union: Any) -> Iterator[tuple[Any, Any]]:
    """Each member that may be chosen for a value of another, with that other."""
    kinds = members(union)
    if _share_a_tag(kinds):
        return
    # Both ways, since typing's caches take A | B and B | A for one.
    for chosen, sent in permutations(kinds, 2):
        is_number = chosen in (int, float) and sent in (int, float)
        # A literal that is taken for plain text is still the same value.
        is_exact = is_number or all(each is str or literal_values(each) for each in (chosen, sent))
        if chosen != sent and not is_exact and _may_take(chosen, sent, {}):
            yield chosen, sent


def check_as_arrays(annotation: Any) -> None:
    """Raises ``TypeError`` at a union that needs the names which arrays leave out."""
    for part, _ in parts(annotation, into_pydantic=False):
        kinds = [it for it in members(part) if _form(it) == "array" or fields_of(it) is not None]
        nameless = [it for it in kinds if _form(it) == "object" and not _stays_a_map(class_of(it))]
        have_tags = all(_is_subclass(class_of(it), msgspec.Struct) for it in kinds)
        if nameless and len(kinds) > 1 and not (have_tags or _share_a_tag(kinds)):
            raise TypeError(
                f"as an array, {class_of(nameless[0]).__name__} is not told from the rest of its "
                "union; make each member a class with the same Literal field, or drop arrays=True"
            )


def _stays_a_map(record: Any) -> bool:
    return is_pydantic(record) or _is_subclass(record, dict)


def key_types(part: Any) -> list[Any]:
    """The members of a mapping's key; none for any other type."""
    return members(get_args(part)[0]) if _is_mapping(part) and get_args(part) else []


def _is_mapping(part: Any) -> bool:
    return _form(part) == "object" and fields_of(part) is None


@lru_cache(1024)
def doubtful_fields(cls: type) -> tuple[str, ...]:
    """The fields that pydantic may not read back as it wrote them."""
    infos = pydantic_fields(cls) if is_pydantic(cls) else {}
    return tuple(
        field.name
        for field in fields_of(cls) or ()
        if getattr(info := infos.get(field.name), "exclude", None) is not True
        and (
            _holds_json(getattr(info, "metadata", ()))
            or any(_is_doubtful(*each) for each in parts(field.annotation, into_pydantic=True))
        )
    )


@lru_cache(1024)
def is_doubtful(cls: type) -> bool:
    return _is_doubtful(cls, ()) or bool(doubtful_fields(cls))


def are_alike(sent: Any, back: Any) -> bool:
    """Whether each union made the same choice. Values are left to the model's validators."""
    if sent == back:
        return True
    if type(sent) is not type(back):
        return False
    cls: Any = type(sent)
    if fields_of(cls) is not None:
        names = doubtful_fields(cls)
        return all(are_alike(getattr(sent, name), getattr(back, name)) for name in names)
    if isinstance(sent, dict):
        return sent.keys() == back.keys() and all(are_alike(sent[k], back[k]) for k in sent)
    if isinstance(sent, (set, frozenset)):
        return set(map(type, sent)) == set(map(type, back))
    return not isinstance(sent, (list, tuple)) or all(map(are_alike, sent, back))


def _is_doubtful(part: Any, metadata: tuple[Any, ...]) -> bool:
    if is_pydantic(part):
        config = getattr(part, "model_config", {})
        if config.get("extra") == "forbid" and part.__pydantic_decorators__.computed_fields:
            return True
        return any(_holds_json(info.metadata) for info in pydantic_fields(part).values())
    keys = key_types(part)
    odd_keys = len(keys) > 1 or any(_form(key) == "array" for key in keys)
    return odd_keys or _holds_json(metadata) or any(lookalikes(part))


def _holds_json(metadata: Collection[Any]) -> bool:
    """``pydantic.Json`` is read from text, and written as what the text held."""
    return any(type(each).__name__ == "Json" for each in metadata)


def _share_a_tag(kinds: list[Any]) -> bool:
    """Spares a wide union the comparison of every pair."""
    records = [kind for kind in kinds if kind is not NoneType]
    return len(records) > 1 and shared_tag(records) is not None


def _may_take(chosen: Any, sent: Any, seen: _Seen) -> bool:
    if chosen == sent or Any in (chosen, sent):
        return True
    ours, theirs = _values(chosen), _values(sent)
    if ours and theirs:
        return any(value in theirs for value in ours)
    if ours or theirs:
        other = sent if ours else chosen
        kind = str if _is_subclass(other, _ANY_TEXT) else other
        return any(type(value) is kind for value in ours or theirs)
    # A Decimal is written as text that pydantic also takes for a float or a time.
    if Decimal in (chosen, sent) and any(
        _is_subclass(it, (float, *_TIMES)) for it in (chosen, sent)
    ):
        return True
    form = _form(chosen)
    if form != _form(sent):
        return False
    if form == "text":
        are_times = _is_subclass(chosen, _TIMES) and _is_subclass(sent, _TIMES)
        return are_times or _is_subclass(chosen, _ANY_TEXT) or _is_subclass(sent, _ANY_TEXT)
    if form != "object" or _is_mapping(chosen) or _is_mapping(sent):
        return True
    pair = (class_of(chosen), class_of(sent))
    if pair not in seen:
        seen[pair] = True
        seen[pair] = _record_may_take(chosen, sent, seen)
    return seen[pair]


def _record_may_take(chosen: Any, sent: Any, seen: _Seen) -> bool:
    written = {field.key: field for field in fields_of(sent) or ()}
    # A field that has an alias may be read by its name too.
    read = {f.key if f.key in written else f.name: f for f in fields_of(chosen) or ()}
    if any(field.required and key not in written for key, field in read.items()):
        return False
    if _counts_fields() and written.keys() - read.keys():
        return False
    return all(
        any(
            (_converts(ours) and _converts(theirs)) or _may_take(ours, theirs, seen)
            for ours in members(read[key].annotation)
            for theirs in members(written[key].annotation)
        )
        for key in read.keys() & written.keys()
    )


def _converts(member: Any) -> bool:
    """In a field, pydantic turns one kind of plain value into another, so that tells nothing."""
    return not (member is NoneType or _values(member) or _form(member) in ("object", "array"))


def _counts_fields() -> bool:
    """Whether pydantic prefers the member that uses most of a body, and not the first that fits."""
    return tuple(map(int, sys.modules["pydantic"].VERSION.split(".")[:2])) >= (2, 8)


def _values(member: Any) -> list[Any]:
    return list(map(on_the_wire, member if _is_enum(member) else literal_values(member)))


def _form(member: Any) -> str:
    cls = class_of(member)
    if cls in (NoneType, bool):
        return str(cls)
    if cls in (int, float):
        return "number"
    if _is_subclass(cls, tuple):
        return "array"
    if fields_of(member) is not None or _is_subclass(cls, Mapping):
        return "object"
    is_array = _is_subclass(cls, Collection) and not _is_subclass(cls, (str, bytes, Enum))
    return "array" if is_array else "text"


def _is_enum(member: Any) -> bool:
    return _is_subclass(member, Enum)


def _is_subclass(cls: Any, of: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, of)
