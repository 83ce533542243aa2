"""Finding the keys of ``[names]`` that look misspelt."""

from collections.abc import Iterator
from difflib import get_close_matches

from twisted_stream.app import App
from twisted_stream.declaration.destinations import declared_destinations
from twisted_stream.interfaces import name_of
from twisted_stream.ops.config import Config
from twisted_stream.plumbing.logs import printable

_LIKENESS = 0.75
"""Enough for two swapped letters in a name of four."""


def doubts_about_names(config: Config, app: App) -> Iterator[str]:
    """A line for each key that the app does not declare, and that is like a name left unmapped.

    Any other undeclared key may be a name that a handler publishes to.
    """
    if not config.names:
        return
    declared = {name_of(each) for each in declared_destinations(app)}
    declared |= {it["dead_letter"] for it in config.subscribers.values() if "dead_letter" in it}
    unmapped = {_stem(name): name for name in sorted(declared - config.names.keys())}
    for key in config.names:
        if key in declared:
            continue
        if close := get_close_matches(_stem(key), unmapped, n=1, cutoff=_LIKENESS):
            yield printable(
                f'the app does not declare "{key}"; did you mean "{unmapped[close[0]]}", which '
                f'is left unmapped? If not, declare "{key}" with app.publishes()'
            )


def _stem(name: str) -> str:
    return name.casefold().removesuffix(".fifo")
