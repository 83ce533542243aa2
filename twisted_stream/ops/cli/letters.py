"""What a dead letter says of itself, whoever made it."""

from collections.abc import Sequence
from dataclasses import dataclass

from twisted_stream.headers import DEAD_ATTEMPTS, DEAD_REASON, DEAD_SOURCE
from twisted_stream.interfaces import BrokerKind
from twisted_stream.message import Message


@dataclass(frozen=True)
class History:
    """Where a dead letter came from, why, and after how many attempts."""

    source: str | None = None
    reason: str | None = None
    attempts: str | None = None


def history_of(message: Message, kind: BrokerKind) -> History:
    headers = message.headers
    source, reason = headers.get(DEAD_SOURCE), headers.get(DEAD_REASON)
    if not source and (death := kind.death_of(message)):
        source, reason = death[0], reason or death[1]
    return History(_text(source), _text(reason), _text(headers.get(DEAD_ATTEMPTS)))


def matches(message: Message, kind: BrokerKind, wanted: Sequence[str]) -> bool:
    """Whether each text is in the body, the id, the history or a header's ``name=value``."""
    if not wanted:
        return True
    history = history_of(message, kind)
    fields = [message.body.decode(errors="surrogateescape"), message.id]
    fields += [history.source, history.reason]
    fields += [f"{name}={_text(value)}" for name, value in message.headers.items()]
    return all(any(field and text in field for field in fields) for text in wanted)


def _text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str.__str__(value) if isinstance(value, str) else str(value)
