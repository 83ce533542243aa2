"""The options that are objects in code, as a config file spells them."""

from pkgutil import resolve_name
from typing import Annotated, Any

from msgspec import Meta

from twisted_stream.backoff import Backoff
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces.config import Seconds, Table, Whole
from twisted_stream.limits import Breaker, Rate
from twisted_stream.plumbing.logs import describe

Number = Annotated[int | float, Meta(description="a number")]
ErrorNames = Annotated[
    str | list[str], Meta(description='an exception\'s name, such as "shop:GatewayDown", or a list')
]


class BackoffTable(Table, frozen=True, kw_only=True):
    initial: Seconds | None = None
    maximum: Seconds | None = None
    factor: Number | None = None
    jitter: Number | None = None

    def build(self) -> Backoff:
        return Backoff(**self.given())


class RateTable(Table, frozen=True, kw_only=True):
    count: Whole
    per: Seconds | None = None

    def build(self) -> Rate:
        return Rate(**self.given())


class BreakerTable(Table, frozen=True, kw_only=True):
    on: ErrorNames
    after: Whole | None = None

    def build(self) -> Breaker:
        names = [self.on] if isinstance(self.on, str) else self.on
        return Breaker(**{**self.given(), "on": tuple(map(_error_class, names))})


def _error_class(name: str) -> Any:
    try:
        return resolve_name(name if ":" in name or "." in name else f"builtins:{name}")
    except Exception as error:
        raise ConfigError(
            f'on = "{name}" cannot be imported ({describe(error)}); write it as "module:Class"'
        ) from None
