"""The account's queues, and the SQS operations that manage them."""

import json
import math
import re
from collections.abc import Iterable, Mapping

from twisted.internet.interfaces import IReactorTime

from twisted_stream.aws import limits
from twisted_stream.embedded.aws import requests, settings
from twisted_stream.embedded.aws.batches import page
from twisted_stream.embedded.aws.containers import Window
from twisted_stream.embedded.aws.errors import Refusal, check_range, invalid_value
from twisted_stream.embedded.aws.messages import ACCOUNT_ID, Json
from twisted_stream.embedded.aws.polls import Polls
from twisted_stream.embedded.aws.queue import Queue

_QUEUE_ARN = re.compile(r"arn:[^:]+:sqs:[^:]+:[^:]+:([^:]+)")
_COOLING_OFF = 60
_MAX_LISTED = 1000


class Queues:
    """A queue is known by its name alone: the host, region and account that name it are ignored."""

    def __init__(
        self, clock: IReactorTime, region: str, record: bool, auto_create: bool, polls: Polls
    ) -> None:
        self.by_name: dict[str, Queue] = {}
        self.attribute_lag = self.creation_lag = 0.0
        self._usable_at: dict[str, float] = {}
        self._clock = clock
        self._region = region
        self._record = record
        self._auto_create = auto_create
        self._polls = polls
        self._deleted: Window[str, bool] = Window(clock, _COOLING_OFF)
        self._purged: Window[Queue, bool] = Window(clock, _COOLING_OFF)

    def find(self, name: str) -> Queue | None:
        if self._auto_create and name not in self.by_name and limits.is_queue_name(name):
            self.declare(name, {})
        if self._clock.seconds() < self._usable_at.get(name, -math.inf):
            return None
        return self.by_name.get(name)

    def find_arn(self, arn: str) -> Queue | None:
        name = queue_name_in(arn)
        return self.find(name) if name else None

    def get(self, name: str) -> Queue:
        queue = self.find(name)
        if queue is None:
            raise Refusal("QueueDoesNotExist", f"The specified queue does not exist: {name[:80]!r}")
        return queue

    def declare(self, name: str, attributes: Mapping[str, str]) -> Queue:
        """Make the queue if it is missing, and apply the attributes."""
        _check_name(name)
        changes = self._checked(attributes, name.endswith(".fifo"))
        if name not in self.by_name:
            arn = f"arn:aws:sqs:{self._region}:{ACCOUNT_ID}:{name}"
            queue = Queue(arn, self._clock, self._record, self.find_arn, self._polls.notice)
            queue.implicit = self._auto_create
            self.by_name[name] = queue
        queue = self.by_name[name]
        if changes:
            queue.implicit = False
            queue.configure(changes)
            queue.backdate()
        return queue

    def create(self, call: requests.NamedQueue, origin: str) -> Json:
        name = call.queue_name
        _check_name(name)
        fifo = name.endswith(".fifo")
        if fifo != (call.attributes.get("FifoQueue", "").lower() == "true"):
            reason = "The name ends with .fifo if, and only if, FifoQueue is true"
            raise invalid_value("QueueName", reason)
        changes = self._checked(call.attributes, fifo)
        existing = self.by_name.get(name)
        if existing is None and self._deleted.get(name):
            message = "You must wait 60 seconds after deleting a queue to reuse its name."
            raise Refusal("QueueDeletedRecently", message)
        if existing and not existing.implicit:
            difference = settings.first_difference(existing.attributes, changes)
            if difference:
                message = f"A queue already exists with the same name and a different {difference}."
                raise Refusal("QueueNameExists", message)
        if existing is None or existing.implicit:
            self.declare(name, changes).implicit = False
        if existing is None and self.creation_lag:
            self._usable_at[name] = self._clock.seconds() + self.creation_lag
        return {"QueueUrl": _url(origin, name)}

    def get_url(self, call: requests.NamedQueue, origin: str) -> Json:
        return {"QueueUrl": _url(origin, self.get(call.target).name)}

    def get_attributes(self, call: requests.GetQueueAttributes) -> Json:
        queue = self.get(call.target)
        visible, in_flight, delayed = queue.counts()
        known = queue.attributes_as_of(self.attribute_lag) | {
            "ApproximateNumberOfMessages": str(visible),
            "ApproximateNumberOfMessagesNotVisible": str(in_flight),
            "ApproximateNumberOfMessagesDelayed": str(delayed),
            "CreatedTimestamp": str(int(queue.created_at)),
            "LastModifiedTimestamp": str(int(queue.modified_at)),
            "QueueArn": queue.arn,
        }
        names = call.attribute_names
        for name in names:
            # This includes the FIFO attributes of a standard queue.
            if name != "All" and name not in known and name not in settings.QUEUE_RULES:
                raise settings.unknown_attribute(name)
        chosen = {name: value for name, value in known.items() if "All" in names or name in names}
        return {"Attributes": chosen} if chosen else {}

    def set_attributes(self, call: requests.SetQueueAttributes) -> Json:
        queue = self.get(call.target)
        queue.configure(self._checked(call.attributes, queue.fifo))
        return {}

    def list_all(self, call: requests.ListQueues, origin: str) -> Json:
        names = (name for name in self.by_name if name.startswith(call.queue_name_prefix))
        urls, more = _listing(names, call, origin)
        return {"QueueUrls": urls} | more if urls else {}

    def list_sources(self, call: requests.ListSources, origin: str) -> Json:
        target = self.get(call.target).name
        names = (
            name
            for name, queue in self.by_name.items()
            if queue.redrive and queue_name_in(queue.redrive.dead_letter_target_arn) == target
        )
        urls, more = _listing(names, call, origin)
        return {"queueUrls": urls} | more

    def delete(self, call: requests.QueueCall) -> Json:
        name = self.get(call.target).name
        del self.by_name[name]
        self._deleted.put(name, True)
        self._polls.end(name)
        return {}

    def purge(self, call: requests.QueueCall) -> Json:
        queue = self.get(call.target)
        if self._purged.get(queue):
            message = f"Only one PurgeQueue operation on {queue.name} is allowed every 60 seconds."
            raise Refusal("PurgeQueueInProgress", message)
        self._purged.put(queue, True)
        queue.purge()
        return {}

    def _checked(self, attributes: Mapping[str, str], fifo: bool) -> dict[str, str]:
        changes = settings.checked_for_queue(attributes, fifo)
        if policy := changes.get("Policy"):
            _check_policy(policy)
        if policy := changes.get("RedrivePolicy"):
            target = self.find_arn(settings.parse_redrive(policy).dead_letter_target_arn)
            if target is None:
                raise invalid_value("RedrivePolicy", "Dead letter target does not exist")
            if target.fifo != fifo:
                reason = "Dead-letter queue must be same type of queue as the source"
                raise invalid_value("RedrivePolicy", reason)
        return changes


