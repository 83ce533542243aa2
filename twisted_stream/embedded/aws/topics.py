"""The account's topics and subscriptions, and the SNS operations that manage them."""

import re
from collections.abc import Mapping

from twisted.internet.interfaces import IReactorTime

from twisted_stream.aws import limits
from twisted_stream.embedded.aws import requests, settings
from twisted_stream.embedded.aws.batches import page
from twisted_stream.embedded.aws.containers import Window
from twisted_stream.embedded.aws.errors import Refusal, invalid_parameter
from twisted_stream.embedded.aws.filters import Filter
from twisted_stream.embedded.aws.messages import ACCOUNT_ID, Json, Message, new_id
from twisted_stream.embedded.aws.queue import Accepted
from twisted_stream.embedded.aws.queues import Queues, queue_name_in

_TOPIC_ARN = re.compile(r"arn:[\w-]+:sns:[\w-]+:\w+:([^:]+)", re.ASCII)
_PAGE = 100


class Subscription:
    """One endpoint of a topic, with its filter."""

    def __init__(self, topic_arn: str, endpoint: str) -> None:
        self.arn = f"{topic_arn}:{new_id()}"
        self.topic_arn = topic_arn
        self.endpoint = endpoint
        self.attributes = {"RawMessageDelivery": "false"}
        self.filter = Filter("", on_body=False)

    def configure(self, changes: Mapping[str, str]) -> None:
        attributes = settings.merged(self.attributes, changes)
        if "FilterPolicy" in attributes:
            attributes.setdefault("FilterPolicyScope", "MessageAttributes")
        on_body = attributes.get("FilterPolicyScope") == "MessageBody"
        self.filter = Filter(attributes.get("FilterPolicy", ""), on_body)
        self.attributes = attributes

    def describe(self) -> dict[str, str]:
        return {
            "SubscriptionArn": self.arn,
            "Owner": ACCOUNT_ID,
            "Protocol": "sqs",
            "Endpoint": self.endpoint,
            "TopicArn": self.topic_arn,
        }


class Topic:
    """One topic's attributes, subscriptions and deduplication window."""

    def __init__(self, arn: str, clock: IReactorTime, implicit: bool) -> None:
        self.arn = arn
        self.name = arn.rpartition(":")[2]
        self.fifo = self.name.endswith(".fifo")
        self.implicit = implicit  # made by being named, so nobody has chosen its attributes yet
        self.attributes = (
            {"FifoTopic": "true", "ContentBasedDeduplication": "false"} if self.fifo else {}
        )
        self.subscriptions: dict[str, Subscription] = {}
        self.accepted = 0
        self.published: list[Message] = []
        self.sent: Window[tuple[str | None, str | None], Accepted]
        self.sent = Window(clock, limits.DEDUP_WINDOW)

    @property
    def max_size(self) -> int:
        return int(self.attributes.get("MaximumMessageSize", limits.DEFAULT_SNS_BYTES))


