"""Running alone the messages that keep coming back with no outcome."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from twisted_stream.errors import Quarantined
from twisted_stream.interfaces import Delivery
from twisted_stream.plumbing.waiting import Latch, Timer
from twisted_stream.runtime.consume.handlers import Handlers
from twisted_stream.runtime.consume.policy import Step, Unrun
from twisted_stream.runtime.consume.suspicion import Finding, Record, Witness, examine
from twisted_stream.runtime.parts import ServiceParts

FLUSH_TIME = 0.05
"""Seconds for earlier settlements to reach the broker, before a suspect may end the process."""


class Ward(Protocol):
    """The subscription, as its quarantine needs it."""

    @property
    def is_busy(self) -> bool:
        """Whether a call is running, or waiting to with no pause in its way."""

    @property
    def is_stuck(self) -> bool:
        """Whether a pause or an open breaker holds calls back, for who knows how long."""

    def hold_intake(self, hold: bool) -> Deferred[None]:
        """Fires once no more can arrive."""

    def recall(self) -> list[Delivery]:
        """Take back what waits in line."""

    def enter(self, deliveries: Sequence[Delivery]) -> None:
        """Send screened deliveries on their way."""


class Quarantine:
    """Screens what is not fresh. A suspect waits here until nothing else can arrive or run."""

    def __init__(self, parts: ServiceParts, handlers: Handlers, ward: Ward) -> None:
        self.isolation: Deferred[None] | None = None
        """The work of running suspects, while there are any."""
        self.escapes = 0
        """Copies to confirm, and originals to settle, before a handler starts and maybe crashes."""
        self.on_progress: Callable[[], None] | None = None
        self._parts = parts
        self._handlers = handlers
        self._ward = ward
        self._waiting: deque[tuple[Delivery, bool]] = deque()
        """Each with whether it is a suspect. Others wait until it has run."""
        self._has_screened = self._has_condemned = self._is_closed = False
        self._may_blame = True
        self._unflushed = 0
        self._flush = Timer(parts.reactor, self._flushed)

    def screen(self, arrived: Sequence[Delivery], *, can_copy: bool = True) -> list[Delivery]:
        """Returns those that may go on at once."""
        lead, cleared = self._handlers.lead.settler, []
        can_copy = can_copy and lead.can_escape
        for delivery in arrived:
            finding, record = self._examine(delivery, can_copy)
            is_busy = self._waiting or self._parts.isolation_lock.locked
            if finding is Finding.RUN_ALONE and can_copy and is_busy:
                # Held here, it would be blamed for the other suspect's crash.
                self._recopy(delivery, record, 0)
                self._isolate()
            elif finding is Finding.RECOPY:
                has_died = record.alone and delivery.crashes()
                backoff = self._handlers.likely(delivery).settler.backoff
                self._recopy(delivery, record, has_died and backoff(record.alone))
            elif finding is Finding.RUN_ALONE:
                self._excuse(delivery)
                self._waiting.append((delivery, True))
                self._isolate()
            else:
                if finding is Finding.CONDEMN:
                    self._condemn(delivery, record)
                elif finding is Finding.ACQUIT:
                    self._excuse(delivery)
                if self._waiting and lead.policy.ordered:
                    self._waiting.append((delivery, False))
                else:
                    cleared.append(delivery)
        if self._waiting and not lead.policy.ordered:
            # One of these could end the process, and the waiting suspect would be blamed.
            self._waiting += [(each, False) for each in (*self._ward.recall(), *cleared)]
            return []
        return cleared

    def note_loss(self) -> None:
        """The broker was lost with the process alive, so the next returns are nobody's fault."""
        self._may_blame = False
        for handler in self._handlers.all:
            handler.settler.hands_back = False

    def note_pause(self) -> None:
        """What a pause hands back returns by our own doing."""
        self._may_blame = False

    def take_all(self) -> list[Delivery]:
        waiting, self._waiting = self._waiting, deque()
        return [delivery for delivery, _ in waiting]

    def close(self) -> None:
        self._is_closed = True
        self._flush.cancel()
        if self.isolation is not None:
            self.isolation.cancel()

    def _examine(self, delivery: Delivery, can_copy: bool) -> tuple[Finding, Record]:
        handlers = self._handlers
        witness = Witness(
            can_copy,
            hands_back=bool(delivery.crashes())
            and any(it.settler.hands_back for it in handlers.all),
            may_blame=self._may_blame,
            is_first=not (self._has_screened or handlers.outcomes()),
            has_culprit=self._has_condemned,
        )
        self._has_screened = True
        return examine(handlers.likely(delivery).settler.policy, delivery, witness)

    def _recopy(self, delivery: Delivery, record: Record, delay: float) -> None:
        def ended(step: Step) -> None:
            if step is Step.ACCEPT and not self._is_closed:
                # Or a crash brings the original back beside its copy, and to blame for it.
                self._unflushed += 1
                self._flush.reset(FLUSH_TIME)
            else:
                self.escapes -= 1
            kept = [delivery] if step is Step.RERUN else []
            self._ward.enter(kept if self._is_closed else self.screen(kept, can_copy=False))

        self.escapes += 1
        self._handlers.likely(delivery).settler.escape(delivery, record, delay).addCallback(ended)

    def _flushed(self) -> None:
        self.escapes -= self._unflushed
        self._unflushed = 0
        self._ward.enter([])

    def _condemn(self, delivery: Delivery, record: Record) -> None:
        self._has_condemned = True
        delivery.handler = self._handlers.likely(delivery)
        delivery.reruns = record.crashes - delivery.returns() - 1
        text = f"the process died {record.alone} times while this message ran alone"
        delivery.payload = Unrun(Quarantined(text))

    def _excuse(self, delivery: Delivery) -> None:
        """Crashes that may have been a neighbour's must not use up its attempts."""
        policy = self._handlers.likely(delivery).settler.policy
        counts_here = policy.ordered or not policy.source.delays
        if counts_here and policy.max_attempts and delivery.attempt > policy.max_attempts:
            delivery.reruns = -delivery.returns()

    def _isolate(self) -> None:
        def ended(_: object) -> None:
            self.isolation = self.on_progress = None
            self._ward.hold_intake(False)

        if self.isolation is None:
            self.isolation = Deferred.fromCoroutine(self._run_suspects())
            self.isolation.addErrback(lambda failure: failure.trap(CancelledError)).addBoth(ended)

    async def _run_suspects(self) -> None:
        drained = self._ward.hold_intake(True)
        while True:
            async with self._parts.isolation_lock:
                await drained
                await self._take_turn()
            # Other subscriptions' suspects have their turns meanwhile.
            await self._until(lambda: not (self._waiting and self._ward.is_stuck))
            if not self._waiting:
                return

    async def _take_turn(self) -> None:
        ward = self._ward
        while self._waiting:
            await self._until(lambda: ward.is_stuck or self._is_quiet())
            if ward.is_stuck:
                return
            await deferLater(self._parts.reactor, FLUSH_TIME)
            if self._waiting and not (ward.is_stuck or ward.is_busy):
                ward.enter(self._next())
                await self._until(self._is_quiet)

    def _next(self) -> list[Delivery]:
        """One suspect, or all that stand before the next."""
        delivery, is_suspect = self._waiting.popleft()
        taken = [delivery]
        if is_suspect:
            self._handlers.likely(delivery).reporter.isolated(delivery)
        while not is_suspect and self._waiting and not self._waiting[0][1]:
            taken.append(self._waiting.popleft()[0])
        return taken

    def _is_quiet(self) -> bool:
        return not (self.escapes or self._ward.is_busy)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            progress: Latch[None] = Latch()
            self.on_progress = partial(progress.set, None)
            await progress.wait()
        self.on_progress = None
