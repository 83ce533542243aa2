"""Running one case: each contender in a process of its own, taking turns round by round."""

import contextlib
import itertools
import resource
import statistics
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import contenders
from benchmarks.cases import BASELINE, OURS
from benchmarks.database import Database
from benchmarks.profiling import Profiler
from benchmarks.worker import PATIENCE, Failed, Worker, environment

_MAX_ROUND_BYTES = 200_000_000
_IDLE_SECONDS = 21  # outlasts one long poll
_serials = itertools.count()


@dataclass(frozen=True)
class Settings:
    folder: Path
    repeats: int | None = None
    scale: float = 1
    profiler: Profiler | None = None


class Entrant:
    """One contender in one case. It keeps its process and queues from round to round."""

    def __init__(self, label, case, broker, settings):
        self.label = label
        self.case = case = case.baseline if label == BASELINE else case
        self.samples = []
        self.error = None
        self.rate = 0.0
        self._contender = OURS if label == BASELINE else label
        self._broker = broker
        self._settings = settings
        self._profiler = settings.profiler if label == OURS else None
        self._worker = self._job = None
        self._sent = 0

    @property
    def seconds(self):
        """How long a round should last."""
        return (1 if self.case.headline else 0.5) * self._settings.scale

    def start(self, backlog=None):
        """Start the worker, and wait until it has handled a message from every subscription."""
        job = self._prepare()
        self._sent = count = backlog or job.subscriptions
        if job.role == "consume":
            self._fill(count)
        self._worker = worker = Worker(contenders.command(self._contender, job), job)
        worker.connect()
        worker.sample(expect=count)
        if job.role != "consume":
            worker.tell(produce=count)
        seconds = worker.finish_time(PATIENCE + count / 1000) - worker.started
        self._settle()
        return seconds

    def warm_up(self):
        """Unrecorded rounds of growing size, which also find the contender's rate."""
        count = max(20, self._job.subscriptions)
        while True:
            self.rate = self.round(count)["rate"]
            if count / self.rate > self.seconds / 5 or count >= self._most:
                return
            count = min(count * 10, self._size_for(self.seconds / 3))

    def throughput(self):
        fixed = self.case.messages and self._scaled(self.case.messages)
        sample = self.round(fixed or self._size_for(self.seconds))
        self.rate = sample["rate"]
        return sample

    def latency(self, load):
        count = max(int(load * self.seconds * 4), 2)
        self._worker.sample(expect=count)
        self._sent += count
        self._broker.feed(self._job, count, load)
        self._worker.finish_time()
        milliseconds = [each / 1000 for each in self._settle()["latencies"]]
        cuts = statistics.quantiles(milliseconds, n=100, method="inclusive")
        return {"messages": count, "load": load, "p50": cuts[49], "p99": cuts[98]}

    def usage(self):
        return self._worker.sample()["cpu"], self._broker.usage(self._job)["calls"]

    def cold(self):
        count = self._scaled(self.case.messages)
        seconds = self.start(count)
        sample = {"messages": count, "memory": self._worker.peak_memory / 1e6}
        self.finish()
        return sample | ({"start-up": seconds} if self.case.messages == 1 else {})

    def round(self, count):
        """Everything from an idle worker facing `count` messages to the last one's ack."""
        worker, job = self._worker, self._job
        before = worker.sample(expect=count)
        self._sent += count
        # Frozen, so that it meets a whole backlog and the filling takes no core from it.
        with worker.frozen():
            if job.role in ("consume", "relay"):
                self._fill(count)
            else:
                worker.tell(produce=count)
            server, began = self._broker.usage(job), time.monotonic()
        seconds = self._finish_time(count) - began
        cpu = self._settle()["cpu"] - before["cpu"]
        sample = _per_message(count, seconds, cpu, server, self._broker.usage(job))
        if job.role == "test":  # it never reaches the server
            sample = {figure: sample[figure] for figure in ("messages", "rate", "cpu")}
        return sample | {"memory": worker.peak_memory / 1e6}

    def redrive(self):
        """The command cannot be warmed up, so a run that moves one message is taken off."""
        count = self._scaled(self.case.messages)
        empty, full = self._run_redrive(1), self._run_redrive(1 + count)
        seconds, cpu = full[0] - empty[0], full[1] - empty[1]
        return _per_message(count, seconds, cpu, empty[2], full[2])

    def profiled(self):
        if self._profiler and self._worker:
            return self._profiler.watching(self.case, self._worker.process)
        return contextlib.nullcontext()

    def finish(self):
        """Kill the worker, so that no graceful stop can help it, and check what is left."""
        job, broker = self._job, self._broker
        if job is None:
            return
        if self._worker:
            time.sleep(0.1)
            self._worker.kill()
        self._worker = self._job = None
        targets = [job.target] if job.target else []
        left, arrived = broker.depth(job, job.sources), broker.depth(job, targets)
        broker.forget(targets + (job.sources if left else []))
        if left:
            raise Failed(f"{left} of {self._sent} messages are still in the queue")
        if targets and arrived != self._sent:
            raise Failed(f"{arrived} of {self._sent} messages reached their destination")

    @contextlib.contextmanager
    def guarded(self):
        """A failure ends this contender's part in the case, and voids its figures."""
        try:
            yield
        except Failed as error:
            self.error, self.samples = self.error or str(error), []

    def _prepare(self):
        name = f"{self.label}{next(_serials)}"
        control = str(self._settings.folder / f"{name}.socket")
        profile = self._profiler and self._profiler.worker_output(self.case)
        job = replace(self.case.job, name=name, control=control, profile=profile)
        self._job = self._broker.prepare(job)
        return self._job

    def _fill(self, count):
        self._broker.fill(self._job, count, contenders.body(self._contender, self._job))

    def _finish_time(self, count):
        return self._worker.finish_time()

    def _settle(self):
        self._broker.await_settlement(self._job)
        after = self._worker.sample()
        if after["handled"] != self._sent:
            raise self._worker.failure(f"it handled {after['handled']} messages of {self._sent}")
        return after

    def _run_redrive(self, count):
        job = self._prepare()
        self._sent = count
        self._fill(count)
        server, cpu, began = self._broker.usage(job), _children_cpu(), time.monotonic()
        done = subprocess.run(
            contenders.redrive_command(job),
            env=environment(job),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        seconds, cpu = time.monotonic() - began, _children_cpu() - cpu
        if done.returncode:
            raise Failed(f"redrive exited with {done.returncode}: {done.stderr[-2000:]}")
        usage = self._broker.usage(job)
        usage["cpu"] -= server["cpu"]
        self.finish()
        return seconds, cpu, usage

    @property
    def _most(self):
        return _MAX_ROUND_BYTES // self._job.size

    def _size_for(self, seconds):
        # A backlog that is shallow for so many handlers or queues would time only their ramp.
        least = self._scaled(4 * (self._job.concurrency or 0) + 200 * self._job.subscriptions)
        return min(max(int(self.rate * seconds), least), self._most)

    def _scaled(self, count):
        return max(int(count * min(self._settings.scale, 1)), 1)


class DatabaseEntrant(Entrant):
    """One with a database of its own, in which each message handled must leave one row."""

    _database = None

    def finish(self):
        try:
            super().finish()
            counted = self._database and self.case.job.inbox
            if counted and (effects := self._database.effects()) != self._sent:
                raise Failed(f"{self._sent} messages left {effects} rows")
        finally:
            database, self._database = self._database, None
            if database:
                database.close()

    def _prepare(self):
        self._database = Database(is_ours=self._contender == OURS)
        self._job = job = replace(super()._prepare(), database=self._database.url)
        if job.delayed:
            self._database.fill(job, self._scaled(job.delayed), delay=24 * 3600)
        return job


class RelayEntrant(DatabaseEntrant):
    """A relay calls no handler, so its round ends when its table is empty."""

    def start(self):
        job = self._prepare()
        self._worker = Worker(contenders.command(self._contender, job), job)
        self._worker.connect()
        self._worker.sample()
        self.round(1)

    def _fill(self, count):
        self._database.fill(self._job, count)

    def _finish_time(self, count):
        return self._worker.patiently(self._database.empty_time, PATIENCE + count / 1000)

    def _settle(self):
        return self._worker.sample()


def _children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _per_message(count, seconds, cpu, server_before, server_after):
    sample = {
        "messages": count,
        "rate": count / seconds,
        "cpu": cpu / count * 1e6,
        "server": (server_after["cpu"] - server_before["cpu"]) / count * 1e6,
    }
    if server_after["calls"] is not None:
        sample["calls"] = (server_after["calls"] - server_before["calls"]) / count
    return sample


def run_case(case, labels, broker, settings):
    """Return each contender's samples, or its error."""
    job = case.job
    kind = RelayEntrant if job.role == "relay" else DatabaseEntrant if job.inbox else Entrant
    entrants = [kind(label, case, broker, settings) for label in labels]
    try:
        for entrant in entrants:
            if _step(case, entrant) not in (Entrant.cold, Entrant.redrive):
                with entrant.guarded():
                    entrant.start()
                    entrant.warm_up()
        if case.trial == "idle":
            _watch_idle(entrants, _IDLE_SECONDS * min(settings.scale, 1))
        else:
            _take_turns(case, entrants, settings)
    finally:
        for entrant in entrants:
            with entrant.guarded():
                entrant.finish()
    return {e.label: {"samples": e.samples, "error": e.error} for e in entrants}


def _step(case, entrant):
    if case.trial == "redrive":
        return Entrant.redrive if entrant.label == OURS else Entrant.throughput
    return getattr(Entrant, case.trial, None)


def _take_turns(case, entrants, settings):
    repeats = settings.repeats or (5 if case.headline else 1 if case.opt_in else 3)
    rates = [entrant.rate for entrant in entrants if not entrant.error]
    arguments = [case.load or min(rates, default=0) / 2] if case.trial == "latency" else []
    with contextlib.ExitStack() as profiles:
        for entrant in entrants:
            if not entrant.error:
                profiles.enter_context(entrant.profiled())
        for repeat in range(repeats):
            first = repeat % len(entrants)
            for entrant in entrants[first:] + entrants[:first]:
                if not entrant.error:
                    with entrant.guarded():
                        entrant.samples.append(_step(case, entrant)(entrant, *arguments))


def _watch_idle(entrants, seconds):
    """All at once, since idle workers do not disturb each other."""
    time.sleep(seconds / 20)
    before = {entrant: entrant.usage() for entrant in entrants if not entrant.error}
    time.sleep(seconds)
    for entrant, (cpu, calls) in before.items():
        cpu_now, calls_now = entrant.usage()
        sample = {"idle cpu": (cpu_now - cpu) / seconds * 100}
        if calls is not None:
            sample["idle calls"] = (calls_now - calls) / seconds * 60
        entrant.samples.append(sample)
