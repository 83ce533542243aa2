"""Health, readiness, metrics and the AsyncAPI document, over HTTP."""

import json
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import Any

from twisted.internet.defer import Deferred
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Request

from twisted_stream.ops.asyncapi_document import asyncapi
from twisted_stream.ops.http_server import HttpServer
from twisted_stream.runtime.service import StreamService

Answer = tuple[int, str, bytes]
"""Status code, content type and body."""

Page = Callable[[Request], Answer | Coroutine[Any, Any, Answer]]

NO_PROMETHEUS: Answer = (
    501,
    "text/plain; charset=utf-8",
    b"metrics need an extra: pip install 'twisted-stream[prometheus]'\n",
)


def status_resource(service: StreamService) -> Resource:
    """A resource with the children ``healthz``, ``readyz``, ``metrics`` and ``asyncapi.json``.

    If ``prometheus_client`` is installed, this starts timing the service's handlers.
    """
    return pages_resource(
        {
            "healthz": lambda _: health(service.status().phase),
            "readyz": lambda _: readiness(status_of(service)),
            "metrics": _metrics(service),
            "asyncapi.json": lambda _: json_answer(200, asyncapi(service)),
        }
    )


def pages_resource(pages: dict[str, Page]) -> Resource:
    root, index = (_Page(lambda _: json_answer(200, list(pages))) for _ in range(2))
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

    def __init__(self, answer: Page) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._answer = answer

    def render_GET(self, request: Request) -> bytes | int:
        answer = self._answer(request)
        if isinstance(answer, tuple):
            return _body_of(answer, request)

        def finish(answer: Answer) -> None:
            if not ended.called:
                request.write(_body_of(answer, request))
                request.finish()

        ended = request.notifyFinish().addErrback(lambda _: None)
        Deferred.fromCoroutine(answer).addCallback(finish).addErrback(request.processingFailed)
        return NOT_DONE_YET


def _body_of(answer: Answer, request: Request) -> bytes:
    code, content_type, body = answer
    request.setResponseCode(code)
    request.setHeader("content-type", content_type)
    request.setHeader("cache-control", "no-store")
    request.setHeader("x-content-type-options", "nosniff")
    return body


def health(phase: str) -> Answer:
    # A restart would not mend a broker, so only a service that has ended is unhealthy.
    return json_answer(503 if phase == "stopped" else 200, {"phase": phase})


def status_of(service: StreamService) -> dict[str, Any]:
    status = service.status()
    return {"ready": status.ready, **asdict(status)}


def readiness(status: dict[str, Any]) -> Answer:
    return json_answer(200 if status["ready"] else 503, status)


def _metrics(service: StreamService) -> Page:
    try:
        from twisted_stream.ops.metrics import Metrics
    except ImportError:
        return lambda _: NO_PROMETHEUS
    metrics = Metrics(service)
    return lambda request: (200, *metrics.scrape(accepted(request)))


def accepted(request: Request) -> str:
    return (request.getHeader(b"accept") or b"").decode("latin-1")


def json_answer(code: int, value: Any) -> Answer:
    return code, "application/json", json.dumps(value, indent=2).encode() + b"\n"
