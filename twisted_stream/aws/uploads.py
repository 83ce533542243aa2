"""Publishing through S3: the payload goes up first, and then its pointer is sent."""

from collections import deque
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, DeferredSemaphore
from twisted.python.failure import Failure

from twisted_stream.aws.address import AwsAddress
from twisted_stream.aws.batcher import Batcher, Done, Entry
from twisted_stream.aws.errors import stopped
from twisted_stream.aws.outbound import TooLarge, write_entry
from twisted_stream.aws.payloads import Payloads, write_object
from twisted_stream.aws.pointers import SIZE, SIZES, Pointer, read_pointer
from twisted_stream.interfaces import Outgoing
from twisted_stream.plumbing.retrying import Retrier

MAX_UPLOADS = 16

_OBJECT = "object"
"""Not AWS's: the field in which an entry carries its payload from ``write`` to ``add``."""


class Uploads:
    """Stands before a sender's batcher, and holds each pointer until its object is stored.

    The later entries of its group wait with it.
    """

    def __init__(
        self,
        batcher: Batcher,
        payloads: Payloads,
        retrier: Retrier,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._batcher = batcher
        self._payloads = payloads
        self._retrier = retrier
        self._on_error = on_error
        self._slots = DeferredSemaphore(MAX_UPLOADS)
        self._uploading: dict[Entry, Deferred[Any]] = {}
        self._lines: dict[str, deque[Entry]] = {}
        self._passed_on: dict[Entry, Entry] = {}

    def write(
        self, message: Outgoing, destination: AwsAddress, room: int, limit: int
    ) -> tuple[dict[str, Any], int]:
        """As ``write_entry``, with a pointer in place of a body that is not sure to fit."""
        if len(message.body) <= room:
            try:
                return write_entry(message, destination, room, room)
            except TooLarge:
                if read_pointer(message.body, message.headers):
                    raise
        content, in_base64 = write_object(message.body)
        pointer, stub = self._payloads.new_pointer(), copy(message)
        stub.body = pointer.write()
        own = {name: it for name, it in (message.headers or {}).items() if name not in SIZES}
        stub.headers = {SIZE: len(content), **own}
        fields, size = write_entry(stub, destination, room, limit, in_base64)
        fields[_OBJECT] = (pointer, content)
        return fields, size

    def add(self, fields: dict[str, Any], done: Done, size: int, group: str | None) -> Entry:
        stored = fields.pop(_OBJECT, None)
        if stored is None and group not in self._lines:
            return self._batcher.add(fields, done, size, group)
        entry = Entry(fields, done, size, group)
        if group is not None:
            self._lines.setdefault(group, deque()).append(entry)
        if stored is not None:
            work = self._uploading[entry] = self._slots.run(self._upload, *stored)
            work.addBoth(self._uploaded, entry)
        return entry

    def withdraw(self, entry: Entry) -> None:
        self._batcher.withdraw(entry)
        if entry in self._passed_on:
            self._batcher.withdraw(self._passed_on.pop(entry))
        elif entry in self._uploading:
            self._uploading[entry].cancel()

    def _upload(self, pointer: Pointer, content: bytes) -> Deferred[bytes]:
        put = partial(self._payloads.objects.put, pointer, content)
        return self._retrier.run(put, self._on_error)

    def _uploaded(self, result: object, entry: Entry) -> None:
        if isinstance(result, Failure):
            error: Any = result.value
            if isinstance(error, CancelledError):
                error = stopped("PutObject", self._payloads.buckets[0])
            # While it still heads its line, since a caller who hears of it may publish again.
            self._batcher.report(entry, error)
        del self._uploading[entry]
        if entry.group is None:
            self._pass_on(entry)
            return
        while (line := self._lines.get(entry.group)) and line[0] not in self._uploading:
            head = line.popleft()
            if not line:
                del self._lines[entry.group]
            self._pass_on(head)

    def _pass_on(self, entry: Entry) -> None:
        def done(error: Any) -> None:
            self._passed_on.pop(entry, None)
            self._batcher.report(entry, error)

        if entry.done is not None:
            sent = self._batcher.add(entry.fields, done, entry.size, entry.group)
            if entry.done is not None:
                self._passed_on[entry] = sent
