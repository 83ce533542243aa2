"""``redrive``: move dead letters back, each by a confirmed copy and then a delete."""

import math
from argparse import Namespace
from collections import Counter
from functools import partial

from twisted.internet.defer import CancelledError
from twisted.internet.task import deferLater

from twisted_stream.errors import BrokerError, ConfigError, PublishTimeout, StreamError, Unavailable
from twisted_stream.headers import DEAD_REASON, DEAD_SOURCE, HISTORY, REDRIVE, TOPIC_SOURCE
from twisted_stream.interfaces import Delivery, Outgoing
from twisted_stream.ops.cli.courier import Courier, HeldBack
from twisted_stream.ops.cli.letters import history_of, matches
from twisted_stream.ops.cli.naming import find, find_source, refuse_if_live
from twisted_stream.ops.cli.reader import WINDOW, Reader
from twisted_stream.ops.cli.session import Session, existing, uninterrupted
from twisted_stream.ops.cli.terminal import Exit, ProgressBar, counted, remark, show, show_json
from twisted_stream.runtime.destinations import Place, Route

MAX_ERRORS_SHOWN = 10
_SHED = HISTORY | {REDRIVE}
_CATCH_UP = 0.05
"""Timers fire late, so the pace may make up for this much, and no more."""

_WHY_LEFT = {
    "unmatched": "not matched",
    "no_source": "no known source queue; give --to",
    "failed": "the copy was refused or not confirmed",
    "held_back": "behind a message of their group that stays",
    "late": "arrived after the start",
    "unseen": "not reached (about)",
}
_BEHIND_THE_FIRST = "a FIFO queue shows at most 10 messages of a group while the first one stays"
_WITH_ANOTHER_READER = (
    "the broker counted more messages than it gave out; another reader may have them, or on SQS "
    "a killed run until its --lease is over; run the command again"
)


async def redrive(session: Session, options: Namespace) -> Exit:
    place = find(session, options.queue, options.broker, topic=False)
    await session.reach(place.broker)
    target = None
    if options.to is not None:
        target = find(
            session,
            options.to,
            options.to_broker,
            topic=options.topic or None,
            near=place.broker,
            option="--to-broker",
        )
        if await _is_same_queue(session, place, target):
            raise ConfigError(f'--to names "{options.queue}" itself; give another destination')
    elif options.topic or options.to_broker:
        raise ConfigError("--topic and --to-broker describe the destination; give --to as well")
    else:
        refuse_if_live(session.service, place)
    return await _Redrive(session, place, options).run(target)


async def _is_same_queue(session: Session, one: Place, other: Place) -> bool:
    if one.identity != other.identity:
        return False
    if one.address.name == other.address.name:
        return True
    kind, broker = session.config.kinds[one.broker], session.service.brokers[one.broker]
    first = await session.timely(kind.identify(broker, one.address), broker.problem)
    return first == await session.timely(kind.identify(broker, other.address), broker.problem)


