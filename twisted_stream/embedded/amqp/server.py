"""The broker as a protocol factory, and what a test can see of it."""

from collections.abc import Iterable
from typing import Literal

from twisted.internet.interfaces import IAddress, IReactorTime
from twisted.internet.protocol import Factory

from twisted_stream.embedded.amqp.attach import Attach
from twisted_stream.embedded.amqp.broker import Broker, Kind, Refusal
from twisted_stream.embedded.amqp.connection import AmqpConnection
from twisted_stream.embedded.amqp.controls import FaultControls


class AmqpServer(Factory, FaultControls):
    """An in-memory AMQP 1.0 broker that addresses queues and topics as Artemis does.

    It lets in any credentials: serve it through a `MemoryEndpoint` or on a loopback port.
    With `record`, it keeps every message and attach for `published`, `rejected` and `attaches`.
    A look at a name covers all that is called so, unless `kind` picks one.
    """

    noisy = False

    def __init__(self, clock: IReactorTime, record: bool = False) -> None:
        self._broker = Broker(clock, record)
        self._attaches: list[Attach] = []
        self._connections = {}

    def buildProtocol(self, addr: IAddress | None) -> AmqpConnection:
        return AmqpConnection(self._broker, self._attaches, self._connections)

    def put(self, name: str, encoded: bytes, topic: bool = False) -> None:
        """Publish an encoded message to a queue or a topic, as a client would."""
        try:
            self._broker.publish(name, bytes(encoded), topic)
        except Refusal as refusal:
            raise LookupError(refusal.description) from None
        self._broker.dispatch()

    def queued(self, name: str, kind: Kind | Literal["subscription"] | None = None) -> list[bytes]:
        """What is waiting, delayed or unsettled, in order of arrival.

        `name` is a queue, a named subscription, or a topic: each of its subscriptions in turn.
        """
        queues = [] if kind == "subscription" else self._broker.queues_at(name, kind)
        if kind in (None, "subscription"):
            queues += [each.queue for key, each in self._broker.named.items() if key.name == name]
        return [encoded for queue in dict.fromkeys(queues) for encoded in queue.contents()]

    def rejected(self, name: str, kind: Kind | None = None) -> list[bytes]:
        """What the consumers of a queue or a topic rejected: the last 1,000 without `record`."""
        return _of_kind(kind, self._broker.rejected.get(name, ()))

    def published(self, name: str, kind: Kind | None = None) -> list[bytes]:
        """Everything accepted for a queue or a topic, in order."""
        self._require_record("published")
        return _of_kind(kind, self._broker.published.get(name, ()))

    @property
    def attaches(self) -> list[Attach]:
        """Every attach that a client sent, refused ones too, in order."""
        self._require_record("attaches")
        return list(self._attaches)

    def close(self) -> None:
        """Drop any open connections and cancel the delivery of delayed messages."""
        for connection in list(self._connections):
            connection.abort()
        self._broker.cancel_delays()

    def _require_record(self, what: str) -> None:
        if not self._broker.record:
            raise RuntimeError(f"AmqpServer.{what} is not kept; pass record=True to keep it")


def _of_kind(wanted: Kind | None, records: Iterable[tuple[Kind, bytes]]) -> list[bytes]:
    return [encoded for kind, encoded in records if wanted in (None, kind)]
