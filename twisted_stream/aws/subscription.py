"""Polling a queue as fast as its handlers have room."""

from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred, succeed
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.aws import facts
from twisted_stream.aws.address import SqsQueue
from twisted_stream.aws.batcher import Batcher
from twisted_stream.aws.client import AwsClient
from twisted_stream.aws.delivery import ReceiveResponse, decode_checked, decode_received
from twisted_stream.aws.directory import Directory
from twisted_stream.aws.leases import MAX_UNCONFIRMED, QUICK, Leases
from twisted_stream.aws.limits import DEFAULT_VISIBILITY, MAX_RECEIVE_MESSAGES
from twisted_stream.aws.outages import FAILURES
from twisted_stream.aws.payloads import Payloads
from twisted_stream.aws.provisioning import Provisioner
from twisted_stream.errors import AccessDenied, BrokerError, NotFound, Refused, Unavailable
from twisted_stream.interfaces import Capabilities, IRecipient, ISubscription
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import Retrier, RetryTimer
from twisted_stream.plumbing.waiting import Latch, Timer

MAX_POLLS = 100
POLL_GRACE = 10
SHORT_POLL_PAUSE = 1
STOP_MARGIN = 0.5
TRIAL_WAIT = 1
"""After a failure: on an idle queue, a whole long poll would pass before it was known to work."""


def messages_to_ask(room: int, idle: bool, asked: int) -> int:
    """A full receive when there is room for one; less only for slots that would go idle."""
    if room >= MAX_RECEIVE_MESSAGES:
        return MAX_RECEIVE_MESSAGES
    return max(0, room) if idle and not asked else 0


