"""The ``Publisher``, which runs in its callers' threads."""

import asyncio
import os
import weakref
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, Self, Unpack

from twisted.application.service import Service

from twisted_stream.app import App
from twisted_stream.context import PublishOptions
from twisted_stream.errors import ConfigError, ServiceStopped
from twisted_stream.interfaces import Destination, IBroker
from twisted_stream.interfaces.address import check_destination
from twisted_stream.ops.assembly import build_brokers, load_app
from twisted_stream.ops.config import Config, load_config
from twisted_stream.ops.tracing import enable_tracing
from twisted_stream.plumbing.values import Duration, listed_payloads, seconds
from twisted_stream.publisher.calls import Call
from twisted_stream.publisher.process import release, this_process
from twisted_stream.publisher.session import Session, overdue
from twisted_stream.runtime.destinations import checked_brokers
from twisted_stream.runtime.service import StreamService


class Publisher:
    """Publishes from any thread or asyncio loop. It connects at first use in each process.

    Of ``app`` it takes the codec and the publish middleware. ``names`` is ``StreamService``'s.
    ``shutdown_timeout`` is how long ``close``, or the exit, waits for calls under way.
    """

    def __init__(
        self,
        brokers: Mapping[str, IBroker | Service],
        *,
        app: App | None = None,
        names: Mapping[str, str] | None = None,
        shutdown_timeout: Duration = 25,
    ) -> None:
        if not isinstance(app, App | None):
            raise ConfigError(f"app must be an App or None, not {type(app).__name__}")
        self._brokers = self._copy_of(brokers)
        self._app = app
        self._names = dict(names or {})
        self._shutdown_timeout = seconds("shutdown_timeout", shutdown_timeout)
        self._config: Config | None = None
        self._is_closed = False
        self._key = object()
        weakref.finalize(self, release, self._key).atexit = False

    @classmethod
    def from_config(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the file now. Its ``app``, if it names one, is imported at first use."""
        config = load_config(path, needs_app=False)
        brokers = build_brokers(config)
        publisher = cls(brokers, names=config.names, shutdown_timeout=config.shutdown_timeout)
        publisher._config = config
        return publisher

    def publish(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> None:
        """Block until the broker has accepted the message."""
        self._block_on(Call(StreamService.publish, destination, payload, options))

    def publish_all(
        self, destination: Destination, payloads: Iterable[Any], **options: Unpack[PublishOptions]
    ) -> None:
        """As ``publish``, for each payload. ``PublishAllError`` says which ones failed."""
        listed = listed_payloads(payloads)
        self._block_on(Call(StreamService.publish_all, destination, listed, options))

    async def publish_async(
        self, destination: Destination, payload: Any, **options: Unpack[PublishOptions]
    ) -> None:
        """As ``publish``, on asyncio. Cancelling withdraws a message that is not yet sent."""
        call = Call(StreamService.publish, destination, payload, options)
        call.future = asyncio.get_running_loop().create_future()
        session = self._session_for(call)
        try:
            session.submit(call)
            if not await call.wait_async():
                raise overdue(call)
        except BaseException:
            session.cancel(call)
            raise
        if call.error is not None:
            raise call.error

    def close(self) -> None:
        """Wait for the calls under way, and disconnect for good. Safe more than once."""
        self._is_closed = True
        process = this_process()
        with process.lock:
            session = process.sessions.get(self._key)
        if session is not None:
            session.begin_close()
            session.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _block_on(self, call: Call) -> None:
        session = self._session_for(call)
        try:
            session.submit(call)
            if not call.wait():
                raise overdue(call)
        except BaseException:
            session.cancel(call)
            raise
        if call.error is not None:
            raise call.error

    def _session_for(self, call: Call) -> Session:
        check_destination("a destination", call.destination)
        process = this_process()
        session = process.sessions.get(self._key)
        if session is not None and not session.is_over:
            return session
        self._check_open()
        # Outside the lock, since importing the app may publish.
        build = partial(self._service, self._sending_app())
        with process.lock:
            self._check_open()
            session = process.sessions.get(self._key)
            if session is None or session.is_over:
                session = Session(build, self._shutdown_timeout)
                session.start()
                process.sessions[self._key] = session
            return session

    def _check_open(self) -> None:
        if self._is_closed:
            raise ServiceStopped("cannot publish: the publisher is closed")

    def _sending_app(self) -> App:
        """The app, less its handlers, hooks and declared destinations."""
        app = load_app(self._config) if self._config and self._config.app else self._app
        if app is None:
            return App("publisher")
        middleware = app.publish_middleware
        return App(app.name, version=app.version, codec=app.codec, publish_middleware=middleware)

    def _service(self, app: App, **options: Any) -> StreamService:
        brokers = self._copy_of(self._brokers)
        service = StreamService(app, brokers, names=self._names, shutdown_timeout=0, **options)
        if self._config and self._config.tracing.enabled:
            enable_tracing(service)
        return service

    def _copy_of(self, brokers: Mapping[str, IBroker | Service]) -> dict[str, IBroker]:
        """A broker runs once, and each process and each new try needs its own."""
        try:
            return deepcopy(checked_brokers(brokers))
        except TypeError as error:
            raise ConfigError(
                f"a Publisher copies its brokers, and cannot copy these ({error}); leave out "
                "endpoint=, which belongs to another reactor"
            ) from None
