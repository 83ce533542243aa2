"""Logging a fault that repeats, without a flood."""

from typing import Any

from twisted.internet.interfaces import IReactorTime
from twisted.logger import Logger, LogLevel
from twisted.python.failure import Failure

BURST = 5
WINDOW = 60
_MILESTONES = {10**power for power in range(2, 9)}
"""These show the size of a flood at once, and of one that never comes back."""


class FaultLog:
    """Logs each kind of fault ``BURST`` times a minute, then says how many it left out."""

    def __init__(self, namespace: str, clock: IReactorTime, **fields: Any) -> None:
        self._log = Logger(namespace)
        self._clock = clock
        self._fields = fields
        self._windows: dict[object, tuple[float, int]] = {}

    def info(self, text: str, **fields: Any) -> None:
        self._emit(LogLevel.info, text, None, fields)

    def warn(self, text: str, **fields: Any) -> None:
        self._emit(LogLevel.warn, text, None, fields)

    def error(self, text: str, failure: Failure | None = None, **fields: Any) -> None:
        self._emit(LogLevel.error, text, failure, fields)

    def _emit(self, level: Any, text: str, failure: Failure | None, fields: dict[str, Any]) -> None:
        kind = (text, failure and failure.type)
        now = self._clock.seconds()
        opened, seen = self._windows.get(kind, (now, 0))
        if now - opened >= WINDOW:
            if seen > BURST:
                text += " ({suppressed} more like this were not logged)"
                fields["suppressed"] = seen - BURST
            opened, seen = now, 0
        self._windows[kind] = (opened, seen + 1)
        if seen + 1 in _MILESTONES:
            text += " (the {seen}th like this within a minute)"
            fields["seen"], failure = seen + 1, None
        elif seen >= BURST:
            return
        elif seen == BURST - 1:
            text += " (repeats in the next minute are counted, not logged)"
        if failure is not None:
            fields["log_failure"] = failure
        self._log.emit(level, text, **self._fields, **fields)


def caveat(place: str, text: str) -> None:
    """Tell whoever runs a command what a broker could not vouch for about a place."""
    Logger("twisted_stream").warn("{caveat}", caveat=text, place=place)


def describe(error: BaseException | None) -> str:
    """An exception in one line, even if its own ``__str__`` is broken."""
    try:
        return printable(f"{type(error).__name__}: {error}".removesuffix(": ")[:300])
    except Exception:
        return type(error).__name__


def printable(text: object) -> str:
    """Somebody else's text, safe for one line of a log or a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
