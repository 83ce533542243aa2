"""Payload types as AsyncAPI schemas, which are JSON Schema draft 7."""

import re
from collections.abc import Container, Mapping
from functools import partial
from typing import Any, Literal, get_args

import msgspec

from twisted_stream.codecs.annotations import bare, is_union, unaliased
from twisted_stream.codecs.payload_types import is_path
from twisted_stream.codecs.pydantic_types import pydantic_adapter
from twisted_stream.codecs.unions import stand_in

Json = dict[str, Any]
Mode = Literal["validation", "serialization"]
"""Whether the payload is read or written; a pydantic model may have a shape for each."""

_LOCAL = "#/$defs/"
_SHARED = "#/components/schemas/"

# The keywords that hold schemas. Any other holds data, which must stay as it is.
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "contains"),
    *("additionalProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties"}


def free_key(name: str, taken: Container[str]) -> str:
    """A key like ``name``, not yet taken, that any map allows and no ``$ref`` has to escape."""
    key = stem = re.sub(r"[^A-Za-z0-9_-]", "_", name) or "_"
    number = 1
    while key in taken:
        number += 1
        key = f"{stem}_{number}"
    return key


def type_name(annotation: Any) -> str:
    if is_union(annotation):
        return "Or".join(map(type_name, get_args(annotation)))
    if hasattr(annotation, "__metadata__"):
        return type_name(annotation.__origin__)
    return str(getattr(annotation, "__name__", "Message"))


class Schemas:
    """Makes schemas, and gathers the named ones that they refer to."""

    def __init__(self) -> None:
        self.components: Json = {}

    def of(self, annotation: Any, mode: Mode) -> Json:
        """Never fails: a type that has no schema gets one that allows anything."""
        annotation = unaliased(annotation)
        try:
            schema = self._generate(annotation, mode)
        except Exception:
            # msgspec knows no unions of plain classes, which the kit tells apart by a Literal.
            if is_union(union := bare(annotation)):
                return {"anyOf": [self.of(member, mode) for member in get_args(union)]}
            return _unknown(annotation)
        return self._adopt(schema, schema.pop("$defs", {}))

    def _generate(self, annotation: Any, mode: Mode) -> Json:
        if adapter := pydantic_adapter(annotation):
            schema = adapter.json_schema(mode=mode)
        else:
            hook = partial(self._custom, mode)
            schema = msgspec.json.schema(stand_in(annotation) or annotation, schema_hook=hook)
        # Defaults and examples may be any Python value.
        plain: Json = msgspec.json.decode(msgspec.json.encode(schema))
        return plain

    def _custom(self, mode: Mode, cls: type) -> Json:
        if is_path(cls):
            return {"type": "string"}
        return self.of(cls, mode) if pydantic_adapter(cls) else _unknown(cls)

    def _adopt(self, schema: Json, definitions: Json) -> Json:
        """Move ``definitions`` to the components, under new names where they would clash."""
        keys: dict[str, str] = {}
        tried: set[str] = set()
        clashing = list(definitions)
        adopted: Json = {}
        # Renaming one changes those that refer to it, which may then clash in their turn.
        while clashing:
            for name in clashing:
                keys[name] = free_key(name, tried)
                tried.add(keys[name])
            adopted = {keys[name]: _draft7(each, keys) for name, each in definitions.items()}
            clashing = [
                name
                for name, key in keys.items()
                if self.components.get(key, adopted[key]) != adopted[key]
            ]
        self.components |= adopted
        converted: Json = _draft7(schema, keys)
        return converted


def _draft7(schema: Any, keys: Mapping[str, str]) -> Any:
    """Rewrite from draft 2020-12, pointing references at the components."""
    if isinstance(schema, list):
        return [_draft7(each, keys) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword in _HOLD_SCHEMAS & result.keys():
        result[keyword] = _draft7(result[keyword], keys)
    for keyword in _HOLD_NAMED_SCHEMAS & result.keys():
        result[keyword] = {name: _draft7(each, keys) for name, each in result[keyword].items()}
    # AsyncAPI's keyword of this name means inheritance. Each member's tag says enough.
    result.pop("discriminator", None)
    if "prefixItems" in result:
        if "items" in result:
            result["additionalItems"] = result["items"]
        result["items"] = result.pop("prefixItems")
    if reference := result.pop("$ref", None):
        key = keys.get(reference.removeprefix(_LOCAL))
        target = {"$ref": _SHARED + key if key else reference}
        # Draft 7 ignores whatever stands beside a reference.
        return {**result, "allOf": [target, *result.get("allOf", ())]} if result else target
    return result


def _unknown(annotation: Any) -> Json:
    return {"description": f"{type_name(annotation)}, which has no JSON Schema."}
