"""The settings that hold for a whole run, and how the seed combines them."""

from itertools import combinations

NO_CAP = "no cap"
"""No ``max_attempts`` and no breaker, so an outage fails a message past any broker's limit."""
ORDERED = "ordered"
READ_ONLY = "read-only user"
HIDDEN_POLICY = "hidden policy"
PAGING = "paging"
NO_DEAD_ADDRESS = "no dead-letter address"

# Where no copy can save a message from a limit that discards, nothing is promised.
_CLASHES = [{ORDERED, HIDDEN_POLICY}, {ORDERED, NO_DEAD_ADDRESS}]


def is_possible(conditions):
    needs_no_cap = READ_ONLY in conditions  # it could write no dead letter
    return (NO_CAP in conditions or not needs_no_cap) and not any(
        clash <= conditions for clash in _CLASHES
    )


def deal(offered, runs, random):
    """A set of conditions for each run: between them as many as can be, and the first has a cap."""
    subsets = (set(c) for size in range(len(offered) + 1) for c in combinations(offered, size))
    possible = list(filter(is_possible, subsets))
    capped = [each for each in possible if NO_CAP not in each]
    hands = [[random.choice(capped), *random.choices(possible, k=runs - 1)] for _ in range(200)]
    # One run's conditions are left to chance, or every seed would give the same.
    return max(hands, key=lambda hand: runs > 1 and len(set().union(*hand)))
