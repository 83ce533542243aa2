"""What the commands print, and the codes that they exit with."""

import json
import shutil
import sys
from enum import IntEnum
from typing import Any

from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.waiting import Timer

_REDRAW = 0.1
_BAR_WIDTH = 24


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    MISTAKE = 2
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def show(line: str = "") -> None:
    """One line of the result. Nothing in it can steer a terminal."""
    print(printable(line))


def show_json(value: object, indent: int | None = None) -> None:
    # In ASCII, which leaves no control or direction character unescaped.
    print(json.dumps(value, indent=indent))


def remark(line: object) -> None:
    """One line that is not part of the result."""
    sys.stdout.flush()
    print(f"twisted-stream: {printable(line)}", file=sys.stderr)


def counted(number: int, noun: str = "message") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class ProgressBar:
    """Draws on standard error, if that is a terminal."""

    def __init__(self, reactor: Any, total: int | None) -> None:
        self._now = reactor.seconds
        self._began = self._now()
        self._total = total
        self._done = 0
        self._is_shown = sys.stderr.isatty()
        self._redraw = Timer(reactor, self._draw)
        self._draw()

    def advance(self) -> None:
        self._done += 1
        if self._is_shown:
            self._redraw.ensure(_REDRAW)

    def close(self) -> None:
        self._redraw.cancel()
        self._draw(end="\n")
        self._is_shown = False

    def _draw(self, end: str = "") -> None:
        if not self._is_shown:
            return
        line = f"{self._done:,}"
        if self._total:
            total = max(self._total, self._done)
            line = f"[{'#' * (_BAR_WIDTH * self._done // total):.<{_BAR_WIDTH}}] {line}/{total:,}"
        if elapsed := self._now() - self._began:
            line += f"  {self._done / elapsed:,.0f}/s"
        width = shutil.get_terminal_size().columns - 1
        print(f"\r{line[:width]:<{width}}", end=end, file=sys.stderr, flush=True)
