"""The broker's ends of links: `Inlet` takes from a publisher, `Outlet` feeds a consumer."""

from collections.abc import Callable
from itertools import count

from proton import Condition, Delivery, Link, Terminus

from twisted_stream.amqp.native import owned
from twisted_stream.embedded.amqp.attach import Attach
from twisted_stream.embedded.amqp.broker import (
    Broker,
    Kind,
    Refusal,
    Subscription,
    SubscriptionName,
)
from twisted_stream.embedded.amqp.queues import Entry, Queue
from twisted_stream.embedded.amqp.sections import expires
from twisted_stream.embedded.amqp.selector import Selector, SelectorError

_PUBLISHER_CREDIT = 1000
_OUTCOMES = (Delivery.ACCEPTED, Delivery.REJECTED, Delivery.RELEASED, Delivery.MODIFIED)


class DropConnection(Exception):
    """An injected fault asks for the connection to be dropped."""


def _permitted_address(attach: Attach, broker: Broker) -> str:
    if not attach.address:
        raise Refusal(
            "amqp:not-implemented",
            f"the link {attach.name!r} needs an address: the embedded broker has no anonymous "
            "relay, dynamic targets or transactions",
        )
    if condition := broker.faults.refusals.get(attach.address):
        raise Refusal(condition, f"the broker was told to refuse {attach.address!r}")
    return attach.address


def _selector(attach: Attach) -> Selector | None:
    for described in attach.selector_filter().values():
        if not isinstance(described.value, str):
            raise Refusal("amqp:invalid-field", "a selector must be a string")
        try:
            return Selector(described.value) if described.value.strip() else None
        except SelectorError as error:
            raise Refusal("amqp:invalid-field", str(error)) from None
    return None


class Inlet:
    """Takes a client's publishes."""

    def __init__(self, link: Link, attach: Attach, broker: Broker) -> None:
        self._link = link
        self._broker = broker
        self._address = _permitted_address(attach, broker)
        self._topic = "topic" in attach.capabilities and "::" not in self._address
        if not (self._topic or broker.subscription_at(self._address)):
            broker.queue(self._address)
        self.adjust_credit()

    def adjust_credit(self) -> None:
        credit = self._link.credit
        if self._address in self._broker.faults.without_credit:
            self._link.flow(-credit)
        elif credit <= _PUBLISHER_CREDIT // 2:
            self._link.flow(_PUBLISHER_CREDIT - credit)

    def on_delivery(self, delivery: Delivery) -> None:
        if not delivery.readable or (delivery.partial and not delivery.aborted):
            return
        if not delivery.aborted:
            try:
                self._store(bytes(self._link.recv(delivery.pending) or b""))
            except Refusal as refusal:
                delivery.local.condition = Condition(refusal.condition, refusal.description)
                delivery.update(Delivery.REJECTED)
            else:
                delivery.update(Delivery.ACCEPTED)
        delivery.settle()
        self.adjust_credit()

    def _store(self, encoded: bytes) -> None:
        if self._broker.faults.publishes.fires(self._address):
            raise Refusal("amqp:internal-error", "the broker was told to fail this publish")
        self._broker.publish(self._address, encoded, self._topic)


