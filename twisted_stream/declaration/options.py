"""The one list of a subscriber's options, with their defaults and their checks."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

from twisted_stream.backoff import Backoff
from twisted_stream.codecs import JSON, Codec
from twisted_stream.codecs.interface import is_codec
from twisted_stream.context import Middleware, PublishMiddleware, SettleHook
from twisted_stream.declaration.matching import conditions_of
from twisted_stream.declaration.tables import BackoffTable, BreakerTable, RateTable
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Destination
from twisted_stream.interfaces.address import check_destination
from twisted_stream.interfaces.config import Name, Seconds, Whole
from twisted_stream.limits import Breaker, Rate
from twisted_stream.outcome import BROKER, DISCARD, FAIL_FAST, Directive, Outcome
from twisted_stream.plumbing.values import Duration, check_names, count, seconds

OnError = Outcome | Literal[Directive.FAIL_FAST] | None
DeadLetter = Destination | Literal[Directive.DISCARD, Directive.BROKER] | None


@dataclass(frozen=True)
class Rule:
    """All that the kit knows of one option besides its type."""

    check: Callable[[str, Any], object] | None = None
    """Given the name and a value other than the default; raises ``ConfigError``."""
    default: Any = None
    in_config: Any = None
    """Its type in the config file, if it can be set there."""
    adds_up: bool = False
    """Whether an app's, a router's and a handler's values are joined; otherwise the last wins."""


def _must(be: str, test: Callable[[Any], bool]) -> Callable[[str, Any], None]:
    def check(option: str, value: Any) -> None:
        if not test(value):
            raise ConfigError(f"{option}={value!r} must be {be}")

    return check


def _check_dead_letter(option: str, value: object) -> None:
    if value is not DISCARD and value is not BROKER:
        check_destination(option, value)


_COUNT = Rule(count, in_config=Whole)
_TIMEOUT = Rule(partial(seconds, zero=False), in_config=Seconds)
_BY_KEY = Rule(
    _must("True, or a function from payload to key", lambda it: it is True or callable(it)), False
)
_BACKOFF = Rule(
    _must("a Backoff, or a function from attempt to delay", callable), Backoff(), BackoffTable
)
_ON_ERROR = Rule(
    _must("an Outcome or FAIL_FAST", lambda it: it is FAIL_FAST or isinstance(it, Outcome))
)
_CODEC = Rule(_must("an ICodec object, such as Json()", is_codec), JSON)
_RATE = Rule(_must("a Rate", lambda it: isinstance(it, Rate)), in_config=RateTable)
_BREAKER = Rule(_must("a Breaker", lambda it: isinstance(it, Breaker)), in_config=BreakerTable)
_CHAIN = Rule(default=(), adds_up=True)


class Options(TypedDict, total=False):
    """What a handler is mounted with. A router or an app takes the same, as defaults."""

    when: Annotated[Mapping[str, Any] | None, Rule(conditions_of)]
    concurrency: Annotated[int | None, _COUNT]
    threads: Annotated[int | None, _COUNT]
    asyncio: Annotated[bool, Rule(default=False)]
    batch: Annotated[int | None, _COUNT]
    ordered: Annotated[bool | Callable[[Any], Hashable], _BY_KEY]
    inbox: Annotated[bool | Callable[[Any], object], _BY_KEY]
    timeout: Annotated[Duration | None, _TIMEOUT]
    max_attempts: Annotated[int | None, _COUNT]
    dead_letter: Annotated[DeadLetter, Rule(_check_dead_letter, in_config=Name)]
    backoff: Annotated[Callable[[int], Duration], _BACKOFF]
    on_error: Annotated[OnError, _ON_ERROR]
    on_decode_error: Annotated[OnError, _ON_ERROR]
    rate: Annotated[Rate | None, _RATE]
    breaker: Annotated[Breaker | None, _BREAKER]
    reply_to: Annotated[Destination | None, Rule(check_destination)]
    codec: Annotated[Codec, _CODEC]
    middleware: Annotated[Sequence[Middleware], _CHAIN]
    publish_middleware: Annotated[Sequence[PublishMiddleware], _CHAIN]
    after_settle: Annotated[Sequence[SettleHook], _CHAIN]


RULES: Mapping[str, Rule] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}
CHAINS = [name for name, rule in RULES.items() if rule.adds_up]


def check_given(options: Mapping[str, Any]) -> None:
    """What has to hold before an app's, a router's and a handler's options can be joined."""
    try:
        check_names(options, list(RULES))
    except ConfigError as error:
        raise ConfigError(f"{error} (a source's options belong on its descriptor)") from None
    for chain in CHAINS:
        steps = options.get(chain, ())
        if not isinstance(steps, list | tuple) or not all(map(callable, steps)):
            raise ConfigError(f"{chain} must be a list of functions")


def completed(given: Mapping[str, Any]) -> Options:
    """Every option, checked, with defaults for those not given."""
    options: Any = {}
    for name, rule in RULES.items():
        value = options[name] = given.get(name, rule.default)
        if rule.check is not None and value is not rule.default:
            rule.check(name, value)
    complete: Options = options
    return complete
