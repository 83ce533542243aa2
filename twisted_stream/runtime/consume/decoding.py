"""Giving each delivery its payload."""

from collections.abc import Sequence

from twisted_stream.codecs import decode_error
from twisted_stream.codecs.payload_types import Decoder
from twisted_stream.errors import DecodeError
from twisted_stream.interfaces import Delivery
from twisted_stream.runtime.consume.policy import Unrun, is_undecodable


def decode_all(deliveries: Sequence[Delivery], decode: Decoder) -> bool:
    """Returns whether each has a payload. One that has none has an ``Unrun`` instead."""
    clean = True
    for delivery in deliveries:
        if delivery.payload is not None:
            if type(delivery.payload) is DecodeError:
                delivery.payload = Unrun(delivery.payload)
            clean = False
            continue
        try:
            delivery.payload = decode(delivery.body)
        except BaseException as error:
            delivery.payload = Unrun(_explained(error))
            clean = False
    return clean


def forget_payloads(deliveries: Sequence[Delivery]) -> None:
    """For a rerun, since the handler may have changed the payloads that it was given."""
    for delivery in deliveries:
        if not is_undecodable(delivery.payload):
            delivery.payload = None


def _explained(error: BaseException) -> BaseException:
    if isinstance(error, Exception) and not isinstance(error, MemoryError):
        return decode_error(error)
    # Neither a full memory nor an exit is a verdict on the body.
    return error.with_traceback(None)
