"""The per-message calls into Proton's C engine.

Proton's Python objects cost about 65 µs a message, so this path goes beneath them, to a module
that is not public API. No other file imports it, and setup.py pins Proton's minor version.
A delivery's pointer must not be used once it is settled or its link is freed.
"""

import atexit
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar

import cproton
import proton
from cproton_ffi import ffi, lib

Pointer = Any
T = TypeVar("T")

ACCEPTED: int = lib.PN_ACCEPTED
REJECTED: int = lib.PN_REJECTED
RELEASED: int = lib.PN_RELEASED
MODIFIED: int = lib.PN_MODIFIED

update: Callable[[Pointer, int], None] = lib.pn_delivery_update
settle: Callable[[Pointer], None] = lib.pn_delivery_settle
credit: Callable[[Pointer], int] = lib.pn_link_credit
grant: Callable[[Pointer, int], None] = lib.pn_link_flow
unread: Callable[[Pointer], int] = lib.pn_session_incoming_bytes
answer_drain: Callable[[Pointer], int] = lib.pn_link_drained
remote_state: Callable[[Pointer], int] = lib.pn_delivery_remote_state
remotely_settled: Callable[[Pointer], bool] = lib.pn_delivery_settled

_DELIVERY = lib.PN_DELIVERY
_LINK_EVENTS = {lib.PN_LINK_REMOTE_OPEN, lib.PN_LINK_FLOW}
_LINK_ENDINGS = {lib.PN_LINK_REMOTE_CLOSE, lib.PN_LINK_REMOTE_DETACH}
_WIDER_EVENTS = {
    lib.PN_SESSION_REMOTE_CLOSE,
    lib.PN_CONNECTION_REMOTE_OPEN,
    lib.PN_CONNECTION_REMOTE_CLOSE,
    lib.PN_TRANSPORT_ERROR,
    lib.PN_TRANSPORT_TAIL_CLOSED,
}
_CHUNK = 256 * 1024
_UNREADABLE = object()


def owned(wrapper: T) -> T:
    """Mark an endpoint, or the like, that we keep: if it lives until the exit, it is not freed."""
    if threading.current_thread() is not threading.main_thread():
        # Exit functions run while this thread does, and after Proton's its next call would abort.
        atexit.unregister(cproton.clear_retained_objects)
    wrapper.__class__ = _left_to_the_exit(type(wrapper))  # type: ignore[arg-type]
    return wrapper


