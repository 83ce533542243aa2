"""The parameters of each operation, named as on the wire once put in PascalCase."""

import msgspec

from twisted_stream.embedded.aws.messages import Attribute


class Shape(msgspec.Struct, rename="pascal", kw_only=True):
    """Parameters under AWS's PascalCase names."""


class Call(Shape, kw_only=True):
    """The parameters of one operation."""

    @property
    def target(self) -> str:
        """The name of the queue or topic that the call is about, if there is one."""
        return ""


class Entry(Shape, kw_only=True):
    """One item of a batch. The call for a single item has the same fields, and no id."""

    id: str = ""


class QueueCall(Call, kw_only=True):
    queue_url: str

    @property
    def target(self) -> str:
        return self.queue_url.rstrip("/").rpartition("/")[2]


class NamedQueue(Call, kw_only=True):
    queue_name: str
    attributes: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def target(self) -> str:
        return self.queue_name


class ListQueues(Call, kw_only=True):
    queue_name_prefix: str = ""
    max_results: int | None = None
    next_token: str = ""


class ListSources(QueueCall, kw_only=True):
    max_results: int | None = None
    next_token: str = ""


class GetQueueAttributes(QueueCall, kw_only=True):
    attribute_names: tuple[str, ...] = ()


class SetQueueAttributes(QueueCall, kw_only=True):
    attributes: dict[str, str]


class Receive(QueueCall, kw_only=True):
    max_number_of_messages: int = 1
    visibility_timeout: int | None = None
    wait_time_seconds: int | None = None
    receive_request_attempt_id: str | None = None
    attribute_names: tuple[str, ...] = ()
    message_system_attribute_names: tuple[str, ...] = ()
    message_attribute_names: tuple[str, ...] = ()


class Outgoing(Entry, kw_only=True):
    message_attributes: dict[str, Attribute] = msgspec.field(default_factory=dict)
    message_group_id: str | None = None
    message_deduplication_id: str | None = None


class Send(Outgoing, kw_only=True):
    message_body: str = ""
    delay_seconds: int | None = None
    message_system_attributes: dict[str, Attribute] = msgspec.field(default_factory=dict)


class Settle(Entry, kw_only=True):
    receipt_handle: str = ""
    visibility_timeout: int | None = None


class SendBatch(QueueCall, kw_only=True):
    entries: tuple[Send, ...] = ()


class SettleBatch(QueueCall, kw_only=True):
    entries: tuple[Settle, ...] = ()


class CreateTopic(Call, kw_only=True):
    name: str
    attributes: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def target(self) -> str:
        return self.name


class ListTopics(Call, kw_only=True):
    next_token: str = ""


class TopicCall(Call, kw_only=True):
    topic_arn: str
    next_token: str = ""

    @property
    def target(self) -> str:
        return self.topic_arn.rpartition(":")[2]


class SetTopicAttribute(TopicCall, kw_only=True):
    attribute_name: str
    attribute_value: str = ""


class Subscribe(TopicCall, kw_only=True):
    protocol: str
    endpoint: str = ""
    attributes: dict[str, str] = msgspec.field(default_factory=dict)


class SubscriptionCall(Call, kw_only=True):
    subscription_arn: str

    @property
    def target(self) -> str:
        return self.subscription_arn.rpartition(":")[0].rpartition(":")[2]


class SetSubscriptionAttribute(SubscriptionCall, kw_only=True):
    attribute_name: str
    attribute_value: str = ""


class Publish(Outgoing, kw_only=True):
    message: str = ""
    subject: str | None = None
    message_structure: str | None = None


class PublishBatch(TopicCall, kw_only=True):
    publish_batch_request_entries: tuple[Publish, ...] = ()
