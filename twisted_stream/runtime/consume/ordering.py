"""Where decoded deliveries wait for a slot: in one line, or in a lane for each key."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from traceback import extract_tb

from twisted.internet.defer import Deferred

from twisted_stream.declaration.subscriber import Subscriber
from twisted_stream.errors import DecodeError
from twisted_stream.interfaces import Delivery
from twisted_stream.outcome import ACK
from twisted_stream.plumbing.lanes import Lane, Lanes
from twisted_stream.runtime.consume.decoding import decode_all
from twisted_stream.runtime.consume.policy import Result, Results, Step, Undecodable
from twisted_stream.runtime.consume.settlement import Settler


class Line:
    """First come, first served, and each delivery is settled by itself."""

    blocked = blocked_bytes = settling = 0
    closing = False

    def __init__(self, settler: Settler) -> None:
        self._waiting: deque[Delivery] = deque()
        self._settle = settler.settle
        self.hand_back = settler.hand_back

    @property
    def runnable(self) -> int:
        return len(self._waiting)

    def add(self, deliveries: Sequence[Delivery], all_decoded: bool) -> None:
        if all_decoded:
            self._waiting.extend(deliveries)
            return
        for delivery in deliveries:
            if type(delivery.payload) is Undecodable:
                self._settle(delivery, delivery.payload)
            else:
                self._waiting.append(delivery)

    def take(self, most: int) -> list[Delivery]:
        waiting = self._waiting
        if most == 1:
            return [waiting.popleft()] if waiting else []
        return [waiting.popleft() for _ in range(min(most, len(waiting)))]

    def take_all(self) -> list[Delivery]:
        return self.take(len(self._waiting))

    def forget(self, lost: Sequence[Delivery]) -> list[Delivery]:
        """Remove lost deliveries. Returns others that must be given up with them."""
        self._waiting.extend([delivery for delivery in self.take_all() if not delivery.lost])
        return []

    def settle(self, taken: list[Delivery], results: Results) -> None:
        """Settle what ran together, by one result for all or by a list of one each."""
        if results is ACK:
            for delivery in taken:
                self._settle(delivery, ACK)
        else:
            for delivery, result in _pairs(taken, results):
                self._settle(delivery, result)


class KeyedLine:
    """One key's deliveries run in order. A failed one runs again before the key's next."""

    def __init__(
        self, subscriber: Subscriber, settler: Settler, on_unblocked: Callable[[], None]
    ) -> None:
        self.closing = False
        """Whether what has not started goes back to the broker."""
        self.settling = 0
        """Lanes whose deliveries have run, and are being settled one after another."""
        self.blocked_bytes = 0
        """Counts the few runnable deliveries too."""
        ordered = subscriber.options["ordered"]
        self._key_of = ordered if callable(ordered) else None
        self._batched = subscriber.batched
        self._decode = subscriber.decode
        self._settler = settler
        self._on_unblocked = on_unblocked
        self._lanes: Lanes[Delivery] = Lanes()

    @property
    def runnable(self) -> int:
        return self._lanes.unblocked if self._batched else len(self._lanes.ready)

    @property
    def blocked(self) -> int:
        """How many wait for their own key rather than for a slot."""
        return self._lanes.waiting - self.runnable

    def add(self, deliveries: Sequence[Delivery], all_decoded: bool) -> None:
        for delivery in deliveries:
            delivery.lane = self._lanes.add(self._key(delivery), delivery)
            self.blocked_bytes += len(delivery.body)

    def take(self, most: int) -> list[Delivery]:
        return self._leaving(self._lanes.take(most, _fits))

    def take_all(self) -> list[Delivery]:
        """Empty the lanes that are not busy."""
        return self._leaving(self._lanes.empty(self._lanes.ready))

    def forget(self, lost: Sequence[Delivery]) -> list[Delivery]:
        # Somebody else may be running the key now, so nothing more of it may run here.
        lanes = dict.fromkeys(each.lane for each in lost if each.lane is not None)
        return [each for each in self._leaving(self._lanes.empty(lanes)) if not each.lost]

    def settle(self, taken: list[Delivery], results: Results) -> None:
        if results is ACK and len(taken) == 1:
            self._settler.settle(taken[0], ACK)
            self._unblock(taken[0].lane)
            return
        for lane, ran in groupby(_pairs(taken, results), lambda pair: pair[0].lane):
            Deferred.fromCoroutine(self._settle_in_turn(lane, list(ran)))

    def hand_back(self, taken: list[Delivery]) -> None:
        """Give up taken deliveries, and all that waits behind them."""
        for lane, deliveries in groupby(taken, attrgetter("lane")):
            self._give_up(lane, list(deliveries))

    async def _settle_in_turn(
        self, lane: Lane[Delivery], ran: list[tuple[Delivery, Result]]
    ) -> None:
        self.settling += 1
        for index, (delivery, result) in enumerate(ran):
            step, done = self._settler.settle(delivery, result)
            if step is Step.HALT:
                # The lane stays busy, so that nothing passes the unsettled head.
                break
            if step is Step.RERUN:
                assert done is not None
                await self._rerun(lane, [each for each, _ in ran[index:]], done)
                break
            if step is Step.FORGET or (done is not None and not await done):
                self._pass_over(lane, [each for each, _ in ran[index + 1 :]], step)
                break
        else:
            self._unblock(lane)
        self.settling -= 1
        self._on_unblocked()

    def _pass_over(self, lane: Lane[Delivery], behind: list[Delivery], step: Step) -> None:
        if step is Step.FORGET:
            # What waits in the lane by now came after the loss, and is fresh.
            self._settler.hand_back(behind)
            self._unblock(lane)
        else:
            self._give_up(lane, behind)

    async def _rerun(
        self, lane: Lane[Delivery], again: list[Delivery], waited: Deferred[bool]
    ) -> None:
        if any(each.lost for each in again):
            # A rerun would pass the lost one.
            waited.cancel()
            self._pass_over(lane, again, Step.FORGET)
            return
        # The handler may have changed the payloads that it was given.
        decode_all([it for it in again if type(it.payload) is not Undecodable], self._decode)
        self._lanes.put_back(lane, again)
        self.blocked_bytes += sum(len(delivery.body) for delivery in again)
        await waited
        self._unblock(lane)

    def _unblock(self, lane: Lane[Delivery]) -> None:
        if self.closing:
            self._give_up(lane, [])
        else:
            self._lanes.unblock(lane)

    def _give_up(self, lane: Lane[Delivery], taken: list[Delivery]) -> None:
        rest = self._leaving(self._lanes.empty([lane]))
        self._lanes.unblock(lane)
        self._settler.hand_back([*taken, *rest])

    def _leaving(self, deliveries: list[Delivery]) -> list[Delivery]:
        for delivery in deliveries:
            self.blocked_bytes -= len(delivery.body)
        return deliveries

    def _key(self, delivery: Delivery) -> Hashable:
        if self._key_of is None:
            return delivery.key
        if type(delivery.payload) is not Undecodable:
            try:
                key = self._key_of(delivery.payload)
                hash(key)
            except Exception as error:
                frame = extract_tb(error.__traceback__)[-1]
                what = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                delivery.payload = Undecodable(DecodeError(f"the key function raised {what}"))
            else:
                return key
        # With no key to go by, it holds nobody up.
        return object()


def _fits(taken: list[Delivery], delivery: Delivery) -> bool:
    """An undecodable delivery is taken alone."""
    return Undecodable not in (type(taken[0].payload), type(delivery.payload))


def _pairs(taken: list[Delivery], results: Results) -> Iterable[tuple[Delivery, Result]]:
    if isinstance(results, Sequence):
        return zip(taken, results, strict=True)
    return [(delivery, results) for delivery in taken]
