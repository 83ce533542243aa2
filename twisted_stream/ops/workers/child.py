"""A worker's end of its two pipes, which carry lines of JSON: ``[kind, value]``."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from twisted.python.failure import Failure

from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Capabilities
from twisted_stream.ops.assembly import build_service
from twisted_stream.ops.config import Config
from twisted_stream.runtime.bindings import Binding
from twisted_stream.runtime.plugins import Plugin
from twisted_stream.runtime.service import StreamService

ROLE = "TWISTED_STREAM_WORKER"
"""Holds the worker's number, or ``RELOADED``."""
RELOADED = "reloaded"
QUESTIONS, ANSWERS = 3, 4
RELOAD_TIMEOUT = 1
"""In place of ``shutdown_timeout``. It also keeps SQS polls short, which a stop waits for."""
GRACE = 20
"""Seconds past ``shutdown_timeout`` after which a worker that was told to stop is ended."""


class ParentLink:
    """Sends the log and answers questions. The end of the questions means: stop."""

    def __init__(self, reactor: Any, role: str) -> None:
        self.label = None if role == RELOADED else int(role)
        self._reactor = reactor
        self._lock = threading.RLock()
        self._answers: dict[str, Callable[[], object]] = {}
        for descriptor in (QUESTIONS, ANSWERS):
            os.set_inheritable(descriptor, False)

    @classmethod
    def inherited(cls, reactor: Any) -> "ParentLink | None":
        # Removed, or a twistd that a handler starts would take itself for a worker.
        role = os.environ.pop(ROLE, None)
        return None if role is None else cls(reactor, role)

    def log(self, level: str, line: str) -> None:
        self._send("log", [level, line])

    def fatal(self, reason: str) -> None:
        self._send("fatal", reason)

    def build_service(self, config: Config, on_fatal: Callable[[Failure], None]) -> StreamService:
        timeout = (
            config.shutdown_timeout if self.label else min(config.shutdown_timeout, RELOAD_TIMEOUT)
        )
        own = replace(config, http=None, shutdown_timeout=timeout)
        service = build_service(own, reactor=self._reactor, on_fatal=on_fatal)
        if self.label:
            service.plugin_host.add(Plugin("workers", check_source=_check_order))
        if config.http:
            self._answers = _answers_of(service)
        service.ready().addCallbacks(lambda _: self._send("ready", None), lambda _: None)
        self._reactor.addSystemEventTrigger("during", "shutdown", self._answer, "metrics")
        threading.Thread(target=self._listen, args=[service, timeout], daemon=True).start()
        return service

    def _listen(self, service: StreamService, timeout: float) -> None:
        # In a thread, so that a blocked reactor cannot leave an orphan.
        with open(QUESTIONS, encoding="ascii") as questions:
            for question in questions:
                self._reactor.callFromThread(self._answer, question.strip())
        self._reactor.callFromThread(service.stopService)
        time.sleep(timeout + GRACE)
        os._exit(1)

    def _answer(self, question: str) -> None:
        if question in self._answers:
            self._send(question, self._answers[question]())

    def _send(self, kind: str, value: object) -> None:
        data = memoryview(json.dumps([kind, value]).encode() + b"\n")
        # With the parent gone there is nobody to tell, and the stop must go on.
        with self._lock, suppress(BrokenPipeError):
            while data:
                data = data[os.write(ANSWERS, data) :]


def _answers_of(service: StreamService) -> dict[str, Callable[[], object]]:
    from twisted_stream.ops.asyncapi_document import asyncapi
    from twisted_stream.ops.http import status_of

    answers: dict[str, Callable[[], object]] = {
        "status": lambda: status_of(service),
        "asyncapi": lambda: asyncapi(service),
    }
    with suppress(ImportError):
        from twisted_stream.ops.metrics import Metrics

        answers["metrics"] = Metrics(service).snapshot
    return answers


def _check_order(binding: Binding, source: Capabilities) -> None:
    ordered = binding.subscriber.options["ordered"]
    is_kept = source.ordered or source.has_one_consumer or (ordered is True and source.pins_keys)
    if ordered and not is_kept:
        raise ConfigError(
            "ordered cannot hold with several workers, since the broker would share a key among "
            "them; set workers = 1, or use a FIFO queue, Artemis's message groups with "
            "ordered=True, or RabbitMQ's x-single-active-consumer"
        )
