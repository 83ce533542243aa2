"""An AsyncAPI 3.1 description of a service."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from twisted_stream.backoff import Backoff
from twisted_stream.codecs import Codec
from twisted_stream.headers import REPLY_TO
from twisted_stream.interfaces import Address, IReplyingBroker
from twisted_stream.ops.asyncapi_messages import message_of
from twisted_stream.ops.asyncapi_schemas import Json, Schemas, free_key
from twisted_stream.outcome import DISCARD, Outcome
from twisted_stream.plumbing.values import present, seconds
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.service import StreamService

# AsyncAPI reads braces in an address as a parameter, and forbids a query or a fragment.
_NOT_LITERAL = re.compile(r"[{}?#]")


def asyncapi(service: StreamService) -> dict[str, Any]:
    """The document, ready for ``json.dumps``. It needs no I/O, and no started service."""
    app = service.app
    document = _Document(service)
    bindings = service.plugin_host.bindings.values()
    readers: dict[object, list[Binding]] = {}
    for binding in bindings:
        readers.setdefault(binding.source.identity, []).append(binding)
    for binding in bindings:
        document.receive(binding, readers[binding.source.identity])
    for together in readers.values():
        for topic in together[0].topics:
            document.subscribe(topic, together)
    for publication, place in zip(app.publications, service.plugin_host.publications, strict=True):
        document.send(place, publication.payload_type)
    info = {"title": str(app.name), "version": str(app.version), "description": app.description}
    return {
        "asyncapi": "3.1.0",
        "info": present(info),
        "servers": document.servers,
        "channels": document.channels,
        "operations": document.operations,
        "components": {"schemas": document.schemas.components},
    }


class _Document:
    """Gathers servers, channels and operations, each under a key of its own."""

    def __init__(self, service: StreamService) -> None:
        self.servers: Json = {}
        self.channels: Json = {}
        self.operations: Json = {}
        self.schemas = Schemas()
        self._service = service
        self._server_keys = {
            name: _add(self.servers, name, broker.describe())
            for name, broker in service.brokers.items()
        }
        self._channel_keys: dict[tuple[str, bool, str], str] = {}

    def receive(self, binding: Binding, neighbours: list[Binding]) -> None:
        """``neighbours`` are all who read its source."""
        subscriber, source = binding.subscriber, binding.source
        targets = {each.dead_letter and each.dead_letter.identity for each in neighbours}
        target = binding.dead_letter if len(targets) == 1 else None
        dead_letter = target.address if target and target.broker == source.broker else None
        operation = {
            "action": "receive",
            "title": subscriber.name,
            "description": inspect.getdoc(getattr(subscriber.handler, "func", subscriber.handler)),
            **self._carrying(self._channel(source, dead_letter), [self._taken_by(binding)]),
            "reply": self._reply(binding),
            "bindings": source.address.operation_bindings(source.address) or None,
            "x-when": {name: sorted(it) for name, it in subscriber.conditions.items()} or None,
            "x-retry-policy": _retry_policy(binding),
        }
        _add(self.operations, subscriber.name, present(operation))

    def subscribe(self, topic: Place, readers: list[Binding]) -> None:
        """The readers' queue takes a topic's messages."""
        queue, channel = readers[0].source.address, self._channel(topic)
        operation = {
            "action": "receive",
            **self._carrying(channel, map(self._taken_by, readers)),
            "bindings": queue.operation_bindings(topic.address) or None,
        }
        _add(self.operations, f"subscribe_{queue.short_name}_to_{channel}", present(operation))

    def send(self, place: Place, payload_type: Any) -> None:
        channel = self._channel(place)
        messages = self._written([payload_type], self._service.app.codec, place)
        operation = {"action": "send", **self._carrying(channel, messages)}
        _add(self.operations, f"send_{channel}", operation)

    def _reply(self, binding: Binding) -> Json | None:
        subscriber = binding.subscriber
        types, codec = subscriber.signature.reply_types, subscriber.options["codec"]
        if binding.reply_to is not None:
            messages = self._written(types or [Any], codec, binding.reply_to)
            return self._carrying(self._channel(binding.reply_to), messages)
        broker = binding.source.broker
        if not (types and IReplyingBroker.providedBy(self._service.brokers[broker])):
            return None
        channel = self._new_channel(f"{subscriber.name}_reply", broker, {"address": None})
        return {
            "address": {"location": f"$message.header#/{REPLY_TO}"},
            **self._carrying(channel, self._written(types, codec, binding.source)),
        }

    def _taken_by(self, binding: Binding) -> Json:
        subscriber, at = binding.subscriber, binding.source.address
        takes, codec = subscriber.signature.payload_type, subscriber.options["codec"]
        return message_of(self.schemas, takes, codec, "validation", at, subscriber.conditions)

    def _written(self, types: Iterable[Any], codec: Codec, to: Place) -> list[Json]:
        return [
            message_of(self.schemas, it, codec, "serialization", to.address, {}) for it in types
        ]

    def _channel(self, place: Place, dead_letter: Address | None = None) -> str:
        address = place.address
        identity = (place.broker, address.is_topic, address.name)
        if identity not in self._channel_keys:
            fields = {
                "title": address.name,
                "address": None if _NOT_LITERAL.search(address.name) else address.name,
                "x-kind": "topic" if address.is_topic else "queue",
            }
            self._channel_keys[identity] = self._new_channel(address.name, place.broker, fields)
        key = self._channel_keys[identity]
        # It may have been met first as the target of a reply, which knows less of it.
        if (dead_letter or "bindings" not in self.channels[key]) and (
            bindings := address.channel_bindings(dead_letter)
        ):
            self.channels[key]["bindings"] = bindings
        return key

    def _new_channel(self, name: str, broker: str, fields: Json) -> str:
        servers = [_ref("servers", self._server_keys[broker])]
        return _add(self.channels, name, {**fields, "servers": servers, "messages": {}})

    def _carrying(self, channel: str, messages: Iterable[Json]) -> Json:
        """Put the messages on the channel, and return the references to them."""
        known = self.channels[channel]["messages"]
        keys: dict[str, None] = {}
        for message in messages:
            same = (key for key, each in known.items() if each == message)
            keys[next(same, None) or _add(known, message["name"], message)] = None
        return {
            "channel": _ref("channels", channel),
            "messages": [_ref("channels", channel, "messages", key) for key in keys],
        }


def _retry_policy(binding: Binding) -> Json:
    """What the app and the config say. A broker's own limits cannot be known without I/O."""
    subscriber = binding.subscriber
    backoff, timeout = subscriber.options["backoff"], subscriber.options["timeout"]
    rate, breaker = subscriber.options["rate"], subscriber.options["breaker"]
    policy = {
        "maxAttempts": subscriber.options["max_attempts"],
        "backoff": asdict(backoff) if isinstance(backoff, Backoff) else "custom",
        "timeout": timeout and seconds("timeout", timeout),
        "deadLetter": binding.dead_letter and binding.dead_letter.address.name,
        "discard": subscriber.options["dead_letter"] is DISCARD or None,
        "rate": rate and asdict(rate),
        "breaker": breaker and {"after": breaker.after, "on": [it.__name__ for it in breaker.on]},
        "onError": _on_error(subscriber.options["on_error"]),
        "onDecodeError": _on_error(subscriber.options["on_decode_error"]),
    }
    return present(policy)


def _on_error(choice: object) -> Json | None:
    if isinstance(choice, Outcome):
        return present(
            {"outcome": choice.kind, "delay": choice.delay or None, "reason": choice.reason}
        )
    return None if choice is None else {"outcome": "fail-fast"}


def _add(entries: Json, name: str, entry: object) -> str:
    key = free_key(name, entries)
    entries[key] = entry
    return key


def _ref(*path: str) -> Json:
    return {"$ref": "/".join(["#", *path])}
