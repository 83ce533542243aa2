"""Groups of handlers with shared defaults."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar, Unpack

from zope.interface import Interface

from twisted_stream.declaration.options import CHAINS, Options, check_given
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, Destination
from twisted_stream.interfaces.address import check_destination

F = TypeVar("F", bound=Callable[..., Any])


class IHandler(Interface):
    """An object that ``include`` takes in place of a function."""

    def handle(payload: Any, ctx: Any) -> Any:
        """Handle one payload, or one batch. The annotation of ``payload`` picks the decoder."""


class Handles(Protocol):
    """``IHandler``, for type checkers."""

    @property
    def handle(self) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Mount:
    """A handler as it was declared."""

    handler: Callable[..., Any]
    source: Destination
    name: str
    named: bool
    """Whether the user chose the name."""
    options: Mapping[str, Any]


class Router:
    """Handlers to include in an app or in another router.

    ``prefix`` goes before the name of each source and dead-letter target. The other arguments
    are defaults for the handlers.
    """

    def __init__(self, prefix: str = "", **defaults: Unpack[Options]) -> None:
        self._prefix = prefix
        self._defaults = _checked(type(self).__name__, defaults)
        self._entries: list[Mount | Router] = []

    def subscriber(
        self, source: Destination, *, name: str | None = None, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """Mount the decorated function on ``source``, and return it unchanged."""
        check_destination("the source in @subscriber(source)", source)

        def mount(handler: F) -> F:
            self.include(handler, source, name=name, **options)
            return handler

        return mount

    def include(
        self,
        handler: "Callable[..., Any] | Handles | Router",
        source: Destination | None = None,
        *,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Mount a function or an ``IHandler`` object on ``source``, or take in a router."""
        if isinstance(handler, Router):
            if source is not None or name is not None or options:
                raise ConfigError("include(router) takes no options; give them to Router(...)")
            if handler._holds(self):
                raise ConfigError("a router cannot include itself")
            self._add(handler)
            return
        label = name or str(
            getattr(getattr(handler, "func", handler), "__name__", type(handler).__name__)
        )
        if source is None:
            raise ConfigError(f"subscriber {label}: include(handler, source) needs a source")
        function: Any = getattr(handler, "handle", handler)
        checked = _checked(f"subscriber {label}", options)
        self._add(Mount(function, source, label, name is not None, checked))

    def _holds(self, router: "Router") -> bool:
        inner = (entry for entry in self._entries if isinstance(entry, Router))
        return router is self or any(entry._holds(router) for entry in inner)

    def _add(self, entry: "Mount | Router") -> None:
        self._entries.append(entry)

    def _mounts(self, entries: "list[Mount | Router]") -> Iterator[Mount]:
        for entry in entries:
            for mount in entry._mounts(entry._entries) if isinstance(entry, Router) else [entry]:
                options = {**self._defaults, **mount.options}
                if mount.options.get("threads"):
                    # Defaults meant for handlers on the reactor yield to a handler's own threads.
                    for option in {"concurrency", "asyncio"} - mount.options.keys():
                        options.pop(option, None)
                for chain in CHAINS:
                    options[chain] = (*self._defaults.get(chain, ()), *mount.options.get(chain, ()))
                if "dead_letter" in options:
                    options["dead_letter"] = self._prefixed(options["dead_letter"])
                yield replace(mount, source=self._prefixed(mount.source), options=options)

    def _prefixed(self, place: Any) -> Any:
        if self._prefix and isinstance(place, Address):
            return place.prefixed(self._prefix)
        return self._prefix + place if isinstance(place, str) else place


def _checked(owner: str, options: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        check_given(options)
    except ConfigError as error:
        raise ConfigError(f"{owner}: {error}") from None
    return options
