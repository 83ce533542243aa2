"""From a name on the command line, or in a dead letter, to a place on a broker."""

from difflib import get_close_matches

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.aws.address import AwsAddress, SnsTopic
from twisted_stream.errors import ConfigError, NotFound
from twisted_stream.interfaces import Address
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.service import StreamService


def identity(place: Place) -> tuple[str, bool, str]:
    """Equal for the descriptors of one place, be they a name, a URL or an ARN."""
    address = place.address
    name = address.location.short_name if isinstance(address, AwsAddress) else address.name
    return place.broker, address.is_topic, name


def is_fifo(address: Address) -> bool:
    return isinstance(address, AwsAddress) and address.fifo


def find(
    service: StreamService,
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
    names = ", ".join(service.brokers)
    if broker is not None and broker not in service.brokers:
        raise ConfigError(f'{option}: the config has no broker "{broker}"; it has: {names}')
    real = service.plugin_host.destinations.locate(name, next(iter(service.brokers))).address.name
    named = [
        place
        for place in service.plugin_host.declared_places()
        if real in (place.address.name, identity(place)[2]) and broker in (None, place.broker)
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
    home = broker or near or _only_broker_for(service, real)
    if home is None:
        guess = _guess(service, real)
        raise ConfigError(f'the app does not name "{name}"{guess}; give {option}, one of: {names}')
    return Place(_describe(service, home, real, bool(topic)), home)


def find_source(service: StreamService, name: str, dead_letters: Place) -> Place:
    """The queue that a dead letter names. That is a real name, so ``[names]`` does not apply."""
    senders = [
        each.source
        for each in service.plugin_host.bindings.values()
        if each.dead_letter
        and identity(each.dead_letter) == identity(dead_letters)
        and each.source.address.name == name
        and not each.source.address.is_topic
    ]
    if len({place.broker for place in senders}) > 1:
        raise ConfigError(f'"{name}" is on several brokers; give --to and --to-broker')
    home = dead_letters.broker
    return senders[0] if senders else Place(_describe(service, home, name, False), home)


def missing(service: StreamService, place: Place) -> NotFound:
    """In place of the broker's error, whose advice to create the queue is meant for a service."""
    name = place.address.name
    guess = _guess(service, name)
    return NotFound(f'the queue "{name}" does not exist on broker {place.broker}{guess}')


def refuse_if_live(service: StreamService, place: Place) -> None:
    """Refuse a subscriber's own queue, given in place of the one that has its dead letters."""
    here, everyone = identity(place), service.plugin_host.bindings.values()
    targets = [(each.source, each.dead_letter) for each in everyone if each.dead_letter]
    if any(identity(target) == here for _, target in targets):
        return
    for source, target in targets:
        if identity(source) == here:
            raise ConfigError(
                f'a subscriber reads "{place.address.name}", and its dead letters go to '
                f'"{target.address.name}"; name that queue, or give --to to move these messages'
            )


def _guess(service: StreamService, name: str) -> str:
    known = {place.address.name for place in service.plugin_host.declared_places()}
    close = [] if name in known else get_close_matches(name, known, n=1, cutoff=0.8)
    return f' (did you mean "{close[0]}"?)' if close else ""


def _only_broker_for(service: StreamService, name: str) -> str | None:
    is_aws = name.startswith(("arn:", "https://", "http://"))
    fitting = [key for key, each in service.brokers.items() if each.kind == "sqs" or not is_aws]
    return fitting[0] if len(fitting) == 1 else None


def _describe(service: StreamService, home: str, name: str, topic: bool) -> Address:
    broker = service.brokers[home]
    if broker.kind == "sqs":
        is_topic = topic or SnsTopic(name).location.form == "arn"
        return SnsTopic(name) if is_topic else broker.queue(name)
    return AmqpAddress.topic(name) if topic else broker.queue(name)
