"""An AsyncAPI 3 description of a service."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from twisted_stream.backoff import Backoff
from twisted_stream.codecs import Codec, encode
from twisted_stream.headers import REPLY_TO
from twisted_stream.interfaces import IReplyingBroker
from twisted_stream.ops.asyncapi_schemas import Json, Mode, Schemas, free_key, type_name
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
    for binding in service.plugin_host.bindings.values():
        document.receive(binding)
    for publication, place in zip(app.publications, service.plugin_host.publications, strict=True):
        document.send(place, publication.payload_type)
    info = {"title": str(app.name), "version": str(app.version), "description": app.description}
    return {
        "asyncapi": "3.0.0",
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

    def receive(self, binding: Binding) -> None:
        subscriber = binding.subscriber
        channel = self._channel(binding.source)
        payload_types = [subscriber.signature.payload_type]
        operation = {
            "action": "receive",
            "title": subscriber.name,
            "description": inspect.getdoc(getattr(subscriber.handler, "func", subscriber.handler)),
            **self._carrying(channel, payload_types, subscriber.options["codec"], "validation"),
            "reply": self._reply(binding),
            "x-when": {name: sorted(it) for name, it in subscriber.conditions.items()} or None,
            "x-retry-policy": _retry_policy(binding),
        }
        _add(self.operations, subscriber.name, present(operation))

    def send(self, place: Place, payload_type: Any) -> None:
        channel = self._channel(place)
        carried = self._carrying(channel, [payload_type], self._service.app.codec, "serialization")
        _add(self.operations, f"send_{channel}", {"action": "send", **carried})

    def _reply(self, binding: Binding) -> Json | None:
        subscriber = binding.subscriber
        types = subscriber.signature.reply_types
        if binding.reply_to is not None:
            channel = self._channel(binding.reply_to)
            return self._carrying(
                channel, types or [Any], subscriber.options["codec"], "serialization"
            )
        broker = binding.source.broker
        if not (types and IReplyingBroker.providedBy(self._service.brokers[broker])):
            return None
        channel = self._new_channel(f"{subscriber.name}_reply", broker, {"address": None})
        return {
            "address": {"location": f"$message.header#/{REPLY_TO}"},
            **self._carrying(channel, types, subscriber.options["codec"], "serialization"),
        }

    def _channel(self, place: Place) -> str:
        address = place.address
        identity = (place.broker, address.is_topic, address.name)
        if identity not in self._channel_keys:
            fields = {
                "title": address.name,
                "address": None if _NOT_LITERAL.search(address.name) else address.name,
                "x-kind": "topic" if address.is_topic else "queue",
            }
            self._channel_keys[identity] = self._new_channel(address.name, place.broker, fields)
        return self._channel_keys[identity]

    def _new_channel(self, name: str, broker: str, fields: Json) -> str:
        servers = [_ref("servers", self._server_keys[broker])]
        return _add(self.channels, name, {**fields, "servers": servers, "messages": {}})

    def _carrying(self, channel: str, types: Iterable[Any], codec: Codec, mode: Mode) -> Json:
        """Put a message for each type on the channel, and return the references to them."""
        known = self.channels[channel]["messages"]
        keys: dict[str, None] = {}
        for payload_type in types:
            message = self._message(payload_type, codec, mode)
            same = (key for key, each in known.items() if each == message)
            keys[next(same, None) or _add(known, message["name"], message)] = None
        return {
            "channel": _ref("channels", channel),
            "messages": [_ref("channels", channel, "messages", key) for key in keys],
        }

    def _message(self, payload_type: Any, codec: Codec, mode: Mode) -> Json:
        content_type: str | None
        if payload_type is bytes:
            content_type = encode(codec, b"")[1] or "application/octet-stream"
            payload = {"type": "string", "format": "binary"}
        else:
            content_type = encode(codec, "")[1] if payload_type is str else codec.content_type
            payload = self.schemas.of(payload_type, mode)
        name = "Message" if payload_type is Any else type_name(payload_type)
        return present({"name": name, "contentType": content_type, "payload": payload})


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
