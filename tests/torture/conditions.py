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
    """A set of conditions for each run.

    The first has a cap and a default queue. Three runs or more have every condition between them,
    and one in which only copies keep failing messages from a limit that discards.
    """

    def is_complete(hand):
        relies_on_copies = any(
            NO_CAP in each and READ_ONLY not in each and each & {HIDDEN_POLICY, NO_DEAD_ADDRESS}
            for each in hand
        )
        return relies_on_copies and set().union(*hand) == set(offered)

    subsets = (set(c) for size in range(len(offered) + 1) for c in combinations(offered, size))
    possible = list(filter(is_possible, subsets))
    plain = [each for each in possible if not each & {NO_CAP, ORDERED, HIDDEN_POLICY}]
    hands = [[random.choice(plain), *random.choices(possible, k=runs - 1)] for _ in range(500)]
    return max(hands, key=lambda hand: runs > 2 and is_complete(hand))
