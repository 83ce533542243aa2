"""What a handler's parameters and annotations say."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from twisted.internet.defer import Deferred
from typing_extensions import is_protocol

from twisted_stream.codecs.annotations import class_of, members, unaliased
from twisted_stream.context import Context
from twisted_stream.errors import ConfigError
from twisted_stream.outcome import Outcome

_SHAPE = "a handler takes (payload) or (payload, ctx)"


@dataclass(frozen=True)
class Signature:
    payload_type: Any
    """Of one message, in a batch too."""
    takes_context: bool
    reply_types: tuple[Any, ...]
    """What the return annotation names besides outcomes."""

    @classmethod
    def of(cls, handler: Callable[..., Any], *, batched: bool) -> "Signature":
        if not callable(handler) or isinstance(handler, type):
            raise ConfigError(f"{handler!r} is neither a function nor an IHandler object")
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise ConfigError("a handler cannot be a generator; use `async def`")
        signature = inspect.signature(handler)
        parameters = list(signature.parameters.values())
        if parameters and parameters[0].name in ("self", "cls") and _is_in_a_class(handler):
            raise ConfigError(
                f"this method has no object for its `{parameters[0].name}`; "
                "mount it from an instance, as in app.include(instance.method, source)"
            )
        takes_context = len(parameters) > 1 and (
            parameters[1].default is inspect.Parameter.empty
            or "Context" in str(parameters[1].annotation)
        )
        try:
            signature.bind(*[None] * (1 + takes_context))
        except TypeError:
            raise ConfigError(f"{_SHAPE}, not {signature}") from None
        try:
            payload_type = _resolve(handler, parameters[0].annotation)
        except NameError as error:
            raise ConfigError(
                f"cannot resolve the payload's annotation ({error}); "
                "define or import that type at module level, above the handler"
            ) from None
        if (get_origin(payload_type) or payload_type) is Context:
            raise ConfigError(f"{_SHAPE}: the payload comes first")
        if takes_context and not _admits_context(handler, parameters[1].annotation):
            raise ConfigError(
                f"{_SHAPE}, so `{parameters[1]}` would get the Context; "
                "make a message's fields those of one class, and take that as the payload"
            )
        try:
            reply_types = _replies(_resolve(handler, signature.return_annotation), batched)
        except NameError:
            reply_types = ()
        return cls(_item_type(payload_type, batched), takes_context, reply_types)


def _is_in_a_class(handler: Callable[..., Any]) -> bool:
    owner = getattr(handler, "__qualname__", "").rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>")


def _admits_context(handler: Callable[..., Any], annotation: Any) -> bool:
    try:
        classes = [class_of(member) for member in members(_resolve(handler, annotation))]
    except (NameError, AttributeError, TypeError):
        # It may be written for type checkers alone.
        return True
    return any(
        cls in (Any, object)
        or isinstance(cls, TypeVar)
        or is_protocol(cls)
        or (isinstance(cls, type) and issubclass(cls, Context))
        for cls in classes
    )


def _resolve(handler: Callable[..., Any], annotation: Any) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    while isinstance(handler, partial):
        handler = handler.func
    function = inspect.unwrap(handler if inspect.isroutine(handler) else type(handler).__call__)
    # One annotation at a time: the others may name types imported only for type checking.
    holder = SimpleNamespace(__annotations__={"it": annotation})
    hints = get_type_hints(holder, getattr(function, "__globals__", {}), include_extras=True)
    return unaliased(hints["it"])


def _item_type(annotation: Any, batched: bool) -> Any:
    is_list = (get_origin(annotation) or annotation) is list
    if is_list and not batched:
        raise ConfigError(
            "the handler takes a list but has no batch; set batch=N, "
            "or annotate a message that is itself an array as Sequence[...]"
        )
    if batched and not is_list and annotation is not Any:
        raise ConfigError("batch is set, so the handler's payload must be annotated list[...]")
    return unaliased((get_args(annotation) or (Any,))[0]) if batched else annotation


def _replies(annotation: Any, batched: bool) -> tuple[Any, ...]:
    annotation = unaliased(annotation)
    origin = get_origin(annotation) or annotation
    if origin in (Union, UnionType, Deferred, Awaitable) or (batched and origin is list):
        return tuple(reply for part in get_args(annotation) for reply in _replies(part, batched))
    return () if annotation in (Any, NoneType, Outcome) else (annotation,)
