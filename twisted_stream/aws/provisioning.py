"""What ``create=True`` does. Each step adds only what is missing, so replicas may race."""

import json
from typing import Any

from twisted.internet.defer import CancelledError
from twisted.python.failure import Failure

from twisted_stream.aws import limits
from twisted_stream.aws.address import SnsTopic, SqsQueue
from twisted_stream.aws.client import AwsClient
from twisted_stream.aws.directory import Directory
from twisted_stream.aws.errors import AwsRefused, AwsUnavailable
from twisted_stream.aws.grants import with_grants
from twisted_stream.errors import ConfigError, NotFound, ServiceStopped
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import Retrier

UNCAPPED_RECEIVES = 100
"""With the default backoff, some seven hours of failures."""
SPARE_RECEIVES = 10
"""Stops and crashes use up receives too."""
_POLICY_WRITES = 3
_CLEAN_CHECKS = 3
"""A write that is based on a stale read can come one lag after ours, and shows one lag later."""


class Provisioner:
    """Makes queues and topics, and the policies and subscriptions that join them."""

    def __init__(self, client: AwsClient, directory: Directory, retrier: Retrier) -> None:
        self._client = client
        self._directory = directory
        self._retrier = retrier
        self._log = FaultLog("twisted_stream.aws", client.clock)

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
            try:
                await self._set_attribute(queue, "RedrivePolicy", json.dumps(policy))
            except AwsRefused as error:
                if "does not exist" not in error.detail:
                    raise
                # The target has just been seen, so this part of SQS has yet to hear of it.
                raise AwsUnavailable(
                    error.operation, queue.name, error.code, error.detail
                ) from None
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
        self._client.expect(queue.name)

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
        url = await self._directory.queue_url(queue)
        request = {"QueueUrl": url, "Attributes": {name: value}}
        await self._client.sqs("SetQueueAttributes", request, resource=queue.name, decode=len)
        # Others write the policy too, so only a read can tell what it is.
        if name != "Policy":
            self._directory.believe(url, name, value)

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
            queue_arn, written = await self._grant(queue, topic_arns)
            if not written:
                break
        for topic_arn in topic_arns:
            await self._subscribe(topic_arn, queue_arn, queue)
        watching = self._retrier.run(lambda: self._watch_grants(queue, topic_arns))
        watching.addErrback(self._watch_failed, queue)

    async def _grant(self, queue: SqsQueue, topic_arns: list[str]) -> tuple[str, bool]:
        """Returns the queue's ARN, and whether its policy had to be written."""
        attributes = await self._directory.queue_attributes(queue)
        policy = with_grants(attributes.get("Policy"), attributes["QueueArn"], topic_arns)
        if policy is not None:
            await self._set_attribute(queue, "Policy", policy)
        return attributes["QueueArn"], policy is not None

    async def _watch_grants(self, queue: SqsQueue, topic_arns: list[str]) -> None:
        """Reads lag, so another service may erase our grants without ever having seen them."""
        clean = 0
        while clean < _CLEAN_CHECKS:
            await self._retrier.pause(limits.MAX_LAG * (1 + self._client.random.random() / 4))
            _, written = await self._grant(queue, topic_arns)
            clean = 0 if written else clean + 1
            if written:
                self._log.warn(
                    'the policy of "{queue}" had lost its topics, and is mended; SNS may have '
                    "dropped their messages meanwhile",
                    queue=queue.name,
                )

    def _watch_failed(self, failure: Failure, queue: SqsQueue) -> None:
        if not failure.check(CancelledError, ServiceStopped):
            text = 'cannot check that "{queue}" still lets its topics in: {error}'
            self._log.warn(text, queue=queue.name, error=str(failure.value))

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
            attributes["FilterPolicyScope"] = "MessageAttributes"
        sns = self._client.sns
        try:
            await sns("Subscribe", {**request, "Attributes": attributes}, resource=topic_arn)
        except AwsRefused as error:
            if "already exists" not in error.detail:
                raise
            # It has other attributes. Envelopes are unwrapped anyway, so only a filter matters.
            if queue.filter is not None:
                existing = await sns("Subscribe", request, resource=topic_arn)
                # The policy first: the one that it replaces may be valid only for a body.
                for name in ("FilterPolicy", "FilterPolicyScope"):
                    change = {
                        "SubscriptionArn": existing["SubscriptionArn"],
                        "AttributeName": name,
                        "AttributeValue": attributes[name],
                    }
                    await sns("SetSubscriptionAttributes", change, resource=topic_arn)
