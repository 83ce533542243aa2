"""Finding what some subscribers gave up, among all that the brokers hold."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from twisted_stream.context import Handled
from twisted_stream.headers import DEAD_SOURCE
from twisted_stream.kinds import load_kind
from twisted_stream.message import Message
from twisted_stream.runtime.destinations import Place
from twisted_stream.testing.deployment import Deployment


def dead_letters(
    deployment: Deployment, source: Place, handled: Sequence[Handled]
) -> list[Message]:
    copied: defaultdict[tuple[Place, str], list[Message]] = defaultdict(list)
    rejected: list[Message] = []
    for message in dict.fromkeys(each.message for each in handled if each.outcome.kind == "drop"):
        copy = deployment.traffic.dead_copies.get(message)
        (copied[copy] if copy else rejected).append(message)

    found: list[Message] = []
    for (target, label), originals in copied.items():
        copies = (
            message
            for message in deployment.stand_ins[target.broker].published(target.address)
            # SQS's limits may have left no room for the header.
            if message.headers.get(DEAD_SOURCE, label) == label
            and load_kind(target.address.kind).death_of(message) is None
        )
        found += _one_for_each(originals, copies)
    given_up = deployment.stand_ins[source.broker].given_up(source.address)
    # The broker files the rejections of all a topic's subscriptions together.
    return [*found, *(_one_for_each(rejected, given_up) if source.address.is_topic else given_up)]


def _one_for_each(originals: Sequence[Message], candidates: Iterable[Message]) -> Iterator[Message]:
    # One side may show a payload where the other has its pointer; a copy may have lost its id.
    bodies = {message.id: message.body for message in originals if message.id is not None}
    wanted = Counter(message.body for message in originals)
    for message in candidates:
        body = message.body if wanted[message.body] else bodies.get(message.id or "")
        if body is not None and wanted[body]:
            wanted[body] -= 1
            yield message
