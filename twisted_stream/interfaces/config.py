"""The tables of a config file, and the types of their values."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, structs

from twisted_stream.interfaces.broker import IBroker
from twisted_stream.plumbing.values import present

# A type's description completes the error "KEY must be ...".
Text = Annotated[str, Meta(description="a string, in quotes")]
Name = Annotated[str, Meta(min_length=1, description="a string that is not empty")]
File = Annotated[str, Meta(min_length=1, description="a file's path")]
"""A relative one starts from the config's folder."""
Flag = Annotated[bool, Meta(description="true or false")]
Whole = Annotated[int, Meta(description="a whole number")]
Seconds = Annotated[int | float, Meta(description="a number of seconds, such as 30 or 0.5")]


class Table(Struct, frozen=True, kw_only=True):
    """A TOML table, with a field for each key. ``__post_init__`` may raise ``ConfigError``."""

    def given(self) -> dict[str, Any]:
        """The keys that have a value."""
        return present(structs.asdict(self))

    def build(self) -> Any:
        """What the table describes, or ``ConfigError``."""
        return self


class BrokerTable(Table, frozen=True, kw_only=True):
    """One kind's ``[brokers.NAME]``, less the key ``kind``."""

    shown: ClassVar[Collection[str]] = ()
    """The keys whose values a repr may show. Any other could be a secret."""

    @property
    def is_embedded(self) -> bool:
        """Whether the broker lives in this process, where no other can reach it."""
        return False

    def build(self) -> IBroker:
        """A new broker, not yet connected, or ``ConfigError``."""
        raise NotImplementedError

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [(key, value if key in self.shown else "***") for key, value in self.given().items()]

    def __repr__(self) -> str:
        shown = ", ".join(f"{key}={value!r}" for key, value in self.__rich_repr__())
        return f"{type(self).__name__}({shown})"
