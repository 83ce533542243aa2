"""Keeping each key's publishes in order, on a broker that may store pipelined ones out of it."""

from collections.abc import Callable
from typing import Any

from twisted_stream.interfaces import Outgoing
from twisted_stream.plumbing.lanes import Lanes
from twisted_stream.plumbing.waiting import Timer


class KeyTurns:
    """Lets a key's next message go once its last has ended. Keys do not wait for one another."""

    def __init__(self, reactor: Any, send: Callable[[Outgoing, bytes], None]) -> None:
        self._send = send
        self._lanes: Lanes[Outgoing] = Lanes()
        self._waiting: dict[Outgoing, bytes] = {}
        self._on_finish: dict[Outgoing, Callable[[Outgoing, Exception | None], None] | None] = {}
        self._later = Timer(reactor, self._advance)

    def __len__(self) -> int:
        """How many wait for their turn."""
        return len(self._waiting)

    def add(self, message: Outgoing, encoded: bytes) -> None:
        self._on_finish[message], message.on_finish = message.on_finish, self._finished
        self._waiting[message] = encoded
        self._lanes.add(message.key, message)
        self._advance()

    def holds(self, message: Outgoing) -> bool:
        return message in self._waiting

    def close(self) -> None:
        self._later.cancel()

    def _advance(self) -> None:
        while self._lanes.ready:
            [message] = self._lanes.take(1)
            self._send(message, self._waiting.pop(message))

    def _finished(self, message: Outgoing, error: Exception | None) -> None:
        lane = self._lanes.by_key[message.key]
        if self._waiting.pop(message, None) is not None:
            self._lanes.remove(lane, message)
        else:
            self._lanes.unblock(lane)
            if error is None:
                self._advance()
            elif self._lanes.ready:
                # Those behind it may be about to time out too, and are then better left unsent.
                self._later.ensure(0)
        if on_finish := self._on_finish.pop(message):
            on_finish(message, error)
