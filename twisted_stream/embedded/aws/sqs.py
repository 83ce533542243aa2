"""The SQS operations on messages."""

from functools import partial

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from twisted_stream.aws import limits
from twisted_stream.aws.wire import md5_of
from twisted_stream.embedded.aws import messages, requests
from twisted_stream.embedded.aws.batches import check_batch, run_batch
from twisted_stream.embedded.aws.errors import Refusal, check_range, invalid_value, missing
from twisted_stream.embedded.aws.faults import Faults
from twisted_stream.embedded.aws.messages import Json, Message
from twisted_stream.embedded.aws.polls import Polls
from twisted_stream.embedded.aws.queue import MAX_IN_FLIGHT, Queue
from twisted_stream.embedded.aws.queues import Queues


class Sqs:
    """The operations that send, receive and settle messages."""

    def __init__(self, clock: IReactorTime, queues: Queues, polls: Polls, faults: Faults) -> None:
        self._clock = clock
        self._queues = queues
        self._polls = polls
        self._faults = faults

    def send(self, call: requests.QueueCall, entry: requests.Send) -> Json:
        return self._send(self._queues.get(call.target), entry)

    def send_batch(self, call: requests.SendBatch) -> Json:
        queue = self._queues.get(call.target)
        size = sum(messages.size_of(e.message_body, e.message_attributes) for e in call.entries)
        check_batch(call.entries, size, limits.MAX_SQS_BYTES)
        for entry in call.entries:
            _check_ids_present(queue, entry)
        send = partial(self._send, queue)
        return run_batch(self._faults, "SendMessageBatch", queue.name, call.entries, send)

    def receive(self, call: requests.Receive) -> Json | Deferred[Json]:
        queue = self._queues.get(call.target)
        count, wait = call.max_number_of_messages, call.wait_time_seconds
        check_range("MaxNumberOfMessages", count, 1, limits.MAX_RECEIVE_MESSAGES)
        check_range("VisibilityTimeout", call.visibility_timeout, 0, limits.MAX_VISIBILITY)
        check_range("WaitTimeSeconds", wait, 0, limits.MAX_WAIT)
        attempt_id = call.receive_request_attempt_id if queue.fifo else None
        _check_id("ReceiveRequestAttemptId", attempt_id)
        if attempt_id:
            queue.check_attempt(attempt_id)
        if wait is None:
            wait = queue.number("ReceiveMessageWaitTimeSeconds")
        if not wait and not queue.fifo and queue.counts()[1] >= MAX_IN_FLIGHT:
            raise Refusal("OverLimit", f"The queue has {MAX_IN_FLIGHT} messages in flight.")
        system_names = call.attribute_names + call.message_system_attribute_names

        def attempt() -> Json:
            entries = [
                message.describe(system_names, call.message_attribute_names)
                | {"ReceiptHandle": handle}
                for message, handle in queue.receive(count, call.visibility_timeout, attempt_id)
            ]
            return {"Messages": entries} if entries else {}

        answer = attempt()
        return answer if answer or not wait else self._polls.open(queue, wait, attempt)

    def delete(self, call: requests.QueueCall, entry: requests.Settle) -> Json:
        self._queues.get(call.target).delete(_handle(entry))
        return {}

    def delete_batch(self, call: requests.SettleBatch) -> Json:
        name = self._queues.get(call.target).name
        check_batch(call.entries)
        delete = partial(self.delete, call)
        return run_batch(self._faults, "DeleteMessageBatch", name, call.entries, delete)

    def change(self, call: requests.QueueCall, entry: requests.Settle) -> Json:
        queue = self._queues.get(call.target)
        if entry.visibility_timeout is None:
            raise missing("VisibilityTimeout")
        check_range("VisibilityTimeout", entry.visibility_timeout, 0, limits.MAX_VISIBILITY)
        queue.change_visibility(_handle(entry), entry.visibility_timeout)
        return {}

    def change_batch(self, call: requests.SettleBatch) -> Json:
        name = self._queues.get(call.target).name
        check_batch(call.entries)
        change = partial(self.change, call)
        return run_batch(self._faults, "ChangeMessageVisibilityBatch", name, call.entries, change)

    def _send(self, queue: Queue, entry: requests.Send) -> Json:
        body, attributes = entry.message_body, entry.message_attributes
        _check_content(queue, entry)
        _check_routing(queue, entry)
        message = Message(
            messages.new_id(),
            body,
            {name: attribute.trimmed() for name, attribute in attributes.items()},
            self._clock.seconds(),
            group=entry.message_group_id,
        )
        if queue.fifo:
            message.dedup_id = entry.message_deduplication_id or messages.content_id(body)
        answer = {"MD5OfMessageBody": md5_of(body)}
        if attributes:
            answer["MD5OfMessageAttributes"] = messages.md5_of_attributes(attributes)
        if system := entry.message_system_attributes:
            message.trace_header = system["AWSTraceHeader"].string_value
            answer["MD5OfMessageSystemAttributes"] = messages.md5_of_attributes(system)
        answer["MessageId"], number = queue.send(
            message, None if queue.fifo else entry.delay_seconds
        )
        if number:
            answer["SequenceNumber"] = number
        return answer


def _handle(entry: requests.Settle) -> str:
    if not entry.receipt_handle:
        raise missing("ReceiptHandle")
    return entry.receipt_handle


def _check_content(queue: Queue, entry: requests.Send) -> None:
    body, attributes = entry.message_body, entry.message_attributes
    if not body:
        raise missing("MessageBody")
    limit = queue.number("MaximumMessageSize")
    if messages.size_of(body, attributes) > limit:
        raise invalid_value("MessageBody", f"Message must be shorter than {limit} bytes")
    if not limits.is_allowed_text(body):
        raise Refusal("InvalidMessageContents", "Invalid characters found in the message body.")
    if len(attributes) > limits.MAX_ATTRIBUTES:
        reason = f"{len(attributes)} attributes exceed the maximum of {limits.MAX_ATTRIBUTES}"
        raise invalid_value("MessageAttributes", reason)
    messages.check_attributes(attributes, "InvalidParameterValue")
    for name, attribute in entry.message_system_attributes.items():
        if name != "AWSTraceHeader" or attribute.data_type != "String" or attribute.problem():
            raise invalid_value("MessageSystemAttributes", "Only a String AWSTraceHeader is valid")


def _check_routing(queue: Queue, entry: requests.Send) -> None:
    check_range("DelaySeconds", entry.delay_seconds, 0, limits.MAX_DELAY)
    _check_ids_present(queue, entry)
    _check_id("MessageGroupId", entry.message_group_id)
    _check_id("MessageDeduplicationId", entry.message_deduplication_id)
    wrong_type = "The request includes a parameter that is not valid for this queue type"
    if queue.fifo and entry.delay_seconds:
        raise invalid_value("DelaySeconds", wrong_type)
    if not queue.fifo and entry.message_deduplication_id is not None:
        raise invalid_value("MessageDeduplicationId", wrong_type)


def _check_ids_present(queue: Queue, entry: requests.Send) -> None:
    if not queue.fifo:
        return
    if not entry.message_group_id:
        raise missing("MessageGroupId")
    by_content = queue.attributes["ContentBasedDeduplication"] == "true"
    if entry.message_deduplication_id is None and not by_content:
        reason = "It is required unless the queue has ContentBasedDeduplication enabled"
        raise invalid_value("MessageDeduplicationId", reason)


def _check_id(parameter: str, value: str | None) -> None:
    if value is not None and not limits.is_fifo_id(value):
        raise invalid_value(parameter, "Must be 1 to 128 ASCII letters, digits and punctuation")