class Topics:
    """A topic is known by its name alone: the region and account in an ARN are ignored."""

    def __init__(self, clock: IReactorTime, region: str, auto_create: bool, queues: Queues) -> None:
        self.by_name: dict[str, Topic] = {}
        self._clock = clock
        self._region = region
        self._auto_create = auto_create
        self._queues = queues

    def get(self, arn: str) -> Topic:
        name = _name_in(arn)
        if self._auto_create:
            return self.declare(name)
        if name not in self.by_name:
            raise Refusal("NotFound", f"Topic does not exist: {name}")
        return self.by_name[name]

    def declare(self, name: str) -> Topic:
        if name not in self.by_name:
            if not limits.is_topic_name(name):
                reason = f"{name[:300]!r} is not 1 to 256 letters, digits, hyphens and underscores"
                raise invalid_parameter("Topic Name", reason)
            arn = f"arn:aws:sns:{self._region}:{ACCOUNT_ID}:{name}"
            self.by_name[name] = Topic(arn, self._clock, implicit=self._auto_create)
        return self.by_name[name]

    def create(self, call: requests.CreateTopic) -> Json:
        attributes = dict(call.attributes)
        fifo = call.name.endswith(".fifo")
        if fifo != (attributes.pop("FifoTopic", "").lower() == "true"):
            reason = "The name ends with .fifo if, and only if, FifoTopic is true"
            raise invalid_parameter("Topic Name", reason)
        changes = _checked(attributes, fifo)
        existing = self.by_name.get(call.name)
        if (
            existing
            and not existing.implicit
            and settings.first_difference(existing.attributes, changes)
        ):
            raise invalid_parameter("Attributes", "Topic already exists with different attributes")
        topic = self.declare(call.name)
        topic.implicit = False
        topic.attributes = settings.merged(topic.attributes, changes)
        return {"TopicArn": topic.arn}

    def list_all(self, call: requests.ListTopics) -> Json:
        names, more = page(self.by_name, call.next_token, _PAGE)
        return {"Topics": [{"TopicArn": self.by_name[name].arn} for name in names]} | more

    def get_attributes(self, call: requests.TopicCall) -> Json:
        topic = self.get(call.topic_arn)
        attributes = {
            "TopicArn": topic.arn,
            "Owner": ACCOUNT_ID,
            "DisplayName": "",
            "SubscriptionsConfirmed": str(len(topic.subscriptions)),
            "SubscriptionsPending": "0",
            "SubscriptionsDeleted": "0",
        }
        return {"Attributes": attributes | topic.attributes}

    def set_attribute(self, call: requests.SetTopicAttribute) -> Json:
        topic = self.get(call.topic_arn)
        changes = _checked({call.attribute_name: call.attribute_value}, topic.fifo)
        topic.attributes = settings.merged(topic.attributes, changes)
        return {}

    def delete(self, call: requests.TopicCall) -> Json:
        self.by_name.pop(_name_in(call.topic_arn), None)
        return {}

    def subscribe(self, call: requests.Subscribe) -> Json:
        topic = self.get(call.topic_arn)
        if call.protocol != "sqs":
            raise invalid_parameter("Protocol", "The embedded account delivers only to sqs")
        queue_name = queue_name_in(call.endpoint)
        if queue_name is None:
            raise invalid_parameter("SQS endpoint ARN", "Not the ARN of a queue")
        if queue_name.endswith(".fifo") and not topic.fifo:
            reason = "FIFO SQS Queues can not be subscribed to standard SNS topics"
            raise invalid_parameter("Endpoint", reason)
        changes = settings.checked_for_sns(call.attributes, settings.SUBSCRIPTION_RULES)
        for existing in topic.subscriptions.values():
            if existing.endpoint == call.endpoint:
                if settings.first_difference(existing.attributes, changes):
                    reason = "Subscription already exists with different attributes"
                    raise invalid_parameter("Attributes", reason)
                return {"SubscriptionArn": existing.arn}
        subscription = Subscription(call.topic_arn, call.endpoint)
        subscription.configure(changes)
        topic.subscriptions[subscription.arn] = subscription
        self._queues.find(queue_name)  # SNS does not need it to exist, but this names it
        return {"SubscriptionArn": subscription.arn}

    def unsubscribe(self, call: requests.SubscriptionCall) -> Json:
        self._siblings(call).pop(call.subscription_arn, None)
        return {}

    def list_subscriptions(self, call: requests.TopicCall) -> Json:
        subscriptions = self.get(call.topic_arn).subscriptions
        arns, more = page(subscriptions, call.next_token, _PAGE)
        return {"Subscriptions": [subscriptions[arn].describe() for arn in arns]} | more

    def get_subscription_attributes(self, call: requests.SubscriptionCall) -> Json:
        subscription = self._subscription(call)
        confirmed = {"PendingConfirmation": "false", "ConfirmationWasAuthenticated": "true"}
        return {"Attributes": subscription.describe() | confirmed | subscription.attributes}

    def set_subscription_attribute(self, call: requests.SetSubscriptionAttribute) -> Json:
        change = {call.attribute_name: call.attribute_value}
        subscription = self._subscription(call)
        subscription.configure(settings.checked_for_sns(change, settings.SUBSCRIPTION_RULES))
        return {}

    def _siblings(self, call: requests.SubscriptionCall) -> dict[str, Subscription]:
        topic_arn = call.subscription_arn.rpartition(":")[0]
        topic = self.by_name.get(_name_in(topic_arn, "SubscriptionArn"))
        return topic.subscriptions if topic else {}

    def _subscription(self, call: requests.SubscriptionCall) -> Subscription:
        subscription = self._siblings(call).get(call.subscription_arn)
        if subscription is None:
            raise Refusal("NotFound", "Subscription does not exist")
        return subscription


def _name_in(arn: str, parameter: str = "TopicArn") -> str:
    match = _TOPIC_ARN.fullmatch(arn)
    if match is None or not limits.is_topic_name(match[1]):
        raise invalid_parameter(parameter, "Not a valid ARN")
    return match[1]


def _checked(attributes: Mapping[str, str], fifo: bool) -> dict[str, str]:
    rules = settings.FIFO_TOPIC_RULES if fifo else settings.TOPIC_RULES
    return settings.checked_for_sns(attributes, rules)
