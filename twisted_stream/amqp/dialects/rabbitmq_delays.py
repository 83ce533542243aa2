"""Delays that RabbitMQ keeps, with no plugin.

Level N is an exchange, and a queue that holds each message for 2**N seconds. A message goes down
the levels, and waits in those that the bits of its delay name. These names and arguments are a
stored format: messages wait under them for up to a year, so they never change.
"""

import math
from contextlib import suppress
from hashlib import sha256
from typing import Any

import proton
from twisted.internet.defer import DeferredLock

from twisted_stream.amqp.dialects.generic import Annotations
from twisted_stream.amqp.dialects.rabbitmq_management import (
    Conflict,
    Management,
    exchange_path,
    queue_path,
)
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import USE_THE_OUTBOX, AccessDenied, BrokerError, NotFound, Refused
from twisted_stream.headers import DELAY_QUEUES as PREFIX

BIT_PREFIX = "x-twisted-stream-delay-"
LONGEST = 366 * 24 * 3600

_LEVELS = range(LONGEST.bit_length())
_EXIT = f"{PREFIX}exit"
_ORPHANS = f"{PREFIX}orphans"
_LONGEST_NAME = 200
_REMEMBER_REFUSAL = 10
_DENIED = (
    f'give the user configure, write and read on "{PREFIX}*", or set delay_queues = false to keep '
    "retries in the process"
)
_CONFLICTING = "that name is taken by something with other arguments; empty it and delete it"


def bits(seconds: float) -> Annotations:
    """The annotations that pick the levels."""
    if seconds > LONGEST:
        raise Refused(
            f"delay cannot be honoured: RabbitMQ keeps one for at most 366 days; {USE_THE_OUTBOX}"
        )
    whole = max(0, math.ceil(seconds))
    return {proton.symbol(_bit(level)): "1" for level in _LEVELS if whole >> level & 1}


class DelayQueues:
    """Declares the levels once for a connection, and a landing queue for each destination."""

    def __init__(self, management: Management, reactor: Any) -> None:
        self._management = management
        self._now = reactor.seconds
        self._turn = DeferredLock()
        self._has_levels = False
        self._refusal: tuple[BrokerError, float] | None = None

    async def check_awake(self) -> None:
        """Raises ``Stalled`` in an alarm, sooner than a declaration would."""
        with suppress(NotFound):
            await self._management.request("GET", queue_path(_ORPHANS))

    async def entrance(self, exchange: str, key: str) -> Terminus:
        """Where to send a message that is to be published there once its delay is over."""
        landing = _landing_name(exchange, key)
        try:
            async with self._turn:
                await self._ensure_levels()
            # A level forwards only 32 messages at a time, so it must never wait for a destination.
            await self._queue(landing, 0, exchange, {"x-dead-letter-routing-key": key})
            await self._management.bind(_EXIT, landing, landing)
        except AccessDenied as error:
            raise AccessDenied(f"delay cannot be honoured: {error}; {_DENIED}") from None
        except Conflict as error:
            raise Refused(f"delay cannot be honoured: {error}; {_CONFLICTING}") from None
        return Terminus(exchange_path(_level(_LEVELS[-1]), landing))

    async def _ensure_levels(self) -> None:
        # Each failing message asks, and each denial costs RabbitMQ a session and a log entry.
        if self._refusal and self._now() < self._refusal[1]:
            raise self._refusal[0].with_traceback(None)
        if self._has_levels:
            return
        try:
            await self._declare_levels()
        except (AccessDenied, Conflict) as error:
            self._refusal = error, self._now() + _REMEMBER_REFUSAL
            raise
        self._has_levels = True

    async def _declare_levels(self) -> None:
        management = self._management
        await self._exchange(_ORPHANS, "fanout")
        await management.request("PUT", queue_path(_ORPHANS), _quorum({"x-delivery-limit": -1}))
        await management.bind(_ORPHANS, _ORPHANS)
        await self._exchange(_EXIT, "direct", otherwise=_ORPHANS)
        below = _EXIT
        for level in _LEVELS:
            name = _level(level)
            await self._exchange(name, "headers", otherwise=below)
            await self._queue(name, 1000 << level, below, {})
            await management.bind(name, name, **{"x-match": "all-with-x", _bit(level): "1"})
            below = name

    async def _exchange(self, name: str, kind: str, otherwise: str | None = None) -> None:
        arguments = {"alternate-exchange": otherwise} if otherwise else {}
        declaration = {"type": kind, "durable": True, "arguments": arguments}
        await self._management.request("PUT", exchange_path(name), declaration)

    async def _queue(self, name: str, ttl: int, then: str, more: dict[str, Any]) -> None:
        arguments = {
            "x-message-ttl": ttl,
            "x-dead-letter-exchange": then,
            # Without the second, RabbitMQ falls back to at most once.
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        await self._management.request("PUT", queue_path(name), _quorum(arguments | more))


def _quorum(arguments: dict[str, Any]) -> dict[str, Any]:
    return {"durable": True, "arguments": {"x-queue-type": "quorum", **arguments}}


def _level(level: int) -> str:
    return f"{PREFIX}level.{level:02}"


def _bit(level: int) -> str:
    return f"{BIT_PREFIX}{level:02}"


def _landing_name(exchange: str, key: str) -> str:
    name = PREFIX + (f"exchange.{exchange}/{key}" if exchange else f"queue.{key}")
    if len(name.encode()) <= _LONGEST_NAME and "/" not in exchange:
        return name
    digest = sha256(f"{exchange}\0{key}".encode()).hexdigest()
    return f"{PREFIX}sha256.{digest}"
