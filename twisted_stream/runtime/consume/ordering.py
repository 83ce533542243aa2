"""Where decoded deliveries wait for a slot: in one line, or in a lane for each key."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby, islice
from operator import attrgetter
from traceback import extract_tb

from twisted.internet.defer import Deferred

from twisted_stream.errors import DecodeError
from twisted_stream.interfaces import Delivery
from twisted_stream.outcome import ACK
from twisted_stream.plumbing.lanes import Lane, Lanes
from twisted_stream.runtime.consume.decoding import decode_all, forget_payloads
from twisted_stream.runtime.consume.handlers import Handlers
from twisted_stream.runtime.consume.policy import Result, Results, Step, Unrun


class Line:
    """First come, first served, and each delivery is settled by itself."""

    blocked = settling = 0
    closing = False

    def __init__(self, handlers: Handlers, on_rerun: Callable[[Delivery], None]) -> None:
        self.bytes = 0
        self.hand_back = handlers.hand_back
        self._waiting: deque[Delivery] = deque()
        self._settle = handlers.settle
        self._is_shared = handlers.is_shared
        self._on_rerun = on_rerun

    @property
    def runnable(self) -> int:
        return len(self._waiting)

    def add(self, deliveries: Sequence[Delivery], size: int, all_decoded: bool) -> None:
        self.bytes += size
        if all_decoded:
            self._waiting.extend(deliveries)
            return
        for delivery in deliveries:
            if type(delivery.payload) is Unrun:
                self.bytes -= size_of([delivery])
                self.settle([delivery], delivery.payload)
            else:
                self._waiting.append(delivery)

    def take(self, most: int) -> list[Delivery]:
        waiting = self._waiting
        if most == 1 and waiting:
            delivery = waiting.popleft()
            self.bytes -= len(delivery.body) + delivery.opened_size
            return [delivery]
        if self._is_shared and waiting:
            # A batch is one handler's, so it is gathered from the whole line.
            handler = waiting[0].handler
            own = dict.fromkeys(islice((it for it in waiting if it.handler is handler), most))
            self._waiting = deque(it for it in waiting if it not in own)
            taken = list(own)
        else:
            taken = [waiting.popleft() for _ in range(min(most, len(waiting)))]
        self.bytes -= size_of(taken)
        return taken

    def take_all(self) -> list[Delivery]:
        taken, self._waiting, self.bytes = list(self._waiting), deque(), 0
        return taken

    def forget(self, lost: Sequence[Delivery]) -> list[Delivery]:
        """Remove lost deliveries. Returns others that must be given up with them."""
        kept = [delivery for delivery in self.take_all() if not delivery.lost]
        self.add(kept, size_of(kept), all_decoded=True)
        return []

    def settle(self, taken: list[Delivery], results: Results) -> None:
        """Settle what ran together, by one result for all or by a list of one each."""
        if results is ACK:
            for delivery in taken:
                self._settle(delivery, ACK)
            return
        for delivery, result in _pairs(taken, results):
            self.follow(delivery, self._settle(delivery, result)[1])

    def follow(self, delivery: Delivery, done: Deferred[Step] | None) -> None:
        """Take a parked delivery in again, if that is how its wait ends."""
        if done is not None:
            done.addCallback(lambda step: step is Step.RERUN and self._on_rerun(delivery))

    def leave_out(self, gone: list[Delivery], rest: list[Delivery]) -> None:
        """Of what was taken together, only the ``rest`` will run."""


class KeyedLine:
    """One key's deliveries run in order. A failed one runs again before the key's next."""

    def __init__(self, handlers: Handlers, on_unblocked: Callable[[], None]) -> None:
        subscriber = handlers.lead.binding.subscriber
        self.closing = False
        """Whether what has not started goes back to the broker."""
        self.settling = 0
        """Lanes whose deliveries have run, and are being settled one after another."""
        self.bytes = 0
        ordered = subscriber.options["ordered"]
        self._key_of = ordered if callable(ordered) else None
        self._batched = subscriber.batched
        self._handlers = handlers
        self._on_unblocked = on_unblocked
        self._lanes: Lanes[Delivery] = Lanes()

    @property
    def runnable(self) -> int:
        return self._lanes.unblocked if self._batched else len(self._lanes.ready)

    @property
    def blocked(self) -> int:
        """How many wait for their own key rather than for a slot."""
        return self._lanes.waiting - self.runnable

    def add(self, deliveries: Sequence[Delivery], size: int, all_decoded: bool) -> None:
        self.bytes += size
        for delivery in deliveries:
            delivery.lane = self._lanes.add(self._key(delivery), delivery)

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
            self._handlers.settle(taken[0], ACK)
            self._unblock(taken[0].lane)
            return
        for lane, ran in groupby(_pairs(taken, results), lambda pair: pair[0].lane):
            Deferred.fromCoroutine(self._settle_in_turn(lane, deque(ran)))

    def leave_out(self, gone: list[Delivery], rest: list[Delivery]) -> None:
        for lane in dict.fromkeys(each.lane for each in gone).keys() - {it.lane for it in rest}:
            self._unblock(lane)

    def hand_back(self, taken: list[Delivery]) -> None:
        """Give up taken deliveries, and all that waits behind them."""
        for lane, deliveries in groupby(taken, attrgetter("lane")):
            self._give_up(lane, list(deliveries))

    async def _settle_in_turn(
        self, lane: Lane[Delivery], ran: deque[tuple[Delivery, Result]]
    ) -> None:
        self.settling += 1
        while ran:
            delivery = ran[0][0]
            step, done = self._handlers.settle(*ran.popleft())
            if step is Step.HALT:
                # The lane stays busy, so that nothing passes the unsettled head.
                break
            behind = [each for each, _ in ran] if done or step is Step.FORGET else []
            if step is Step.FORGET:
                self._pass_over(lane, behind)
                break
            if done is not None and step is Step.RERUN:
                await self._rerun(lane, delivery, behind, done)
                break
            if done is not None and await done is Step.FORGET:
                self._give_up(lane, behind)
                break
        else:
            self._unblock(lane)
        # The next call's exception will refer to this frame, so errors kept here would pile up.
        ran.clear()
        self.settling -= 1
        self._on_unblocked()

    def _pass_over(self, lane: Lane[Delivery], behind: list[Delivery]) -> None:
        """After a loss. What waits in the lane by now came later, and may run."""
        self._handlers.hand_back(behind)
        self._unblock(lane)

    async def _rerun(
        self, lane: Lane[Delivery], head: Delivery, behind: list[Delivery], waited: Deferred[Step]
    ) -> None:
        if any(each.lost for each in behind):
            # A rerun would pass the lost one. Giving the wait up hands the head back.
            head.due = 0
            waited.cancel()
            # In a stop there was no wait to give up.
            self._pass_over(lane, [head, *behind] if await waited is Step.RERUN else behind)
            return
        again = [head, *behind]
        forget_payloads(again)
        decode_all(again, self._handlers)
        self._lanes.put_back(lane, again)
        self.bytes += size_of(again)
        if await waited is Step.FORGET and lane.waiting and lane.waiting[0] is head:
            # The wait was given up, which has handed the head back.
            self._handlers.hand_back(self._leaving(self._lanes.empty([lane]))[1:])
        self._unblock(lane)

    def _unblock(self, lane: Lane[Delivery]) -> None:
        if self.closing:
            self._give_up(lane, [])
        else:
            self._lanes.unblock(lane)

    def _give_up(self, lane: Lane[Delivery], taken: list[Delivery]) -> None:
        rest = self._leaving(self._lanes.empty([lane]))
        self._lanes.unblock(lane)
        self._handlers.hand_back([*taken, *rest])

    def _leaving(self, deliveries: list[Delivery]) -> list[Delivery]:
        self.bytes -= size_of(deliveries)
        return deliveries

    def _key(self, delivery: Delivery) -> Hashable:
        if self._key_of is None:
            return delivery.key
        if type(delivery.payload) is not Unrun:
            try:
                key = self._key_of(delivery.payload)
                hash(key)
            except Exception as error:
                frame = extract_tb(error.__traceback__)[-1]
                what = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                delivery.payload = Unrun(DecodeError(f"the key function raised {what}"))
            else:
                return key
        # With no key to go by, it holds nobody up.
        return object()


def size_of(deliveries: Iterable[Delivery]) -> int:
    return sum([len(delivery.body) + delivery.opened_size for delivery in deliveries])


def _fits(taken: list[Delivery], delivery: Delivery) -> bool:
    """A batch is one handler's, and a delivery that none will get is taken alone."""
    first = taken[0]
    return delivery.handler is first.handler and Unrun not in (
        type(first.payload),
        type(delivery.payload),
    )


def _pairs(taken: list[Delivery], results: Results) -> Iterable[tuple[Delivery, Result]]:
    if isinstance(results, Sequence):
        return zip(taken, results, strict=True)
    return [(delivery, results) for delivery in taken]
