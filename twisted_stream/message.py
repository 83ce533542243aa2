"""A message as handlers and tests see it."""

from collections.abc import Mapping
from typing import Any, TypeVar, overload

from twisted_stream.codecs import Codec, codec_for, decode_error, decoder_for
from twisted_stream.codecs.event_modes import is_structured, read_event
from twisted_stream.codecs.interface import is_envelope
from twisted_stream.headers import CONTENT_TYPE, MESSAGE_ID, PARTITION_KEY

T = TypeVar("T")

Headers = Mapping[str, Any]
"""Values are ``str``, ``bytes`` or numbers; AMQP has more types, which arrive as they are."""


class Message:
    """A body, its headers, and what the broker says of it."""

    body: bytes
    _headers: Headers | None = None

    def __init__(self, body: bytes, headers: Headers | None = None) -> None:
        self.body = body
        self._headers = headers

    @property
    def headers(self) -> Headers:
        if self._headers is None:
            self._headers = self._read_headers()
        return self._headers

    def header(self, name: str) -> Any:
        """One header, or ``None``. Where it is absent, this can cost far less than ``headers``."""
        return self.headers.get(name)

    @property
    def id(self) -> str | None:
        """AMQP's ``message-id``, or SQS's ``MessageId``."""
        return _text(self.headers.get(MESSAGE_ID))

    @property
    def key(self) -> str | None:
        """The ``key`` that the message was published with."""
        key = self.headers.get(PARTITION_KEY)
        return key.decode(errors="backslashreplace") if isinstance(key, bytes) else _text(key)

    @property
    def sent_at(self) -> float | None:
        """When the message was published, in seconds since the epoch, where that is known."""
        return None

    @property
    def expires_at(self) -> float | None:
        """When the message stops being worth handling, in seconds since the epoch, if it does."""
        return None

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The broker's own fields: AMQP's header and annotations, SQS's system attributes."""
        return {}

    @overload
    def decode(self, payload_type: type[T], codec: Codec | None = None) -> T: ...
    @overload
    def decode(self, payload_type: object = ..., codec: Codec | None = None) -> Any: ...
    def decode(self, payload_type: object = Any, codec: Codec | None = None) -> Any:
        """The body, or an envelope's content, as ``payload_type``; or ``DecodeError``."""
        try:
            content = self._content_for(codec)
        except Exception as error:
            raise decode_error(error) from None
        decode = decoder_for(codec or codec_for(content.header(CONTENT_TYPE)), payload_type)
        try:
            return decode(content.body)
        except Exception as error:
            raise decode_error(error) from None

    def _content_for(self, codec: Any) -> "Message":
        if is_envelope(codec):
            opened: Message = codec.open(self)
            return opened
        if codec is None and is_structured(self.header(CONTENT_TYPE)):
            return Message(*read_event(self.body, self.headers))
        return self

    def _read_headers(self) -> Headers:
        return {}

    def __repr__(self) -> str:
        return f"<Message id={self.id!r}, {len(self.body)} bytes>"


def _text(value: object) -> str | None:
    if value is None:
        return None
    return value.hex() if isinstance(value, bytes) else str(value)
