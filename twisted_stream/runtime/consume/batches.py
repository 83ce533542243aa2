"""Keeping a batch's outcomes with their messages when a handler or a middleware reorders it.

At each step of the chain, a list of outcomes goes with the batch as that step leaves it.
"""

from collections.abc import Sequence
from typing import Any


def positions(items: Sequence[Any], among: Sequence[Any]) -> list[int | None]:
    """Where each item, by identity, stands among the others."""
    places: dict[int, list[int | None]] = {}
    for place in reversed(range(len(among))):
        places.setdefault(id(among[place]), []).append(place)
    found = [(places.get(id(item)) or [None]).pop() for item in items]
    # A batch rewritten item by item has kept its order.
    return [*range(len(among))] if None in found and len(items) == len(among) else found


def realigned(outcomes: Any, given_for: Sequence[Any], wanted_for: Sequence[Any]) -> Any:
    """The outcomes of one list of payloads, in the order of another list of the same."""
    if not (isinstance(outcomes, list) and len(outcomes) == len(given_for) == len(wanted_for)):
        return outcomes
    return [outcomes[place] for place in positions(wanted_for, given_for) if place is not None]
