"""The payload annotations that msgspec does not decode by itself."""

import sys
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

Decoder = Callable[[bytes], Any]


def pydantic_adapter(payload_type: Any) -> Any:
    """A ``TypeAdapter`` if the annotation involves a pydantic class, else ``None``."""
    # A user's model has already imported pydantic; nobody else should pay for it.
    pydantic = sys.modules.get("pydantic")
    if pydantic is None or not _involves_pydantic(payload_type):
        return None
    return pydantic.TypeAdapter(payload_type)


def _involves_pydantic(annotation: Any) -> bool:
    return hasattr(annotation, "__pydantic_validator__") or any(
        _involves_pydantic(argument) for argument in get_args(annotation)
    )


def tagged_decoder(payload_type: Any, decoder: Callable[[Any], Decoder]) -> Decoder | None:
    """Decode a union of plain classes by the ``Literal`` field that tells them apart."""
    if get_origin(payload_type) is Annotated:
        payload_type = get_args(payload_type)[0]
    members = get_args(payload_type)
    if get_origin(payload_type) not in (Union, UnionType) or not all(map(_is_record, members)):
        return None
    literals = [_literal_fields(member) for member in members]
    for field in literals[0]:
        tags = [tag for fields in literals for tag in fields.get(field, ())]
        if all(field in fields for fields in literals) and len(set(tags)) == len(tags):
            break
    else:
        raise TypeError("each member of a union needs the same Literal field, with its own value")
    by_tag = {
        tag: decoder(member)
        for member, fields in zip(members, literals, strict=True)
        for tag in fields[field]
    }
    read_tag = decoder(
        msgspec.defstruct("Tag", [("tag", Literal[tuple(tags)])], rename={"tag": field})
    )
    return lambda body: by_tag[read_tag(body).tag](body)


def _is_record(member: Any) -> bool:
    return (
        isinstance(member, type)
        and hasattr(member, "__annotations__")
        and not issubclass(member, msgspec.Struct)
    )


def _literal_fields(member: type) -> dict[str, tuple[Any, ...]]:
    hints = get_type_hints(member)
    return {name: get_args(hint) for name, hint in hints.items() if get_origin(hint) is Literal}
