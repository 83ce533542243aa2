"""Declaring lifecycle hooks."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from twisted_stream.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Hook:
    label: str
    function: Callable[..., Any]
    takes_service: bool
    asyncio: bool


class HookPoint:
    """A decorator for functions that take the service, or nothing. They run in order."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.hooks: list[Hook] = []

    @overload
    def __call__(self, function: F, /, *, asyncio: bool = False) -> F: ...
    @overload
    def __call__(self, function: None = None, /, *, asyncio: bool) -> Callable[[F], F]: ...
    def __call__(self, function: Any = None, /, *, asyncio: bool = False) -> Any:
        if function is None:
            return lambda function: self(function, asyncio=asyncio)
        label = f"{self._name} hook {getattr(function, '__name__', function)}"
        required = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        ]
        if len(required) > 1:
            raise ConfigError(f"{label}: a hook takes the service, or nothing")
        self.hooks.append(Hook(label, function, bool(required), asyncio))
        return function
