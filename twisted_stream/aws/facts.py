"""What a queue's attributes mean for its subscriber. No I/O."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from twisted_stream.aws import limits
from twisted_stream.aws.address import SqsQueue, locate
from twisted_stream.interfaces import Capabilities

FEWEST_RECEIVES = 3
"""Under this, a deploy's one or two stops are enough to move a message that never ran."""


class Redrive(NamedTuple):
    target: SqsQueue
    after: int


def read_redrive(queue_url: str, attributes: Mapping[str, str]) -> Redrive | None:
    if not (policy := attributes.get("RedrivePolicy")):
        return None
    fields = json.loads(policy)
    # The target shares the queue's account and region, so its URL needs no call or permission.
    name = locate(fields["deadLetterTargetArn"], "sqs").short_name
    target = SqsQueue(f"{queue_url.rpartition('/')[0]}/{name}")
    return Redrive(target, int(fields["maxReceiveCount"]))


def capabilities(
    queue: SqsQueue,
    attributes: Mapping[str, str],
    redrive: Redrive | None,
    target_attributes: Mapping[str, str] | None,
    max_attempts: int | None,
) -> Capabilities:
    """``target_attributes`` is empty if they cannot be seen, and ``None`` if there is no queue."""
    return Capabilities(
        batch_wait=queue.batch_wait,
        delays=True,
        ordered=queue.fifo,
        # On FIFO a copy would go behind its followers.
        copy_target=None if queue.fifo else SqsQueue(queue.name, broker=queue.broker),
        copy_delay=0 if queue.fifo else limits.MAX_DELAY,
        redrive_target=redrive.target if redrive else None,
        redrive_after=redrive.after if redrive else None,
        delivery_limit=redrive.after if redrive else None,
        backlog=int(attributes.get("ApproximateNumberOfMessages", 0)),
        risks=tuple(_risks(queue, attributes, redrive, target_attributes, max_attempts)),
    )


def _risks(
    queue: SqsQueue,
    attributes: Mapping[str, str],
    redrive: Redrive | None,
    target_attributes: Mapping[str, str] | None,
    max_attempts: int | None,
) -> Iterator[str]:
    kept = int(attributes.get("MessageRetentionPeriod", limits.DEFAULT_RETENTION))
    if kept < limits.DEFAULT_RETENTION:
        yield (
            f"SQS deletes a message that is still in the queue after {_span(kept)}, as in an "
            "outage; raise MessageRetentionPeriod"
        )
    if redrive is None:
        if max_attempts is None:
            yield (
                "the queue has no redrive policy, so SQS deletes a message that is still failing "
                f"after {_span(kept)}; add one, or set max_attempts and dead_letter"
            )
        return
    name = redrive.target.location.short_name
    if redrive.after < FEWEST_RECEIVES:
        yield (
            f'with maxReceiveCount={redrive.after}, SQS can move a message to "{name}" unhandled, '
            "since one that is handed back at a stop has been received too; raise it to 5 or more"
        )
    if target_attributes is None:
        yield (
            f'the redrive target "{name}" does not exist, so SQS deletes a message that is still '
            f"failing after {_span(kept)}; create it"
        )
    # A FIFO message's age starts again when it is moved.
    elif not queue.fifo and "MessageRetentionPeriod" in target_attributes:
        dead_kept = int(target_attributes["MessageRetentionPeriod"])
        if dead_kept <= kept:
            yield (
                f'"{name}" keeps messages for {_span(dead_kept)}, and one that SQS moves there '
                "keeps its age, so it can expire on arrival; make that queue's "
                f"MessageRetentionPeriod longer than this one's {_span(kept)}"
            )


def _span(seconds: int) -> str:
    return (
        f"{seconds // 86_400} days" if seconds > 86_400 and not seconds % 86_400 else f"{seconds} s"
    )
