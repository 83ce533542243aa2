"""Keeping what a blocking handler publishes, for a plug-in that sends it another way."""

from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred, succeed

from twisted_stream.context import Context, PublishOptions
from twisted_stream.interfaces import Address, Outgoing
from twisted_stream.runtime.consume.context_host import ContextHost, await_publishes
from twisted_stream.runtime.destinations import Route
from twisted_stream.runtime.publish.confirms import Receipt


class Collector(ContextHost):
    """A host for one call. It routes, runs middleware and encodes as ever, and sends nothing."""

    def __init__(self, host: ContextHost) -> None:
        vars(self).update(vars(host))
        self._host = host
        self._publisher = host._publisher.diverted(self._keep)
        self._kept: list[tuple[Route, Outgoing]] = []
        self._answers: list[tuple[Address, Any, PublishOptions]] = []

    def collect(
        self, ctx: Context, work: Callable[[Context], object]
    ) -> list[tuple[Route, Outgoing]]:
        """From the handler's thread: run ``work`` on the reactor, and return its messages."""

        def run() -> Deferred[None]:
            scratch = Context(self, ctx._deliveries)
            done: Deferred[None] = Deferred()
            work(scratch)
            await_publishes(scratch, done.callback)
            return done

        self._kept = []
        self._executors.block_on(run)
        return self._kept

    def send_answers(self, ctx: Context) -> None:
        """From that thread: send the replies to requesters, who will not wait for another way."""

        def send() -> Deferred[None]:
            for asker, reply, options in self._answers:
                self._host._answer(asker, reply, options, ctx)
            return succeed(None)

        if self._answers:
            self._executors.block_on(send)

    def _keep(self, route: Route, message: Outgoing, timeout: float) -> Receipt:
        self._kept.append((route, message))
        receipt = Receipt()
        receipt.callback(None)
        return receipt

    def _answer(self, asker: Address, reply: Any, options: PublishOptions, ctx: Context) -> None:
        self._answers.append((asker, reply, options))
