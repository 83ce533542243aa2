"""The rows that a relay has read, on their way to the brokers. No SQL."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from twisted_stream.errors import PublishTimeout, ServiceStopped, Unavailable
from twisted_stream.headers import MESSAGE_ID
from twisted_stream.interfaces import Outgoing
from twisted_stream.plumbing.lanes import Lane, Lanes
from twisted_stream.plumbing.logs import FaultLog, describe, printable
from twisted_stream.plumbing.retrying import RetryTimer
from twisted_stream.runtime.destinations import MAX_ROUTES, Route
from twisted_stream.runtime.plugins import PluginHost
from twisted_stream.sql.polling import Want
from twisted_stream.sql.rows import add_details, route_of
from twisted_stream.sql.store import Changes

WINDOW = 2000
WINDOW_BYTES = 32 * 1024 * 1024
LEAST_READ = WINDOW // 4
LONGEST_LANE = WINDOW // 4
STALL = 1
"""Seconds with no room and no confirmation, after which only each key's first row is kept."""
SILENCE = 5
"""The same, after which only one row of each destination is."""

_PASSING = (Unavailable, PublishTimeout, ServiceStopped)


class Letter(Outgoing):
    """A row's message."""

    seq: int
    destination: str
    route: Route
    lane: "Lane[Letter] | None" = None
    fault: Exception | None = None
    """Why it cannot be sent. It is set aside only in its turn, to keep its key's order."""

    def withdraw(self) -> None:
        if self.on_finish is not None:
            self.on_finish = None
            self.route.sender.withdraw(self)


