"""Check a ledger of confirmed publishes under faults, then soak a replica. See --help."""

import argparse
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

from twisted.internet import task
from twisted.internet.defer import Deferred, FirstError
from twisted.logger import globalLogBeginner, textFileLogObserver

from tests.torture import conditions, ordeal, soak
from tests.torture.database import run as database
from tests.torture.database.crew import FAULTS
from tests.torture.targets import TARGETS, Artemis, Quorum

PARTS = ("database", "clean", "faults", "soak")
TRANSACTIONS = 100_000
# For each target: the messages in a run, and the part that each of its runs belongs to.
RUNS = {
    "classic": (80_000, ("faults", "clean", "soak")),
    "quorum": (60_000, ("faults", "faults", "clean", "clean")),
    "cluster": (50_000, ("faults",)),
    "artemis": (70_000, ("faults", "faults", "clean", "clean")),
    "backup": (70_000, ("faults",)),
    "standard": (35_000, ("faults", "clean", "soak")),
    "fifo": (25_000, ("faults", "clean")),
}
COLUMNS = (
    *("Broker", "Run", "Confirmed", "Lost", "Early retries", "Wrong dead letters"),
    *("Inversions", "Duplicates", "Seconds", "Result"),
)


@dataclass
class Run:
    target: str
    part: str
    conditions: set[str]
    messages: int

    def __str__(self):
        return ", ".join([self.part, *sorted(self.conditions)])


def parse():
    parser = argparse.ArgumentParser("python -m tests.torture", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--messages", type=int, help="in each run; by default, over a million in all")
    add("--rounds", type=int, default=1, help="how often each fault strikes in a run")
    add("--broker", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--part", nargs="+", choices=PARTS, default=PARTS)
    offered = sorted({*Quorum.offers, *Artemis.offers})
    add("--conditions", nargs="*", choices=offered, help="for one run a part, not the seed's")
    add("--only", nargs="+", metavar="FAULT", help="these faults alone, by their printed names")
    add("--plant", action="store_true", help="give the app bugs, so that runs fail")
    options = parser.parse_args()
    if options.rounds < 1 or (options.messages or 10**6) < 2000 * options.rounds:
        parser.error("give 1 or more --rounds, and 2000 or more --messages for each")
    if options.conditions:
        chosen = set(options.conditions)
        if not conditions.is_possible(chosen):
            parser.error("those --conditions do not go together; see conditions.py")
        options.broker = [name for name in options.broker if chosen <= set(TARGETS[name].offers)]
    if not (options.broker and plan(options)):
        parser.error("no --broker has such a --part under those --conditions")
    return options


def plan(options):
    runs = []
    suits_database = options.conditions is None and set(options.only or ()) <= FAULTS.keys()
    if suits_database and "database" in options.part and "quorum" in options.broker:
        runs.append(Run("quorum", "database", set(), options.messages or TRANSACTIONS))
    for target in options.broker:
        messages, parts = RUNS[target]
        ordeals = [part for part in parts if part != "soak"]
        if options.conditions is None:
            random = Random(f"{options.seed} {target}")
            hands = conditions.deal(TARGETS[target].offers, len(ordeals), random)
            chosen = list(zip(ordeals, hands, strict=True))
        else:
            chosen = [(part, set(options.conditions)) for part in dict.fromkeys(ordeals)]
        chosen += [(part, set()) for part in parts if part == "soak"]
        size = options.messages or messages
        runs += [Run(target, part, hand, size) for part, hand in chosen if part in options.part]
    return runs


async def check_ledger(run, folder, options):
    report = await ordeal.run(
        run.target,
        folder,
        messages=run.messages,
        seed=options.seed,
        conditions=run.conditions,
        clean=run.part == "clean",
        rounds=options.rounds,
        only=options.only,
        plant=options.plant,
    )
    waves = "; ".join(" + ".join(wave) for wave in report.waves)
    print(f"    {waves} ({report.under_load} of {len(report.waves)} under load)")
    return report


async def check_growth(run, folder, options):
    sizes = {"messages": run.messages, "reconnects": 40, "addresses": min(run.messages, 8000)}
    report = await soak.run(run.target, folder, seed=options.seed, rounds=4, **sizes)
    print("   ", ", ".join(f"{count} {name}" for name, count in sizes.items()))
    for measure, values in report.samples.items():
        print(f"    {measure:<13}", *(f"{value:>7}" for value in values))
    return report


async def check_database(run, folder, options):
    report = await database.run(
        folder,
        transactions=run.messages,
        seed=options.seed,
        rounds=2 * options.rounds,
        only=options.only,
        inbox=not options.plant,
    )
    print("   ", "; ".join(" + ".join(wave) for wave in report.waves))
    print(
        f"    {report.audit.commits:,} commits, {report.rollbacks:,} rollbacks, "
        f"{report.repeats:,} repeated deliveries"
    )
    return report


def figures(found):
    """Those of the columns from "Confirmed" to "Duplicates", over all these findings."""
    ordered = [each.inversions for each in found if each.inversions is not None]

    def total(field):
        values = [getattr(each, field) for each in found]
        return f"{sum(each if isinstance(each, int) else len(each) for each in values):,}"

    return [
        *(total("confirmed"), total("lost"), f"{total('early')} of {total('delays')}"),
        f"{total('wrongly_dead')} of {total('dead_letters')}",
        *(f"{sum(map(len, ordered)):,}" if ordered else "", total("duplicates")),
    ]


async def attempt(reactor, run, folder, options):
    """Returns the run's findings, if it got that far, and its problems."""
    check = {"soak": check_growth, "database": check_database}.get(run.part, check_ledger)
    work = Deferred.fromCoroutine(check(run, folder, options))
    slowest = 100 if run.part == "database" else 500  # messages a second
    try:
        report = await work.addTimeout(240 * options.rounds + run.messages / slowest, reactor)
    except Exception as error:
        cause = error.subFailure.value if isinstance(error, FirstError) else error
        return [], [f"it broke off: {cause!r}"]
    return [report.findings], report.problems


async def main(reactor, options):
    folder = Path(tempfile.mkdtemp(prefix="torture-"))
    observer = textFileLogObserver((folder / "publisher.log").open("w"))
    globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)
    print(f"seed {options.seed}; logs in {folder}, kept on a failure")
    rows, everything, failed, start = [], [], False, time.monotonic()
    for index, run in enumerate(plan(options), 1):
        print(f"{index}. {run.target}: {run}", flush=True)
        began = time.monotonic()
        found, problems = await attempt(reactor, run, folder / f"{index}-{run.target}", options)
        print(*(f"    FAILED: {problem}\n" for problem in problems), sep="", end="", flush=True)
        ending = [f"{time.monotonic() - began:.0f}", "FAILED" if problems else "passed"]
        rows.append([TARGETS[run.target].title, str(run), *figures(found), *ending])
        everything += found
        failed |= bool(problems)
    ending = [f"{time.monotonic() - start:.0f}", "FAILED" if failed else "passed"]
    rows.append(["All", "", *figures(everything), *ending])
    print("", f"| {' | '.join(COLUMNS)} |", "|---" * len(COLUMNS) + "|", sep="\n")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")
    if failed:
        raise SystemExit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    task.react(main, [parse()])
