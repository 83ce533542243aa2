"""Reading JSON Lines from a file or a pipe, without holding up the reactor."""

import os
from collections.abc import AsyncIterator
from threading import Thread
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.waiting import Latch

MAX_LINE_BYTES = 1024 * 1024
_CHUNK = 64 * 1024


async def numbered_lines(reactor: Any, descriptor: int) -> AsyncIterator[tuple[int, bytes]]:
    """Each line as it arrives, from 1. One that is too long to finish reading is the last."""
    number, rest = 0, bytearray()
    while chunk := await _read(reactor, descriptor):
        *ends, start = chunk.split(b"\n")
        for end in ends:
            number += 1
            yield number, bytes(rest + end)
            rest.clear()
        rest += start
        if len(rest) > MAX_LINE_BYTES:
            break
    if rest:
        yield number + 1, bytes(rest)


def text_of(line: bytes) -> str:
    """Empty for a blank line."""
    if len(line) > MAX_LINE_BYTES:
        raise ConfigError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        return line.decode("utf-8-sig").removesuffix("\r")
    except UnicodeDecodeError:
        raise ConfigError("not UTF-8 text; save the input as UTF-8") from None


def _read(reactor: Any, descriptor: int) -> Deferred[bytes]:
    chunk: Latch[bytes] = Latch()

    def read() -> None:
        try:
            reactor.callFromThread(chunk.set, os.read(descriptor, _CHUNK))
        except OSError as error:
            reactor.callFromThread(chunk.set, ConfigError(f"cannot read: {error.strerror}"))

    # Not the reactor's pool, which at an interrupt would wait for a silent pipe.
    Thread(target=read, daemon=True).start()
    return chunk.wait()
