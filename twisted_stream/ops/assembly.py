"""From a config to its app, its brokers and its service. Each raises ``ConfigError``."""

import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from twisted.logger import Logger
from twisted.python.failure import Failure

from twisted_stream.app import App
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import IBroker
from twisted_stream.ops.config import Config, built, load_config
from twisted_stream.ops.names import doubts_about_names
from twisted_stream.ops.tables import inside
from twisted_stream.plumbing.logs import printable
from twisted_stream.runtime.service import StreamService

OnFatal = Callable[[Failure], object]

_log = Logger("twisted_stream.config")


def service_from_config(
    path: str | os.PathLike[str], *, reactor: Any = None, on_fatal: OnFatal | None = None
) -> StreamService:
    """The service that a config file describes, not yet started. ``[log]`` is left to you."""
    return build_service(load_config(path), reactor=reactor, on_fatal=on_fatal)


def build_service(
    config: Config, *, reactor: Any = None, on_fatal: OnFatal | None = None, observed: bool = True
) -> StreamService:
    """Without ``observed``, the config's ``[database]``, ``[http]`` and ``[tracing]`` are off."""
    service = StreamService(
        load_app(config),
        build_brokers(config),
        names=config.names,
        tuning=config.tuning,
        shutdown_timeout=config.shutdown_timeout,
        on_fatal=on_fatal,
        reactor=reactor,
    )
    for doubt in doubts_about_names(config, service.app):
        _log.warn("[names]: {doubt}", doubt=doubt)
    if observed and config.database:
        from twisted_stream.sql import attach_database

        with inside("database"):
            attach_database(service, config.database.url, create=config.database.create)
    if observed and config.http:
        from twisted_stream.ops.http import attach_http

        attach_http(service, config.http.listen)
    if observed and config.tracing.enabled:
        from twisted_stream.ops.tracing import enable_tracing

        enable_tracing(service)
    return service


def load_app(config: Config) -> App:
    module_name, _, name = config.app.partition(":")
    # For good, since handlers may import their neighbours late.
    if str(config.folder) not in sys.path:
        sys.path.insert(0, str(config.folder))
    try:
        module = import_module(module_name)
    except Exception as error:
        reason = _why_not_imported(error, module_name, config.folder)
        raise ConfigError(printable(f'cannot import app "{config.app}": {reason}')) from error
    app = getattr(module, name, None)
    if not isinstance(app, App):
        apps = [f'"{module_name}:{k}"' for k, v in vars(module).items() if isinstance(v, App)]
        advice = f"did you mean {' or '.join(apps)}?" if apps else f"define {name} = App(...) there"
        place = getattr(module, "__file__", None) or module_name
        raise ConfigError(f'app "{config.app}": {place} has no App called {name}; {advice}')
    return app


def build_brokers(config: Config) -> dict[str, IBroker]:
    return {name: built(table, f"brokers.{name}") for name, table in config.brokers.items()}


def _why_not_imported(error: Exception, module_name: str, folder: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
        advice = 'leave out ".py"' if module_name.endswith(".py") else "check its name"
        return f"there is no module {module_name} in {folder} or on Python's path; {advice}"
    if isinstance(error, SyntaxError) and error.filename:
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    what = str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
    # The innermost line of the user's own, rather than one in a library that it called.
    package = module_name.partition(".")[0]
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
        or frame.f_globals.get("__name__", "").partition(".")[0] == package
        or Path(frame.f_code.co_filename).parent == folder
    ]
    return what + (places[-1] if places else "")
