"""Finding and framing the body in an encoded message.

Proton keeps only the last of several data sections, and does not say whether a message has a
header, so the sections are walked here. What is inside them is still Proton's to read.
"""

import re
from struct import Struct
from typing import Any

import msgspec
import proton

from twisted_stream.amqp import decimals
from twisted_stream.amqp.native import Values

HEADER = 0x70
ANNOTATIONS = 0x72
DATA = 0x75
SEQUENCE = 0x76
VALUE = 0x77

NULL_BODY = b"\x00\x53\x77\x40"
DURABLE = b"\x00\x53\x70\xc0\x02\x01\x41"
"""The shortest header section that says so."""
BINARY, STRING = b"\x00\x53\x75\xb0", b"\x00\x53\x77\xb1"
frame = Struct(">4sI").pack
"""What goes before a body, given one of those two and its size."""

_SYMBOLIC = {
    b"amqp:header:list": HEADER,
    b"amqp:delivery-annotations:map": 0x71,
    b"amqp:message-annotations:map": 0x72,
    b"amqp:properties:list": 0x73,
    b"amqp:application-properties:map": 0x74,
    b"amqp:data:binary": DATA,
    b"amqp:amqp-sequence:list": SEQUENCE,
    b"amqp:amqp-value:*": VALUE,
    b"amqp:amqp-value:map": VALUE,
    b"amqp:footer:map": 0x78,
}
_FIXED_WIDTHS = {0x40: 0, 0x50: 1, 0x60: 2, 0x70: 4, 0x80: 8, 0x90: 16}
_OCTETS = {0xA0, 0xB0, 0xA1, 0xB1, 0xA3, 0xB3}
_SIZE = Struct(">I")
_read_size = _SIZE.unpack_from
# The ninth of the properties is a timestamp before a timestamp or a null, or else ends the list.
_INNER_EXPIRY = re.compile(rb"\x83(?:\x00\x00|\xff\xff).{6}[\x83\x40]", re.DOTALL).search
_LAST_EXPIRY = re.compile(rb"\x09(?:(?<=[st]\xc0..)|(?<=[st]\xd0.{8}))", re.DOTALL).search


def split(encoded: bytes, at: int = 0) -> tuple[int, bytes]:
    """Return where the body's sections begin, and the payload in them.

    A structured body comes back as JSON. A malformed message is all payload, at offset -1.
    ``at`` skips a header section that the caller knows.
    """
    try:
        # The common shapes, unrolled: this runs for every message.
        while encoded[at + 1] == 0x53:
            code, form = encoded[at + 2], encoded[at + 3]
            if code < DATA and 0xC0 <= form <= 0xC1:
                at += 5 + encoded[at + 4]
            elif code < DATA and 0xD0 <= form <= 0xD1:
                at += 8 + _read_size(encoded, at + 4)[0]
            elif code != DATA:
                break
            elif form == 0xA0 and at + 5 + encoded[at + 4] == len(encoded):
                return at, encoded[at + 5 :]
            elif form == 0xB0 and at + 8 + _read_size(encoded, at + 4)[0] == len(encoded):
                return at, encoded[at + 8 :]
            else:
                break
    except Exception:
        pass
    try:
        return _split_any(encoded)
    except Exception:
        return -1, encoded


def header_size(encoded: bytes) -> int:
    """The bytes of the header section, if any, in a message that is not malformed."""
    if not encoded:
        return 0
    code, value_at = _descriptor(encoded, 0)
    return _extent(encoded, value_at)[1] if code == HEADER else 0


def priority(encoded: bytes) -> int | None:
    """The priority that the header states, in a message that is not malformed."""
    try:
        stated = _header_fields(encoded)[1]
    except Exception:
        return None
    return stated if isinstance(stated, int) else None


def with_priority(encoded: bytes, priority: int) -> bytes:
    """One of Proton's messages, with a header that states this priority."""
    fields = _header_fields(encoded)
    fields[1:2] = [proton.ubyte(priority)]
    data = Values()
    data.put_object(proton.Described(proton.ulong(HEADER), fields))
    return bytes(data.encode()) + encoded[header_size(encoded) :]


def _header_fields(encoded: bytes) -> list[Any]:
    return list(_structure([encoded[: header_size(encoded)]]).value)


def may_expire(envelopes: bytes) -> bool:
    """A quick test for an absolute-expiry-time in any of them. It misses none before AD 9999."""
    return bool(_INNER_EXPIRY(envelopes) or (b"\x09" in envelopes and _LAST_EXPIRY(envelopes)))


def before_body(encoded: bytes) -> dict[int, bytes]:
    """The sections before the body, by their codes, in a message that is not malformed."""
    at, found = 0, {}
    while at < len(encoded):
        code, value_at = _descriptor(encoded, at)
        if code >= DATA:
            break
        end = _extent(encoded, value_at)[1]
        found[code], at = encoded[at:end], end
    return found


def _split_any(encoded: bytes) -> tuple[int, bytes]:
    at, body_at = 0, None
    octets: list[bytes] = []
    structures: list[bytes] = []
    while at < len(encoded):
        code, value_at = _descriptor(encoded, at)
        start, end = _extent(encoded, value_at)
        if code >= DATA and body_at is None:
            body_at = at
        if code in (DATA, VALUE) and encoded[value_at] in _OCTETS:
            octets.append(encoded[start:end])
        elif code in (SEQUENCE, VALUE) and encoded[value_at] != 0x40:
            structures.append(encoded[value_at:end])
        at = end
    payload = _to_json(_structure(structures)) if structures else b"".join(octets)
    return at if body_at is None else body_at, payload


def _descriptor(encoded: bytes, at: int) -> tuple[int, int]:
    """A section's code, and where its value begins."""
    if encoded[at] != 0:
        raise ValueError("not a section")
    start, end = _extent(encoded, at + 1)
    name = encoded[start:end]
    code = _SYMBOLIC[name] if encoded[at + 1] in _OCTETS else int.from_bytes(name)
    if not HEADER <= code <= 0x78:
        raise ValueError("not a section")
    return code, end


def _extent(encoded: bytes, at: int) -> tuple[int, int]:
    """Where a value's content begins and ends."""
    while encoded[at] == 0:
        at = _extent(encoded, at + 1)[1]
    category = encoded[at] & 0xF0
    if category in _FIXED_WIDTHS:
        start, size = at + 1, _FIXED_WIDTHS[category]
    elif category & 0x10:
        start, size = at + 5, _read_size(encoded, at + 1)[0]
    else:
        start, size = at + 2, encoded[at + 1]
    if start + size > len(encoded):
        raise ValueError("cut short")
    return start, start + size


def _structure(parts: list[bytes]) -> Any:
    """One value, or several sequences joined."""
    # One container, so that Proton's cap of 65,535 values holds for the message as a whole.
    data = Values()
    for part in parts:
        data.decode(part)
    data.rewind()
    values = [data.get_object() for _ in iter(data.next, None)]
    return values[0] if len(values) == 1 else [item for sequence in values for item in sequence]


def _plain(value: Any) -> Any:
    if isinstance(value, proton.Described):
        return value.value
    if type(value) in decimals.FORMATS:
        return decimals.read(value)
    for base in (str, int, float):
        if isinstance(value, base):
            return base(value)
    raise TypeError(type(value).__name__)


_to_json = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number").encode
