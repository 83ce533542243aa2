"""Choosing how an annotation is read, and refusing one that could not be."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import Any, Protocol

import msgspec

from twisted_stream.codecs.annotations import (
    class_of,
    is_pydantic,
    literal_values,
    members,
    parts,
    unaliased,
)
from twisted_stream.codecs.lookalikes import key_types
from twisted_stream.codecs.pydantic_types import check_readable, pydantic_adapter, validator
from twisted_stream.codecs.unions import enum_tagged_decoder, tagged_decoder

Decoder = Callable[[bytes], Any]
DecHook = Callable[[type, Any], Any]


class Syntax(Protocol):
    """What differs between formats that carry the same types."""

    is_json: bool

    def typed(self, annotation: Any, dec_hook: DecHook, /) -> Decoder:
        """msgspec's decoder."""

    def load(self, body: bytes, /) -> Any:
        """The body as plain values."""


def verbatim_decoder(annotation: Any) -> Decoder | None:
    """The decoder for text or bytes, under whatever name: they pass by every codec."""
    kinds = {_verbatim_kind(member) for member in members(annotation)}
    if kinds not in ({str}, {bytes}):
        return None
    read: Decoder = bytes.decode if kinds == {str} else bytes
    annotation = unaliased(annotation)
    if annotation in (str, bytes):
        return read
    if adapter := pydantic_adapter(annotation):
        validate = validator(adapter, annotation, of_json=False)
        return lambda body: validate(read(body))
    return lambda body: msgspec.convert(read(body), annotation)


def typed_decoder(annotation: Any, syntax: Syntax, user_hook: DecHook | None) -> Decoder:
    """Raises ``TypeError`` for an annotation whose payloads would not arrive as they were sent."""
    if any(map(_verbatim_kind, members(annotation))):
        raise TypeError(
            "text and bytes travel as they are, so nothing tells them from the union's other "
            "members; take str or bytes alone, or make the union a field of a class"
        )
    for part, _ in parts(annotation, into_pydantic=False) if syntax.is_json else ():
        if str in (keys := key_types(part)) and (int in keys or float in keys):
            raise TypeError("a key in JSON is text, so 1 would arrive as '1'; use one type of key")
    hook = _dec_hook(syntax.is_json, user_hook)

    def build(annotation: Any) -> Decoder:
        annotation = unaliased(annotation)
        if adapter := pydantic_adapter(annotation, hooked=user_hook is not None):
            check_readable(annotation)
            validate = validator(adapter, annotation, of_json=syntax.is_json)
            return validate if syntax.is_json else lambda body: validate(syntax.load(body))
        if decode := tagged_decoder(annotation, build) or enum_tagged_decoder(annotation, build):
            return decode
        for cls in _custom_classes(msgspec.inspect.type_info(annotation), set()):
            if user_hook is None and is_pydantic(cls):
                check_readable(cls)
            if user_hook is None and cls is not object and not _is_known(cls):
                raise TypeError(
                    f"it does not know {getattr(cls, '__name__', cls)}; give it a dec_hook, or "
                    "use a dataclass, Struct, attrs class, TypedDict or pydantic model"
                )
        return syntax.typed(annotation, hook)

    return build(annotation)


def is_path(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, PurePath)


def _is_known(cls: Any) -> bool:
    return is_pydantic(cls) or is_path(cls)


def _verbatim_kind(member: Any) -> type | None:
    if member in (bytes, bytearray, memoryview):
        return bytes
    if member is str or any(type(value) is str for value in literal_values(member)):
        return str if all(type(value) is str for value in literal_values(member)) else object
    return None


def _custom_classes(node: Any, seen: set[int]) -> Iterator[Any]:
    """The classes that msgspec would hand to a hook, in a tree from ``msgspec.inspect``."""
    if isinstance(node, msgspec.inspect.CustomType):
        yield class_of(node.cls)
    elif isinstance(node, tuple):
        for child in node:
            yield from _custom_classes(child, seen)
    elif isinstance(node, (msgspec.inspect.Type, msgspec.inspect.Field)) and id(node) not in seen:
        seen.add(id(node))
        yield from _custom_classes(msgspec.structs.astuple(node), seen)


def _dec_hook(is_json: bool, user_hook: DecHook | None) -> DecHook:
    def hook(cls: type, value: Any) -> Any:
        if user_hook is not None:
            try:
                return user_hook(cls, value)
            except (NotImplementedError, TypeError):
                if not _is_known(cls):
                    raise
        if is_pydantic(cls):
            return model_reader(cls, is_json)(msgspec.json.encode(value) if is_json else value)
        if cls is object:
            return value
        if not isinstance(value, str):
            raise TypeError("Expected `str`")
        return cls(value)

    return hook


@lru_cache(1024)
def model_reader(cls: type, is_json: bool) -> Callable[[Any], Any]:
    return validator(pydantic_adapter(cls), cls, of_json=is_json)
