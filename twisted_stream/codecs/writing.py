"""Encoding a payload whole or not at all, with no more care than its class calls for."""

import copy
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from math import isfinite
from operator import attrgetter
from pathlib import PurePath
from types import NoneType
from typing import Any

import msgspec

from twisted_stream.codecs.annotations import fields_of, is_pydantic, members
from twisted_stream.codecs.interface import is_verbatim
from twisted_stream.codecs.lookalikes import are_alike, doubtful_fields, is_doubtful
from twisted_stream.codecs.losses import COLLECTIONS, Finder, is_secret, risks
from twisted_stream.codecs.mending import array_order, struct_tag
from twisted_stream.codecs.payload_types import model_reader

Encode = Callable[[Any], bytes]
EncHook = Callable[[Any], Any]

_NOT_FINITE = "JSON has no infinity or NaN; send None or text in its place, or use MessagePack"
_SECRET = (
    "a secret would be masked; make the field a str, "
    "or give it a field_serializer that calls get_secret_value()"
)
_OR_A_DICT = "publish the dict from model_dump() to send it all the same"
_PACKED_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
_pack = msgspec.msgpack.Encoder().encode
_array_order = lru_cache(1024)(array_order)


class Writers:
    """The encoding function for each class of payload, chosen when the class is first seen."""

    def __init__(
        self,
        encoder: Callable[[EncHook], Encode],
        user_hook: EncHook | None,
        *,
        finite: tuple[type, ...] = (),
        is_json: bool = False,
        arrays: bool = False,
    ) -> None:
        self.chosen: dict[type, Encode] = {}
        self._encode = encoder(self._hook)
        self._user_hook = user_hook
        self._finder = Finder(*finite)
        self._is_json = is_json
        self._arrays = arrays

    def for_class(self, cls: type) -> Encode:
        if writer := self.chosen.get(cls):
            return writer
        if is_verbatim(cls):
            # Kept out of ``chosen``, since a publish sends these as they are.
            return self._encode
        # A program may make classes without end.
        if len(self.chosen) >= 1024:
            self.chosen.clear()
        self.chosen[cls] = writer = self._choose(cls)
        return writer

    def _choose(self, cls: type) -> Encode:
        if is_pydantic(cls):
            dump = self._dumper(cls)
            return dump if self._is_json else lambda model: self._encode(dump(model))
        found = risks(cls) & {Any, *self._finder.finite}
        if self._arrays or found - {float}:
            return self._with_care
        if not found:
            return self._encode
        names = self._finder.watched(cls) or ()
        fields = [field for field in fields_of(cls) or () if field.name in names]
        if fields and all(
            each in (float, NoneType) for f in fields for each in members(f.annotation)
        ):
            return self._checking_floats(names)
        return self._checking_nulls

    def _with_care(self, payload: Any) -> bytes:
        return self._encode(self._checked(payload))

    def _checking_floats(self, names: tuple[str, ...]) -> Encode:
        encode = self._encode
        getters = [attrgetter(name) for name in names]

        def write(payload: Any) -> bytes:
            try:
                for get in getters:
                    if not isfinite(get(payload) or 0.0):
                        raise ValueError(_NOT_FINITE)
            except (AttributeError, TypeError, OverflowError):
                # A field is not set, or holds something else.
                return self._with_care(payload)
            return encode(payload)

        return write

    def _checking_nulls(self, payload: Any) -> bytes:
        body = self._encode(payload)
        # Such a float becomes null. MessagePack keeps it, and is far quicker than a walk.
        if body.find(b"null") < 0:
            return body
        try:
            if not _PACKED_NOT_FINITE.search(_pack(payload)):
                return body
        except (TypeError, OverflowError):
            pass
        return self._with_care(payload)

    def _checked(self, value: Any) -> Any:
        rewrite = self._arrays
        for each in self._finder.find(value, []):
            if isinstance(each, (float, Decimal)):
                raise ValueError(_NOT_FINITE)
            # msgspec asks the hook about a model or a secret, but never about a dataclass.
            rewrite = rewrite or is_dataclass(each)
        return self._rewritten(value) if rewrite else value

    def _rewritten(self, value: Any) -> Any:
        cls: Any = type(value)
        if isinstance(value, dict):
            return {key: self._rewritten(each) for key, each in value.items()}
        if isinstance(value, COLLECTIONS):
            return [self._rewritten(each) for each in value]
        if is_pydantic(cls):
            return self._hook(value)
        if self._arrays and cls is datetime:
            # Rust's chrono reads text, not MessagePack's own timestamp.
            return msgspec.to_builtins(value)
        if fields_of(cls) is None:
            return value
        is_struct = isinstance(value, msgspec.Struct)
        if self._arrays and not (is_struct and cls.__struct_config__.array_like):
            items = [getattr(value, field.name) for field in _array_order(cls)]
            return [*struct_tag(cls).values(), *map(self._rewritten, items)]
        value = copy.copy(value)
        assign = msgspec.structs.force_setattr if is_struct else object.__setattr__
        for field in fields_of(cls) or ():
            if hasattr(value, field.name):
                assign(value, field.name, self._rewritten(getattr(value, field.name)))
        return value

    def _hook(self, value: Any) -> Any:
        if is_pydantic(type(value)):
            dumped = self._dumper(type(value))(value)
            return msgspec.Raw(dumped) if self._is_json else dumped
        if self._user_hook is not None:
            try:
                plain = self._user_hook(value)
            except (NotImplementedError, TypeError):
                if not isinstance(value, PurePath):
                    raise
            else:
                return self._checked(plain)
        if isinstance(value, PurePath):
            return str(value)
        if is_secret(value):
            raise TypeError(_SECRET)
        raise TypeError(f"{type(value).__name__} is not a type that can be encoded")

    def _dumper(self, cls: Any) -> Callable[[Any], Any]:
        return self._dump_and_compare if is_doubtful(cls) else self._dump

    def _dump(self, model: Any) -> Any:
        fragile = self._finder.within(model)
        if hasattr(model, "model_dump"):
            if self._is_json:
                dumped = model.model_dump_json(by_alias=True).encode()
            else:
                dumped = model.model_dump(mode="json", by_alias=True)
        elif self._is_json:
            dumped = model.__pydantic_serializer__.to_json(model, by_alias=True)
        else:
            dumped = model.__pydantic_serializer__.to_python(model, mode="json", by_alias=True)
        # A serializer or a setting may keep these, and only reading them back can tell.
        if fragile and self._read_back(type(model), dumped) != fragile:
            has_secret = not all(isinstance(each, str) for each in fragile)
            raise ValueError(_SECRET if has_secret else _NOT_FINITE)
        return dumped

    def _dump_and_compare(self, model: Any) -> Any:
        cls: Any = type(model)
        dumped = self._dump(model)
        try:
            back = model_reader(cls, self._is_json)(dumped)
        except msgspec.ValidationError as error:
            raise ValueError(f"it cannot read what it writes: {error}; {_OR_A_DICT}") from None
        for name in doubtful_fields(cls):
            if not are_alike(getattr(model, name), getattr(back, name)):
                raise ValueError(
                    f"{cls.__name__}.{name} would arrive as another member of a union; "
                    f"tell the members apart with a Literal field, or {_OR_A_DICT}"
                )
        return dumped

    def _read_back(self, cls: type, dumped: Any) -> list[Any] | None:
        try:
            if self._is_json:
                # pydantic can be set to write a bare Infinity, which other parsers refuse.
                msgspec.json.decode(dumped)
            return self._finder.within(model_reader(cls, self._is_json)(dumped))
        except Exception:
            return None
