"""``publish``: send one message, or one for each line of a file or a pipe."""

import os
import sys
from argparse import Namespace
from functools import partial
from typing import IO, Any

import msgspec
from twisted.internet.defer import CancelledError, Deferred

from twisted_stream.codecs import Json, encode
from twisted_stream.codecs.cloud_events import CloudEvents
from twisted_stream.errors import ConfigError, PublishTimeout, StreamError
from twisted_stream.headers import PARTITION_KEY
from twisted_stream.interfaces import Outgoing
from twisted_stream.ops.cli.courier import Courier, HeldBack
from twisted_stream.ops.cli.json_lines import numbered_lines, text_of
from twisted_stream.ops.cli.naming import find
from twisted_stream.ops.cli.session import Session, existing
from twisted_stream.ops.cli.terminal import Exit, counted, remark, show, show_json
from twisted_stream.runtime.destinations import Place, Route

MAX_LINES_NAMED = 10


async def publish(session: Session, options: Namespace) -> Exit:
    place = find(session, options.destination, options.broker, topic=options.topic or None)
    if not place.address.create:
        place = existing(place)
    composer = _Composer(session, place, options)
    if options.payload in (None, "-"):
        with _open(options.file) as file:
            return await _Upload(session, place, composer, options.json).run(file)
    if options.file is not None:
        raise ConfigError("give a payload or --file, not both")
    try:
        message = composer.compose(text_of(os.fsencode(options.payload)))
    except StreamError as error:
        if os.path.isfile(options.payload):
            raise ConfigError(f'"{options.payload}" is a file; put --file before it') from None
        raise ConfigError(f"payload: {error}") from None
    await session.reach(place.broker)
    await session.confirms.send(await session.route_to(place), message, session.timeout)
    _show_result(place, 1, options.json, [], None)
    return Exit.OK


class _Composer:
    """Makes a message of a line of text, as the destination's handler expects it."""

    def __init__(self, session: Session, place: Place, options: Namespace) -> None:
        codecs = [
            binding.subscriber.options["codec"]
            for binding in session.service.plugin_host.bindings.values()
            if binding.source.identity == place.identity
        ]
        codec = codecs[0] if codecs else session.service.app.codec
        self._events = codec if isinstance(codec, CloudEvents) else None
        self._codec = self._events.data if self._events else codec
        self._to, self._now = place.address, session.reactor.seconds
        self._as_text = options.text
        self._headers = dict(options.header)
        header_key = self._headers.pop(PARTITION_KEY, None)
        self._key = options.key or header_key
        self._key_field = options.key_field
        self.is_fifo = place.address.fifo
        if self._as_text and self._key_field:
            raise ConfigError("--key-field reads JSON, so it cannot go with --text")
        if self.is_fifo and not (self._key or self._key_field):
            raise ConfigError(f'"{place.address.name}" is FIFO; give --key or --key-field')

    def compose(self, text: str) -> Outgoing:
        key, codec = self._key, self._codec
        if self._as_text:
            message = Outgoing(*encode(codec, text))
        elif isinstance(codec, Json):
            # As it was written, so that no number is rounded on the way.
            _parse(text, msgspec.Raw)
            message = Outgoing(text.strip().encode(), codec.content_type, codec.text)
        else:
            message = Outgoing(*encode(codec, _parse(text, Any)))
        if self._key_field:
            key = self._key_in(_parse(text, Any))
        message.headers, message.key = self._headers, key
        if self._events:
            self._events.seal(message, str if self._as_text else dict, self._to, self._now())
        return message

    def _key_in(self, value: object) -> str:
        key = value.get(self._key_field) if isinstance(value, dict) else None
        # Data frames write the id 7 as 7.0, and both have to mean one group.
        if isinstance(key, float) and key.is_integer() and abs(key) < 2**53:
            key = int(key)
        if type(key) not in (str, int) or key == "":
            raise ConfigError(f'the key field "{self._key_field}" must hold text or a whole number')
        return str(key)


