"""Artemis's management address: the only look-up there that creates nothing."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import proton

from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects.generic import Dialect
from twisted_stream.amqp.dialects.management import LOOKUP_TIMEOUT, Conversation
from twisted_stream.amqp.links import Link, Session, Terminus
from twisted_stream.errors import AccessDenied, BrokerError, Unavailable

T = TypeVar("T")

_NODE = Terminus("activemq.management")


@dataclass(frozen=True)
class Queue:
    name: str
    address: str
    filter: str = ""
    is_multicast: bool = False

    @property
    def full_name(self) -> str:
        return f"{self.address}::{self.name}"


class Unanswered(Exception):
    """The user may not ask, or the broker does not answer."""


class Management(Conversation):
    """Asks about queues and addresses, and changes nothing. The user needs the right ``manage``."""

    silence = "Artemis does not answer management requests"

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._denial: BrokerError | None = None
        self._inquiries = 0
        self.stays_open = False

    async def inquire(self, questions: Callable[[], Awaitable[T]]) -> T:
        """Surrounds every use of the other methods. Raises ``Unanswered``."""
        if self._denial:
            raise Unanswered(str(self._denial))
        self._inquiries += 1
        try:
            return await questions()
        finally:
            self._inquiries -= 1
            # Give the temporary reply queue back.
            if not (self._inquiries or self._overdue or self.stays_open):
                self._hang_up()

    async def queue(self, name: str) -> Queue | None:
        address = await self.of_queue(name, "address")
        if address is None:
            return None
        selector = await self.of_queue(name, "filter")
        is_multicast = await self.of_queue(name, "routingType") == "MULTICAST"
        return Queue(name, address, selector or "", is_multicast)

    async def of_queue(self, name: str, attribute: str) -> Any:
        """``None`` if there is no such queue."""
        return await self._ask(f"queue.{name}", {"_AMQ_Attribute": attribute})

    async def of_address(self, name: str, attribute: str) -> Any:
        """``None`` if there is no such address."""
        return await self._ask(f"address.{name}", {"_AMQ_Attribute": attribute})

    async def addresses(self) -> list[str]:
        return await self._ask("broker", {"_AMQ_Attribute": "addressNames"}) or []

    async def is_clustered(self) -> bool:
        return bool(await self._ask("broker", {"_AMQ_Attribute": "clustered"}))

    async def settings(self, address: str) -> dict[str, Any]:
        """The address settings that the broker's config gives, and not its defaults."""
        question = {"_AMQ_OperationName": "getAddressSettingsAsJSON"}
        found: dict[str, Any] = json.loads(await self._ask("broker", question, address) or "{}")
        return found

    async def check_candid(self) -> None:
        """What is closed to the user looks the same as what is missing."""
        if await self._ask("broker", {"_AMQ_Attribute": "version"}) is None:
            self._denial = AccessDenied("the user may not view the broker")
            raise Unanswered(str(self._denial))

    async def _ask(self, resource: str, question: dict[str, str], *arguments: str) -> Any:
        if self._denial:
            raise Unanswered(str(self._denial))
        properties = {"_AMQ_ResourceName": resource, **question}
        request = proton.Message(json.dumps(arguments), properties=properties)
        try:
            answer = await self._exchange(request, LOOKUP_TIMEOUT)
        except BrokerError as error:
            if self._connection.error:
                raise
            if not isinstance(error, Unavailable):
                self._denial = self._denial or error
            raise Unanswered(str(self._denial or error)) from None
        if not answer.properties.get("_AMQ_OperationSucceeded"):
            return None
        return next(iter(json.loads(answer.body or "[]")), None)

    def _new_link(self, session: Session | None, *, receiver: bool) -> Link:
        if self._denial:
            raise Unanswered(str(self._denial))
        terminus = Dialect.reply_source if receiver else _NODE
        return self._connection.new_link(terminus, receiver=receiver, session=session)
