"""Every unconfirmed publish, with its deadline."""

import math
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Sized
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, succeed
from twisted.python.failure import Failure

from twisted_stream.errors import PublishTimeout, ServiceStopped, Unavailable
from twisted_stream.interfaces import Outgoing
from twisted_stream.plumbing.waiting import Latch, Timer
from twisted_stream.runtime.destinations import Route
from twisted_stream.runtime.tasks import await_in_any_task, in_asyncio

DEFAULT_TIMEOUT = 30
MAX_PENDING = 100_000
MAX_PENDING_BYTES = 256 * 1024 * 1024


class Receipt(Deferred[None]):
    """A publish's Deferred. It remembers whether anybody awaited it."""

    awaited = False
    _in_asyncio = False

    message: Outgoing | None = None
    work: Deferred[None] | None = None
    """In place of a message, for a publish that passes through middleware."""
    route: Route
    timeout: float
    deadline: float

    def __await__(self) -> Generator[Any, None, None]:
        self.awaited = True
        return await_in_any_task(self) if self._in_asyncio else self.__iter__()

    def for_caller(self) -> "Receipt":
        """Where the caller is a task, let the tasks that it starts, as ``gather`` does, await."""
        if in_asyncio.get():
            self._in_asyncio = True
        return self

    def fail(self, error: BaseException) -> "Receipt":
        self.errback(error)
        return self


class Ticket:
    """In place of a ``Receipt``, for one message of a batch: it tells ``on_end``."""

    message: Outgoing | None = None
    work: Deferred[None] | None = None

    def __init__(
        self,
        route: Route,
        timeout: float,
        deadline: float,
        on_end: Callable[["Ticket", BaseException | None], None],
    ) -> None:
        self.route = route
        self.timeout = timeout
        self.deadline = deadline
        self._on_end = on_end

    def follow(self, receipt: Receipt) -> None:
        """End as ``receipt`` does."""
        self.work = receipt
        receipt.addBoth(self.callback)

    def callback(self, failure: Failure | None) -> None:
        self.work = None
        self._on_end(self, None if failure is None else failure.value)

    def fail(self, error: BaseException) -> None:
        self._on_end(self, error)

    def cancel(self) -> None:
        if self.work is None:
            _cancel(self)
        else:
            self.work.cancel()


