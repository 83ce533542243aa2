"""What RabbitMQ shows of a queue, and what follows from that. Its policies stay hidden."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

_DEFAULT_DELIVERY_LIMIT = 20
_ADD_AN_EXCHANGE = "give it an x-dead-letter-exchange"


@dataclass(frozen=True)
class QueueFacts:
    type: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    durable: bool = True
    auto_delete: bool = False
    backlog: int | None = None

    @classmethod
    def read(cls, answer: Mapping[str, Any]) -> Self:
        return cls(
            answer["type"],
            answer.get("arguments") or {},
            answer.get("durable", True),
            answer.get("auto_delete", False),
            int(answer.get("message_count", 0)),
        )

    @property
    def dead_letters(self) -> bool:
        return "x-dead-letter-exchange" in self.arguments

    def limit(self, by_policy: int | None) -> int | None:
        """The delivery limit. Of a policy and an argument, RabbitMQ applies the stricter."""
        if self.type != "quorum":
            return None
        given = [n for n in (self.arguments.get("x-delivery-limit"), by_policy) if n is not None]
        if not given:
            return _DEFAULT_DELIVERY_LIMIT
        return min((int(n) for n in given if n >= 0), default=None)

    def risks(self, limit: int | None) -> Iterator[str]:
        """Each setting under which RabbitMQ could discard a message, with its cure."""
        arguments = self.arguments
        if not self.durable:
            yield "the queue is not durable, so a restart of RabbitMQ empties it; make it durable"
        if self.auto_delete:
            yield (
                "the queue is deleted with its messages when its last consumer leaves; "
                "declare it without auto-delete"
            )
        if "x-expires" in arguments:
            yield "x-expires deletes the queue with its messages once it is unused; remove it"
        if self.dead_letters:
            yield from self._dead_letter_risks()
            return
        if limit is not None:
            yield (
                f"a message that is returned more than {limit} times, as by crashes or lost "
                f"connections, is discarded; {_ADD_AN_EXCHANGE} or an x-delivery-limit of -1, or "
                "if a policy lifts the limit, say so with delivery_limit=-1"
            )
        if "x-message-ttl" in arguments:
            yield f"x-message-ttl discards a message that waits too long; {_ADD_AN_EXCHANGE}"
        for bound in ("x-max-length", "x-max-length-bytes"):
            if bound in arguments and arguments.get("x-overflow", "drop-head") == "drop-head":
                yield (
                    f"{bound} discards the oldest messages of a full queue; "
                    "set x-overflow to reject-publish"
                )

    def _dead_letter_risks(self) -> Iterator[str]:
        strategy = self.arguments.get("x-dead-letter-strategy"), self.arguments.get("x-overflow")
        if self.type != "quorum" or strategy != ("at-least-once", "reject-publish"):
            yield (
                "RabbitMQ dead-letters from this queue at most once, so it discards a message "
                "whose target is missing, full or down; use a quorum queue with "
                "x-dead-letter-strategy at-least-once and x-overflow reject-publish"
            )


GUESSED = QueueFacts("quorum")
"""A queue that could not be looked up is taken for the kind that needs most care."""
