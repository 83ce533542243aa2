"""A handler with its source and options, checked."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from twisted_stream.codecs import decoder_for
from twisted_stream.declaration.matching import conditions_of
from twisted_stream.declaration.options import RULES, completed
from twisted_stream.declaration.signature import Signature
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, Destination, name_of
from twisted_stream.interfaces.address import check_destination, same_place
from twisted_stream.plumbing.values import check_names

NO_ID = "the message has no id, so the inbox could not tell a repeat of it"
NO_DATABASE = "inbox needs a database; add [database] to the config, or call attach_database"


class Subscriber:
    """One mounted handler. Building it raises ``ConfigError`` for any mistake."""

    def __init__(
        self,
        app: str,
        name: str,
        handler: Callable[..., Any],
        source: Destination,
        options: Mapping[str, Any],
    ) -> None:
        self.app = app
        self.name = name
        self.handler = handler
        self.source = source
        try:
            self.options = completed(options)
            self.batched = self.options["batch"] is not None
            self.batch_size = self.options["batch"] or 1
            self.slots = self.options["threads"] or self.options["concurrency"] or 1
            self.capacity = self.slots * self.batch_size
            """How many messages its calls take at once."""
            when = self.options["when"]
            self.conditions = {} if when is None else conditions_of("when", when)
            self._check_execution()
            self._check_addresses()
            self.signature = Signature.of(handler, batched=self.batched)
            self.decode = decoder_for(self.options["codec"], self.signature.payload_type)
        except ConfigError as error:
            raise self.mistake(error) from None

    def mistake(self, what: object) -> ConfigError:
        return ConfigError(f"subscriber {self.app}.{self.name}: {what}")

    def tuned(self, source: Address, changes: Mapping[str, Any]) -> "Subscriber":
        """This subscriber on the descriptor of its source, with options of either changed."""
        of_source = {key: value for key, value in changes.items() if key not in RULES}
        try:
            check_names(of_source, [*(each.name for each in fields(source)), *RULES])
            source = replace(source, **of_source)
        except ConfigError as error:
            raise self.mistake(error) from None
        return Subscriber(self.app, self.name, self.handler, source, {**self.options, **changes})

    def _check_execution(self) -> None:
        threads, concurrency = self.options["threads"], self.options["concurrency"]
        is_async = inspect.iscoroutinefunction(self.handler)
        if self.options["asyncio"] and not is_async:
            raise ConfigError("asyncio=True needs an `async def` handler")
        if threads is None and self.options["inbox"]:
            raise ConfigError(
                "inbox needs threads=N and a plain `def`, since ctx.db blocks; "
                "an async handler calls Inbox.first_async(connection, ctx) instead"
            )
        if threads is None:
            return
        if is_async:
            raise ConfigError("threads is for a blocking `def`; use concurrency with `async def`")
        if self.options["timeout"] is not None:
            raise ConfigError(
                "timeout cannot be used with threads, since a thread cannot be cancelled; "
                "give the blocking call its own timeout, and watch ctx.stopping"
            )
        if concurrency not in (None, threads):
            raise ConfigError(
                f"concurrency={concurrency} differs from threads={threads}; "
                "threads sets the concurrency, so give it alone"
            )

    def _check_addresses(self) -> None:
        check_destination("the source", self.source)
        if isinstance(self.source, Address):
            self.source.check_source(self.batch_size)
        dead_letter = self.options["dead_letter"]
        if isinstance(dead_letter, Address | str) and same_place(dead_letter, self.source):
            raise ConfigError(f'dead_letter is the source itself, "{name_of(self.source)}"')
