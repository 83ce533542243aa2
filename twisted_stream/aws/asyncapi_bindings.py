"""AsyncAPI's bindings for SQS and SNS, in the versions that its 3.1 schema knows."""

from collections.abc import Mapping
from typing import Any

from twisted_stream.interfaces import Address
from twisted_stream.plumbing.values import present

Json = dict[str, Any]


def of_queue(queue: Address, dead_letter: Address | None) -> Json:
    if dead_letter is None or dead_letter.is_topic:
        return _sqs(queue=_queue(queue))
    return _sqs(queue=_queue(queue), deadLetterQueue=_queue(dead_letter))


def of_polling(queue: Address, wait: float, visibility: float | None) -> Json:
    polling = present({"receiveMessageWaitTime": wait, "visibilityTimeout": visibility})
    return _sqs(queues=[_queue(queue) | polling])


def of_topic(topic: Address) -> Json:
    return _sns(name=topic.short_name, ordering={"type": "FIFO" if topic.fifo else "standard"})


def of_subscription(queue: Address, topic: Address, policy: Mapping[str, Any] | None) -> Json:
    consumer = {"protocol": "sqs", "endpoint": _identifier(queue), "rawMessageDelivery": True}
    if policy is not None:
        # The binding's schema has no room for SNS's operators and numbers.
        fits = all(type(it) is list and all(type(v) is str for v in it) for it in policy.values())
        consumer["filterPolicy" if fits else "x-filterPolicy"] = dict(policy)
    return _sns(topic=_identifier(topic), consumers=[consumer])


def _queue(queue: Address) -> Json:
    return {"name": queue.short_name, "fifoQueue": queue.fifo}


def _identifier(place: Address) -> Json:
    return {"arn": place.name} if place.name.startswith("arn:") else {"name": place.short_name}


def _sqs(**fields: object) -> Json:
    return {"sqs": {**fields, "bindingVersion": "0.2.0"}}


def _sns(**fields: object) -> Json:
    return {"sns": {**fields, "bindingVersion": "0.1.0"}}
