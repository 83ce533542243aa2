"""Other languages' ways to write a value, put in ours after a body has failed to decode."""

import re
from collections.abc import Mapping, Sequence, Set
from datetime import datetime, time
from typing import Any, get_args

import msgspec

from twisted_stream.codecs.annotations import (
    Field,
    class_of,
    fields_of,
    literal_values,
    members,
    on_the_wire,
)

# Java leaves out seconds that are zero. .NET's greatest time would round up to the year 10000.
_NO_SECONDS = r"\d\d:\d\d"
_ZONE = r"(Z|[+-]\d\d:\d\d)?"
_TIMES: dict[Any, re.Pattern[str]] = {
    datetime: re.compile(rf"(\d{{4}}-\d\d-\d\d[T ]{_NO_SECONDS}|9999-12-31T23:59:59\.\d+){_ZONE}"),
    time: re.compile(_NO_SECONDS + _ZONE),
}


def mended(value: Any, annotation: Any, *, serde: bool) -> Any:
    """Plain values, with what ``annotation`` would refuse rewritten where its meaning is clear.

    ``serde`` also takes an array for a record or for bytes, as Rust writes them.
    """
    if not isinstance(value, (str, list, dict)):
        return value
    kinds = _kinds(annotation)
    if isinstance(value, str):
        for kind in kinds:
            if kind in (datetime, time) and str not in kinds and _TIMES[kind].fullmatch(value):
                return _time(kind, value)
        return value
    for kind in kinds:
        if (types := _item_types(kind, value)) is None:
            continue
        if isinstance(value, dict):
            return {key: mended(each, types[0], serde=serde) for key, each in value.items()}
        return [mended(each, of, serde=serde) for each, of in zip(value, types, strict=False)]
    if isinstance(value, list):
        if not serde:
            return value
        if bytes in kinds or bytearray in kinds:
            return bytes(value) if all(type(n) is int and 0 <= n < 256 for n in value) else value
    for kind in kinds:
        if (record := _as_record(kind, value)) is not None:
            hints = {field.key: field.annotation for field in fields_of(kind) or ()}
            return {k: mended(v, hints.get(k, Any), serde=serde) for k, v in record.items()}
    return value


def array_order(record: Any) -> list[Field]:
    """A record's fields as serde orders them: a tag, which has one value, comes first."""

    def is_tag(field: Field) -> bool:
        values = literal_values(field.annotation)
        return len(values) == 1 and isinstance(on_the_wire(values[0]), str)

    fields = list(fields_of(record) or ())
    tags = [field for field in fields if is_tag(field)][:1]
    return tags + [field for field in fields if field not in tags]


def struct_tag(cls: Any) -> dict[Any, Any]:
    config = cls.__struct_config__ if issubclass(cls, msgspec.Struct) else None
    return {config.tag_field: config.tag} if config and config.tag is not None else {}


def _kinds(annotation: Any) -> list[Any]:
    kinds = []
    for kind in members(annotation):
        is_root = getattr(kind, "__pydantic_root_model__", False)
        kinds += members(kind.model_fields["root"].annotation) if is_root else [kind]
    return kinds


def _time(kind: Any, text: str) -> Any:
    try:
        return kind.fromisoformat(text).isoformat()
    except ValueError:
        return text


def _is_positional(cls: Any) -> bool:
    return issubclass(cls, tuple) or (
        issubclass(cls, msgspec.Struct) and cls.__struct_config__.array_like
    )


def _item_types(kind: Any, value: list[Any] | dict[Any, Any]) -> list[Any] | None:
    """The types of the items, if ``kind`` is a container of this shape."""
    cls, arguments, fields = class_of(kind), get_args(kind), fields_of(kind)
    if not isinstance(cls, type):
        return None
    if isinstance(value, dict):
        return list(arguments[1:] or [Any]) if fields is None and issubclass(cls, Mapping) else None
    rest = [Any] * len(value)
    if fields is not None:
        types = [Any for _ in struct_tag(cls)] + [field.annotation for field in fields]
        return types + rest if _is_positional(cls) else None
    if cls is tuple and ... not in arguments:
        return [*arguments, *rest]
    if issubclass(cls, (Sequence, Set)) and not issubclass(cls, (str, bytes, bytearray)):
        return list(arguments[:1]) * len(value) or rest
    return None


def _as_record(kind: Any, value: list[Any] | dict[Any, Any]) -> dict[Any, Any] | None:
    """``value`` by its keys, if ``kind`` is a record whose tags it bears."""
    fields = fields_of(kind)
    if fields is None or _is_positional(class_of(kind)):
        return None
    tag = struct_tag(class_of(kind))
    if isinstance(value, list):
        keys = [*tag, *(field.key for field in array_order(kind))]
        if len(value) > len(keys):
            return None
        value = dict(zip(keys, value, strict=False))
    allowed = {key: [each] for key, each in tag.items()}
    allowed |= {f.key: list(map(on_the_wire, literal_values(f.annotation))) for f in fields}
    fits = all(value[key] in tags for key, tags in allowed.items() if tags and key in value)
    return value if fits else None
