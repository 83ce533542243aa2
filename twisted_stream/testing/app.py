"""Running a production app inside a test."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from twisted.internet.defer import Deferred, DeferredList
from twisted.logger import globalLogPublisher
from twisted.python.failure import Failure

from twisted_stream.app import App
from twisted_stream.codecs import Raw
from twisted_stream.codecs.cloud_events import CloudEvents
from twisted_stream.context import Handled, PublishOptions
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError, StreamError
from twisted_stream.interfaces import Address, Destination, StandIn
from twisted_stream.message import Message
from twisted_stream.plumbing.values import Duration, count, listed_payloads, seconds
from twisted_stream.runtime.plugins import Plugin
from twisted_stream.runtime.service import StreamService
from twisted_stream.testing.alarms import Alarms
from twisted_stream.testing.clock import MAX_TURNS, Runaway, SteppedClock
from twisted_stream.testing.dead_letters import dead_letters
from twisted_stream.testing.deployment import Deployment
from twisted_stream.testing.names import Names
from twisted_stream.testing.traffic import PublishFault

T = TypeVar("T")

TURNS_A_MESSAGE = 100
PATIENCE = 3600


class TestApp:
    """Runs ``app`` on embedded brokers and a clock, until ``test_case`` or a ``with`` block ends.

    ``kind`` is the broker for an app that names only bare queues: SQS by default. ``state``,
    ``names``, ``tuning`` and ``shutdown_timeout`` are ``StreamService``'s, and ``payload_bucket``
    is an AWS broker's. ``database`` is the URL of the test's own, in place of SQLite in memory.
    Each method first lets the app do all that it can without time passing. A ``name`` is that of a
    queue, a topic or a subscriber, or a descriptor.
    """

    __test__ = False

    def __init__(
        self,
        app: App,
        test_case: Any = None,
        *,
        kind: str | None = None,
        state: Any = ...,
        names: Mapping[str, str] | None = None,
        tuning: Mapping[str, Mapping[str, Any]] | None = None,
        shutdown_timeout: Duration = 25,
        database: str | None = None,
        payload_bucket: str | Sequence[str] | None = None,
        seed: int = 0,
        start: bool = True,
    ) -> None:
        if not isinstance(app, App) or not (test_case is None or hasattr(test_case, "addCleanup")):
            raise ConfigError("TestApp takes an App, then a test case or nothing, then options")
        self.clock = SteppedClock()
        self._alarms = alarms = Alarms(self.clock, test_case)
        self.clock.after_turn = alarms.check_progress
        options = {"names": names, "tuning": tuning, "shutdown_timeout": shutdown_timeout}
        options |= {"on_fatal": alarms.on_fatal} | ({} if state is ... else {"state": state})
        self._deployment = Deployment(
            app, kind, self.clock, seed, options, database, payload_bucket
        )
        self._names = Names(self._deployment, names or {}, alarms.failure)
        self._seed = seed
        self._handled: list[Handled] = []
        self._calls: list[tuple[str, int]] = []
        self._closed = False
        self._new_run()
        if test_case is not None:
            test_case.addCleanup(self.close)
        if start:
            try:
                self.start()
            except Exception:
                # The caller gets no object to close.
                self.crash()
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def service(self) -> StreamService:
        """The running service; ``restart`` replaces it."""
        return self._deployment.service

    @property
    def db(self) -> Any:
        """The test's own connection to the app's database, of sqlite3 or psycopg."""
        if self._deployment.database is None:
            raise ConfigError(
                'this app had no Outbox or inbox at its start; pass database="sqlite::memory:"'
            )
        return self._deployment.database.connection

    @property
    def errors(self) -> list[BaseException]:
        """What handlers and hooks have raised, and what stopped the service."""
        self._settle()
        return list(self._alarms.errors)

    def publish(self, name: Destination, payload: Any, **options: Unpack[PublishOptions]) -> None:
        """Publish as another service would, and run all that follows from it."""
        self.publish_all(name, [payload], **options)

    def publish_all(
        self, name: Destination, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> None:
        """Publish all at once, so that batches can form and handlers overlap."""
        payloads = listed_payloads(payloads)
        if self._deployment.database and getattr(self.db, "in_transaction", False):
            raise ConfigError("t.db has a transaction open, which locks the app out; commit it")
        self._settle()
        place = self._names.place(name)
        self._deployment.traffic.places[place] = None
        codecs = [each.subscriber.options["codec"] for each in self._names.readers(place)]
        given, codecs = options.get("codec"), codecs or [self.service.app.codec]
        send = self._deployment.producer(place.broker).publish
        address = replace(place.address, broker=None)
        receipts = []
        for payload in payloads:
            options["codec"] = given or _codec_for(payload, codecs)
            receipts.append(send(address, payload, **options))
        confirmed = DeferredList(receipts, consumeErrors=True)
        for _, result in self._wait(confirmed, PATIENCE, TURNS_A_MESSAGE * len(receipts)):
            if isinstance(result, Failure):
                result.raiseException()

    def advance(self, duration: Duration) -> None:
        """Let time pass, stopping at every timer on the way."""
        self._run(partial(self.clock.advance, seconds("advance: duration", duration)))

    def result(self, work: Awaitable[T], timeout: Duration = PATIENCE) -> T:
        """Return what a Deferred or a coroutine gives, letting pass what time that takes."""

        async def awaiting() -> T:
            return await work

        return self._wait(Deferred.fromCoroutine(awaiting()), seconds("timeout", timeout))

    def deliveries(self, name: Destination) -> list[Handled]:
        """Every attempt so far that has an outcome, in the order of the outcomes."""
        subscribers = self._subscribers(name)
        return [each for each in self._handled if each.subscriber in subscribers]

    def batch_sizes(self, name: Destination) -> list[int]:
        """How many messages each call of the handler was given."""
        subscribers = self._subscribers(name)
        return [size for subscriber, size in self._calls if subscriber in subscribers]

    def published(self, name: Destination) -> list[Message]:
        """All that a queue or a topic has accepted, from the app or from the test."""
        stand_in, address = self._find(name)
        return stand_in.published(address)

    def queued(self, name: Destination) -> list[Message]:
        """What a queue still holds: waiting, delayed, or delivered and not settled."""
        stand_in, address = self._find(name)
        return stand_in.queued(address)

    def dead_letters(self, name: Destination) -> list[Message]:
        """What was given up from a source: copies, then AMQP's rejections or SQS's redrives."""
        handled = self.deliveries(name)
        return dead_letters(self._deployment, self._names.subscribers(name)[0].source, handled)

    def expect_errors(self, *types: type[BaseException]) -> None:
        """From now on, errors of these types (by default, of any) do not fail the test."""
        self._alarms.expect(types or (BaseException,))

    def duplicate_next(self, name: Destination) -> None:
        """Have the broker deliver the next message twice."""
        stand_in, address = self._find(name)
        stand_in.duplicate_next(address)

    def shuffle(self, name: Destination, seed: int | None = None) -> None:
        """From now on, have the broker deliver in an order that the seed decides."""
        stand_in, address = self._find(name)
        stand_in.shuffle(address, self._seed if seed is None else seed)

    def fail_next_publish(
        self, name: Destination | None = None, *, times: int = 1, error: StreamError | None = None
    ) -> None:
        """Fail the app's next publish, reply or copy, to ``name`` or to anywhere."""
        real = None if name is None else self._names.real(name)
        self._deployment.traffic.faults.append(PublishFault(real, count("times", times), error))
        if name is not None:
            self._names.promised.append(name)

    def fail_next_settle(self, name: Destination) -> None:
        """Lose the next ack, so that its message comes again once time has passed."""
        stand_in, address = self._find(name)
        stand_in.fail_next_settle(address)

    def server(self, name: Destination) -> Any:
        """The ``AmqpServer`` or the ``Account`` that holds ``name``, for its own controls."""
        return self._find(name)[0].server

    def start(self) -> None:
        """Start the service, after ``start=False``. A failed start raises its error."""
        self.service.startService()
        self._wait(self.service.ready().addErrback(self._start_failed), PATIENCE)

    def stop(self) -> None:
        """Stop the service cleanly, letting pass what time that takes."""
        if not self._crashed:
            self.result(self.service.stopService())

    def crash(self) -> None:
        """End the service as ``kill -9`` would: nothing is settled, and no hook runs."""
        self._crashed = True
        self._deployment.kill()

    def restart(self) -> None:
        """Start a new service on the same queues, after a clean stop if one is running."""
        self.stop()
        self.crash()
        self._new_run()
        self.start()

    def close(self) -> None:
        """Stop for good. What was recorded can still be read."""
        if self._closed:
            return
        self._closed = True
        try:
            self.stop()
            self._names.check_promised()
        finally:
            self.crash()
            try:
                self._settle()
            finally:
                self._deployment.close()

    def _new_run(self) -> None:
        self._crashed = False
        # Not a middleware, which would send a plain handler down another path than production's.
        plugin = Plugin("TestApp", on_handled=self._observe, wrap_handler=self._counting_calls)
        self._deployment.new_run(plugin)

    def _counting_calls(self, subscriber: Subscriber, handler: Any) -> Any:
        def call(payload: Any, *ctx: Any) -> Any:
            self._calls.append((subscriber.name, len(payload) if subscriber.batched else 1))
            return handler(payload, *ctx)

        return call

    def _observe(self, handled: Handled) -> None:
        self._handled.append(handled)
        self._deployment.poll_database()
        subscriber = self.service.plugin_host.bindings[handled.subscriber].subscriber
        capped = subscriber.options["max_attempts"] is not None
        self._alarms.on_handled(handled, capped)

    def _start_failed(self, failure: Failure) -> Deferred[Any]:
        assert failure.value is not None
        self._alarms.forgive(failure.value)
        if self._deployment.kind_is_a_guess:
            failure.value.add_note('TestApp ran this app on SQS; for AMQP, pass kind="amqp"')
        return self.service.stopService().addCallback(lambda _: failure)

    def _subscribers(self, name: Destination) -> set[str]:
        self._settle()
        return {binding.name for binding in self._names.subscribers(name)}

    def _find(self, name: Destination) -> tuple[StandIn, Address]:
        self._settle()
        place = self._names.place(name)
        return self._deployment.stand_ins[place.broker], place.address

    def _wait(self, work: Deferred[T], timeout: float, turns: int = 0) -> T:
        results: list[Any] = []
        work.addBoth(results.append)

        def run() -> None:
            self.clock.run_until(lambda: results, self.clock.seconds() + timeout)
            self.clock.advance(0)

        self._run(run, turns)
        if not results:
            status = self.service.status()
            problems = [*status.brokers.items(), *status.subscribers.items()]
            raise self._alarms.failure(
                f"there is no result within {timeout:g} s on the clock"
                + "".join(f"\n{name}: {problem}" for name, problem in problems if problem)
            )
        if isinstance(results[0], Failure):
            results[0].raiseException()
        result: T = results[0]
        return result

    def _settle(self) -> None:
        if not self.clock.depth:
            self.advance(0)

    def _run(self, steps: Callable[[], None], turns: int = 0) -> None:
        if self.clock.depth:
            raise ConfigError("a handler or a hook cannot wait on its TestApp; use ctx.publish")
        self.clock.turns_left = MAX_TURNS + turns
        observer: Any = self._alarms.on_log
        globalLogPublisher.addObserver(observer)
        self._deployment.poll_database()
        try:
            steps()
        except Runaway as runaway:
            self.crash()
            raise self._alarms.failure(str(runaway)) from None
        finally:
            globalLogPublisher.removeObserver(observer)
            self._alarms.check_errors()


def _codec_for(payload: Any, codecs: list[Any]) -> Any:
    """That of the readers, who may each know the CloudEvents type of another class."""
    if not isinstance(codecs[0], CloudEvents):
        return codecs[0]
    if isinstance(payload, bytes):
        return Raw()
    return next((it for it in codecs if it.type_of(type(payload))), codecs[0])