class Hand:
    """Sends rows, one of each key at a time, and notes what the table has to be told."""

    def __init__(self, host: PluginHost, log: FaultLog, on_change: Callable[[], None]) -> None:
        self.changes = Changes()
        self.letters: dict[int, Letter] = {}
        self.sends_until = 0.0
        """When the lease ends."""
        self.silent: dict[str, Letter] = {}
        """Destinations that are passed by, each until its one row in hand has an answer."""
        self._host = host
        self._now = host.reactor.seconds
        self._confirmed = host.confirms.confirmed
        self._log = log
        self._on_change = on_change
        self._bytes = 0
        self._lanes: Lanes[Letter] = Lanes()
        self._routes: dict[Hashable, Route] = {}
        self._turns: deque[Letter] = deque()
        self._failed: list[Letter] = []
        self._stopped_lanes: list[Lane[Letter]] = []
        self._retry = RetryTimer(host.reactor, host.random, self._try_again)
        self._moved_at = self._now()
        self._is_sending = False

    @property
    def has_room(self) -> bool:
        return len(self.letters) <= WINDOW - LEAST_READ and self._bytes < WINDOW_BYTES

    @property
    def is_waiting(self) -> bool:
        """Whether a broker has yet to answer for any row."""
        return any(letter.on_finish is not None for letter in self.letters.values())

    def problem(self) -> str | None:
        names = ", ".join(map(printable, sorted(self.silent)[:3]))
        return f"the outbox's rows for {names} are not being confirmed" if names else None

    def add(self, rows: Iterable[Any]) -> None:
        letters, routes, turns, lanes = self.letters, self._routes, self._turns, self._lanes
        size = 0
        for seq, id, name, address, key, body, content_type, headers, options, _ in rows:
            letter = letters[seq] = Letter(body, content_type)
            letter.seq, letter.destination = seq, name
            letter.headers = {MESSAGE_ID: id}
            size += len(body)
            try:
                where = name if address is None else (name, address)
                letter.route = route = routes.get(where) or self._route(where, name, address)
                if headers or options:
                    add_details(letter, headers, options)
                    letter.check_carried(route.address)
                if route.address.fifo:
                    letter.default_dedup_id = f"{id}:{seq}"
            except Exception as error:
                letter.fault = error
            if key:
                letter.key = key
                letter.lane = lanes.add(key, letter)
            else:
                turns.append(letter)
        self._bytes += size
        self.send()

    def send(self) -> None:
        """Send all whose turn has come, unless the lease has ended."""
        if self._is_sending:
            return
        self._is_sending = True
        turns, lanes, finished, now = self._turns, self._lanes, self._finished, self._now
        silent = self.silent
        while (turns or lanes.ready) and now() < self.sends_until:
            letter = turns.popleft() if turns else lanes.take(1)[0]
            if silent and silent.get(letter.destination, letter) is not letter:
                self._leave(letter)
                continue
            letter.on_finish = finished
            try:
                if letter.fault is not None:
                    raise letter.fault
                letter.route.sender.send(letter)
            except Exception as error:
                letter.finish(error)
        self._is_sending = False

    def take_changes(self) -> Changes:
        """These must be written before the next read, since their rows are no longer in hand."""
        self._end_stopped_lanes()
        for name in [name for name, it in self.silent.items() if it.seq not in self.letters]:
            del self.silent[name]
            self._log.info("outbox: {name} answers again", name=printable(name))
        if self.has_room or self.changes.confirmed:
            self._moved_at = self._now()
        if not self.has_room and self._lanes.waiting and self._now() < self.sends_until:
            self._thin_out(0 if self._now() - self._moved_at >= STALL else LONGEST_LANE)
        if not self.has_room and self._moved_at + SILENCE <= self._now() < self.sends_until:
            self._pass_by_the_silent()
        changes, self.changes = self.changes, Changes()
        return changes

    def want(self) -> Want | None:
        if not self.has_room:
            return None
        rows, room = WINDOW - len(self.letters), WINDOW_BYTES - self._bytes
        return Want(rows, room, list(self.letters), set(self._lanes.by_key), set(self.silent))

    def drop(self) -> None:
        """The rows are another relay's now."""
        for letter in self.letters.values():
            letter.withdraw()
            letter.lane = None
        self._retry.cancel()
        self.silent.clear()
        self.letters, self._bytes, self._lanes = {}, 0, Lanes()
        self._turns, self._failed, self._stopped_lanes = deque(), [], []
        self.changes = Changes(self.changes.confirmed)

    def _route(self, where: Hashable, name: str, address: str | None) -> Route:
        if len(self._routes) >= MAX_ROUTES:
            self._routes.clear()
        route = self._routes[where] = route_of(self._host.destinations, name, address)
        return route

    def _finished(self, letter: Any, error: Exception | None) -> None:
        if error is not None:
            self._not_sent(letter, error)
            return
        del self.letters[letter.seq]
        self._bytes -= len(letter.body)
        self._confirmed[letter.route.broker] += 1
        confirmed = self.changes.confirmed
        confirmed.append(letter.seq)
        if (lane := letter.lane) is not None:
            self._lanes.unblock(lane)
            if lane.waiting:
                self.send()
        if len(confirmed) % LEAST_READ == 1 or not self.letters:
            self._retry.succeeded()
            self._on_change()

    def _not_sent(self, letter: Letter, error: Exception) -> None:
        if letter.fault is None:
            self._host.confirms.failed[letter.route.broker] += 1
        if isinstance(error, _PASSING):
            self._log.warn("outbox: a send will be tried again: {error}", error=describe(error))
            self._failed.append(letter)
            self._retry.failed()
            return
        self._log.warn(
            "outbox: message {id} is set aside, until `twisted-stream redrive --outbox`: {error}",
            id=printable((letter.headers or {})[MESSAGE_ID]),
            error=describe(error),
        )
        self._stop_at(letter)
        self.changes.refused.append((letter.seq, describe(error)))
        self._on_change()

    def _try_again(self) -> None:
        self._turns += self._failed
        self._failed = []
        self.send()

    def _thin_out(self, longest: int) -> None:
        """Leave the rows of slow keys to the table, to make room for other keys."""
        slow = {lane for lane in self._lanes.by_key.values() if len(lane.waiting) > longest}
        for lane in slow:
            self._put_down(lane)
        if slow:
            # The rows that are on their way too: a key's held rows have to be its first.
            self.changes.held += [seq for seq, it in self.letters.items() if it.lane in slow]

    def _pass_by_the_silent(self) -> None:
        """Leave to the table the rows of destinations that confirm nothing, but for one each."""
        # With every broker away nobody would gain, and held rows are slower to read again.
        if all(broker.problem() for broker in self._host.destinations.brokers.values()):
            return
        sent = [it for it in self.letters.values() if it.on_finish is not None]
        for letter in sorted(sent + self._failed, key=lambda it: it.seq):
            if letter.destination not in self.silent:
                self.silent[letter.destination] = letter
                self._log.warn(
                    "outbox: {name} confirms nothing, so its rows wait while others go on",
                    name=printable(letter.destination),
                )
            elif self.silent[letter.destination] is not letter:
                letter.withdraw()
                self._leave(letter)
        self._failed = [letter for letter in self._failed if letter.seq in self.letters]
        self._end_stopped_lanes()

    def _leave(self, letter: Letter) -> None:
        self._stop_at(letter)
        self.changes.held.append(letter.seq)

    def _stop_at(self, letter: Letter) -> None:
        """Its turn has come and it is not to be sent, so nor is the rest of its key."""
        self._forget(letter)
        if letter.lane is not None:
            # It stays busy, since a read that is under way may bring more of its rows.
            self._stopped_lanes.append(letter.lane)

    def _end_stopped_lanes(self) -> None:
        for lane in self._stopped_lanes:
            self._put_down(lane)
            self._lanes.unblock(lane)
        self._stopped_lanes = []

    def _put_down(self, lane: Lane[Letter]) -> None:
        for letter in self._lanes.empty([lane]):
            self._forget(letter)
            self.changes.held.append(letter.seq)

    def _forget(self, letter: Letter) -> None:
        del self.letters[letter.seq]
        self._bytes -= len(letter.body)
