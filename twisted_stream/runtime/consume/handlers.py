"""The subscribers that one subscription serves, and choosing among them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

from twisted.internet.defer import Deferred

from twisted_stream.declaration.matching import as_text
from twisted_stream.interfaces import Capabilities, Delivery
from twisted_stream.message import Message
from twisted_stream.plumbing.logs import printable
from twisted_stream.plumbing.values import seconds
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.consume.context_host import ContextHost
from twisted_stream.runtime.consume.gates import Gates
from twisted_stream.runtime.consume.middleware import wrapped
from twisted_stream.runtime.consume.parking import Parking
from twisted_stream.runtime.consume.policy import Result
from twisted_stream.runtime.consume.reporting import Reporter
from twisted_stream.runtime.consume.settlement import Settler, Settling
from twisted_stream.runtime.executors import Workers
from twisted_stream.runtime.parts import ServiceParts


class Handler:
    """One subscriber at work: all that is its own, though it may share a subscription."""

    def __init__(
        self, parts: ServiceParts, binding: Binding, settler: Settler, workers: Workers | None
    ) -> None:
        subscriber, timeout = binding.subscriber, binding.subscriber.options["timeout"]
        self.binding = binding
        self.settler = settler
        self.reporter = settler.reporter
        self.stats = settler.reporter.stats
        self.decode = subscriber.decode
        self.needs_id = subscriber.options["inbox"] is True
        self.gates = Gates.of(parts, subscriber, self.stats)
        self.timeout = timeout and seconds("timeout", timeout)
        self.in_thread = workers is not None
        self.host = ContextHost(parts, binding, self.reporter.log)
        self.call, self.takes_context = wrapped(parts, subscriber, self.host, workers)


class Handlers:
    """Finds a message's handler by its headers, at a cost that their number does not change."""

    def __init__(
        self,
        parts: ServiceParts,
        bindings: Sequence[Binding],
        source: Capabilities,
        parking: Parking,
        on_hook_ended: Callable[[], None],
        on_halt: Callable[[Exception], None],
    ) -> None:
        self.running_hooks: set[Deferred[Any]] = set()
        self._workers: Workers | None = None
        settlers = []
        for binding in bindings:
            reporter = Reporter(parts, binding, source, self.running_hooks, on_hook_ended)
            settlers.append(Settler(parts, binding, source, parking, reporter, on_halt))
        self.all = [
            Handler(parts, binding, settler, self._workers_for(parts, binding))
            for binding, settler in zip(bindings, settlers, strict=True)
        ]
        self._rest = next((it for it in self.all if not it.binding.subscriber.conditions), None)
        self.lead = self._rest or max(self.all, key=lambda it: it.binding.dead_letter is not None)
        """Answers for a message until it has a handler, and if it never gets one."""
        self.is_shared = len(self.all) > 1
        self.open: Callable[[Message], Message] | None = getattr(
            self.lead.binding.subscriber.options["codec"], "open", None
        )
        self.chooses = self.is_shared or self._rest is None or self.open is not None
        self.chooses |= self.lead.needs_id
        self._most_patient = max(
            self.all, key=lambda it: it.settler.policy.max_attempts or math.inf
        )
        self._index = _index(self.all)
        self._outcomes = 0
        self.settle = self._settle_by_handler if self.is_shared else self.lead.settler.settle

    def choose(self, message: Message) -> Handler | None:
        for names, by_values in self._index.items():
            values = [message.header(name) for name in names]
            if None not in values and (found := by_values.get(tuple(map(as_text, values)))):
                return found
        return self._rest

    def describe_mismatch(self, message: Message) -> str:
        names = dict.fromkeys(name for each in self._index for name in each)
        found = ", ".join(f"{name}={message.header(name)!r:.80}" for name in names)
        return printable(f"no handler's when= matches {found}")

    def of(self, delivery: Delivery) -> Handler:
        handler: Handler = delivery.handler or self.lead
        return handler

    def likely(self, delivery: Delivery) -> Handler:
        """The handler, as far as it can be told with the message unopened."""
        if delivery.handler or not self.is_shared:
            return self.of(delivery)
        return self._most_patient if self.open else self.choose(delivery) or self.lead

    def takes_bytes(self, delivery: Delivery) -> bool:
        """Whether it goes, as it stands, to a handler that wants its body untouched."""
        if delivery.handler or self.open is None:
            return self.likely(delivery).decode is bytes
        try:
            handler = self.choose(self.open(delivery.opened or delivery))
        except Exception:
            # The envelope may itself be what is packed.
            return False
        return handler is not None and handler.decode is bytes

    def hand_back(self, deliveries: Iterable[Delivery]) -> None:
        self.lead.settler.hand_back(deliveries)

    def outcomes(self) -> int:
        """How many deliveries have had one so far."""
        if self.is_shared:
            return self._outcomes
        stats = self.lead.stats
        return stats.acked + stats.retried + stats.deferred + stats.dropped

    def close(self) -> None:
        if self._workers is not None:
            self._workers.stop()

    def _settle_by_handler(self, delivery: Delivery, result: Result) -> Settling:
        self._outcomes += 1
        return self.of(delivery).settler.settle(delivery, result)

    def _workers_for(self, parts: ServiceParts, binding: Binding) -> Workers | None:
        if not (threads := binding.subscriber.options["threads"]):
            return None
        self._workers = self._workers or parts.executors.workers(binding.name, threads)
        return self._workers


def _index(handlers: list[Handler]) -> dict[tuple[str, ...], dict[tuple[str, ...], Handler]]:
    """For each set of header names that is asked about, the handler for each set of values."""
    index: dict[tuple[str, ...], dict[tuple[str, ...], Handler]] = {}
    for handler in handlers:
        if conditions := handler.binding.subscriber.conditions:
            names = tuple(sorted(conditions))
            matches = product(*(conditions[name] for name in names))
            index.setdefault(names, {}).update(dict.fromkeys(matches, handler))
    return index
