"""Routing: queues, topics and their subscriptions, and messages that wait for their time."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Literal

from twisted.internet.interfaces import IReactorTime

from twisted_stream.amqp.dialects.artemis_survey import is_wild
from twisted_stream.embedded.amqp.faults import Faults
from twisted_stream.embedded.amqp.queues import Entry, Queue, selects
from twisted_stream.embedded.amqp.sections import application_properties, delivery_time
from twisted_stream.embedded.amqp.selector import Selector
from twisted_stream.plumbing.waiting import Timer

_TEMPORARY = "$temporary."
_REJECTED_KEPT = 1000
_IDS_KEPT = 20_000  # Artemis's id-cache-size
_LONGEST_SLEEP = 24 * 3600  # epoll refuses a timeout of 25 days
_ROUNDING = 1e-6  # a timer set for ``due - now`` can fire a hair short of ``due``

Kind = Literal["queue", "topic"]


class Refusal(Exception):
    """An attach or a transfer is refused, with an AMQP error condition."""

    def __init__(self, condition: str, description: str) -> None:
        super().__init__(condition, description)
        self.condition = condition
        self.description = description


@dataclass(frozen=True)
class SubscriptionName:
    name: str
    container: str | None  # None where the name is global
    durable: bool


@dataclass
class Subscription:
    """A queue that a topic feeds."""

    queue: Queue
    name: SubscriptionName | None
    selector: Selector | None
    shared: bool


def _matches(pattern: str, topic: str) -> bool:
    """Word by word, as RabbitMQ and Artemis do: ``*`` is one word, ``#`` any number of them."""
    words = topic.split(".")
    reached = {0}
    for part in pattern.split("."):
        if part == "#":
            reached = set(range(min(reached, default=len(words) + 1), len(words) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(words) and part in ("*", words[at])}
    return len(words) in reached


class Broker:
    """Changes only mark work; `dispatch` does it, once a whole read has been applied."""

    def __init__(self, clock: IReactorTime, record: bool) -> None:
        self.clock = clock
        self.record = record
        self.faults = Faults()
        self.published: defaultdict[str, list[tuple[Kind, bytes]]] = defaultdict(list)
        self.rejected: defaultdict[str, deque[tuple[Kind, bytes]]] = defaultdict(
            lambda: deque(maxlen=None if record else _REJECTED_KEPT)
        )
        self.named: dict[SubscriptionName, Subscription] = {}
        self._queues: dict[str, Queue] = {}
        self._topics: dict[str, dict[Queue, Subscription]] = {}
        self._patterns: dict[str, None] = {}
        self._seen_ids: defaultdict[str, OrderedDict[object, None]] = defaultdict(OrderedDict)
        self._members: dict[str, deque[Queue]] = {}
        """The queues that were named ``ADDRESS::QUEUE``. Nothing tells their routing type."""
        self._counter = count(1)
        self._delayed: list[tuple[float, int, Queue, Entry]] = []
        self._timer = Timer(clock, self._ripen)
        self._changed: dict[Queue, None] = {}
        self._flushes: dict[Callable[[], None], None] = {}

    def queue(self, address: str) -> Queue:
        """The queue that a receiver gets, which is made if it is missing."""
        if found := self._find(address):
            return found
        home, _, name = address.partition("::")
        if address.startswith(_TEMPORARY):
            raise Refusal("amqp:not-found", f"the temporary queue {address!r} is gone")
        if is_wild(home):
            raise Refusal("amqp:not-implemented", f"{address!r}: a wildcard queue is not modelled")
        if name and name in self._queues:
            raise Refusal("amqp:not-found", f"the queue {name!r} is not on the address {home!r}")
        if name in ("", home):
            queue = self._queues[home] = Queue(home, self.faults)
        else:
            queue = self._queues[name] = Queue(address, self.faults)
            self._members.setdefault(home, deque()).append(queue)
        return queue

    def _find(self, address: str) -> Queue | None:
        home, _, name = address.partition("::")
        if not name:
            return self._queues.get(home) or next(iter(self._members.get(home, ())), None)
        if subscription := self.subscription_at(address):
            return subscription.queue
        queue = self._queues.get(name)
        return queue if queue and queue.address.partition("::")[0] == home else None

    def temporary_queue(self) -> Queue:
        address = f"{_TEMPORARY}{next(self._counter)}"
        self._queues[address] = Queue(address, self.faults)
        return self._queues[address]

    def delete(self, queue: Queue) -> None:
        del self._queues[queue.address]

    def queues_at(self, address: str, kind: Kind | None = None) -> list[Queue]:
        """The queue of that name, and the queues of the subscriptions to a topic of that name."""
        own = [found] if kind != "topic" and (found := self._find(address)) else []
        return own if kind == "queue" else [*own, *self._topics.get(address, ())]

    def subscribe(
        self, topic: str, name: SubscriptionName | None, selector: Selector | None, shared: bool
    ) -> Subscription:
        """Join a subscription or start one. As in JMS, new terms replace an idle one."""
        if name and (old := self.named.get(name)):
            terms = (topic, selector and selector.text, shared)
            same = terms == (old.queue.address, old.selector and old.selector.text, old.shared)
            if old.queue.consumers and not (same and shared):
                why = "it is not shared" if same else "its topic, selector or sharing differs"
                raise Refusal(
                    "amqp:resource-locked", f"the subscription {name.name!r} is in use, and {why}"
                )
            if same:
                return old
            self.unsubscribe(old)
        subscription = Subscription(Queue(topic, self.faults), name, selector, shared)
        self._topics.setdefault(topic, {})[subscription.queue] = subscription
        if is_wild(topic):
            self._patterns[topic] = None
        if name:
            self.named[name] = subscription
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        del self._topics[subscription.queue.address][subscription.queue]
        if subscription.name:
            del self.named[subscription.name]

    def subscription_at(self, address: str) -> Subscription | None:
        """The durable subscription that ``TOPIC::NAME:global`` names, as on Artemis."""
        topic, _, queue = address.partition("::")
        if not queue.endswith(":global"):
            return None
        found = self.named.get(SubscriptionName(queue.removesuffix(":global"), None, durable=True))
        return found if found and found.queue.address == topic else None

    def publish(self, address: str, encoded: bytes, topic: bool) -> None:
        if b"_AMQ_DUPL_ID" in encoded and self._is_duplicate(address, encoded):
            return
        if topic:
            names = [address, *(each for each in self._patterns if _matches(each, address))]
            subscriptions = [
                s for n in dict.fromkeys(names) for s in self._topics.get(n, {}).values()
            ]
            queues = [each.queue for each in subscriptions if selects(each.selector, encoded)]
            queues += self._members.get(address, ())
        elif own := self.subscription_at(address):
            queues = [own.queue] if selects(own.selector, encoded) else []
        else:
            queues = [self.queue(address)]
            if members := self._members.get(address):
                members.rotate(-1)
        if self.record:
            self.published[address].append(("topic" if topic else "queue", encoded))
        due = delivery_time(encoded)
        for queue in queues:
            entry = queue.hold(encoded)
            if due is None or due <= self.clock.seconds():
                queue.enqueue(entry)
                self.changed(queue)
            else:
                heappush(self._delayed, (due, next(self._counter), queue, entry))
                if self._delayed[0][3] is entry:
                    self._set_timer()

    def changed(self, queue: Queue) -> None:
        self._changed[queue] = None

    def after_dispatch(self, flush: Callable[[], None]) -> None:
        self._flushes[flush] = None

    def dispatch(self) -> None:
        changed, self._changed = self._changed, {}
        for queue in changed:
            queue.dispatch()
        flushes, self._flushes = self._flushes, {}
        for flush in flushes:
            flush()

    def cancel_delays(self) -> None:
        self._delayed.clear()
        self._timer.cancel()

    def _is_duplicate(self, address: str, encoded: bytes) -> bool:
        given = application_properties(encoded).get("_AMQ_DUPL_ID")
        if not isinstance(given, str | memoryview):
            return False
        seen, known = self._seen_ids[address], given if isinstance(given, str) else bytes(given)
        if known in seen:
            return True
        seen[known] = None
        if len(seen) > _IDS_KEPT:
            seen.popitem(last=False)
        return False

    def _set_timer(self) -> None:
        if self._delayed:
            wait = self._delayed[0][0] - self.clock.seconds()
            self._timer.reset(min(max(0, wait), _LONGEST_SLEEP))

    def _ripen(self) -> None:
        now = self.clock.seconds() + _ROUNDING
        while self._delayed and self._delayed[0][0] <= now:
            _, _, queue, entry = heappop(self._delayed)
            queue.enqueue(entry)
            self.changed(queue)
        self._set_timer()
        self.dispatch()
