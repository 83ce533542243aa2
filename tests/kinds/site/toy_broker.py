"""A kind of broker as another package would add it: queues in a SQLite file, polled.

It is a toy: what a killed process holds is never handed back, and nothing is ever purged.
"""

import sqlite3
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from uuid import uuid4

from msgspec import msgpack
from twisted.application.service import Service
from twisted.internet.defer import execute, succeed
from twisted.internet.task import LoopingCall
from zope.interface import implementer

from twisted_stream import interfaces as kit
from twisted_stream.headers import CONTENT_TYPE, MESSAGE_ID, PARTITION_KEY


@dataclass(frozen=True, kw_only=True)
class ToyQueue(kit.Address):
    kind = "toy"
    hold: int = 10


class Store:
    """The server. A message's holder is NULL while it waits, and "gone" once it is settled."""

    def __init__(self, path, poll=0.02, auto_create=False):
        self.poll, self.auto_create, self.watchers = poll, auto_create, []
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.executescript(
            "pragma synchronous = off; create table if not exists queues (name primary key);"
            "create table if not exists messages (queue, body, headers, sent, due, returns, holder)"
        )

    def run(self, sql, *values):
        return self.db.execute(sql, values).fetchall()

    def find(self, queue):
        if queue.create or self.auto_create:
            self.run("insert or ignore into queues values (?)", queue.name)
        if not self.run("select 1 from queues where name = ?", queue.name):
            raise kit.NotFound(f'the queue "{queue.name}" does not exist')

    def change(self, sql, *values):
        self.run(sql, *values)
        for wake in self.watchers:
            wake()

    def messages(self, queue, settled_too=False):
        sql = "select body, headers from messages where queue = ? and (? or holder is not 'gone')"
        rows = self.run(sql, queue.name, settled_too)
        return [kit.Message(body, msgpack.decode(headers)) for body, headers in rows]


class ToyDelivery(kit.Delivery):
    def __init__(self, broker, row, body, headers, sent, returns):
        super().__init__(body, msgpack.decode(headers))
        self._broker, self._row, self._sent, self._returns = broker, row, sent, returns

    @property
    def sent_at(self):
        return self._sent

    def returns(self):
        return self._returns

    def accept(self):
        self._settle("holder = 'gone'")

    reject = accept

    def retry(self, delay):
        due = self._broker.reactor.seconds() + delay
        self._settle("holder = null, returns = returns + 1, due = ?", due)

    def release(self):
        self._settle("holder = null")

    def _settle(self, change, *values):
        self._broker.store.change(
            f"update messages set {change} where rowid = ?", *values, self._row
        )
        if self.on_settled:
            self.on_settled()


@implementer(kit.ISubscription)
class ToySubscription:
    def __init__(self, broker, source, recipient):
        self._broker, self._store, self._source = broker, broker.store, source
        self._recipient, self._holder, self._soon = recipient, broker.id + uuid4().hex, None
        self._polling = LoopingCall(self.refill)
        self._polling.clock = broker.reactor

    def open(self):
        found = execute(self._store.find, self._source)
        return found.addCallback(lambda _: kit.Capabilities(delays=True))

    def resume(self):
        self._store.watchers.append(self.refill)
        self._polling.start(self._store.poll)

    def refill(self):
        if self._polling.running and self._soon is None:
            self._soon = self._broker.reactor.callLater(0, self._take)

    def drain(self):
        if self._polling.running:
            self._polling.stop()
            self._store.watchers.remove(self.refill)
        if self._soon is not None:
            self._soon.cancel()
            self._soon = None
        return succeed(None)

    def close(self, time_left=0):
        self._store.change("update messages set holder = null where holder = ?", self._holder)
        return self.drain()

    def problem(self):
        return None

    def _take(self):
        self._soon = None
        held, _, window = self._recipient.demand() or (0, 0, 0)
        room = min(window, max(self._source.hold, self._recipient.capacity)) - held
        if room > 0 and self._recipient.has_room():
            rows = self._store.run(
                "update messages set holder = ? where rowid in (select rowid from messages "
                "where queue = ? and holder is null and due <= ? order by rowid limit ?) "
                "returning rowid, body, headers, sent, returns",
                *(self._holder, self._source.name, self._broker.reactor.seconds(), room),
            )
            if rows:
                self._recipient.deliver([ToyDelivery(self._broker, *row) for row in sorted(rows)])


@implementer(kit.ISender)
class ToySender:
    def __init__(self, broker, queue):
        self._store, self._now, self._queue = broker.store, broker.reactor.seconds, queue

    def prepare(self):
        return execute(self._store.find, self._queue)

    def send(self, message):
        self._store.find(self._queue)
        if message.dedup_id:
            raise kit.Refused("a toy queue takes no dedup_id")
        own = {
            MESSAGE_ID: uuid4().hex,
            CONTENT_TYPE: message.content_type,
            PARTITION_KEY: message.key,
        }
        headers = {name: value for name, value in own.items() if value}
        headers |= {**(message.optional_headers or {}), **(message.headers or {})}
        for name, value in headers.items():
            if not isinstance(value, str | bytes | int | float):
                raise kit.Refused(f"the header {name!r} must be text, bytes or a number")
        row = (message.body, msgpack.encode(headers), self._now(), self._now() + message.delay)
        self._store.change(
            "insert into messages values (?, ?, ?, ?, ?, 0, null)", self._queue.name, *row
        )
        message.finish()

    def withdraw(self, message):
        """A send ends at once, so none is ever waiting."""


@implementer(kit.IBroker)
class ToyBroker(Service):
    kind = "toy"

    def __init__(self, open_store):
        self._open_store, self.id, self.counters = open_store, uuid4().hex, Counter()

    @cached_property
    def store(self):
        return self._open_store()

    def bind(self, reactor, random):
        self.reactor = reactor

    def ready(self):
        return succeed(None)

    def problem(self):
        return None

    def describe(self):
        return {"host": "localhost", "protocol": "toy"}

    def queue(self, name):
        return ToyQueue(name)

    def subscribe(self, source, consumer):
        return ToySubscription(self, source, consumer)

    def sender(self, destination):
        return ToySender(self, destination)


class ToyTable(kit.BrokerTable, frozen=True, kw_only=True):
    path: kit.File

    def build(self):
        return ToyBroker(lambda: Store(self.path))


class ToyStandIn(kit.StandIn):
    def __init__(self):
        self.server = Store(":memory:", poll=1, auto_create=True)

    def connect(self):
        return ToyBroker(lambda: self.server)

    def lose_client(self, broker):
        self.server.change("update messages set holder = null where instr(holder, ?)", broker.id)

    def published(self, address):
        return self.server.messages(address, settled_too=True)

    def queued(self, address):
        return self.server.messages(address)


class ToyKind(kit.BrokerKind):
    table = ToyTable
    source_keys = {"hold": kit.Whole, "create": kit.Flag}
    times_arrivals = True

    def stand_in(self, clock):
        return ToyStandIn()
