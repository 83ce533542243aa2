"""Watching what the app sends, and failing some of it on request."""

from dataclasses import dataclass

from twisted.internet.defer import Deferred
from zope.interface import implementer

from twisted_stream.errors import Refused, StreamError
from twisted_stream.headers import DEAD_SOURCE
from twisted_stream.interfaces import ISender, Outgoing
from twisted_stream.interfaces.delivery import ReceivedMessage
from twisted_stream.message import Message
from twisted_stream.runtime.destinations import Place


@dataclass
class PublishFault:
    """How many more publishes are to fail, to one place or to any."""

    name: str | None
    times: int
    error: StreamError | None


class Traffic:
    """What the app has sent, and the faults that await its next sends."""

    def __init__(self) -> None:
        self.places: dict[Place, None] = {}
        """Everywhere that the app or the test has meant to publish."""
        self.dead_copies: dict[Message, tuple[Place, str]] = {}
        """For a delivery, where its dead letter went and what that names as its source."""
        self.faults: list[PublishFault] = []

    def tap(self, place: Place, sender: ISender) -> ISender:
        return _Tap(self, place, sender)

    def check(self, place: Place, message: Outgoing) -> None:
        for fault in self.faults:
            if fault.times and fault.name in (None, place.address.short_name):
                fault.times -= 1
                raise fault.error or Refused("the test asked for this publish to fail")
        source = (message.optional_headers or {}).get(DEAD_SOURCE)
        if source and message.origin is not None:
            self.dead_copies[ReceivedMessage(message.origin)] = (place, source)


@implementer(ISender)
class _Tap:
    """A sender that shows each message to the ``Traffic`` first."""

    def __init__(self, traffic: Traffic, place: Place, sender: ISender) -> None:
        self._traffic = traffic
        self._place = place
        self._sender = sender
        traffic.places[place] = None

    def prepare(self) -> Deferred[None]:
        return self._sender.prepare()

    def send(self, message: Outgoing) -> None:
        self._traffic.check(self._place, message)
        self._sender.send(message)

    def withdraw(self, message: Outgoing) -> None:
        self._sender.withdraw(message)
