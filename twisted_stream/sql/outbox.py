"""Publishing as part of a database transaction."""

import sys
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Unpack

from twisted_stream.app import App
from twisted_stream.context import Publication, PublishOptions
from twisted_stream.errors import ConfigError, Refused
from twisted_stream.headers import MESSAGE_ID
from twisted_stream.interfaces import Address, Destination
from twisted_stream.interfaces.address import check_destination
from twisted_stream.plumbing.values import count
from twisted_stream.runtime.publish.publisher import checked_headers, encoded
from twisted_stream.sql import rows
from twisted_stream.sql.drivers import execute, execute_async
from twisted_stream.sql.relay import wake_relays
from twisted_stream.sql.schema import OUTBOX, REFUSED, Dialect

Values = tuple[Any, ...]


@dataclass(frozen=True)
class _BareName(Address):
    """How middleware sees a queue whose broker only the relay knows."""

    kind: ClassVar[str] = ""


class Outbox:
    """Writes ``app``'s messages to a table, from which a service with the database relays them.

    It does no I/O of its own and needs no reactor, so any thread or process can use one.
    A body of over ``max_size`` bytes is refused.
    """

    def __init__(self, app: App, *, max_size: int = 1024 * 1024) -> None:
        if not isinstance(app, App):
            raise ConfigError(f"Outbox takes the App that relays it, not a {type(app).__name__}")
        self._app = app
        self._max_size = count("max_size", max_size)
        app.has_outbox = True

    def add(
        self,
        connection: Any,
        destination: Destination,
        payload: Any,
        *,
        id: str | None = None,
        **options: Unpack[PublishOptions],
    ) -> str:
        """Insert a message in the connection's transaction, and return its id."""
        made = _at_once(self._rows(destination, payload, id, options))
        for values in made:
            execute(connection, rows.insert, values)
        wake_relays(self._app.name)
        return str(made[0][1])

    async def add_async(
        self,
        connection: Any,
        destination: Destination,
        payload: Any,
        *,
        id: str | None = None,
        **options: Unpack[PublishOptions],
    ) -> str:
        """As ``add``, for an asyncio driver."""
        made = await self._rows(destination, payload, id, options)
        for values in made:
            await execute_async(connection, rows.insert, values)
        wake_relays(self._app.name)
        return str(made[0][1])

    def cancel(self, connection: Any, id: str) -> bool:
        """Delete a message that is not yet due, or was refused. Returns whether there was one."""
        return execute(connection, _cancel, (self._app.name, rows.storable("id", id))) > 0

    async def cancel_async(self, connection: Any, id: str) -> bool:
        """As ``cancel``, for an asyncio driver."""
        values = (self._app.name, rows.storable("id", id))
        return await execute_async(connection, _cancel, values) > 0

    async def _rows(
        self, destination: Destination, payload: Any, id: str | None, options: PublishOptions
    ) -> list[Values]:
        async def store(passed: Publication) -> None:
            target = passed.destination
            check_destination("a destination", target)
            changed: PublishOptions = {**options, "headers": passed.headers, "key": passed.key}
            named = target.name if isinstance(target, _BareName) else target
            to = named if isinstance(named, Address) else None
            message = encoded(self._app.codec, passed.payload, changed, to)
            if len(message.body) > self._max_size:
                raise Refused(
                    f"the body has {len(message.body):,} bytes, and the outbox takes "
                    f"{self._max_size:,}; if the broker takes more, raise Outbox's max_size"
                )
            message.optional_headers = {
                **_trace_context(),
                **(message.optional_headers or {}),
                **passed.optional_headers,
            }
            made.append(rows.values_of(self._app.name, named, message))

        check_destination("a destination", destination)
        if "timeout" in options:
            raise ConfigError("the outbox takes no timeout: its relay tries for as long as need be")
        headers = checked_headers(options.get("headers") or {})
        if id is not None:
            headers[MESSAGE_ID] = id
        made: list[Values] = []
        call_next: Any = store
        for middleware in reversed(self._app.publish_middleware):
            call_next = partial(_call, middleware, call_next)
        address = _BareName(destination) if isinstance(destination, str) else destination
        await call_next(Publication(address, payload, headers, options.get("key")))
        if not made:
            raise ConfigError("a publish middleware returned without awaiting call_next")
        return made


def _call(middleware: Any, call_next: Any, publication: Publication) -> Any:
    return middleware(publication, call_next)


def _cancel(dialect: Dialect) -> str:
    # A row that is due may be with the broker already, so deleting it would promise nothing.
    return (
        f"delete from {OUTBOX} where app = ? and id = ? "
        f"and (due_at is not null or {REFUSED}) and (due_at > {dialect.now} or {REFUSED})"
    )


def _at_once(work: Coroutine[Any, Any, list[Values]]) -> list[Values]:
    try:
        work.send(None)
    except StopIteration as stop:
        made: list[Values] = stop.value
        return made
    work.close()
    raise ConfigError("a publish middleware waits for something, so use add_async")


def _trace_context() -> dict[str, Any]:
    carrier: dict[str, Any] = {}
    # A process that has not imported it has no span.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier
