"""What a test means by a name."""

from collections.abc import Iterable, Mapping
from typing import NoReturn

from twisted_stream.interfaces import Destination, name_of
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.destinations import Place
from twisted_stream.testing.deployment import Deployment


class Names:
    """A name is the code's or the environment's, of a queue, a topic or a subscriber."""

    def __init__(
        self, deployment: Deployment, renames: Mapping[str, str], failure: type[Exception]
    ) -> None:
        self._deployment = deployment
        self._renames = renames
        self._failure = failure
        self.promised: list[Destination] = []
        """Names that the test gave before the app could have used them."""

    def place(self, name: Destination) -> Place:
        service = self._deployment.service
        if not isinstance(name, str):
            return service.plugin_host.destinations.locate(name)
        found = self._called(name, self._sources()) or self._called(name, self._places())
        if not found and name in service.plugin_host.bindings:
            return service.plugin_host.bindings[name].source
        if not found:
            self._unknown(name)
        if len({each.identity for each in found}) > 1:
            raise self._failure(f'"{name}" names several queues or topics; give its descriptor')
        # A topic's name means the whole topic, not the first subscription to it.
        return Place(found[0].address.whole(), found[0].broker)

    def readers(self, place: Place) -> list[Binding]:
        bindings = self._deployment.service.plugin_host.bindings.values()
        return [each for each in bindings if each.source.identity == place.identity]

    def subscribers(self, name: Destination) -> list[Binding]:
        """Those that read the source ``name``, or else the one that is called so."""
        bindings = self._deployment.service.plugin_host.bindings
        sources = self._sources()
        if not isinstance(name, str) or self._called(name, sources):
            place = self.place(name)
            found = self.readers(place)
            if wanted := place.address.subscription_name:
                found = [it for it in found if it.source.address.subscription_name == wanted]
        else:
            found = [bindings[name]] if name in bindings else []
        if not found:
            known = [*(each.address.short_name for each in sources), *bindings]
            self._fail(f'the app has no source or subscriber "{name_of(name)}"', known)
        return found

    def real(self, name: Destination) -> str:
        """What the broker calls a destination, which the app need not have used yet."""
        if isinstance(name, str):
            return self._renames.get(name, name)
        return self.place(name).address.short_name

    def check_promised(self) -> None:
        """A fault for a misspelt name never happens, and its test would pass unearned."""
        for name in self.promised:
            if isinstance(name, str) and not self._called(name, self._places()):
                self._unknown(name)

    def _sources(self) -> list[Place]:
        return [each.source for each in self._deployment.service.plugin_host.bindings.values()]

    def _places(self) -> list[Place]:
        return [
            *self._deployment.traffic.places,
            *self._deployment.service.plugin_host.declared_places(),
        ]

    def _unknown(self, name: str) -> NoReturn:
        self._fail(
            f'the app has not used a queue or topic "{name}"',
            (each.address.short_name for each in self._places()),
            "; for another, give its descriptor or declare it with app.publishes()",
        )

    def _called(self, name: str, places: Iterable[Place]) -> list[Place]:
        real = self.real(name)
        return [each for each in places if real in (each.address.name, each.address.short_name)]

    def _fail(self, what: str, known: Iterable[str], advice: str = "") -> NoReturn:
        raise self._failure(f"{what}; it has: {', '.join(sorted(set(known))) or 'none'}{advice}")
