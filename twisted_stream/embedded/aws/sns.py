"""Publishing to a topic, and the fan-out to its queues."""

import base64
import json
from datetime import UTC, datetime
from functools import partial

import msgspec
from twisted.internet.interfaces import IReactorTime
from twisted.logger import Logger

from twisted_stream.aws import limits
from twisted_stream.embedded.aws import grants, messages, requests, settings
from twisted_stream.embedded.aws.batches import check_batch, run_batch
from twisted_stream.embedded.aws.errors import invalid_parameter
from twisted_stream.embedded.aws.faults import Faults
from twisted_stream.embedded.aws.messages import Json, Message
from twisted_stream.embedded.aws.queue import Accepted
from twisted_stream.embedded.aws.queues import Queues
from twisted_stream.embedded.aws.topics import Subscription, Topic, Topics

_log = Logger()


class Sns:
    """The operations that publish, and the fan-out to subscribed queues."""

    def __init__(
        self, clock: IReactorTime, record: bool, topics: Topics, queues: Queues, faults: Faults
    ) -> None:
        self._clock = clock
        self._record = record
        self._topics = topics
        self._queues = queues
        self._faults = faults

    def publish(self, call: requests.TopicCall, entry: requests.Publish, origin: str) -> Json:
        topic = self._topics.get(call.topic_arn)
        _check_call(topic, entry)
        return self._publish(topic, origin, entry)

    def publish_batch(self, call: requests.PublishBatch, origin: str) -> Json:
        topic = self._topics.get(call.topic_arn)
        entries = call.publish_batch_request_entries
        size = sum(messages.size_of(entry.message, entry.message_attributes) for entry in entries)
        check_batch(entries, size, topic.max_size)
        for entry in entries:
            _check_call(topic, entry)
        publish = partial(self._publish, topic, origin)
        return run_batch(self._faults, "PublishBatch", topic.name, entries, publish)

    def _publish(self, topic: Topic, origin: str, entry: requests.Publish) -> Json:
        _check_entry(topic, entry)
        message = Message(
            messages.new_id(),
            _body(entry),
            entry.message_attributes,
            self._clock.seconds(),
            group=entry.message_group_id,
        )
        if topic.fifo:
            message.dedup_id = entry.message_deduplication_id or messages.content_id(entry.message)
            by_group = topic.attributes.get("FifoThroughputScope") == "MessageGroup"
            key = (message.group if by_group else None, message.dedup_id)
            if original := topic.sent.get(key):
                return {"MessageId": original.id, "SequenceNumber": original.sequence_number}
            topic.accepted += 1
            message.sequence_number = messages.sequence_number(topic.accepted)
            topic.sent.put(key, Accepted(message.id, message.sequence_number))
        if self._record:
            topic.published.append(message)
        for subscription in topic.subscriptions.values():
            if subscription.filter.matches(message.body, message.attributes):
                self._deliver(subscription, message, entry.subject, origin)
        return {"MessageId": message.id, "SequenceNumber": message.sequence_number}

    def _deliver(
        self, subscription: Subscription, message: Message, subject: str | None, origin: str
    ) -> None:
        raw = subscription.attributes["RawMessageDelivery"] == "true"
        envelope = None if raw else _envelope(subscription, message, subject, origin)
        problem = self._offer(subscription.endpoint, subscription, message, envelope)
        if problem and (policy := subscription.attributes.get("RedrivePolicy")):
            target = settings.parse_redrive(policy).dead_letter_target_arn
            problem = self._offer(target, subscription, message, envelope) and problem
        if problem:
            _log.warn(
                "{topic} dropped a message for {queue}, as SNS would: {problem}",
                topic=subscription.topic_arn,
                queue=subscription.endpoint,
                problem=problem,
            )

    def _offer(
        self, arn: str, subscription: Subscription, message: Message, envelope: str | None
    ) -> str | None:
        """Put the message in the queue, or say why the queue refuses it."""
        queue = self._queues.find_arn(arn)
        if queue is None:
            return "the queue does not exist"
        if not grants.admits(queue, arn, subscription.topic_arn):
            return "the queue's policy does not allow the topic sqs:SendMessage"
        if queue.fifo and message.dedup_id is None:
            return "a standard topic cannot feed a FIFO queue"
        if messages.size_of(message.body, message.attributes) > queue.number("MaximumMessageSize"):
            return "it is larger than the queue's MaximumMessageSize"
        body, attributes = (envelope, {}) if envelope else (message.body, message.attributes)
        if len(attributes) > limits.MAX_ATTRIBUTES:
            return f"a raw delivery carries at most {limits.MAX_ATTRIBUTES} attributes"
        if not limits.is_allowed_text(body):
            return "it has characters that SQS forbids"
        dedup_id = message.dedup_id if queue.fifo else None
        queue.send(
            Message(messages.new_id(), body, attributes, message.sent_at, message.group, dedup_id)
        )
        return None