class _Redrive:
    """One run of the command, which accounts for every message that it meets."""

    _progress: ProgressBar

    def __init__(self, session: Session, place: Place, options: Namespace) -> None:
        self._session = session
        self._options = options
        self._reader = Reader(session, place, options.lease)
        self._courier = Courier(session)
        self._target: Route | None = None
        self._own_queue: Route | None = None
        """Set where a message must not be handed back, and so stays by way of a copy."""
        self._routes: dict[str, Route | StreamError | None] = {}
        self._blocked_keys: set[str] = set()
        self._chosen = 0
        self._next_turn = 0.0
        self._moved: Counter[str] = Counter()
        self._left: Counter[str] = Counter()
        self._errors: dict[str, None] = {}

    async def run(self, target: Place | None) -> Exit:
        reader = self._reader
        try:
            await self._prepare(target)
            interrupted = await self._pass()
        finally:
            await uninterrupted(reader.close())
        self._report(interrupted)
        if interrupted:
            raise CancelledError
        if reader.error:
            raise reader.error
        was_withheld = reader.shortfall and reader.unseen and self._chosen != self._options.limit
        failed = was_withheld or self._left["failed"] or self._left["no_source"]
        return Exit.FAILED if failed else Exit.OK

    async def _prepare(self, target: Place | None) -> None:
        reader, options = self._reader, self._options
        await reader.open()
        if reader.can.delivery_limit is not None and not options.risk_delivery_limit:
            if options.dry_run or options.match or reader.can.ordered:
                reader.refuse_if_limited("reading a message that stays")
            self._own_queue = await self._session.route_to(reader.place)
        if target is not None:
            self._target = await self._route_to(target.for_copies())
        if options.rate:
            reader.window = min(WINDOW, math.ceil(options.rate))

    async def _pass(self) -> bool:
        """Returns whether it was interrupted."""
        reader, options, courier = self._reader, self._options, self._courier
        total = reader.can.backlog
        if options.limit and not options.match:
            total = min(options.limit, total or options.limit)
        self._progress = ProgressBar(self._session.reactor, total)
        interrupted = False
        try:
            while self._chosen != options.limit:
                await courier.room()
                most = options.limit and options.limit - self._chosen
                delivery = await reader.take(most, self._left.total())
                if delivery is None:
                    break
                await self._handle(delivery)
            if reader.error:
                courier.withhold()
            await courier.finish()
        except CancelledError:
            interrupted = True
            courier.withhold()
            await courier.finish()
        finally:
            self._progress.close()
        if self._own_queue is not None:
            await uninterrupted(self._renew(self._own_queue))
        return interrupted

    async def _handle(self, delivery: Delivery) -> None:
        try:
            await self._move(delivery)
        except BrokerError as error:
            # Its payload could not be read.
            if isinstance(error, Unavailable):
                self._reader.cut_short(error)
            self._fail(delivery, error)

    async def _move(self, delivery: Delivery) -> None:
        reader, wanted = self._reader, self._options.match
        content = await reader.content_of(delivery) if wanted else None
        if content and not matches(content, reader.kind, wanted):
            return self._leave(delivery, "unmatched")
        route = self._target or await self._route_home(delivery)
        if route is None:
            return self._leave(delivery, "no_source")
        if isinstance(route, StreamError):
            return self._fail(delivery, route)
        # Only this broker is known to follow its pointers.
        if route.broker == reader.place.broker or self._options.dry_run:
            content = None
        else:
            content = content or await reader.content_of(delivery)
        lane = delivery.key if route.address.fifo or self._reader.can.ordered else None
        if lane not in self._blocked_keys and not self._options.dry_run:
            await self._wait_for_turn()
        # Asked again, since the group's copy in flight may have failed during the wait.
        if lane in self._blocked_keys:
            return self._leave(delivery, "held_back")
        self._chosen += 1
        if self._options.dry_run:
            self._reader.keep(delivery)
            return self._count_as_moved(route)
        copy = Outgoing.copy_of(delivery, shed=_SHED, content=content)
        copy.optional_headers = self._reader.stamp
        if delivery.stable_id is not None:
            # New to the destination, yet the same if a killed run's copy is sent again.
            copy.default_dedup_id = f"redrive:{delivery.stable_id}"
        return self._courier.send(route, copy, lane, partial(self._copied, delivery, route))

    async def _route_home(self, delivery: Delivery) -> Route | StreamError | None:
        source = history_of(delivery, self._reader.kind).source
        if not source or source.startswith(TOPIC_SOURCE):
            return None
        if source not in self._routes:
            try:
                place = find_source(self._session, source, self._reader.place)
                place = place.for_copies(returning=True)
                is_here = place.identity == self._reader.place.identity
                self._routes[source] = None if is_here else await self._route_to(place)
            except StreamError as error:
                self._routes[source] = error
        return self._routes[source]

    async def _route_to(self, place: Place) -> Route:
        await self._session.reach(place.broker)
        return await self._session.route_to(existing(place))

    async def _wait_for_turn(self) -> None:
        if rate := self._options.rate:
            now = self._session.reactor.seconds()
            turn = max(self._next_turn or now, now - _CATCH_UP)
            self._next_turn = turn + 1 / rate
            if turn > now:
                await deferLater(self._session.reactor, turn - now)

    def _copied(self, delivery: Delivery, route: Route, error: BaseException | None) -> None:
        if error is None:
            self._count_as_moved(route)
            self._reader.remove(delivery)
        elif isinstance(error, HeldBack):
            self._leave(delivery, "held_back")
        else:
            self._fail(delivery, error)

    def _count_as_moved(self, route: Route) -> None:
        self._moved[route.address.name] += 1
        self._progress.advance()

    def _fail(self, delivery: Delivery, error: BaseException) -> None:
        if isinstance(error, PublishTimeout):
            self._reader.cut_short(error)
        elif len(self._errors) < MAX_ERRORS_SHOWN:
            self._errors[str(error)] = None
        self._leave(delivery, "failed")

    def _leave(self, delivery: Delivery, why: str) -> None:
        self._left[why] += 1
        self._progress.advance()
        if delivery.key is not None:
            self._blocked_keys.add(delivery.key)
        self._reader.keep(delivery)

    async def _renew(self, own_queue: Route) -> None:
        """Replace what stays with fresh copies, since handing it back counts toward the limit."""

        def copied(delivery: Delivery, error: BaseException | None) -> None:
            if error is None:
                self._reader.remove(delivery)
            else:
                self._reader.cut_short(StreamError(f"messages had to be handed back: {error}"))
                failures.append(error)

        failures: list[BaseException] = []
        for delivery in await self._reader.stop():
            await self._courier.room()
            if failures:
                break
            copy = Outgoing.copy_of(delivery, shed=frozenset())
            history = history_of(delivery, self._reader.kind)
            # What the broker noted of the message would not survive the copy.
            noted = {DEAD_SOURCE: history.source, DEAD_REASON: history.reason}
            copy.optional_headers = {name: value for name, value in noted.items() if value}
            self._courier.send(own_queue, copy, None, partial(copied, delivery))
        await self._courier.finish()

    def _report(self, interrupted: bool) -> None:
        reader, dry_run, moved = self._reader, self._options.dry_run, self._moved.total()
        self._left["late"] = reader.late
        seen = moved + self._left.total() - reader.late
        self._left["unseen"] = reader.unseen + reader.received - reader.late - seen
        was_stopped = interrupted or reader.error or self._chosen == self._options.limit
        fell_short = self._left["unseen"] and not was_stopped
        name = reader.place.address.name
        if self._options.json:
            left = {why: self._left[why] for why in _WHY_LEFT}
            result = {"queue": name, "dry_run": dry_run, "moved": moved, "to": self._moved}
            errors = [*self._errors, *([str(reader.error)] if reader.error else [])]
            show_json(result | {"left": left, "errors": errors})
        else:
            verb = ("would move at least" if fell_short else "would move") if dry_run else "moved"
            show(f'{verb} {counted(moved)} from "{name}"')
            for destination, number in self._moved.items():
                show(f'{number:>9,} to "{destination}"')
            for why, words in _WHY_LEFT.items():
                if self._left[why]:
                    show(f"{self._left[why]:>9,} left: {words}")
        for error in self._errors:
            remark(error)
        if reader.shortfall and not was_stopped:
            remark(reader.shortfall)
        elif fell_short:
            is_blocked = reader.can.ordered and (dry_run or self._blocked_keys)
            remark(_BEHIND_THE_FIRST if is_blocked else _WITH_ANOTHER_READER)
