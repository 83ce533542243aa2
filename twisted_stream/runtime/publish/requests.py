"""Requests that wait for their replies."""

from itertools import count
from random import Random
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.context import PublishOptions
from twisted_stream.errors import ConfigError, RequestTimeout, ServiceStopped
from twisted_stream.headers import CORRELATION_ID, REPLY_TO
from twisted_stream.interfaces import Destination, IReplyingBroker
from twisted_stream.message import Message
from twisted_stream.plumbing.values import seconds
from twisted_stream.plumbing.waiting import Latch, Timer
from twisted_stream.runtime.destinations import Destinations, Route
from twisted_stream.runtime.publish.confirms import DEFAULT_TIMEOUT
from twisted_stream.runtime.publish.publisher import Publishing


class Requests:
    """Sends requests, and matches each reply to the one that waits for it."""

    def __init__(self, reactor: Any, random: Random, destinations: Destinations) -> None:
        self._reactor = reactor
        self._destinations = destinations
        self._ids = map(f"{random.getrandbits(64):016x}-{{}}".format, count())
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

        correlation_id = next(self._ids)
        reply = self._replies[correlation_id] = Latch()
        timer = Timer(
            self._reactor,
            lambda: reply.set(RequestTimeout(f'no reply from "{name}" within {timeout:g} s')),
        )
        timer.ensure(timeout)
        sending = Deferred.fromCoroutine(
            self._send(publisher, route, payload, options, correlation_id)
        )
        sending.addErrback(reply.set)
        try:
            return await reply.wait()
        finally:
            del self._replies[correlation_id]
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
        correlation_id: str,
    ) -> None:
        broker: Any = self._destinations.brokers[route.broker]
        reply_to = await broker.reply_queue(self._on_reply)
        headers = {
            **(options.get("headers") or {}),
            REPLY_TO: reply_to,
            CORRELATION_ID: correlation_id,
        }
        await publisher.publish(route, payload, {**options, "headers": headers})

    def _on_reply(self, message: Message) -> None:
        reply = self._replies.get(str(message.headers.get(CORRELATION_ID)))
        if reply is not None:
            reply.set(message)
