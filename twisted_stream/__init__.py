"""Typed message handlers on AMQP 1.0 and Amazon SQS/SNS, for Twisted."""

from typing import TYPE_CHECKING, Any

from twisted_stream.app import App
from twisted_stream.backoff import Backoff
from twisted_stream.codecs import Cbor, ICodec, Json, MessagePack, Raw
from twisted_stream.codecs.cloud_events import CloudEvents
from twisted_stream.codecs.s3_events import S3Event, S3Events, S3Record
from twisted_stream.context import CallNext, Context, Handled, Publication, PublishNext
from twisted_stream.errors import (
    AccessDenied,
    BrokerError,
    ConfigError,
    DecodeError,
    EncodeError,
    HandlerTimeout,
    Ignored,
    NotFound,
    PublishAllError,
    PublishTimeout,
    Quarantined,
    Refused,
    RequestTimeout,
    ServiceStopped,
    StreamError,
    Unavailable,
)
from twisted_stream.interfaces import IBroker
from twisted_stream.limits import Breaker, Rate
from twisted_stream.message import Message
from twisted_stream.outcome import BROKER, DISCARD, FAIL_FAST, Outcome
from twisted_stream.router import IHandler, Router
from twisted_stream.runtime.service import StreamService

__all__ = [
    "BROKER",
    "DISCARD",
    "FAIL_FAST",
    "AccessDenied",
    "App",
    "Backoff",
    "Breaker",
    "BrokerError",
    "CallNext",
    "Cbor",
    "CloudEvents",
    "ConfigError",
    "Context",
    "DecodeError",
    "EncodeError",
    "Handled",
    "HandlerTimeout",
    "IBroker",
    "ICodec",
    "IHandler",
    "Ignored",
    "Json",
    "Message",
    "MessagePack",
    "NotFound",
    "Outcome",
    "Publication",
    "PublishAllError",
    "PublishNext",
    "PublishTimeout",
    "Publisher",
    "Quarantined",
    "Rate",
    "Raw",
    "Refused",
    "RequestTimeout",
    "Router",
    "S3Event",
    "S3Events",
    "S3Record",
    "ServiceStopped",
    "StreamError",
    "StreamService",
    "Unavailable",
]

if TYPE_CHECKING:
    from twisted_stream.publisher import Publisher
else:
    # Loaded on first use, so that a service pays nothing for it.
    def __getattr__(name: str) -> Any:
        if name != "Publisher":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from twisted_stream.publisher import Publisher

        return Publisher
