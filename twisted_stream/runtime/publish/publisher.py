"""From a user's publish call to an encoded message in a sender's hands."""

import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any

from twisted_stream.codecs import Codec, encode
from twisted_stream.context import Publication, PublishMiddleware, PublishOptions
from twisted_stream.errors import ConfigError, StreamError
from twisted_stream.headers import MESSAGE_ID, PARTITION_KEY
from twisted_stream.interfaces import Address, Destination, Outgoing
from twisted_stream.plumbing.values import check_names, count, listed_payloads, seconds
from twisted_stream.runtime.destinations import Destinations, Route
from twisted_stream.runtime.publish.batch import Batch
from twisted_stream.runtime.publish.confirms import DEFAULT_TIMEOUT, Confirms, Receipt, Ticket

Send = Callable[[Route, Outgoing, float], Receipt]

_OPTIONS = PublishOptions.__optional_keys__
_FIELDS = frozenset({"priority", "ttl", "subject"})


class Publishing:
    """Publishes for the service, or for one subscription, whose broker is ``home``."""

    def __init__(
        self,
        destinations: Destinations,
        confirms: Confirms,
        codec: Codec,
        middleware: Sequence[PublishMiddleware],
        home: str | None = None,
    ) -> None:
        self.destinations = destinations
        self._confirms = confirms
        self._send: Send = confirms.send
        self._codec = codec
        self._middleware = middleware
        self._home = home

    def diverted(self, send: Send) -> "Publishing":
        """A copy whose ``publish`` ends in ``send``, and not at a broker."""
        other = copy(self)
        other._send = send
        return other

    def publish(
        self,
        destination: Destination | Route,
        payload: Any,
        options: PublishOptions,
        default_dedup_id: str | None = None,
        passed: Publication | None = None,
    ) -> Receipt:
        """A publish's way out: route → middleware → encode → send → confirm.

        The middleware ends by calling this again, with what it has ``passed`` on.
        Never raises: a mistake fails the receipt.
        """
        try:
            route = (
                destination
                if type(destination) is Route
                else self.destinations.route(destination, self._home)  # type: ignore[arg-type]
            )
            if passed is None:
                self._confirms.check_room(route)
            if self._middleware and passed is None:
                return self._through_middleware(route, payload, options, default_dedup_id)
            # As encoded(), which would cost every publish a call.
            codec = options.get("codec") or self._codec
            message = Outgoing(*encode(codec, payload))
            timeout = _apply(options, message, route.address) if options else DEFAULT_TIMEOUT
            if hasattr(codec, "seal"):
                codec.seal(message, type(payload), route.address, self._confirms.now())
            if default_dedup_id:
                message.default_dedup_id = default_dedup_id
            if passed is not None and passed.optional_headers:
                message.optional_headers = passed.optional_headers
            return self._send(route, message, timeout)
        except StreamError as error:
            return Receipt().fail(error)

    def publish_all(
        self, destination: Destination, payloads: Iterable[Any], options: PublishOptions
    ) -> Receipt:
        """A mistake in the call fails the receipt as it is, with nothing sent."""
        try:
            listed = listed_payloads(payloads)
            route = self.destinations.route(destination, self._home)
            options = checked_for_batch(options, route.address)
            self._confirms.check_room(route)
        except StreamError as error:
            return Receipt().fail(error)
        send = partial(self._send_one, options)
        batch = Batch(self._confirms, route, listed, timeout_of(options), send)
        batch.feed()
        return batch.receipt

    def _send_one(self, options: PublishOptions, ticket: Ticket, payload: Any) -> None:
        if self._middleware:
            left = max(ticket.deadline - self._confirms.now(), 1e-3)
            options = {**options, "timeout": left}
            ticket.follow(self._through_middleware(ticket.route, payload, options, None))
            return
        message = encoded(self._codec, payload, options, ticket.route.address, self._confirms.now)
        self._confirms.send_for(ticket, message)

    def _through_middleware(
        self, route: Route, payload: Any, options: PublishOptions, default_dedup_id: str | None
    ) -> Receipt:
        def send(passed: Publication) -> Receipt:
            final = route
            if passed.destination is not route.address:
                final = self.destinations.route(passed.destination, route.broker)
            changed: PublishOptions = {**options, "headers": passed.headers, "key": passed.key}
            receipts.append(self.publish(final, passed.payload, changed, default_dedup_id, passed))
            return receipts[-1]

        receipts: list[Receipt] = []
        call_next: Any = send
        for middleware in reversed(self._middleware):
            call_next = partial(_call, middleware, call_next)

        async def run() -> None:
            headers = checked_headers(options.get("headers") or {})
            await call_next(Publication(route.address, payload, headers, options.get("key")))
            # Whatever a middleware forgot, success has to mean that the broker has the message.
            if not receipts:
                raise ConfigError("a publish middleware returned without awaiting call_next")
            for receipt in receipts:
                if not receipt.awaited:
                    await receipt

        timeout = timeout_of(options)
        return self._confirms.follow(route, run(), receipts, timeout)


