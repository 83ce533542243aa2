"""What fails a test by itself: an error that it did not expect, and a retry without end."""

import traceback
from collections import Counter
from typing import Any

from twisted.logger import LogEvent, formatEvent
from twisted.python.failure import Failure

from twisted_stream.context import Handled
from twisted_stream.errors import ConfigError, DecodeError
from twisted_stream.outcome import RETRY
from twisted_stream.testing.clock import Runaway, SteppedClock

MAX_INSTANT_RETRIES = 200


class Alarms:
    """Gathers errors as the clock runs, and raises the unexpected ones in the test."""

    def __init__(self, clock: SteppedClock, test_case: Any) -> None:
        self.failure: type[Exception] = getattr(test_case, "failureException", AssertionError)
        self._expected: tuple[type[BaseException], ...] = ()
        self.errors: list[BaseException] = []
        self._clock = clock
        self._flush_logged = getattr(test_case, "flushLoggedErrors", lambda *types: None)
        self._seen: set[int] = set()
        self._unchecked: list[tuple[str, BaseException]] = []
        self._logged_types: set[type[BaseException]] = set()
        self._retries: Counter[tuple[str, object]] = Counter()
        self._retries_at = 0.0
        self._endless: str | None = None

    def expect(self, types: tuple[type[BaseException], ...]) -> None:
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
            raise ConfigError("expect_errors takes exception classes, such as KeyError")
        self._expected += types

    def on_log(self, event: LogEvent) -> None:
        """Hooks have no other way to report. Another ``TestApp`` logs in turns of its own."""
        failure = event.get("log_failure")
        if failure is not None and self._clock.depth:
            self._note(formatEvent(event), failure.value)

    def on_fatal(self, failure: Failure) -> None:
        assert failure.value is not None
        self._note("the service stopped itself", failure.value)

    def on_handled(self, handled: Handled, capped: bool) -> None:
        error = handled.error
        if error is not None and not (isinstance(error, DecodeError) and handled.payload is None):
            self._note(f"{handled.subscriber}: attempt {handled.attempt} failed", error)
        if handled.outcome == RETRY and not capped:
            self._count_retry(handled)

    def forgive(self, error: BaseException) -> None:
        """The test is told of this one in another way."""
        self._unchecked = [each for each in self._unchecked if each[1] is not error]

    def check_progress(self) -> None:
        if self._endless is not None:
            endless, self._endless = self._endless, None
            raise Runaway(endless)

    def check_errors(self) -> None:
        if self._logged_types:
            # Either way trial must not report them: they are expected, or reported here.
            self._flush_logged(*self._logged_types)
            self._logged_types.clear()
        unchecked, self._unchecked = self._unchecked, []
        for what, error in unchecked:
            if not isinstance(error, self._expected):
                raise self.failure(
                    f"{what}; if the test means that to happen, first call "
                    f"expect_errors({type(error).__name__})\n\n"
                    + "".join(traceback.format_exception(error))
                ) from None

    def _note(self, what: str, error: BaseException) -> None:
        self._logged_types.add(type(error))
        if id(error) not in self._seen:
            self._seen.add(id(error))
            self.errors.append(error)
            self._unchecked.append((what, error))

    def _count_retry(self, handled: Handled) -> None:
        if self._retries_at != self._clock.seconds():
            self._retries_at = self._clock.seconds()
            self._retries.clear()
        key = (handled.subscriber, handled.message.id)
        self._retries[key] += 1
        if self._retries[key] == MAX_INSTANT_RETRIES:
            self._retries.clear()
            self._endless = (
                f"{handled.subscriber} retried one message {MAX_INSTANT_RETRIES} times with no "
                "delay, and would for ever; set max_attempts, or return Outcome.retry_after(delay)"
            )
