"""A message on its way from the runtime to a broker."""

from collections.abc import Callable

from twisted_stream.errors import Refused
from twisted_stream.headers import HISTORY, MESSAGE_ID
from twisted_stream.interfaces.address import Address
from twisted_stream.message import Headers, Message


class Outgoing:
    """An encoded message, until the broker's sender calls ``finish``."""

    headers: Headers | None = None
    optional_headers: Headers | None = None
    """Sent, first to last, as far as the broker's limits leave room."""
    key: str | None = None
    dedup_id: str | None = None
    default_dedup_id: str | None = None
    """Used in place of a random id where the destination deduplicates; ignored elsewhere."""
    delay: float = 0
    sets_delay = False
    """Whether ``delay`` was given, so that even 0 replaces a queue's own."""
    priority: int | None = None
    ttl: float | None = None
    subject: str | None = None
    """These three are set only for an address that ``carries`` them."""
    holdup: str | None = None
    """Set by ``withdraw``, where the sender knows why the message went unconfirmed."""
    origin: Message | None = None
    """What this is a copy of, so that a sender can keep what ``headers`` cannot express."""
    on_finish: "Callable[[Outgoing, Exception | None], None] | None" = None

    def __init__(self, body: bytes, content_type: str | None = None, text: bool = False) -> None:
        self.body = body
        self.content_type = content_type
        """Sent unless ``headers`` has one; it yields like an optional header."""
        self.text = text

    @classmethod
    def copy_of(
        cls, message: Message, *, shed: frozenset[str] = HISTORY, content: Message | None = None
    ) -> "Outgoing":
        """The same body, id, key and headers, less those in ``shed``.

        ``content`` is what a pointer points to, for a copy that must do without it.
        """
        content = content or message
        copy = cls(content.body)
        copy.headers = headers = {k: v for k, v in content.headers.items() if k not in shed}
        if message.id is not None:
            headers.setdefault(MESSAGE_ID, message.id)
        copy.key = message.key
        copy.origin = message
        return copy

    def check_carried(self, to: Address) -> None:
        """Refuse an option that the destination would ignore."""
        for name in ("priority", "ttl", "subject"):
            if getattr(self, name) is not None and name not in to.carries:
                raise Refused(
                    f'cannot publish to "{to.name}": {name} cannot be honoured by a broker of kind '
                    f'"{to.kind}"; leave it out, or send the value as a header'
                )

    def finish(self, error: Exception | None = None) -> None:
        """The broker accepted the message, or never will. Later calls are ignored."""
        on_finish = self.on_finish
        if on_finish is not None:
            self.on_finish = None
            on_finish(self, error)