def _check_call(topic: Topic, entry: requests.Publish) -> None:
    """The mistakes that fail a whole batch."""
    messages.check_attributes(entry.message_attributes, "ParameterValueInvalid")
    if not topic.fifo:
        if entry.message_deduplication_id is not None:
            raise invalid_parameter("MessageDeduplicationId", "Not valid for this topic type")
    elif entry.message_group_id is None:
        raise invalid_parameter("MessageGroupId", "It is required for FIFO topics")
    elif (
        entry.message_deduplication_id is None
        and topic.attributes["ContentBasedDeduplication"] != "true"
    ):
        reason = "It is required unless the topic has ContentBasedDeduplication enabled"
        raise invalid_parameter("MessageDeduplicationId", reason)


def _check_entry(topic: Topic, entry: requests.Publish) -> None:
    if not entry.message:
        raise invalid_parameter("Message", "Empty message")
    if messages.size_of(entry.message, entry.message_attributes) > topic.max_size:
        raise invalid_parameter("Message", f"Message too long: the limit is {topic.max_size} bytes")
    subject = entry.subject
    if subject is not None and not (
        0 < len(subject) <= limits.MAX_SUBJECT_LENGTH and min(subject) >= " "
    ):
        raise invalid_parameter("Subject", "Must be one line of fewer than 100 characters")
    for parameter, value in (
        ("MessageGroupId", entry.message_group_id),
        ("MessageDeduplicationId", entry.message_deduplication_id),
    ):
        if value is not None and not limits.is_fifo_id(value):
            raise invalid_parameter(parameter, "Must be 1 to 128 letters, digits and punctuation")


def _body(entry: requests.Publish) -> str:
    if entry.message_structure != "json":
        return entry.message
    try:
        by_protocol = msgspec.json.decode(entry.message, type=Json)
    except msgspec.DecodeError:
        raise invalid_parameter("Message Structure", "JSON message body failed to parse") from None
    if not isinstance(by_protocol.get("default"), str):
        raise invalid_parameter("Message Structure", "No default entry in JSON message body")
    body = by_protocol.get("sqs")
    return body if isinstance(body, str) else str(by_protocol["default"])


def _envelope(
    subscription: Subscription, message: Message, subject: str | None, origin: str
) -> str:
    sent = datetime.fromtimestamp(message.sent_at, UTC).isoformat(timespec="milliseconds")
    fields: Json = {
        "Type": "Notification",
        "MessageId": message.id,
        "SequenceNumber": message.sequence_number,
        "TopicArn": subscription.topic_arn,
        "Subject": subject,
        "Message": message.body,
        "Timestamp": sent.replace("+00:00", "Z"),
    }
    if message.sequence_number is None:
        # Present so that the envelope has its usual shape; the account has no key to sign with.
        fields["SignatureVersion"] = "1"
        fields["Signature"] = base64.b64encode(b"unsigned").decode()
        fields["SigningCertURL"] = f"{origin}/SimpleNotificationService.pem"
    fields["UnsubscribeURL"] = f"{origin}/?Action=Unsubscribe&SubscriptionArn={subscription.arn}"
    fields["MessageAttributes"] = {
        name: {"Type": attribute.data_type, "Value": attribute.text}
        for name, attribute in message.attributes.items()
    }
    return json.dumps({name: value for name, value in fields.items() if value})
