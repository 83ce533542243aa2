"""AsyncAPI's message objects: a payload as it travels, in its envelope and with its headers."""

from collections.abc import Iterable, Mapping
from typing import Any

from twisted_stream.codecs import Codec
from twisted_stream.codecs import event_modes as modes
from twisted_stream.codecs.annotations import bare
from twisted_stream.codecs.cloud_events import CloudEvents
from twisted_stream.codecs.interface import content_type_of, is_envelope
from twisted_stream.codecs.s3_events import S3BridgedEvent, S3Event, S3Events, S3Notification
from twisted_stream.interfaces import Address
from twisted_stream.ops.asyncapi_schemas import Json, Mode, Schemas, type_name
from twisted_stream.plumbing.values import present

Conditions = Mapping[str, Iterable[str]]


def message_of(
    schemas: Schemas, payload_type: Any, codec: Codec, mode: Mode, at: Address, when: Conditions
) -> Json:
    """What is read or written ``at`` a place, as far as ``when`` matches it."""
    is_read = mode == "validation"
    headers = {name: _one_of(values) for name, values in sorted(when.items())}
    message: Json = {"name": "Message" if payload_type is Any else type_name(payload_type)}
    if isinstance(codec, CloudEvents):
        message |= _content(schemas, payload_type, codec.data, mode)
        own = {} if is_read else {"source": codec.source, "type": codec.type_of(bare(payload_type))}
        attributes = _attributes(present(own), headers)
        headers = {name: it for name, it in headers.items() if not name.startswith(modes.SHOWN)}
        if at.has_event_binding:
            headers |= {modes.ON_AMQP + name: it for name, it in attributes.items()}
        else:
            event = _object(attributes)
            event["properties"] |= _data(message, is_text=payload_type is str)
            message |= {"contentType": modes.STRUCTURED, "payload": event}
    elif isinstance(codec, S3Events):
        message |= _content(schemas, payload_type, codec, mode)
        if is_read or bare(payload_type) is S3Event:
            forms = [S3Notification, S3BridgedEvent] if is_read else [S3Notification]
            message["payload"] = {"anyOf": [schemas.of(form, mode) for form in forms]}
    else:
        message |= _content(schemas, payload_type, codec, mode)
        if is_read and is_envelope(codec):
            message["x-envelope"] = type(codec).__name__
            message["description"] = "The payload and the headers are those inside an envelope."
    return message | ({"headers": _object(headers)} if headers else {})


def _content(schemas: Schemas, payload_type: Any, codec: Codec, mode: Mode) -> Json:
    content_type = content_type_of(codec, payload_type)
    if payload_type is bytes:
        return {"contentType": content_type, "payload": {"type": "string", "format": "binary"}}
    # An S3Event is not what travels, so its schema would be a stray.
    is_made = isinstance(codec, S3Events) and bare(payload_type) is S3Event
    return {
        "contentType": content_type,
        "payload": {} if is_made else schemas.of(payload_type, mode),
    }


def _attributes(own: Mapping[str, str], headers: Mapping[str, Json]) -> Json:
    """The attributes that every such CloudEvent has."""
    attributes: Json = {name: {"type": "string"} for name in modes.REQUIRED}
    attributes |= {k: _one_of([v]) for k, v in {"specversion": modes.VERSION, **own}.items()}
    shown = {name: it for name, it in headers.items() if name.startswith(modes.SHOWN)}
    return attributes | {name.removeprefix(modes.SHOWN): it for name, it in shown.items()}


def _data(content: Json, is_text: bool) -> Json:
    labelled = {modes.DATA_TYPE: {"type": "string", "examples": [content["contentType"]]}}
    if is_text or modes.is_json(content["contentType"]):
        return labelled | {"data": content["payload"]}
    encoded = {"type": "string", "contentEncoding": "base64", "x-decoded": content["payload"]}
    return labelled | {"data_base64": encoded}


def _one_of(values: Iterable[str]) -> Json:
    return {"type": "string", "enum": sorted(values)}


def _object(required: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": dict(required)}
