"""Fetching and unpacking the payloads that cannot be decoded as they arrive."""

import gzip
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from io import BytesIO
from itertools import filterfalse
from typing import Any

from twisted.internet.defer import CancelledError, Deferred
from twisted.python.failure import Failure

from twisted_stream.errors import BrokerError, DecodeError, Unavailable
from twisted_stream.headers import CONTENT_ENCODING
from twisted_stream.interfaces import Delivery
from twisted_stream.interfaces.delivery import Understated
from twisted_stream.message import Message
from twisted_stream.plumbing.retrying import Retrier
from twisted_stream.runtime.consume.decoding import unrun
from twisted_stream.runtime.consume.handlers import Handlers
from twisted_stream.runtime.consume.policy import Unrun, is_undecodable

MAX_UNPACKED = 64 * 1024 * 1024
MAX_FETCHES = 16

_GZIP = b"\x1f\x8b"


class Preparation:
    """Holds such deliveries until there is room for their payloads, and those behind them.

    ``key_of`` says which deliveries must stay in order, if any must.
    """

    def __init__(
        self,
        handlers: Handlers,
        retrier: Retrier,
        key_of: Callable[[Delivery], Hashable] | None,
        on_fetched: Callable[[], None],
    ) -> None:
        self.count = 0
        self.bytes = 0
        """Of the payloads that are being fetched, or wait here for an earlier one."""
        self.error: Exception | None = None
        """Why the latest fetch failed, until one works."""
        self._handlers = handlers
        self._retrier = retrier
        self._key_of = key_of
        self._ordered = key_of is not None
        self._on_fetched = on_fetched
        self._waiting: deque[Delivery] = deque()
        self._started: dict[Delivery, None] = {}
        self._fetching: dict[Delivery, Deferred[Any]] = {}
        self._understated: dict[Delivery, None] = {}
        """Started, and found to need more room than they said."""

    def admit(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Returns those that need not wait."""
        ready = []
        for delivery in deliveries:
            if (self.count and self._ordered) or _is_remote(delivery) or self._is_packed(delivery):
                self._waiting.append(delivery)
                self.count += 1
            else:
                ready.append(delivery)
        return ready

    def advance(self, room: int) -> list[Delivery]:
        """Start on as many as fit into ``room`` bytes. Returns those that are ready."""
        for delivery in [it for it in self._started if it in self._understated]:
            # The room may be taken by those that wait for the first, so that one need not fit.
            if (0 if delivery is next(iter(self._started)) else self.bytes) < room:
                del self._understated[delivery]
                self._start(delivery)
        while (
            self._waiting
            and self.bytes < room
            and len(self._fetching) + len(self._understated) < MAX_FETCHES
        ):
            self._start(self._waiting.popleft())
        ready, held_up = [], set()
        for delivery in self._started:
            key = self._key(delivery)
            if delivery in self._fetching or delivery in self._understated or key in held_up:
                held_up.add(key)
            else:
                ready.append(delivery)
        for delivery in ready:
            del self._started[delivery]
            self.bytes -= delivery.opened_size
        self.count -= len(ready)
        return ready

    def take_all(self) -> list[Delivery]:
        return self._take(lambda _: True)

    def forget(self, lost: Sequence[Delivery]) -> list[Delivery]:
        """Remove and return lost deliveries, and the others of their keys."""
        keys = set(map(self._key, lost))
        return self._take(lambda delivery: self._key(delivery) in keys)

    def _take(self, is_wanted: Callable[[Delivery], bool]) -> list[Delivery]:
        started = list(filter(is_wanted, self._started))
        taken = [*started, *filter(is_wanted, self._waiting)]
        self._waiting = deque(filterfalse(is_wanted, self._waiting))
        self.count -= len(taken)
        for delivery in started:
            del self._started[delivery]
            self.bytes -= delivery.opened_size
            self._understated.pop(delivery, None)
            if (work := self._fetching.pop(delivery, None)) is not None:
                work.cancel()
        if not self._fetching:
            self.error = None
        return taken

    def _key(self, delivery: Delivery) -> Hashable:
        return delivery if self._key_of is None else self._key_of(delivery)

    def _start(self, delivery: Delivery) -> None:
        self._started[delivery] = None
        self.bytes += delivery.opened_size
        if not _is_remote(delivery):
            self._unpack(delivery)
            return
        self._resize(delivery, delivery.remote_size or 0)
        # A failure in an order could not come back here for another try, so it waits.
        passing = BrokerError if self._ordered else Unavailable
        fetch = partial(delivery.fetch, delivery.opened_size)
        work = self._fetching[delivery] = self._retrier.run(fetch, self._failed, passing)
        work.addBoth(self._fetched, delivery)

    def _failed(self, error: Exception) -> None:
        self.error = error
        self._handlers.lead.reporter.log.warn(
            "{subscriber}: cannot fetch a message's payload yet: {error}", error=str(error)
        )

    def _fetched(self, result: Message | Failure, delivery: Delivery) -> None:
        if self._fetching.pop(delivery, None) is None:
            return
        self.error = None
        if isinstance(result, Failure):
            if isinstance(result.value, Understated):
                delivery.remote_size = result.value.size
                self._understated[delivery] = None
            else:
                delivery.payload = Unrun(result.value or CancelledError())
            self._resize(delivery, 0)
        else:
            delivery.opened = result
            self._resize(delivery, len(result.body))
            self._unpack(delivery)
        self._on_fetched()

    def _is_packed(self, delivery: Delivery) -> bool:
        message = delivery.opened or delivery
        return (
            message.body.startswith(_GZIP)
            and (delivery.payload is None or is_undecodable(delivery.payload))
            and message.header(CONTENT_ENCODING) in ("gzip", b"gzip", "x-gzip", "GZIP")
            and not self._handlers.takes_bytes(delivery)
        )

    def _unpack(self, delivery: Delivery) -> None:
        if not self._is_packed(delivery):
            return
        packed = delivery.opened or delivery
        try:
            body = gzip.GzipFile(fileobj=BytesIO(packed.body)).read(MAX_UNPACKED + 1)
            if len(body) > MAX_UNPACKED:
                raise DecodeError(f"the gzip body unpacks to more than {MAX_UNPACKED >> 20} MiB")
        except Exception as error:
            delivery.payload = unrun(error)
            return
        headers = {k: v for k, v in packed.headers.items() if k != CONTENT_ENCODING}
        delivery.opened, delivery.payload = Message(body, headers), None
        self._resize(delivery, len(body))

    def _resize(self, delivery: Delivery, size: int) -> None:
        self.bytes += size - delivery.opened_size
        delivery.opened_size = size


def _is_remote(delivery: Delivery) -> bool:
    return delivery.remote_size is not None and delivery.opened is None and delivery.payload is None
