"""The relay's rounds: when to go to the database, and what its answer means."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger
from twisted.python.failure import Failure

from twisted_stream.backoff import Backoff
from twisted_stream.errors import Unavailable
from twisted_stream.plumbing.logs import FaultLog, describe
from twisted_stream.plumbing.waiting import Latch, Linger, Timer, within
from twisted_stream.runtime.plugins import PluginHost
from twisted_stream.sql.hand import STALL, Hand
from twisted_stream.sql.store import LEASE_TIME, Backlog, Changes, Round, Store

RECONNECT = Backoff(0.1, 2, jitter=0.5)
GATHER = 0.01
"""Seconds for which confirmations gather, to be written together."""
LAST_WRITE = 3
"""Seconds that a stop gives the database. What it misses is only sent again."""

_log = Logger("twisted_stream.sql")
_running: dict["Relay", str] = {}


@dataclass(frozen=True)
class Pace:
    """Seconds between polls."""

    busy: float = 0.01
    idle: float = 0.25
    standing_by: float = 1


def wake_relays(app: str) -> None:
    """From any thread: this process has added a row, and is likely to commit it soon."""
    for relay, name in _running.copy().items():
        if name == app:
            relay.wake()


class Relay:
    """Moves an app's rows to its brokers while it holds the lease, and else stands by."""

    def __init__(
        self, host: PluginHost, store: Store, submit: Callable[..., Deferred[Any]], pace: Pace
    ) -> None:
        self.backlog = Backlog()
        self._host = host
        self._now: Callable[[], float] = host.reactor.seconds
        self._store = store
        self._submit = submit
        self._pace = pace
        self._log = FaultLog("twisted_stream.sql", host.reactor)
        self._hand = Hand(host, self._log, self._changed)
        self._timer = Timer(host.reactor, self._begin_round)
        self._gathering = Linger(host.reactor, lambda: self._plan(0))
        self._looking = Timer(host.reactor, self._changed)
        self._next_round = math.inf
        self._last_round = 0.0
        self._interval = pace.busy
        self._unwritten: Changes | None = None
        """Those of the round that is under way, or has failed."""
        self._began: float | None = None
        self._counted_at = self._now()
        self._failures = 0
        self._error: str | None = None
        self._on_quiet: Latch[None] | None = None
        self._leads = self._has_more = self._is_woken = False

    @property
    def leads(self) -> bool:
        return self._now() < self._hand.sends_until

    @property
    def oldest(self) -> float:
        """The age of the oldest row, which goes on growing while the database is away."""
        age = self.backlog.age
        return age and age + self._now() - self._counted_at

    def problem(self) -> str | None:
        waited = 0 if self._began is None else self._now() - self._began
        silence = f"the database has not answered for {waited:.0f} s"
        return self._error or (silence if waited >= LEASE_TIME else self._hand.problem())

    def start(self) -> None:
        _running[self] = self._store.app
        self._plan(0)

    def poll(self) -> None:
        """Look for new rows now, even in an outage."""
        self._is_woken = True
        self._plan(0)

    def wake(self) -> None:
        """From any thread: look for new rows soon, and often for a while."""
        if not self._is_woken:
            self._is_woken = True
            if self._host.executors.off_reactor() and hasattr(self._host.reactor, "callFromThread"):
                self._host.reactor.callFromThread(self._woken)
            else:
                self._woken()

    def abandon(self) -> None:
        _running.pop(self, None)
        self._timer.cancel()
        self._gathering.cancel()
        self._hand.sends_until = 0

    async def stop(self, deadline: float) -> None:
        """Wait for the answers to what has been sent, so that the next relay repeats nothing."""
        if self not in _running:
            return
        self.abandon()
        quiet: Latch[None] = Latch()
        self._on_quiet = quiet
        self._changed()
        await within(self._host.reactor, deadline - self._now(), quiet.wait())
        self._looking.cancel()
        changes = self._changes()
        self._hand.drop()
        if self._leads or self._began is not None or changes.confirmed:
            leaving = self._submit(self._store.leave, changes)
            leaving.addErrback(self._left_untidily)
            await within(self._host.reactor, LAST_WRITE, leaving)

    def _left_untidily(self, failure: Failure) -> None:
        why = "it did not answer" if failure.check(CancelledError) else failure.value
        self._log.warn("outbox: some rows may be sent again: {error}", error=str(why))

    def _woken(self) -> None:
        self._interval = self._pace.busy
        if self._leads and not self._failures:
            # A stream of writes must not turn into a round for each.
            self._plan(max(0, self._last_round + self._pace.busy - self._now()))

    def _changed(self) -> None:
        if self._on_quiet is None:
            if self._failures:
                return
            if self._has_more and self._hand.has_room:
                self._plan(0)
            elif self._began is None:
                self._gathering.ensure(GATHER)
        elif self._hand.is_waiting:
            # The hand reports only now and then, and a stop is no reason to make it do more.
            self._looking.ensure(GATHER)
        else:
            self._on_quiet.set(None)

    def _plan(self, delay: float) -> None:
        """Have a round begin within ``delay``, or after the one that is under way."""
        if self._began is None and self in _running and self._now() + delay < self._next_round:
            self._next_round = self._now() + delay
            self._timer.reset(delay)

    def _changes(self) -> Changes:
        changes, earlier = self._hand.take_changes(), self._unwritten
        if earlier is not None:
            changes.confirmed += earlier.confirmed
            changes.refused += earlier.refused
            changes.held += earlier.held
        return changes

    def _begin_round(self) -> None:
        self._next_round, self._began, self._is_woken = math.inf, self._now(), False
        self._gathering.cancel()
        self._unwritten = changes = self._changes()
        asking = self._submit(self._store.exchange, changes, want := self._hand.want())
        asking.addCallback(self._answered, want is not None).addErrback(self._failed)

    def _answered(self, answer: Round, has_read: bool) -> None:
        hand, pace, began = self._hand, self._pace, self._began or 0
        self._unwritten = self._began = None
        self._last_round = began
        if self not in _running:
            return
        if self._failures:
            _log.info("outbox: the database is back")
        self._failures, self._error = 0, None
        if answer.backlog is not None:
            self.backlog, self._counted_at = answer.backlog, self._now()
        if answer.is_new_lease or not answer.lease:
            hand.drop()
        if self._leads != bool(answer.lease):
            self._leads = not self._leads
            _log.info("outbox: this relay {what} the lease", what=("lost", "took")[self._leads])
        hand.sends_until = answer.lease and began + answer.lease
        if not answer.lease:
            self._plan(pace.standing_by)
            return
        self._has_more = answer.more or not has_read
        self._interval = (
            pace.busy if answer.rows else min(pace.idle, self._interval * 2 or math.inf)
        )
        hand.add(answer.rows)
        if hand.changes.confirmed or hand.changes.refused:
            self._gathering.ensure(GATHER)
        if self._is_woken:
            self._plan(pace.busy)
        if self._has_more and hand.has_room:
            self._plan(0)
        self._plan(min(self._interval, answer.next_due or math.inf))
        if not hand.has_room:
            self._plan(STALL)

    def _failed(self, failure: Failure) -> None:
        self._began = None
        self._failures += 1
        if failure.check(Unavailable):
            self._error = str(failure.value)
            self._log.warn("outbox: {error}", error=self._error)
        else:
            self._error = describe(failure.value)
            self._log.error("outbox: the relay failed", failure)
        self._plan(RECONNECT(self._failures, self._host.random.random()))
