"""The declaration of a service."""

from dataclasses import dataclass
from typing import Any, Unpack

from twisted_stream.codecs import JSON, Codec
from twisted_stream.context import PublishMiddleware
from twisted_stream.declaration.hooks import HookPoint
from twisted_stream.declaration.options import Options
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Destination, name_of
from twisted_stream.interfaces.address import check_destination
from twisted_stream.router import Mount, Router


@dataclass(frozen=True)
class Publishes:
    destination: Destination
    payload_type: Any


class App(Router):
    """Handlers and hooks, with no I/O and no broker settings. ``StreamService`` runs it.

    The keyword arguments beyond the description are defaults for every handler; ``codec`` and
    ``publish_middleware`` also apply to ``service.publish``.
    """

    def __init__(
        self,
        name: str,
        *,
        version: str = "0.0.0",
        description: str | None = None,
        **defaults: Unpack[Options],
    ) -> None:
        super().__init__(**defaults)
        self.name = name
        self.version = version
        self.description = description
        self.codec: Codec = defaults.get("codec", JSON)
        self.publish_middleware: tuple[PublishMiddleware, ...] = tuple(
            defaults.get("publish_middleware", ())
        )
        self.publications: list[Publishes] = []
        self.has_outbox = False
        """Set by ``Outbox``, so that ``TestApp`` and ``check`` know."""

        self.on_startup = HookPoint("on_startup")
        """Before the brokers connect. What the hook returns, or yields, is ``ctx.state``."""
        self.after_startup = HookPoint("after_startup")
        """Once every subscription is taking messages."""
        self.on_shutdown = HookPoint("on_shutdown")
        """As a stop begins, while publishing still works."""
        self.after_shutdown = HookPoint("after_shutdown")
        """Once the handlers have finished and the brokers are closed."""

    @property
    def uses_database(self) -> bool:
        return self.has_outbox or any(each.options["inbox"] for each in self.subscribers())

    def publishes(self, destination: Destination, payload_type: Any = Any) -> None:
        """Declare a destination, to be checked at start-up and listed in AsyncAPI."""
        check_destination("the destination in publishes()", destination)
        self.publications.append(Publishes(destination, payload_type))

    def subscribers(self) -> list[Subscriber]:
        """Every mounted handler, routers' too, each with a name of its own."""
        mounts = list(self._mounts(self._entries))
        taken: set[str] = set()
        for mount in mounts:
            if mount.named and mount.name in taken:
                raise ConfigError(f'app {self.name}: two subscribers have name="{mount.name}"')
            if mount.named:
                taken.add(mount.name)
        return [
            self._build(mount, mount.name if mount.named else _claim_name(mount, taken))
            for mount in mounts
        ]

    def _add(self, entry: Mount | Router) -> None:
        # Built only to raise now, at the line that holds the mistake.
        for mount in self._mounts([entry]):
            self._build(mount, mount.name)
        super()._add(entry)

    def _build(self, mount: Mount, name: str) -> Subscriber:
        return Subscriber(self.name, name, mount.handler, mount.source, mount.options)


def _claim_name(mount: Mount, taken: set[str]) -> str:
    name = mount.name
    if name in taken:
        name = f"{name}@{name_of(mount.source)}"
    while name in taken:
        name += "+"
    taken.add(name)
    return name
