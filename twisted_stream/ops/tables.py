"""From TOML's plain values to typed tables, with errors that name the key and quote no value."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces.config import File, Table
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.values import check_names

T = TypeVar("T", bound=Table)


@contextmanager
def inside(where: str) -> Iterator[None]:
    """Put a table's heading before the errors that are raised."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(printable(f"[{where}]: {error}")) from None


def as_table(value: object, where: str, example: str | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a table, under a heading such as [{example or where}]")
    return value


def types_of(shape: type[Table]) -> dict[str, Any]:
    return {each.name: each.type for each in msgspec.structs.fields(shape)}


def read_table(shape: type[T], value: object, where: str, folder: Path) -> T:
    values = read_keys(types_of(shape), as_table(value, where), where, folder)
    with inside(where):
        for field in msgspec.structs.fields(shape):
            if field.required and field.name not in values:
                raise ConfigError(f"{field.name} is missing; give {_description(field.type)}")
        return shape(**values)


def read_keys(
    types: Mapping[str, Any], raw: Mapping[str, object], where: str, folder: Path
) -> dict[str, Any]:
    """The values of the keys that are given. One whose type is a ``Table`` is read as one."""
    with inside(where):
        for key in raw.keys() & {"app", "shutdown_timeout", "workers"} - types.keys():
            raise ConfigError(f"{key} belongs at the top of the file, above the first [table]")
        check_names(raw, list(types))
    values = {}
    for key, value in raw.items():
        wanted = _without_none(types[key])
        if _is_table(wanted) and isinstance(value, dict):
            values[key] = read_table(wanted, value, f"{where}.{key}", folder)
            continue
        with inside(where):
            value_read = convert(value, wanted, key)
        values[key] = str(folder / value_read) if wanted == File else value_read
    return values


def convert(value: object, annotation: Any, key: str) -> Any:
    try:
        # Not strict, since substitution gives numbers and booleans as strings.
        return msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        raise ConfigError(f"{key} must be {_description(annotation)}") from None


def _description(annotation: Any) -> str:
    wanted = _without_none(annotation)
    if _is_table(wanted):
        return f"a table, such as {{{', '.join(f'{key} = ...' for key in types_of(wanted))}}}"
    for meta in getattr(wanted, "__metadata__", ()):
        if isinstance(meta, msgspec.Meta) and meta.description:
            return meta.description
    return f"a value of type {wanted.__name__ if isinstance(wanted, type) else wanted}"


def _without_none(annotation: Any) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    members = [each for each in get_args(annotation) if each is not NoneType]
    return members[0] if is_union and len(members) == 1 else annotation


def _is_table(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Table)
