"""An app's stand-in for production: its brokers, its runs, and an outside producer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from twisted_stream.app import App
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, Destination
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.plugins import Plugin
from twisted_stream.runtime.service import StreamService
from twisted_stream.testing.backends import BACKENDS, Backend
from twisted_stream.testing.clock import ProcessClock, SteppedClock
from twisted_stream.testing.executors import InlineExecutors
from twisted_stream.testing.traffic import Traffic


class Deployment:
    service: StreamService

    def __init__(
        self, app: App, kind: str | None, clock: SteppedClock, seed: int, options: dict[str, Any]
    ) -> None:
        if kind is not None and kind not in BACKENDS:
            raise ConfigError(f'kind={kind!r} must be "amqp" or "sqs"')
        self.traffic = Traffic()
        kinds = _kinds(app, kind)
        self.kind_is_a_guess = not kinds
        kinds = kinds or {"sqs": "sqs"}
        self.backends = {name: BACKENDS[it](clock) for name, it in kinds.items()}
        self._declared = list(self.backends)
        self._app = app
        self._clock = clock
        self._random = Random(seed)
        self._options = options
        self._runs: list[tuple[StreamService, ProcessClock, InlineExecutors]] = []
        self._producers: dict[str, StreamService] = {}
        self._producer_clock = ProcessClock(clock)

    def new_run(self, observer: Plugin) -> StreamService:
        """Build the service afresh, as a new process would."""
        process = ProcessClock(self._clock)
        brokers = {name: self.backends[name].connect() for name in self._declared}
        self.service = service = StreamService(
            self._app, brokers, reactor=process, random=self._random, **self._options
        )
        executors = InlineExecutors(self._clock, process)
        service.plugin_host.add(
            replace(
                observer,
                executors=executors,
                wrap_sender=self.traffic.tap,
                redirect=partial(self._redirect, service),
            )
        )
        # Earlier runs are kept, or the collector would close their generator hooks mid-test.
        self._runs.append((service, process, executors))
        return service

    def producer(self, broker: str) -> StreamService:
        """Somebody else's service, with none of the app's middleware, faults or downtime."""
        if broker not in self._producers:
            self._producers[broker] = producer = StreamService(
                App("test"),
                {broker: self.backends[broker].connect()},
                reactor=self._producer_clock,
                random=self._random,
            )
            producer.startService()
        return self._producers[broker]

    def kill(self) -> None:
        """End the present run where it stands: nothing more of it reaches a broker or a hook."""
        service, process, executors = self._runs[-1]
        process.kill()
        for name, broker in service.brokers.items():
            self.backends[name].lose_client(broker)
        service.plugin_host.abandon()
        executors.cancel_tasks()

    def close(self) -> None:
        self._producer_clock.kill()
        for service in [*self._producers.values(), *(run[0] for run in self._runs)]:
            for name, broker in service.brokers.items():
                self.backends[name].dispose_of(broker)
        for _, _, executors in self._runs:
            executors.close()

    def _redirect(
        self, service: StreamService, destination: Destination, home: str | None
    ) -> tuple[Destination, str | None]:
        """Make the broker that a descriptor calls for, if the declaration did not."""
        if isinstance(destination, Address) and destination.kind in BACKENDS:
            destination = self._provide(service, destination)
        elif home is None and len(self._declared) == 1:
            home = self._declared[0]
        return destination, home

    def _provide(self, service: StreamService, address: Address) -> Address:
        kind = address.kind
        fitting = [name for name, backend in self.backends.items() if backend.kind == kind]
        if address.broker and fitting == [kind]:
            # The app left this broker unnamed elsewhere, so production has only the one.
            address = replace(address, broker=kind)
        for name in [address.broker] if address.broker else fitting or [kind]:
            if name not in self.backends:
                self.backends[name] = BACKENDS[kind](self._clock)
            if name not in service.brokers:
                service.plugin_host.add_broker(name, self.backends[name].connect())
        return address

    def backend(self, place: Place) -> Backend:
        return self.backends[place.broker]


def _kinds(app: App, kind: str | None) -> dict[str, str]:
    """The kind of each broker that the declaration calls for, by name."""
    addresses = [each for each in _declared(app) if isinstance(each, Address)]
    for address in addresses:
        if address.kind not in BACKENDS:
            raise ConfigError(f'"{address.name}": no embedded broker is of kind "{address.kind}"')
    kinds = {address.broker: address.kind for address in addresses if address.broker}
    for each in [*(address.kind for address in addresses), kind]:
        if each and each not in kinds.values():
            kinds[each] = each
    return kinds


def _declared(app: App) -> Iterator[object]:
    for subscriber in app.subscribers():
        yield from (
            subscriber.source,
            subscriber.options["dead_letter"],
            subscriber.options["reply_to"],
        )
    yield from (each.destination for each in app.publications)
