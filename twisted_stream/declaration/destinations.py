"""The queues and topics that an app's code names."""

from collections.abc import Iterator

from twisted_stream.app import App
from twisted_stream.interfaces import Address, Destination


def declared_destinations(app: App) -> Iterator[Destination]:
    for each in app.subscribers():
        named = (each.source, each.options["dead_letter"], each.options["reply_to"])
        yield from (it for it in named if isinstance(it, Address | str))
        if isinstance(each.source, Address):
            yield from each.source.subscribed_topics
    yield from (each.destination for each in app.publications)
