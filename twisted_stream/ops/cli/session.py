"""A service's brokers at work for one command. The service itself is never started."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from twisted.internet.defer import CancelledError, Deferred, maybeDeferred
from twisted.logger import globalLogPublisher

from twisted_stream.errors import BrokerError, ConfigError, Unavailable
from twisted_stream.ops.cli.terminal import remark
from twisted_stream.ops.config import Config
from twisted_stream.plumbing.waiting import Latch, within
from twisted_stream.runtime.destinations import Place, Route
from twisted_stream.runtime.service import StreamService

T = TypeVar("T")

EMBEDDED = (
    "it has embedded = true, so it is empty and private to each process; to share one, "
    "run `twisted-stream broker` and put the URL that it prints in the config"
)


class Session:
    """A command's way to the config's brokers, with a limit on every wait."""

    def __init__(self, config: Config, service: StreamService, timeout: float) -> None:
        self.config = config
        self.service = service
        self.timeout = timeout
        self.reactor = service.plugin_host.reactor
        self.destinations = service.plugin_host.destinations
        self.confirms = service.plugin_host.confirms
        self.on_caveat: Callable[[str, str], None] = lambda place, text: remark(text)
        self._caveats: set[tuple[str, str]] = set()
        self._complaints: dict[str, str] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Session"]:
        observer: Any = self._note_complaint
        globalLogPublisher.addObserver(observer)
        self.confirms.open()
        try:
            yield self
        finally:
            globalLogPublisher.removeObserver(observer)
            self.confirms.close()
            for broker in self.service.brokers.values():
                if broker.running:
                    await maybeDeferred(broker.stopService)

    async def reach(self, name: str) -> None:
        """Connect to a broker that other processes can see."""
        if self.config.brokers[name].is_embedded:
            raise ConfigError(f"broker {name}: {EMBEDDED}")
        try:
            await self.connect(name)
        except (BrokerError, ConfigError) as error:
            error.args = (f"broker {name}: {error}",)
            raise

    async def connect(self, name: str) -> None:
        broker = self.service.brokers[name]
        if not broker.running:
            broker.startService()  # type: ignore[no-untyped-call]
        await self.timely(broker.ready(), broker.problem)

    async def route_to(self, place: Place) -> Route:
        """A route whose destination has been found."""
        route, name = self.destinations.route_to(place), place.address.name
        broker = self.service.brokers[place.broker]
        await self.timely(
            route.sender.prepare(),
            lambda: broker.problem() or self._complaints.get(name) or f'waiting for "{name}"',
        )
        return route

    async def timely(self, work: Deferred[T], why: Callable[[], str | None]) -> T:
        """Brokers wait out an outage for ever; a person at a terminal does not."""
        results: list[T] = []
        if not await within(self.reactor, self.timeout, work.addCallback(results.append)):
            raise Unavailable(f"gave up after {self.timeout:g} s: {why() or 'no answer'}")
        return results[0]

    def _note_complaint(self, event: dict[str, Any]) -> None:
        # A sender that keeps trying tells only the log why.
        if "destination" in event and "error" in event:
            self._complaints[str(event["destination"])] = str(event["error"])
        if "caveat" in event and (said := (event["place"], event["caveat"])) not in self._caveats:
            self._caveats.add(said)
            self.on_caveat(*said)


async def uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """For tidying up, which is all that an interrupt would ask for."""
    ended: Latch[None] = Latch()
    Deferred.fromCoroutine(work).addBoth(ended.set)
    try:
        await ended.wait()
    except CancelledError:
        await ended.wait()


def existing(place: Place) -> Place:
    """The same place, with nothing that would create or subscribe it."""
    return replace(place, address=place.address.existing())
