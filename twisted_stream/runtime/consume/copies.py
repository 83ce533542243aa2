"""Publishing the copies that take a delivery's place."""

import math
from typing import Any

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from twisted_stream import headers
from twisted_stream.errors import AccessDenied, PublishTimeout, StreamError
from twisted_stream.interfaces import Capabilities, Delivery, Outgoing
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.suspicion import Record
from twisted_stream.runtime.destinations import Place, Route
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.publish.confirms import DEFAULT_TIMEOUT

BARRED_FOR = 60
"""Seconds for which a kind of copy is not tried again, once it was denied or unanswered."""


class Copier:
    """Makes one subscriber's retry copies and dead letters, and sends them."""

    def __init__(
        self, parts: ServiceParts, binding: Binding, source: Capabilities, log: FaultLog
    ) -> None:
        def route(place: Place | None) -> Route | None:
            return None if place is None else parts.destinations.route_to(place)

        home = self._home = binding.source.broker
        own_dead = Place(source.redrive_target, home) if source.redrive_target else None
        self.dead_route = route(
            binding.dead_letter.for_copies() if binding.dead_letter else own_dead
        )
        self._route = route(Place(source.copy_target, home) if source.copy_target else None)
        self._longest_delay = source.copy_delay
        # A redrive must reach this subscription alone, so a topic is never named as if a queue.
        origin = source.copy_target or binding.source.address
        as_topic = source.origin or headers.TOPIC_SOURCE + origin.name
        self._origin = as_topic if origin.is_topic else origin.name
        self._now = parts.reactor.seconds
        self._confirms = parts.confirms
        self._log = log
        self._barred_until = {False: 0.0, True: 0.0 if source.copy_delay else math.inf}

    def can_requeue(self, *, delayed: bool = False) -> bool:
        return self._route is not None and self._now() >= self._barred_until[delayed]

    def try_route(self) -> Deferred[None]:
        """Learn now, rather than at the first failure, whether copies are denied."""

        def refused(failure: Failure) -> None:
            if isinstance(failure.value, AccessDenied):
                self._failed(failure.value, delayed=False)

        assert self._route is not None
        return self._route.sender.prepare().addErrback(refused)

    async def requeue(
        self,
        delivery: Delivery,
        attempts: int,
        record: Record,
        due: float,
        *,
        delayed: bool,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> bool:
        """Put a copy in the delivery's own queue. Returns whether the broker confirmed it.

        If it is not ``delayed``, or for not long enough, the copy says when it is ``due``.
        """
        if self._route is None or not self.can_requeue(delayed=delayed):
            return False
        wait = max(0, due - self._now())
        copy = Outgoing.copy_of(delivery, shed=_REWRITTEN)
        copy.delay = min(wait, self._longest_delay) if delayed else 0
        own: dict[str, Any] = {headers.RETRY_COUNT: str(attempts)}
        if record.crashes:
            own[headers.CRASHES] = str(record)
        if wait > copy.delay:
            own[headers.DUE] = str(int(min(due, _FAR_FUTURE) * 1000))
        copy.headers = {**(copy.headers or {}), **own}
        try:
            await self._confirms.send(self._route, copy, timeout)
        except StreamError as error:
            self._failed(error, delayed)
            return False
        return True

    async def dead_letter(self, delivery: Delivery, reason: str) -> None:
        assert self.dead_route is not None
        # Only this broker is known to follow its pointers.
        content = None if self.dead_route.broker == self._home else await delivery.content()
        copy = Outgoing.copy_of(delivery, content=content)
        copy.optional_headers = {
            headers.DEAD_SOURCE: self._origin,
            headers.DEAD_REASON: reason,
            headers.DEAD_ATTEMPTS: str(delivery.attempt),
        }
        if delivery.stable_id is not None:
            copy.default_dedup_id = f"dead:{delivery.stable_id}"
        await self._confirms.send(self.dead_route, copy)

    def _failed(self, error: Exception, delayed: bool) -> None:
        if not self.can_requeue(delayed=delayed):
            # It was on its way when another was barred, which has said why.
            return
        if isinstance(error, AccessDenied | PublishTimeout):
            self._barred_until[delayed] = self._now() + BARRED_FOR
        self._log.warn(
            "{subscriber}: a {kind} failed, so retries wait in this process: {error}",
            kind="delayed copy" if delayed else "retry copy",
            error=str(error),
        )


def due_at(delivery: Delivery) -> float:
    """When a copy may run, or zero."""
    return headers.read_count(delivery.header(headers.DUE), _FAR_FUTURE * 1000 + 1) / 1000


_REWRITTEN = frozenset({headers.RETRY_COUNT, headers.CRASHES, headers.DUE})
_FAR_FUTURE = 2**40
