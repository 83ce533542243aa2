"""A message that a receiver link has delivered, what it shows of its past, and its dispositions."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from twisted_stream.amqp import native, sections
from twisted_stream.amqp.dialects.generic import Source, Traits
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.amqp.native import ACCEPTED, settle, update
from twisted_stream.amqp.sections import split
from twisted_stream.headers import KIT_PREFIX, read_count
from twisted_stream.interfaces import Delivery

_LARGE = 2048
_KIT_PREFIX = KIT_PREFIX.encode()
_NO_MESSAGE = b"\xff\xff\xff"

_Release = tuple[native.Pointer, Callable[[], None] | None]


class Ledger:
    """What a subscription's deliveries share: which are unsettled, and their source's facts."""

    source: Source
    traits: Traits

    def __init__(self, reactor: Any) -> None:
        self.unsettled: dict[AmqpDelivery, native.Pointer] = {}
        self.to_release: list[_Release] | None = None
        """During a drain, the releases that wait for its end. They hold no bodies."""
        self.left: list[native.Pointer] = []
        """Those that the link's end is to return. They hold no bodies either."""
        self.arrived_at = 0.0
        self.is_taking = False
        self._now = reactor.seconds
        self._plain = _NO_MESSAGE
        """The latest header with no past and no ttl, and the descriptor that followed it."""

    def begin(self, source: Source, traits: Traits) -> None:
        """Take the facts of a new attach."""
        self.source, self.traits, self._plain = source, traits, _NO_MESSAGE

    def enter(
        self, received: Iterable[tuple[native.Pointer, bytes]]
    ) -> tuple[list["AmqpDelivery"], bool]:
        """Returns the deliveries, and whether all are fresh. This runs for every message."""
        now = self.arrived_at = self._now()
        unsettled, new, plain = self.unsettled, object.__new__, self._plain
        deliveries, envelopes, fresh, skip = [], [], True, len(plain) - 3
        for pointer, encoded in received:
            delivery = new(AmqpDelivery)
            delivery._ledger = self
            delivery.encoded = encoded
            if encoded.startswith(plain):
                at, delivery.body = split(encoded, skip)
                delivery.body_at = at
            else:
                at, delivery.body = split(encoded)
                delivery.body_at, delivery._arrived_at = at, now
                if delivery.has_plain_header():
                    plain = self._plain = encoded[: sections.header_size(encoded) + 3]
                    skip = len(plain) - 3
                else:
                    fresh = False
            if len(encoded) > _LARGE:
                delivery.hold_body_once()
            if at > 0:
                envelopes.append(encoded[:at])
            unsettled[delivery] = pointer
            deliveries.append(delivery)
        joined = b"".join(envelopes)
        return deliveries, fresh and _KIT_PREFIX not in joined and not sections.may_expire(joined)

    def release_waiting(self) -> bool:
        """End a drain. Returns whether any release had waited for that."""
        waiting, self.to_release = self.to_release or [], None
        for pointer, _ in waiting:
            if pointer is not None:
                update(pointer, native.RELEASED)
                settle(pointer)
        for _, on_settled in waiting:
            if on_settled is not None:
                on_settled()
        return bool(waiting)

    def taken_back(self) -> list["AmqpDelivery"]:
        """Those that the broker has taken back, as RabbitMQ 4.3 does at its consumer timeout."""
        # The oldest goes first, so one look a read is enough.
        if native.remote_state(next(iter(self.unsettled.values()))) != native.RELEASED:
            return []
        states = ((each, native.remote_state(at)) for each, at in self.unsettled.items())
        taken = [each for each, state in states if state == native.RELEASED]
        for delivery in taken:
            # The message stays with the broker. No other outcome has it deliver here again.
            update(pointer := self.unsettled.pop(delivery), ACCEPTED)
            settle(pointer)
        return taken

    def pointers(self) -> list[native.Pointer]:
        waiting = [pointer for pointer, _ in self.to_release or () if pointer is not None]
        return [*self.unsettled.values(), *waiting, *self.left]

    def forget(self) -> list["AmqpDelivery"]:
        """The link has ended, and its pointers with it. Returns what was unsettled."""
        unsettled, self.unsettled, self.left = list(self.unsettled), {}, []
        if self.to_release:
            self.to_release = [(None, on_settled) for _, on_settled in self.to_release]
        return unsettled

    def unsettled_size(self) -> int:
        return sum(delivery.size for delivery in self.unsettled)


class _Marks(NamedTuple):
    failures: int
    redelivered: bool
    ttl: float
    expiry_time: float


