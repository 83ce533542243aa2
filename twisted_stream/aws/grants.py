"""The part of a queue's policy that lets topics send to it. No I/O."""

import json
import re
from collections.abc import Collection
from typing import Any

_SID = "TwistedStreamTopics"
_OURS = re.compile(rf"{_SID}|sns[0-9a-f]{{16}}")
"""Queues may also have a statement for each topic, named by its hash."""


def with_grants(current: str | None, queue_arn: str, topic_arns: Collection[str]) -> str | None:
    """The policy with each topic let in, or ``None`` if all are already.

    They share one statement, since a policy holds only twenty.
    """
    policy: dict[str, Any] = json.loads(current) if current else {"Version": "2012-10-17"}
    theirs, granted = [], set()
    for statement in _listed(policy.get("Statement", [])):
        sources = _listed(statement.get("Condition", {}).get("ArnEquals", {}).get("aws:SourceArn"))
        if _OURS.fullmatch(statement.get("Sid", "")) and None not in sources:
            granted.update(sources)
        else:
            theirs.append(statement)
    if granted.issuperset(topic_arns):
        return None
    grant = {
        "Sid": _SID,
        "Effect": "Allow",
        "Principal": {"Service": "sns.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": queue_arn,
        "Condition": {"ArnEquals": {"aws:SourceArn": sorted(granted.union(topic_arns))}},
    }
    return json.dumps(policy | {"Statement": [*theirs, grant]}, separators=(",", ":"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