class Outlet:
    """Deals a queue's messages to a client, and applies its outcomes."""

    def __init__(
        self, link: Link, attach: Attach, broker: Broker, flush: Callable[[], None]
    ) -> None:
        self._link = link
        self._broker = broker
        self._flush = flush
        self._presettled = link.remote_snd_settle_mode == Link.SND_SETTLED
        self._temporary = attach.dynamic
        self._tags = count()
        self._unsettled: dict[Delivery, Entry] = {}
        self._taken_back: set[Delivery] = set()
        selector = _selector(attach)
        self._subscription = self._subscribe(attach, selector)
        self.queue: Queue
        if self._subscription:
            # A subscription selects as messages are published, so it stores no others.
            self.queue, selector = self._subscription.queue, None
        elif self._temporary:
            self.queue = broker.temporary_queue()
        else:
            self.queue = broker.queue(_permitted_address(attach, broker))
        self.queue.attach(self, selector)
        link.source.type = Terminus.SOURCE
        link.source.address = self.queue.address
        # The answer names only the filters in force.
        link.source.filter.clear()
        if in_force := attach.selector_filter():
            link.source.filter.put_dict(in_force)

    def _subscribe(self, attach: Attach, selector: Selector | None) -> Subscription | None:
        name = attach.name.partition("|")[0]
        container = self._link.connection.remote_container
        if self._link.remote_source.type == Terminus.UNSPECIFIED:
            # JMS unsubscribes by attaching with no source, and then closing.
            for scope in (container, None):
                if old := self._broker.named.get(SubscriptionName(name, scope, durable=True)):
                    return self._broker.subscribe(
                        old.queue.address, old.name, old.selector, old.shared
                    )
            raise Refusal("amqp:not-found", f"there is no durable subscription {name!r}")
        if attach.dynamic or "topic" not in attach.capabilities:
            return None
        shared, durable = "shared" in attach.capabilities, attach.durability != "none"
        scope = None if "global" in attach.capabilities else container
        key = SubscriptionName(name, scope, durable) if shared or durable else None
        topic = _permitted_address(attach, self._broker)
        return self._broker.subscribe(topic, key, selector, shared)

    def has_credit(self) -> bool:
        return bool(self._link.credit > 0) and not self._taken_back

    def take_back(self) -> None:
        for delivery, entry in self._unsettled.items():
            delivery.update(Delivery.RELEASED)
            self._taken_back.add(delivery)
            self.queue.give_back(entry, failed=False)
        self._unsettled.clear()
        self._broker.changed(self.queue)
        self._broker.after_dispatch(self._flush)

    def deliver(self, entry: Entry) -> None:
        delivery = self._link.delivery(str(next(self._tags)))
        self._link.stream(entry.encoded)
        self._link.advance()
        if self._presettled:
            delivery.settle()
            self.queue.remove(entry)
        else:
            self._unsettled[owned(delivery)] = entry
        self._broker.after_dispatch(self._flush)

    def finish_drain(self) -> None:
        if not self._link.queued and self._link.drained():
            self._broker.after_dispatch(self._flush)

    def on_delivery(self, delivery: Delivery) -> None:
        state = delivery.remote_state
        if delivery in self._taken_back and state == Delivery.ACCEPTED:
            self._taken_back.remove(delivery)
            self._broker.changed(self.queue)
            delivery.settle()
        if delivery not in self._unsettled or not (state in _OUTCOMES or delivery.settled):
            return
        if self._broker.faults.settlements.fires(self.queue.address):
            raise DropConnection
        entry = self._unsettled.pop(delivery)
        if state == Delivery.REJECTED:
            kind: Kind = "topic" if self._subscription else "queue"
            self._broker.rejected[self.queue.address].append((kind, entry.encoded))
        if state in (Delivery.ACCEPTED, Delivery.REJECTED):
            self.queue.remove(entry)
        elif (
            state == Delivery.MODIFIED and delivery.remote.undeliverable and expires(entry.encoded)
        ):
            # This broker keeps no time for messages, and takes the consumer's word.
            self.queue.remove(entry)
        else:
            failed = state == Delivery.MODIFIED and delivery.remote.failed
            self.queue.give_back(entry, failed=failed)
            self._broker.changed(self.queue)
        delivery.settle()

    def stop(self, *, closing: bool, lost: bool) -> None:
        self.queue.detach(self)
        for entry in self._unsettled.values():
            self.queue.give_back(entry, failed=lost)
        self._unsettled.clear()
        self._broker.changed(self.queue)
        if self._temporary:
            self._broker.delete(self.queue)
        elif self._subscription and not self.queue.consumers:
            name = self._subscription.name
            if closing or not (name and name.durable):
                self._broker.unsubscribe(self._subscription)