class _Upload:
    """Sends lines until one is bad or fails, and then accounts for every line."""

    _sending: Deferred[None]

    def __init__(self, session: Session, place: Place, composer: _Composer, as_json: bool) -> None:
        self._session = session
        self._place = place
        self._composer = composer
        self._as_json = as_json
        self._courier = Courier(session)
        self._sent = 0
        self._failed: dict[int, BaseException] = {}
        self._next_line: int | None = 1
        """The first line that has not been tried; ``None`` at the end of the input."""

    async def run(self, file: IO[bytes]) -> Exit:
        descriptor = file.fileno()
        if file.seekable():
            start = os.lseek(descriptor, 0, os.SEEK_CUR)
            await self._vet(descriptor)
            os.lseek(descriptor, start, os.SEEK_SET)
        await self._session.reach(self._place.broker)
        route = await self._session.route_to(self._place)
        stop: Exception | None = None
        try:
            self._sending = Deferred.fromCoroutine(self._send_all(route, descriptor))
            await self._sending
            await self._courier.finish()
        except (CancelledError, ConfigError) as error:
            stop = error
            if isinstance(error, CancelledError) and not self._failed:
                self._courier.withhold()
            await self._courier.finish()
        self._report()
        if isinstance(stop, ConfigError) or (stop and not self._failures()):
            raise stop
        return Exit.FAILED if self._failed else Exit.OK

    async def _vet(self, descriptor: int) -> None:
        bad = 0
        async for number, line in numbered_lines(self._session.reactor, descriptor):
            try:
                self._compose(number, line)
            except ConfigError as error:
                remark(error)
                bad += 1
                if bad == MAX_LINES_NAMED:
                    raise ConfigError(f"at least {bad} bad lines; nothing was sent") from None
        if bad:
            raise ConfigError(f"{counted(bad, 'bad line')}; nothing was sent")

    async def _send_all(self, route: Route, descriptor: int) -> None:
        async for number, line in numbered_lines(self._session.reactor, descriptor):
            await self._courier.room()
            if self._failed:
                return
            message = self._compose(number, line)
            self._next_line = number + 1
            if message is not None:
                lane = message.key if self._composer.is_fifo else None
                self._courier.send(route, message, lane, partial(self._ended, number))
        self._next_line = None

    def _compose(self, number: int, line: bytes) -> Outgoing | None:
        try:
            text = text_of(line)
            return self._composer.compose(text) if text.strip() else None
        except StreamError as error:
            raise ConfigError(f"line {number}: {error}") from None

    def _ended(self, number: int, error: BaseException | None) -> None:
        if error is None:
            self._sent += 1
            return
        if not self._failed:
            # The pipe may be silent for a long time yet.
            self._session.reactor.callLater(0, lambda: self._sending.cancel())
        self._failed[number] = error

    def _failures(self) -> list[tuple[int, BaseException]]:
        return [each for each in sorted(self._failed.items()) if not isinstance(each[1], HeldBack)]

    def _report(self) -> None:
        for number, error in self._failures()[:MAX_LINES_NAMED]:
            remark(f"line {number}: {error}")
        failed = [
            {"line": number, "error": str(error), "maybe_sent": isinstance(error, PublishTimeout)}
            for number, error in sorted(self._failed.items())
        ]
        _show_result(self._place, self._sent, self._as_json, failed, self._next_line)


def _show_result(
    place: Place, sent: int, as_json: bool, failed: list[dict[str, Any]], stopped_at: int | None
) -> None:
    name = place.address.name
    if as_json:
        return show_json({"to": name, "sent": sent, "failed": failed, "stopped_at": stopped_at})
    show(f'sent {counted(sent)} to "{name}"')
    for label, maybe_sent in (("not sent", False), ("unconfirmed, so perhaps sent", True)):
        if numbers := [each["line"] for each in failed if each["maybe_sent"] == maybe_sent]:
            show(f"{label}: {'line' if len(numbers) == 1 else 'lines'} {_ranges(numbers)}")
    if stopped_at is not None:
        show(f"not sent: everything from line {stopped_at} on")
    return None


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ", ".join("-".join(map(str, run)) for run in runs)


def _parse(text: str, shape: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        advice = "give one whole JSON value a line, or --text for plain text"
        if text.strip() == "[":
            advice = "to send the items of an array, make lines of them with jq -c '.[]'"
        raise ConfigError(f"{error}; {advice}") from None
    except RecursionError:
        raise ConfigError("the JSON is nested too deeply") from None


def _open(path: str | None) -> IO[bytes]:
    try:
        if path not in (None, "-"):
            return open(str(path), "rb", buffering=0)
        if sys.stdin is None or (path is None and sys.stdin.isatty()):
            raise ConfigError("give a payload, or JSON Lines with --file or on standard input")
        return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    except OSError as error:
        raise ConfigError(f"cannot read {path or 'standard input'}: {error.strerror}") from None
