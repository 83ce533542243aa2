"""A ``Publisher`` for the tests of a program that publishes."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar, Unpack

from twisted.application.service import Service

from twisted_stream.app import App
from twisted_stream.context import PublishOptions
from twisted_stream.errors import StreamError
from twisted_stream.interfaces import Destination, IBroker, name_of
from twisted_stream.interfaces.address import check_destination
from twisted_stream.message import Message
from twisted_stream.plumbing.values import Duration, listed_payloads
from twisted_stream.publisher import Publisher
from twisted_stream.runtime.destinations import checked_brokers
from twisted_stream.testing.app import TestApp

T = TypeVar("T")


class RecordingPublisher(Publisher):
    """Publishes to embedded brokers, so that it refuses what a real one would, with no socket.

    ``kind`` is the broker behind a bare name: by default that of ``brokers``, or else SQS.
    """

    def __init__(
        self,
        brokers: Mapping[str, IBroker | Service] | None = None,
        *,
        kind: str | None = None,
        app: App | None = None,
        names: Mapping[str, str] | None = None,
        shutdown_timeout: Duration = 25,
    ) -> None:
        given = checked_brokers(brokers) if brokers else {}
        super().__init__({}, app=app, names=names, shutdown_timeout=shutdown_timeout)
        self._kind = kind or next((each.kind for each in given.values()), None)
        self._kit: TestApp | None = None
        self._used: set[str] = set()
        # A TestApp belongs to one thread, and a publisher to all.
        self._thread = ThreadPoolExecutor(1, "recording-publisher")

    def publish(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> None:
        self._note(destination)
        self._run(lambda t: t.result(t.service.publish(destination, payload, **options)))

    def publish_all(
        self, destination: Destination, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> None:
        self._note(destination)
        listed = listed_payloads(payloads)
        self._run(lambda t: t.result(t.service.publish_all(destination, listed, **options)))

    async def publish_async(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> None:
        self.publish(destination, payload, **options)

    def published(self, name: Destination) -> list[Message]:
        """All that a queue or a topic has accepted. It can still be read after ``close``."""
        if isinstance(name, str) and name not in self._used:
            return []
        return self._run(lambda t: t.published(name))

    def fail_next_publish(
        self, name: Destination | None = None, *, times: int = 1, error: StreamError | None = None
    ) -> None:
        """Fail the next message to ``name``, or to anywhere; by default with ``Refused``."""
        self._run(lambda t: t.fail_next_publish(name, times=times, error=error))

    def _note(self, destination: Destination) -> None:
        check_destination("a destination", destination)
        self._check_open()
        self._used.add(name_of(destination))

    def _run(self, step: Callable[[TestApp], T]) -> T:
        app = None if self._kit else self._sending_app()

        def run() -> T:
            if self._kit is None:
                assert app is not None
                self._kit = TestApp(app, kind=self._kind, names=self._names)
            return step(self._kit)

        return self._thread.submit(copy_context().run, run).result()

    def _copy_of(self, brokers: Mapping[str, IBroker | Service]) -> dict[str, IBroker]:
        """It runs none of them."""
        return {}
