"""Finding a kind of broker by its entry point. The two beside this file are found no other way."""

from functools import cache
from importlib.metadata import entry_points

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import BrokerKind
from twisted_stream.plumbing.logs import describe

GROUP = "twisted_stream.brokers"


class UnknownKind(ConfigError):
    """No package offers the kind. The text completes a sentence that begins with the option."""

    def __init__(self) -> None:
        if names := " or ".join(f'"{name}"' for name in installed_kinds()):
            super().__init__(f"must be {names}; for another kind, install its package")
        else:
            super().__init__("cannot be found, nor can any other; install twisted-stream again")


def installed_kinds() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


@cache
def load_kind(name: str) -> BrokerKind:
    """Imports that kind and no other."""
    entries = {entry.value: entry for entry in entry_points(group=GROUP, name=name)}
    if not entries:
        raise UnknownKind
    if len(entries) > 1:
        rivals = ", ".join(sorted(entries))
        raise ConfigError(f'several packages offer the kind "{name}" ({rivals}); keep only one')
    [entry] = entries.values()
    which = f'the kind "{name}" ({entry.value})'
    try:
        found = entry.load()
    except Exception as error:
        raise ConfigError(f"cannot import {which}: {describe(error)}") from error
    if not (isinstance(found, type) and issubclass(found, BrokerKind) and hasattr(found, "table")):
        raise ConfigError(f"{which} must be a subclass of BrokerKind, with a table")
    return found()
