"""``publish_all``: many messages behind one Deferred."""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from twisted.internet.defer import CancelledError
from twisted.python.failure import Failure

from twisted_stream.errors import PublishAllError, PublishTimeout, ServiceStopped
from twisted_stream.runtime.destinations import Route
from twisted_stream.runtime.publish.confirms import Confirms, Receipt, Ticket

WINDOW = 4096
"""Enough to keep any sender busy, and few enough to encode in one turn of the reactor."""


class Batch:
    """Gives payloads to ``send``, in order, as earlier ones are confirmed."""

    def __init__(
        self,
        confirms: Confirms,
        route: Route,
        payloads: list[Any],
        timeout: float,
        send: Callable[[Ticket, Any], None],
    ) -> None:
        self.receipt = Receipt(self._cancel)
        self._confirms = confirms
        self._route = route
        self._payloads = payloads
        self._timeout = timeout
        self._deadline = confirms.now() + timeout
        # Middleware sees the caller's trace, though it is a confirm that lets a message out.
        self._context = copy_context()
        self._send = send
        self._next = 0
        self._in_flight: dict[Ticket, int] = {}
        self._failures: dict[int, BaseException] = {}
        self._feeding = False

    def feed(self) -> None:
        # A message can end before its send returns; the loop then carries on, with no recursion.
        if self._feeding:
            return
        self._feeding = True
        in_flight, confirms = self._in_flight, self._confirms
        while self._next < len(self._payloads):
            if in_flight and (len(in_flight) >= WINDOW or confirms.is_half_full):
                break
            if confirms.now() >= self._deadline:
                self._skip_the_rest(PublishTimeout(f"{self._timeout:g} s had passed"))
                break
            ticket = Ticket(self._route, self._timeout, self._deadline, self._ended)
            in_flight[ticket] = index = self._next
            self._next += 1
            try:
                self._context.run(self._send, ticket, self._payloads[index])
            except Exception as error:
                self._ended(ticket, error)
        self._feeding = False
        if not (in_flight or self.receipt.called):
            self.receipt.callback(Failure(self._error()) if self._failures else None)

    def _ended(self, ticket: Ticket, error: BaseException | None) -> None:
        index = self._in_flight.pop(ticket)
        if error is not None:
            self._failures[index] = error
            if isinstance(error, ServiceStopped):
                self._skip_the_rest(ServiceStopped("the service had stopped"))
        self.feed()

    def _skip_the_rest(self, reason: Exception) -> None:
        reason.args = (f'it was not sent to "{self._route.address.name}", as {reason}',)
        self._failures |= dict.fromkeys(range(self._next, len(self._payloads)), reason)
        self._next = len(self._payloads)

    def _cancel(self, _: object) -> None:
        self._next = len(self._payloads)
        self._feeding = True
        for ticket in list(self._in_flight):
            ticket.cancel()
        self.receipt.fail(CancelledError())

    def _error(self) -> PublishAllError:
        failures = dict(sorted(self._failures.items()))
        index, first = next(iter(failures.items()))
        name = self._route.address.name
        error = PublishAllError(
            f'{len(failures):,} of {len(self._payloads):,} publishes to "{name}" '
            f"failed (see .failures); the first is number {index}: {type(first).__name__}: {first}"
        )
        error.failures = failures
        error.payloads = [self._payloads[index] for index in failures]
        error.__cause__ = first
        return error
