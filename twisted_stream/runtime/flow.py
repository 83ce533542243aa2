"""One subscription's deliveries between their arrival and their verdict's settlement."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.codecs import decode_error
from twisted_stream.interfaces import Delivery
from twisted_stream.outcome import ACK, DROP, RETRY
from twisted_stream.runtime.backlog import Lane, Lanes, Line
from twisted_stream.runtime.policy import Junk, Result
from twisted_stream.runtime.settlement import Settler
from twisted_stream.runtime.stats import Stats
from twisted_stream.runtime.verdicts import Verdicts

Results = Result | Sequence[Result]


class Flow:
    """Unordered: each delivery is settled by itself."""

    def __init__(
        self, decode: Callable[[bytes], Any], verdicts: Verdicts, settler: Settler, stats: Stats
    ) -> None:
        self.backlog: Line | Lanes = Line()
        self.closing = False
        """Whether what has not started goes back to the broker."""
        self.unsettled_results = 0
        """Deliveries that have run and wait for an earlier one of their key to be settled."""
        self._decode = decode
        self._verdicts = verdicts
        self._settler = settler
        self._stats = stats

    def admit(self, deliveries: Sequence[Delivery]) -> None:
        if self._decode_all(deliveries):
            self.backlog.add(deliveries)
            return
        self.backlog.add([each for each in deliveries if type(each.payload) is not Junk])
        for delivery in deliveries:
            if type(delivery.payload) is Junk:
                self.conclude([delivery], delivery.payload)

    def conclude(self, taken: list[Delivery], results: Results) -> None:
        """Settle what ran together, by one result for all or by a list of one each."""
        if results is ACK and not self._verdicts.watched:
            for delivery in taken:
                delivery.accept()
            self._stats.acked += len(taken)
            return
        for delivery, result in _pairs(taken, results):
            verdict = self._verdicts.decide(delivery, result)
            if verdict is not None:
                self._verdicts.settle(delivery, verdict, result)

    def abandon(self, taken: list[Delivery]) -> None:
        """Hand back deliveries whose handler was cancelled."""
        self._settler.release(taken)

    def _decode_all(self, deliveries: Iterable[Delivery]) -> bool:
        decode = self._decode
        clean = True
        for delivery in deliveries:
            try:
                delivery.payload = decode(delivery.body)
            except Exception as error:
                delivery.payload = Junk(decode_error(error))
                clean = False
        return clean


class OrderedFlow(Flow):
    """A failed delivery runs again in place, so that its key's later ones cannot overtake it."""

    def __init__(
        self,
        decode: Callable[[bytes], Any],
        verdicts: Verdicts,
        settler: Settler,
        stats: Stats,
        lanes: Lanes,
        at_most_once: bool,
        on_unblocked: Callable[[], None],
    ) -> None:
        super().__init__(decode, verdicts, settler, stats)
        self.backlog = self._lanes = lanes
        self._at_most_once = at_most_once
        self._on_unblocked = on_unblocked

    def admit(self, deliveries: Sequence[Delivery]) -> None:
        self._decode_all(deliveries)
        self._lanes.add(deliveries)

    def conclude(self, taken: list[Delivery], results: Results) -> None:
        if results is ACK and len(taken) == 1:
            super().conclude(taken, results)
            self._unblock(taken[0].lane)
            return
        for lane, pairs in groupby(_pairs(taken, results), lambda pair: pair[0].lane):
            ran = list(pairs)
            self.unsettled_results += len(ran)
            Deferred.fromCoroutine(self._conclude_lane(lane, ran))

    def abandon(self, taken: list[Delivery]) -> None:
        for lane, deliveries in groupby(taken, attrgetter("lane")):
            self._give_up(lane, list(deliveries))

    async def _conclude_lane(self, lane: Lane, ran: list[tuple[Delivery, Result]]) -> None:
        for index, (delivery, result) in enumerate(ran):
            verdict = self._verdicts.decide(delivery, result)
            if verdict == DROP and delivery.lost:
                verdict = RETRY
            if verdict is not None and (verdict.kind != "retry" or self._at_most_once):
                dropping = self._verdicts.settle(delivery, verdict, result)
                if dropping is None or await dropping:
                    self.unsettled_results -= 1
                    continue
            self.unsettled_results -= len(ran) - index
            behind = [each for each, _ in ran[index + 1 :]]
            if verdict is None:
                # FAIL_FAST: the lane stays busy, so that nothing passes the unsettled head.
                return
            if verdict.kind != "retry":
                self._give_up(lane, behind)
            elif any(each.lost for each in (delivery, *behind)):
                # A rerun would pass the lost one. What waits in the lane by now is fresh.
                self._settler.release([delivery, *behind])
                self._unblock(lane)
            else:
                await self._rerun(lane, delivery, behind, verdict.delay)
            break
        else:
            self._unblock(lane)
        self._on_unblocked()

    async def _rerun(
        self, lane: Lane, head: Delivery, behind: list[Delivery], delay: float
    ) -> None:
        head.reruns += 1
        head.on_settled = None
        again = [head, *behind]
        # The handler may have changed the payloads that it was given.
        self._decode_all(each for each in again if type(each.payload) is not Junk)
        self._lanes.put_back(lane, again)
        self.unsettled_results += 1
        await self._settler.wait_in_place(head, delay)
        self.unsettled_results -= 1
        self._unblock(lane)

    def _unblock(self, lane: Lane) -> None:
        if self.closing:
            self._give_up(lane, [])
        else:
            self._lanes.unblock(lane)

    def _give_up(self, lane: Lane, taken: list[Delivery]) -> None:
        rest = self._lanes.empty([lane])
        self._lanes.unblock(lane)
        self._settler.release([*taken, *rest])


def _pairs(taken: list[Delivery], results: Results) -> Iterable[tuple[Delivery, Result]]:
    if isinstance(results, Sequence):
        return zip(taken, results, strict=True)
    return [(delivery, results) for delivery in taken]
