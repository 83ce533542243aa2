"""Finding the keys of ``[names]`` that look misspelt."""

from collections.abc import Iterator
from difflib import get_close_matches

from twisted_stream.app import App
from twisted_stream.interfaces import Address, name_of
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
    declared = set(_declared(config, app))
    unmapped = {_stem(name): name for name in sorted(declared - config.names.keys())}
    for key in config.names:
        if key in declared:
            continue
        if close := get_close_matches(_stem(key), unmapped, n=1, cutoff=_LIKENESS):
            yield printable(
                f'the app does not declare "{key}"; did you mean "{unmapped[close[0]]}", which '
                f'is left unmapped? If not, declare "{key}" with app.publishes()'
            )


def _declared(config: Config, app: App) -> Iterator[str]:
    named: list[object] = [each.destination for each in app.publications]
    named += [each.dead_letter for each in config.subscribers.values()]
    for each in app.subscribers():
        named += [
            each.source,
            each.options["dead_letter"],
            each.options["reply_to"],
            *getattr(each.source, "topics", ()),
        ]
    return (name_of(each) for each in named if isinstance(each, Address | str))


def _stem(name: str) -> str:
    return name.casefold().removesuffix(".fifo")