@cache
def _left_to_the_exit(kind: Any) -> type:
    # Freeing calls back into Python, and late in the teardown cffi prints an error each time.
    def free(wrapper: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            kind.__del__(wrapper)

    return type(kind.__name__, (kind,), {"__del__": free})


def pointer(wrapper: Any) -> Pointer:
    return wrapper._impl


class Values(proton.Data):  # type: ignore[misc]
    """Reads values that are safe to keep and to encode again.

    Proton gives a binary as a view of C memory that it reuses or frees, and crashes on encoding
    an array whose elements do not match its type, which is how it decodes a malformed one.
    """

    get_mappings: ClassVar[dict[int, Any]] = {
        **proton.Data.get_mappings,
        proton.Data.BINARY: lambda data: bytes(data.get_binary()),
        proton.Data.ARRAY: lambda data: list(data.get_py_array().elements),
    }


class Engine:
    """One connection's bytes and events."""

    def __init__(self, transport: proton.Transport, collector: proton.Collector) -> None:
        self._transport = pointer(transport)
        self._collector = pointer(collector)
        self._owners = (transport, collector)
        self._buffer = ffi.new("char[]", _CHUNK)
        self._view = ffi.buffer(self._buffer)

    def push(self, data: bytes) -> None:
        while data and lib.pn_transport_capacity(self._transport) > 0:
            taken = lib.pn_transport_push(self._transport, data, len(data))
            if taken <= 0:
                return
            data = data[taken:]

    def pull(self) -> list[bytes]:
        chunks = []
        while (size := min(lib.pn_transport_pending(self._transport), _CHUNK)) > 0:
            lib.pn_transport_peek(self._transport, self._buffer, size)
            lib.pn_transport_pop(self._transport, size)
            chunks.append(self._view[:size])
        return chunks

    def events(self, links: Mapping[Pointer, Any]) -> tuple[dict[Any, bool], bool]:
        """Empty the event queue.

        Returns each link that has news, with whether the peer has ended it, and whether a
        session or the connection has news. A delivery that changed is added to its link's
        ``updates``, where that is a list.
        """
        collector = self._collector
        peek, pop, kind_of = lib.pn_collector_peek, lib.pn_collector_pop, lib.pn_event_type
        link_of = lib.pn_event_link
        touched: dict[Any, bool] = {}
        wider = False
        latest = updates = None
        while event := peek(collector):
            kind = kind_of(event)
            if kind == _DELIVERY:
                where = link_of(event)
                if where != latest:
                    latest, updates = where, None
                    if (link := links.get(where)) is not None:
                        touched.setdefault(link, False)
                        updates = link.updates
                if updates is not None:
                    updates.append(lib.pn_event_context(event))
            elif kind in _LINK_EVENTS or kind in _LINK_ENDINGS:
                if (link := links.get(link_of(event))) is not None:
                    touched[link] = kind in _LINK_ENDINGS or touched.get(link, False)
            elif kind in _WIDER_EVENTS:
                wider = True
            pop(collector)
        return touched, wider

    def receive(
        self, link: Pointer, parts: list[bytes] | None = None
    ) -> list[tuple[Pointer, bytes]]:
        """Every complete delivery that waits on a link, with its encoded message.

        ``parts`` keeps the start of an incomplete one from call to call. Without it that stays in
        Proton, which never shrinks a delivery's buffer, and keeps it for reuse once settled.
        """
        current, read, advance = lib.pn_link_current, lib.pn_link_recv, lib.pn_link_advance
        buffer, view, is_partial = self._buffer, self._view, lib.pn_delivery_partial
        received = []
        for later in range(lib.pn_link_queued(link) - 1, -1, -1):
            delivery = current(link)
            # Only the newest can still be on its way.
            if not later and is_partial(delivery) and not lib.pn_delivery_aborted(delivery):
                if parts is not None:
                    parts += self._read_on(link)
                break
            size = read(link, buffer, _CHUNK)
            if size < 0 and lib.pn_delivery_aborted(delivery):
                settle(delivery)
                if parts:
                    parts.clear()
                continue
            encoded = view[:size] if size > 0 else b""
            if parts or size == _CHUNK:
                encoded = b"".join([*(parts or ()), encoded, *self._read_on(link)])
                if parts:
                    parts.clear()
            advance(link)
            received.append((delivery, encoded))
        return received

    def _read_on(self, link: Pointer) -> Iterator[bytes]:
        while (size := lib.pn_link_recv(link, self._buffer, _CHUNK)) > 0:
            yield self._view[:size]


def transfer(link: Pointer, tag: bytes, encoded: bytes) -> Pointer:
    """Queue a message on a sender link."""
    delivery = lib.pn_delivery(link, (len(tag), ffi.from_buffer(tag)))
    lib.pn_link_send(link, encoded, len(encoded))
    lib.pn_link_advance(link)
    return delivery


def mark_undeliverable(delivery: Pointer) -> None:
    lib.pn_disposition_set_undeliverable(lib.pn_delivery_local(delivery), True)


def mark_failed(delivery: Pointer) -> None:
    lib.pn_disposition_set_failed(lib.pn_delivery_local(delivery), True)


def rejection(delivery: Pointer) -> proton.Condition | None:
    condition = lib.pn_disposition_condition(lib.pn_delivery_remote(delivery))
    if not lib.pn_condition_is_set(condition):
        return None
    return proton.Condition(
        _text(lib.pn_condition_get_name(condition)),
        _text(lib.pn_condition_get_description(condition)),
    )


class Envelope:
    """The sections before a body, in one reusable C message."""

    def __init__(self) -> None:
        self.message = proton.Message()
        """Its scalar properties read and write the C message directly."""
        self._pointer = self.message._msg
        self._buffer = ffi.new("char[]", 4096)

    def decode(self, encoded: bytes, size: int) -> None:
        """``size`` must end a section: Proton does not check, and can loop on a cut one."""
        lib.pn_message_clear(self._pointer)
        if size:
            lib.pn_message_decode(self._pointer, encoded, size)

    def encode(self) -> bytes:
        while (
            size := lib.pn_message_encode_py(self._pointer, self._buffer, len(self._buffer))
        ) < 0:
            if size != lib.PN_OVERFLOW:
                raise ValueError(f"Proton's error {size}")
            self._buffer = ffi.new("char[]", len(self._buffer) * 4)
        encoded: bytes = ffi.unpack(self._buffer, size)
        return encoded

    def identity(self) -> tuple[Any, Any, str | None, str | None, str | None, str | None]:
        """message-id, correlation-id, content-type, reply-to, group-id and content-encoding."""
        message = self._pointer
        return (
            _identifier(lib.pn_message_get_id(message)),
            _identifier(lib.pn_message_get_correlation_id(message)),
            _text(lib.pn_message_get_content_type(message)),
            _text(lib.pn_message_get_reply_to(message)),
            _text(lib.pn_message_get_group_id(message)),
            _text(lib.pn_message_get_content_encoding(message)),
        )

    def content_encoding(self) -> str | None:
        return _text(lib.pn_message_get_content_encoding(self._pointer))

    def address(self) -> str | None:
        return _text(lib.pn_message_get_address(self._pointer))

    def subject(self) -> str | None:
        return _text(lib.pn_message_get_subject(self._pointer))

    def properties(self) -> dict[Any, Any]:
        return _read_map(lib.pn_message_properties(self._pointer))

    def annotations(self) -> dict[Any, Any]:
        return _read_map(lib.pn_message_annotations(self._pointer))

    def clear_user_id(self) -> None:
        # Proton's setter can only make it empty, which is not the same as absent.
        lib.pn_message_set_user_id(self._pointer, (0, ffi.NULL))

    def set_properties(self, properties: Mapping[str, Any]) -> None:
        _write_map(lib.pn_message_properties(self._pointer), properties)

    def set_annotations(self, annotations: Mapping[proton.symbol, Any]) -> None:
        _write_map(lib.pn_message_annotations(self._pointer), annotations)
        lib.pn_data_clear(lib.pn_message_instructions(self._pointer))


def _identifier(atom: Any) -> Any:
    if atom.type == lib.PN_STRING:
        return _unpack(atom.u.as_bytes)
    value = cproton.msgid2py(atom)
    return bytes(value) if type(value) is memoryview else value


def _text(string: Pointer) -> str | None:
    return ffi.string(string).decode(errors="replace") if string else None


def _unpack(sized: Any) -> str:
    text: str = ffi.unpack(sized.start, sized.size).decode(errors="replace")
    return text


def _read_map(data: Pointer) -> dict[Any, Any]:
    step, kind_of = lib.pn_data_next, lib.pn_data_type
    lib.pn_data_rewind(data)
    if not step(data) or kind_of(data) != lib.PN_MAP:
        return {}
    lib.pn_data_enter(data)
    items, is_plain = [], True
    while step(data):
        kind = kind_of(data)
        if kind == lib.PN_STRING:
            items.append(_unpack(lib.pn_data_get_string(data)))
        elif kind == lib.PN_SYMBOL:
            items.append(proton.symbol(_unpack(lib.pn_data_get_symbol(data))))
        else:
            items.append(_read_value(data))
            is_plain = is_plain and not len(items) % 2 and items[-1] is not _UNREADABLE
    entries = zip(items[::2], items[1::2], strict=False)
    if is_plain:
        return dict(entries)
    # An entry that cannot be read must not take the others with it.
    return {
        name: value
        for name, value in entries
        if isinstance(name, str | int | bytes) and value is not _UNREADABLE
    }


def _read_value(data: Pointer) -> Any:
    try:
        return Values(data).get_object()
    except Exception:
        return _UNREADABLE


def _write_map(data: Pointer, entries: Mapping[Any, Any]) -> None:
    lib.pn_data_clear(data)
    if not entries:
        return
    lib.pn_data_put_map(data)
    lib.pn_data_enter(data)
    for entry in entries.items():
        for item in entry:
            if type(item) is str:
                encoded = item.encode()
                lib.pn_data_put_string(data, (len(encoded), ffi.from_buffer(encoded)))
            elif type(item) is proton.symbol:
                encoded = item.encode()
                lib.pn_data_put_symbol(data, (len(encoded), ffi.from_buffer(encoded)))
            else:
                proton.Data(data).put_object(item)
    lib.pn_data_exit(data)
