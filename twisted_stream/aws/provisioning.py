"""What ``create=True`` does. Each step adds only what is missing, so replicas may race."""

import json
from hashlib import sha256
from typing import Any

from twisted_stream.aws import limits
from twisted_stream.aws.address import SnsTopic, SqsQueue
from twisted_stream.aws.client import AwsClient
from twisted_stream.aws.directory import Directory
from twisted_stream.aws.errors import AwsRefused
from twisted_stream.errors import ConfigError, NotFound

UNCAPPED_RECEIVES = 100
"""With the default backoff, some seven hours of failures."""
SPARE_RECEIVES = 10
"""Stops and crashes use up receives too."""
_POLICY_WRITES = 3


class Provisioner:
    """Makes queues and topics, and the policies and subscriptions that join them."""

    def __init__(self, client: AwsClient, directory: Directory) -> None:
        self._client = client
        self._directory = directory

    async def create_destination(self, destination: SqsQueue | SnsTopic) -> None:
        """Make a destination. A redrive policy is left to whoever reads the queue."""
        if isinstance(destination, SnsTopic):
            await self._create_topic(destination)
        else:
            await self._create_queue(destination, {})
            await self._subscribe_to_topics(destination)

    async def create_source(
        self, queue: SqsQueue, dead_letter: SqsQueue | None, max_attempts: int | None
    ) -> None:
        """Make a subscription's queue, with a redrive policy and its topics' subscriptions."""
        await self._create_queue(queue, {})
        if not (await self._directory.queue_attributes(queue)).get("RedrivePolicy"):
            receives = 2 * max_attempts + SPARE_RECEIVES if max_attempts else UNCAPPED_RECEIVES
            policy = {
                "deadLetterTargetArn": await self._redrive_target(queue, dead_letter),
                "maxReceiveCount": min(receives, limits.MAX_RECEIVE_COUNT),
            }
            await self._set_attribute(queue, "RedrivePolicy", json.dumps(policy))
        await self._subscribe_to_topics(queue)

    async def _redrive_target(self, queue: SqsQueue, named: SqsQueue | None) -> str:
        longest = str(limits.MAX_RETENTION)
        # SQS redrives only to a queue of the same type and account.
        if (
            named is None
            or named.fifo != queue.fifo
            or len({named.broker, queue.broker} - {None}) > 1
        ):
            stem = queue.location.short_name.removesuffix(".fifo")
            named = SqsQueue(stem + ("-dead.fifo" if queue.fifo else "-dead"))
            if not limits.is_queue_name(named.name):
                raise ConfigError(
                    f"SqsQueue({queue.name!r}): {named.name!r} is too long for a queue's name; "
                    "shorten it, or name a dead_letter queue"
                )
            await self._create_queue(named, {"MessageRetentionPeriod": longest})
        attributes = await self._directory.queue_attributes(named)
        # A redriven message keeps its age, so at the default it could expire on arrival.
        if named.create and attributes.get("MessageRetentionPeriod") == str(
            limits.DEFAULT_RETENTION
        ):
            await self._set_attribute(named, "MessageRetentionPeriod", longest)
        return attributes["QueueArn"]

    async def _create_queue(self, queue: SqsQueue, attributes: dict[str, str]) -> None:
        self._directory.forget(queue)
        try:
            await self._directory.queue_url(queue)
            return
        except NotFound:
            if queue.location.form != "name":
                raise
        request: dict[str, Any] = {"QueueName": queue.name}
        if attributes := attributes | ({"FifoQueue": "true"} if queue.fifo else {}):
            request["Attributes"] = attributes
        try:
            created = await self._client.sqs("CreateQueue", request, resource=queue.name)
        except AwsRefused as error:
            if error.code not in ("QueueNameExists", "QueueAlreadyExists"):
                raise
        else:
            self._directory.remember(queue, created["QueueUrl"])

    async def _create_topic(self, topic: SnsTopic) -> None:
        if topic.location.form != "name":
            return
        topic.check_name()
        request = {"Name": topic.name, "Attributes": {"FifoTopic": "true"} if topic.fifo else {}}
        try:
            created = await self._client.sns("CreateTopic", request, resource=topic.name)
        except AwsRefused as error:
            if "already exists" not in error.detail:
                raise
        else:
            self._directory.remember(topic, created["TopicArn"])

    async def _set_attribute(self, queue: SqsQueue, name: str, value: str) -> None:
        request = {"QueueUrl": await self._directory.queue_url(queue), "Attributes": {name: value}}
        await self._client.sqs("SetQueueAttributes", request, resource=queue.name, decode=len)

    async def _subscribe_to_topics(self, queue: SqsQueue) -> None:
        if not queue.topics:
            return
        topic_arns = []
        for topic in queue.topics:
            if queue.fifo and not topic.fifo:
                raise ConfigError(
                    f"SqsQueue({queue.name!r}): the standard topic {topic.name!r} cannot feed a "
                    "FIFO queue; use a FIFO topic or a standard queue"
                )
            if topic.create:
                await self._create_topic(topic)
            topic_arns.append(await self._directory.topic_arn(topic))
        # The grant comes first: SNS drops what a queue refuses. SQS has no conditional write, so
        # read it back, in case another service's write has replaced ours.
        for _ in range(_POLICY_WRITES):
            attributes = await self._directory.queue_attributes(queue)
            policy = _with_grants(attributes.get("Policy"), attributes["QueueArn"], topic_arns)
            if policy is None:
                break
            await self._set_attribute(queue, "Policy", policy)
        for topic_arn in topic_arns:
            await self._subscribe(topic_arn, attributes["QueueArn"], queue)

    async def _subscribe(self, topic_arn: str, queue_arn: str, queue: SqsQueue) -> None:
        request = {
            "TopicArn": topic_arn,
            "Protocol": "sqs",
            "Endpoint": queue_arn,
            "ReturnSubscriptionArn": "true",
        }
        attributes = {"RawMessageDelivery": "true"}
        if queue.filter is not None:
            attributes["FilterPolicy"] = json.dumps(queue.filter)
        sns = self._client.sns
        try:
            await sns("Subscribe", {**request, "Attributes": attributes}, resource=topic_arn)
        except AwsRefused as error:
            if "already exists" not in error.detail:
                raise
            # It has other attributes. Envelopes are unwrapped anyway, so only a filter matters.
            if queue.filter is not None:
                existing = await sns("Subscribe", request, resource=topic_arn)
                change = {
                    "SubscriptionArn": existing["SubscriptionArn"],
                    "AttributeName": "FilterPolicy",
                    "AttributeValue": attributes["FilterPolicy"],
                }
                await sns("SetSubscriptionAttributes", change, resource=topic_arn)


def _with_grants(current: str | None, queue_arn: str, topic_arns: list[str]) -> str | None:
    """The policy with a statement for each topic, or ``None`` if it has them all."""
    policy: dict[str, Any] = json.loads(current) if current else {"Version": "2012-10-17"}
    statements = policy.get("Statement", [])
    if isinstance(statements, dict):
        statements = [statements]
    grants = {
        "sns" + sha256(topic_arn.encode()).hexdigest()[:16]: topic_arn for topic_arn in topic_arns
    }
    present = {statement.get("Sid") for statement in statements}
    missing = [
        {
            "Sid": sid,
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": queue_arn,
            "Condition": {"ArnEquals": {"aws:SourceArn": topic_arn}},
        }
        for sid, topic_arn in grants.items()
        if sid not in present
    ]
    return json.dumps(policy | {"Statement": statements + missing}) if missing else None
