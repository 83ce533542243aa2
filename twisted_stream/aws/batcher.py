"""Gathers deletes, visibility changes or sends into batch calls."""

from collections.abc import Callable, Mapping
from random import Random
from typing import Any

from msgspec import Struct
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import Logger
from twisted.python.failure import Failure

from twisted_stream.aws.errors import AwsError, AwsRefused, stopped
from twisted_stream.aws.limits import MAX_BATCH_ENTRIES, MAX_SQS_BYTES
from twisted_stream.aws.wire import ENTRY_IDS, read_batch_results
from twisted_stream.errors import Refused, Unavailable
from twisted_stream.plumbing.lanes import NO_LANE, Lanes
from twisted_stream.plumbing.retrying import RetryTimer
from twisted_stream.plumbing.waiting import Linger

LINGER = 0.02
MAX_CALLS = 64
PATIENCE = 120

_log = Logger()


Done = Callable[[AwsError | None], None]


class Entry(Struct, eq=False):
    """One entry of a batch call. ``done`` is ``None`` once it is reported or withdrawn."""

    fields: dict[str, Any]
    done: Done | None
    size: int
    group: str | None


def _is_outage(sent: dict[str, Any], error: AwsError) -> bool:
    return isinstance(error, Unavailable)


class Batcher:
    """Sends entries ten at a time through ``call``, and gives each its own result.

    A full batch goes at once and a partial one after ``LINGER``; if ``eager``, the partial one
    goes at the end of the reactor's turn when no call is in flight. An entry whose error is
    ``retryable`` is tried again for ``patience`` seconds. Entries of one group keep their order.
    """

    def __init__(
        self,
        clock: IReactorTime,
        random: Random,
        operation: str,
        resource: str,
        call: Callable[[list[dict[str, Any]]], Deferred[Any]],
        *,
        eager: bool = False,
        patience: float = PATIENCE,
        retryable: Callable[[dict[str, Any], AwsError], bool] = _is_outage,
    ) -> None:
        self.clock = clock
        self.random = random
        self.operation = operation
        self.resource = resource
        self.call = call
        self.patience = patience
        self.retryable = retryable
        self.max_bytes = MAX_SQS_BYTES
        self.corked = False
        """While a run of ``add`` calls is under way, the linger's timer can wait for its end."""
        self._eager = eager
        self._lanes: Lanes[Entry] = Lanes()
        self._largest = 0
        """No waiting entry is larger."""
        self._flights: dict[_BatchInFlight, None] = {}
        self._linger = Linger(clock, self.flush)
        self._overdue = False
        self._sending = False
        self._closed = False

    def add(
        self, fields: dict[str, Any], done: Done, size: int = 0, group: str | None = None
    ) -> Entry:
        """Queue an entry, which has no ``Id``. ``done`` is called once, with the error if any."""
        entry = Entry(fields, done, size, group)
        if self._closed:
            self.report(entry, stopped(self.operation, self.resource))
            return entry
        self._lanes.add(NO_LANE if group is None else group, entry)
        if size > self._largest:
            self._largest = size
        if self._lanes.unblocked >= MAX_BATCH_ENTRIES or not (self.corked or self._linger.is_set):
            self._send()
        return entry

    def uncork(self) -> None:
        """Undo ``corked``."""
        self.corked = False
        if self._lanes.unblocked:
            self._send()

    def withdraw(self, entry: Entry) -> None:
        """Neither send nor retry ``entry`` from now on, and never call its ``done``."""
        entry.done, entry.fields, entry.size = None, {}, 0

    @property
    def waiting(self) -> int:
        """How many entries ``flush`` would send."""
        return self._lanes.unblocked

    def flush(self) -> None:
        """Send what waits, now."""
        if self._lanes.unblocked:
            self._overdue = True
            self._send()

    def close(self) -> None:
        """Abort every call, and fail every entry."""
        self._closed = True
        self._linger.cancel()
        flights, self._flights = self._flights, {}
        entries = [entry for flight in flights for entry in flight.abort()]
        entries += self._lanes.empty(self._lanes.by_key.values())
        for entry in entries:
            self.report(entry, stopped(self.operation, self.resource))

    def report(self, entry: Entry, error: AwsError | None) -> None:
        done = entry.done
        if done is not None:
            entry.done = None
            try:
                done(error)
            except Exception:
                _log.failure("Failed to act on the result of {call}", call=self.operation)

    def land(self, flight: "_BatchInFlight") -> None:
        if self._closed:
            return
        del self._flights[flight]
        for group in flight.groups:
            self._lanes.unblock(self._lanes.by_key[group])
        if self._eager and not self._flights:
            self._linger.cancel()
        self._send()

    def _send(self) -> None:
        # A call can end before it returns; the loop below then carries on, with no recursion.
        if self._sending:
            return
        self._sending = True
        try:
            while len(self._flights) < MAX_CALLS and self._lanes.unblocked >= (
                1 if self._overdue else MAX_BATCH_ENTRIES
            ):
                must_weigh = self._largest * MAX_BATCH_ENTRIES > self.max_bytes
                batch = self._lanes.take(MAX_BATCH_ENTRIES, self._fits if must_weigh else None)
                self._linger.cancel()
                flight = _BatchInFlight(self, batch)
                self._flights[flight] = None
                flight.send()
        finally:
            self._sending = False
        if not self._lanes.waiting:
            self._largest = 0
        if not self._lanes.unblocked:
            self._overdue = False
            self._linger.cancel()
        elif not self._overdue:
            self._linger.ensure(0 if self._eager and not self._flights else LINGER)

    def _fits(self, batch: list[Entry], entry: Entry) -> bool:
        return sum(each.size for each in batch) + entry.size <= self.max_bytes


