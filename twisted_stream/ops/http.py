"""Health, readiness, metrics and the AsyncAPI document, over HTTP."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from twisted.web.resource import Resource
from twisted.web.server import Request

from twisted_stream.ops.asyncapi_document import asyncapi
from twisted_stream.ops.http_server import HttpServer
from twisted_stream.runtime.service import StreamService

Answer = tuple[int, str, bytes]
"""Status code, content type and body."""

_NO_PROMETHEUS = b"metrics need an extra: pip install 'twisted-stream[prometheus]'\n"


def status_resource(service: StreamService) -> Resource:
    """A resource with the children ``healthz``, ``readyz``, ``metrics`` and ``asyncapi.json``.

    If ``prometheus_client`` is installed, this starts timing the service's handlers.
    """
    pages: dict[str, Callable[[Request], Answer]] = {
        "healthz": lambda _: _health(service),
        "readyz": lambda _: _readiness(service),
        "metrics": _metrics(service),
        "asyncapi.json": lambda _: _json(200, asyncapi(service)),
    }
    root, index = (_Page(lambda _: _json(200, list(pages))) for _ in range(2))
    root.putChild(b"", index)
    for path, answer in pages.items():
        root.putChild(path.encode(), _Page(answer))
    return root


def attach_http(service: StreamService, listen: str) -> HttpServer:
    """Serve ``status_resource`` on a server endpoint, from before the start to after the stop.

    Raises ``ConfigError`` for a bad endpoint string. A failure to listen is fatal to the service.
    """
    host = service.plugin_host
    server = HttpServer(host.reactor, listen, status_resource(service), host.fail)
    server.setServiceParent(service)  # type: ignore[no-untyped-call]
    return server


class _Page(Resource):
    """A resource whose GET is answered by one function."""

    def __init__(self, answer: Callable[[Request], Answer]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._answer = answer

    def render_GET(self, request: Request) -> bytes:
        code, content_type, body = self._answer(request)
        request.setResponseCode(code)
        request.setHeader("content-type", content_type)
        request.setHeader("cache-control", "no-store")
        request.setHeader("x-content-type-options", "nosniff")
        return body


def _health(service: StreamService) -> Answer:
    # A restart would not mend a broker, so only a service that has ended is unhealthy.
    phase = service.status().phase
    return _json(503 if phase == "stopped" else 200, {"phase": phase})


def _readiness(service: StreamService) -> Answer:
    status = service.status()
    return _json(200 if status.ready else 503, {"ready": status.ready, **asdict(status)})


def _metrics(service: StreamService) -> Callable[[Request], Answer]:
    try:
        from twisted_stream.ops.metrics import Metrics
    except ImportError:
        return lambda _: (501, "text/plain; charset=utf-8", _NO_PROMETHEUS)
    metrics = Metrics(service)
    return lambda request: (200, *metrics.scrape(_accepted(request)))


def _accepted(request: Request) -> str:
    return (request.getHeader(b"accept") or b"").decode("latin-1")


def _json(code: int, value: Any) -> Answer:
    return code, "application/json", json.dumps(value, indent=2).encode() + b"\n"
