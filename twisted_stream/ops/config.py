"""The config file. No error or repr quotes a value that may be secret."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces.config import File, Flag, Name, Seconds, Text, Whole
from twisted_stream.ops.substitution import substitute
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.values import check_names

MAX_BYTES = 1024 * 1024

Urls = Annotated[str | list[str], Meta(description="a URL or a list of URLs")]
AppName = Annotated[
    str, Meta(pattern=r"^\w+(\.\w+)*:\w+\Z", description='"module:name", such as "warehouse:app"')
]
Listen = Annotated[
    str, Meta(pattern=":", description='an endpoint, such as "tcp:8080:interface=127.0.0.1"')
]

_QUOTING = '; text and "${VAR}" go in straight quotes, after an ordinary space'
_SECRET = {"url", "endpoint_url", "password", "access_key_id", "secret_access_key", "session_token"}


class Table(Struct, frozen=True, kw_only=True):
    def given(self) -> dict[str, Any]:
        """The keys that have a value."""
        return {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [(key, "***" if key in _SECRET else value) for key, value in self.given().items()]

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={value!r}" for key, value in self.__rich_repr__())
        return f"{type(self).__name__}({shown})"


class AmqpConfig(Table, frozen=True, kw_only=True):
    kind: ClassVar[str] = "amqp"

    embedded: Flag = False
    url: Urls | None = None
    username: Text | None = None
    password: Text | None = None
    password_file: File | None = None
    virtual_host: Text | None = None
    mechanism: Text | None = None
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None
    heartbeat: Seconds | None = None
    dialect: Text | None = None
    delay_queues: Flag | None = None

    def __post_init__(self) -> None:
        if self.url is None and not self.embedded:
            raise ConfigError('give url = "amqp://host:5672", or embedded = true')
        if self.password is not None and self.password_file is not None:
            raise ConfigError("give password or password_file, not both")


class SqsConfig(Table, frozen=True, kw_only=True):
    kind: ClassVar[str] = "sqs"

    embedded: Flag = False
    region: Name | None = None
    endpoint_url: Name | None = None
    profile: Name | None = None
    access_key_id: Name | None = None
    secret_access_key: Name | None = None
    session_token: Name | None = None
    ca_file: File | None = None


class Tuning(Table, frozen=True, kw_only=True):
    concurrency: Whole | None = None
    threads: Whole | None = None
    batch: Whole | None = None
    timeout: Seconds | None = None
    max_attempts: Whole | None = None
    dead_letter: Name | None = None
    credit: Whole | None = None
    delivery_limit: Whole | None = None
    prefetch: Whole | None = None
    visibility: Seconds | None = None
    wait: Seconds | None = None
    batch_wait: Seconds | None = None
    create: Flag | None = None


class HttpConfig(Table, frozen=True, kw_only=True):
    listen: Listen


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
    app: AppName
    shutdown_timeout: Seconds = 25
    brokers: dict[str, AmqpConfig | SqsConfig]
    names: dict[str, str]
    subscribers: dict[str, Tuning]
    http: HttpConfig | None
    log: LogConfig
    tracing: TracingConfig
    folder: Path
    """Where the app is imported from, and what relative paths start from."""

    @property
    def tuning(self) -> dict[str, dict[str, Any]]:
        return {name: table.given() for name, table in self.subscribers.items()}


T = TypeVar("T", bound=Table)
_BROKERS: dict[str, type[AmqpConfig | SqsConfig]] = {"amqp": AmqpConfig, "sqs": SqsConfig}


def load_config(path: str | os.PathLike[str]) -> Config:
    """Raises ``ConfigError``, naming the file and the key."""
    try:
        # Not resolved: a mounted config is often a link into a folder that is later replaced.
        return parse_config(read_text(path), Path(path).absolute().parent, os.environ)
    except ConfigError as error:
        raise ConfigError(printable(f"{os.fspath(path)}: {error}")) from None


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError("the file is larger than 1 MiB; is it the right one?")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None


def parse_config(text: str, folder: str | os.PathLike[str], environ: Mapping[str, str]) -> Config:
    try:
        raw = substitute(tomllib.loads(text), environ)
    except tomllib.TOMLDecodeError as error:
        advice = _QUOTING if str(error).startswith("Invalid value") else ""
        raise ConfigError(f"not valid TOML: {error}{advice}") from None
    except (RecursionError, ValueError):
        raise ConfigError("a value is too long or too deeply nested") from None
    check_names(raw, [key for key in Config.__struct_fields__ if key != "folder"])
    folder = Path(folder)

    def entries(section: str) -> list[tuple[str, Any, str]]:
        table = _as_table(raw.get(section, {}), section)
        return [(name, value, f"{section}.{name}") for name, value in table.items()]

    sections = {
        "brokers": {name: _broker(value, at, folder) for name, value, at in entries("brokers")},
        "names": {name: _real_name(value, at) for name, value, at in entries("names")},
        "subscribers": {name: _table(Tuning, v, at) for name, v, at in entries("subscribers")},
        "http": _table(HttpConfig, raw["http"], "http") if raw.get("http", {}) != {} else None,
        "log": _table(LogConfig, raw.get("log", {}), "log"),
        "tracing": _table(TracingConfig, raw.get("tracing", {}), "tracing"),
    }
    if "app" not in raw:
        raise ConfigError('app is missing; put app = "module:name" above the first [table]')
    if not sections["brokers"]:
        raise ConfigError('there is no broker; add a table such as [brokers.main], with its "kind"')
    plain = {key: value for key, value in raw.items() if key not in sections}
    return Config(**_values(Config, plain), **sections, folder=folder)  # type: ignore[arg-type]


def _broker(value: object, where: str, folder: Path) -> AmqpConfig | SqsConfig:
    raw = dict(_as_table(value, where, example="brokers.main"))
    kind = raw.pop("kind", None)
    if not isinstance(kind, str) or kind not in _BROKERS:
        raise ConfigError(f'{where}.kind must be "amqp" or "sqs"')
    broker = _table(_BROKERS[kind], raw, where)
    files = {key: str(folder / path) for key, path in raw.items() if key.endswith("_file")}
    return msgspec.structs.replace(broker, **files)


def _real_name(value: object, where: str) -> Any:
    if isinstance(value, dict):
        raise ConfigError(
            f'{where}: put a name that has a dot in quotes, as in "orders.fifo" = ...'
        )
    return _convert(value, Name, where)


def _as_table(value: object, where: str, example: str | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a table, under a heading such as [{example or where}]")
    return value


def _table(shape: type[T], value: object, where: str) -> T:
    raw = _as_table(value, where, "subscribers.NAME" if shape is Tuning else None)
    try:
        for key in raw.keys() & {"app", "shutdown_timeout"}:
            raise ConfigError(f"{key} belongs at the top of the file, above the first [table]")
        check_names(raw, shape.__struct_fields__)
        return shape(**_values(shape, raw))
    except ConfigError as error:
        raise ConfigError(f"[{where}]: {error}") from None


def _values(shape: type[Table], raw: Mapping[str, object]) -> dict[str, Any]:
    types = {each.name: each.type for each in msgspec.structs.fields(shape)}
    return {key: _convert(value, types[key], key) for key, value in raw.items()}


def _convert(value: object, annotation: Any, where: str) -> Any:
    try:
        # Not strict, since substitution gives numbers and booleans as strings.
        return msgspec.convert(value, annotation, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        described = annotation if hasattr(annotation, "__metadata__") else annotation.__args__[0]
        raise ConfigError(f"{where} must be {described.__metadata__[0].description}") from None
