"""The account as its owner sees it: a site to serve, and controls for tests."""

from collections import Counter
from collections.abc import Iterable, Mapping

from twisted.internet.interfaces import IReactorTime
from twisted.web.server import Site

from twisted_stream.aws import limits
from twisted_stream.embedded.aws.faults import Fault, Faults
from twisted_stream.embedded.aws.lineup import StandardLineup
from twisted_stream.embedded.aws.messages import Json, Message
from twisted_stream.embedded.aws.operations import Operations
from twisted_stream.embedded.aws.polls import Polls
from twisted_stream.embedded.aws.queues import Queues
from twisted_stream.embedded.aws.s3 import S3
from twisted_stream.embedded.aws.sns import Sns
from twisted_stream.embedded.aws.sqs import Sqs
from twisted_stream.embedded.aws.topics import Topics
from twisted_stream.embedded.aws.web import QuietSite


class Account:
    """
    SQS, SNS and a little of S3 in memory, on the given clock. It checks no credentials.

    With `auto_create`, a queue, topic or bucket exists as soon as a call names it. With `record`,
    every message is kept for `published` and `redriven`. A bad argument raises `ValueError`.
    """

    def __init__(
        self,
        clock: IReactorTime,
        region: str = "us-east-1",
        record: bool = False,
        auto_create: bool = True,
    ) -> None:
        self.region = region
        self.auto_create = auto_create
        self._clock = clock
        self._record = record
        self._polls = polls = Polls(clock)
        self._faults = faults = Faults()
        self._queues = queues = Queues(clock, region, record, auto_create, polls)
        self._topics = topics = Topics(clock, region, auto_create, queues)
        sqs = Sqs(clock, queues, polls, faults)
        sns = Sns(clock, record, topics, queues, faults)
        self._operations = Operations(queues, sqs, topics, sns, polls, faults)
        self._s3 = S3(auto_create, faults, self._operations.calls)

    def site(self) -> Site:
        """A site that answers SQS and SNS at any path, and S3 at ``/BUCKET/KEY``."""
        return QuietSite(self._operations, self._s3, self._clock)

    def declare_queue(self, name: str, attributes: Mapping[str, str] | None = None) -> str:
        """Make the queue if it is missing, apply SQS's `attributes`, and return its ARN."""
        return self._queues.declare(name, {k: str(v) for k, v in (attributes or {}).items()}).arn

    def declare_topic(self, name: str) -> str:
        """Make the topic if it is missing, and return its ARN."""
        return self._topics.declare(name).arn

    def bucket(self, name: str) -> dict[str, bytes]:
        """Make the bucket if it is missing, and return its objects by key, to read or to change."""
        return self._s3.buckets.setdefault(name, {})

    def end_polls(self, queue_name: str | None = None) -> None:
        """Answer the open long polls of one queue, or of all, at once and empty."""
        self._polls.end(queue_name)

    @property
    def calls(self) -> Counter[str]:
        """How often each operation has been called, refused calls included."""
        return self._operations.calls

    def queued(self, name: str) -> list[Json]:
        """The queue's messages, visible or not, as ReceiveMessage shows them but for a handle."""
        queue = self._queues.by_name.get(name)
        return _described(queue.messages() if queue else ())

    def published(self, name: str) -> list[Json]:
        """
        Everything that a queue or topic has accepted, in order, whether sent, fanned out or
        redriven to it. Where a queue and a topic share a name, the topic goes by its ARN.
        """
        self._require_record("published")
        queues, topics = self._queues.by_name, self._topics.by_name
        bare = name.rpartition(":")[2]
        holder = topics.get(bare) if ":sns:" in name else queues.get(bare) or topics.get(name)
        return _described(holder.published if holder else ())

    def redriven(self, name: str) -> list[Json]:
        """What the queue's redrive policy has moved out of it, in order."""
        self._require_record("redriven")
        queue = self._queues.by_name.get(name)
        return _described(queue.redriven if queue else ())

    def fail_next(
        self,
        operation: str,
        code: str = "InternalError",
        status: int | None = None,
        times: int = 1,
        name: str | None = None,
    ) -> None:
        """
        Refuse the next `times` calls, to the queue or topic `name` or to any, with no effect.
        `operation` covers its batch form too. `status` defaults to AWS's for that code.
        """
        self._faults.for_calls.append(self._fault(operation, name, code, status, times))

    def fail_next_entry(
        self,
        operation: str,
        code: str = "InternalError",
        sender_fault: bool = False,
        times: int = 1,
        name: str | None = None,
    ) -> None:
        """Refuse the first entry in each of the next `times` batches, inside a 200."""
        batch = operation.removesuffix("Batch") + "Batch"
        status = 400 if sender_fault else 500
        self._faults.for_entries.append(self._fault(batch, name, code, status, times))

    def deny(self, name: str, operation: str) -> None:
        """Refuse the operation, single or batched, as IAM would, until `allow`."""
        self._faults.deny(name, self._known(operation))

    def allow(self, name: str, operation: str) -> None:
        self._faults.allow(name, self._known(operation))

    def lag(self, attributes: float = limits.MAX_LAG, new_queues: float = 1) -> None:
        """
        From now on, reads show a change to a queue's attributes only after `attributes` seconds,
        and a queue that a call has made is not found for `new_queues` seconds.
        """
        if not (0 <= attributes <= limits.MAX_LAG and 0 <= new_queues <= limits.MAX_LAG):
            raise ValueError(f"AWS lags by 0 to {limits.MAX_LAG} seconds; give times in that range")
        self._queues.attribute_lag, self._queues.creation_lag = attributes, new_queues

    def duplicate_next(self, name: str) -> None:
        """
        Deliver the next message twice: in the same answer if there is room, or else in the next.
        The handles differ, and either one settles it.
        """
        self._queues.get(name).duplicates_wanted += 1

    def shuffle(self, name: str, seed: int) -> None:
        """From now on, deliver a standard queue's messages in a random order."""
        lineup = self._queues.get(name).lineup
        if not isinstance(lineup, StandardLineup):
            raise ValueError(f'"{name}" is a FIFO queue; only a standard queue can be shuffled')
        lineup.shuffle(seed)

    def _require_record(self, method: str) -> None:
        if not self._record:
            raise ValueError(f"{method}() needs a history; build the Account with record=True")

    def _known(self, operation: str) -> str:
        if operation not in (names := self._operations.names | S3.names):
            known = ", ".join(sorted(names))
            raise ValueError(f'the account has no operation "{operation}"; choose from {known}')
        return operation

    def _fault(
        self, operation: str, name: str | None, code: str, status: int | None, times: int
    ) -> Fault:
        if times < 1:
            raise ValueError(f"times={times} would fail nothing; give 1 or more")
        return Fault(self._known(operation), name, code, status, times)


def _described(messages: Iterable[Message]) -> list[Json]:
    return [{"MessageAttributes": {}} | message.describe() for message in messages]
