"""An app's stand-in for production: its brokers, its runs, and an outside producer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from twisted_stream.app import App
from twisted_stream.declaration.destinations import declared_destinations
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, Destination, StandIn
from twisted_stream.kinds import UnknownKind, load_kind
from twisted_stream.runtime.plugins import Plugin
from twisted_stream.runtime.service import StreamService
from twisted_stream.testing.clock import ProcessClock, SteppedClock
from twisted_stream.testing.executors import InlineExecutors
from twisted_stream.testing.traffic import Traffic

if TYPE_CHECKING:
    from twisted_stream.testing.database import TestDatabase

DEFAULT_KIND = "sqs"


class Deployment:
    """Keeps a stand-in for each broker that the app calls for, and runs services on them."""

    service: StreamService

    def __init__(
        self,
        app: App,
        kind: str | None,
        clock: SteppedClock,
        seed: int,
        options: dict[str, Any],
        database: str | None,
        payload_bucket: str | Sequence[str] | None,
    ) -> None:
        self._payload_bucket = payload_bucket
        self.traffic = Traffic()
        self.stand_ins: dict[str, StandIn] = {}
        self._kinds: dict[str, str] = {}
        self._clock = clock
        self._outside = ProcessClock(clock)
        """The time of the brokers and the producers, which no crash of the app touches."""
        addresses = [each for each in declared_destinations(app) if isinstance(each, Address)]
        self.kind_is_a_guess = kind is None and not addresses
        # Those with a broker's name first, since one without it may mean the same broker.
        for address in sorted(addresses, key=lambda each: not each.broker):
            self._stand_in_for(address)
        kind = DEFAULT_KIND if self.kind_is_a_guess else kind
        if kind is not None and kind not in self._kinds.values():
            try:
                self._add(kind, kind)
            except UnknownKind as error:
                raise ConfigError(f"kind={kind!r} {error}") from None
        self._declared = list(self.stand_ins)
        self._app = app
        self._random = Random(seed)
        self._options = options
        self._runs: list[tuple[StreamService, ProcessClock, InlineExecutors]] = []
        self._producers: dict[str, StreamService] = {}
        self.database: TestDatabase | None = None
        if database is not None or app.uses_database:
            from twisted_stream.testing import database as sql

            self.database = sql.TestDatabase(database, clock)

    def new_run(self, observer: Plugin) -> StreamService:
        """Build the service afresh, as a new process would."""
        process = ProcessClock(self._clock)
        brokers = {name: self.stand_ins[name].connect() for name in self._declared}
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
        if self.database is not None:
            self.database.attach(service.plugin_host, self._app.name)
        # Earlier runs are kept, or the collector would close their generator hooks mid-test.
        self._runs.append((service, process, executors))
        return service

    def producer(self, broker: str) -> StreamService:
        """Somebody else's service, with none of the app's middleware, faults or downtime."""
        if broker not in self._producers:
            self._producers[broker] = producer = StreamService(
                App("test"),
                {broker: self.stand_ins[broker].connect()},
                reactor=self._outside,
                random=self._random,
            )
            producer.startService()
        return self._producers[broker]

    def poll_database(self) -> None:
        if self.database is not None:
            self.database.poll()

    def kill(self) -> None:
        """End the present run where it stands: nothing more of it reaches a broker or a hook."""
        service, process, executors = self._runs[-1]
        process.kill()
        for name, broker in service.brokers.items():
            self.stand_ins[name].lose_client(broker)
        service.plugin_host.abandon()
        executors.cancel_tasks()
        if self.database is not None:
            self.database.kill()

    def close(self) -> None:
        self._outside.kill()
        if self.database is not None:
            self.database.close()
        for service in [*self._producers.values(), *(run[0] for run in self._runs)]:
            for name, broker in service.brokers.items():
                self.stand_ins[name].dispose_of(broker)
        for _, _, executors in self._runs:
            executors.close()

    def _redirect(
        self, service: StreamService, destination: Destination, home: str | None
    ) -> tuple[Destination, str | None]:
        """Make the broker that a descriptor calls for, if the declaration did not."""
        if isinstance(destination, Address):
            destination = self._provide(service, destination)
        elif home is None and len(self._declared) == 1:
            home = self._declared[0]
        return destination, home

    def _provide(self, service: StreamService, address: Address) -> Address:
        if address.broker and self._of_kind(address.kind) == [address.kind]:
            # The app left this broker unnamed elsewhere, so production has only the one.
            address = replace(address, broker=address.kind)
        for name in self._stand_in_for(address):
            if name not in service.brokers:
                service.plugin_host.add_broker(name, self.stand_ins[name].connect())
        return address

    def _stand_in_for(self, address: Address) -> list[str]:
        """The names of the brokers that it may mean, of which there is now at least one."""
        kind = address.kind
        names = [address.broker] if address.broker else self._of_kind(kind) or [kind]
        if names[0] not in self.stand_ins:
            try:
                self._add(names[0], kind)
            except UnknownKind as error:
                raise ConfigError(
                    f'"{address.name}": no embedded broker is of kind "{kind}", which {error}'
                ) from None
        return names

    def _of_kind(self, kind: str) -> list[str]:
        return [name for name, its_kind in self._kinds.items() if its_kind == kind]

    def _add(self, name: str, kind: str) -> None:
        stand_in = load_kind(kind).stand_in(self._outside)
        if stand_in is None:
            raise ConfigError(
                f'the kind "{kind}" has no stand-in for TestApp; give its BrokerKind a stand_in '
                "method, or run a StreamService on a real broker under trial"
            )
        if self._payload_bucket is not None:
            stand_in.use_payload_bucket(self._payload_bucket)
        self.stand_ins[name], self._kinds[name] = stand_in, kind
