"""A handler with its source and options, checked."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, Literal, TypedDict

from twisted_stream.backoff import Backoff
from twisted_stream.codecs import JSON, Codec, decoder_for
from twisted_stream.codecs.payload_types import Decoder
from twisted_stream.context import Middleware, PublishMiddleware, SettleHook
from twisted_stream.declaration.signature import Signature
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, Destination, name_of
from twisted_stream.outcome import DISCARD, FAIL_FAST, Directive, Outcome
from twisted_stream.plumbing.values import Duration, count, seconds

OnError = Outcome | Literal[Directive.FAIL_FAST] | None
DeadLetter = Destination | Literal[Directive.DISCARD] | None


class Options(TypedDict, total=False):
    """What a handler is mounted with. A router or an app takes the same, as defaults."""

    concurrency: int | None
    threads: int | None
    asyncio: bool
    batch: int | None
    ordered: bool | Callable[[Any], Hashable]
    timeout: Duration | None
    max_attempts: int | None
    dead_letter: DeadLetter
    backoff: Callable[[int], Duration]
    on_error: OnError
    on_decode_error: OnError
    reply_to: Destination | None
    codec: Codec
    middleware: Sequence[Middleware]
    publish_middleware: Sequence[PublishMiddleware]
    after_settle: Sequence[SettleHook]


_DESCRIPTOR_OPTIONS = {"credit", "settle", "batch_wait", "create", "wait", "visibility", "prefetch"}

CHAINS = ("middleware", "publish_middleware", "after_settle")
"""Options that add up from app to router to handler; the others override."""


@dataclass(kw_only=True)
class Subscriber:
    """One mounted handler. Building it raises ``ConfigError`` for any mistake."""

    app: str
    name: str
    handler: Callable[..., Any]
    source: Destination

    concurrency: int | None = None
    threads: int | None = None
    asyncio: bool = False
    batch: int | None = None
    ordered: bool | Callable[[Any], Hashable] = False
    timeout: Duration | None = None
    max_attempts: int | None = None
    dead_letter: DeadLetter = None
    backoff: Callable[[int], Duration] = field(default_factory=Backoff)
    on_error: OnError = None
    on_decode_error: OnError = None
    reply_to: Destination | None = None
    codec: Codec = JSON
    middleware: Sequence[Middleware] = ()
    publish_middleware: Sequence[PublishMiddleware] = ()
    after_settle: Sequence[SettleHook] = ()

    signature: Signature = field(init=False)
    decode: Decoder = field(init=False)

    def __post_init__(self) -> None:
        try:
            self._check_values()
            self._check_execution()
            self._check_addresses()
            self.signature = Signature.of(self.handler, batched=self.batch is not None)
            self.decode = decoder_for(self.codec, self.signature.payload_type)
        except ConfigError as error:
            raise self.mistake(error) from None

    @property
    def slots(self) -> int:
        return self.threads or self.concurrency or 1

    def mistake(self, what: object) -> ConfigError:
        return ConfigError(f"subscriber {self.app}.{self.name}: {what}")

    def tuned(self, changes: Mapping[str, Any]) -> "Subscriber":
        """This subscriber with some options, its own or its descriptor's, changed."""
        source = self.source
        own = {key: value for key, value in changes.items() if key in Options.__annotations__}
        others = {key: value for key, value in changes.items() if key not in own}
        try:
            if others and isinstance(source, Address):
                known = [each.name for each in fields(source)]
                check_names(others, [*known, *Options.__annotations__])
                source = replace(source, **others)
        except ConfigError as error:
            raise self.mistake(error) from None
        return replace(self, source=source, **own)

    def _check_values(self) -> None:
        for option in ("concurrency", "threads", "batch", "max_attempts"):
            if getattr(self, option) is not None:
                count(option, getattr(self, option))
        if self.timeout is not None:
            seconds("timeout", self.timeout, zero=False)
        for option in ("on_error", "on_decode_error"):
            value = getattr(self, option)
            if not (value is None or value is FAIL_FAST or isinstance(value, Outcome)):
                raise ConfigError(f"{option}={value!r} must be an Outcome or FAIL_FAST")
        if not callable(self.backoff):
            raise ConfigError("backoff must be a Backoff, or a function from attempt to delay")
        if not (isinstance(self.ordered, bool) or callable(self.ordered)):
            raise ConfigError("ordered must be True, or a function from payload to key")
        if isinstance(self.codec, type) or not all(
            hasattr(self.codec, part) for part in ("content_type", "encode", "decoder")
        ):
            raise ConfigError(f"codec={self.codec!r} must be an ICodec object, such as Json()")

    def _check_execution(self) -> None:
        is_async = inspect.iscoroutinefunction(self.handler)
        if self.asyncio and not is_async:
            raise ConfigError("asyncio=True needs an `async def` handler")
        if self.threads is None:
            return
        if is_async:
            raise ConfigError("threads is for a blocking `def`; use concurrency with `async def`")
        if self.timeout is not None:
            raise ConfigError(
                "timeout cannot be used with threads, since a thread cannot be cancelled; "
                "give the blocking call its own timeout, and watch ctx.stopping"
            )
        if self.concurrency not in (None, self.threads):
            raise ConfigError(
                f"concurrency={self.concurrency} differs from threads={self.threads}; "
                "threads sets the concurrency, so give it alone"
            )

    def _check_addresses(self) -> None:
        check_destination("the source", self.source)
        if isinstance(self.source, Address):
            self.source.check_source(self.batch or 1)
        if self.reply_to is not None:
            check_destination("reply_to", self.reply_to)
        if self.dead_letter is not None and self.dead_letter is not DISCARD:
            check_destination("dead_letter", self.dead_letter)
            if same_place(self.dead_letter, self.source):
                raise ConfigError(f'dead_letter is the source itself, "{name_of(self.source)}"')


def check_destination(role: str, value: object) -> None:
    if not value or not isinstance(value, Address | str):
        raise ConfigError(f"{role} must be a queue's name or a descriptor, not {_kind_of(value)}")


def _kind_of(value: object) -> str:
    # It may be a payload in the wrong place, which must stay out of logs.
    return repr(value) if value in ("", None) else f"a {type(value).__name__}"


def check_names(given: Mapping[str, object], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
            if name in _DESCRIPTOR_OPTIONS and "concurrency" in known and "broker" not in known:
                advice = "it belongs on the descriptor: AmqpAddress.queue(...) or SqsQueue(...)"
            raise ConfigError(f"unknown option {name!r}; {advice}")


def same_place(target: Destination, source: Destination) -> bool:
    homes = {(each.kind, each.broker) for each in (target, source) if isinstance(each, Address)}
    topics = [isinstance(each, Address) and each.is_topic for each in (target, source)]
    return len(homes) < 2 and name_of(target) == name_of(source) and topics[0] == topics[1]
