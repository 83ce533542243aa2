"""Applying an environment's changes to the options that an app declares."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from twisted_stream.app import App
from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import ConfigError
from twisted_stream.runtime.routing import Routing


def tuned_subscribers(
    app: App, routing: Routing, tuning: Mapping[str, Mapping[str, Any]]
) -> list[Subscriber]:
    subscribers = {each.name: each for each in app.subscribers()}
    for name, changes in tuning.items():
        if name not in subscribers:
            raise no_such_subscriber(name, subscribers)
        subscribers[name] = tuned(subscribers[name], routing, changes)
    return list(subscribers.values())


def tuned(subscriber: Subscriber, routing: Routing, changes: Mapping[str, Any]) -> Subscriber:
    if isinstance(subscriber.source, str):
        # Only a descriptor has options such as credit.
        broker = routing.brokers[routing.locate(subscriber.source).broker]
        subscriber = replace(subscriber, source=broker.queue(subscriber.source))
    return subscriber.tuned(changes)


def no_such_subscriber(name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f'there is no subscriber "{name}"; there are: {", ".join(known) or "none"}')
