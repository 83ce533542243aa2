"""Open long polls. They hold the only timers in the account."""

import math
from collections import OrderedDict
from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime

from twisted_stream.embedded.aws.messages import Json
from twisted_stream.embedded.aws.queue import Queue

# Tries a receive, and returns its answer: empty if there was nothing.
Attempt = Callable[[], Json]


class Polls:
    """Keeps long polls open until a message shows or their wait is over."""

    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self._open: dict[Queue, OrderedDict[Deferred[Json], tuple[Attempt, IDelayedCall]]] = {}
        self._alarms: dict[Queue, tuple[float, IDelayedCall]] = {}
        self._changed: dict[Queue, None] = {}

    def open(self, queue: Queue, wait: float, attempt: Attempt) -> Deferred[Json]:
        """Fires with the first answer that has messages, or empty after `wait`. Cancellable."""
        poll: Deferred[Json] = Deferred(lambda poll: self._close(queue, poll))
        timeout = self._clock.callLater(wait, self._answer, queue, poll, {})
        self._open.setdefault(queue, OrderedDict())[poll] = (attempt, timeout)
        self._set_alarm(queue)
        return poll

    def notice(self, queue: Queue) -> None:
        if queue in self._open:
            self._changed[queue] = None

    def serve(self) -> None:
        """Offer what changed to the oldest polls. Run between calls, so a batch arrives whole."""
        while self._changed:
            queue, _ = self._changed.popitem()
            while polls := self._open.get(queue):
                poll, (attempt, _timeout) = next(iter(polls.items()))
                answer = attempt()
                if not answer:
                    break
                self._answer(queue, poll, answer)
            self._set_alarm(queue)

    def end(self, queue_name: str | None) -> None:
        ending = [
            (queue, poll)
            for queue, polls in self._open.items()
            for poll in polls
            if queue_name in (None, queue.name)
        ]
        for queue, poll in ending:
            if not poll.called:
                self._answer(queue, poll, {})

    def _answer(self, queue: Queue, poll: Deferred[Json], answer: Json) -> None:
        self._close(queue, poll)
        poll.callback(answer)

    def _close(self, queue: Queue, poll: Deferred[Json]) -> None:
        _, timeout = self._open[queue].pop(poll)
        if timeout.active():
            timeout.cancel()
        if not self._open[queue]:
            del self._open[queue]
            self._set_alarm(queue)

    def _set_alarm(self, queue: Queue) -> None:
        due = queue.next_reveal() if queue in self._open else math.inf
        if queue in self._alarms:
            if self._alarms[queue][0] == due:
                return
            self._alarms.pop(queue)[1].cancel()
        if due < math.inf:
            delay = max(0.0, due - self._clock.seconds())
            self._alarms[queue] = (due, self._clock.callLater(delay, self._ring, queue))

    def _ring(self, queue: Queue) -> None:
        del self._alarms[queue]
        self.notice(queue)
        self.serve()
