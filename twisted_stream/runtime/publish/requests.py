"""Requests that wait for their replies."""

from random import Random
from typing import Any
from uuid import UUID

from twisted.internet.defer import Deferred

from twisted_stream.context import PublishOptions
from twisted_stream.errors import ConfigError, RequestTimeout, ServiceStopped
from twisted_stream.headers import CORRELATION_ID, MESSAGE_ID, REPLY_TO
from twisted_stream.interfaces import Destination, IReplyingBroker
from twisted_stream.message import Message
from twisted_stream.plumbing.logs import FaultLog, printable
from twisted_stream.plumbing.values import seconds
from twisted_stream.plumbing.waiting import Latch, Timer
from twisted_stream.runtime.destinations import Destinations, Route
from twisted_stream.runtime.publish.confirms import DEFAULT_TIMEOUT
from twisted_stream.runtime.publish.publisher import Publishing

_FOR_EVER = 30 * 86400
"""A request that waits this long gets no ttl, since brokers cap that."""


class Requests:
    """Sends requests, and matches each reply to the one that waits for it."""

    def __init__(self, reactor: Any, random: Random, destinations: Destinations) -> None:
        self._reactor = reactor
        self._destinations = destinations
        self._random = random
        self._log = FaultLog("twisted_stream.runtime", reactor)
        self._replies: dict[str, Latch[Message]] = {}
        self._closed = False

    async def ask(
        self, publisher: Publishing, destination: Destination, payload: Any, options: PublishOptions
    ) -> Message:
        route = self._destinations.route(destination)
        name = route.address.name
        timeout = seconds("timeout", options.get("timeout", DEFAULT_TIMEOUT), zero=False)
        if not IReplyingBroker.providedBy(self._destinations.brokers[route.broker]):
            raise ConfigError(f'cannot request from "{name}": request/reply needs an AMQP broker')
        if self._closed:
            raise ServiceStopped(f'cannot request from "{name}": the service has stopped')

        # Artemis shows a CORE responder no other sort of id than a UUID of version 1.
        own_id = UUID(int=self._random.getrandbits(128), version=1)
        delay = seconds("delay", options.get("delay") or 0)
        if "ttl" in route.address.carries and delay < timeout < _FOR_EVER:
            options = {"ttl": timeout, **options}
        reply = self._replies[str(own_id)] = Latch()
        timer = Timer(
            self._reactor,
            lambda: reply.set(RequestTimeout(f'no reply from "{name}" within {timeout:g} s')),
        )
        timer.ensure(timeout)
        sending = Deferred.fromCoroutine(self._send(publisher, route, payload, options, own_id))
        sending.addErrback(reply.set)
        try:
            return await reply.wait()
        finally:
            del self._replies[str(own_id)]
            timer.cancel()
            sending.cancel()

    def close(self) -> None:
        self._closed = True
        for reply in list(self._replies.values()):
            reply.set(ServiceStopped("the service stopped before the reply came"))

    async def _send(
        self,
        publisher: Publishing,
        route: Route,
        payload: Any,
        options: PublishOptions,
        own_id: UUID,
    ) -> None:
        broker: Any = self._destinations.brokers[route.broker]
        reply_to = await broker.reply_queue(self._on_reply)
        headers = {
            MESSAGE_ID: own_id,
            **(options.get("headers") or {}),
            REPLY_TO: reply_to,
            CORRELATION_ID: str(own_id),
        }
        await publisher.publish(route, payload, {**options, "headers": headers})

    def _on_reply(self, message: Message) -> None:
        echoed = message.headers.get(CORRELATION_ID)
        # JMS puts "ID:" before a message's id.
        reply = self._replies.get(str(echoed).removeprefix("ID:"))
        if reply is not None:
            reply.set(message)
            return
        self._log.warn(
            "a reply with {which} matches no waiting request, and is dropped; it is late, or its "
            "responder does not echo the request's correlation-id",
            which="no correlation-id"
            if echoed is None
            else f'the correlation-id "{printable(str(echoed)[:100])}"',
        )
