"""Running an app: the config file, logs, status, tracing and AsyncAPI."""

from typing import TYPE_CHECKING, Any

from twisted_stream.ops.assembly import service_from_config
from twisted_stream.ops.logs import StdlibLogHandler
from twisted_stream.ops.memory import tune_memory

__all__ = [
    "StdlibLogHandler",
    "asyncapi",
    "attach_http",
    "enable_tracing",
    "service_from_config",
    "status_resource",
    "tune_memory",
]

if TYPE_CHECKING:
    from twisted_stream.ops.asyncapi_document import asyncapi
    from twisted_stream.ops.http import attach_http, status_resource
    from twisted_stream.ops.tracing import enable_tracing
else:
    # Loaded on first use, so that an app without them does not pay for twisted.web.
    _HOMES = {
        "asyncapi": "asyncapi_document",
        "attach_http": "http",
        "enable_tracing": "tracing",
        "status_resource": "http",
    }

    def __getattr__(name: str) -> Any:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
