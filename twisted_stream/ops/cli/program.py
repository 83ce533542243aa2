"""Running one command: its reactor, its signals, and how its errors are told."""

import io
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.python.failure import Failure

from twisted_stream.errors import ConfigError, StreamError
from twisted_stream.ops.assembly import build_service, load_app
from twisted_stream.ops.cli.arguments import parser
from twisted_stream.ops.cli.broker import serve
from twisted_stream.ops.cli.check import check
from twisted_stream.ops.cli.peek import peek
from twisted_stream.ops.cli.publish import publish
from twisted_stream.ops.cli.redrive import redrive
from twisted_stream.ops.cli.session import Session
from twisted_stream.ops.cli.terminal import Exit, remark, show_json
from twisted_stream.ops.config import load_config
from twisted_stream.ops.memory import tune_memory

_ON_BROKERS = {"publish": publish, "peek": peek, "redrive": redrive}
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. It runs the reactor, so a process calls it once."""
    options = parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    tune_memory()
    try:
        code = _run(options)
        sys.stdout.flush()
    except (CancelledError, KeyboardInterrupt):
        remark("interrupted")
        return Exit.INTERRUPTED
    except StreamError as error:
        remark(error)
        return Exit.MISTAKE if isinstance(error, ConfigError) else Exit.FAILED
    except OSError as error:
        # Or Python would try to write what is left once more, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return Exit.PIPE_CLOSED
        remark(error)
        return Exit.FAILED
    return code


def _run(options: Namespace) -> Exit:
    if options.command == "broker":
        return _react(lambda reactor: serve(reactor, options))
    if options.command == "schema":
        from twisted_stream.ops.cli.database import schema

        return schema(options.config and load_config(options.config), options)
    reads = options.command in ("peek", "redrive")
    if reads and not (options.queue or options.outbox):
        raise ConfigError(f"{options.command} needs a QUEUE, or --outbox")
    config = load_config(options.config)
    # Before the reactor, since the app may install its own; and what it prints is no result.
    with redirect_stdout(sys.stderr):
        app = load_app(config)
    if reads and options.outbox:
        from twisted_stream.ops.cli.database import on_outbox

        return on_outbox(config, app.name, options)
    if options.command == "check":
        return _react(lambda reactor: check(reactor, config, app, options))
    service = build_service(config, observed=False)
    if options.command == "asyncapi":
        from twisted_stream.ops.asyncapi_document import asyncapi

        show_json(asyncapi(service), indent=2)
        return Exit.OK

    async def on_brokers(_: object) -> Exit:
        async with Session(config, service, options.timeout).running() as session:
            return await _ON_BROKERS[options.command](session, options)

    return _react(on_brokers)


def _react(command: Callable[[Any], Coroutine[Any, Any, Exit]]) -> Exit:
    """The first signal cancels the command, which then tidies up. The second ends the process."""
    reactor: Any = import_module("twisted.internet.reactor")
    work: Deferred[Any] = Deferred()
    results: list[Exit | Failure] = []

    def interrupt(*_: object) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        reactor.callFromThread(work.cancel)

    work.addCallback(lambda _: Deferred.fromCoroutine(command(reactor)))
    work.addBoth(results.append).addCallback(lambda _: reactor.stop())
    reactor.callWhenRunning(work.callback, None)
    for number in _SIGNALS:
        signal.signal(number, interrupt)
    reactor.run(installSignalHandlers=False)
    if isinstance(results[0], Failure):
        results[0].raiseException()
    return results[0]
