"""Log events as lines of text or JSON, and the standard library's records as log events."""

import json
import logging
import math
from collections.abc import Callable
from datetime import UTC, datetime

from twisted.logger import ILogObserver, LogEvent, Logger, LogLevel, formatEvent
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.ops.config import LogConfig
from twisted_stream.plumbing.logs import printable

_RANKS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
}
# Twisted says these for each connection and each try; the kit reports what matters of them.
_NOISE = ("Starting factory ", "Stopping factory ", "Scheduling retry ")


@implementer(ILogObserver)
class LineObserver:
    """Calls ``write(level, line)`` for each event at or above the configured level."""

    def __init__(
        self, config: LogConfig, write: Callable[[str, str], object], worker: int | None = None
    ) -> None:
        self._worker = worker
        self._least = _rank(config)
        self._format = _as_json if config.format == "json" else _as_text
        self._write = write

    def __call__(self, event: LogEvent) -> None:
        level = event.get("log_level", LogLevel.info).name
        if str(event.get("log_format")).startswith(_NOISE):
            level = "debug"
        # A print has no level that its author chose, so it is never filtered out.
        if _RANKS[level] >= self._least or event.get("log_namespace") == "stdout":
            self._write(level, self._format(event, level, self._worker))


class StdlibLogHandler(logging.Handler):
    """Passes the standard library's log records on to ``twisted.logger``."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            reached = [name for name, rank in _RANKS.items() if record.levelno >= rank]
            level = LogLevel.levelWithName(reached[-1] if reached else "debug")
            fields = {k: v for k, v in vars(record).items() if k not in _NOT_EXTRA}
            if record.exc_info and record.exc_info[1] is not None:
                kind, error, traceback = record.exc_info
                fields["log_failure"] = Failure(error, kind, traceback)
            Logger(record.name).emit(level, "{log_text}", log_text=record.getMessage(), **fields)
        except Exception:
            self.handleError(record)


# A record's own attributes, and the names of Logger.emit's parameters.
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "level", "format", "self"}


def capture_stdlib_logging(config: LogConfig) -> None:
    logging.basicConfig(level=_rank(config), handlers=[StdlibLogHandler()])
    # At debug level, botocore logs the credentials that it fetches.
    logging.getLogger("botocore").setLevel(max(logging.INFO, _rank(config)))


def _rank(config: LogConfig) -> int:
    return logging.getLevelNamesMapping()[config.level.upper()]


def _as_text(event: LogEvent, level: str, worker: int | None) -> str:
    who = f"[worker {worker}] " if worker else ""
    line = f"{_time(event)} [{event.get('log_namespace', '-')}#{level}] {who}{formatEvent(event)}"
    # Indented, so that no line of an exception's text can pass for an event.
    lines = [line, *_traceback(event).splitlines()]
    return "\n\t".join(each if each.isprintable() else printable(each) for each in lines)


def _as_json(event: LogEvent, level: str, worker: int | None) -> str:
    entry: dict[str, object] = {
        "time": _time(event),
        "level": level,
        "namespace": event.get("log_namespace", "-"),
        "message": formatEvent(event),
    }
    if worker:
        entry["worker"] = worker
    if traceback := _traceback(event):
        entry["traceback"] = traceback
    # What twisted.python.log's events carry is its own bookkeeping.
    if entry["namespace"] != "log_legacy":
        for key, value in event.items():
            if not key.startswith("log_") and _is_plain(value):
                entry.setdefault(key, value)
    return json.dumps(entry)


def _is_plain(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)


def _time(event: LogEvent) -> str:
    moment = datetime.fromtimestamp(event["log_time"], UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _traceback(event: LogEvent) -> str:
    failure = event.get("log_failure")
    return failure.getTraceback().rstrip() if isinstance(failure, Failure) else ""
