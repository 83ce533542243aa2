"""Giving each delivery its payload."""

from collections.abc import Iterable

from twisted_stream.codecs import decode_error
from twisted_stream.codecs.payload_types import Decoder
from twisted_stream.interfaces import Delivery
from twisted_stream.runtime.consume.policy import Undecodable


def decode_all(deliveries: Iterable[Delivery], decode: Decoder) -> bool:
    """Returns whether every body decoded. One that did not has an ``Undecodable`` payload."""
    clean = True
    for delivery in deliveries:
        try:
            delivery.payload = decode(delivery.body)
        except Exception as error:
            delivery.payload = Undecodable(decode_error(error))
            clean = False
    return clean
