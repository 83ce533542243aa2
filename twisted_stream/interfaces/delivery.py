"""A message that a broker has delivered, and the ways to settle it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.errors import DecodeError
from twisted_stream.headers import RETRY_COUNT, read_count
from twisted_stream.message import Headers, Message


class Understated(Exception):
    """A payload is longer than ``fetch`` was allowed to bring. ``size`` is what to allow."""

    def __init__(self, size: int | None) -> None:
        self.size = size


class Delivery(Message):
    """One delivery of a message. A broker subclasses it; the runtime settles it at most once.

    Settling only queues the work. The broker sees it through, logs what goes wrong, and calls
    ``on_settled`` once it has done all that it can. Settling a lost delivery is harmless.
    """

    # Defaults live on the class: most deliveries never change them, and pay nothing.
    on_settled: Callable[[], None] | None = None
    settle_error: Exception | None = None
    """Set before ``on_settled`` if the broker could not carry the settlement out."""
    lost = False
    """Set by the broker once the message may be with somebody else."""
    stable_id: str | None = None
    """Names this very message across redeliveries, for deduplicating what derives from it."""

    remote_size: int | None = None
    """Set if the body only points to the payload: about how many bytes ``fetch`` will bring."""

    # The runtime's notes.
    reruns = 0
    due = 0.0
    payload: Any = None
    """A broker that knows a body to be no payload puts a ``DecodeError`` here."""
    lane: Any = None
    handler: Any = None
    opened: Message | None = None
    """What the handler reads, where that had to be fetched or unpacked. Copies do not use it."""
    opened_size = 0

    @property
    def attempt(self) -> int:
        return self.copied_attempts() + self.returns() + 1 + self.reruns

    def copied_attempts(self) -> int:
        """The attempts that were made before this copy of the message."""
        return read_count(self.header(RETRY_COUNT))

    def returns(self) -> int:
        """How many earlier deliveries of this copy the broker counts as attempts."""
        raise NotImplementedError

    def crashes(self) -> int:
        """How many earlier deliveries of this copy may have ended with their process."""
        return self.returns()

    def shared_returns(self) -> int | None:
        """Its returns of every kind, where an order makes its neighbours come back with it."""
        return None

    def is_worn(self) -> bool:
        """Whether it needs a fresh copy: more returns could discard it, or would go uncounted."""
        return False

    def retry_is_counted(self) -> bool:
        """Whether the delivery that follows ``retry`` will show a higher attempt."""
        return True

    def fetch(self, most: int | None = None) -> Deferred[Message]:
        """The payload that the body points to, with its headers. Can be cancelled.

        Fails with ``DecodeError`` if it can never be had, and otherwise with ``BrokerError``.
        Since ``remote_size`` is only the publisher's word, a payload of more than ``most`` bytes
        is not brought, and fails with ``Understated``.
        """
        raise NotImplementedError

    async def content(self) -> Message:
        """The payload and its headers, or the message as it is where nothing more can be had."""
        if self.remote_size is not None:
            with suppress(DecodeError):
                return await self.fetch()
        return self

    def accept(self) -> None:
        """Remove the message."""
        raise NotImplementedError

    def retry(self, delay: float) -> None:
        """Hand the message back as failed. ``delay`` is 0 unless the broker ``delays``."""
        raise NotImplementedError

    def reject(self) -> None:
        """Leave the message to the broker's dead-letter policy; where it has none, remove it."""
        raise NotImplementedError

    def expire(self) -> None:
        """Have the broker treat the message as expired."""
        self.reject()

    def release(self) -> None:
        """Hand the message back untried."""
        raise NotImplementedError

    def leave(self) -> None:
        """It stays unsettled until its subscription closes, so its body need not be kept."""


class ReceivedMessage(Message):
    """A delivery as users' code gets it: to be read, and not settled."""

    def __init__(self, delivery: Message, content: Message | None = None) -> None:
        self._delivery = delivery
        self._content: Message = content or getattr(delivery, "opened", None) or delivery
        self.body = self._content.body

    def header(self, name: str) -> Any:
        return self._content.header(name)

    @property
    def id(self) -> str | None:
        return self._delivery.id

    @property
    def key(self) -> str | None:
        return self._delivery.key

    @property
    def sent_at(self) -> float | None:
        return self._delivery.sent_at

    @property
    def expires_at(self) -> float | None:
        return self._delivery.expires_at

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._delivery.metadata

    def _read_headers(self) -> Headers:
        # A copy, so that what a handler does to it reaches no retry or dead letter.
        return dict(self._content.headers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReceivedMessage) and other._delivery is self._delivery

    def __hash__(self) -> int:
        return id(self._delivery)
