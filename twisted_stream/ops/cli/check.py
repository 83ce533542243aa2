"""``check``: all that a start would find wrong, with nothing consumed or created."""

from argparse import Namespace
from collections.abc import Coroutine, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from twisted.internet.defer import Deferred, FirstError, gatherResults

from twisted_stream.app import App
from twisted_stream.declaration.subscriber import NO_DATABASE
from twisted_stream.errors import AccessDenied, ConfigError, NotFound, StreamError
from twisted_stream.interfaces import Address, name_of
from twisted_stream.ops.assembly import build_brokers
from twisted_stream.ops.cli.reader import Abstainer
from twisted_stream.ops.cli.session import EMBEDDED, Session, existing
from twisted_stream.ops.cli.terminal import Exit, counted, show, show_json
from twisted_stream.ops.config import Config
from twisted_stream.ops.names import doubts_about_names
from twisted_stream.ops.tracing import enable_tracing
from twisted_stream.runtime.bindings import Binding, bind
from twisted_stream.runtime.consume.policy import IN_PLACE, Policy
from twisted_stream.runtime.destinations import Place
from twisted_stream.runtime.service import StreamService
from twisted_stream.runtime.sharing import subscriptions_of

Status = Literal["ok", "note", "problem"]
Verdict = tuple[Status, str]

_WILL_BE_CREATED: Verdict = ("note", "will be created")


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    subject: str
    status: Status
    detail: str


