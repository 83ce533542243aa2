"""Giving each delivery its handler and its payload."""

from collections.abc import Sequence

from twisted_stream.codecs import decode_error
from twisted_stream.declaration.subscriber import NO_ID
from twisted_stream.errors import DecodeError
from twisted_stream.interfaces import Delivery
from twisted_stream.runtime.consume.handlers import Handler, Handlers
from twisted_stream.runtime.consume.policy import Unrun, is_undecodable


def decode_all(deliveries: Sequence[Delivery], handlers: Handlers) -> bool:
    """Returns ``True`` if each is known to have a payload. One that has none has an ``Unrun``."""
    clean = True
    decode = None if handlers.chooses else handlers.lead.decode
    for delivery in deliveries:
        if delivery.payload is not None:
            if type(delivery.payload) is DecodeError:
                delivery.payload = Unrun(delivery.payload)
            clean = False
            continue
        try:
            read = decode or _handler_for(delivery, handlers).decode
            delivery.payload = read((delivery.opened or delivery).body)
        except BaseException as error:
            delivery.payload = unrun(error)
            clean = False
    return clean


def forget_payloads(deliveries: Sequence[Delivery]) -> None:
    """For a rerun, since the handler may have changed the payloads that it was given."""
    for delivery in deliveries:
        if not is_undecodable(delivery.payload):
            delivery.payload = None


def unrun(error: BaseException) -> Unrun:
    """For what went wrong in reading a body."""
    if isinstance(error, Exception) and not isinstance(error, DecodeError | MemoryError):
        return Unrun(decode_error(error))
    # Neither a full memory nor an exit is a verdict on the body.
    error.__context__ = None
    return Unrun(error.with_traceback(None))


def _handler_for(delivery: Delivery, handlers: Handlers) -> Handler:
    if delivery.handler is None:
        message = delivery.opened or delivery
        if handlers.open is not None:
            message = handlers.open(message)
        delivery.handler = handlers.choose(message)
        if delivery.handler is None:
            raise DecodeError(handlers.describe_mismatch(message))
        if message is not delivery:
            delivery.opened = message
        if delivery.handler.needs_id and not delivery.id:
            raise DecodeError(f"{NO_ID}; set inbox to a function from payload to key")
    return handlers.of(delivery)
