"""``broker``: the embedded brokers on loopback, for several local processes to share."""

import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.error import CannotListenError
from twisted.logger import LogLevel, formatEvent, globalLogPublisher

from twisted_stream.errors import StreamError
from twisted_stream.interfaces import BrokerTable, LocalServer
from twisted_stream.kinds import installed_kinds, load_kind
from twisted_stream.ops.assembly import build_brokers
from twisted_stream.ops.cli.terminal import Exit, remark, show, show_json
from twisted_stream.ops.config import load_config

LOOPBACK = "127.0.0.1"


def local_servers() -> list[LocalServer]:
    return [server for name in installed_kinds() if (server := load_kind(name).local_server)]


def port_option(server: LocalServer) -> str:
    return f"--{server.name}-port"


async def serve(reactor: Any, options: Namespace) -> Exit:
    configured = _from_config(options.config) if options.config else {}
    record: dict[str, str] = {}
    lines = []
    for server in local_servers():
        port, table = configured.get(server, (server.port, None))
        given = vars(options)[port_option(server)]
        factory, facts = server.build(reactor, options, table)
        url = _listen(reactor, server, factory, port if given is None else given)
        record |= {server.name: url, **facts}
        notes = "".join(f"  ({name} {value})" for name, value in facts.items())
        lines.append(f"{server.title:<12} {url}{notes}")
    if options.json:
        show_json(record)
    else:
        for line in lines:
            show(line)
        show("Any credentials work. Messages are kept in memory only. Ctrl-C stops.")
    sys.stdout.flush()
    observer: Any = _pass_on_warning
    globalLogPublisher.addObserver(observer)
    with suppress(CancelledError):
        await Deferred()
    globalLogPublisher.removeObserver(observer)
    return Exit.OK


def _listen(reactor: Any, server: LocalServer, factory: Any, port: int) -> str:
    try:
        listening = reactor.listenTCP(port, factory, backlog=1024, interface=LOOPBACK)
    except CannotListenError as error:
        raise StreamError(
            f"cannot listen on {LOOPBACK}:{port}: {error.socketError.strerror}; "
            f"give another {port_option(server)}, or 0 for any"
        ) from None
    return f"{server.scheme}://{LOOPBACK}:{listening.getHost().port}"


def _pass_on_warning(event: dict[str, Any]) -> None:
    # Such as why a topic dropped a message. Twisted prints critical events by itself.
    if event.get("log_level") in (LogLevel.warn, LogLevel.error):
        remark(formatEvent(event))


def _from_config(path: str) -> dict[LocalServer, tuple[int, BrokerTable]]:
    """For each server, the port and the table of the first broker that expects it here."""
    config = load_config(path)
    found: dict[LocalServer, tuple[int, BrokerTable]] = {}
    for name, broker in build_brokers(config).items():
        url, server = urlsplit(f"//{broker.describe()['host']}"), config.kinds[name].local_server
        if server and url.hostname in (LOOPBACK, "localhost") and url.port:
            found.setdefault(server, (url.port, config.brokers[name]))
    return found