@implementer(ISubscription)
class SqsSubscription:
    """Polls while the recipient has room, and hands what comes to ``Leases``."""

    _request: dict[str, Any]

    def __init__(
        self,
        queue: SqsQueue,
        recipient: IRecipient,
        client: AwsClient,
        directory: Directory,
        retrier: Retrier,
        batcher: Callable[[str, str, str], Batcher],
        payloads: Payloads | None,
    ) -> None:
        self._payloads = payloads
        self._client = client
        self._directory = directory
        self._retrier = retrier
        self._batcher = batcher
        self._queue = queue
        self._wait = 0
        self._recipient = recipient
        self._log = FaultLog(
            "twisted_stream.aws", client.clock, subscriber=recipient.name, source=queue.name
        )
        self._leases: Leases | None = None
        self._opening: Deferred[Capabilities] | None = None
        self._polls: dict[Deferred[Any], None] = {}
        self._asked = 0
        self._allowed_polls = 1
        self._problem: str | None = None
        self._taking = False
        self._closed = False
        self._drained: Latch[None] = Latch()
        self._next_poll = RetryTimer(client.clock, client.random, self.refill)
        self._flush = Timer(client.clock, self._flush_if_idle)
        self._unanswered: list[tuple[str, int]] = []

    def open(self) -> Deferred[Capabilities]:
        self._opening = self._retrier.run(self._open, self._note_failure)
        return self._opening

    def resume(self) -> None:
        # A stop waits for the open polls, so each has to end within it; but stays a long poll.
        longest = max(1, self._recipient.stop_timeout - STOP_MARGIN)
        self._wait = int(min(self._queue.wait, longest))
        self._taking = True
        self.refill()

    def refill(self) -> None:
        leases = self._leases
        if leases is None or self._closed:
            return
        demand = self._recipient.demand()
        if (leases.fifo or not (demand and demand[0])) and leases.lingering:
            self._flush.ensure(0)
        if demand is None or leases.unconfirmed >= MAX_UNCONFIRMED:
            return
        held, vacancies, window = demand
        while self._taking and len(self._polls) < self._allowed_polls:
            room = min(window, self._recipient.capacity + self._ahead(leases)) - held - self._asked
            count = messages_to_ask(room, bool(vacancies or not held), self._asked)
            if not count or self._next_poll.is_set:
                break
            self._poll(count)

    def drain(self) -> Deferred[None]:
        self._taking = False
        self._next_poll.cancel()
        self._guard_releases()
        # An abandoned poll can still take messages, and hide them for a whole lease.
        if not self._polls:
            return succeed(None)
        self._log.info("{subscriber}: waiting up to {wait} s for its open polls", wait=self._wait)
        self._drained = Latch()
        return self._drained.wait()

    def close(self, time_left: float = 0) -> Deferred[None]:
        self._taking, self._closed = False, True
        for work in [self._opening, *self._polls]:
            if work is not None:
                work.cancel()
        self._next_poll.cancel()
        self._flush.cancel()
        return succeed(None) if self._leases is None else self._leases.close(time_left)

    def problem(self) -> str | None:
        leases = self._leases
        if self._problem or leases is None:
            return self._problem
        if isinstance(leases.error, AccessDenied):
            return f"deletes are failing: {leases.error}"
        if leases.unconfirmed >= MAX_UNCONFIRMED:
            return "intake is paused: SQS is not confirming deletes"
        return None

    async def _open(self) -> Capabilities:
        queue, recipient = self._queue, self._recipient
        if queue.create:
            dead_letter = recipient.dead_letter
            own = dead_letter if isinstance(dead_letter, SqsQueue) else None
            await Provisioner(self._client, self._directory, self._retrier).create_source(
                queue, own, recipient.max_attempts
            )
        url = await self._directory.queue_url(queue)
        attributes = await self._directory.queue_attributes(queue)
        redrive = facts.read_redrive(url, attributes)
        target = await self._look_at(redrive.target) if redrive else None
        # A queue's own timeout may be zero, which would show every message to every poll.
        own_visibility = int(attributes.get("VisibilityTimeout", 0))
        visibility = int(queue.visibility or own_visibility or DEFAULT_VISIBILITY)
        self._request = {
            "QueueUrl": url,
            "VisibilityTimeout": visibility,
            "MessageSystemAttributeNames": ["All"],
            "MessageAttributeNames": ["All"],
        }
        self._leases = Leases(
            self._client.clock,
            self._client.counters,
            self._batcher("DeleteMessageBatch", url, queue.name),
            self._batcher("ChangeMessageVisibilityBatch", url, queue.name),
            fifo=queue.fifo,
            visibility=visibility,
            recipient=recipient,
            log=self._log,
            on_room=self.refill,
            payloads=self._payloads,
        )
        self._problem = None
        return facts.capabilities(queue, attributes, redrive, target, recipient.max_attempts)

    async def _look_at(self, target: SqsQueue) -> dict[str, str] | None:
        try:
            return await self._directory.queue_attributes(target)
        except NotFound:
            return None
        except BrokerError:
            return {}  # Only a warning rests on them, which is no reason to hold up a start.

    def _ahead(self, leases: Leases) -> int:
        """How many messages to take beyond what the slots can start."""
        if self._queue.prefetch is not None:
            return self._queue.prefetch
        since: float = self._client.clock.seconds() - leases.quick_at
        return MAX_RECEIVE_MESSAGES if since < QUICK else 0

    def _poll(self, count: int) -> None:
        wait = min(self._wait, TRIAL_WAIT) if self._next_poll.failures else self._wait
        request = {**self._request, "WaitTimeSeconds": wait}
        attempt = None
        if self._queue.fifo:
            # Repeating a lost call's id gets its messages back, and so unlocks their groups.
            fresh = (f"{self._client.random.getrandbits(128):032x}", count)
            attempt = self._unanswered.pop() if self._unanswered else fresh
            request["ReceiveRequestAttemptId"], count = attempt
        request["MaxNumberOfMessages"] = count
        poll = self._client.sqs(
            "ReceiveMessage",
            request,
            resource=self._queue.name,
            decode=decode_received if self._client.is_secure else decode_checked,
            timeout=wait + POLL_GRACE,
            attempts=1,
        )
        self._polls[poll] = None
        self._asked += count
        poll.addBoth(self._polled, poll, count, attempt)

    def _polled(
        self,
        result: ReceiveResponse | Failure,
        poll: Deferred[Any],
        count: int,
        attempt: tuple[str, int] | None,
    ) -> None:
        del self._polls[poll]
        self._asked -= count
        self._guard_releases()
        if self._closed:
            pass
        elif isinstance(result, Failure):
            # SQS refuses an id once any of its messages has been deleted or changed.
            if attempt and not result.check(Refused):
                self._unanswered.append(attempt)
            self._poll_failed(result)
        else:
            self._received(result)
        if not self._polls:
            self._drained.set(None)

    def _guard_releases(self) -> None:
        """Each of our own open polls would take a released message, and raise its count."""
        if self._leases is not None:
            self._leases.hold_releases(not self._taking and len(self._polls) > 1)

    def _received(self, received: ReceiveResponse) -> None:
        assert self._leases is not None
        if self._problem is not None:
            self._log.info('{subscriber}: polling "{source}" works again')
        self._problem = None
        self._next_poll.succeeded()
        entries = received.Messages
        if not entries:
            self._allowed_polls = 1
            if self._taking and not self._wait:
                self._next_poll.ensure(SHORT_POLL_PAUSE)
            self.refill()
            return
        # Well-filled answers mean a backlog, and earn more polls; thin ones give them back.
        # A poll for one or two is filled by a trickle too, so it earns nothing.
        if len(entries) * 2 >= MAX_RECEIVE_MESSAGES:
            self._allowed_polls = min(MAX_POLLS, self._allowed_polls + 1)
        else:
            self._allowed_polls = max(2, self._allowed_polls - 1)
        self._leases.deliver(entries)

    def _poll_failed(self, failure: Failure) -> None:
        self._allowed_polls = 1
        if self._taking:
            self._next_poll.failed()
        self._note_failure(failure.value)
        if failure.check(Unavailable) and self._next_poll.failures < FAILURES:
            self._problem = None

    def _note_failure(self, error: BaseException | None) -> None:
        self._problem = f"polls are failing: {error}"
        self._log.warn('{subscriber}: cannot read "{source}": {error}', error=str(error))

    def _flush_if_idle(self) -> None:
        """With nothing left to join them, or a FIFO group locked behind them, why linger?"""
        assert self._leases is not None
        demand = self._recipient.demand()
        if demand is None or not demand[0] or demand[1]:
            self._leases.flush()
