"""Telling, by what the broker has counted, whether a message kills the process. No I/O."""

from enum import Enum, auto
from typing import NamedTuple

from twisted_stream.headers import CRASHES, read_count
from twisted_stream.interfaces import Delivery
from twisted_stream.runtime.consume.policy import COUNTED_DELIVERIES, Policy

SUSPECT_AFTER = 2
"""Crashes. One is most likely somebody's ``kill -9``."""
CONDEMNED_AFTER = 2
"""Crashes while it ran alone."""
VERDICT_EVERY = CONDEMNED_AFTER + 1
"""Returns between verdicts, where neighbours share them: a culprit's then start afresh."""


class Record(NamedTuple):
    """The crashes that a message has been in, as its copies carry them."""

    crashes: int = 0
    alone: int = 0

    @classmethod
    def of(cls, delivery: Delivery) -> "Record":
        crashes, _, alone = str(delivery.header(CRASHES) or "").partition("/")
        return cls(read_count(crashes), read_count(alone))

    def __str__(self) -> str:
        return f"{self.crashes}/{self.alone}"


class Finding(Enum):
    RUN = auto()
    RUN_ALONE = auto()
    RECOPY = auto()
    """Replace it by a copy that carries its record, and starts the broker's count afresh."""
    CONDEMN = auto()
    ACQUIT = auto()
    """Run it with the rest, and give it back the attempts that another's crashes took."""


class Witness(NamedTuple):
    """What this process itself knows about an arrival."""

    can_copy: bool = True
    hands_back: bool = False
    """It has raised the broker's counts by retries of its own."""
    may_blame: bool = True
    """It knows of no other cause for the latest return."""
    is_first: bool = False
    """Nothing has arrived before, so this may be what ended the last process."""
    has_culprit: bool = False
    """It has condemned a message. With no copies, those that shared its crashes have its count."""


def examine(policy: Policy, delivery: Delivery, witness: Witness) -> tuple[Finding, Record]:
    """What to do with an arrival, and its record up to now."""
    can_copy = witness.can_copy
    may_blame = witness.may_blame and (can_copy or not witness.has_culprit)
    before, new = Record.of(delivery), delivery.crashes()
    cap = policy.max_attempts or policy.source.redrive_after
    if before.crashes >= SUSPECT_AFTER:
        if not new:
            # On some queues, a death would not show on one that has been through a delay.
            return Finding.RECOPY if can_copy and delivery.is_worn() else Finding.RUN_ALONE, before
        record = Record(before.crashes + new, before.alone + may_blame)
        is_spent = cap is not None and delivery.copied_attempts() + record.crashes >= cap
        if is_spent and record.alone >= CONDEMNED_AFTER:
            return Finding.CONDEMN, record
        return Finding.RECOPY if can_copy else Finding.RUN_ALONE, record

    record = Record(before.crashes + new)
    since = max(SUSPECT_AFTER, _innocent_returns(policy, delivery, witness))
    if can_copy and (record.crashes >= since or delivery.is_worn()):
        # Or two lost connections would have every long job wait for the others, and run alone.
        return Finding.RECOPY, record if may_blame else before
    if record.crashes < since:
        return Finding.RUN, record
    # With no copy to carry a record, each return since it first ran alone is a death.
    record = Record(record.crashes, int(record.crashes - since))
    is_spent = cap is not None and delivery.attempt > cap
    is_guilty = may_blame and is_spent and record.alone >= CONDEMNED_AFTER
    if policy.ordered and (shared := delivery.shared_returns()) is not None:
        # The next process cannot know that the culprit has gone, but sees one more return.
        if witness.has_culprit:
            return Finding.ACQUIT, record
        is_guilty = is_guilty and shared % VERDICT_EVERY == 1
    return Finding.CONDEMN if is_guilty else Finding.RUN_ALONE, record


def _innocent_returns(policy: Policy, delivery: Delivery, witness: Witness) -> float:
    """The count that plain retries and releases cannot explain."""
    source, never = policy.source, float("inf")
    past_cap = policy.max_attempts - delivery.copied_attempts() if policy.max_attempts else never
    if source.delays:
        if witness.is_first and witness.can_copy and not policy.max_attempts:
            return 0
        # On its last delivery, since the broker would next move it and its neighbours alike.
        is_last = source.redrive_after is not None and not witness.hands_back
        return min(past_cap, (source.redrive_after or 0) - 1 if is_last else never)
    if policy.ordered or not source.counts_retries:
        return 0
    if policy.max_attempts:
        return min(past_cap, COUNTED_DELIVERIES)
    return never if witness.hands_back else 0
