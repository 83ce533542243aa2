"""Telling an empty queue from one that has lost its majority, and so is just as silent."""

from twisted_stream.amqp import native
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.delivery import Ledger
from twisted_stream.amqp.links import Link
from twisted_stream.plumbing.waiting import Timer

INTERVAL = 10
PATIENCE = 5


class Pulse:
    """Drains an idle link now and then, since only a majority of the queue can answer that.

    A look-up would not do: a leader that is left alone answers one as if all were well.
    """

    def __init__(self, connection: Connection, link: Link, ledger: Ledger) -> None:
        self.asked_at: float | None = None
        """When the drain began, until the subscription sees it end or takes it over."""
        self._connection = connection
        self._link = link
        self._ledger = ledger
        self._now = connection.reactor.seconds
        self._timer = Timer(connection.reactor, self._beat)
        self._timer.ensure(INTERVAL)

    def problem(self) -> str | None:
        if self.asked_at is None or self._ledger.arrived_at > self.asked_at:
            return None
        if (silence := self._now() - self.asked_at) < PATIENCE:
            return None
        return (
            f"the queue has not answered for {silence:.0f} s; "
            "a majority of its nodes may be down or cut off"
        )

    def close(self) -> None:
        self._timer.cancel()

    def _beat(self) -> None:
        self._timer.ensure(INTERVAL)
        ledger, link, now = self._ledger, self._link, self._now()
        is_idle = ledger.is_taking and now - ledger.arrived_at >= INTERVAL
        if self.asked_at is None and is_idle and native.credit(link.pointer) > 0:
            self.asked_at = now
            link.endpoint.drain_mode = True
            self._connection.wake()
