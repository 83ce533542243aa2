"""Switching OpenTelemetry on. The library is imported only then."""

from typing import TYPE_CHECKING

from twisted_stream.errors import ConfigError
from twisted_stream.runtime.plugins import Plugin
from twisted_stream.runtime.service import StreamService

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


def enable_tracing(service: StreamService, tracer_provider: "TracerProvider | None" = None) -> None:
    """Give each handler call and each publish a span, from the global provider by default.

    Call it once, before the service starts or publishes.
    """
    try:
        from twisted_stream.ops.spans import Spans
    except ImportError as error:
        raise ConfigError(
            "tracing needs an extra: pip install 'twisted-stream[otel]', "
            "and opentelemetry-sdk with an exporter to send the spans somewhere"
        ) from error
    spans = Spans(service, tracer_provider)
    service.plugin_host.add(
        Plugin("tracing", middleware=spans.process, publish_middleware=spans.send)
    )
