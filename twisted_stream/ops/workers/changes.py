"""Noticing that the app's source or its config has been saved."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.application.service import Service

from twisted_stream.plumbing.waiting import Timer

INTERVAL = 0.2
_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages"}


class Changes(Service):
    """Looks at the config, and at the Python files in its folder and below."""

    def __init__(
        self, reactor: Any, folder: Path, config: str, on_change: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._config = config
        self._on_change = on_change
        self._timer = Timer(reactor, self._look)

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        self._known = self._stamps()
        self._timer.ensure(INTERVAL)

    def stopService(self) -> None:
        super().stopService()  # type: ignore[no-untyped-call]
        self._timer.cancel()

    def _look(self) -> None:
        known, self._known = self._known, self._stamps()
        self._timer.ensure(INTERVAL)
        if changed := known.items() ^ self._known.items():
            self._on_change(min(changed)[0])

    def _stamps(self) -> dict[str, int]:
        paths = [self._config]
        for folder, folders, files in os.walk(self._folder):
            is_environment = "pyvenv.cfg" in files and folder != str(self._folder)
            folders[:] = [
                it for it in folders if not (is_environment or it[0] == "." or it in _NOT_SOURCE)
            ]
            paths += [os.path.join(folder, name) for name in files if name.endswith(".py")]
        stamps = {}
        for path in paths:
            # An editor may be replacing it just now.
            with suppress(OSError):
                stamps[path] = os.stat(path).st_mtime_ns
        return stamps
