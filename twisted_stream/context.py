"""What a handler, a middleware and a settlement hook are given."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypedDict, Unpack

from twisted.internet.defer import Deferred
from twisted.logger import Logger
from typing_extensions import TypeVar

from twisted_stream.codecs import Codec
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, Delivery, Destination
from twisted_stream.interfaces.delivery import ReceivedMessage
from twisted_stream.message import Headers, Message
from twisted_stream.outcome import Outcome
from twisted_stream.plumbing.values import Duration

State = TypeVar("State", default=Any)


class PublishOptions(TypedDict, total=False):
    headers: Headers | None
    key: str | None
    dedup_id: str | None
    delay: Duration | None
    priority: int | None
    ttl: Duration | None
    subject: str | None
    timeout: Duration
    codec: Codec | None


class Host(Protocol):
    """The running subscription behind a context."""

    app: str
    name: str
    source: Address
    state: Any
    batched: bool

    def publish(
        self, ctx: "Context", destination: Destination, payload: Any, options: PublishOptions
    ) -> Deferred[None]: ...

    def publish_all(
        self,
        ctx: "Context",
        destination: Destination,
        payloads: Iterable[Any],
        options: PublishOptions,
    ) -> Deferred[None]: ...


class Context(Generic[State]):
    """One call of a handler: its message, the app's state, and a way to publish."""

    # For the runtime: publishes to await before the ack, and whether to stop.
    _publishes: list[Any] | None = None
    _stopping: threading.Event | None = None
    _interrupted = False
    _messages: Sequence[Message] | None = None

    def __init__(self, host: Host, deliveries: Sequence[Delivery]) -> None:
        self._host = host
        self._deliveries = deliveries

    @property
    def message(self) -> Message:
        """The message being handled. A batch has ``messages`` instead."""
        if self._host.batched:
            raise ConfigError("this handler takes a batch, so use ctx.messages, not ctx.message")
        return self.messages[0]

    @property
    def messages(self) -> Sequence[Message]:
        """The messages of a batch, in the order in which its payloads were given."""
        if self._messages is None:
            self._messages = [ReceivedMessage(delivery) for delivery in self._deliveries]
        return self._messages

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1; in a batch, the highest."""
        return max([delivery.attempt for delivery in self._deliveries])

    @property
    def subscriber(self) -> str:
        return self._host.name

    @property
    def source(self) -> Address:
        return self._host.source

    @property
    def state(self) -> State:
        """What ``on_startup`` returned."""
        state: State = self._host.state
        return state

    @property
    def db(self) -> Any:
        """With ``inbox=``, a connection of psycopg or sqlite3, in the message's transaction."""
        raise ConfigError("ctx.db is for the handler of a subscriber that has inbox=")

    @property
    def log(self) -> Logger:
        """A logger whose events carry ``source``, ``message_id`` and ``attempt``."""
        return _MessageLogger(
            self.subscriber,
            {
                "subscriber": self.subscriber,
                "source": self.source.name,
                "message_id": self._deliveries[0].id,
                "attempt": self.attempt,
            },
        )

    @property
    def stopping(self) -> threading.Event:
        """Set when the service is stopping or the delivery is lost; a long job should return."""
        # A handler's thread and the reactor may race here, so publish the event, then look.
        event: threading.Event = self._stopping or vars(self).setdefault(
            "_stopping", threading.Event()
        )
        if self._interrupted:
            event.set()
        return event

    def publish(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        """Publish a message; the Deferred fires when the broker has accepted it.

        The delivery is not acked until then, awaited or not. Off the reactor's thread the call
        blocks until then, and raises on failure.
        """
        return self._host.publish(self, destination, payload, options)

    def publish_all(
        self, destination: Destination, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        """As ``publish``, for each payload. ``PublishAllError`` says which ones failed."""
        return self._host.publish_all(self, destination, payloads, options)

    def _interrupt(self) -> None:
        self._interrupted = True
        if self._stopping is not None:
            self._stopping.set()


class _MessageLogger(Logger):
    def __init__(self, namespace: str, fields: dict[str, Any]) -> None:
        super().__init__(namespace)
        self._fields = fields

    def emit(self, level: Any, format: str | None = None, **kwargs: Any) -> None:
        super().emit(level, format, **{**self._fields, **kwargs})


@dataclass(slots=True)
class Publication:
    """A publish on its way through publish middleware, which may change any part."""

    destination: Address
    payload: Any = field(repr=False)
    headers: dict[str, Any] = field(repr=False)
    key: str | None
    optional_headers: dict[str, Any] = field(default_factory=dict, repr=False)
    """Sent only where the broker's limits leave room, as trace context is."""


@dataclass(slots=True)
class Handled:
    """One attempt at one message, and what came of it."""

    subscriber: str
    source: Address
    message: Message
    payload: Any = field(repr=False)
    """``None`` if the body did not decode."""
    attempt: int
    outcome: Outcome
    """After policy: an exception shows as a retry, and the last allowed failure as a drop."""
    error: BaseException | None
    settle_error: Exception | None = None
    """Why the outcome did not take effect at the broker, so that the message may come again."""

    @property
    def headers(self) -> Headers:
        return self.message.headers


CallNext = Callable[[Any], Awaitable[Outcome | list[Outcome]]]
"""Runs the rest of the chain on a payload, or on a batch's list of them."""

Middleware = Callable[[Any, Context, CallNext], Awaitable[Outcome | list[Outcome]]]
PublishNext = Callable[[Publication], Awaitable[None]]
PublishMiddleware = Callable[[Publication, PublishNext], Awaitable[None]]
SettleHook = Callable[[Handled], object]
