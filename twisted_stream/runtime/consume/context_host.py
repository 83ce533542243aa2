"""What stands behind a handler's context: state, publishing and replies."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any, TypeGuard

from twisted.internet.defer import Deferred, succeed
from twisted.python.failure import Failure

from twisted_stream.context import Context, PublishOptions
from twisted_stream.errors import AccessDenied, ConfigError, NotFound, Refused
from twisted_stream.headers import CORRELATION_ID, MESSAGE_ID, REPLY_TO
from twisted_stream.interfaces import Address, Delivery, Destination, IReplyingBroker
from twisted_stream.outcome import ACK, Outcome
from twisted_stream.plumbing.ids import ID_SIZE
from twisted_stream.plumbing.logs import FaultLog, printable
from twisted_stream.plumbing.values import listed_payloads
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.batches import positions
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.parts import ServiceParts
from twisted_stream.runtime.publish.confirms import Receipt
from twisted_stream.runtime.publish.publisher import Publishing
from twisted_stream.runtime.tasks import ASYNCIO_ADVICE


class ContextHost:
    """Publishes for one subscriber's calls, and sends what they return as replies."""

    def __init__(self, parts: ServiceParts, binding: Binding, log: FaultLog) -> None:
        subscriber, destinations = binding.subscriber, parts.destinations
        self.app = subscriber.app
        self.name = subscriber.name
        self.source = binding.source.address
        self.state = parts.state
        self.batched = subscriber.batched
        self._subscriber = subscriber
        # Two apps may use one name for subscribers, and two sources one id for messages.
        place = (self.name, self.source.short_name, self.source.subscription_name or "", "")
        self._id_seed = "\0".join(place).encode(errors="surrogatepass")
        self._home = home = binding.source.broker
        self._replying = IReplyingBroker(destinations.brokers[home], None)
        self._reply_route = destinations.route_to(binding.reply_to) if binding.reply_to else None
        middleware = [*subscriber.options["publish_middleware"], *parts.publish_middleware]
        self._publisher = Publishing(destinations, parts.confirms, parts.codec, middleware, home)
        self._executors = parts.executors
        self._log = log

    def publish(
        self, ctx: Context, destination: Destination, payload: Any, options: PublishOptions
    ) -> Deferred[None]:
        if self._executors.off_reactor():
            self._executors.block_on(lambda: self.publish(ctx, destination, payload, options))
            return succeed(None)
        return _track(ctx, self._publisher.publish(destination, payload, options).for_caller())

    def publish_all(
        self,
        ctx: Context,
        destination: Destination,
        payloads: Iterable[Any],
        options: PublishOptions,
    ) -> Deferred[None]:
        if self._executors.off_reactor():
            listed = listed_payloads(payloads)
            self._executors.block_on(lambda: self.publish_all(ctx, destination, listed, options))
            return succeed(None)
        return _track(ctx, self._publisher.publish_all(destination, payloads, options).for_caller())

    def outcomes(self, returned: Any, payloads: Sequence[Any], ctx: Context) -> list[Outcome]:
        """As ``outcome``, for the list that a handler returned for these ``payloads``."""
        if not isinstance(returned, list) or len(returned) != len(payloads):
            got = f"{len(returned)}" if isinstance(returned, list) else type(returned).__name__
            raise ConfigError(
                f"a batch of {len(payloads)} needs one Outcome or a list of "
                f"{len(payloads)}, but the handler returned {got}"
            )
        deliveries = ctx._deliveries
        places = positions(payloads, [delivery.payload for delivery in deliveries])
        return [
            self.outcome(each, None if place is None else deliveries[place], ctx)
            for each, place in zip(returned, places, strict=True)
        ]

    def outcome(self, returned: Any, request: Delivery | None, ctx: Context) -> Outcome:
        """Turn what a handler returned into an outcome, sending it if it is a reply."""
        if returned is None:
            return ACK
        if isinstance(returned, Outcome):
            return returned
        if callable(returned) or inspect.isawaitable(returned):
            advice = "call it" if callable(returned) else f"await it; {ASYNCIO_ADVICE}"
            raise ConfigError(f"the handler returned a {type(returned).__name__}; {advice}")
        if request is None:
            raise ConfigError("a middleware replaced this item of the batch, so it has no reply")
        headers = request.headers
        options: PublishOptions = {
            "key": request.key or None,
            "codec": self._subscriber.options["codec"],
        }
        reply_to = headers.get(REPLY_TO)
        asker = None
        own: dict[str, Any] = {}
        correlation_id = headers.get(CORRELATION_ID)
        if self._replying and _is_address(reply_to):
            asker = self._replying.reply_address(reply_to, request)
            if correlation_id is None:
                correlation_id = self._replying.known_id(request)
        if correlation_id is not None:
            own[CORRELATION_ID] = correlation_id
        if input_id := request.id:
            # The same after a redelivery, so that a reader can tell a repeated reply.
            named = self._id_seed + input_id.encode(errors="surrogatepass")
            own[MESSAGE_ID] = blake2b(named, digest_size=ID_SIZE // 2).hexdigest()
        options["headers"] = own
        if self._reply_route is not None:
            dedup_id = request.stable_id and f"{self.name}:{request.stable_id}"
            _track(ctx, self._publisher.publish(self._reply_route, returned, options, dedup_id))
        if asker:
            self._answer(asker, returned, options, ctx)
        elif self._reply_route is None:
            self._unasked(returned)
        return ACK

    def _answer(self, asker: Address, reply: Any, options: PublishOptions, ctx: Context) -> None:
        route = self._publisher.destinations.route_to(Place(asker, self._home))
        receipt = self._publisher.publish(route, reply, options)

        def gone(failure: Failure) -> None:
            failure.trap(NotFound, AccessDenied, Refused)
            self._log.warn(
                "{subscriber}: the requester cannot be reached, so its reply is dropped: {error}",
                error=printable(failure.value),
            )

        receipt.addErrback(gone)
        _track(ctx, receipt)

    def _unasked(self, returned: Any) -> None:
        # False is more likely meant as a failure than as a reply.
        if not self._subscriber.signature.reply_types or isinstance(returned, bool):
            raise ConfigError(
                f"the handler returned a {type(returned).__name__}, which has nowhere to go; "
                "return None or an Outcome, or set reply_to"
            )
        self._log.warn("{subscriber}: the message has no reply-to, so the reply is dropped")


def _is_address(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value != "" and value.isprintable()


def _track(ctx: Context, receipt: Receipt) -> Receipt:
    receipts = ctx._publishes
    if receipts is None:
        ctx._publishes = [receipt]
    elif receipts[-1].called and receipts[-1].result is None:
        receipts[-1] = receipt
    else:
        receipts.append(receipt)
    return receipt


def await_publishes(ctx: Context, done: Callable[[Failure | None], None]) -> None:
    """Call ``done`` once a finished handler's publishes have ended, with any failure.

    That covers callbacks added to them, and what those publish. A failure that the handler
    caught, by an ``await`` or an errback, does not count, however soon or late it came.
    """
    _PublishWait(ctx, done).go_on()


class _PublishWait:
    """Not two closures, whose cycle would keep each message until the collector next runs."""

    __slots__ = ("_ctx", "_done", "_first_failure", "_left")

    def __init__(self, ctx: Context, done: Callable[[Failure | None], None]) -> None:
        self._ctx = ctx
        self._done = done
        self._first_failure: Failure | None = None
        self._left = 1

    def go_on(self) -> None:
        receipts, self._ctx._publishes = self._ctx._publishes or (), None
        for receipt in receipts:
            self._left += 1
            # An await leaves a failure in place if it was there already.
            receipt.addBoth(self._ended, receipt.awaited and receipt.called and not receipt.paused)
        self._left -= 1
        if not self._left:
            self._done(self._first_failure)

    def _ended(self, result: object, caught: bool) -> None:
        if isinstance(result, Failure) and not caught:
            self._first_failure = self._first_failure or result
        self.go_on()
