"""Every error that the kit raises or hands to a Deferred."""

from typing import Any

CREATE_IT = "declare it, or set create=True on its descriptor"
USE_THE_OUTBOX = "the outbox (twisted_stream.sql) keeps any delay"


class StreamError(Exception):
    """The base of the kit's errors."""


class ConfigError(StreamError):
    """A mistake in a declaration, an argument or a config file."""


class DecodeError(StreamError):
    """A body is not a value of the type that was asked for."""


class Ignored(DecodeError):
    """An envelope holds nothing for a handler, so its message is logged and acked."""


class EncodeError(StreamError):
    """A payload cannot be written by the codec."""


class HandlerTimeout(StreamError, TimeoutError):
    """A handler ran past its ``timeout``."""


class Quarantined(StreamError):
    """A message was given up unrun, since the process kept dying while it ran alone."""


class ServiceStopped(StreamError):
    """The service stopped before the work was done."""


class PublishTimeout(StreamError, TimeoutError):
    """No confirmation came in time. The broker may or may not have the message."""


class PublishAllError(StreamError):
    """Some messages of a ``publish_all`` failed. The broker has accepted all the others."""

    failures: dict[int, BaseException]
    """Why each failed, by its position among the payloads, in order."""
    payloads: list[Any]
    """Those that failed, in the same order."""


class RequestTimeout(StreamError, TimeoutError):
    """No reply came in time."""


class BrokerError(StreamError):
    """A broker did not do what it was asked."""


class Unavailable(BrokerError):
    """The broker is out of reach or overloaded; a later try may work."""


class NotFound(BrokerError):
    """The queue or topic does not exist."""


class AccessDenied(BrokerError):
    """The broker refused the credentials, or their right to do this."""


class Refused(BrokerError):
    """The broker does not take this message or request as it stands."""
