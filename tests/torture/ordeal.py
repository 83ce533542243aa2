"""One run: messages go through a fleet while faults strike, and the ledger is checked."""

import time
from dataclasses import dataclass
from random import Random

from twisted.internet.defer import Deferred

from tests.torture import jobs
from tests.torture.conditions import ORDERED, READ_ONLY
from tests.torture.faults import faults_of
from tests.torture.fleet import Fleet, together
from tests.torture.ledger import Findings, Promises
from tests.torture.targets import opened

REPLICAS = 3
AT_ONCE = 3
"""The most faults that strike together."""
_BUGS = [("retry", "ack"), ("retry", "drop"), ("wait", "retry")]
"""A fate, and what becomes of its retry: a loss, a wrong dead letter and an early retry."""


@dataclass
class Report:
    findings: Findings
    waves: list[list[str]]
    """The faults in their order. Those of a wave struck together."""
    under_load: int
    """How many waves struck while confirmed messages were still to be handled."""
    seconds: float
    problems: list[str]


async def run(
    target, folder, *, messages, seed, conditions=(), clean=False, rounds=1, only=None, plant=False
):
    """Each fault strikes ``rounds`` times, or each of those in ``only``.

    ``clean`` allows only faults that lose no outcome, and then no duplicate. ``plant`` gives the
    app bugs. The seed decides the messages and the faults; their timing is the machine's.
    """
    began = time.monotonic()
    random = Random(f"{seed} {target} {clean} {sorted(conditions)}")
    everything, planted = jobs.draw(messages, random, conditions), {}
    for number, (fate, outcome) in enumerate(_BUGS if plant else [], messages // 2):
        everything[number].fate, planted[number] = fate, outcome
    async with opened(target, conditions, folder) as server:
        faults = faults_of(server)
        names = only or [name for name, fault in faults.items() if fault.is_clean or not clean]
        waves = combine(list(names) * rounds, faults, random)
        fleet = Fleet(server, folder, REPLICAS, impatient=not clean, planted=planted)
        try:
            await fleet.start()
            under_load = 0
            for index, wave in enumerate(waves):
                first, last = (messages * each // len(waves) for each in (index, index + 1))
                struck = [faults[name] for name in wave]
                under_load += await _strike(fleet, struck, everything[first:last], random)
            await fleet.settle()
            await fleet.stop()
            left = await server.left()
        finally:
            await fleet.close()
    waits_in_process = bool(server.conditions & {ORDERED, READ_ONLY})
    findings = fleet.ledger.findings(Promises(server.is_ordered, clean, not waits_in_process))
    # Only a FIFO entry refused inside its batch may fail; the rest outlast every fault.
    problems = fleet.problems + judge(findings, messages * (1 if clean else 0.98), left)
    if clean and (findings.duplicates or left):
        problems.append(f"clean stops caused {findings.duplicates} duplicates, and left {left}")
    return Report(findings, waves, under_load, time.monotonic() - began, problems)


def combine(names, faults, random):
    """Deal the faults into waves, in none of which one comes twice or two need the same thing."""
    random.shuffle(names)
    waves = []
    while names:
        wave, size = {}, random.randint(2, AT_ONCE)
        for name in list(names):
            need = faults[name].needs or name
            if need not in wave and len(wave) < size:
                wave[need] = name
                names.remove(name)
        waves.append(list(wave.values()))
    return waves


async def _strike(fleet, faults, share, random):
    """Publish a share of the messages through a wave. Returns whether it struck under load."""
    unused, steps = iter(share), []
    for fault in faults:
        own = [next(unused) for _ in fault.fates]
        for job, fate in zip(own, fault.fates, strict=True):
            job.fate = fate
        steps.append((fault, own, Random(random.random())))
    publishing = Deferred.fromCoroutine(fleet.publish(share))
    await fleet.progress(fleet.ledger.catch_up() + len(share) * random.uniform(0.1, 0.3), 2)
    is_loaded = bool(fleet.ledger.owed)
    await together(fault.strike(fleet, own, chance) for fault, own, chance in steps)
    await publishing
    return is_loaded


def judge(findings, confirmed, left="some or none"):
    """What is wrong with these findings, if that many publishes had to be confirmed."""
    kinds = {
        f"lost, with {left} left in the queues": findings.lost,
        "retried early": findings.early,
        "wrongly dead-lettered": findings.wrongly_dead,
        "out of order": findings.inversions,
    }
    problems = [f"{len(found)} {kind}: {found[:10]}" for kind, found in kinds.items() if found]
    if findings.confirmed < confirmed:
        problems.append(f"only {findings.confirmed} publishes were confirmed")
    return problems
