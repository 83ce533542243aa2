"""``peek``: show a queue's first messages, and leave them there."""

import math
from argparse import Namespace
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any

from twisted_stream.errors import BrokerError
from twisted_stream.headers import DEAD_ATTEMPTS, DEAD_REASON, DEAD_SOURCE, MESSAGE_ID
from twisted_stream.interfaces import BrokerKind
from twisted_stream.message import Message
from twisted_stream.ops.cli.letters import History, history_of, matches
from twisted_stream.ops.cli.naming import find
from twisted_stream.ops.cli.reader import MAX_KEPT_BYTES, Reader
from twisted_stream.ops.cli.session import Session, uninterrupted
from twisted_stream.ops.cli.terminal import Exit, counted, remark, show, show_json

SHOWN_CHARACTERS = 1000
SHOWN_BYTES = 64
_EPOCH = datetime.fromtimestamp(0, UTC)
_SHOWN_APART = {DEAD_SOURCE, DEAD_REASON, DEAD_ATTEMPTS}


async def peek(session: Session, options: Namespace) -> Exit:
    place = find(session, options.queue, options.broker, topic=False)
    await session.reach(place.broker)
    reader = Reader(session, place, options.lease)
    found: list[Message] = []
    passed_over = fetched = 0
    try:
        await reader.open()
        if not options.risk_delivery_limit:
            reader.refuse_if_limited("looking at a message")
        while len(found) < options.limit:
            delivery = await reader.take(options.limit - len(found), passed_over)
            if delivery is None:
                break
            reader.keep(delivery)
            try:
                message = await reader.content_of(delivery)
            except BrokerError as error:
                reader.cut_short(error)
                message = delivery
            if matches(message, reader.kind, options.match):
                found.append(message)
                fetched += 0 if message is delivery else len(message.body)
            else:
                passed_over += 1
            if fetched > MAX_KEPT_BYTES:
                reader.cut_short(BrokerError(f"one run shows at most {MAX_KEPT_BYTES >> 20} MiB"))
    finally:
        await uninterrupted(reader.close())

    # Only now, so that a pager which stops reading keeps no message from its queue.
    show_messages(found, reader.kind, options.json)
    if reader.error:
        raise reader.error
    if not options.json:
        total = f" of about {reader.can.backlog:,}" if reader.can.backlog else ""
        show(f'{counted(len(found))}{total} in "{place.address.name}"')
    if reader.can.ordered and reader.unseen and len(found) < options.limit:
        remark("a FIFO queue shows at most the first 10 messages of each group")
    if len(found) < options.limit and (shortfall := reader.shortfall):
        remark(shortfall)
    return Exit.OK


def show_messages(found: Iterable[Message], kind: BrokerKind, as_json: bool) -> None:
    for number, message in enumerate(found, 1):
        history = history_of(message, kind)
        if as_json:
            show_json(_record(message, history))
        else:
            for line in _lines(number, message, history):
                show(line)


def _record(message: Message, history: History) -> dict[str, Any]:
    text = _as_text(message.body)
    return {
        "id": message.id,
        "key": message.key,
        "sent_at": _time(message),
        **asdict(history),
        "headers": _plain(message.headers),
        "metadata": _plain(message.metadata),
        "encoding": "base64" if text is None else "utf-8",
        "body": b64encode(message.body).decode() if text is None else text,
    }


def _lines(number: int, message: Message, history: History) -> Iterator[str]:
    yield "  ".join(filter(None, (f"#{number}", _cut(message.id or ""), _time(message))))
    for label, value in asdict(history).items():
        if value is not None:
            yield f"  {label:<9}{_cut(value)}"
    for name, value in message.headers.items():
        if name not in _SHOWN_APART and not (name == MESSAGE_ID and value == message.id):
            yield f"  header   {_cut(f'{name}={value}')}"
    body, text = message.body, _as_text(message.body)
    if text is None:
        more = " ..." if len(body) > SHOWN_BYTES else ""
        yield f"  binary   {counted(len(body), 'byte')}: {body[:SHOWN_BYTES].hex(' ')}{more}"
    else:
        yield f"  body     {_cut(text)}"
    yield ""


def _cut(text: str) -> str:
    if len(text) <= SHOWN_CHARACTERS:
        return text
    return f"{text[:SHOWN_CHARACTERS]}... ({len(text):,} characters; --json shows all)"


def _as_text(body: bytes) -> str | None:
    try:
        return body.decode()
    except UnicodeDecodeError:
        return None


def _time(message: Message) -> str | None:
    # A publisher can state any time.
    with suppress(OverflowError):
        if sent_at := message.sent_at:
            return (_EPOCH + timedelta(seconds=sent_at)).isoformat(timespec="milliseconds")
    return None


def _plain(value: object) -> Any:
    """A broker's many types, as JSON's few."""
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes | memoryview):
        return {"base64": b64encode(value).decode()}
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None or isinstance(value, str) else str(value)
