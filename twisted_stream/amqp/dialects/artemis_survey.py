"""What a name stands for on Artemis, and what could be lost there, by its management's answers."""

import re
from typing import Any

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.dialects.artemis_management import Management, Queue
from twisted_stream.errors import CREATE_IT, ConfigError, NotFound, Refused
from twisted_stream.plumbing.logs import printable

USE_TOPIC = 'use topic(), or name one of its queues as "ADDRESS::QUEUE"'
USE_QUEUE = "use queue()"
_DROPS = '"{}" drops new messages once it is full; use PAGE, BLOCK or FAIL'
_DISABLED = "the queue is disabled, so Artemis discards what is sent to it"


def subscription_queue(subscription: str) -> str:
    return f"{subscription}:global"


def is_wild(address: str) -> bool:
    return bool({"*", "#"} & set(address.split(".")))


def _stem(pattern: str) -> str:
    return re.split("[*#]", pattern)[0].rstrip(".")


def _drops(settings: dict[str, Any]) -> bool:
    return "DROP" in map(settings.get, ("addressFullMessagePolicy", "pageFullMessagePolicy"))


class Survey:
    """Each method must run within ``Management.inquire``."""

    def __init__(self, management: Management) -> None:
        self._ask = management

    async def queue_behind(self, source: AmqpAddress) -> Queue | None:
        ask = self._ask
        home, _, name = source.name.partition("::")
        if source.subscription is not None:
            name = name or subscription_queue(source.subscription)
        if name:
            queue = await ask.queue(name)
            return queue if queue and queue.address == home else None
        # A receiver gets the address's queue of that name, else any of its queues, else the
        # queue of that name elsewhere.
        names = await ask.of_address(home, "queueNames") or []
        if home in names or not names:
            return await ask.queue(home)
        return await ask.queue(names[0]) if len(names) == 1 else None

    async def existing_queue(self, source: AmqpAddress) -> Queue:
        """The queue that a command means."""
        queue = await self.queue_behind(source)
        # A topic's name must not stand for its one subscription, be that on a wildcard.
        is_named = queue and source.name in {queue.name, queue.full_name} - {queue.address}
        if queue and (is_named or not queue.is_multicast):
            return queue
        if queue and source.visit == "read" and queue.name == source.name:
            return queue
        await self._check_routing(source)
        if names := await self._ask.of_address(source.name, "queueNames"):
            example = printable(f"{source.name}::{names[0]}")
            raise ConfigError(f'"{source.name}" has several queues; name one, as in "{example}"')
        raise NotFound(f"{await self._missing(source)}; {CREATE_IT}")

    async def guard_subscription(self, topic: AmqpAddress, subscription: str) -> None:
        """An attach on other terms would delete the subscription, with all that it holds."""
        queue = await self._ask.queue(subscription_queue(subscription))
        if queue and (queue.address, queue.filter) != (topic.name, topic.selector or ""):
            selector = f"the selector {queue.filter!r}" if queue.filter else "no selector"
            raise ConfigError(
                f'subscription="{subscription}" exists on "{printable(queue.address)}" with '
                f"{selector}, and Artemis would delete it and its messages to make this one; "
                f'use another name, or empty the queue "{queue.name}" and delete it'
            )

    async def route(self, target: AmqpAddress) -> str | None:
        """The name to send to, or ``None`` for a qualified queue that does not exist yet."""
        ask = self._ask
        home, _, name = target.name.partition("::")
        bound = await ask.of_address(home, "bindingNames")
        if name and name in (bound or ()):
            return await self._way_under(home, name) if is_wild(home) else target.name
        if not (target.is_topic or name) and (target.visit or not bound):
            queue = await ask.queue(home)
            if queue and (home in (bound or ()) or not bound):
                return queue.full_name
        if bound is not None and not name:
            await self._check_routing(target)
        if bound and not name:
            return home
        if target.visit:
            raise await self._missing(target)
        if name:
            return None
        is_empty_queue_address = bound == [] and not target.is_topic
        if is_empty_queue_address and not (await ask.settings(home)).get("autoCreateQueues", True):
            raise NotFound("the address has no queue, so Artemis would discard the message")
        return home

    async def guard_copies(self, target: AmqpAddress, route: str) -> None:
        """A copy that no queue keeps is confirmed all the same, and its original then deleted."""
        home, _, name = route.partition("::")
        names = [name] if name else await self._ask.of_address(home, "bindingNames") or []
        if not names and target.is_topic and not await self._may_lead_on(home):
            raise await self._missing(target)
        flaws = [await self._flaw(each, target) for each in names]
        if flaws and all(flaws):
            raise Refused(f'the queue "{printable(names[0])}" {flaws[0]}')

    async def _flaw(self, name: str, target: AmqpAddress) -> str | None:
        """Why this queue may not keep a copy."""
        ask, advice = self._ask, "name a queue that has none"
        if await ask.of_queue(name, "enabled") is False:
            return "is disabled, so Artemis would discard the message; enable it"
        if key := await self._own_last_value_key(name):
            return f'has the last-value-key "{key}", so one message would replace another; {advice}'
        # What returns has passed the filter once.
        if target.copies == "new" and await ask.of_queue(name, "filter"):
            return f"has a filter, so Artemis would discard what does not match; {advice}"
        return None

    async def _own_last_value_key(self, name: str) -> str | None:
        """A copy sheds the usual key, but cannot do without a header of the sender's own."""
        key = await self._ask.of_queue(name, "lastValueKey")
        return None if key in (None, "_AMQ_LVQ_NAME") else printable(key)

    async def _may_lead_on(self, address: str) -> bool:
        """A wildcard's queues, and another node's, need not show before a message is routed."""
        patterns = filter(is_wild, await self._ask.addresses())
        is_covered = any(address.startswith(_stem(each)) for each in patterns)
        return is_covered or await self._ask.is_clustered()

    async def guard_temporary(self, name: str) -> None:
        """An attach would make its address anew, to stay for good and discard the reply."""
        # Some requesters have a new queue for each request.
        self._ask.stays_open = True
        if not (await self.has_address(name) or await self._ask.is_clustered()):
            raise NotFound("the temporary queue no longer exists")

    async def has_address(self, name: str) -> bool:
        if await self._ask.of_address(name, "bindingNames") is not None:
            return True
        await self._ask.check_candid()
        return False

    async def backlog(self, queue: Queue) -> int:
        counts = ("messageCount", "scheduledCount", "deliveringCount")
        held, *hidden = [await self._ask.of_queue(queue.name, each) or 0 for each in counts]
        # A message that could not be converted leaves the last count below zero.
        return max(0, held - sum(max(0, each) for each in hidden))

    async def dead_end(self, address: str) -> str | None:
        """Why what is rejected from this address is discarded, if it is."""
        settings = await self._ask.settings(address)
        dead = settings.get("deadLetterAddress")
        lost = "so Artemis discards a message that is rejected or reaches max-delivery-attempts"
        if not dead:
            # No settings at all may mean only that this user is not shown them.
            await self._ask.check_candid()
            return f'"{address}" has no dead-letter address, {lost}; set dead-letter-address'
        if settings.get("autoCreateDeadLetterResources"):
            return None
        if await self._ask.of_address(dead, "bindingNames"):
            return None
        return f'the dead-letter address "{printable(dead)}" has no queue, {lost}; declare one'

    async def address_risks(self, address: str) -> list[str]:
        settings, risks = await self._ask.settings(address), []
        if _drops(settings):
            risks.append(_DROPS.format(address))
        expires = max(settings.get("expiryDelay", -1), settings.get("maxExpiryDelay", -1)) >= 0
        if expires and not settings.get("expiryAddress"):
            risks.append(f'"{address}" discards a message that waits too long; set expiry-address')
        return risks

    async def target_risks(self, route: str) -> list[str]:
        home, _, name = route.partition("::")
        risks = [_DROPS.format(home)] if _drops(await self._ask.settings(home)) else []
        if name and await self._ask.of_queue(name, "enabled") is False:
            risks.append(_DISABLED)
        return risks

    async def queue_risks(self, queue: Queue) -> list[str]:
        ask, name, risks = self._ask, queue.name, await self.address_risks(queue.address)
        if await ask.of_queue(name, "durable") is False:
            risks.append("the queue is not durable, so a restart of Artemis empties it")
        if await ask.of_queue(name, "purgeOnNoConsumers"):
            risks.append("purge-on-no-consumers empties the queue whenever the service is down")
        return [*risks, *await self._ousting(name)]

    async def is_safe_to_copy(self, queue: Queue) -> bool:
        """Whether a retry copy would be kept, and at no other message's cost."""
        return not (
            _drops(await self._ask.settings(queue.address)) or await self._ousting(queue.name)
        )

    async def _ousting(self, name: str) -> list[str]:
        """The queue's settings under which an arrival costs a message."""
        ask, risks = self._ask, []
        if (await ask.of_queue(name, "ringSize") or 0) > 0:
            risks.append("ring-size discards the oldest messages of a full queue")
        if key := await self._own_last_value_key(name):
            risks.append(f'last-value-key keeps one message for each "{key}"')
        if await ask.of_queue(name, "enabled") is False:
            risks.append(_DISABLED)
        return risks

    async def _way_under(self, pattern: str, queue: str) -> str:
        """A queue on a wildcard takes messages only by way of an address that matches."""
        start = _stem(pattern)
        for address in await self._ask.addresses():
            is_likely = address.startswith(start) and not is_wild(address)
            if is_likely and queue in (await self._ask.of_address(address, "bindingNames") or ()):
                return f"{address}::{queue}"
        raise NotFound(f'no address matches "{pattern}" at present, so nothing leads to its queue')

    async def _check_routing(self, address: AmqpAddress) -> None:
        kinds = await self._ask.of_address(address.name, "routingTypes")
        if kinds == ["MULTICAST"] and address.routing == "queue":
            raise Refused(f'"{address.name}" is a multicast address; {USE_TOPIC}')
        if kinds == ["ANYCAST"] and address.is_topic:
            raise Refused(f'"{address.name}" is an anycast address; {USE_QUEUE}')

    async def _missing(self, address: AmqpAddress) -> NotFound:
        await self._ask.check_candid()
        if address.is_topic:
            return NotFound(f'the topic "{address.name}" has no subscription')
        return NotFound(f'the queue "{address.name}" does not exist')
