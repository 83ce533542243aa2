"""One replica through mixed outcomes, reconnects and ever new reply addresses: does it grow?"""

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from random import Random

from twisted.internet.defer import Deferred

from tests.support.waiting import eventually, sleep
from tests.torture import jobs
from tests.torture.fleet import Fleet
from tests.torture.ledger import Findings, Promises
from tests.torture.ordeal import judge
from tests.torture.targets import opened

# How far the second half of the samples may rise above the first half's highest.
SLACK = {
    "amqp": {"resident KiB": 4096, "objects": 1000, "timers": 5, "links": 20, "sockets": 1},
    # The pool keeps as many idle connections, each with a timer, as its latest burst needed.
    "sqs": {"resident KiB": 6144, "objects": 5000, "timers": 50, "links": 0, "sockets": 50},
}


@dataclass
class Report:
    findings: Findings
    samples: dict[str, list[int]]
    seconds: float
    problems: list[str]


def growth(samples, slack):
    problems = []
    for measure, values in samples.items():
        half = len(values) // 2
        if max(values[half:]) > max(values[:half]) + slack[measure]:
            problems.append(f"{measure} did not level off: {values}")
    return problems


async def run(target, folder, *, messages, reconnects, addresses, seed, rounds=10):
    """The replica is measured at rest after each round."""
    began = time.monotonic()
    random = Random(f"{seed} {target} soak")
    everything = jobs.draw(messages, random)
    for index in range(addresses):
        everything[index * messages // addresses].fate = "reply"
    async with opened(target, (), folder) as server:
        fleet = Fleet(server, folder, 1, impatient=True, backs_off=False)
        try:
            samples = await _soak(fleet, everything, reconnects, rounds)
        finally:
            await fleet.close()
    findings = fleet.ledger.findings(Promises())
    problems = fleet.problems + growth(samples, SLACK[server.kind])
    problems += judge(findings, messages // rounds * rounds)
    return Report(findings, samples, time.monotonic() - began, problems)


async def _soak(fleet, everything, reconnects, rounds):
    samples = defaultdict(list)
    size, cuts = len(everything) // rounds, reconnects // rounds
    await fleet.start()
    for index in range(rounds):
        lines = fleet.ledger.catch_up()
        publishing = Deferred.fromCoroutine(fleet.publish(everything[index * size :][:size]))
        # In the first half of the round, so that by its end the links are back in use.
        for cut in range(cuts):
            await fleet.progress(lines + size * (cut + 1) // cuts // 2, 5)
            await _reconnect(fleet.replicas[0].proxies[0])
        await publishing
        await fleet.settle()
        for measure, value in (await _measure(fleet, fleet.folder / f"sample-{index}")).items():
            samples[measure].append(value)
    await fleet.stop()
    return samples


async def _reconnect(proxy):
    accepted = proxy.accepted
    await proxy.cut()
    await eventually(lambda: proxy.accepted > accepted, 60)


async def _measure(fleet, path):
    await sleep(0.3)
    await fleet.publisher.publish("probes", str(path))
    return json.loads(await eventually(lambda: path.exists() and path.read_text(), 60))