async def check(reactor: Any, config: Config, app: App, options: Namespace) -> Exit:
    # Without the subscribers, of which the service would report only the first that is wrong.
    bare = StreamService(App(app.name), build_brokers(config), names=config.names, reactor=reactor)
    async with Session(config, bare, options.timeout).running() as session:
        findings = await _Check(session).run(app)
    problems = sum(finding.status == "problem" for finding in findings)
    if options.json:
        show_json({"ok": not problems, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            detail = f": {finding.detail}" if finding.detail else ""
            show(f"{finding.status:<9}{finding.subject}{detail}")
        show(counted(problems, "problem") if problems else "no problems")
    return Exit.FAILED if problems else Exit.OK


class _Check:
    """Tries each thing that the app and the config name, side by side."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._remarks: list[Finding] = []
        session.on_caveat = lambda at, text: self._remarks.append(Finding(f'"{at}"', "note", text))
        self._reached: set[str] = set()
        self._created: set[tuple[str, bool, str]] = set()

    async def run(self, app: App) -> list[Finding]:
        brokers = self._session.service.brokers
        findings = await _findings((f"broker {name}", self._broker(name)) for name in brokers)
        bindings = self._mount(app, findings)
        doubts = doubts_about_names(self._session.config, app)
        findings += [Finding("[names]", "note", doubt) for doubt in doubts]
        checks: list[tuple[str, Coroutine[Any, Any, Verdict]]] = []
        for binding in bindings:
            who = f"subscriber {binding.name}"
            source = binding.source
            made = [source, binding.dead_letter]
            self._created |= {each.identity for each in made if each and each.address.create}
            checks.append((f'{who}, source "{source.address.name}"', self._source(binding)))
            dead = binding.dead_letter and binding.dead_letter.for_copies()
            others = [("dead letters", dead), ("replies", binding.reply_to)]
            others += [("topic", each) for each in binding.topics]
            for role, place in others:
                if place is not None:
                    checks.append((f'{who}, {role} "{place.address.name}"', self._target(place)))
        for destination in dict.fromkeys(each.destination for each in app.publications):
            checks.append((f'destination "{name_of(destination)}"', self._declared(destination)))
        if self._session.config.database or app.uses_database:
            checks.append(("[database]", self._database(app)))
        if http := self._session.config.http:
            checks.append(("[http]", self._http(http.listen)))
        if self._session.config.tracing.enabled:
            checks.append(("[tracing]", self._tracing()))
        return findings + await _findings(checks) + self._remarks

    def _mount(self, app: App, findings: list[Finding]) -> list[Binding]:
        session, tuning, bindings = self._session, self._session.config.tuning, []
        for subscriber in app.subscribers():
            try:
                changes = tuning.pop(subscriber.name, None)
                bindings.append(bind(subscriber, session.destinations, changes))
            except ConfigError as error:
                detail = str(error).removeprefix(str(subscriber.mistake("")))
                findings.append(Finding(f"subscriber {subscriber.name}", "problem", detail))
        try:
            subscriptions_of(bindings)
        except ConfigError as error:
            findings.append(Finding("shared sources", "problem", str(error)))
        for name in tuning:
            findings.append(Finding(f"[subscribers.{name}]", "problem", "no such subscriber"))
        return bindings

    async def _broker(self, name: str) -> Verdict:
        await self._session.connect(name)
        self._reached.add(name)
        if self._session.config.brokers[name].is_embedded:
            return "note", EMBEDDED
        return "ok", self._session.service.brokers[name].describe()["host"]

    async def _database(self, app: App) -> Verdict:
        from twisted_stream.ops.cli.database import examine

        session = self._session
        if session.config.database is None:
            if any(each.options["inbox"] for each in app.subscribers()):
                raise ConfigError(NO_DATABASE)
            return "note", "there is none, so this service will not relay the app's outbox"
        thread = session.service.plugin_host.executors.workers("database", 1)
        asking = thread.submit(examine, session.config, app.name)
        thread.stop()
        label, remarks = await session.timely(asking, lambda: None)
        self._remarks += [Finding("[database]", "note", remark) for remark in remarks]
        return "ok", str(label)

    async def _http(self, listen: str) -> Verdict:
        from twisted_stream.ops.http import attach_http

        # Nothing listens, since the service is never started: a running one may have the port.
        attach_http(self._session.service, listen)
        return "ok", ""

    async def _tracing(self) -> Verdict:
        enable_tracing(self._session.service)
        return "ok", ""

    async def _declared(self, destination: Address | str) -> Verdict:
        return await self._target(self._session.destinations.locate(destination))

    async def _target(self, place: Place) -> Verdict:
        if place.broker not in self._reached:
            return _unreached(place)
        try:
            await self._session.route_to(existing(place))
        except NotFound as error:
            if place.address.is_creatable and not place.address.create:
                return "note", str(error)
            if place.address.is_creatable or place.identity in self._created:
                return _WILL_BE_CREATED
            raise
        return "ok", ""

    async def _source(self, binding: Binding) -> Verdict:
        place = binding.source
        address, broker = place.address, self._session.service.brokers[place.broker]
        if place.broker not in self._reached:
            return _unreached(place)
        verdict: Verdict = ("ok", "")
        kind = self._session.config.kinds[place.broker]
        can = kind.capabilities_once_created(address)
        if address.is_topic:
            await self._session.timely(kind.check_topic(broker, address), broker.problem)
            verdict = ("note", "not subscribed to, since that would create a queue")
        else:
            recipient = Abstainer()
            recipient.max_attempts = binding.subscriber.options["max_attempts"]
            subscription = broker.subscribe(address.existing(), recipient)
            try:
                found = await self._session.timely(subscription.open(), subscription.problem)
            except NotFound:
                if not address.is_creatable:
                    raise
                verdict = _WILL_BE_CREATED
            else:
                # A start adds a redrive policy to such a queue, if it has none.
                added = can.redrive_target if can and address.create else None
                can = replace(found, redrive_target=found.redrive_target or added)
                if found.redrive_target and binding.subscriber.options["dead_letter"] is None:
                    await self._session.route_to(Place(found.redrive_target, place.broker))
            finally:
                await subscription.close()
        if can is not None:
            policy = Policy.of(binding.subscriber.options, can)
            remarks = [*policy.risks(), *await self._copy_trouble(policy, place)]
            subject = f"subscriber {binding.name}"
            self._remarks += [Finding(subject, "note", remark) for remark in remarks]
        return verdict

    async def _copy_trouble(self, policy: Policy, source: Place) -> list[str]:
        target = policy.source.copy_target
        if policy.copies and target is not None and not (policy.source.delays or target.is_topic):
            try:
                await self._session.route_to(existing(Place(target, source.broker)))
            except AccessDenied as error:
                return [f"retry copies are denied, so retries wait in the process: {error}"]
            except NotFound:
                pass
        was_opened = policy.source.backlog is not None or policy.source.withholds
        return [IN_PLACE] if policy.retries_in_place and was_opened else []


def _unreached(place: Place) -> Verdict:
    return "note", f"not checked, since broker {place.broker} was not reached"


async def _findings(checks: Iterable[tuple[str, Coroutine[Any, Any, Verdict]]]) -> list[Finding]:
    async def finding(subject: str, verdict: Coroutine[Any, Any, Verdict]) -> Finding:
        try:
            return Finding(subject, *await verdict)
        except StreamError as error:
            return Finding(subject, "problem", str(error))

    running = [Deferred.fromCoroutine(finding(*each)) for each in checks]
    try:
        return await gatherResults(running, consumeErrors=True)
    except FirstError as error:
        error.subFailure.raiseException()
