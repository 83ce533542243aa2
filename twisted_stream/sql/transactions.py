"""``inbox=``: a handler's call, its inbox rows and its publishes, in one transaction.

All of this runs in the handler's thread.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack, cast

import msgspec
from twisted.internet.defer import Deferred, succeed
from twisted.python.failure import Failure

from twisted_stream.context import Context, PublishOptions
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Delivery, Destination
from twisted_stream.outcome import ACK, Outcome
from twisted_stream.plumbing.values import listed_payloads
from twisted_stream.runtime.consume.batches import positions, realigned
from twisted_stream.runtime.consume.collecting import Collector
from twisted_stream.runtime.consume.context_host import ContextHost
from twisted_stream.runtime.consume.policy import Failed
from twisted_stream.runtime.publish.publisher import checked_for_batch
from twisted_stream.sql import rows
from twisted_stream.sql.connections import Connection
from twisted_stream.sql.inbox import note, note_all, stored_id
from twisted_stream.sql.pool import Pool
from twisted_stream.sql.relay import wake_relays

LATER = Outcome.defer(1)
"""For a call that the database failed, which is no fault of the message."""


class _Transaction(Context):
    """The context that such a handler gets."""

    collector: Collector | None = None

    def __init__(self, outer: Context, deliveries: Sequence[Delivery], db: Connection) -> None:
        super().__init__(outer._host, deliveries)
        self.connection: Connection | None = db
        self._outer = outer

    @property
    def db(self) -> Any:
        return self._open().raw

    @property
    def stopping(self) -> threading.Event:
        return self._outer.stopping

    def publish(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        return self.store(lambda ctx: ctx.publish(destination, payload, **options))

    def publish_all(
        self, destination: Destination, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> Deferred[None]:
        listed, options = listed_payloads(payloads), checked_for_batch(options)
        return self.store(lambda ctx: [ctx.publish(destination, it, **options) for it in listed])

    def store(self, work: Callable[[Context], object]) -> Deferred[None]:
        """Write to the outbox what ``work`` publishes."""
        db = self._open()
        self.collector = self.collector or Collector(cast(ContextHost, self._host))
        made = [rows.values_of(self._host.app, *it) for it in self.collector.collect(self, work)]
        for values in made:
            db.write(rows.insert(db.dialect), *values)
        return succeed(None)

    def _open(self) -> Connection:
        if self.connection is None:
            raise ConfigError("the handler has returned, so its transaction is over")
        return self.connection


class Transactional:
    """Takes a handler's place."""

    def __init__(self, subscriber: Subscriber, handler: Callable[..., Any], pool: Pool) -> None:
        inbox = subscriber.options["inbox"]
        self._subscriber = subscriber
        self._handler = handler
        self._pool = pool
        self._key: Callable[[Any], object] | None = inbox if callable(inbox) else None
        self._takes_context = subscriber.signature.takes_context
        self._who = (subscriber.app, subscriber.name)

    def __call__(self, payload: Any, ctx: Context) -> Outcome | list[Outcome]:
        if not self._subscriber.batched:
            return self._run([payload], ctx._deliveries, ctx) or LATER
        deliveries = _deliveries_of(payload, ctx._deliveries)
        if len(payload) <= 1:
            return self._run(payload, deliveries, ctx) or LATER
        try:
            if (outcome := self._run(payload, deliveries, ctx)) in (ACK, None):
                return outcome or LATER
        except Exception:
            # The item that is to blame will raise it again.
            pass
        outcomes = [self._alone(*each, ctx) for each in zip(payload, deliveries, strict=True)]
        if all(isinstance(each, Failed) for each in outcomes):
            # As one failure, which a breaker can count.
            cast(Failed, outcomes[0]).failure.raiseException()
        return outcomes

    def _alone(self, payload: Any, delivery: Delivery, ctx: Context) -> Outcome:
        try:
            # The first call may have changed it. What a middleware made of it cannot be redone.
            if payload is delivery.payload and not self._subscriber.options["middleware"]:
                payload = self._subscriber.decode((delivery.opened or delivery).body)
            return self._run([payload], [delivery], ctx) or LATER
        except Exception:
            return Failed("retry", failure=Failure())

    def _run(
        self, payloads: list[Any], deliveries: Sequence[Delivery], outer: Context
    ) -> Outcome | None:
        """One transaction, which commits on an ack alone. ``None`` if the database failed."""
        given = map(self._key, payloads) if self._key else [each.id for each in deliveries]
        ids = list(map(stored_id, given))
        began = self._pool.begin(outer, self._note, ids)
        if began is None:
            return None
        db, fresh = began
        if len(fresh) < len(ids):
            payloads, deliveries = [payloads[n] for n in fresh], [deliveries[n] for n in fresh]
        ctx = _Transaction(outer, deliveries, db)
        try:
            outcome = self._call(payloads, ctx) if fresh else ACK
            if outcome.kind != "ack":
                return outcome
            if not db.can_commit:
                raise ConfigError(
                    "the handler's transaction had ended or failed before it returned, so nothing "
                    "was committed; to carry on after an error in ctx.db, use a savepoint"
                )
            db.commit()
        except Exception as error:
            if not db.is_outage(error):
                raise
            self._pool.note_outage(error)
            return None
        finally:
            ctx.connection = None
            self._pool.give_back(db)
        if ctx.collector is not None:
            wake_relays(self._subscriber.app)
            ctx.collector.send_answers(outer)
        return ACK

    def _note(self, db: Connection, ids: list[str]) -> Sequence[int]:
        """Write the inbox rows. Returns the places of the ids that are new."""
        if len(ids) == 1:
            return range(db.write(note(db.dialect), *self._who, ids[0]))
        # Sorted, so that two batches which overlap cannot deadlock.
        values = (*self._who, msgspec.json.encode(sorted(ids)).decode())
        if db.write(note_all(db.dialect), *values) == len(ids):
            return range(len(ids))
        # Asking which were new costs more than the insert, and nearly always all are.
        db.rollback()
        db.begin()
        new = {id for (id,) in db.read(f"{note_all(db.dialect)} returning id", *values)}
        return sorted(ids.index(id) for id in new)

    def _call(self, payloads: list[Any], ctx: _Transaction) -> Outcome:
        """Call the handler, and store its replies. Returns its first outcome that is no ack."""
        batched = self._subscriber.batched
        given = list(payloads) if batched else payloads[0]
        returned = self._handler(given, ctx) if self._takes_context else self._handler(given)
        if isinstance(returned, Deferred) and returned.called:
            returned = returned.result
        if returned is None or isinstance(returned, Outcome):
            return returned or ACK
        if not batched:
            ctx.store(lambda it: _host(it).outcome(returned, it._deliveries[0], it))
            return ACK
        if len(given) == len(payloads):
            returned = realigned(returned, given, payloads)
        is_one_each = isinstance(returned, list) and len(returned) == len(payloads)
        if not (is_one_each and all(it is None or isinstance(it, Outcome) for it in returned)):
            ctx.store(lambda it: _host(it).outcomes(returned, payloads, it))
        return next((it for it in returned if isinstance(it, Outcome) and it.kind != "ack"), ACK)


def _host(ctx: Context) -> ContextHost:
    return cast(ContextHost, ctx._host)


def _deliveries_of(payloads: list[Any], deliveries: Sequence[Delivery]) -> Sequence[Delivery]:
    """A middleware may have sorted the batch, or left some of it out."""
    own = [delivery.payload for delivery in deliveries]
    if list(map(id, own)) == list(map(id, payloads)):
        return deliveries
    places = positions(payloads, own)
    if None in places:
        raise ConfigError("a middleware replaced items of the batch, so the inbox lacks their ids")
    return [deliveries[place] for place in places if place is not None]
