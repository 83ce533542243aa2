"""The parent of the workers. It owns the log and the HTTP port, and never imports the app."""

import os
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from twisted.application.service import MultiService
from twisted.internet.defer import Deferred, DeferredList
from twisted.logger import Logger, LogLevel
from twisted.python.failure import Failure

from twisted_stream.errors import ServiceStopped, StreamError
from twisted_stream.ops.config import Config
from twisted_stream.ops.workers.changes import Changes
from twisted_stream.ops.workers.child import GRACE, RELOADED
from twisted_stream.ops.workers.worker import Worker
from twisted_stream.plumbing.retrying import RetryTimer
from twisted_stream.plumbing.waiting import Latch, within

HEALTHY_SPELL = 30
"""A worker that has lived this many seconds is replaced with no memory of earlier deaths."""

_log = Logger("twisted_stream.workers")


class Supervisor(MultiService):
    """Keeps ``workers`` children running or, to reload, one child on the latest code."""

    def __init__(
        self,
        reactor: Any,
        config: Config,
        options: Any,
        write: Callable[[str, str], None] | None,
        on_fatal: Callable[[Failure], None],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        path = os.path.abspath(options["config"])
        roles = [RELOADED] if options["reload"] else [str(n + 1) for n in range(config.workers)]
        self.phase = "new"
        self.workers: dict[str, Worker | None] = dict.fromkeys(roles)
        self.on_retired: Callable[[Worker], None] = lambda worker: None
        self.write_log = write or _pass_on
        self._reactor = reactor
        self._patience = config.shutdown_timeout + GRACE
        self._on_fatal = on_fatal
        self._arguments = [
            "-n",
            "--pidfile=",
            *_reactor_option(options.parent),
            "ruststream",
            "-c",
            path,
        ]
        self._restarts = {
            role: RetryTimer(reactor, Random(), partial(self._spawn, role)) for role in roles
        }
        self._ready: Latch[None] = Latch()
        self._stopped: Latch[None] = Latch()
        self._is_reloading = False
        if options["reload"]:
            Changes(reactor, config.folder, path, self._reload).setServiceParent(self)  # type: ignore[no-untyped-call]
        if config.http:
            from twisted_stream.ops.workers.pages import CombinedPages

            pages = CombinedPages(self.workers, lambda: self.phase)
            self.on_retired = pages.retire
            pages.server(reactor, config.http.listen, self._fail).setServiceParent(self)  # type: ignore[no-untyped-call]

    def ready(self) -> Deferred[None]:
        return self._ready.wait()

    def startService(self) -> None:
        self.phase = "starting"
        super().startService()  # type: ignore[no-untyped-call]
        for restart in self._restarts.values():
            restart.ensure(0)

    def stopService(self) -> Deferred[None]:
        if self.phase not in ("draining", "stopped"):
            self.phase = "draining"
            self._reactor.callLater(0, lambda: Deferred.fromCoroutine(self._stop()))
        return self._stopped.wait()

    def kill(self) -> None:
        for worker in filter(None, self.workers.values()):
            worker.kill()

    def worker_is_ready(self) -> None:
        if self.phase == "starting" and all(it and it.is_ready for it in self.workers.values()):
            self.phase = "running"
            self._ready.set(None)

    def worker_ended(self, worker: Worker, how: str) -> None:
        self.workers[worker.role] = None
        self.on_retired(worker)
        restart = self._restarts[worker.role]
        if worker.fatal is not None and worker.role != RELOADED:
            self._fail(StreamError(f"worker {worker.role}: {worker.fatal}"))
        elif self.phase == "draining":
            return
        elif self._is_reloading:
            self._spawn(worker.role)
        elif worker.fatal is not None:
            _log.error("{error}; waiting for a change", error=worker.fatal)
        else:
            _log.warn("worker {role} has ended {how}, and is replaced", role=worker.role, how=how)
            if self._reactor.seconds() - worker.began_at > HEALTHY_SPELL:
                restart.succeeded()
            restart.failed()

    def _spawn(self, role: str) -> None:
        self._is_reloading = False
        if self.phase == "draining":
            return
        try:
            self.workers[role] = Worker(self._reactor, self, role, self._arguments)
        except OSError as error:
            _log.error("cannot start worker {role}: {error}", role=role, error=str(error))
            self._restarts[role].failed()

    def _reload(self, changed: str) -> None:
        _log.info("{file} has changed, so the app is reloaded", file=changed)
        if (worker := self.workers[RELOADED]) is None:
            self._restarts[RELOADED].reset(0)
        else:
            self._is_reloading = True
            worker.stop()

    def _fail(self, error: Exception) -> None:
        on_fatal, self._on_fatal = self._on_fatal, lambda failure: None
        self.stopService()
        on_fatal(Failure(error))

    async def _stop(self) -> None:
        for restart in self._restarts.values():
            restart.cancel()
        workers = list(filter(None, self.workers.values()))
        for worker in workers:
            worker.stop()
        ended = DeferredList([worker.ended.wait() for worker in workers], consumeErrors=True)
        if not await within(self._reactor, self._patience, ended):
            self.kill()
        await super().stopService()  # type: ignore[no-untyped-call]
        self.phase = "stopped"
        self._ready.set(ServiceStopped("the workers stopped before all were ready"))
        self._stopped.set(None)


def _reactor_option(twistd: Any) -> list[str]:
    return [f"--reactor={twistd['reactor']}"] if twistd.get("reactor") else []


def _pass_on(level: str, line: str) -> None:
    """For twistd's ``--logger``, which takes events rather than lines."""
    _log.emit(LogLevel.levelWithName(level), "{line}", line=line)
