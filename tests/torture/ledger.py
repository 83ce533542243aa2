"""What was confirmed to the publisher, against what the replicas say that they did."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

HANDLED, FORWARDED = "handled", "forwarded"
DEAD = "dead:"
"""Begins the event of a dead letter. Its cause follows."""
DROPPED, SPENT, UNDECODABLE = f"{DEAD}dropped", f"{DEAD}spent", f"{DEAD}undecodable"
QUARANTINED, UNEXPLAINED = f"{DEAD}quarantined", f"{DEAD}unexplained"
READY, STOPPED, DYING = "ready", "stopped", "dying"
"""Of a process, whose id stands for the number."""
WAITS, WOKE = "waits", "woke"
"""A run that asked for a delay, and any later run of its message. A ``Run`` follows the number."""
GROUPS = 200


def group_of(number):
    return f"group-{number % GROUPS}"


class Run(NamedTuple):
    time: float
    """When the delay ends, or when the later run began."""
    pid: int
    is_retry_copy: bool


@dataclass(frozen=True)
class Promises:
    """What a run may be held to, besides no loss and no wrong dead letter."""

    order: bool = False
    outcomes: bool = False
    """No fault loses an outcome, so nothing but a retry brings a message back."""
    kept_delays: bool = True
    """The broker keeps a delay, so it outlives its process."""

    def forbid(self, asked, later):
        """After a fault an original may come back at once, but never the copy that waits."""
        is_same_wait = self.outcomes and (self.kept_delays or later.pid == asked.pid)
        return later.time < asked.time and (later.is_retry_copy or is_same_wait)


@dataclass
class Findings:
    confirmed: int
    lost: list[int]
    duplicates: int
    delays: int
    early: list[int]
    dead_letters: int
    wrongly_dead: list[tuple[int, str]]
    """Dead letters that the message did not call for, or not with that cause."""
    inversions: list[int] | None
    """Messages first handled after a later one of their group; ``None`` where none is promised."""


class Ledger:
    """Replicas append "EVENT NUMBER" lines to one file, so it has them in the order of time."""

    def __init__(self, path):
        self.path = path
        path.touch()
        self.events = Counter()
        self.owed = set()
        """The (event, number) pairs that confirmed messages have yet to bring about."""
        self.waits = {}
        self.lines = 0
        self._expected = {}
        self._dead = set()
        self._wakings = []
        self._offset = 0

    def confirm(self, number, *events):
        self._expected[number] = events
        if number not in self._dead:
            self.owed.update({(e, number) for e in events if (e, number) not in self.events})

    def catch_up(self):
        """Read what is new, and return how many lines there are in all."""
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        for line in whole.decode().splitlines():
            event, number, *details = line.split()
            self._enter(event, int(number), details)
            self.lines += 1
        return self.lines

    def _enter(self, event, number, details):
        if details:
            run = Run(*map(float, details))
            if event == WAITS:
                self.waits[number] = run
            else:
                self._wakings.append((number, run))
            return
        self.events[event, number] += 1
        self.owed.discard((event, number))
        if event.startswith(DEAD):
            # Rightly dead or not, it is not lost.
            self._dead.add(number)
            self.owed -= {(each, number) for each in self._expected.get(number, ())}

    def has(self, event, number):
        self.catch_up()
        return (event, number) in self.events

    def findings(self, promises):
        self.catch_up()
        # A kill may come between a run's mark and its line, and then no delay was asked for.
        early = {
            number
            for number, later in self._wakings
            if number in self.waits and promises.forbid(self.waits[number], later)
        }
        wrongly_dead = [
            (number, event.removeprefix(DEAD))
            for event, number in self.events
            if event.startswith(DEAD) and event not in self._expected.get(number, [event])
        ]
        return Findings(
            confirmed=len(self._expected),
            lost=sorted({number for _, number in self.owed}),
            duplicates=self.events.total() - len(self.events),
            delays=len(self.waits),
            early=sorted(early),
            dead_letters=len(self._dead),
            wrongly_dead=wrongly_dead,
            inversions=self._inversions() if promises.order else None,
        )

    def _inversions(self):
        latest, inversions = {}, []
        # A Counter keeps the order in which its keys first came.
        for event, number in self.events:
            if event == HANDLED and number in self._expected:
                if number < latest.get(group_of(number), -1):
                    inversions.append(number)
                else:
                    latest[group_of(number)] = number
        return inversions
