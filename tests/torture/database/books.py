"""What the writers commit and the consumers make of it, and the check of one against the other."""

from collections import Counter
from dataclasses import dataclass
from random import Random

KEYS = 200
WRITERS = 2
ENDED = "ended"
"""The ledger's event for a transaction that its writer has committed or rolled back."""
TABLES = f"""
create table accounts (key integer primary key, version integer not null default 0);
insert into accounts select generate_series(0, {KEYS - 1});
create table commits (number integer primary key);
create table effects (place bigserial, number integer, key integer, version integer);
"""
"""Nothing in ``effects`` is unique, so only the inbox can keep a repeat out."""


@dataclass
class Change:
    number: int
    key: int
    version: int
    """Counts its key's commits, whichever writer made them."""


def doomed(transactions, seed):
    """The tenth that is rolled back."""
    return set(Random(seed).sample(range(transactions), transactions // 10))


@dataclass
class Audit:
    commits: int
    lost: list[int]
    doubled: list[int]
    unfounded: list[int]
    """Effects of transactions that did not commit."""
    inversions: list[int]

    @property
    def problems(self):
        kinds = {
            "commits had no effect": self.lost,
            "commits had more than one effect": self.doubled,
            "rollbacks had an effect": self.unfounded,
            "effects were out of order": self.inversions,
        }
        return [f"{len(found)} {kind}: {found[:10]}" for kind, found in kinds.items() if found]


def audit(commits, effects):
    """``commits`` is a set of numbers, and ``effects`` are changes in the order of their making."""
    counts, latest, inversions = Counter(), Counter(), []
    for change in effects:
        counts[change.number] += 1
        if change.number in commits and counts[change.number] == 1:
            if change.version < latest[change.key]:
                inversions.append(change.number)
            latest[change.key] = max(latest[change.key], change.version)
    return Audit(
        commits=len(commits),
        lost=sorted(commits - counts.keys()),
        doubled=sorted(number for number in commits if counts[number] > 1),
        unfounded=sorted(counts.keys() - commits),
        inversions=inversions,
    )
