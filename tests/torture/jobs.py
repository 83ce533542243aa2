"""The messages of a run. Each says what its handler is to do with it."""

from dataclasses import dataclass

from tests.torture.conditions import NO_CAP, READ_ONLY
from tests.torture.ledger import DROPPED, FORWARDED, HANDLED, QUARANTINED, SPENT, UNDECODABLE

# Each fate's share of the messages, and what the ledger must show for it.
FATES = {
    "ack": (40, [HANDLED]),
    "slow": (48, [HANDLED]),
    "forward": (5, [HANDLED, FORWARDED]),
    "retry": (2, [HANDLED]),
    "retry_after": (1, [HANDLED]),
    "raise": (1, [HANDLED]),
    "hang": (0.2, [HANDLED]),
    "wait": (0.2, [HANDLED]),
    "defer": (0.1, [HANDLED]),
    "drop": (1, [DROPPED]),
    "poison": (0.8, [SPENT]),
    "junk": (1, [UNDECODABLE]),
    "reply": (0, [HANDLED]),
    "long wait": (0, [HANDLED]),
    "large": (0, [HANDLED]),
    "killer": (0, [QUARANTINED]),
    "glutton": (0, [QUARANTINED]),
}
DELAYS = {"wait": 2, "defer": 2, "long wait": 6}
"""In seconds. A long wait outlasts a deploy."""
_BARRED = {NO_CAP: {"poison"}, READ_ONLY: {"forward", "drop", "junk"}}
_LARGE = "." * 2**20


@dataclass
class Job:
    number: int
    fate: str
    padding: str = "." * 200


def draw(count, random, conditions=()):
    names = [name for name in FATES if not any(name in _BARRED.get(c, ()) for c in conditions)]
    fates = random.choices(names, [FATES[name][0] for name in names], k=count)
    return [Job(number, fate) for number, fate in enumerate(fates)]


def payload_of(job):
    """Junk is no ``Job``, but still has a number for the ledger."""
    if job.fate == "large":
        return Job(job.number, job.fate, _LARGE)
    return {"number": job.number} if job.fate == "junk" else job
