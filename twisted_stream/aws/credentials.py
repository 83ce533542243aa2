"""Keeps the credentials fresh, without ever blocking the reactor."""

from collections.abc import Callable
from random import Random
from threading import Thread
from typing import Any

from twisted_stream.aws.environment import (
    LOAD_CREDENTIALS,
    BotocoreChain,
    Options,
    Settings,
    given_settings,
)
from twisted_stream.aws.errors import AwsUnavailable
from twisted_stream.aws.signing import Keys
from twisted_stream.errors import Unavailable
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import RetryTimer
from twisted_stream.plumbing.waiting import Timer

LOAD_TIMEOUT = 60
RENEWAL_GAP = 1
"""However many calls are rejected, the provider is asked no more often than this."""

Waiter = Callable[[Exception | None], None]


class Keyring:
    """The present settings, loaded and renewed by one load at a time."""

    def __init__(self, options: Options, reactor: Any, random: Random) -> None:
        self.settings: Settings | None = None
        self.renewable = options.keys is None
        self._options = options
        self._reactor = reactor
        self._log = FaultLog(__name__, reactor)
        self._chain = BotocoreChain(options)
        self._waiters: dict[Waiter, None] = {}
        self._loading: object | None = None
        self._next_load = RetryTimer(reactor, random, self._begin)
        self._deadline = Timer(reactor, self._give_up)
        self._renewed_at = -float("inf")

    def load(self, waiter: Waiter) -> None:
        """Find the first settings, then call ``waiter`` with the error, if any."""
        self.settings = self.settings or given_settings(self._options)
        if self.settings is not None:
            waiter(None)
            return
        self._waiters[waiter] = None
        if self._loading is None:
            self._begin()

    def renew(self, rejected: Keys, waiter: Waiter) -> None:
        """Replace keys that AWS has turned down, unless that is already done."""
        assert self.settings is not None
        if self.settings.keys != rejected:
            waiter(None)
            return
        self._waiters[waiter] = None
        if self._loading is None:
            # A new session, since the old one would hand back what it has cached.
            self._chain = BotocoreChain(self._options, self.settings.urls)
            self._loading = object()
            now = self._reactor.seconds()
            self._renewed_at = max(now, self._renewed_at + RENEWAL_GAP)
            self._next_load.reset(self._renewed_at - now)

    def forget(self, waiter: Waiter) -> None:
        self._waiters.pop(waiter, None)

    def close(self) -> None:
        self._loading = None
        self._waiters.clear()
        self._next_load.cancel()
        self._deadline.cancel()

    def _begin(self) -> None:
        ticket = self._loading = object()
        self._deadline.reset(LOAD_TIMEOUT)
        # A daemon, not the reactor's pool: that is joined at exit, and a provider can hang.
        Thread(
            target=self._work, args=(self._chain, ticket), name="aws-credentials", daemon=True
        ).start()

    def _work(self, chain: BotocoreChain, ticket: object) -> None:
        result: Settings | Exception
        try:
            result = chain.load()
        except Exception as error:
            result = error
        self._reactor.callFromThread(self._loaded, ticket, result)

    def _give_up(self) -> None:
        self._chain = BotocoreChain(self._options)
        detail = f"the credential provider gave no answer in {LOAD_TIMEOUT} s"
        self._loaded(self._loading, AwsUnavailable(*LOAD_CREDENTIALS, "Timeout", detail))

    def _loaded(self, ticket: object, result: Settings | Exception) -> None:
        if ticket is not self._loading:
            return
        self._loading = None
        self._deadline.cancel()
        error = None
        if isinstance(result, Settings):
            self.settings = result
            self._next_load.succeeded()
            if result.recheck_in is not None:
                self._next_load.reset(result.recheck_in)
        elif self.settings is None:
            error = result
        else:
            # The chain has worked before, so whatever is wrong with it now may pass.
            error = result
            if not isinstance(error, Unavailable):
                error = AwsUnavailable(*LOAD_CREDENTIALS, "NoCredentials", str(result))
            self._log.warn("Cannot renew the AWS credentials; trying again: {error}", error=error)
            self._next_load.failed()
        waiters, self._waiters = self._waiters, {}
        for waiter in waiters:
            waiter(error)
