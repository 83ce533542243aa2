"""One queue's messages over time. It sets no timers: each operation first catches up."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime

from twisted_stream.aws import limits
from twisted_stream.embedded.aws import settings
from twisted_stream.embedded.aws.containers import KeyedHeap, Window
from twisted_stream.embedded.aws.errors import Refusal, invalid_value
from twisted_stream.embedded.aws.lineup import FifoLineup, StandardLineup
from twisted_stream.embedded.aws.messages import Message, new_id, sequence_number

MAX_IN_FLIGHT = 120_000


class Receipt(NamedTuple):
    message: Message
    handle: str


class Accepted(NamedTuple):
    id: str
    sequence_number: str | None


class Queue:
    """One queue's messages, with their visibility, deduplication and redrive."""

    def __init__(
        self,
        arn: str,
        clock: IReactorTime,
        record: bool,
        find: Callable[[str], "Queue | None"],
        on_change: Callable[["Queue"], None],
    ) -> None:
        self.arn = arn
        self.name = arn.rpartition(":")[2]
        self.fifo = self.name.endswith(".fifo")
        self.implicit = False  # made by being named, so nobody has chosen its attributes yet
        self.attributes = dict(
            settings.FIFO_QUEUE_DEFAULTS if self.fifo else settings.QUEUE_DEFAULTS
        )
        self._versions = deque([(-math.inf, self.attributes)])
        self.redrive: settings.Redrive | None = None
        self.created_at = self.modified_at = clock.seconds()
        self.lineup = FifoLineup() if self.fifo else StandardLineup()
        self.duplicates_wanted = 0
        self.published: list[Message] = []
        self.redriven: list[Message] = []

        self._clock = clock
        self._record = record
        self._find = find
        self._on_change = on_change
        self._handle_prefix = new_id()
        self._positions = itertools.count(1)
        self._messages: dict[int, Message] = {}
        self._by_age: KeyedHeap[Message] = KeyedHeap()
        self._delayed: KeyedHeap[Message] = KeyedHeap()
        self._in_flight: KeyedHeap[Message] = KeyedHeap()
        self._duplicates: deque[Receipt] = deque()
        self._sent: Window[tuple[str | None, str | None], Accepted]
        self._sent = Window(clock, limits.DEDUP_WINDOW)
        self._attempts: Window[str, list[tuple[int, int]]] = Window(clock, limits.DEDUP_WINDOW)

    def number(self, attribute: str) -> int:
        return int(self.attributes[attribute])

    def configure(self, changes: Mapping[str, str]) -> None:
        self._catch_up()
        self.attributes = settings.merged(self.attributes, changes)
        policy = self.attributes.get("RedrivePolicy")
        self.redrive = settings.parse_redrive(policy) if policy else None
        self.modified_at = self._clock.seconds()
        self._versions.append((self.modified_at, self.attributes))
        while len(self._versions) > 1 and self._versions[1][0] <= self.modified_at - limits.MAX_LAG:
            self._versions.popleft()

    def attributes_as_of(self, ago: float) -> dict[str, str]:
        """Those that it was made with are there from the first."""
        then = self._clock.seconds() - ago
        return next(each for since, each in reversed(self._versions) if since <= then)

    def backdate(self) -> None:
        """The present attributes have always been the queue's."""
        self._versions = deque([(-math.inf, self.attributes)])

    def check_attempt(self, attempt: str) -> None:
        self._catch_up()
        if not self._is_replayable(attempt):
            reason = "The messages of that attempt have been deleted or changed"
            raise invalid_value("ReceiveRequestAttemptId", reason)

    def messages(self) -> list[Message]:
        self._catch_up()
        return list(self._messages.values())

    def counts(self) -> tuple[int, int, int]:
        """How many messages are visible, in flight and delayed."""
        self._catch_up()
        in_flight, delayed = len(self._in_flight), len(self._delayed)
        return len(self._messages) - in_flight - delayed, in_flight, delayed

    def next_reveal(self) -> float:
        """When the next hidden message becomes visible, or infinity."""
        return min(self._delayed.lowest(), self._in_flight.lowest())

    def send(self, message: Message, delay: int | None = None) -> Accepted:
        """Take the message, unless it repeats one: then answer as for the original."""
        by_group = self.attributes.get("DeduplicationScope") == "messageGroup"
        key = (message.group if by_group else None, message.dedup_id)
        if self.fifo and (original := self._sent.get(key)):
            return original
        self._add(message, self.number("DelaySeconds") if delay is None else delay)
        accepted = Accepted(message.id, message.sequence_number)
        if self.fifo:
            self._sent.put(key, accepted)
        return accepted

    def receive(self, count: int, visibility: int | None, attempt: str | None) -> list[Receipt]:
        now = self._catch_up()
        until = now + (self.number("VisibilityTimeout") if visibility is None else visibility)
        if attempt and (replayed := self._replay(attempt, until)):
            return replayed
        if not self.fifo:
            count = min(count, MAX_IN_FLIGHT - len(self._in_flight))
        receipts: list[Receipt] = []
        candidates = self.lineup.candidates()
        while len(receipts) < count:
            if self._duplicates:
                receipts.append(self._duplicates.popleft())
            elif (message := next(candidates, None)) is None:
                break
            elif not self._move_if_exhausted(message, now):
                receipts.append(self._deliver(message, now, until))
        if attempt and receipts:
            self._attempts.put(attempt, [(m.position, m.revision) for m, _ in receipts])
        return receipts

    def delete(self, handle: str) -> None:
        message, latest = self._look_up(handle)
        if message is not None and latest:
            self._remove(message)

    def change_visibility(self, handle: str, seconds: int) -> None:
        message, latest = self._look_up(handle)
        if message is None or message.received_at is None or not latest:
            reason = "Message does not exist or is not available for visibility timeout change"
            raise invalid_value("ReceiptHandle", reason)
        until = self._clock.seconds() + seconds
        if until > message.received_at + limits.MAX_VISIBILITY:
            reason = f"Total VisibilityTimeout is beyond the limit of {limits.MAX_VISIBILITY} s"
            raise invalid_value("VisibilityTimeout", reason)
        message.revision += 1
        self._hide(message, until)

    def purge(self) -> None:
        self._duplicates.clear()
        for message in self.messages():
            self._remove(message)

    def _catch_up(self) -> float:
        now = self._clock.seconds()
        for message in self._by_age.pop_due(now - self.number("MessageRetentionPeriod")):
            self._remove(message)
        for hidden in (self._delayed, self._in_flight):
            for message in hidden.pop_due(now):
                self.lineup.show(message)
                self._on_change(self)
        return now

    def _add(self, message: Message, delay: int) -> None:
        now = self._catch_up()
        message.position = next(self._positions)
        if self.fifo:
            message.sequence_number = sequence_number(message.position)
        self._messages[message.position] = message
        self._by_age.put(message, message.sent_at)
        self.lineup.add(message)
        if delay:
            self._delayed.put(message, now + delay)
        else:
            self.lineup.show(message)
        if self._record:
            self.published.append(dataclasses.replace(message))
        self._on_change(self)

    def _remove(self, message: Message) -> None:
        del self._messages[message.position]
        for heap in (self._by_age, self._delayed, self._in_flight):
            heap.discard(message)
        self.lineup.remove(message)
        self._on_change(self)

    def _hide(self, message: Message, until: float) -> None:
        self.lineup.hide(message)
        self._in_flight.put(message, until)
        self._on_change(self)

    def _deliver(self, message: Message, now: float, until: float) -> Receipt:
        message.receive_count += 1
        message.revision += 1
        message.received_at = now
        if message.first_received_at is None:
            message.first_received_at = now
        self._hide(message, until)
        if self.duplicates_wanted:
            self.duplicates_wanted -= 1
            self._duplicates.append(self._receipt(message, copy=1))
        return self._receipt(message)

    def _move_if_exhausted(self, message: Message, now: float) -> bool:
        # One that was moved here is delivered at least once, so that two queues which name each
        # other cannot pass it back and forth for ever.
        if self.redrive is None or message.received_at is None:
            return False
        if message.receive_count < self.redrive.max_receive_count:
            return False
        target = self._find(self.redrive.dead_letter_target_arn)
        if target is None:
            return False
        self._remove(message)
        if self._record:
            self.redriven.append(message)
        moved = dataclasses.replace(message, dead_letter_source=self.arn, received_at=None)
        if self.fifo:
            moved.dedup_id, moved.sent_at = message.id, now
        target._add(moved, 0)
        return True

    def _is_replayable(self, attempt: str) -> bool:
        return all(
            position in self._messages and self._messages[position].revision == revision
            for position, revision in self._attempts.get(attempt) or ()
        )

    def _replay(self, attempt: str, until: float) -> list[Receipt]:
        earlier = self._attempts.get(attempt) if self._is_replayable(attempt) else None
        receipts = [self._receipt(self._messages[position]) for position, _ in earlier or ()]
        for message, _ in receipts:
            self._hide(message, until)
        return receipts

    def _receipt(self, message: Message, copy: int = 0) -> Receipt:
        handle = f"{self._handle_prefix}/{message.position}/{message.receive_count}/{copy}"
        return Receipt(message, handle)

    def _look_up(self, handle: str) -> tuple[Message | None, bool]:
        """The handle's message if it is still here, and whether this is its latest receive."""
        self._catch_up()
        prefix, *numbers = handle.split("/")
        well_formed = len(numbers) == 3 and all(n.isdecimal() and len(n) < 20 for n in numbers)
        if prefix != self._handle_prefix or not well_formed:
            raise Refusal("ReceiptHandleIsInvalid", "The receipt handle is not one of this queue.")
        message = self._messages.get(int(numbers[0]))
        if message is None:
            return None, False
        latest = message.receive_count == int(numbers[1])
        if self.fifo and not (latest and message in self._in_flight):
            raise invalid_value("ReceiptHandle", "The receipt handle has expired")
        return message, latest
