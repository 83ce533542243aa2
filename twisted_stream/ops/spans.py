"""Spans by OpenTelemetry's messaging conventions, and W3C trace context in headers."""

import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from twisted_stream.context import CallNext, Context, Publication, PublishNext
from twisted_stream.errors import ConfigError
from twisted_stream.headers import CORRELATION_ID
from twisted_stream.interfaces import Address
from twisted_stream.message import Message
from twisted_stream.outcome import Outcome
from twisted_stream.plumbing.values import present
from twisted_stream.runtime.destinations import MAX_ROUTES
from twisted_stream.runtime.service import StreamService

Attributes = dict[str, Any]

TRACEPARENT = "traceparent"
TRACESTATE = "tracestate"

_W3C = TraceContextTextMapPropagator()
_NO_TRACE = context.Context()


class Spans:
    """``process`` is a middleware, and ``send`` a publish middleware."""

    def __init__(self, service: StreamService, provider: TracerProvider | None) -> None:
        self._service = service
        self._tracer = trace.get_tracer("twisted_stream", tracer_provider=provider)
        self._processing = lru_cache(None)(self._process_attributes)
        self._sending = lru_cache(MAX_ROUTES)(self._send_attributes)

    async def process(
        self, payload: Any, ctx: Context, call_next: CallNext
    ) -> Outcome | list[Outcome]:
        name, attributes, batched = self._processing(ctx.subscriber)
        parent = _NO_TRACE if batched else _creation_context(ctx.message)
        span = self._tracer.start_span(name, parent, SpanKind.CONSUMER, attributes)
        # Never detached: each call has its own copy of the context variables.
        context.attach(trace.set_span_in_context(span, parent))
        if not span.is_recording():
            return await call_next(payload)
        try:
            if batched:
                _describe_batch(span, ctx.messages)
            else:
                span.set_attributes(_message_attributes(ctx.message))
                if parent is not _NO_TRACE:
                    _link(span, parent)
            span.set_attribute("twisted_stream.attempt", ctx.attempt)
            outcome = await call_next(payload)
            _record_outcome(span, outcome)
            return outcome
        except BaseException as error:
            _record_error(span, error)
            raise
        finally:
            span.end()

    async def send(self, publication: Publication, call_next: PublishNext) -> None:
        destination, headers = publication.destination, publication.headers
        if not isinstance(destination, Address):
            # An app's middleware has put a bare name here, which is resolved further on.
            name, attributes = "send", _operation("send", str(destination))
        else:
            name, attributes = self._sending(destination)
            if CORRELATION_ID in headers and destination.trace_names.may_be_for_replies:
                # A reply: each requester has its own address, and span names must be few.
                name = "send"
        span = self._tracer.start_span(name, None, SpanKind.PRODUCER, attributes)
        if TRACEPARENT in headers:
            _link(span, _extract(headers.get))
        else:
            _W3C.inject(publication.optional_headers, trace.set_span_in_context(span, _NO_TRACE))
        try:
            await call_next(publication)
        except BaseException as error:
            _record_error(span, error)
            raise
        finally:
            span.end()

    def _process_attributes(self, subscriber: str) -> tuple[str, Attributes, bool]:
        binding = self._service.plugin_host.bindings[subscriber]
        source = binding.source
        attributes = self._attributes("process", source.address, source.broker)
        attributes["twisted_stream.subscriber"] = subscriber
        if subscription := source.address.subscription_name:
            attributes["messaging.destination.subscription.name"] = subscription
        return (
            f"process {source.address.short_name}",
            attributes,
            binding.subscriber.options["batch"] is not None,
        )

    def _send_attributes(self, destination: Address) -> tuple[str, Attributes]:
        try:
            broker = self._service.plugin_host.destinations.locate(destination).broker
        except ConfigError:
            # Several fit, and only the handler that publishes knows which.
            broker = None
        return f"send {destination.short_name}", self._attributes("send", destination, broker)

    def _attributes(self, operation: str, address: Address, broker: str | None) -> Attributes:
        names = address.trace_names
        attributes = {
            "messaging.system.name": names.system,
            # The same, as earlier conventions spell it and backends still look for it.
            "messaging.system": names.older_system or names.system,
            **_operation(operation, address.short_name),
        }
        if broker is not None and names.is_on_broker_host:
            server = urlsplit("//" + self._service.brokers[broker].describe()["host"])
            attributes |= present({"server.address": server.hostname, "server.port": server.port})
        return attributes


def _operation(operation: str, destination: str) -> Attributes:
    return {
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }


def _creation_context(message: Message) -> context.Context:
    return _NO_TRACE if message.header(TRACEPARENT) is None else _extract(message.header)


def _extract(header: Callable[[str], Any]) -> context.Context:
    carrier = {}
    for name in (TRACEPARENT, TRACESTATE):
        if (value := header(name)) is not None:
            carrier[name] = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return _W3C.extract(carrier, _NO_TRACE) if carrier else _NO_TRACE


def _link(span: Span, creation: context.Context, attributes: Attributes | None = None) -> None:
    linked = trace.get_current_span(creation).get_span_context()
    if linked.is_valid:
        span.add_link(linked, attributes)


def _describe_batch(span: Span, messages: Sequence[Message]) -> None:
    span.set_attribute("messaging.batch.message_count", len(messages))
    for message in messages:
        if (creation := _creation_context(message)) is not _NO_TRACE:
            _link(span, creation, _message_attributes(message))


def _message_attributes(message: Message) -> Attributes:
    return present(
        {"messaging.message.id": message.id, "messaging.message.body.size": len(message.body)}
    )


def _record_outcome(span: Span, outcome: object) -> None:
    if isinstance(outcome, Outcome):
        span.set_attribute("twisted_stream.outcome", outcome.kind)
        return
    # What is no outcome is some middleware's mistake, which the runtime reports.
    outcomes = outcome if isinstance(outcome, list) else []
    kinds = Counter(each.kind for each in outcomes if isinstance(each, Outcome))
    if len(kinds) == 1:
        span.set_attribute("twisted_stream.outcome", next(iter(kinds)))
    elif kinds:
        span.set_attribute("twisted_stream.outcome", "mixed")
        span.set_attributes({f"twisted_stream.outcomes.{kind}": n for kind, n in kinds.items()})


def _record_error(span: Span, error: BaseException) -> None:
    """The type and the stack. Not the text, which often quotes the payload."""
    if not span.is_recording():
        return
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    stack = "".join(traceback.format_tb(error.__traceback__))
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR)
    span.add_event("exception", {"exception.type": name, "exception.stacktrace": stack})
