"""The kind "amqp". Proton is imported only once a broker is built."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta
from twisted.internet.defer import Deferred

from twisted_stream.errors import ConfigError
from twisted_stream.headers import DELAY_QUEUES
from twisted_stream.interfaces import (
    Address,
    BrokerKind,
    BrokerTable,
    Capabilities,
    IBroker,
    LocalServer,
    StandIn,
)
from twisted_stream.interfaces.config import File, Flag, Seconds, Text, Whole
from twisted_stream.message import Message
from twisted_stream.plumbing.files import read_text

Urls = Annotated[str | list[str], Meta(description="a URL or a list of URLs")]


class AmqpTable(BrokerTable, frozen=True, kw_only=True):
    """The arguments of ``AmqpBroker``, as a config file gives them."""

    shown = ("embedded", "username", "virtual_host", "mechanism", "heartbeat", "dialect")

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
    container_id: Text | None = None

    def __post_init__(self) -> None:
        if self.url is None and not self.embedded:
            raise ConfigError('give url = "amqp://host:5672", or embedded = true')
        if self.password is not None and self.password_file is not None:
            raise ConfigError("give password or password_file, not both")

    @property
    def is_embedded(self) -> bool:
        return self.embedded

    def build(self) -> IBroker:
        options = self.given()
        if options.pop("embedded"):
            from twisted_stream.embedded import EmbeddedAmqpBroker

            return EmbeddedAmqpBroker()
        from twisted_stream.amqp import AmqpBroker

        if path := options.pop("password_file", None):
            try:
                options["password"] = read_text(path).rstrip("\r\n")
            except ConfigError as error:
                raise ConfigError(f"password_file {path}: {error}") from None
        return AmqpBroker(**options)


class _LocalAmqp(LocalServer):
    name = scheme = "amqp"
    title = "AMQP 1.0"
    port = 5672

    def build(self, reactor: Any, options: object, table: object) -> tuple[Any, dict[str, str]]:
        from twisted_stream.embedded.amqp import AmqpServer

        return AmqpServer(reactor), {}


class AmqpKind(BrokerKind):
    """AMQP 1.0 brokers."""

    table = AmqpTable
    source_keys: ClassVar[Mapping[str, Any]] = {
        "credit": Whole,
        "delivery_limit": Whole,
        "batch_wait": Seconds,
        "create": Flag,
        "selector": Text,
    }
    local_server = _LocalAmqp()
    has_exact_backlog = True

    def stand_in(self, clock: Any) -> StandIn:
        from twisted_stream.kinds.amqp_stand_in import AmqpStandIn

        return AmqpStandIn(clock)

    def address(self, broker: Any, name: str, topic: bool) -> Address:
        from twisted_stream.amqp import AmqpAddress

        return AmqpAddress.topic(name) if topic else AmqpAddress.queue(name)

    def check_topic(self, broker: Any, topic: Any) -> Deferred[None]:
        checked: Deferred[None] = broker.check_topic(topic)
        return checked

    def capabilities_once_created(self, source: Any) -> Capabilities:
        from twisted_stream.amqp import Settle

        at_most_once = source.settle is Settle.AT_MOST_ONCE
        dead = source if (source.create or source.subscription) and not at_most_once else None
        return Capabilities(
            batch_wait=0, rejects=True, at_most_once=at_most_once, redrive_target=dead
        )

    def death_of(self, message: Message) -> tuple[Any, Any] | None:
        annotations = message.metadata.get("annotations", {})
        for death in ("x-last-death", "x-first-death"):
            source = annotations.get(f"{death}-queue")
            # To RabbitMQ, the end of a delay is a death too.
            if source and not str(source).startswith(DELAY_QUEUES):
                return source, annotations.get(f"{death}-reason")
        # Artemis notes it among the properties of what came by CORE or OpenWire.
        controls = message.metadata.get("controls", {})
        for noted, form in ((annotations, _annotation), (controls, _property)):
            address, queue = noted.get(form("ORIG-ADDRESS")), noted.get(form("ORIG-QUEUE"))
            if address and queue:
                reason = "expired" if noted.get(form("ACTUAL-EXPIRY")) else None
                # The address is as the sender gave it, which may be with the queue.
                return f"{str(address).partition('::')[0]}::{queue}", reason
        return None


def _annotation(name: str) -> str:
    return f"x-opt-{name}"


def _property(name: str) -> str:
    return f"_AMQ_{name.replace('-', '_')}"