class Confirms:
    """Hands messages to their senders once opened, and fails those that take too long."""

    def __init__(self, reactor: Any) -> None:
        self.confirmed: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self.now: Callable[[], float] = reactor.seconds
        self._pending: dict[Outgoing, Receipt | Ticket] = {}
        self._in_middleware: dict[Receipt, Sized] = {}
        self._bytes = 0
        # One timer for all: a delayed call each would cost as much as the publish.
        self._sweeper = Timer(reactor, self._sweep)
        self._next_sweep = math.inf
        self._open = False
        self._closed = False
        self._emptied: Latch[None] | None = None

    def __len__(self) -> int:
        """How many publishes are unconfirmed."""
        return len(self._pending) + sum(not sent for sent in self._in_middleware.values())

    @property
    def is_half_full(self) -> bool:
        """Batches stop here, which leaves room for other publishes."""
        most = max(len(self._pending), len(self._in_middleware))
        return 2 * most >= MAX_PENDING or 2 * self._bytes >= MAX_PENDING_BYTES

    def check_room(self, route: Route) -> None:
        """For a user's publish. The kit's own copies are bounded by credit."""
        if (
            len(self._pending) >= MAX_PENDING
            or self._bytes >= MAX_PENDING_BYTES
            or len(self._in_middleware) >= MAX_PENDING
        ):
            self.failed[route.broker] += 1
            raise Unavailable(
                f'cannot publish to "{route.address.name}": {MAX_PENDING:,} publishes or '
                f"{MAX_PENDING_BYTES >> 20} MiB are unconfirmed already; await some first"
            )

    def send(self, route: Route, message: Outgoing, timeout: float = DEFAULT_TIMEOUT) -> Receipt:
        """Fires when the broker has accepted the message. Cancelling gives up waiting."""
        if self._closed:
            return _too_late(route)
        receipt = self._new_receipt(route, timeout)
        receipt.message = message
        self._pending[message] = receipt
        self._bytes += len(message.body)
        message.on_finish = self._finished
        if self._open:
            _hand_over(route, message)
        return receipt

    def send_for(self, ticket: Ticket, message: Outgoing) -> None:
        """As ``send``, with no Deferred."""
        if self._closed:
            raise _stopped(ticket.route)
        if ticket.deadline < self._next_sweep:
            self._next_sweep = ticket.deadline
            self._sweeper.reset(max(0, ticket.deadline - self.now()))
        ticket.message = message
        self._pending[message] = ticket
        self._bytes += len(message.body)
        message.on_finish = self._finished
        if self._open:
            _hand_over(ticket.route, message)

    def follow(
        self, route: Route, work: Coroutine[Any, Any, None], sent: Sized, timeout: float
    ) -> Receipt:
        """Give work that leads to messages, noted in ``sent``, their deadline and their wait."""

        def ended(failure: Failure | None) -> None:
            if receipt.work is not None:
                receipt.work = None
                receipt.callback(failure)

        def forget(result: Any) -> Any:
            del self._in_middleware[receipt]
            self._check_emptied()
            return result

        if self._closed:
            work.close()
            return _too_late(route)
        receipt = self._new_receipt(route, timeout)
        self._in_middleware[receipt] = sent
        receipt.work = running = Deferred.fromCoroutine(work)
        receipt.addBoth(forget)
        running.addBoth(ended)
        return receipt

    def open(self) -> None:
        # A callback may publish meanwhile; that message has to queue behind these.
        handed: set[Outgoing] = set()
        while waiting := [message for message in self._pending if message not in handed]:
            handed.update(waiting)
            for message in waiting:
                if message in self._pending:
                    _hand_over(self._pending[message].route, message)
        self._open = True

    def emptied(self) -> Deferred[None]:
        """Fires when nothing that a sender has been given is unconfirmed."""
        if not (self._open and (self._pending or self._in_middleware)):
            return succeed(None)
        self._emptied = self._emptied or Latch()
        return self._emptied.wait()

    def close(self) -> None:
        self._closed = True
        self._sweeper.cancel()
        for receipt in self._receipts():
            name = receipt.route.address.name
            _give_up(receipt, ServiceStopped(f'the service stopped before "{name}" confirmed'))

    def _new_receipt(self, route: Route, timeout: float) -> Receipt:
        receipt = Receipt(_cancel)
        receipt.route = route
        receipt.timeout = timeout
        receipt.deadline = deadline = self.now() + timeout
        if deadline < self._next_sweep:
            self._next_sweep = deadline
            self._sweeper.reset(timeout)
        return receipt

    def _receipts(self) -> list[Receipt | Ticket]:
        return [*self._pending.values(), *self._in_middleware]

    def _finished(self, message: Outgoing, error: Exception | None) -> None:
        receipt = self._pending.pop(message)
        self._bytes -= len(message.body)
        receipt.message = None
        if error is None:
            self.confirmed[receipt.route.broker] += 1
            receipt.callback(None)
        else:
            self.failed[receipt.route.broker] += 1
            receipt.fail(error)
        if self._emptied is not None:
            self._check_emptied()

    def _check_emptied(self) -> None:
        if self._emptied is not None and not (self._pending or self._in_middleware):
            emptied, self._emptied = self._emptied, None
            emptied.set(None)

    def _sweep(self) -> None:
        now = max(self.now(), self._next_sweep)
        receipts = self._receipts()
        late = [receipt for receipt in receipts if receipt.deadline <= now]
        self._next_sweep = min(
            (receipt.deadline for receipt in receipts if receipt.deadline > now), default=math.inf
        )
        if self._next_sweep < math.inf:
            # A sweep reads every entry, so the more there are, the rarer it must be.
            self._sweeper.reset(max(self._next_sweep - now, len(self._pending) * 1e-5))
        verdict = (
            "the broker may or may not have the message"
            if self._open
            else "it was not sent, as the service has yet to start (a hook can publish from "
            "after_startup on)"
        )
        for receipt in late:
            what = f'"{receipt.route.address.name}" did not confirm within {receipt.timeout:g} s'
            _give_up(receipt, PublishTimeout(f"{what}; {verdict}"))


def _too_late(route: Route) -> Receipt:
    return Receipt().fail(_stopped(route))


def _stopped(route: Route) -> ServiceStopped:
    return ServiceStopped(f'cannot publish to "{route.address.name}": the service has stopped')


def _hand_over(route: Route, message: Outgoing) -> None:
    try:
        route.sender.send(message)
    except Exception as error:
        message.finish(error)


def _cancel(receipt: Any) -> None:
    _give_up(receipt, CancelledError())


def _give_up(receipt: Receipt | Ticket, error: Exception) -> None:
    message = receipt.message
    if message is not None:
        receipt.route.sender.withdraw(message)
        if message.holdup and isinstance(error, PublishTimeout):
            error = PublishTimeout(f"{error} ({message.holdup})")
        message.finish(error)
    elif (work := receipt.work) is not None:
        receipt.work = None
        work.cancel()
        receipt.fail(error)
