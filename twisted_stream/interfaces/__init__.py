"""The broker contract: all that a kind of broker implements, in this package or another."""

from twisted_stream.errors import (
    AccessDenied,
    BrokerError,
    ConfigError,
    NotFound,
    Refused,
    Unavailable,
)
from twisted_stream.interfaces.address import Address, Destination, TraceNames, name_of
from twisted_stream.interfaces.broker import (
    Capabilities,
    IBroker,
    IRecipient,
    IReplyingBroker,
    ISender,
    ISubscription,
)
from twisted_stream.interfaces.config import (
    BrokerTable,
    File,
    Flag,
    Name,
    Seconds,
    Table,
    Text,
    Whole,
)
from twisted_stream.interfaces.delivery import Delivery
from twisted_stream.interfaces.kind import BrokerKind, LocalServer, StandIn
from twisted_stream.interfaces.outgoing import Outgoing
from twisted_stream.message import Message

__all__ = [
    "AccessDenied",
    "Address",
    "BrokerError",
    "BrokerKind",
    "BrokerTable",
    "Capabilities",
    "ConfigError",
    "Delivery",
    "Destination",
    "File",
    "Flag",
    "IBroker",
    "IRecipient",
    "IReplyingBroker",
    "ISender",
    "ISubscription",
    "LocalServer",
    "Message",
    "Name",
    "NotFound",
    "Outgoing",
    "Refused",
    "Seconds",
    "StandIn",
    "Table",
    "Text",
    "TraceNames",
    "Unavailable",
    "Whole",
    "name_of",
]
