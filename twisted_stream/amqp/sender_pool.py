"""Sharing a bounded number of links among any number of destinations."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from twisted.internet.defer import Deferred, succeed

from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connector import Connector
from twisted_stream.amqp.encoder import Encoder
from twisted_stream.plumbing.logs import FaultLog

MAX_LINKS = 256


class Member(Protocol):
    """What the pool needs of a sender."""

    address: AmqpAddress

    @property
    def is_idle(self) -> bool: ...
    def problem(self) -> str | None: ...
    def close(self) -> None: ...


S = TypeVar("S", bound=Member)


class SenderPool:
    """A sender for each destination, and links for at most ``MAX_LINKS`` of them at a time."""

    def __init__(self, connector: Connector, encoder: Encoder) -> None:
        self._connector = connector
        self._encoder = encoder
        self.log = FaultLog("twisted_stream.amqp", connector.reactor)
        self._by_name: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._linked: dict[Member, None] = {}
        self._queued: OrderedDict[Member, Deferred[None]] = OrderedDict()
        self._making_room = False

    def get(self, address: AmqpAddress, kind: Callable[..., S]) -> S:
        key = (kind, type(address), address.routing, address.name, address.copies)
        sender: S | None = self._by_name.get(key)
        if sender is None:
            sender = self._by_name[key] = kind(address, self._connector, self._encoder, self)
        elif address.create:
            sender.address = address
        return sender

    def problem(self) -> str | None:
        return next(filter(None, (sender.problem() for sender in self._linked)), None)

    def admit(self, sender: Member) -> Deferred[None]:
        if sender in self._linked:
            return succeed(None)
        turn = self._queued[sender] = Deferred(lambda _: self._queued.__delitem__(sender))
        self.make_room()
        return turn

    def leave(self, sender: Member) -> None:
        self._linked.pop(sender, None)
        self.make_room()

    def make_room(self) -> None:
        """Admit the senders that wait, detaching idle ones, oldest first, as need be."""
        if self._making_room:
            return
        self._making_room = True
        while self._queued:
            if len(self._linked) >= MAX_LINKS:
                idle = next((sender for sender in self._linked if sender.is_idle), None)
                if idle is None:
                    break
                idle.close()
                self._linked.pop(idle, None)
            sender, turn = self._queued.popitem(last=False)
            self._linked[sender] = None
            turn.callback(None)
        self._making_room = False

    def close(self) -> None:
        for sender in [*self._queued, *self._by_name.values()]:
            sender.close()
