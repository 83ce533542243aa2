"""Running an app's hooks, and closing what its start-up opened."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger

from twisted_stream.declaration.hooks import Hook, HookPoint
from twisted_stream.errors import ConfigError, StreamError
from twisted_stream.plumbing.logs import describe
from twisted_stream.plumbing.waiting import within
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.tasks import ASYNCIO_ADVICE, needs_asyncio, run_on_asyncio

LEAST_TIME = 2
"""Seconds that a stop's hook gets even when ``shutdown_timeout`` is used up."""

_log = Logger("twisted_stream.runtime")


class HookRunner:
    """Runs the hooks of one service, each within its time."""

    def __init__(self, parts: ServiceParts, service: object) -> None:
        self._parts = parts
        self._service = service
        self._suspended: list[tuple[Hook, Any]] = []

    async def start(self, point: HookPoint) -> list[Any]:
        """Run the hooks, and return their results other than ``None``. A failure ends the run."""
        results = []
        for hook in point.hooks:
            try:
                results.append(await self._run(hook, self._begin))
            except CancelledError:
                raise
            except Exception as error:
                advice = f" ({ASYNCIO_ADVICE})" if not hook.asyncio and needs_asyncio(error) else ""
                kind = ConfigError if isinstance(error, ConfigError) else StreamError
                raise kind(f"{hook.label} failed: {describe(error)}{advice}") from error
        return [result for result in results if result is not None]

    async def stop(self, point: HookPoint, deadline: float) -> None:
        """Run every hook, whatever the others do."""
        for hook in point.hooks:
            await self._run_in_time(hook, self._begin, deadline)

    async def close(self, deadline: float) -> None:
        """Resume the generator hooks after their ``yield``, the latest first."""
        while self._suspended:
            hook, generator = self._suspended.pop()
            await self._run_in_time(hook, lambda _, it=generator: _advance(it), deadline)

    async def _run_in_time(self, hook: Hook, step: Callable[..., Any], deadline: float) -> None:
        reactor = self._parts.reactor
        allowed = max(LEAST_TIME, deadline - reactor.seconds())
        try:
            if not await within(reactor, allowed, Deferred.fromCoroutine(self._run(hook, step))):
                _log.error("{hook} outlasted shutdown_timeout and was cancelled", hook=hook.label)
        except Exception:
            _log.failure("{hook} failed", hook=hook.label)

    async def _run(self, hook: Hook, step: Callable[[Hook], Any]) -> Any:
        if hook.asyncio:
            loop = self._parts.executors.event_loop()
            try:
                return await run_on_asyncio(loop, step(hook))
            except asyncio.CancelledError:
                raise CancelledError from None
        return await step(hook)

    async def _begin(self, hook: Hook) -> Any:
        result = hook.function(self._service) if hook.takes_service else hook.function()
        if type(result).__module__ == "contextlib":
            # What @contextmanager and @asynccontextmanager wrap.
            result = getattr(result, "gen", result)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            value = await _advance(result)
            self._suspended.append((hook, result))
            return value
        return await result if inspect.isawaitable(result) else result


async def _advance(generator: Any) -> Any:
    return await anext(generator, None) if inspect.isasyncgen(generator) else next(generator, None)
