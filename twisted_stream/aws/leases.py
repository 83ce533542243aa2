"""Keeping received messages hidden until they are settled, and settling them."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import LoopingCall

from twisted_stream.aws.batcher import Batcher
from twisted_stream.aws.delivery import ReceivedEntry, ReceivedTogether, SqsDelivery, are_fresh
from twisted_stream.aws.errors import AwsError
from twisted_stream.aws.limits import MAX_VISIBILITY
from twisted_stream.aws.payloads import Payloads
from twisted_stream.interfaces import IRecipient
from twisted_stream.plumbing.logs import FaultLog, printable
from twisted_stream.plumbing.waiting import Latch, Timer, within

CAP_MARGIN = 30
"""SQS refuses, rather than clamps, a change past its cap, and our receipt comes after its."""
MAX_UNCONFIRMED = 1000
"""Polling waits while this many settlements are unanswered, so that they cannot pile up."""
FLUSH_TIMEOUT = 4
QUICK = 1
"""A message settled this soon after its receipt shows that the handlers keep up."""


class Leases:
    """One subscription's received messages: extends each until SQS confirms its settlement."""

    def __init__(
        self,
        reactor: IReactorTime,
        counters: Counter[tuple[str, str]],
        deletes: Batcher,
        changes: Batcher,
        *,
        fifo: bool,
        visibility: int,
        recipient: IRecipient,
        log: FaultLog,
        on_room: Callable[[], None],
        payloads: Payloads | None,
    ) -> None:
        self.fifo = fifo
        self.unconfirmed = 0
        """Settlements that SQS has yet to answer."""
        self.quick_at = -math.inf
        """When a handler last finished quickly, if the latest one did."""
        self.error: AwsError | None = None
        """Why the latest delete failed, until one works."""
        self._reactor = reactor
        self._now = reactor.seconds
        self._counters = counters
        self._visibility = visibility
        self._recipient = recipient
        self._log = log
        self._payloads = payloads
        self._deletes = deletes
        self._changes = changes
        self._receives: dict[ReceivedTogether, None] = {}
        self._unticked: dict[ReceivedTogether, None] = {}
        self._first_ticks = Timer(self._reactor, self._start_due_renewals)
        self._lost: list[SqsDelivery] = []
        self._loss_report = Timer(reactor, self._report_losses)
        self._to_release: list[SqsDelivery] | None = None
        self._closed = False
        self._on_room = on_room
        self._all_confirmed: Latch[None] | None = None

    @property
    def lingering(self) -> bool:
        return bool(self._deletes.waiting or self._changes.waiting)

    def deliver(self, entries: list[ReceivedEntry]) -> None:
        receive = ReceivedTogether(self._now())
        deliveries = [SqsDelivery(self, receive, entry) for entry in entries]
        receive.held = dict.fromkeys(deliveries)
        self._receives[receive] = None
        self._unticked[receive] = None
        self._first_ticks.ensure(self._visibility / 2)
        if not (fresh := are_fresh(deliveries)):
            for delivery in deliveries:
                delivery.look_for_pointer(self._payloads)
        self._deletes.corked = True
        try:
            self._recipient.deliver(deliveries, fresh)
        finally:
            self._deletes.uncork()

    def delete(self, delivery: SqsDelivery) -> None:
        # The lease runs on until SQS confirms, since a throttled delete can take a while.
        if self._settling(delivery):
            self._deletes.add({"ReceiptHandle": delivery.handle}, partial(self._deleted, delivery))

    def release(self, delivery: SqsDelivery) -> None:
        if self._to_release is None:
            self.hand_back(delivery, 0)
        else:
            self._to_release.append(delivery)

    def hold_releases(self, hold: bool) -> None:
        waiting = self._to_release or []
        self._to_release = waiting if hold else None
        for delivery in () if hold else waiting:
            self.hand_back(delivery, 0)

    def hand_back(self, delivery: SqsDelivery, delay: float) -> None:
        if not self._settling(delivery):
            return
        self._end(delivery)
        if delivery.lost:
            self._confirmed(delivery)
        elif delivery.extending:
            # The extension could land second, and overwrite this.
            delivery.deferred_visibility = delay
        else:
            self._set_visibility(delivery, delay)

    def flush(self) -> None:
        self._deletes.flush()
        self._changes.flush()

    def close(self, time_left: float) -> Deferred[None]:
        """Let every unsettled lease run out, and wait for SQS to confirm the settlements."""
        self.hold_releases(False)
        self._closed = True
        self._loss_report.cancel()
        self._end_all(settling=False)
        confirmed = self._all_confirmed = Latch()
        if not self.unconfirmed:
            confirmed.set(None)
        self.flush()
        flushed = within(self._reactor, max(FLUSH_TIMEOUT, time_left), confirmed.wait())
        return flushed.addCallback(lambda _: self._end_all(settling=True))

    def _end_all(self, *, settling: bool) -> None:
        if settling:
            self._first_ticks.cancel()
        for receive in list(self._receives):
            for delivery in [each for each in receive.held if each.settling == settling]:
                self._end(delivery)

    def _settling(self, delivery: SqsDelivery) -> bool:
        if self._closed:
            return False
        delivery.settling = True
        self.unconfirmed += 1
        now = self._now()
        self.quick_at = now if now - delivery.receive.at < QUICK else -math.inf
        return True

    def _set_visibility(self, delivery: SqsDelivery, delay: float) -> None:
        seconds = min(math.ceil(delay), self._left_of_cap(delivery))
        self._changes.add(
            {"ReceiptHandle": delivery.handle, "VisibilityTimeout": seconds},
            partial(self._handed_back, delivery),
        )

    def _left_of_cap(self, delivery: SqsDelivery) -> int:
        held_for: float = self._now() - delivery.receive.at
        return max(0, int(MAX_VISIBILITY - CAP_MARGIN - held_for))

    def _deleted(self, delivery: SqsDelivery, error: AwsError | None) -> None:
        self._end(delivery)
        if error is not None:
            self._log.error(
                "{subscriber}: message {message_id} was not deleted, so it may come again: {error}",
                message_id=printable(delivery.id),
                error=str(error),
            )
        self.error = delivery.settle_error = error
        self._confirmed(delivery)

    def _handed_back(self, delivery: SqsDelivery, error: AwsError | None) -> None:
        delivery.settle_error = error
        if error is not None:
            self._log.warn(
                "{subscriber}: message {message_id} will return only when its lease ends: {error}",
                message_id=printable(delivery.id),
                error=str(error),
            )
        self._confirmed(delivery)

    def _confirmed(self, delivery: SqsDelivery) -> None:
        self.unconfirmed -= 1
        if delivery.on_settled is not None:
            delivery.on_settled()
        if self._all_confirmed is not None and not self.unconfirmed:
            self._all_confirmed.set(None)
        if self.unconfirmed == MAX_UNCONFIRMED - 1:
            self._on_room()

    def _end(self, delivery: SqsDelivery) -> None:
        receive = delivery.receive
        if delivery not in receive.held:
            return
        del receive.held[delivery]
        if delivery.renewal is not None:
            delivery.renewal.stop()
            delivery.renewal = None
        if not receive.held:
            del self._receives[receive]
            self._unticked.pop(receive, None)

    def _start_due_renewals(self) -> None:
        """Most messages are gone before their first tick, so LoopingCalls start only then."""
        while self._unticked:
            receive = next(iter(self._unticked))
            wait = receive.at + self._visibility / 2 - self._now()
            if wait > self._visibility / 100:
                self._first_ticks.ensure(wait)
                return
            del self._unticked[receive]
            self._start_renewals(receive)

    def _start_renewals(self, receive: ReceivedTogether) -> None:
        for delivery in list(receive.held):
            if delivery in receive.held:
                delivery.renewed_until = receive.at + self._visibility
                delivery.renewal = renewal = LoopingCall(self._renew, delivery)
                renewal.clock = self._reactor
                renewal.start(self._visibility / 2, now=True)

    def _renew(self, delivery: SqsDelivery) -> None:
        now = self._now()
        seconds = min(self._visibility, self._left_of_cap(delivery))
        if now >= delivery.renewed_until - self._visibility / 100 or not seconds:
            capped = "SQS holds a message for at most 12 hours"
            self._lose(delivery, "it could not be extended in time" if seconds else capped)
        elif not delivery.extending:
            delivery.extending = True
            self._changes.add(
                {"ReceiptHandle": delivery.handle, "VisibilityTimeout": seconds},
                partial(self._renewed, delivery, now + seconds),
            )

    def _renewed(self, delivery: SqsDelivery, until: float, error: AwsError | None) -> None:
        delivery.extending = False
        if delivery.deferred_visibility is not None:
            self._set_visibility(delivery, delivery.deferred_visibility)
        elif error is None:
            delivery.renewed_until = until
            self._counters["lease_extensions", self._recipient.name] += 1
            # Near the cap, a lease is shorter than the time between two ticks.
            _set_pace(delivery.renewal, min(self._visibility / 2, max(0.1, until - self._now())))
        elif error.code in _LEASE_IS_OVER:
            self._lose(delivery, str(error))
        elif not delivery.settling:
            self._log.warn("{subscriber}: could not extend a lease: {error}", error=str(error))
            # The next ordinary tick would come just as the lease runs out.
            _set_pace(delivery.renewal, self._visibility / 8)

    def _lose(self, delivery: SqsDelivery, why: str) -> None:
        if delivery not in delivery.receive.held:
            return
        self._end(delivery)
        if delivery.settling:
            return
        delivery.lost = True
        self._counters["leases_lost", self._recipient.name] += 1
        self._log.warn(
            "{subscriber}: lost the lease on message {message_id}, so it may run twice: {why}",
            message_id=printable(delivery.id),
            why=why,
        )
        # After a freeze all are lost in one turn, and each report looks at all that are held.
        self._lost.append(delivery)
        self._loss_report.ensure(0)

    def _report_losses(self) -> None:
        lost, self._lost = self._lost, []
        if unsettled := [each for each in lost if not each.settling]:
            self._recipient.lose(unsettled)


def _set_pace(renewal: LoopingCall | None, interval: float) -> None:
    if renewal is not None and renewal.interval != interval:
        renewal.interval = interval
        renewal.reset()


_LEASE_IS_OVER = {"ReceiptHandleIsInvalid", "MessageNotInflight", "InvalidParameterValue"}
