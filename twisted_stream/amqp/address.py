"""The descriptor of an AMQP queue or topic."""

from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum
from typing import ClassVar, Literal, Self, TypedDict, Unpack

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, TraceNames
from twisted_stream.plumbing.values import Duration, count, seconds

DEFAULT_CREDIT = 256


class Settle(Enum):
    """When a delivery is settled."""

    AT_LEAST_ONCE = "at-least-once"
    """A delivery is settled by its handler's outcome."""
    AT_MOST_ONCE = "at-most-once"
    """A delivery is settled on receipt, so a crash loses it."""


class LinkOptions(TypedDict, total=False):
    credit: int | None
    settle: Settle
    batch_wait: Duration
    delivery_limit: int | None
    selector: str | None
    broker: str | None


@dataclass(frozen=True)
class AmqpAddress(Address):
    """Build one with ``queue``, ``topic`` or ``raw``.

    ``credit`` bounds the deliveries that a subscription holds. By default it is
    ``DEFAULT_CREDIT``, or what the handlers can take at once if that is more.
    ``selector`` is a JMS selector: the subscription gets only the messages that match it.
    ``delivery_limit`` tells what a RabbitMQ policy sets, which clients cannot see; -1 is none.
    """

    kind: ClassVar[str] = "amqp"
    has_event_binding: ClassVar[bool] = True
    carries: ClassVar[frozenset[str]] = frozenset({"priority", "ttl", "subject"})

    _: KW_ONLY
    routing: Literal["queue", "topic", "raw"] = "queue"
    credit: int | None = None
    settle: Settle = Settle.AT_LEAST_ONCE
    batch_wait: Duration = 0.01
    subscription: str | None = None
    selector: str | None = None
    delivery_limit: int | None = None
    visit: Literal["look", "read"] | None = field(default=None, repr=False)
    """Set by the commands, for which a broker must not make what is missing."""
    copies: Literal["new", "returning"] | None = field(default=None, repr=False)
    """Set where what is sent takes its original's place, and so has to be kept."""

    @classmethod
    def queue(cls, name: str, *, create: bool = False, **options: Unpack[LinkOptions]) -> Self:
        """A queue. ``create`` declares it on RabbitMQ if it is missing."""
        return cls(name, create=create, **options)

    @classmethod
    def topic(
        cls,
        name: str,
        *,
        subscription: str | None = None,
        **options: Unpack[LinkOptions],
    ) -> Self:
        """A topic. A named ``subscription`` is durable, and shared by the replicas."""
        return cls(name, routing="topic", subscription=subscription, **options)

    @classmethod
    def raw(cls, address: str, **options: Unpack[LinkOptions]) -> Self:
        """An address in the broker's own syntax."""
        return cls(address, routing="raw", **options)

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._check_options()
        except ConfigError as error:
            raise ConfigError(f'AmqpAddress "{self.name}": {error}') from None

    @property
    def is_topic(self) -> bool:
        return self.routing == "topic"

    @property
    def selection(self) -> str | None:
        return self.selector

    @property
    def short_name(self) -> str:
        home, _, queue = self.name.partition("::")
        return home if home == queue else self.name

    @property
    def is_creatable(self) -> bool:
        return self.create or self.is_topic

    @property
    def subscription_name(self) -> str | None:
        return self.subscription

    @property
    def trace_names(self) -> TraceNames:
        return TraceNames(self.kind, may_be_for_replies=self.routing == "raw")

    def whole(self) -> Self:
        return replace(self, subscription=None)

    def existing(self) -> Self:
        return replace(self, create=False, visit="look")

    def for_one_pass(self, window: int, lease: int) -> Self:
        settle = Settle.AT_LEAST_ONCE
        return replace(self, credit=window, settle=settle, selector=None, visit="read")

    def for_copies(self, *, returning: bool = False) -> Self:
        return replace(self, copies="returning" if returning else "new")

    def prefixed(self, prefix: str) -> Self:
        return self if self.routing == "raw" else super().prefixed(prefix)

    def check_source(self, batch: int) -> None:
        if self.credit is not None and batch > self.credit:
            raise ConfigError(
                f'batch={batch} is larger than credit={self.credit} on "{self.name}"; '
                "raise credit or lower batch"
            )

    def _check_options(self) -> None:
        if self.credit is not None and count("credit", self.credit) >= 2**31:
            raise ConfigError(f"credit={self.credit} is more than AMQP can grant")
        seconds("batch_wait", self.batch_wait)
        if self.delivery_limit is not None:
            count("delivery_limit", self.delivery_limit, least=-1)
        if not isinstance(self.settle, Settle):
            raise ConfigError("settle must be Settle.AT_LEAST_ONCE or Settle.AT_MOST_ONCE")
        if self.selector is not None and not (
            isinstance(self.selector, str) and self.selector.strip()
        ):
            raise ConfigError("selector must be a condition, such as \"region = 'eu'\"")
        if self.subscription is None:
            return
        if not self.is_topic:
            raise ConfigError("subscription is for topics")
        if not self.subscription or "|" in self.subscription:
            raise ConfigError('subscription must be a name, without "|"')


@dataclass(frozen=True, kw_only=True)
class QualifiedQueue(AmqpAddress):
    """A queue that goes by its own name, and is reached apart from the rest of its address."""

    home: str


@dataclass(frozen=True, kw_only=True)
class ReplyAddress(AmqpAddress):
    """A requester's ``reply-to`` that is not temporary, and of no stated kind."""


@dataclass(frozen=True, kw_only=True)
class TemporaryAddress(AmqpAddress):
    """A requester's ``reply-to`` that ends with the requester."""
