"""Finding the broker and the real name behind a destination."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from twisted_stream.errors import CREATE_IT, ConfigError, NotFound
from twisted_stream.interfaces import Address, Destination, IBroker, ISender
from twisted_stream.interfaces.address import check_destination

MAX_ROUTES = 1024


@dataclass(frozen=True, slots=True)
class Place:
    """An address as this environment names it, and its broker's name."""

    address: Address
    broker: str

    @property
    def identity(self) -> tuple[str, bool, str]:
        """Equal for the descriptors of one place, whatever their options and forms of name."""
        return self.broker, self.address.is_topic, self.address.short_name

    def for_copies(self, *, returning: bool = False) -> "Place":
        return Place(self.address.for_copies(returning=returning), self.broker)


@dataclass(frozen=True, slots=True)
class Route:
    """A place, and the sender that publishes to it."""

    address: Address
    broker: str
    sender: ISender


Redirect = Callable[[Destination, str | None], tuple[Destination, str | None]]
SenderWrapper = Callable[[Place, ISender], ISender]


class Destinations:
    """Turns the names in the code into places on this environment's brokers."""

    def __init__(self, brokers: dict[str, IBroker], names: Mapping[str, str]) -> None:
        self.brokers = brokers
        self.redirects: list[Redirect] = []
        self.sender_wrappers: list[SenderWrapper] = []
        self._names = names
        self._routes: dict[tuple[Destination, str | None], Route] = {}

    def locate(self, destination: Destination, home: str | None = None) -> Place:
        """``home`` is the broker of the subscription that asks, if one does."""
        check_destination("a destination", destination)
        for redirect in self.redirects:
            destination, home = redirect(destination, home)
        if isinstance(destination, str):
            broker = home or self._only_broker(destination)
            return Place(self.brokers[broker].queue(self._rename(destination)), broker)
        address = destination.renamed(self._rename) if self._names else destination
        return Place(address, self._broker_for(destination, home))

    def route(self, destination: Destination, home: str | None = None) -> Route:
        try:
            return self._routes[destination, home]
        except (KeyError, TypeError):
            route = self.route_to(self.locate(destination, home))
        if len(self._routes) >= MAX_ROUTES:
            self._routes.clear()
        self._routes[destination, home] = route
        return route

    def route_to(self, place: Place) -> Route:
        sender = self.brokers[place.broker].sender(place.address)
        for wrap in self.sender_wrappers:
            sender = wrap(place, sender)
        return Route(place.address, place.broker, sender)

    async def prepare(self, place: Place, role: str = "") -> None:
        """Check a destination at start-up."""
        try:
            await self.route_to(place).sender.prepare()
        except NotFound as error:
            error.args = (f"{role}{error}; {CREATE_IT}",)
            raise

    def _rename(self, name: str) -> str:
        return self._names.get(name, name)

    def _only_broker(self, name: str) -> str:
        if len(self.brokers) != 1:
            raise ConfigError(
                f'"{name}" could be a queue on any of the brokers ({", ".join(self.brokers)}); '
                "use a descriptor, such as AmqpAddress.queue(...) or SqsQueue(...)"
            )
        return next(iter(self.brokers))

    def _broker_for(self, address: Address, home: str | None) -> str:
        fitting = [name for name, broker in self.brokers.items() if broker.kind == address.kind]
        if address.broker in fitting:
            return address.broker
        if address.broker is None and home in fitting:
            return home
        if address.broker is None and len(fitting) == 1:
            return fitting[0]
        if not fitting:
            advice = "none is configured"
        elif address.broker is None:
            advice = f"there are several ({', '.join(fitting)}); pick one with broker="
        else:
            advice = f'broker="{address.broker}" is not among them ({", ".join(fitting)})'
        raise ConfigError(f'"{address.name}" needs a broker of kind "{address.kind}", and {advice}')


def checked_brokers(brokers: Any) -> dict[str, IBroker]:
    if not (isinstance(brokers, Mapping) and brokers) or not all(
        IBroker.providedBy(broker) for broker in brokers.values()
    ):
        raise ConfigError(
            'an app needs at least one broker, by name: {"main": AmqpBroker(url)} or SqsBroker()'
        )
    for name, broker in brokers.items():
        if broker.parent is not None:
            raise ConfigError(f"broker {name} belongs to another service; build one for each")
    return dict(brokers)
