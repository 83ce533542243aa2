"""Calls to AWS: signed, given a deadline, and retried by error code."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from random import Random
from typing import Any

from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IStreamClientEndpoint

from twisted_stream.aws import errors, wire
from twisted_stream.aws.address import locate
from twisted_stream.aws.credentials import Keyring
from twisted_stream.aws.environment import Options, Settings
from twisted_stream.aws.errors import AwsUnavailable
from twisted_stream.aws.http import HttpConnection, Response
from twisted_stream.aws.limits import MAX_LAG
from twisted_stream.aws.outages import Outages
from twisted_stream.aws.signing import Keys, Signer
from twisted_stream.aws.transport import Pool, Transport, header_lines
from twisted_stream.backoff import Backoff
from twisted_stream.errors import NotFound, Unavailable
from twisted_stream.plumbing.retrying import RetryTimer
from twisted_stream.plumbing.steady import SteadyClock
from twisted_stream.plumbing.waiting import Timer

RETRY = Backoff(0.1, 2, jitter=0.75)
SKEW_TOLERANCE = 240
"""A signature that is refused with the clocks closer than this is wrong for another reason."""
_ROUNDING = 1e-4
_PROBES = {"sns": "ListTopics", "sts": "GetCallerIdentity"}


class AwsClient:
    """One pool, one set of credentials and one clock offset, for every call of a broker.

    A call's Deferred fails with an ``AwsError``, or with ``ConfigError`` if the settings are
    unusable. ``timeout`` is for each of the ``attempts``, and covers the response's body.
    Cancelling a call closes its socket.
    """

    def __init__(
        self,
        options: Options,
        via: IStreamClientEndpoint | None,
        reactor: Any,
        random: Random,
        counters: Counter[tuple[str, str]],
    ) -> None:
        self.reactor = reactor
        self.clock = SteadyClock(reactor)
        """For every duration. Only a signature needs the time of day."""
        self.outages = Outages(self.clock, self._probe)
        self.probes: dict[str, Callable[[], Deferred[Any]]] = {}
        """For the services that are called from elsewhere."""
        self.random = random
        self.counters = counters
        self.keyring = Keyring(options, reactor, random)
        self.skew = 0.0
        self.calls: dict[Call, None] = {}
        self.routes: dict[str, tuple[Pool, str, Signer]] = {}
        self.is_secure = False
        """Whether SQS is reached over TLS, which leaves nothing for its MD5s to catch."""
        self._expected: dict[str, float] = {}
        self._via = via
        self._transport: Transport | None = None
        self._closed = False
        # One timer for all deadlines: a delayed call each would be a tenth of a request's cost.
        self._sweeper = Timer(self.clock, self._sweep)
        self._next_sweep = math.inf

    def sqs(
        self,
        operation: str,
        request: Mapping[str, Any],
        *,
        resource: str,
        decode: Callable[[Any], Any] = wire.read_json,
        timeout: float = 10,
        attempts: int = 3,
    ) -> Deferred[Any]:
        call = Call(self, operation, resource, decode, timeout, attempts)
        return self.start(call, "sqs", wire.json_headers(operation), wire.write_json(request))

    def sns(
        self,
        operation: str,
        request: Mapping[str, Any],
        *,
        resource: str,
        decode: Callable[[Any], Any] = wire.read_xml,
        timeout: float = 10,
        attempts: int = 3,
        service: str = "sns",
    ) -> Deferred[Any]:
        """As ``sqs``, in the same shapes. STS speaks this protocol too."""
        call = Call(self, operation, resource, decode, timeout, attempts)
        body = wire.write_form(service, operation, request)
        return self.start(call, service, wire.FORM_HEADERS, body)

    def expect(self, queue_name: str) -> None:
        """This queue has just been made, so for a while "no such queue" only means "not yet"."""
        now = self.clock.seconds()
        self._expected = {name: until for name, until in self._expected.items() if now < until}
        self._expected[queue_name] = now + MAX_LAG

    def is_expected(self, queue: str) -> bool:
        until = self._expected.get(locate(queue, "sqs").short_name)
        return until is not None and self.clock.seconds() < until

    def settings(self) -> Deferred[Settings]:
        """Fires once calls can be made, or fails with the reason why they cannot."""

        def loaded(error: Exception | None) -> None:
            if error := error or self.set_up_routes():
                result.errback(error)
            else:
                assert self.keyring.settings is not None
                result.callback(self.keyring.settings)

        result: Deferred[Settings] = Deferred(lambda _: self.keyring.forget(loaded))
        if self._closed:
            loaded(errors.stopped("Start", "the broker"))
        else:
            self.keyring.load(loaded)
        return result

    def set_up_routes(self) -> Exception | None:
        """Set up the pool and the signers, once the keyring has the settings."""
        settings = self.keyring.settings
        if self._transport is None and settings is not None:
            urls = settings.urls
            try:
                self._transport = Transport(
                    self.reactor, urls.values(), settings.ca_file, self._via
                )
            except Exception as error:
                # Raised, it would be lost in the keyring's callback, and the start would hang.
                return error
            self.is_secure = urls["sqs"].startswith("https")
            for service, url in urls.items():
                signer = Signer(service, settings.region, url)
                self.routes[service] = (self._transport.pools[url], url, signer)
        return None

    def close(self) -> Deferred[Any]:
        """Fail every call, and fire once every socket is closed."""
        self._closed = True
        self.keyring.close()
        self.outages.close()
        self.clock.stop()
        self._sweeper.cancel()
        for call in list(self.calls):
            call.stop()
        return succeed(None) if self._transport is None else self._transport.close()

    def set_deadline(self, call: "Call", timeout: float) -> None:
        call.deadline = deadline = self.clock.seconds() + timeout
        if deadline < self._next_sweep:
            self._next_sweep = deadline
            self._sweeper.reset(timeout)

    def forget(self, call: "Call") -> None:
        self.calls.pop(call, None)
        if not self.calls:
            self._sweeper.cancel()
            self._next_sweep = math.inf

    def _sweep(self) -> None:
        now, self._next_sweep = self.clock.seconds(), math.inf
        for call in list(self.calls):
            if call not in self.calls or call.deadline == math.inf:
                continue
            if call.deadline <= now + _ROUNDING:
                call.time_out()
            else:
                self.set_deadline(call, call.deadline - now)

    def _probe(self, service: str) -> None:
        """Any answer will do, a denial too, so this needs no permission."""
        if service in self.probes:
            call = self.probes[service]()
        elif service == "sqs":
            call = self.sqs("ListQueues", {"MaxResults": 1}, resource="SQS", attempts=1)
        else:
            call = self.sns(_PROBES[service], {}, resource=service, attempts=1, service=service)
        call.addErrback(lambda _: None)

    def start(
        self, call: "Call", service: str, headers: wire.RequestHeaders, body: bytes
    ) -> Deferred[Any]:
        call.request = (service, headers, body)
        result = call.result = Deferred(call.abandon)
        self.calls[call] = None
        if self._closed:
            call.stop()
        else:
            call.attempt()
        return result


class Call:
    """One call, through its attempts. Not a coroutine, which would cost every call more."""

    request: tuple[str, wire.RequestHeaders, bytes]
    result: Deferred[Any]
    _keys: Keys
    _signed_at: float
    deadline = math.inf
    connection: HttpConnection | None = None
    _pool: Pool | None = None
    """While a request is out."""
    _retry: RetryTimer | None = None
    # Each of these cures is tried once, at no cost in attempts.
    _clock_corrected = False
    _keys_renewed = False

    def __init__(
        self,
        client: AwsClient,
        operation: str,
        resource: str,
        decode: Callable[[Any], Any],
        timeout: float,
        attempts: int,
    ) -> None:
        self._client = client
        self._operation = operation
        self._resource = resource
        self._decode = decode
        self._timeout = timeout
        self._attempts = attempts

    def attempt(self) -> None:
        client = self._client
        client.set_deadline(self, self._timeout)
        if client.routes:
            self._send()
        else:
            client.keyring.load(self._keys_loaded)

    def abandon(self, _: object = None) -> None:
        self._end_attempt()
        if self._retry is not None:
            self._retry.cancel()
        self._client.forget(self)

    def stop(self) -> None:
        if self in self._client.calls:
            self.abandon()
            self.result.errback(errors.stopped(self._operation, self._resource))

    def _keys_loaded(self, error: Exception | None) -> None:
        if self not in self._client.calls:
            return
        if error := error or self._client.set_up_routes():
            self._keys_renewed = False
            self._fail(error)
        else:
            self._send()

    def _send(self) -> None:
        client = self._client
        service, headers, body = self.request
        pool, _, signer = client.routes[service]
        assert client.keyring.settings is not None
        keys = self._keys = client.keyring.settings.keys
        now = self._signed_at = client.reactor.seconds() + client.skew
        client.counters["api_calls", self._operation] += 1
        self._pool = pool
        pool.post(header_lines(signer.sign(keys, now, headers, body)), body, self)

    def answered(self, code: int, headers: dict[bytes, bytes], body: bytearray) -> None:
        self._pool = None
        outages = self._client.outages
        if outages.failures and code < 500:
            outages.answered(self.request[0])
        if code != 200:
            self._rejected(Response(code, headers), bytes(body))
            return
        try:
            value = self._decode(body)
        except Exception as error:
            self._unavailable("MalformedResponse", f"{type(error).__name__}: {error}")
            return
        if type(value) is dict and value.get("Failed"):
            value["RequestId"] = wire.read_request_id(Response(code, headers))
        # Handlers run from here, and their memory should reuse this rather than add to it.
        body.clear()
        del self._client.calls[self]
        # The canceller makes a cycle of the two; break it, so that the body is freed at once.
        result = self.result
        del self.result, self.request
        result.callback(value)

    def _rejected(self, response: Response, body: bytes) -> None:
        code, detail = wire.read_error(response, body)
        detail = self._keys.redact(detail)
        keyring = self._client.keyring
        if code in errors.MAYBE_SKEWED and self._correct_clock(response):
            self._send()
        elif code in errors.STALE_CREDENTIALS and keyring.renewable and not self._keys_renewed:
            self._keys_renewed = True
            keyring.renew(self._keys, self._keys_loaded)
        elif (
            code in errors.EXPIRED_CREDENTIALS and keyring.settings and keyring.settings.recheck_in
        ):
            self._unavailable(code, detail)  # The provider will have new ones in time.
        else:
            status, service = response.code, self.request[0]
            call = (self._operation, self._resource, code, detail)
            error = errors.classify(*call, status, wire.read_request_id(response))
            if status >= 500:
                self._client.outages.failed(service, error)
            elif (
                service == "sqs"
                and isinstance(error, NotFound)
                and self._client.is_expected(self._resource)
            ):
                error = AwsUnavailable(*call, error.request_id)
            self._fail(error)

    def _correct_clock(self, response: Response) -> bool:
        date = parsedate_tz(response.header(b"date") or "")
        if self._clock_corrected or date is None:
            return False
        server_time = mktime_tz(date)
        if abs(server_time - self._signed_at) < SKEW_TOLERANCE:
            return False
        self._client.skew = server_time - self._client.reactor.seconds()
        self._clock_corrected = True
        return True

    def disconnected(self, reason: str) -> None:
        self._pool = None
        url = self._client.routes[self.request[0]][1]
        self._unavailable("ConnectionFailed", f"{url}: {reason}")

    def time_out(self) -> None:
        awaited = "credentials" if self._pool is None else "complete answer"
        self._unavailable("Timeout", f"no {awaited} in {self._timeout:g} s")

    def _unavailable(self, code: str, detail: str) -> None:
        error = AwsUnavailable(self._operation, self._resource, code, detail)
        if self._client.routes:
            self._client.outages.failed(self.request[0], error)
        self._fail(error)

    def _fail(self, error: Exception) -> None:
        client = self._client
        retry = self._retry or RetryTimer(client.clock, client.random, self.attempt, RETRY)
        if isinstance(error, Unavailable) and retry.failures + 1 < self._attempts:
            self._end_attempt()
            self._retry = retry
            retry.failed()
        else:
            self.abandon()
            self.result.errback(error)

    def _end_attempt(self) -> None:
        self._client.keyring.forget(self._keys_loaded)
        self.deadline = math.inf
        if self._pool is not None:
            self._pool.abort(self)
            self._pool = None