def queue_name_in(arn: str) -> str | None:
    match = _QUEUE_ARN.fullmatch(arn)
    return match[1] if match else None


def _check_name(name: str) -> None:
    if not limits.is_queue_name(name):
        reason = f"{name[:100]!r} is not 1 to 80 letters, digits, hyphens and underscores"
        raise invalid_value("QueueName", reason)


def _check_policy(policy: str) -> None:
    statements = json.loads(policy).get("Statement")
    if isinstance(statements, list) and len(statements) > limits.MAX_POLICY_STATEMENTS:
        raise Refusal("OverLimit", f"A policy holds {limits.MAX_POLICY_STATEMENTS} statements.")
    if limits.byte_length(policy) > limits.MAX_POLICY_BYTES:
        raise Refusal("OverLimit", f"A policy holds {limits.MAX_POLICY_BYTES} bytes.")


def _url(origin: str, name: str) -> str:
    return f"{origin}/{ACCOUNT_ID}/{name}"


def _listing(
    names: Iterable[str], call: requests.ListQueues | requests.ListSources, origin: str
) -> tuple[list[str], Json]:
    check_range("MaxResults", call.max_results, 1, _MAX_LISTED)
    listed, more = page(names, call.next_token, call.max_results or _MAX_LISTED)
    return [_url(origin, name) for name in listed], more if call.max_results else {}
