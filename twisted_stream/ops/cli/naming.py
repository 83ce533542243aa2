"""From a name on the command line, or in a dead letter, to a place on a broker."""

from difflib import get_close_matches

from twisted_stream.errors import ConfigError, NotFound
from twisted_stream.ops.cli.session import Session
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.service import StreamService


def find(
    session: Session,
    name: str,
    broker: str | None,
    *,
    topic: bool | None,
    near: str | None = None,
    option: str = "--broker",
) -> Place:
    """``name`` is the code's or a real one. With ``topic=None`` it is whichever the app has.

    A name that the app does not know is on ``broker``, or else on ``near``.
    """
    service = session.service
    names = ", ".join(service.brokers)
    if broker is not None and broker not in service.brokers:
        raise ConfigError(f'{option}: the config has no broker "{broker}"; it has: {names}')
    real = session.destinations.locate(name, next(iter(service.brokers))).address.name
    named = [
        place
        for place in service.plugin_host.declared_places()
        if real in (place.address.name, place.address.short_name) and broker in (None, place.broker)
    ]
    queues = [place for place in named if not place.address.is_topic]
    topics = [place for place in named if place.address.is_topic]
    if topic is False and topics and not queues:
        raise ConfigError(f'"{name}" is a topic, which holds no messages; name a queue')
    known = topics if topic else queues or topics
    homes = list(dict.fromkeys(place.broker for place in known))
    if len(homes) == 1:
        return max(known, key=lambda place: place.address.create)
    if near in homes:
        return next(place for place in known if place.broker == near)
    if homes:
        raise ConfigError(f'"{name}" is on several brokers ({", ".join(homes)}); give {option}')
    home = broker or near or _only_broker_for(session, real)
    if home is None:
        guess = _guess(service, real)
        raise ConfigError(f'the app does not name "{name}"{guess}; give {option}, one of: {names}')
    return _undeclared(session, home, real, bool(topic))


def find_source(session: Session, name: str, dead_letters: Place) -> Place:
    """The queue that a dead letter names. That is a real name, so ``[names]`` does not apply."""
    senders = [
        each.source
        for each in session.service.plugin_host.bindings.values()
        if each.dead_letter
        and each.dead_letter.identity == dead_letters.identity
        and each.source.address.name == name
        and not each.source.address.is_topic
    ]
    if len({place.broker for place in senders}) > 1:
        raise ConfigError(f'"{name}" is on several brokers; give --to and --to-broker')
    return senders[0] if senders else _undeclared(session, dead_letters.broker, name, False)


def missing(service: StreamService, place: Place) -> NotFound:
    """In place of the broker's error, whose advice to create the queue is meant for a service."""
    name = place.address.name
    guess = _guess(service, name)
    return NotFound(f'the queue "{name}" does not exist on broker {place.broker}{guess}')


def refuse_if_live(service: StreamService, place: Place) -> None:
    """Refuse a subscriber's own queue, given in place of the one that has its dead letters."""
    here, everyone = place.identity, service.plugin_host.bindings.values()
    targets = [(each.source, each.dead_letter) for each in everyone if each.dead_letter]
    if any(target.identity == here for _, target in targets):
        return
    for source, target in targets:
        if source.identity == here:
            raise ConfigError(
                f'a subscriber reads "{place.address.name}", and its dead letters go to '
                f'"{target.address.name}"; name that queue, or give --to to move these messages'
            )


def _guess(service: StreamService, name: str) -> str:
    known = {place.address.name for place in service.plugin_host.declared_places()}
    close = [] if name in known else get_close_matches(name, known, n=1, cutoff=0.8)
    return f' (did you mean "{close[0]}"?)' if close else ""


def _only_broker_for(session: Session, name: str) -> str | None:
    is_url = name.startswith(("arn:", "https://", "http://"))
    fitting = [key for key, kind in session.config.kinds.items() if kind.has_urls or not is_url]
    return fitting[0] if len(fitting) == 1 else None


def _undeclared(session: Session, home: str, name: str, topic: bool) -> Place:
    kind, broker = session.config.kinds[home], session.service.brokers[home]
    return Place(kind.address(broker, name, topic), home)
