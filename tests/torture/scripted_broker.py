"""A broker that acts only when told to, and notes every breach of its contract."""

from collections import Counter
from dataclasses import dataclass, field

from twisted.application.service import Service
from twisted.internet.defer import succeed
from twisted.internet.task import deferLater
from zope.interface import implementer

from twisted_stream import IBroker
from twisted_stream.interfaces import Address, Capabilities, Delivery

SOURCE = "jobs"
AHEAD = 3
"""How many deliveries it offers beyond the consumer's capacity."""
DRAIN_TIME = 1


class Queue(Address):
    kind = "scripted"


STYLES = {
    "quorum": {"rejects": True, "copy_target": Queue(SOURCE)},
    "classic": {"rejects": True, "copy_target": Queue(SOURCE)},
    "artemis": {"rejects": True, "counts_retries": True, "copy_target": Queue(SOURCE)},
    "routeless": {"rejects": True},
    "standard": {"delays": True, "copy_target": Queue(SOURCE)},
    "fifo": {"delays": True, "ordered": True},
}


@dataclass(eq=False)
class Stored:
    number: int
    key: str
    body: bytes
    headers: dict = field(default_factory=dict)
    deliveries: int = 0
    holder: "ScriptedDelivery | None" = None


@dataclass(eq=False)
class ScriptedDelivery(Delivery):
    broker: "ScriptedBroker" = field(repr=False)
    stored: Stored = field(repr=False)
    number: int
    count: int
    settled_by: str | None = None
    copied: bool = False

    def __post_init__(self):
        self.body = self.stored.body
        self._headers = {"partition-key": self.stored.key, **self.stored.headers}

    def returns(self):
        return self.count - 1

    def is_worn(self):
        return self.broker.style == "classic" and self.count > 1

    def accept(self):
        self.broker.settle(self, "accept")

    def reject(self):
        self.broker.settle(self, "reject")

    def retry(self, delay):
        self.broker.settle(self, "retry")

    def release(self):
        self.broker.settle(self, "release")


@implementer(IBroker)
class ScriptedBroker(Service):
    """Its own subscription and sender too. Credit grows only in ``refill``, so a stall shows."""

    kind = "scripted"

    def __init__(self, style, may_remove):
        self.style = style
        self.counters = Counter()
        self.queue_contents = []
        self.sends = []
        self.breaches = []
        self.credit = 0
        self.closed = False
        self._may_remove = may_remove
        self._taking = False
        self._draining = None

    @property
    def held(self):
        return [each.holder for each in self.queue_contents if each.holder]

    def offer(self, most):
        offered, locked = [], set()
        for stored in self.queue_contents:
            if stored.holder and self.style == "fifo":
                locked.add(stored.key)
            elif not stored.holder and stored.key not in locked:
                offered.append(stored)
        del offered[min(most, self.credit) :]
        self.credit -= len(offered)
        for stored in offered:
            stored.deliveries += 1
            stored.holder = ScriptedDelivery(self, stored, stored.number, stored.deliveries)
        if offered:
            self.consumer.deliver([stored.holder for stored in offered])

    def lose(self, deliveries):
        for delivery in deliveries:
            delivery.lost = True
            delivery.stored.holder = None
        self.consumer.lose(deliveries)

    def finish_send(self, message, error=None):
        self.sends.remove(message)
        origin = message.origin
        if origin is not None and error is None:
            origin.copied = True
            if "x-ruststream-retry-count" in message.headers:
                copy = Stored(origin.number, origin.key, origin.body, message.headers)
                self.queue_contents.append(copy)
        message.finish(error)

    def settle(self, delivery, how):
        if delivery.settled_by:
            self.breaches.append(f"{delivery} was settled again, by {how}")
            return
        delivery.settled_by = how
        removes = how in ("accept", "reject")
        if removes and not (delivery.copied or self._may_remove(delivery, how)):
            self.breaches.append(f"{delivery} was removed without cause")
        if not (delivery.lost or self.closed):
            delivery.stored.holder = None
            if removes:
                self.queue_contents.remove(delivery.stored)
        if delivery.on_settled:
            delivery.on_settled()

    def bind(self, reactor, random):
        self.reactor = reactor

    def ready(self):
        return succeed(None)

    prepare = ready

    def problem(self):
        return None

    def describe(self):
        return {"host": "memory", "protocol": "scripted"}

    def queue(self, name):
        return Queue(name)

    def subscribe(self, source, consumer):
        self.consumer = consumer
        return self

    def open(self):
        return succeed(Capabilities(batch_wait=0.5, **STYLES[self.style]))

    def resume(self):
        self._taking = True
        self.refill()

    def refill(self):
        if self._taking and (demand := self.consumer.demand()):
            self.credit = max(
                self.credit, min(self.consumer.capacity + AHEAD, demand[2]) - demand[0]
            )

    def drain(self):
        self._taking = False
        self._draining = deferLater(self.reactor, DRAIN_TIME)
        return self._draining.addBoth(lambda _: setattr(self, "credit", 0))

    def close(self, time_left=0):
        self.closed, self._taking, self.credit = True, False, 0
        if self._draining:
            self._draining.cancel()
        return succeed(None)

    def sender(self, destination):
        return self

    def send(self, message):
        self.sends.append(message)

    def withdraw(self, message):
        self.sends.remove(message)
