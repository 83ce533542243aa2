"""Where twistd's options say that the log goes."""

import signal
import sys
from collections.abc import Callable
from typing import Any

from twisted.python.logfile import LogFile

from twisted_stream.errors import ConfigError


def logs_to_stdout(twistd: Any) -> bool:
    elsewhere = twistd["logger"] or twistd.get("syslog") or twistd["logfile"] not in (None, "-")
    return bool(twistd.get("nodaemon", True) and not elsewhere)


def log_writer(twistd: Any, reactor: Any) -> Callable[[str, str], None]:
    """Writes where twistd's own observer would, which cannot be given another format."""
    if twistd.get("syslog"):
        return _syslog_writer(twistd["prefix"])
    file = _stdout() if logs_to_stdout(twistd) else _open_log(twistd["logfile"], reactor)

    def write(level: str, line: str) -> None:
        file.write(f"{line}\n")
        file.flush()

    return write


def _stdout() -> Any:
    stdout: Any = sys.stdout
    # A character that the locale lacks must not cost the whole line.
    stdout.reconfigure(errors="backslashreplace")
    return stdout


def _open_log(path: str | None, reactor: Any) -> Any:
    if path == "-":
        raise ConfigError("a daemon cannot log to standard output; add -n, or name a --logfile")
    path = path or "twistd.log"
    try:
        file = LogFile.fromFullPath(path)
    except OSError as error:
        raise ConfigError(f"cannot write the log file {path}: {error.strerror}") from None
    if hasattr(signal, "SIGUSR1"):
        signal.signal(signal.SIGUSR1, lambda *_: reactor.callFromThread(file.rotate))
    return file


def _syslog_writer(prefix: str) -> Callable[[str, str], None]:
    import syslog

    priorities = {
        "debug": syslog.LOG_DEBUG,
        "info": syslog.LOG_INFO,
        "warn": syslog.LOG_WARNING,
        "error": syslog.LOG_ERR,
        "critical": syslog.LOG_CRIT,
    }
    syslog.openlog(prefix)

    def write(level: str, line: str) -> None:
        for part in line.split("\n"):
            syslog.syslog(priorities[level], part)

    return write
