"""What can go wrong on any broker. A fault takes the fleet, its own messages and the randomness."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from twisted.internet.defer import gatherResults

from tests.support.waiting import sleep
from tests.torture.conditions import NO_CAP
from tests.torture.fleet import together


@dataclass(frozen=True)
class Fault:
    strike: Callable
    fates: tuple[str, ...] = ()
    """Of the messages that it brings along."""
    is_clean: bool = False
    """It loses no outcome, and so excuses no duplicate."""
    needs: str | None = None
    """Faults that need the same thing take turns."""


async def _replace(replica, how):
    async with replica.lock:
        await replica.end(how)
        await replica.start()


async def replace_one(how, fleet, jobs, random):
    await _replace(random.choice(fleet.replicas), how)


async def deploy(fleet, jobs, random):
    """Replace every replica while delays are running."""
    await fleet.until(lambda ledger: any(job.number in ledger.waits for job in jobs), 20)
    await together(_replace(replica, "stop") for replica in fleet.replicas)


async def handler_outage(fleet, jobs, random):
    """With no cap, long enough for a message to fail more often than any broker's default limit."""
    flag = fleet.folder / "outage"
    flag.touch()
    await sleep(random.uniform(4, 5) if NO_CAP in fleet.target.conditions else 2)
    flag.unlink()


async def cut(fleet, jobs, random):
    for _ in range(3):
        await gatherResults([proxy.cut() for proxy in fleet.proxies])
        await sleep(random.uniform(0.1, 0.5))


async def refuse(fleet, jobs, random):
    for proxy in fleet.proxies:
        proxy.refusing = True
    await cut(fleet, jobs, random)
    for proxy in fleet.proxies:
        proxy.heal()


async def black_hole(fleet, jobs, random):
    """One replica is cut off while the others take its messages over; then the publisher too."""
    seconds = random.uniform(*fleet.target.black_hole_seconds)
    for proxies in (random.choice(fleet.replicas).proxies, fleet.publisher_proxies):
        for proxy in proxies:
            proxy.black_hole()
        await sleep(0.05)
    await sleep(seconds)
    for proxy in fleet.proxies:
        proxy.heal()


async def _by_messages(fleet, jobs, random):
    """Its messages are all that it takes."""


async def _of_broker(strike, fleet, jobs, random):
    await strike(random)


def faults_of(target):
    faults = {
        "SIGTERM": Fault(partial(replace_one, "stop"), is_clean=True),
        "deploy": Fault(deploy, ("long wait",) * 20, is_clean=True),
        "handler outage": Fault(handler_outage, is_clean=True, needs="handlers"),
        "kill -9": Fault(partial(replace_one, "kill")),
        "cut": Fault(cut, needs="network"),
        "refusal": Fault(refuse, needs="network"),
        "black hole": Fault(black_hole, needs="network"),
    }
    if target.takes_large_bodies:
        faults["large bodies"] = Fault(_by_messages, ("large",) * 100, is_clean=True)
    # With no cap, such a message goes to the back for ever.
    if NO_CAP not in target.conditions and target.shows_crashes:
        faults["killer message"] = Fault(_by_messages, ("killer",))
        faults["out of memory"] = Fault(_by_messages, ("glutton",))
    for name, strike in target.faults.items():
        faults[name] = Fault(partial(_of_broker, strike), needs="broker")
    return faults
