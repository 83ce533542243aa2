"""Options that hold calls back, for the sake of what a handler depends on."""

from dataclasses import dataclass

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing import values
from twisted_stream.plumbing.values import Duration

Errors = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True, init=False, eq=False)
class Rate:
    """At most ``count`` calls in any ``per`` seconds, among all subscribers given this object."""

    count: int
    per: float

    def __init__(self, count: int, per: Duration = 1) -> None:
        vars(self).update(
            count=values.count("Rate: count", count),
            per=values.seconds("Rate: per", per, zero=False),
        )


@dataclass(frozen=True, init=False, eq=False)
class Breaker:
    """Stops calls once ``after`` in a row have failed with ``on``, until a probe does not.

    While it is open no attempt is spent. Subscribers that are given one object share it.
    """

    after: int
    on: tuple[type[BaseException], ...]

    def __init__(self, after: int = 10, *, on: Errors) -> None:
        errors = tuple(on) if isinstance(on, tuple | list) else (on,)
        if not errors or not all(
            isinstance(e, type) and issubclass(e, BaseException) for e in errors
        ):
            raise ConfigError(f"Breaker: on={on!r} must be an exception class, or a tuple of them")
        vars(self).update(after=values.count("Breaker: after", after), on=errors)