def checked_for_batch(options: PublishOptions, to: Address | None = None) -> PublishOptions:
    """A copy that the caller cannot change while the batch is under way."""
    sample = Outgoing(b"")
    _apply(options, sample, to)
    if sample.dedup_id or not {MESSAGE_ID, "ce-id"}.isdisjoint(sample.headers or ()):
        raise ConfigError(
            f"publish_all would give every message the same dedup_id, {MESSAGE_ID} or ce-id, so "
            "that all but one could be dropped as duplicates; leave it out, or publish one by one"
        )
    headers = options.get("headers")
    return {**options, "headers": {**headers}} if headers else options


def encoded(
    codec: Codec,
    payload: Any,
    options: PublishOptions,
    to: Address | None = None,
    now: Callable[[], float] = time.time,
) -> Outgoing:
    """The message that a publish would send. With no ``to``, it is one that suits any broker."""
    codec = options.get("codec") or codec
    message = Outgoing(*encode(codec, payload))
    if options:
        _apply(options, message, to)
    if hasattr(codec, "seal"):
        codec.seal(message, type(payload), to, now())
    return message


def _call(middleware: PublishMiddleware, call_next: Any, publication: Publication) -> Any:
    return middleware(publication, call_next)


def _apply(options: PublishOptions, message: Outgoing, to: Address | None = None) -> float:
    """Put the options on the message, and return the timeout."""
    if not options.keys() <= _OPTIONS:
        check_names(options, sorted(_OPTIONS))
    key = options.get("key")
    if given := options.get("headers"):
        message.headers = headers = checked_headers(given)
        header_key = headers.pop(PARTITION_KEY, None)
        key = header_key if key is None else key
    if key is not None:
        message.key = _text("key", key)
    if (dedup_id := options.get("dedup_id")) is not None:
        message.dedup_id = _text("dedup_id", dedup_id)
    if (delay := options.get("delay")) is not None:
        message.delay = seconds("delay", delay)
        message.sets_delay = True
    if not _FIELDS.isdisjoint(options):
        _apply_fields(options, message)
        if to is not None:
            message.check_carried(to)
    return timeout_of(options)


def _apply_fields(options: PublishOptions, message: Outgoing) -> None:
    if (priority := options.get("priority")) is not None:
        message.priority = count("priority", priority, least=0)
        if priority > 255:
            raise ConfigError(f"priority={priority} must be at most 255; JMS uses 0 to 9")
    if (ttl := options.get("ttl")) is not None:
        message.ttl = seconds("ttl", ttl, zero=False)
        if message.ttl <= message.delay:
            raise ConfigError("ttl counts from the publish, so it must be longer than delay")
    if (subject := options.get("subject")) is not None:
        message.subject = _text("subject", subject)


def timeout_of(options: PublishOptions) -> float:
    if "timeout" in options:
        return seconds("timeout", options["timeout"], zero=False)
    return DEFAULT_TIMEOUT


def checked_headers(headers: Any) -> dict[str, Any]:
    try:
        own = {**headers}
        "".join(own)
    except TypeError:
        raise ConfigError("headers must be a mapping whose names are strings") from None
    return own


def _text(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        kind = "an empty one" if value == "" else type(value).__name__
        raise ConfigError(f"{option} must be a non-empty string, not {kind}")
    return value