class AmqpDelivery(AmqpMessage, Delivery):
    """Reads the broker's evidence, and settles by a disposition. Its ``Ledger`` builds it."""

    _ledger: Ledger
    _arrived_at: float
    """Set on all that have a ttl."""
    _known_marks: _Marks | None = None

    @property
    def size(self) -> int:
        return len(self.encoded) + len(self.cut_off)

    @property
    def expires_at(self) -> float | None:
        marks = self._marks()
        return marks.expiry_time or (self._arrived_at + marks.ttl if marks.ttl else None)

    def hold_body_once(self) -> None:
        if self.body_at >= 0 and self.body and self.encoded.endswith(self.body):
            self.encoded, self.cut_off = self.encoded[: -len(self.body)], self.body

    def has_plain_header(self) -> bool:
        marks = self._marks()
        is_whole = self.body_at >= 0 and len(self.encoded) >= sections.header_size(self.encoded) + 3
        return is_whole and not (marks.failures or marks.redelivered or marks.ttl)

    def returns(self) -> int:
        return self._marks().failures

    def crashes(self) -> int:
        marks = self._marks()
        if self._ledger.source.counts_returns:
            return marks.failures
        return int(marks.redelivered and self._last_death() is None)

    def shared_returns(self) -> int | None:
        if not self._ledger.source.queues_returns:
            return None
        return max(self._all_returns(), self.returns())

    def _all_returns(self) -> int:
        name = self._ledger.source.returns_annotation.decode()
        return read_count(self.metadata["annotations"].get(name))

    def retry_is_counted(self) -> bool:
        return (
            self._ledger.source.counts_retries
            and self.size <= self._ledger.traits.counted_size
            and self.body_at > 0
            and sections.header_size(self.encoded) > 0
        )

    def is_worn(self) -> bool:
        source = self._ledger.source
        if self._ledger.traits.keeps_returns:
            return not self._ledger.is_taking
        if not self._marks().redelivered:
            # Even a first return would end it. While intake is on, its copy would come for ever.
            return source.delivery_limit == 0 and not self._ledger.is_taking
        if not source.counts_returns:
            # A copy sheds the death, so that a return will show: right after a delay of ours,
            # while the reader of a dead letter wants to see why it died.
            death = self._last_death()
            return death is None or (death == "expired" and self.mentions(_KIT_PREFIX))
        # Whatever limit is seen: a policy may set a lower one, and clients cannot see that.
        return self._all_returns() >= (1 if source.delivery_limit in (1, 2) else 2)

    def accept(self) -> None:
        self.dispose(ACCEPTED)

    def retry(self, delay: float) -> None:
        if (pointer := self._ledger.unsettled.get(self)) is not None:
            native.mark_failed(pointer)
        self.dispose(native.MODIFIED)

    def reject(self) -> None:
        self.dispose(native.REJECTED)

    def expire(self) -> None:
        if not self._ledger.traits.expires_returned:
            self.reject()
            return
        # Not to this link again, or it would spin for as long as the broker's clock is behind.
        if (pointer := self._ledger.unsettled.get(self)) is not None:
            native.mark_undeliverable(pointer)
        self.dispose(native.MODIFIED)

    def release(self) -> None:
        if self._ledger.to_release is None:
            self.dispose(native.RELEASED)
        else:
            # While credit is out, it would only come straight back, and count as delivered.
            self._ledger.to_release.append(
                (self._ledger.unsettled.pop(self, None), self.on_settled)
            )

    def leave(self) -> None:
        if not self._ledger.is_taking and self in self._ledger.unsettled:
            self._ledger.left.append(self._ledger.unsettled.pop(self))

    def dispose(self, state: int) -> None:
        # The pointer is found only while the link that delivered it is alive.
        pointer = self._ledger.unsettled.pop(self, None)
        if pointer is not None:
            update(pointer, state)
            settle(pointer)
        if self.on_settled is not None:
            self.on_settled()

    def _last_death(self) -> Any:
        """Why it was dead-lettered to this queue. Such a message always looks redelivered."""
        name = self._ledger.traits.death_annotation
        return self.metadata["annotations"].get(name) if self.mentions(name.encode()) else None

    def _marks(self) -> _Marks:
        if self._known_marks is None:
            fields = self.envelope().message
            has_marks = self._ledger.traits.marks_redelivery and self.body_at > 0
            self._known_marks = _Marks(
                fields.delivery_count,
                has_marks and not fields.first_acquirer,
                fields.ttl,
                fields.expiry_time,
            )
        return self._known_marks
