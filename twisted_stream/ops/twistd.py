"""What ``twistd ruststream`` adds to a service: its log, its signals and its exit code."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Thread
from typing import Any, ClassVar

from twisted.application.service import MultiService, Service
from twisted.internet.error import ReactorNotRunning
from twisted.logger import ILogObserver, Logger
from twisted.python import usage
from twisted.python.failure import Failure

from twisted_stream.errors import ConfigError, StreamError
from twisted_stream.ops.assembly import build_service
from twisted_stream.ops.config import load_config
from twisted_stream.ops.log_sinks import log_writer, logs_to_stdout
from twisted_stream.ops.logs import LineObserver, capture_stdlib_logging
from twisted_stream.ops.memory import tune_memory
from twisted_stream.ops.workers.child import ParentLink
from twisted_stream.plumbing.logs import printable

DAEMON_PATIENCE = 5
"""How many seconds the command that starts a daemon waits to hear how the start went."""
LAST_WORDS = 0.2

_log = Logger("twisted_stream.twistd")


class Options(usage.Options):
    synopsis = "[twistd options] ruststream --config app.toml"
    longdesc = "Run the app that a config file names, on the brokers that it describes."
    optParameters: ClassVar = [["config", "c", None, "The TOML config file."]]
    optFlags: ClassVar = [["reload", None, "Restart when a source file or the config changes."]]


def makeService(options: Options) -> MultiService:
    from twisted.internet import reactor

    parent = ParentLink.inherited(reactor)
    try:
        if not options["config"]:
            raise ConfigError("name the config file: twistd -n ruststream --config app.toml")
        return _Process(options, reactor, parent)
    except ConfigError as error:
        if parent is None:
            sys.exit(_complaint(error))
        parent.fatal(str(error))
        sys.exit(1)


class _Process(MultiService):
    """Ties the life of the process to that of one ``StreamService``, or of its workers."""

    def __init__(self, options: Options, reactor: Any, parent: ParentLink | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        config = load_config(options["config"])
        twistd: Any = options.parent
        self._twistd = twistd
        self._reactor = reactor
        self._parent = parent
        self._has_failed = self._was_signalled = False
        self._daemon_pipe: int | None = None
        self._observer = None
        self._kill_workers: Callable[[], None] = lambda: None
        write = None
        if twistd["logger"] is None:
            write = parent.log if parent else log_writer(twistd, reactor)
            self._observer = LineObserver(config.log, write, parent.label if parent else None)
            capture_stdlib_logging(config.log)
        # twistd has no way to set an exit code. Registered before the app is imported, this runs
        # after the app's own exit functions.
        atexit.register(self._exit_if_failed)
        self._service: Any
        if parent is not None:
            self._service = parent.build_service(config, self._fail)
        elif config.workers > 1 or options["reload"]:
            from twisted_stream.ops.workers.supervisor import Supervisor

            self._service = Supervisor(reactor, config, options, write, self._fail)
            self._kill_workers = self._service.kill
        else:
            self._service = build_service(config, reactor=reactor, on_fatal=self._fail)
        self._service.setServiceParent(self)
        _WhenStopped(self._stop_reactor).setServiceParent(self._service)  # type: ignore[no-untyped-call]

    def setServiceParent(self, parent: Any) -> None:
        super().setServiceParent(parent)  # type: ignore[no-untyped-call]
        if self._observer is not None:
            parent.setComponent(ILogObserver, self._observer)

    def startService(self) -> None:
        self._keep_launcher_waiting()
        tune_memory()
        # Later than the reactor's own handlers, with which twistd would die of the signal.
        self._reactor.callWhenRunning(self._take_signals)
        try:
            super().startService()  # type: ignore[no-untyped-call]
        except Exception:
            self._fail(Failure())
            self._reactor.callWhenRunning(self._stop_reactor)

    def _keep_launcher_waiting(self) -> None:
        """Left alone, twistd reports a daemon's success before any broker has answered."""
        self._daemon_pipe = self._twistd.pop("statusPipe", None)
        if self._daemon_pipe is not None:
            self._reactor.callLater(DAEMON_PATIENCE, self._tell_launcher, "0")
            self._service.ready().addBoth(lambda _: self._tell_launcher("0"))

    def _tell_launcher(self, status: str) -> None:
        pipe, self._daemon_pipe = self._daemon_pipe, None
        if pipe is not None:
            # The launcher reads 100 bytes, unless it has been interrupted and is gone.
            with suppress(BrokenPipeError):
                os.write(pipe, status.encode("ascii", "backslashreplace")[:100])
            os.close(pipe)

    def _take_signals(self) -> None:
        signal.signal(signal.SIGTERM, self._on_signal)
        if not self._twistd["debug"]:
            signal.signal(signal.SIGINT, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        name = signal.Signals(number).name
        if self._was_signalled:
            # Not through the reactor, which a handler may be blocking.
            # And from a thread, since it may be the log that is blocked.
            text = "{signal} again: stopping at once"
            farewell = Thread(target=_log.warn, args=[text], kwargs={"signal": name}, daemon=True)
            farewell.start()
            farewell.join(LAST_WORDS)
            self._kill_workers()
            os._exit(128 + number)
        self._was_signalled = True
        self._reactor.callFromThread(self._drain, name)

    def _drain(self, signal_name: str) -> None:
        _log.info("{signal}: draining; a second signal stops at once", signal=signal_name)
        self._service.stopService().addCallback(lambda _: self._stop_reactor())

    def _stop_reactor(self) -> None:
        with suppress(ReactorNotRunning):
            self._reactor.stop()

    def _fail(self, failure: Failure) -> None:
        self._has_failed = True
        error = failure.value
        if isinstance(error, StreamError):
            # The kit's errors say it all, but one that wraps a hook's needs that traceback.
            reason, bug = str(error), error.__cause__ if type(error) is StreamError else None
        else:
            reason, bug = f"{type(error).__name__}: {error}", error
        traceback = {} if bug is None else {"log_failure": Failure(bug)}
        _log.critical("stopping: {error}", error=reason, **traceback)
        self._tell_launcher(f"1 {reason}")
        if self._parent is not None:
            self._parent.fatal(reason)
        if not logs_to_stdout(self._twistd):
            print(_complaint(reason), file=sys.__stderr__, flush=True)

    def _exit_if_failed(self) -> None:
        if self._has_failed:
            os._exit(1)


class _WhenStopped(Service):
    """A child that hears of its parent's stop, whoever asked for it, once the drain is over."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def stopService(self) -> None:
        super().stopService()  # type: ignore[no-untyped-call]
        self._callback()


def _complaint(reason: object) -> str:
    return f"twistd ruststream: {printable(reason)}"
