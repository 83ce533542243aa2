"""A recipient that leaves every decision to the test."""

from zope.interface import implementer

from twisted_stream.interfaces import IRecipient


@implementer(IRecipient)
class Recipient:
    name = "probe"
    capacity = 1
    wants_dead_letter_queue = ordered = False
    max_attempts = dead_letter = refusal = None

    def __init__(self, case, window, room):
        self.case, self.window, self.room = case, window, room
        self.held, self.fresh, self.adapted = [], [], []

    @classmethod
    async def open(cls, case, queue, window=1, room=float("inf"), broker=None):
        self = cls(case, window, room)
        self.broker = broker or (await case.start()).brokers["main"]
        self.subscription = self.broker.subscribe(queue, self)
        case.addCleanup(self.subscription.close)
        await self.subscription.open()
        self.subscription.resume()
        return self

    def demand(self):
        return len(self.held), 1, self.window

    def has_room(self):
        return sum(len(each.body) for each in self.held) < self.room

    def deliver(self, deliveries, fresh=False):
        self.held += deliveries
        self.fresh += [fresh] * len(deliveries)

    def adapt(self, capabilities):
        self.adapted.append(capabilities)
        if self.refusal:
            raise self.refusal

    def lose(self, deliveries):
        self.held.clear()

    async def next(self):
        """The oldest delivery. Whatever settled the one before is sent first."""
        self.subscription.refill()
        await self.case.until(lambda: self.held)
        return self.held.pop(0)
