"""Telling records apart by a ``Literal`` field, which msgspec does only for its own tags."""

from collections.abc import Callable
from enum import Enum
from types import NoneType
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from twisted_stream.codecs.annotations import (
    Field,
    class_of,
    fields_of,
    literal_values,
    members,
    on_the_wire,
)

Decoder = Callable[[bytes], Any]
Build = Callable[[Any], Decoder]


def tagged_decoder(annotation: Any, build: Build) -> Decoder | None:
    """A decoder for a union of records, and perhaps ``None``; ``build`` makes each member's."""
    records = [member for member in members(annotation) if member is not NoneType]
    if len(records) < 2 or not all(fields_of(each) is not None for each in records):
        return None
    if any(_is_msgspecs(class_of(each)) for each in records):
        return None
    if (key := shared_tag(records)) is None:
        raise TypeError("each member of a union needs the same Literal field, with its own value")
    decoders = zip(map(build, records), map(_tags, records), strict=True)
    by_tag = {tag: decode for decode, each in decoders for tag in each[key]}
    holder: Any = msgspec.defstruct("Tag", [("tag", Literal[tuple(by_tag)])], rename={"tag": key})
    read_tag = build(holder | None if NoneType in members(annotation) else holder)
    return lambda body: None if (it := read_tag(body)) is None else by_tag[it.tag](body)


def shared_tag(records: list[Any]) -> str | None:
    """The key of a ``Literal`` field that each record has, with values of its own."""
    literals = [_tags(record) for record in records]
    for key in literals[0]:
        tags = [tag for each in literals for tag in each.get(key, ())]
        if all(key in each for each in literals) and len(set(tags)) == len(tags):
            return key
    return None


def stand_in(record: Any) -> Any:
    """For a record with a ``Literal`` of enum members, a ``TypedDict`` that msgspec can read."""
    fields = fields_of(record) or ()
    if not any(map(_enum_tags, fields)) or issubclass(class_of(record), (msgspec.Struct, tuple)):
        return None
    hints = {}
    for field in fields:
        tags = tuple(_enum_tags(field))
        hint: Any = Literal[tags] if tags else field.annotation
        hints[field.key] = hint if field.required else NotRequired[hint]
    return TypedDict(class_of(record).__name__, hints)  # type: ignore[operator]


def enum_tagged_decoder(annotation: Any, build: Build) -> Decoder | None:
    """A decoder for one such record, and perhaps ``None``."""
    records = [member for member in members(annotation) if member is not NoneType]
    if len(records) != 1 or (plain := stand_in(records[0])) is None:
        return None
    read = build(plain | None if NoneType in members(annotation) else plain)
    cls = class_of(records[0])
    fields = [(field, _enum_tags(field)) for field in fields_of(records[0]) or ()]

    def decode(body: bytes) -> Any:
        if (values := read(body)) is None:
            return None
        given = [
            (field, tags[values[field.key]] if tags else values[field.key])
            for field, tags in fields
            if field.key in values
        ]
        record = cls(**{field.argument: value for field, value in given if field.argument})
        for field, value in given:
            if not field.argument:
                object.__setattr__(record, field.name, value)
        return record

    return decode


def _is_msgspecs(cls: Any) -> bool:
    """Whether msgspec has its own way to tell this member from the others."""
    if issubclass(cls, msgspec.Struct):
        config = cls.__struct_config__
        return config.tag is not None or config.array_like
    return issubclass(cls, tuple)


def _tags(record: Any) -> dict[str, list[Any]]:
    return {
        field.key: [on_the_wire(value) for value in values]
        for field in fields_of(record) or ()
        if (values := literal_values(field.annotation))
    }


def _enum_tags(field: Field) -> dict[Any, Any]:
    values = literal_values(field.annotation)
    if not any(isinstance(value, Enum) for value in values):
        return {}
    return {on_the_wire(value): value for value in values}
