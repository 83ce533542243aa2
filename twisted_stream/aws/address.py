"""The descriptors of SQS queues and SNS topics."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from twisted_stream.aws import asyncapi_bindings as bindings
from twisted_stream.aws import limits
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, TraceNames
from twisted_stream.plumbing.values import Duration, count, seconds

_ARN = re.compile(r"arn:[\w-]+:(?P<service>sqs|sns):(?P<region>[\w-]+):(?P<account>\w+):([^:]+)")
_URL = re.compile(r"https?://[^/@\s]+(?:/[^/\s]+)*/([^/\s]+)/?")
_REGION_IN_URL = re.compile(
    r"[/.]sqs(?:-fips)?\.([\w-]+)\.(?:vpce\.)?(?:amazonaws\.|api\.aws)"
    r"|//(?:([\w-]+)\.)?queue\.amazonaws\."  # the old form, which leaves us-east-1 out
)


class Location(NamedTuple):
    """What a name, a URL or an ARN tells of a queue or a topic."""

    form: str
    short_name: str
    region: str | None = None
    account: str | None = None


def locate(name: str, service: str) -> Location:
    if (arn := _ARN.fullmatch(name)) and arn["service"] == service:
        return Location("arn", arn[4], arn["region"], arn["account"])
    if service == "sqs" and (url := _URL.fullmatch(name)):
        region = _REGION_IN_URL.search(name)
        return Location("url", url[1], (region[1] or region[2] or "us-east-1") if region else None)
    return Location("name", name)


@dataclass(frozen=True)
class AwsAddress(Address):
    """What queues and topics share: a name, a URL or an ARN, in one service."""

    kind: ClassVar[str] = "sqs"
    service: ClassVar[str]

    @cached_property
    def fifo(self) -> bool:
        return self.short_name.endswith(".fifo")

    @property
    def location(self) -> Location:
        return locate(self.name, self.service)

    @property
    def short_name(self) -> str:
        return self.location.short_name

    @property
    def is_creatable(self) -> bool:
        return self.create and self.location.form == "name"

    def prefixed(self, prefix: str) -> Self:
        return super().prefixed(prefix) if self.location.form == "name" else self

    def check_name(self) -> None:
        """Raise ``ConfigError`` for a name that AWS cannot have.

        Not done on construction: until it is renamed, a name only has to mean something to the
        app.
        """
        is_name = limits.is_topic_name if self.is_topic else limits.is_queue_name
        if not is_name(self.location.short_name):
            forms, longest = ("an ARN", 256) if self.is_topic else ("a URL, an ARN", 80)
            raise ConfigError(
                f"{type(self).__name__}({self.name!r}): give {forms} or a name of up to {longest} "
                'letters, digits, "-" and "_", ending in ".fifo" for FIFO'
            )


@dataclass(frozen=True)
class SnsTopic(AwsAddress):
    """An SNS topic, by name or ARN. With ``create``, it is made at start-up if it is missing."""

    service: ClassVar[str] = "sns"

    @property
    def is_topic(self) -> bool:
        return True

    @property
    def trace_names(self) -> TraceNames:
        return TraceNames("aws.sns", is_on_broker_host=False)

    def channel_bindings(self, dead_letter: Address | None) -> dict[str, Any]:
        return bindings.of_topic(self)

    def check_source(self, batch: int) -> None:
        raise ConfigError(
            f"a handler cannot read the SNS topic {self.name!r} directly; read a queue that is "
            f'subscribed to it: SqsQueue("NAME", create=True, topics=[SnsTopic({self.name!r})])'
        )


@dataclass(frozen=True)
class SqsQueue(AwsAddress):
    """An SQS queue, by name, URL or ARN.

    ``wait`` is the length of a long poll, and ``visibility`` that of a lease (by default the
    queue's own). ``prefetch`` is how many messages may be taken ahead of the handlers, and
    ``batch_wait`` how long a batch may take to fill. ``create`` makes what is missing at
    start-up, and subscribes the queue to ``topics`` with the SNS filter policy ``filter``.
    """

    service: ClassVar[str] = "sqs"

    _: KW_ONLY
    wait: float = limits.MAX_WAIT
    visibility: float | None = None
    prefetch: int | None = None
    batch_wait: float = 0.01
    topics: tuple[SnsTopic, ...] = field(default=(), hash=False)
    filter: Mapping[str, Any] | None = field(default=None, hash=False)

    if TYPE_CHECKING:
        # The arguments are wider than the fields, which hold them normalised.
        def __init__(
            self,
            name: str,
            *,
            wait: Duration = ...,
            visibility: Duration | None = ...,
            prefetch: int | None = ...,
            batch_wait: Duration = ...,
            create: bool = ...,
            topics: Sequence[SnsTopic] = ...,
            filter: Mapping[str, Any] | None = ...,
            broker: str | None = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            vars(self).update(self._normalised())
        except ConfigError as error:
            raise ConfigError(f"SqsQueue({self.name!r}): {error}") from None

    @property
    def subscribed_topics(self) -> tuple[SnsTopic, ...]:
        return self.topics

    @property
    def trace_names(self) -> TraceNames:
        return TraceNames("aws.sqs", "aws_sqs")

    def channel_bindings(self, dead_letter: Address | None) -> dict[str, Any]:
        return bindings.of_queue(self, dead_letter)

    def operation_bindings(self, channel: Address) -> dict[str, Any]:
        if channel.is_topic:
            return bindings.of_subscription(self, channel, self.filter)
        return bindings.of_polling(self, self.wait, self.visibility)

    def existing(self) -> Self:
        return replace(self, create=False, topics=(), filter=None)

    def for_one_pass(self, window: int, lease: int) -> Self:
        return type(self)(self.name, wait=1, visibility=lease, prefetch=0)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        topics = tuple(topic.renamed(rename) for topic in self.topics)
        return replace(self, name=rename(self.name), topics=topics)

    def _normalised(self) -> dict[str, object]:
        options: dict[str, object] = {
            "wait": _whole_seconds("wait", self.wait, 0, limits.MAX_WAIT),
            "batch_wait": seconds("batch_wait", self.batch_wait),
            "topics": _topics(self.topics),
        }
        if self.visibility is not None:
            longest = limits.MAX_VISIBILITY
            options["visibility"] = _whole_seconds("visibility", self.visibility, 1, longest)
        if self.prefetch is not None:
            count("prefetch", self.prefetch, least=0)
        if self.filter is not None:
            options["filter"] = _filter_policy(self.filter)
            if not self.topics:
                raise ConfigError("filter selects among a topic's messages; give topics too")
        if self.topics and not self.create:
            raise ConfigError(
                "topics subscribes the queue at start-up, which needs create=True; "
                "for a queue that is already subscribed, leave topics out"
            )
        return options


def _whole_seconds(option: str, value: object, least: int, most: int) -> int:
    number = seconds(option, value)
    if not least <= number <= most or number != int(number):
        raise ConfigError(f"{option}={value!r} must be whole seconds, from {least} to {most}")
    return int(number)


def _topics(topics: object) -> tuple[SnsTopic, ...]:
    if not isinstance(topics, list | tuple) or not all(isinstance(t, SnsTopic) for t in topics):
        raise ConfigError(f"topics={topics!r} must be a list of SnsTopic")
    return tuple(topics)


def _filter_policy(policy: object) -> object:
    """A copy, so that the descriptor does not change when the caller's dict does."""
    if not isinstance(policy, Mapping) or not policy:
        raise ConfigError(f'filter={policy!r} must be a filter policy, such as {{"kind": ["a"]}}')
    try:
        return json.loads(json.dumps(dict(policy), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"filter cannot be written as JSON: {error}") from None
