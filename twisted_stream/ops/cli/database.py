"""The commands' dealings with the database. Imported only for an app that has one."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import BrokerKind
from twisted_stream.ops.cli.letters import matches
from twisted_stream.ops.cli.peek import show_messages
from twisted_stream.ops.cli.terminal import Exit, counted, show, show_json
from twisted_stream.ops.config import Config
from twisted_stream.ops.tables import inside
from twisted_stream.plumbing.values import present
from twisted_stream.sql.database import connector_for, dialect_of
from twisted_stream.sql.refused import RefusedRow, another_app, refused_rows, release
from twisted_stream.sql.schema import DIALECTS, VERSION
from twisted_stream.sql.store import MAX_COUNTED, Store, check_version

_NO_BROKER = BrokerKind()


def schema(config: Config | None, options: Namespace) -> Exit:
    if options.dialect:
        dialect = DIALECTS[options.dialect]
    elif config and config.database:
        with inside("database"):
            dialect = dialect_of(config.database.url)
    else:
        raise ConfigError("give --dialect, or a --config that has [database]")
    if options.json:
        show_json({"version": VERSION, "sql": dialect.tables()})
    else:
        print(dialect.tables(), end="")
    return Exit.OK


def examine(config: Config, app: str) -> tuple[str, list[str]]:
    """For ``check``: what the database is, and any remarks. It blocks, and creates nothing."""
    with closing(_store(config, app)) as store:
        version = store.version() if store.connector.exists() else None
        if version is None and config.database and config.database.create:
            return store.connector.label, ["the tables will be created"]
        check_version(version)
        remarks = []
        if refused := store.census().refused:
            more = " or more" if refused == MAX_COUNTED else ""
            remarks.append(f"the outbox has set aside {counted(refused)}{more}; see peek --outbox")
        if other := another_app(store):
            remarks.append(f'the outbox has rows of the app "{other}", which has never had a relay')
        return store.connector.label, remarks


def on_outbox(config: Config, app: str, options: Namespace) -> Exit:
    """``peek --outbox`` and ``redrive --outbox``."""
    with closing(_store(config, app)) as store:
        store.open(create=False)
        chosen = (
            row
            for row in refused_rows(store)
            if options.queue in (None, row.destination) and matches(row, _NO_BROKER, options.match)
        )
        if options.command == "redrive":
            return _redrive(store, islice(chosen, options.limit), options)
        found = list(islice(chosen, options.limit))
    show_messages(found, _NO_BROKER, options.json)
    if not options.json:
        show(f"{counted(len(found))} set aside in the outbox")
    return Exit.OK


def _redrive(store: Store, chosen: Iterator[RefusedRow], options: Namespace) -> Exit:
    if options.rate:
        raise ConfigError("--rate does not apply to --outbox, since the relay does the sending")
    address = present({"topic": options.topic or None, "broker": options.to_broker})
    if address and not options.to:
        raise ConfigError("--topic and --to-broker describe the destination; give --to as well")
    to = (options.to, json.dumps(address) if address else None) if options.to else None
    moved: Counter[str] = Counter()
    while page := [(row.seq, row.destination) for row in islice(chosen, 1000)]:
        for destination in dict.fromkeys(name for _, name in page):
            seqs = [seq for seq, name in page if name == destination]
            count = len(seqs) if options.dry_run else release(store, seqs, to)
            moved[options.to or destination] += count
    if options.json:
        show_json({"dry_run": options.dry_run, "moved": moved})
        return Exit.OK
    verb = "would give" if options.dry_run else "gave"
    for destination, count in moved.items():
        show(f'{verb} the relay {counted(count)} for "{destination}"')
    if not moved:
        show("no such message is set aside in the outbox")
    return Exit.OK


def _store(config: Config, app: str) -> Store:
    if config.database is None:
        raise ConfigError("the config has no [database]")
    with inside("database"):
        return Store(connector_for(config.database.url), app, holder="")
