"""An app's subscribers as one environment runs them. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from twisted_stream.app import App
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, IReplyingBroker
from twisted_stream.interfaces.address import same_place
from twisted_stream.runtime.destinations import Destinations, Place


@dataclass(frozen=True)
class Binding:
    """A subscriber with the environment's options, and the places that its names stand for."""

    subscriber: Subscriber
    source: Place
    dead_letter: Place | None
    reply_to: Place | None

    @property
    def name(self) -> str:
        return self.subscriber.name

    @property
    def topics(self) -> list[Place]:
        """The topics that the source's descriptor subscribes it to."""
        source = self.source
        return [Place(topic, source.broker) for topic in source.address.subscribed_topics]


def bind_all(
    app: App, destinations: Destinations, tuning: Mapping[str, Mapping[str, Any]]
) -> dict[str, Binding]:
    subscribers = {each.name: each for each in app.subscribers()}
    for name in tuning:
        if name not in subscribers:
            raise no_such_subscriber(name, subscribers)
    return {name: bind(each, destinations, tuning.get(name)) for name, each in subscribers.items()}


def bind(
    subscriber: Subscriber, destinations: Destinations, changes: Mapping[str, Any] | None
) -> Binding:
    if changes:
        source = subscriber.source
        if isinstance(source, str):
            # Only a descriptor has options such as credit.
            source = destinations.brokers[destinations.locate(source).broker].queue(source)
        subscriber = subscriber.tuned(source, changes)
    try:
        return _located(subscriber, destinations)
    except ConfigError as error:
        raise subscriber.mistake(error) from None


def no_such_subscriber(name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f'there is no subscriber "{name}"; there are: {", ".join(known) or "none"}')


def _located(subscriber: Subscriber, destinations: Destinations) -> Binding:
    def target(option: str, destination: object) -> Place | None:
        if not isinstance(destination, Address | str):
            return None
        place = destinations.locate(destination, source.broker)
        if place.broker == source.broker and same_place(place.address, source.address):
            raise ConfigError(f'{option} is the source itself, "{source.address.name}"')
        return place

    source = destinations.locate(subscriber.source)
    source.address.check_source(subscriber.batch_size)
    dead_letter = target("dead_letter", subscriber.options["dead_letter"])
    if dead_letter and source.address.create and dead_letter.broker == source.broker:
        dead_letter = Place(replace(dead_letter.address, create=True), source.broker)
    reply_to = target("reply_to", subscriber.options["reply_to"])
    answers = reply_to or IReplyingBroker.providedBy(destinations.brokers[source.broker])
    if subscriber.signature.reply_types and not answers:
        raise ConfigError("the handler is annotated to return a reply, but has no reply_to")
    return Binding(subscriber, source, dead_letter, reply_to)
