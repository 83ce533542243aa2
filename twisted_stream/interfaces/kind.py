"""What the config file, the command line and ``TestApp`` need of a kind of broker."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from twisted.internet.defer import Deferred, succeed

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces.address import Address
from twisted_stream.interfaces.broker import Capabilities, IBroker
from twisted_stream.interfaces.config import BrokerTable
from twisted_stream.message import Message

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace


class StandIn:
    """The server beneath a ``TestApp``. It runs on a clock, and outlives a crash of the service."""

    server: Any = None
    """What ``TestApp.server`` returns, for finer controls."""

    def connect(self) -> IBroker:
        """A new broker on this server."""
        raise NotImplementedError

    def use_payload_bucket(self, bucket: str | Sequence[str]) -> None:
        """Give it to the brokers that ``connect`` makes, if this kind has such an option."""

    def lose_client(self, broker: Any) -> None:
        """Do as if that broker's process were killed. None of its timers fires again."""
        raise NotImplementedError

    def dispose_of(self, broker: Any) -> None:
        """At the end of a test, free what the garbage collector cannot."""

    def published(self, address: Address) -> list[Message]:
        """All that the queue or topic has accepted."""
        raise NotImplementedError

    def queued(self, address: Address) -> list[Message]:
        """What it still holds: waiting, delayed, or delivered and not settled."""
        raise NotImplementedError

    def given_up(self, address: Address) -> list[Message]:
        """What the server's own dead-letter policy has taken from it."""
        return []

    def duplicate_next(self, address: Address) -> None:
        raise _no_such_fault("duplicate_next", address)

    def shuffle(self, address: Address, seed: int) -> None:
        raise _no_such_fault("shuffle", address)

    def fail_next_settle(self, address: Address) -> None:
        raise _no_such_fault("fail_next_settle", address)


class LocalServer:
    """What ``twisted-stream broker`` serves on loopback for one kind."""

    name: ClassVar[str]
    """Its key in the JSON output, and the NAME in ``--NAME-port``."""
    title: ClassVar[str]
    scheme: ClassVar[str]
    port: ClassVar[int]

    def add_options(self, parser: "ArgumentParser") -> None:
        """Add any options besides the port."""

    def build(self, reactor: Any, options: "Namespace", table: Any) -> tuple[Any, dict[str, str]]:
        """A protocol factory, and what to print beside its URL.

        ``table`` is that of the config's broker on this machine, or ``None``.
        """
        raise NotImplementedError


class BrokerKind:
    """What an entry point in ``twisted_stream.brokers`` names. Only ``table`` is required."""

    table: ClassVar[type[BrokerTable]]
    source_keys: ClassVar[Mapping[str, Any]] = {}
    """The fields of its descriptors that ``[subscribers.NAME]`` can set, and their types there."""
    local_server: ClassVar[LocalServer | None] = None
    has_urls: ClassVar[bool] = False
    """A place may be named by a URL or an ARN."""
    has_exact_backlog: ClassVar[bool] = False
    """``Capabilities.backlog`` is exact, and those messages come before any later one."""
    times_arrivals: ClassVar[bool] = False
    """``sent_at`` is when the broker got a message, whatever its publisher says."""

    def stand_in(self, clock: Any) -> StandIn | None:
        """A new, empty server for ``TestApp``, if this kind has one."""
        return None

    def address(self, broker: Any, name: str, topic: bool) -> Address:
        """The descriptor for a name on the command line."""
        if topic:
            raise ConfigError(f'a broker of kind "{broker.kind}" has no topics; leave out --topic')
        queue: Address = broker.queue(name)
        return queue

    def identify(self, broker: Any, queue: Any) -> Deferred[str]:
        """Equal only for one queue's descriptors. Asked of two that share a ``short_name``."""
        return succeed(queue.short_name)

    def check_topic(self, broker: Any, topic: Any) -> Deferred[None]:
        """Fails if subscribing would, as far as can be told with nothing created."""
        return succeed(None)

    def capabilities_once_created(self, source: Any) -> Capabilities | None:
        """Of a source that cannot be opened yet, as far as they bear on a subscriber's options."""
        return None

    def death_of(self, message: Message) -> tuple[Any, Any] | None:
        """The source and the reason, if the broker itself has made this a dead letter."""
        return None


def _no_such_fault(fault: str, address: Address) -> ConfigError:
    return ConfigError(f'"{address.name}": the stand-in of kind "{address.kind}" lacks {fault}')
