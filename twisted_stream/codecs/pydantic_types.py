"""Which annotations pydantic reads, and reading with it.

A user's model has already imported pydantic; nobody else should pay for it.
"""

import sys
from collections.abc import Callable
from enum import Enum
from typing import Any, get_args

import msgspec

from twisted_stream.codecs.annotations import (
    bare,
    class_of,
    fields_of,
    is_pydantic,
    literal_values,
    parts,
    pydantic_fields,
    unwrapped,
)
from twisted_stream.codecs.lookalikes import lookalikes
from twisted_stream.codecs.reasons import pydantic_reason

_METADATA_FROM = ("pydantic", "annotated_types")


def pydantic_adapter(annotation: Any, *, hooked: bool = False) -> Any:
    """A ``TypeAdapter`` if pydantic is to read the whole annotation, else ``None``.

    msgspec can hand pydantic a model, but would pass over its constraints and dataclasses in
    silence. ``hooked`` says that the user's ``dec_hook`` takes the classes that msgspec does not.
    """
    found = list(parts(annotation, into_pydantic=False))
    need = next(filter(None, (_only_pydantic(*each, hooked) for each in found)), None)
    clash = next(filter(None, (_only_msgspec(*each) for each in found)), None)
    if need and clash:
        raise TypeError(
            f"{need} needs pydantic, and {clash} needs msgspec; "
            "make it all a pydantic model, or state constraints with msgspec.Meta"
        )
    if not need:
        if clash or not any(is_pydantic(part) for part, _ in found):
            return None
        if not _names_a_model(annotation) and _suits_msgspec(annotation):
            return None
    pydantic = sys.modules.get("pydantic")
    if pydantic is None:
        raise TypeError(f"nothing would check {need}; state constraints with msgspec.Meta")
    return pydantic.TypeAdapter(annotation)


def check_readable(annotation: Any) -> None:
    """Raises ``TypeError`` if pydantic would misread payloads of this type."""
    # Within a model, each publish is checked. Outside one, the publisher never sees the union.
    for part, metadata in parts(annotation, into_pydantic=False):
        if not any(getattr(each, "discriminator", None) for each in metadata):
            _check_union(part)
    _check_enum_tags(annotation)


def _check_enum_tags(annotation: Any) -> None:
    """pydantic compares a ``Literal`` with what the body holds, which a plain enum never equals."""
    for record, _ in parts(annotation, into_pydantic=True):
        if is_pydantic(record) and _may_convert(record):
            continue
        for field in fields_of(record) or ():
            for tag in literal_values(field.annotation):
                if isinstance(tag, Enum) and tag != tag.value:
                    raise TypeError(
                        f"pydantic cannot read {tag} in {class_of(record).__name__}.{field.name}; "
                        f"make {type(tag).__name__} a StrEnum or an IntEnum"
                    )


def validator(adapter: Any, annotation: Any, *, of_json: bool) -> Callable[[Any], Any]:
    """A function from JSON text, or else from plain values, whose errors quote nothing."""
    invalid = sys.modules["pydantic"].ValidationError
    check = adapter.validator.validate_json if of_json else _of_plain(adapter.validator, invalid)
    names = set()
    for part, _ in parts(annotation, into_pydantic=True):
        names.add(getattr(part, "__name__", ""))
        names.update(name for field in fields_of(part) or () for name in (field.name, field.key))

    def validate(value: Any) -> Any:
        try:
            return check(value)
        except invalid as error:
            raise msgspec.ValidationError(pydantic_reason(error, names)) from None

    return validate


def _check_union(part: Any) -> None:
    if pair := next(lookalikes(part), None):
        chosen, sent = (getattr(each, "__name__", each) for each in pair)
        raise TypeError(
            f"{sent} could arrive as {chosen}, since one body fits both; give each class of "
            "the union the same Literal field with its own value, or keep only one of the two"
        )


def _may_convert(cls: Any) -> bool:
    """Whether it has validators of its own that see the body's values first."""
    own = cls.__pydantic_decorators__
    modes = [it.info.mode for it in (own.field_validators | own.model_validators).values()]
    attached = [each for info in pydantic_fields(cls).values() for each in info.metadata]
    return bool(set(modes) - {"after"}) or any(hasattr(each, "func") for each in attached)


def _of_plain(core: Any, invalid: type[Any]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        try:
            return core.validate_python(value)
        except invalid as error:
            # A strict model takes a date as text, or a tuple as an array, only from JSON.
            kinds = [each["type"] for each in error.errors()]
            if not all(kind.endswith(("_type", "is_instance_of")) for kind in kinds):
                raise
            try:
                text = msgspec.json.encode(value)
                faithful = msgspec.json.decode(text) == value
            except TypeError:
                faithful = False
            if not faithful:
                raise error from None
            return core.validate_json(text)

    return check


def _only_pydantic(part: Any, metadata: tuple[Any, ...], hooked: bool) -> str | None:
    cls = class_of(part)
    if is_pydantic(cls):
        if hasattr(cls, "__dataclass_fields__"):
            return f"the pydantic dataclass {cls.__name__}"
    elif fields_of(cls) is not None:
        metadata += tuple(_field_infos(cls))
    elif not hooked and isinstance(cls, type) and _is_pydantics(cls):
        return cls.__name__
    for each in metadata:
        if _is_pydantics(type(each)):
            return f"the constraint {type(each).__name__}"
    return None


def _field_infos(cls: Any) -> list[Any]:
    """The ``pydantic.Field(...)`` in a class that is not pydantic's."""
    given = [each.default for each in getattr(cls, "__dataclass_fields__", {}).values()]
    given += [each for field in fields_of(cls) or () for each in unwrapped(field.annotation)[1]]
    infos = [each for each in given if type(each).__name__ == "FieldInfo"]
    if any(info.alias or info.validation_alias for info in infos):
        raise TypeError(
            f"{cls.__name__} would be read by its aliases and written without them; "
            "make it a pydantic dataclass or model"
        )
    return infos


def _is_pydantics(cls: type) -> bool:
    return cls.__module__.startswith(_METADATA_FROM) or hasattr(cls, "__get_pydantic_core_schema__")


def _only_msgspec(part: Any, metadata: tuple[Any, ...]) -> str | None:
    cls = class_of(part)
    if any(isinstance(each, msgspec.Meta) for each in metadata):
        return "msgspec.Meta"
    # msgspec writes bytes as base64, which pydantic would take for the bytes themselves.
    if isinstance(cls, type) and (
        issubclass(cls, (msgspec.Struct, bytes, bytearray)) or hasattr(cls, "__attrs_attrs__")
    ):
        return cls.__name__
    if not is_pydantic(cls):
        for field in getattr(cls, "__dataclass_fields__", {}).values():
            if not field.init:
                return f"{cls.__name__}.{field.name}, which has init=False,"
    return None


def _names_a_model(annotation: Any) -> bool:
    annotation = bare(annotation)
    return is_pydantic(annotation) or any(map(_names_a_model, get_args(annotation)))


def _suits_msgspec(annotation: Any) -> bool:
    try:
        msgspec.json.Decoder(annotation)
    except TypeError:
        return False
    return True
