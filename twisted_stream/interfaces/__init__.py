"""The broker contract: all that a kind of broker implements, in this package or another."""

from twisted_stream.interfaces.address import Address, Destination, name_of
from twisted_stream.interfaces.broker import (
    Capabilities,
    IBroker,
    IRecipient,
    IReplyingBroker,
    ISender,
    ISubscription,
)
from twisted_stream.interfaces.delivery import Delivery
from twisted_stream.interfaces.outgoing import Outgoing

__all__ = [
    "Address",
    "Capabilities",
    "Delivery",
    "Destination",
    "IBroker",
    "IRecipient",
    "IReplyingBroker",
    "ISender",
    "ISubscription",
    "Outgoing",
    "name_of",
]
