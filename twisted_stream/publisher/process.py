"""The sessions of this process, through its forks and to its exit."""

import atexit
import os
import threading
from contextlib import ExitStack

from twisted_stream.publisher.session import Session

FORK_PATIENCE = 1


class Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while a session is made."""
        self.sessions: dict[object, Session] = {}
        """The latest of each publisher."""
        self.pauses: dict[int, ExitStack] = {}


# By id, since a server written in C may fork without running Python's hooks.
_processes: dict[int, Process] = {}
# Never freed, so that no finaliser touches a socket of the parent's.
_ancestors: list[Process] = []


def this_process() -> Process:
    pid = os.getpid()
    return _processes.get(pid) or _processes.setdefault(pid, Process())


def release(key: object) -> None:
    """For a publisher that is gone."""
    if session := this_process().sessions.pop(key, None):
        session.begin_close()


def _pause() -> None:
    """Fork while the reactors sleep, or the child could inherit a lock of OpenSSL's, held."""
    process = this_process()
    held = process.pauses[threading.get_ident()] = ExitStack()
    for session in list(process.sessions.values()):
        if session.reactor.awake.acquire(timeout=FORK_PATIENCE):
            held.callback(session.reactor.awake.release)


def _resume() -> None:
    if held := this_process().pauses.pop(threading.get_ident(), None):
        held.close()


def _disown() -> None:
    # An id can come round again, in a descendant.
    _ancestors.extend(_processes.values())
    _processes.clear()


def _flush() -> None:
    sessions = list(this_process().sessions.values())
    for session in sessions:
        session.begin_close()
    for session in sessions:
        session.join()


os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_disown)
# Now and not at first use, so that the program's own exit functions run first, and can publish.
atexit.register(_flush)
