"""Which subscribers share a subscription, and what they must agree on. No I/O."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import combinations

from twisted_stream.declaration.matching import overlap
from twisted_stream.runtime.bindings import Binding

_SHARED: dict[str, Callable[[Binding], object]] = {
    "the descriptor's options": lambda it: replace(it.source.address, name="-", broker=None),
    "concurrency (or threads)": lambda it: it.subscriber.slots,
    "batch": lambda it: it.subscriber.options["batch"],
    "ordered": lambda it: it.subscriber.options["ordered"],
    "their codec's envelope": lambda it: getattr(
        type(it.subscriber.options["codec"]), "open", None
    ),
}


def subscriptions_of(bindings: Iterable[Binding]) -> list[list[Binding]]:
    """The subscribers of each subscription. Raises ``ConfigError`` where they would clash."""
    by_source: dict[Hashable, list[Binding]] = {}
    for binding in bindings:
        address = binding.source.address
        source = (binding.source.identity, address.subscription_name, address.selection)
        by_source.setdefault(source, []).append(binding)
    subscriptions = []
    for readers in by_source.values():
        address = readers[0].source.address
        has_conditions = any(each.subscriber.conditions for each in readers)
        if address.is_topic and address.subscription_name is None and not has_conditions:
            # Each gets every message, on a subscription of its own.
            subscriptions += [[each] for each in readers]
        else:
            _check(readers)
            subscriptions.append(readers)
    return subscriptions


def _check(readers: list[Binding]) -> None:
    first, source = readers[0], readers[0].source.address.name
    for one, other in combinations(readers, 2):
        own, others = one.subscriber.conditions, other.subscriber.conditions
        if not (own or others):
            raise other.subscriber.mistake(
                f'it and {one.name} both read "{source}", and would split its messages at random; '
                "say with when= which are whose, or give each a queue of its own"
            )
        if own and others and overlap(own, others):
            raise other.subscriber.mistake(
                f'a message of "{source}" could match both its when= and that of {one.name}; '
                "give them different values of one header"
            )
    for other in readers[1:]:
        for what, read in _SHARED.items():
            if read(other) != read(first):
                raise other.subscriber.mistake(
                    f'it shares "{source}" with {first.name}, so they must agree on {what}'
                )
