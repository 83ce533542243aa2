"""One view of annotations, and of the fields of every kind of record class."""

import dataclasses
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
from typing_extensions import is_typeddict


class Field(NamedTuple):
    name: str
    key: str
    """Its name in a body."""
    annotation: Any
    required: bool = True
    argument: str | None = None
    """Its name in a call of a dataclass or attrs class, if it has one."""


def unaliased(annotation: Any) -> Any:
    """What a ``type`` statement stands for."""
    # By name: typing and typing_extensions may each have their own class.
    while type(alias := get_origin(annotation) or annotation).__name__ == "TypeAliasType":
        given = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
        annotation = _filled(alias.__value__, given)
    return annotation


def unwrapped(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """The type beneath aliases and qualifiers, and the ``Annotated`` metadata on the way."""
    metadata: tuple[Any, ...] = ()
    while True:
        annotation = unaliased(annotation)
        if isinstance(annotation, NewType):
            annotation = annotation.__supertype__
        elif get_origin(annotation) in (Annotated, Final, Required, NotRequired):
            metadata += get_args(annotation)[1:]
            annotation = get_args(annotation)[0]
        else:
            return NoneType if annotation is None else annotation, metadata


def bare(annotation: Any) -> Any:
    return unwrapped(annotation)[0]


def class_of(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def is_union(annotation: Any) -> bool:
    return get_origin(annotation) in (Union, UnionType)


def members(annotation: Any) -> list[Any]:
    """The bare members of a union, however nested; any other type is its own one member."""
    annotation = bare(annotation)
    if is_union(annotation):
        return [member for each in get_args(annotation) for member in members(each)]
    return [annotation]


def literal_values(annotation: Any) -> tuple[Any, ...]:
    annotation = bare(annotation)
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def on_the_wire(literal: Any) -> Any:
    return literal.value if isinstance(literal, Enum) else literal


def is_pydantic(cls: Any) -> bool:
    """Whether it is a pydantic model or a pydantic dataclass."""
    return isinstance(cls, type) and "__pydantic_validator__" in vars(cls)


def parts(annotation: Any, *, into_pydantic: bool) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Every type within an annotation, with its metadata."""
    waiting, seen = [annotation], []
    while waiting:
        part, metadata = unwrapped(waiting.pop())
        yield part, metadata
        if part in seen or get_origin(part) is Literal:
            continue
        seen.append(part)
        waiting += [each for each in get_args(part) if each is not ...]
        cls = class_of(part)
        if into_pydantic or not is_pydantic(cls):
            # Unfilled, or a class that holds itself with a longer argument would never end.
            waiting += [field.annotation for field in fields_of(cls) or ()]


def fields_of(annotation: Any) -> tuple[Field, ...] | None:
    """A record's fields in their order, or ``None`` for any other bare type."""
    cls = class_of(annotation)
    fields = _fields(cls) if isinstance(cls, type) else None
    if not fields or cls is annotation:
        return fields
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(annotation), strict=False))
    return tuple(each._replace(annotation=_filled(each.annotation, given)) for each in fields)


def pydantic_fields(cls: Any) -> dict[str, Any]:
    fields: dict[str, Any] = getattr(cls, "model_fields", None) or getattr(
        cls, "__pydantic_fields__", {}
    )
    return fields


def keys_read(name: str, info: Any) -> list[str]:
    """The keys under which pydantic looks for a field, leaving out paths."""
    alias = info.validation_alias or info.alias or name
    paths = [getattr(each, "path", [each]) for each in getattr(alias, "choices", [alias])]
    return [path[0] for path in paths if len(path) == 1]


@lru_cache(1024)
def _fields(cls: Any) -> tuple[Field, ...] | None:
    if is_pydantic(cls):
        return tuple(
            Field(name, [*keys_read(name, info), name][0], info.annotation, info.is_required())
            for name, info in pydantic_fields(cls).items()
        )
    if issubclass(cls, msgspec.Struct):
        names = zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True)
        fields = [Field(name, key, Any) for name, key in names]
    elif dataclasses.is_dataclass(cls):
        fields = [
            Field(f.name, f.name, Any, f.default is f.default_factory, f.name if f.init else None)
            for f in dataclasses.fields(cls)
        ]
    elif hasattr(cls, "__attrs_attrs__"):
        from attr import NOTHING

        fields = [
            Field(f.name, f.name, Any, f.default is NOTHING, f.alias if f.init else None)
            for f in cls.__attrs_attrs__
        ]
    elif is_typeddict(cls):
        required = cls.__required_keys__
        fields = [Field(key, key, Any, key in required, key) for key in cls.__annotations__]
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        fields = [Field(name, name, Any) for name in cls._fields]
    else:
        return None
    try:
        hints = get_type_hints(cls, include_extras=True)
    except Exception:
        # Such a class can still be published, and msgspec refuses it at a declaration.
        hints = {}
    return tuple(each._replace(annotation=hints.get(each.name, Any)) for each in fields)


def _filled(annotation: Any, given: dict[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return given.get(annotation, annotation)
    if given and get_origin(annotation) and (free := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(given.get(each, each) for each in free)]
    return annotation
