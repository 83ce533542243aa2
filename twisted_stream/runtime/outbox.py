"""Every unconfirmed publish, with its deadline."""

import math
from collections import Counter
from collections.abc import Generator
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, succeed
from zope.interface import implementer

from twisted_stream.errors import PublishTimeout, ServiceStopped, StreamError
from twisted_stream.interfaces import ISender, Outgoing
from twisted_stream.plumbing.waiting import Latch, Timer
from twisted_stream.runtime.routing import Route
from twisted_stream.runtime.tasks import await_in_any_task, in_asyncio

DEFAULT_TIMEOUT = 30


class Receipt(Deferred[None]):
    """A publish's Deferred. It remembers its error, and whether anybody awaited it."""

    error: BaseException | None = None
    awaited = False
    _in_asyncio = False

    message: Outgoing | None = None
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
        self.error = error
        self.errback(error)
        return self


class Outbox:
    """Hands messages to their senders once opened, and fails those that take too long."""

    def __init__(self, reactor: Any) -> None:
        self.confirmed: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self._now = reactor.seconds
        self._pending: dict[Outgoing, Receipt] = {}
        # One timer for all: a delayed call each would cost as much as the publish.
        self._sweeper = Timer(reactor, self._sweep)
        self._next_sweep = math.inf
        self._open = False
        self._closed = False
        self._emptied: Latch[None] | None = None

    def __len__(self) -> int:
        return len(self._pending)

    def send(self, route: Route, message: Outgoing, timeout: float = DEFAULT_TIMEOUT) -> Receipt:
        """Fires when the broker has accepted the message. Cancelling gives up waiting."""
        if self._closed:
            return Receipt().fail(
                ServiceStopped(f'cannot publish to "{route.address.name}": the service has stopped')
            )
        receipt = Receipt(_cancel)
        receipt.message = message
        receipt.route = route
        receipt.timeout = timeout
        receipt.deadline = deadline = self._now() + timeout
        if deadline < self._next_sweep:
            self._next_sweep = deadline
            self._sweeper.reset(timeout)
        self._pending[message] = receipt
        message.on_finish = self._finished
        if self._open:
            _hand_over(route, message)
        return receipt

    def follow(self, route: Route, work: Deferred[None], timeout: float) -> Receipt:
        """Give work that leads to a publish the same deadline, and the same wait at a stop."""
        stand_in = Outgoing(b"")
        sender = _Work(work)
        receipt = self.send(Route(route.address, route.broker, sender), stand_in, timeout)
        work.addBoth(sender.ended, stand_in)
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
        if not (self._open and self._pending):
            return succeed(None)
        self._emptied = self._emptied or Latch()
        return self._emptied.wait()

    def close(self) -> None:
        self._closed = True
        self._sweeper.cancel()
        for receipt in list(self._pending.values()):
            name = receipt.route.address.name
            _give_up(receipt, ServiceStopped(f'the service stopped before "{name}" confirmed'))

    def _finished(self, message: Outgoing, error: Exception | None) -> None:
        receipt = self._pending.pop(message)
        receipt.message = None
        if not isinstance(receipt.route.sender, _Work):
            (self.failed if error else self.confirmed)[receipt.route.broker] += 1
        if error is None:
            receipt.callback(None)
        else:
            receipt.fail(error)
        if self._emptied is not None and not self._pending:
            emptied, self._emptied = self._emptied, None
            emptied.set(None)

    def _sweep(self) -> None:
        now = max(self._now(), self._next_sweep)
        late = [receipt for receipt in self._pending.values() if receipt.deadline <= now]
        self._next_sweep = min(
            (receipt.deadline for receipt in self._pending.values() if receipt.deadline > now),
            default=math.inf,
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


@implementer(ISender)
class _Work:
    """Stands in for a sender, in ``Outbox.follow``."""

    def __init__(self, work: Deferred[None]) -> None:
        self._work = work
        self._withdrawn = False

    def prepare(self) -> Deferred[None]:
        return succeed(None)

    def send(self, message: Outgoing) -> None:
        """The work is already under way."""

    def withdraw(self, message: Outgoing) -> None:
        self._withdrawn = True
        self._work.cancel()

    def ended(self, result: Any, message: Outgoing) -> None:
        if not self._withdrawn:
            message.finish(result and result.value)


def _hand_over(route: Route, message: Outgoing) -> None:
    try:
        route.sender.send(message)
    except StreamError as error:
        message.finish(error)


def _cancel(receipt: Any) -> None:
    _give_up(receipt, CancelledError())


def _give_up(receipt: Receipt, error: Exception) -> None:
    message = receipt.message
    if message is not None:
        receipt.route.sender.withdraw(message)
        message.finish(error)
