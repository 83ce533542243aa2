"""Wrapping a handler in its thread, its middleware and its asyncio task."""

from collections.abc import Awaitable, Callable
from functools import partial
from types import CoroutineType
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.context import Context, Middleware
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError
from twisted_stream.outcome import ACK, Outcome
from twisted_stream.runtime.consume.batches import realigned
from twisted_stream.runtime.consume.context_host import ContextHost
from twisted_stream.runtime.executors import Workers
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.tasks import run_on_asyncio

Call = Callable[..., Any]


def wrapped(
    parts: ServiceParts, subscriber: Subscriber, host: ContextHost, workers: Workers | None
) -> tuple[Call, bool]:
    """Return what to call with a payload, and whether it takes a context too.

    A plain handler comes back as it is, so that an unused feature costs nothing.
    """
    call: Call = subscriber.handler
    for wrap in parts.handler_wrappers:
        call = wrap(subscriber, call)
    takes_context = subscriber.signature.takes_context or bool(subscriber.options["inbox"])
    middleware = [*parts.middleware, *subscriber.options["middleware"]]
    if workers is not None:
        call = partial(workers.submit, _in_thread, call)
    if middleware or host.batched:
        call = _innermost(call, takes_context, host)
        for each in reversed(middleware):
            call = (_batch_layer if host.batched else _layer)(each, call)
        call = _outermost(call, host.batched)
        takes_context = True
    if subscriber.options["asyncio"]:
        call = partial(_as_task, parts.executors.event_loop(), call)
    return call, takes_context


def _in_thread(handler: Call, *args: Any) -> Any:
    returned = handler(*args)
    # `return ctx.publish(...)`: in a thread, that has already waited.
    return returned.result if isinstance(returned, Deferred) and returned.called else returned


def _innermost(call: Call, takes_context: bool, host: ContextHost) -> Call:
    async def call_next(ctx: Context, payload: Any) -> Outcome | list[Outcome]:
        batch = list(payload) if host.batched else None
        returned = call(payload, ctx) if takes_context else call(payload)
        if type(returned) is CoroutineType or isinstance(returned, Deferred):
            returned = await returned
        # Middleware sees outcomes, and a reply is sent inside it, within its trace span.
        if returned is None or isinstance(returned, Outcome):
            return returned or ACK
        if batch is None:
            return host.outcome(returned, ctx._deliveries[0], ctx)
        # The handler may have sorted its list, or used it up.
        return host.outcomes(returned, payload if len(payload) == len(batch) else batch, ctx)

    return call_next


def _layer(middleware: Middleware, inner: Call) -> Call:
    def call_next(ctx: Context, payload: Any) -> Awaitable[Any]:
        return middleware(payload, ctx, partial(inner, ctx))

    return call_next


def _batch_layer(middleware: Middleware, inner: Call) -> Call:
    async def layer(ctx: Context, batch: list[Any]) -> Any:
        passed_on = answer = None

        async def call_next(payloads: list[Any]) -> Any:
            nonlocal passed_on, answer
            passed_on, answer = payloads, await inner(ctx, payloads)
            return answer

        outcomes = await middleware(batch, ctx, call_next)
        return (
            realigned(outcomes, passed_on, batch) if passed_on and outcomes is answer else outcomes
        )

    return layer


def _outermost(chain: Call, batched: bool) -> Call:
    async def handle(payload: Any, ctx: Context) -> Any:
        as_delivered = list(payload) if batched else None
        outcome = await chain(ctx, payload)
        if isinstance(outcome, Outcome):
            return outcome
        if as_delivered and _is_one_each(outcome, as_delivered):
            return realigned(outcome, payload, as_delivered)
        # Taken as an ack, a forgotten `return` would turn every retry into a loss.
        if type(outcome) is CoroutineType:
            outcome.close()
        what = f"{len(outcome)} items" if isinstance(outcome, list) else type(outcome).__name__
        wanted = f", with an outcome for each of the {len(as_delivered)}" if as_delivered else ""
        raise ConfigError(
            f"a middleware returned {'None' if outcome is None else what}; "
            f"return what `await call_next(...)` gave it{wanted}"
        )

    return handle


def _is_one_each(outcomes: Any, batch: list[Any]) -> bool:
    return (
        isinstance(outcomes, list)
        and len(outcomes) == len(batch)
        and all(isinstance(each, Outcome) for each in outcomes)
    )


def _as_task(loop: Any, call: Call, *args: Any) -> Deferred[Any]:
    return run_on_asyncio(loop, call(*args))
