"""The hooks and flags of the conformance suite, and the steps that its checks share."""

# Trial's assertions have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from unittest import SkipTest
from uuid import uuid4

from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.task import deferLater

from twisted_stream.app import App
from twisted_stream.context import Context
from twisted_stream.interfaces import Address, IBroker
from twisted_stream.message import Message
from twisted_stream.runtime.service import StreamService

if TYPE_CHECKING:
    from twisted.trial.unittest import TestCase as _Base
else:
    # Trial would run a TestCase's checks wherever it is imported.
    _Base = object

E = TypeVar("E", bound=BaseException)
Action = Callable[[Any, Context], Any]


@dataclass(frozen=True)
class Call:
    payload: Any
    attempt: int
    message: Message
    at: float


class Probe:
    """A running subscriber, named "probe", and the calls of its handler."""

    service: StreamService

    def __init__(self) -> None:
        self.calls: list[Call] = []

    @property
    def payloads(self) -> list[Any]:
        return [call.payload for call in self.calls]

    @property
    def attempts(self) -> list[int]:
        return [call.attempt for call in self.calls]


class Harness(_Base):
    """Implement the first three methods, and set the flags that differ."""

    fifo: ClassVar[bool] = False
    """The queues keep each key in order by themselves, and every message needs a key."""
    schedules: ClassVar[bool] = True
    """A publish may have a ``delay``. If not, it must be refused."""
    deduplicates: ClassVar[bool] = False
    """A publish may have a ``dedup_id``. If not, it must be refused."""
    replies: ClassVar[bool] = False
    """The broker is an ``IReplyingBroker``."""
    keeps_arrival_order: ClassVar[bool] = True
    """A lone consumer gets messages in the order in which they were published."""
    creates_on_use: ClassVar[bool] = False
    """A queue exists as soon as it is named, so none can be missing."""
    intake: ClassVar[int] = 10
    """The most that a subscription to ``make_queue()`` may hold behind one busy handler."""
    patience: ClassVar[float] = 30
    """Seconds to wait for something that should happen."""
    quiet: ClassVar[float] = 0.3
    """Seconds to watch for something that should not."""

    def make_broker(self) -> IBroker:
        """A new broker. All those of one test reach the same queues."""
        raise NotImplementedError

    def make_queue(self) -> Address:
        """A new, empty queue that exists until the test ends."""
        raise NotImplementedError

    def depth(self, queue: Address) -> int:
        """How many messages the queue holds. Asked only while nothing is subscribed to it."""
        raise NotImplementedError

    @property
    def reactor(self) -> Any:
        from twisted.internet import reactor

        return reactor

    def require(self, capable: bool, reason: str) -> None:
        if not capable:
            raise SkipTest(reason)

    def missing_queue(self) -> Address:
        self.require(not self.creates_on_use, "no queue is ever missing")
        return self.make_broker().queue(f"missing-{uuid4().hex[:12]}")

    def launch(
        self, app: App | None = None, broker: IBroker | None = None, **options: Any
    ) -> StreamService:
        """A service that is starting. It is stopped when the test ends."""
        options = {"shutdown_timeout": 5, **options}
        brokers = {"main": broker or self.make_broker()}
        service = StreamService(app or App("conformance"), brokers, **options)
        self.addCleanup(service.stopService)
        service.startService()
        return service

    async def start(
        self, app: App | None = None, broker: IBroker | None = None, **options: Any
    ) -> StreamService:
        service = self.launch(app, broker, **options)
        await service.ready().addTimeout(self.patience, self.reactor)
        return service

    async def consume(
        self,
        source: Address,
        act: Action | None = None,
        takes: Any = str,
        *,
        broker: IBroker | None = None,
        service: dict[str, Any] | None = None,
        **options: Any,
    ) -> Probe:
        """Subscribe in a new service. ``act`` stands for the handler, and by default acks."""
        probe = Probe()

        def handle(payload: Any, ctx: Context) -> Any:
            probe.calls.append(Call(payload, ctx.attempt, ctx.messages[0], self.reactor.seconds()))
            return act(payload, ctx) if act else None

        handle.__annotations__["payload"] = takes
        app = App("conformance")
        app.include(handle, source, name="probe", **options)
        probe.service = await self.start(app, broker, **(service or {}))
        return probe

    def publish(
        self, service: StreamService, queue: Address, payload: Any, **options: Any
    ) -> Deferred[None]:
        if self.fifo:
            options.setdefault("key", uuid4().hex)
        return service.publish(queue, payload, **options)

    async def send(self, queue: Address, *payloads: Any, **options: Any) -> None:
        """Publish, all at once, from a service that then stops."""
        service = await self.start()
        sending = [self.publish(service, queue, payload, **options) for payload in payloads]
        await gatherResults(sending, consumeErrors=True)
        await service.stopService()

    async def take(self, queue: Address, count: int, takes: Any = str) -> list[Call]:
        """Consume a queue that should hold exactly ``count`` messages."""
        probe = await self.consume(queue, takes=takes)
        await self.called(probe, count)
        await self.leaves(probe, queue, 0)
        self.assertEqual(len(probe.calls), count)
        return probe.calls

    async def called(self, probe: Probe, count: int) -> None:
        await self.until(
            lambda: len(probe.calls) >= count, lambda: f"{len(probe.calls)} calls, not {count}"
        )

    async def leaves(self, probe: Probe, queue: Address, count: int) -> None:
        """Stop the probe, and check what is left in the queue."""
        await probe.service.stopService()
        await self.until(
            lambda: self.depth(queue) == count,
            lambda: f"{self.depth(queue)} messages are in the queue, not {count}",
        )

    async def until(
        self, condition: Callable[[], object], instead: Callable[[], str] = lambda: "still waiting"
    ) -> None:
        deadline = self.reactor.seconds() + self.patience
        while not condition():
            if self.reactor.seconds() > deadline:
                self.fail(f"after {self.patience} s: {instead()}")
            await self.sleep(0.01)

    def sleep(self, seconds: float) -> Deferred[None]:
        return deferLater(self.reactor, seconds)

    async def failure(self, work: Awaitable[Any], expected: type[E]) -> E:
        with self.assertRaises(expected) as caught:
            await work
        error: E = caught.exception
        return error

    async def refusal_to_start(
        self, app: App | None, expected: type[E], broker: IBroker | None = None
    ) -> E:
        """Check that the start is fatal, and return the error."""
        fatal: list[Any] = []
        starting = self.start(app, broker or self.make_broker(), on_fatal=fatal.append)
        error = await self.failure(starting, expected)
        self.assertEqual([failure.value for failure in fatal], [error])
        return error


def numbered(count: int) -> list[str]:
    """Payloads that sort in their own order."""
    return [f"{number:05}" for number in range(count)]
