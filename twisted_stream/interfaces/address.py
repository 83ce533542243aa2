"""The base of the descriptors that name a queue or a topic."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from twisted_stream.errors import ConfigError


class TraceNames(NamedTuple):
    """How spans name a place, by OpenTelemetry's messaging conventions."""

    system: str
    older_system: str | None = None
    """The same, where earlier conventions spell it otherwise."""
    is_on_broker_host: bool = True
    """Whether the host that the broker describes is the one that serves it."""
    may_be_for_replies: bool = False
    """Whether it could be one requester's own, and so one of countless names."""


@dataclass(frozen=True)
class Address:
    """A place on a broker. Each kind of broker has its own subclasses."""

    kind: ClassVar[str]
    """The ``kind`` of the brokers that serve this descriptor."""
    has_event_binding: ClassVar[bool] = False
    """Whether a CloudEvent goes here in binary mode, by the AMQP binding, and not structured."""
    carries: ClassVar[frozenset[str]] = frozenset()
    """Which of ``priority``, ``ttl`` and ``subject`` its sender honours. The rest are refused."""

    name: str
    _: KW_ONLY
    broker: str | None = None
    create: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise ConfigError(f"an address needs a name, in printable text, not {self.name!r}")

    @property
    def is_topic(self) -> bool:
        """Whether every subscriber gets each message."""
        return False

    @property
    def short_name(self) -> str:
        """The name that the server knows, where ``name`` may be a longer form such as a URL."""
        return self.name

    @property
    def fifo(self) -> bool:
        """Whether every message needs a key, and each key is kept in order."""
        return False

    @property
    def is_creatable(self) -> bool:
        """Whether a start makes the place, if it is missing."""
        return self.create

    @property
    def subscription_name(self) -> str | None:
        """Which of a topic's subscriptions this is, if it names one."""
        return None

    @property
    def selection(self) -> str | None:
        """What the broker picks this reader's messages by, if it gives it only some."""
        return None

    @property
    def subscribed_topics(self) -> "tuple[Address, ...]":
        """The topics that a start subscribes this queue to."""
        return ()

    @property
    def trace_names(self) -> TraceNames:
        return TraceNames(self.kind)

    def channel_bindings(self, dead_letter: "Address | None") -> dict[str, Any]:
        """AsyncAPI's bindings for this place, whose dead letters go to one on the same broker."""
        return {}

    def operation_bindings(self, channel: "Address") -> dict[str, Any]:
        """AsyncAPI's bindings for receiving here, from this place or a subscribed topic."""
        return {}

    def whole(self) -> Self:
        """The topic itself, where this is one subscription to it."""
        return self

    def existing(self) -> Self:
        """The same place, with nothing that would create it or subscribe it."""
        return replace(self, create=False)

    def for_one_pass(self, window: int, lease: int) -> Self:
        """This queue for ``peek`` and ``redrive``, less any tuning that could lose a message.

        They ask for ``window`` messages at once, and hold them on leases of ``lease`` seconds.
        """
        return self

    def for_copies(self, *, returning: bool = False) -> Self:
        """This place for dead letters or a redrive, whose originals go once a copy is confirmed.

        They are ``returning`` if they have been in this very queue before.
        """
        return self

    def prefixed(self, prefix: str) -> Self:
        """This address under a router's prefix."""
        return replace(self, name=prefix + self.name)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        """This address with each name in it as an environment knows it."""
        return replace(self, name=rename(self.name))

    def check_source(self, batch: int) -> None:
        """Raise ``ConfigError`` unless a handler can read from here, ``batch`` at a time."""


Destination = Address | str
"""A descriptor, or the bare name of a queue."""


def name_of(destination: Destination) -> str:
    return destination if isinstance(destination, str) else destination.name


def check_destination(role: str, value: object) -> None:
    if not value or not isinstance(value, Address | str):
        # It may be a payload in the wrong place, which must stay out of logs.
        found = repr(value) if value in ("", None) else f"a {type(value).__name__}"
        raise ConfigError(f"{role} must be a queue's name or a descriptor, not {found}")


def same_place(target: Destination, source: Destination) -> bool:
    homes = {(each.kind, each.broker) for each in (target, source) if isinstance(each, Address)}
    topics = [isinstance(each, Address) and each.is_topic for each in (target, source)]
    return len(homes) < 2 and name_of(target) == name_of(source) and topics[0] == topics[1]
