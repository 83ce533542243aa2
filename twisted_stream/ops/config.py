"""The config file. No error or repr quotes a value that may be secret."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from twisted_stream.declaration.options import RULES
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import BrokerKind, BrokerTable, Flag, Name, Seconds, Table
from twisted_stream.kinds import UnknownKind, load_kind
from twisted_stream.ops.substitution import substitute
from twisted_stream.ops.tables import as_table, convert, inside, read_keys, read_table, types_of
from twisted_stream.plumbing.files import read_text
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.values import check_names

AppName = Annotated[
    str, Meta(pattern=r"^\w+(\.\w+)*:\w+\Z", description='"module:name", such as "warehouse:app"')
]
Listen = Annotated[
    str, Meta(pattern=":", description='an endpoint, such as "tcp:8080:interface=127.0.0.1"')
]

_QUOTING = '; text and "${VAR}" go in straight quotes, after an ordinary space'


class HttpConfig(Table, frozen=True, kw_only=True):
    listen: Listen


class DatabaseConfig(Table, frozen=True, kw_only=True):
    url: Name
    create: Flag = False

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("url", "***"), ("create", self.create)]

    def __repr__(self) -> str:
        return f"DatabaseConfig(url='***', create={self.create})"


class LogConfig(Table, frozen=True, kw_only=True):
    level: Annotated[
        str,
        Meta(
            pattern=r"(?i)^(debug|info|warn|warning|error|critical)\Z",
            description='"debug", "info", "warn", "error" or "critical"',
        ),
    ] = "info"
    format: Annotated[Literal["text", "json"], Meta(description='"text" or "json"')] = "text"


class TracingConfig(Table, frozen=True, kw_only=True):
    enabled: Flag = False


class Config(Table, frozen=True, kw_only=True):
    """A config file, checked. Nothing that it describes has been built or imported."""

    app: AppName = ""
    """Empty only in a file that a ``Publisher`` reads."""
    shutdown_timeout: Seconds = 25
    workers: Annotated[int, Meta(ge=1, le=256, description="a whole number from 1 to 256")] = 1
    brokers: dict[str, BrokerTable]
    names: dict[str, str]
    subscribers: dict[str, dict[str, Any]]
    database: DatabaseConfig | None
    http: HttpConfig | None
    log: LogConfig
    tracing: TracingConfig
    folder: Path
    """Where the app is imported from, and what relative paths start from."""
    kinds: dict[str, BrokerKind]
    """Each broker's, by the broker's name."""

    @property
    def tuning(self) -> dict[str, dict[str, Any]]:
        """``subscribers``, with each inner table built anew. Ask once the app is imported."""
        return {
            name: {key: built(value, f"subscribers.{name}.{key}") for key, value in keys.items()}
            for name, keys in self.subscribers.items()
        }


def built(value: Any, where: str) -> Any:
    with inside(where):
        return value.build() if isinstance(value, Table) else value


def load_config(path: str | os.PathLike[str], *, needs_app: bool = True) -> Config:
    """Raises ``ConfigError``, naming the file and the key."""
    try:
        # Not resolved: a mounted config is often a link into a folder that is later replaced.
        folder = Path(path).absolute().parent
        return parse_config(read_text(path), folder, os.environ, needs_app=needs_app)
    except ConfigError as error:
        raise ConfigError(printable(f"{os.fspath(path)}: {error}")) from None


def parse_config(
    text: str, folder: str | os.PathLike[str], environ: Mapping[str, str], *, needs_app: bool = True
) -> Config:
    try:
        raw = substitute(tomllib.loads(text), environ)
    except tomllib.TOMLDecodeError as error:
        advice = _QUOTING if str(error).startswith("Invalid value") else ""
        raise ConfigError(f"not valid TOML: {error}{advice}") from None
    except (RecursionError, ValueError):
        raise ConfigError("a value is too long or too deeply nested") from None
    types = types_of(Config)
    check_names(raw, [key for key in types if key not in ("folder", "kinds")])
    folder = Path(folder)

    def entries(section: str) -> list[tuple[str, Any, str]]:
        table = as_table(raw.get(section, {}), section)
        return [(name, value, f"{section}.{name}") for name, value in table.items()]

    def section(shape: type[Table], name: str) -> Table:
        return read_table(shape, raw.get(name, {}), name, folder)

    kinds, brokers = {}, {}
    for name, value, at in entries("brokers"):
        keys = dict(as_table(value, at, example="brokers.main"))
        kinds[name] = _kind(keys.pop("kind", None), at)
        brokers[name] = read_table(kinds[name].table, keys, at, folder)
    if ("app" in raw or not needs_app) and not brokers:
        raise ConfigError('there is no broker; add a table such as [brokers.main], with its "kind"')
    sections: dict[str, Any] = {
        "brokers": brokers,
        "names": {name: _real_name(value, at) for name, value, at in entries("names")},
        "subscribers": {
            name: _subscriber(value, at, kinds.values(), folder)
            for name, value, at in entries("subscribers")
        },
        "database": _database(raw["database"], folder) if "database" in raw else None,
        "http": section(HttpConfig, "http") if raw.get("http", {}) != {} else None,
        "log": section(LogConfig, "log"),
        "tracing": section(TracingConfig, "tracing"),
    }
    if needs_app and "app" not in raw:
        raise ConfigError('app is missing; put app = "module:name" above the first [table]')
    plain = {k: convert(value, types[k], k) for k, value in raw.items() if k not in sections}
    return Config(**plain, **sections, folder=folder, kinds=kinds)


def _database(value: object, folder: Path) -> DatabaseConfig:
    table = read_table(DatabaseConfig, value, "database", folder)
    scheme, _, path = table.url.partition(":")
    if scheme == "sqlite" and path not in ("", ":memory:") and not path.startswith("/"):
        return DatabaseConfig(url=f"sqlite:{folder / path}", create=table.create)
    return table


def _kind(name: object, where: str) -> BrokerKind:
    try:
        return load_kind(str(name))
    except UnknownKind as error:
        raise ConfigError(f"{where}.kind {error}") from None


def _subscriber(
    value: object, where: str, kinds: Iterable[BrokerKind], folder: Path
) -> dict[str, Any]:
    raw = as_table(value, where, example="subscribers.NAME")
    types = {name: rule.in_config for name, rule in RULES.items() if rule.in_config}
    for kind in kinds:
        for key, wanted in kind.source_keys.items():
            if types.setdefault(key, wanted) != wanted and key in raw and key not in RULES:
                raise ConfigError(
                    f"[{where}]: {key} has another type on each kind of broker here; "
                    "set it on the descriptor"
                )
    return read_keys(types, raw, where, folder)


def _real_name(value: object, where: str) -> Any:
    if isinstance(value, dict):
        raise ConfigError(
            f'{where}: put a name that has a dot in quotes, as in "orders.fifo" = ...'
        )
    return convert(value, Name, where)
