"""The command line, and its help."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import Any, NoReturn

from twisted_stream.errors import ConfigError
from twisted_stream.ops.cli.broker import local_servers, port_option
from twisted_stream.ops.cli.json_lines import MAX_LINE_BYTES
from twisted_stream.ops.cli.reader import MAX_KEPT, MAX_LEASE, RISK_OPTION
from twisted_stream.ops.cli.terminal import Exit
from twisted_stream.plumbing.arguments import some_text
from twisted_stream.plumbing.logs import printable

_EXIT_CODES = (
    "Exit codes: 0 done; 1 a broker failed or refused, or work was left undone; 2 a mistake in "
    "the arguments, the config or the input; 130 interrupted; 141 the output was closed."
)
_NAME = "its name in the code, or its real name"


class _Parser(ArgumentParser):
    """Tells of a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(Exit.MISTAKE, f"{self.prog}: {printable(message)}; see {self.prog} --help\n")


class _Command(_Parser):
    """One command's parser, which gets its own options only if it is the one that runs."""

    describe: Callable[[ArgumentParser], None] | None = None
    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Lets an optional positional follow the options, which plain parsing does not."""
        if self._is_parsing:
            return super().parse_known_args(args, namespace)
        describe, self.describe = self.describe, None
        try:
            if describe is not None:
                describe(self)
        except ConfigError as error:
            self.error(str(error))
        self._is_parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_parsing = False


def parser() -> ArgumentParser:
    top = _Parser(
        prog="twisted-stream",
        description="Look after an app's queues. No command runs its hooks or handlers.",
        epilog=_EXIT_CODES,
    )
    top.add_argument("-c", "--config", type=_misplaced, help=SUPPRESS)
    commands = top.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=_Command
    )
    for name, describe, summary in (
        ("check", _connecting, "report all that would stop the app from starting"),
        ("asyncapi", _asyncapi, "print the app's AsyncAPI 3 document; needs no broker"),
        ("publish", _publish, "send one message, or one for each of many JSON Lines"),
        ("peek", _peek, "show a queue's first messages, and leave them there"),
        ("redrive", _redrive, "move dead letters back to the queues that they came from"),
        ("schema", _schema, "print the SQL that creates the outbox and inbox tables"),
        ("broker", _broker, "serve an AMQP broker and an SQS/SNS account on 127.0.0.1"),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=_EXIT_CODES, allow_abbrev=False
        )
        command.add_argument(
            "-c",
            "--config",
            metavar="FILE",
            required=name not in ("broker", "schema"),
            help="the app's TOML file",
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.describe = describe
    return top


def _connecting(command: ArgumentParser) -> None:
    command.add_argument(
        "--timeout",
        type=_positive,
        default=10,
        metavar="SECONDS",
        help="how long to wait for each answer from a broker (default: 10)",
    )


def _asyncapi(command: ArgumentParser) -> None:
    command.set_defaults(json=True)


def _schema(command: ArgumentParser) -> None:
    command.add_argument(
        "--dialect", choices=("postgresql", "sqlite"), help="default: that of the config's database"
    )


def _naming(command: ArgumentParser) -> None:
    _connecting(command)
    command.add_argument("--broker", metavar="NAME", help="its broker, where the app does not tell")


def _publish(command: ArgumentParser) -> None:
    add = command.add_argument
    add("destination", metavar="DEST", type=some_text, help=f"a queue or topic: {_NAME}")
    add("payload", metavar="JSON", nargs="?", help="without it, JSON Lines are read")
    add(
        "-f",
        "--file",
        help=f"JSON Lines in UTF-8, up to {MAX_LINE_BYTES >> 20} MiB each (default: stdin)",
    )
    add("--text", action="store_true", help="send the payload, or each line, as plain text")
    add(
        "--header",
        type=_header,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a header for every message; may be repeated",
    )
    keys = command.add_mutually_exclusive_group()
    keys.add_argument("--key", type=some_text, help="every message's key; on FIFO, its group")
    keys.add_argument(
        "--key-field", type=some_text, metavar="FIELD", help="the field that has the key"
    )
    add("--topic", action="store_true", help="DEST is a topic")
    _naming(command)


def _reading(command: ArgumentParser) -> None:
    add = command.add_argument
    add("queue", metavar="QUEUE", nargs="?", type=some_text, help=_NAME)
    add(
        "--outbox",
        action="store_true",
        help="the rows that the outbox has set aside; with QUEUE, only those meant for it",
    )
    add(
        "--match",
        type=some_text,
        action="append",
        default=[],
        metavar="TEXT",
        help="only messages with this text in the body, id, source, reason or a NAME=VALUE "
        "header; if repeated, all must match",
    )
    add(
        RISK_OPTION,
        action="store_true",
        help="hand messages back even where that may push them over the queue's delivery limit",
    )
    add(
        "--lease",
        type=_whole(1, MAX_LEASE),
        default=30,
        metavar="SECONDS",
        help="how long SQS hides the messages in hand if this command is killed (default: 30)",
    )
    _naming(command)


def _peek(command: ArgumentParser) -> None:
    limit = _whole(1, MAX_KEPT)
    command.add_argument(
        "--limit", type=limit, default=10, metavar="N", help="how many to show (default: 10)"
    )
    _reading(command)


def _redrive(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--to",
        metavar="DEST",
        type=some_text,
        help="send all there, rather than each to its source",
    )
    add("--to-broker", metavar="NAME", help="DEST's broker, where the app does not tell")
    add("--topic", action="store_true", help="DEST is a topic")
    add("--limit", type=_whole(1, 10**12), metavar="N", help="move at most this many")
    add("--rate", type=_positive, metavar="N", help="move at most this many a second")
    add("--dry-run", action="store_true", help="count what would go where, and move nothing")
    _reading(command)


def _broker(command: ArgumentParser) -> None:
    for server in local_servers():
        command.add_argument(
            port_option(server),
            dest=port_option(server),
            type=_whole(0, 65535),
            metavar="N",
            help=f"0 for any (default: the config's, or {server.port})",
        )
        server.add_options(command)


def _misplaced(_: str) -> NoReturn:
    raise ArgumentTypeError("must come after the command")


def _header(text: str) -> tuple[str, str]:
    name, equals, value = some_text(text).partition("=")
    if not (name and equals):
        raise ArgumentTypeError("must be NAME=VALUE")
    return name, value


def _whole(least: int, most: int) -> Callable[[str], int]:
    def whole(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"must be a whole number from {least} to {most:,}")
        return int(text)

    return whole


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError("must be a number above 0, such as 5 or 0.5")
