"""Noting, in a handler's transaction, that its message has been handled."""

from hashlib import sha256
from typing import Any
from uuid import UUID

import msgspec

from twisted_stream.context import Context
from twisted_stream.declaration.subscriber import NO_ID
from twisted_stream.errors import ConfigError, DecodeError
from twisted_stream.sql.drivers import execute, execute_async
from twisted_stream.sql.schema import INBOX, Dialect

_LONGEST = 200


class Inbox:
    """For a handler that has a transaction of its own. Any other sets ``inbox=``."""

    @staticmethod
    def first(connection: Any, ctx: Context, *, id: object = None) -> bool:
        """Note the message in the connection's transaction. ``False`` if it was there already.

        Call it before the other work. ``id`` stands in for the message's; a batch needs it.
        """
        return execute(connection, note, _values(ctx, id)) > 0

    @staticmethod
    async def first_async(connection: Any, ctx: Context, *, id: object = None) -> bool:
        """As ``first``, for an asyncio driver."""
        return await execute_async(connection, note, _values(ctx, id)) > 0


def note(dialect: Dialect) -> str:
    return f"insert into {INBOX} (app, subscriber, id) values (?, ?, ?) on conflict do nothing"


def note_all(dialect: Dialect) -> str:
    """The third parameter is a JSON array."""
    return (
        f"insert into {INBOX} (app, subscriber, id) select ?, ?, value from {dialect.json_items} "
        "where true on conflict do nothing"
    )


def stored_id(id: Any) -> str:
    """Anybody can set an id, so one that a table or its index could refuse is hashed."""
    text = id if type(id) is str else _as_text(id)
    if len(text) <= _LONGEST and text.isprintable():
        return text
    return sha256(text.encode(errors="surrogatepass")).hexdigest()


def _as_text(id: object) -> str:
    if isinstance(id, str):
        return str.__str__(id)
    if isinstance(id, int | UUID) and not isinstance(id, bool):
        return str(int(id) if isinstance(id, int) else id)
    if isinstance(id, tuple) and id:
        return msgspec.json.encode([stored_id(part) for part in id]).decode()
    # The text of most objects is the same for different ones, or differs between processes.
    raise ConfigError(
        f"an inbox key must be a str, an int, a UUID or a tuple of them, not {type(id).__name__}"
    )


def _values(ctx: Context, id: object) -> tuple[str, str, str]:
    if id is None and not (id := ctx.message.id):
        raise DecodeError(f"{NO_ID}; give Inbox.first an id= from the payload")
    return ctx._host.app, ctx.subscriber, stored_id(id)
