"""Artemis's management address: the only look-up there that creates nothing."""

import json
from dataclasses import dataclass
from typing import Any

import proton

from twisted_stream.amqp.dialects.generic import Dialect
from twisted_stream.amqp.dialects.management import LOOKUP_TIMEOUT, Conversation
from twisted_stream.amqp.links import Link, Session, Terminus

_NODE = Terminus("activemq.management")


@dataclass(frozen=True)
class Queue:
    name: str
    address: str
    filter: str
    has_dead_letter_address: bool


class Management(Conversation):
    """Asks about queues. The user needs the right ``manage``."""

    silence = "Artemis does not answer management requests"

    async def queue(self, name: str) -> Queue | None:
        resource = f"queue.{name}"
        address = await self._attribute(resource, "address")
        if address is None:
            return None
        selector = await self._attribute(resource, "filter")
        dead = await self._attribute(resource, "deadLetterAddress")
        return Queue(name, address, selector or "", bool(dead))

    async def queues_on(self, address: str) -> list[str]:
        return await self._attribute(f"address.{address}", "queueNames") or []

    def rest(self) -> None:
        """Give the temporary reply queue back, unless a request is under way."""
        if not (self._turn.locked or self._overdue):
            self._hang_up()

    async def _attribute(self, resource: str, name: str) -> Any:
        """``None`` if there is no such resource."""
        question = {"_AMQ_ResourceName": resource, "_AMQ_Attribute": name}
        answer = await self._exchange(proton.Message("[]", properties=question), LOOKUP_TIMEOUT)
        if not answer.properties.get("_AMQ_OperationSucceeded"):
            return None
        return next(iter(json.loads(answer.body or "[]")), None)

    def _new_link(self, session: Session | None, *, receiver: bool) -> Link:
        terminus = Dialect.reply_source if receiver else _NODE
        return self._connection.new_link(terminus, receiver=receiver, session=session)
