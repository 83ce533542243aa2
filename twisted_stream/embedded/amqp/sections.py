"""The little that the broker reads or changes in an encoded message.

Only the sections before the body are decoded. One that cannot be read counts as absent, so a
malformed message still reaches its consumer.
"""

from contextlib import suppress
from typing import Any

from proton import Data, DataException, Described, uint, ulong

_HEADER, _MESSAGE_ANNOTATIONS, _APPLICATION_PROPERTIES = 0x70, 0x72, 0x74
_CODES = {
    "amqp:header:list": _HEADER,
    "amqp:delivery-annotations:map": 0x71,
    "amqp:message-annotations:map": _MESSAGE_ANNOTATIONS,
    "amqp:properties:list": 0x73,
    "amqp:application-properties:map": _APPLICATION_PROPERTIES,
}
_TTL, _EXPIRY_TIME = (_HEADER, 2), (0x73, 8)
_JMS_FIELDS = {
    "JMSPriority": (_HEADER, 1),
    "JMSType": (0x73, 3),
    "JMSCorrelationID": (0x73, 5),
    "JMSXGroupID": (0x73, 10),
}
_DELIVERY_COUNT = 4
_DELIVERY_TIME = "x-opt-delivery-time"

UNREADABLE = (DataException, ValueError, TypeError, RecursionError)


def encode(descriptor: int, fields: list[Any]) -> bytes:
    data = Data()
    data.put_object(Described(ulong(descriptor), fields))
    return bytes(data.encode())


def decode(encoded: bytes | memoryview) -> tuple[Any, int]:
    """Return the first AMQP value and its size in bytes, or raise one of `UNREADABLE`."""
    data = Data()
    size = data.decode(encoded)
    return first_value(data), size


def first_value(data: Data) -> Any:
    data.rewind()
    return data.get_object() if data.next() else None


def with_failure_counted(encoded: bytes) -> bytes:
    """Raise the header's delivery-count by one, adding a header where there is none."""
    header, end = _section(encoded, _HEADER)
    fields = header if isinstance(header, list) else []
    fields += [None] * (_DELIVERY_COUNT + 1 - len(fields))
    count = fields[_DELIVERY_COUNT] if isinstance(fields[_DELIVERY_COUNT], uint) else 0
    fields[_DELIVERY_COUNT] = uint(min(count + 1, 0xFFFFFFFF))
    return encode(_HEADER, fields) + encoded[end:]


def is_selectable(name: str) -> bool:
    return name in _JMS_FIELDS or not name.startswith(("JMS", "AMQ", "m."))


def delivery_time(encoded: bytes) -> float | None:
    """When the message may first be delivered, in epoch seconds, if it says."""
    if _DELIVERY_TIME.encode() not in encoded:
        return None
    milliseconds = _map(encoded, _MESSAGE_ANNOTATIONS).get(_DELIVERY_TIME)
    return milliseconds / 1000 if isinstance(milliseconds, int) else None


def expires(encoded: bytes) -> bool:
    """Whether the message has a ttl or an absolute-expiry-time."""
    fields = ((_section(encoded, code)[0], at) for code, at in (_TTL, _EXPIRY_TIME))
    return any(isinstance(each, list) and any(each[at : at + 1]) for each, at in fields)


def selectable(encoded: bytes) -> dict[str, object]:
    """What a selector can name: the application properties, and the fields that JMS names."""
    found: dict[str, object] = {"JMSPriority": 4}
    for name, (code, at) in _JMS_FIELDS.items():
        fields = _section(encoded, code)[0]
        if isinstance(fields, list) and at < len(fields) and fields[at] is not None:
            found[name] = fields[at]
    return application_properties(encoded) | found


def application_properties(encoded: bytes) -> dict[str, object]:
    return _map(encoded, _APPLICATION_PROPERTIES)


def _map(encoded: bytes, code: int) -> dict[str, object]:
    value, _ = _section(encoded, code)
    return value if isinstance(value, dict) else {}


def _section(encoded: bytes, wanted: int) -> tuple[object, int]:
    """Return a section's value and the offset of its end, or `(None, 0)`."""
    view, offset = memoryview(encoded), 0
    with suppress(*UNREADABLE):
        while encoded.startswith(b"\x00", offset):
            descriptor, size = decode(view[offset + 1 :])
            code = _CODES.get(descriptor, descriptor)
            if not _HEADER <= code <= wanted:
                break
            offset += 1 + size
            if code == wanted:
                value, size = decode(view[offset:])
                return value, offset + size
            offset += Data().decode(view[offset:])
    return None, 0