class _BatchInFlight:
    """One batch until each entry has a result. Through retries, it keeps its slot and groups."""

    _request: list[dict[str, Any]]
    _call: Deferred[Any] | None = None
    _retry: RetryTimer | None = None
    _per_call = MAX_BATCH_ENTRIES
    _aborted = False

    def __init__(self, batcher: Batcher, entries: list[Entry]) -> None:
        self.groups = {entry.group for entry in entries if entry.group is not None}
        self._batcher = batcher
        self._entries = entries
        self._give_up_at = batcher.clock.seconds() + batcher.patience

    def send(self) -> None:
        self._entries = [entry for entry in self._entries if entry.done is not None]
        sent = self._entries[: self._per_call]
        if not sent:
            self._land()
            return
        self._request = [dict(e.fields, Id=name) for name, e in zip(ENTRY_IDS, sent, strict=False)]
        try:
            self._call = self._batcher.call(self._request)
        except Exception:
            self._failed(Failure(), sent)
        else:
            self._call.addCallbacks(self._answered, self._failed, (sent,), errbackArgs=(sent,))

    def abort(self) -> list[Entry]:
        self._aborted = True
        if self._retry is not None:
            self._retry.cancel()
        if self._call is not None:
            self._call.cancel()
        return self._entries

    def _answered(self, response: Mapping[str, Any], sent: list[Entry]) -> None:
        self._call = None
        batcher = self._batcher
        results = read_batch_results(batcher.operation, batcher.resource, response, len(sent))
        self._settle(sent, results)

    def _failed(self, failure: Failure, sent: list[Entry]) -> None:
        self._call = None
        if self._aborted:
            return
        error = failure.value
        if not isinstance(error, AwsError):
            batcher = self._batcher
            error = AwsRefused(
                batcher.operation, batcher.resource, type(error).__name__, str(error)
            )
        if isinstance(error, Refused) and len(sent) > 1:
            # One entry can spoil a whole call. Sent singly, it fails alone.
            self._per_call = 1
            self.send()
        else:
            self._settle(sent, [error] * len(sent))

    def _settle(self, sent: list[Entry], results: list[AwsError | None]) -> None:
        batcher = self._batcher
        retrying = False
        for index, (entry, error) in enumerate(zip(sent, results, strict=True)):
            if (
                error is not None
                and batcher.retryable(self._request[index], error)
                and self._may_retry(sent[index:], results[index:])
            ):
                retrying = True
            else:
                batcher.report(entry, error)
        if self._aborted:
            return
        if retrying:
            self._retry = self._retry or RetryTimer(batcher.clock, batcher.random, self.send)
            self._retry.failed()
        elif len(sent) == len(self._entries):
            self._land()
        else:
            self.send()

    def _land(self) -> None:
        self._retry = None  # a cycle, which would keep the bodies
        self._batcher.land(self)

    def _may_retry(self, entries: list[Entry], results: list[AwsError | None]) -> bool:
        """Whether the first entry can go again: not once a later one of its group is in."""
        group = entries[0].group
        overtaken = group is not None and any(
            entry.group == group and error is None
            for entry, error in zip(entries, results, strict=True)
        )
        return not overtaken and self._batcher.clock.seconds() < self._give_up_at
