"""Telling a fault that follows an attach from one that comes out of the blue."""

import math
from dataclasses import dataclass
from typing import Any

from twisted_stream.amqp.connection import Connection
from twisted_stream.backoff import Backoff
from twisted_stream.errors import Unavailable
from twisted_stream.plumbing.retrying import RECOVERY
from twisted_stream.plumbing.waiting import within

HEALTHY_SPELL = 10
SPACING = 1
LONGEST_LINE = 5
"""Seconds that all the subscriptions together may take to attach one by one."""
_BLAME_WITHIN = 2 * SPACING
_SUSPECT = Backoff(2, 60, jitter=0)


@dataclass(eq=False)
class Standing:
    """One subscription's recent record."""

    label: str
    attached_at: float = -math.inf
    strikes: int = 0
    """How many times in a row its link, or the connection, ended just after it attached."""
    wait: float = 0


class Probation:
    """After an early fault, has subscriptions attach one by one, and a suspect last and seldom."""

    def __init__(self, reactor: Any) -> None:
        self.faults = 0
        """How many connections in a row have ended before a healthy spell."""
        self.members: set[Standing] = set()
        self._reactor = reactor
        self._tried_at = self._next_turn = -math.inf
        self._latest: Standing | None = None

    def connected(self) -> None:
        self._tried_at = self._next_turn = self._reactor.seconds()
        self._latest = None

    def disconnected(self) -> Standing | None:
        """Returns the subscription whose attach this followed, if that is clear."""
        lasted, suspect = self._reactor.seconds() - self._tried_at, self._latest
        if lasted >= _BLAME_WITHIN:
            suspect = None
        if suspect is not None and len(self.members) > 1:
            # The suspect bears the backoff, so that the others are soon back.
            suspect.strikes += 1
            suspect.wait = _SUSPECT(suspect.strikes, 0)
        else:
            self.faults = self.faults + 1 if lasted < HEALTHY_SPELL else 0
        return suspect

    async def turn(self, standing: Standing, connection: Connection) -> None:
        """Wait until this subscription may attach again."""
        await self._pause(standing.wait, connection)
        standing.wait = 0
        if self.faults:
            now = self._reactor.seconds()
            start = max(now, self._next_turn)
            self._next_turn = start + min(SPACING, LONGEST_LINE / len(self.members))
            await self._pause(start - now, connection)

    def attached(self, standing: Standing) -> None:
        standing.attached_at = self._reactor.seconds()
        if self.faults:
            self._tried_at, self._latest = standing.attached_at, standing

    def detached(self, standing: Standing, connection: Connection) -> None:
        if self._reactor.seconds() - standing.attached_at >= HEALTHY_SPELL:
            standing.strikes = 0
        elif connection.error is None:
            standing.wait = RECOVERY(standing.strikes, 0) if standing.strikes else 0
            standing.strikes += 1

    async def _pause(self, seconds: float, connection: Connection) -> None:
        if seconds > 0 and await within(self._reactor, seconds, connection.closed.wait()):
            raise Unavailable(str(connection.error))
