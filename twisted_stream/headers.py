"""Header names on the wire. Messages in users' queues carry them, so they never change."""

from typing import Any

CONTENT_TYPE = "content-type"
CONTENT_ENCODING = "content-encoding"
MESSAGE_ID = "message-id"
CORRELATION_ID = "correlation-id"
REPLY_TO = "reply-to"
PARTITION_KEY = "partition-key"

KIT_PREFIX = "x-ruststream-"

RETRY_COUNT = "x-ruststream-retry-count"
"""Marks a copy that takes its original's place in the same queue, and counts its attempts."""
DUE = "x-ruststream-due"
"""When a copy may run, in milliseconds since the epoch, if the broker keeps only part of a wait."""
CRASHES = "x-ruststream-crashes"
"""``N/M``: the message has come back N times with no outcome, M of them after it ran alone."""

DEAD_SOURCE = "x-ruststream-dead-source"
DEAD_REASON = "x-ruststream-dead-reason"
DEAD_ATTEMPTS = "x-ruststream-dead-attempts"

REDRIVE = "x-ruststream-redrive"
"""Names the redrive that sent a copy. Not in ``HISTORY``, since a dead letter has to keep it."""

TOPIC_SOURCE = "topic://"
"""Begins a ``DEAD_SOURCE`` that names a topic rather than a queue."""
DELAY_QUEUES = "twisted-stream.delay."
"""Begins the name of each queue in which RabbitMQ keeps a delay."""

HISTORY = frozenset({RETRY_COUNT, DUE, CRASHES, DEAD_SOURCE, DEAD_REASON, DEAD_ATTEMPTS})
"""The headers that tell of earlier failures; a fresh start in another queue sheds them."""


def read_count(value: Any, limit: int = 2**31) -> int:
    """Anybody can set a header, so what is not a count is none."""
    try:
        number = int(value or 0)
    except (TypeError, ValueError, OverflowError):
        return 0
    return number if 0 <= number < limit else 0
