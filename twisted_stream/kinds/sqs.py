"""The kind "sqs". The AWS client is imported only once a broker is built."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar
from urllib.parse import urlsplit

from msgspec import Meta
from twisted.internet.defer import Deferred

from twisted_stream.interfaces import (
    Address,
    BrokerKind,
    BrokerTable,
    Capabilities,
    IBroker,
    LocalServer,
    StandIn,
)
from twisted_stream.interfaces.config import File, Flag, Name, Seconds, Whole
from twisted_stream.message import Message
from twisted_stream.plumbing.arguments import some_text

LOCAL_REGION = "us-east-1"

Buckets = Annotated[str | tuple[str, ...], Meta(description="a bucket's name, or a list of them")]


class SqsTable(BrokerTable, frozen=True, kw_only=True):
    """The arguments of ``SqsBroker``, as a config file gives them."""

    shown = ("embedded", "region", "profile", "payload_bucket")

    embedded: Flag = False
    region: Name | None = None
    endpoint_url: Name | None = None
    profile: Name | None = None
    access_key_id: Name | None = None
    secret_access_key: Name | None = None
    session_token: Name | None = None
    ca_file: File | None = None
    payload_bucket: Buckets | None = None

    @property
    def is_embedded(self) -> bool:
        return self.embedded

    def build(self) -> IBroker:
        options = self.given()
        if options.pop("embedded"):
            from twisted_stream.embedded import EmbeddedSqsBroker

            return EmbeddedSqsBroker(
                region=self.region or LOCAL_REGION, payload_bucket=self.payload_bucket
            )
        from twisted_stream.aws import SqsBroker

        return SqsBroker(**options)


class _LocalAws(LocalServer):
    name = "aws"
    title = "SQS and SNS"
    scheme = "http"
    port = 4566

    def add_options(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--region",
            type=some_text,
            help=f"the AWS region (default: the config's, or {LOCAL_REGION})",
        )
        add(
            "--no-auto-create",
            action="store_true",
            help="SQS queues and SNS topics must be created",
        )

    def build(self, reactor: Any, options: Namespace, table: Any) -> tuple[Any, dict[str, str]]:
        from twisted_stream.embedded.aws import Account

        region = options.region or (table and table.region) or LOCAL_REGION
        account = Account(reactor, region, auto_create=not options.no_auto_create)
        return account.site(), {"region": region}


class SqsKind(BrokerKind):
    """Amazon SQS and SNS."""

    table = SqsTable
    source_keys: ClassVar[Mapping[str, Any]] = {
        "prefetch": Whole,
        "visibility": Seconds,
        "wait": Seconds,
        "batch_wait": Seconds,
        "create": Flag,
    }
    local_server = _LocalAws()
    has_urls = times_arrivals = True

    def stand_in(self, clock: Any) -> StandIn:
        from twisted_stream.kinds.sqs_stand_in import SqsStandIn

        return SqsStandIn(clock)

    def address(self, broker: Any, name: str, topic: bool) -> Address:
        from twisted_stream.aws import SnsTopic, SqsQueue

        return SnsTopic(name) if topic or SnsTopic(name).location.form == "arn" else SqsQueue(name)

    def identify(self, broker: Any, queue: Any) -> Deferred[str]:
        # Only the path of its URL tells which account a queue is in.
        found: Deferred[str] = broker.directory.queue_url(queue)
        return found.addCallback(lambda url: urlsplit(url).path)

    def capabilities_once_created(self, source: Any) -> Capabilities:
        return Capabilities(batch_wait=0, ordered=source.fifo, redrive_target=source)

    def death_of(self, message: Message) -> tuple[Any, Any] | None:
        source = message.metadata.get("DeadLetterQueueSourceArn")
        return (source, "moved by the queue's redrive policy") if source else None
