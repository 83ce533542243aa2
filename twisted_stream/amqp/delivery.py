"""A message that a receiver link has delivered, and its dispositions."""

from twisted_stream.amqp import native, sections
from twisted_stream.amqp.dialects.generic import Source
from twisted_stream.amqp.encoding import AmqpMessage
from twisted_stream.amqp.native import ACCEPTED, settle, update
from twisted_stream.amqp.sections import split
from twisted_stream.headers import read_count
from twisted_stream.interfaces import Delivery


class Ledger:
    """What a subscription's deliveries share: which are unsettled, and their source's facts."""

    source: Source

    def __init__(self, is_capped: bool) -> None:
        self.is_capped = is_capped
        self.unsettled: dict[AmqpDelivery, native.Pointer] = {}
        self.to_release: list[AmqpDelivery] | None = None
        """During a drain, the deliveries whose release waits for its end."""


class AmqpDelivery(AmqpMessage, Delivery):
    """Counts its attempts, and settles by a disposition."""

    _returns = -1

    def __init__(self, ledger: Ledger, encoded: bytes) -> None:
        self._ledger = ledger
        self.encoded = encoded
        self.body_at, self.body = split(encoded)

    def returns(self) -> int:
        if self._returns < 0:
            self._returns = self.envelope().message.delivery_count
        return self._returns

    def retry_is_counted(self) -> bool:
        if not self._ledger.source.counts_retries:
            return False
        return not self._ledger.is_capped or (
            self.body_at >= 0 and sections.has_header(self.encoded)
        )

    def is_worn(self) -> bool:
        source = self._ledger.source
        if not (source.discards and self.mentions(source.returns_annotation)):
            return source.discards and not source.delivery_limit
        # Half, since crashes and lost connections count too, and give no chance to copy.
        near = ((source.delivery_limit or 0) + 1) // 2
        return (
            read_count(self.metadata["annotations"].get(source.returns_annotation.decode())) >= near
        )

    def accept(self) -> None:
        self.dispose(ACCEPTED)

    def retry(self, delay: float) -> None:
        self.dispose(native.MODIFIED)

    def reject(self) -> None:
        self.dispose(native.REJECTED)

    def release(self) -> None:
        if self._ledger.to_release is None:
            self.dispose(native.RELEASED)
        else:
            # While credit is out, it would only come straight back, and count as delivered.
            self._ledger.to_release.append(self)

    def dispose(self, state: int) -> None:
        # The pointer is found only while the link that delivered it is alive.
        pointer = self._ledger.unsettled.pop(self, None)
        if pointer is not None:
            if state == native.MODIFIED:
                native.mark_failed(pointer)
            update(pointer, state)
            settle(pointer)
        if self.on_settled is not None:
            self.on_settled()
