"""Time this kit beside its peers, on servers that it starts on loopback."""

import argparse
import contextlib
import json
import os
import platform
import sys
import tempfile
import time
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import contenders, page
from benchmarks.brokers import BROKERS
from benchmarks.cases import BASELINE, CASES, OURS
from benchmarks.profiling import Profiler, find_py_spy
from benchmarks.report import Outcome
from benchmarks.trials import Settings, run_case
from tests.support.servers import TOOLS, Unavailable

RESULTS = TOOLS / "benchmarks"


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError("must be above zero")
        return kind(text)

    return number


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--list", action="store_true", help="show the chosen cases and run nothing")
    add(
        "--only",
        nargs="+",
        metavar="PATTERN",
        help="cases by name or glob, with or without the broker: consume, 'sqs-*', headline",
    )
    add("--contenders", nargs="+", choices=contenders.TITLES, metavar="NAME", help="%(choices)s")
    add("--repeats", type=positive(int), help="rounds a contender (5 for headline cases, else 3)")
    add("--scale", type=positive(float), default=1, help="multiplies the length of a round")
    add("--quick", action="store_true", help="one tiny round: shows that a case works, no more")
    add("--profile", choices=["py-spy", "cprofile"], help="profile our worker; runs no peers")
    add("--output", type=Path, default=RESULTS / "results.json", help="where the JSON goes")
    add("--load", type=Path, metavar="JSON", help="report an earlier run and run nothing")
    add("--write-docs", action="store_true", help="put the results in docs/benchmarks.md")
    options = parser.parse_args(arguments)
    for pattern in options.only or ():
        if not choose([pattern]):
            parser.error(f"no case matches {pattern!r}; see --list")
    if options.write_docs and (options.quick or options.profile):
        parser.error("the figures of --quick and --profile are not fit for --write-docs")
    if options.profile == "py-spy" and not find_py_spy():
        parser.error("--profile py-spy needs `pip install py-spy`")
    if options.quick:
        options.scale, options.repeats = 0.05, options.repeats or 1
    if options.profile:
        options.contenders = [OURS]
    return options


def choose(patterns):
    if not patterns:
        return [case for case in CASES if not case.opt_in]

    def matches(case, pattern):
        names = [case.name, case.name.partition("-")[2], *["headline"] * case.headline]
        return any(fnmatchcase(name, pattern) for name in names)

    return [case for case in CASES if any(matches(case, pattern) for pattern in patterns)]


def run(cases, options):
    """Run the cases, printing each as it ends and saving the results so far."""
    wanted = set(options.contenders or contenders.TITLES)
    if OURS in wanted and not options.profile:
        wanted.add(BASELINE)
    contenders.install_peers(wanted & {peer for case in cases for peer in case.peers})
    options.output.parent.mkdir(parents=True, exist_ok=True)
    record, began = {"about": describe_run(options), "cases": {}}, time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmarks-")))
        profiler = options.profile and Profiler(options.profile, options.output.parent.resolve())
        settings = Settings(folder, options.repeats, options.scale, profiler)
        for kind, make_broker in BROKERS.items():
            chosen = [c for c in cases if c.job.broker == kind and wanted & set(c.contenders)]
            if not chosen:
                continue
            with contextlib.closing(make_broker(folder)) as broker:
                broker.start()
                for case in chosen:
                    labels = [label for label in case.contenders if label in wanted]
                    results = record["cases"][case.name] = run_case(case, labels, broker, settings)
                    options.output.write_text(json.dumps(record, indent=1))
                    elapsed = time.monotonic() - began
                    print(f"[{elapsed:.0f} s] {Outcome(case, results).text()}\n", flush=True)
    return record


def describe_run(options):
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "machine": f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "scale": options.scale,
    }


def main(arguments=None):
    """Exits with 1 if a contender failed. A missed target is only reported."""
    options = parse(arguments)
    if options.list:
        for case in choose(options.only or ["*"]):
            marks = " (headline)" * case.headline + " (only when named)" * case.opt_in
            print(f"{case.name:24}{case.about}{marks} [{', '.join(case.contenders)}]")
        return 0
    try:
        if options.load:
            record = json.loads(options.load.read_text())
        else:
            record = run(choose(options.only), options)
    except (Unavailable, FileNotFoundError) as error:
        sys.exit(f"benchmarks: {error}")
    outcomes = [Outcome(c, record["cases"][c.name]) for c in CASES if c.name in record["cases"]]
    if options.load:
        print(*(outcome.text() for outcome in outcomes), sep="\n\n", end="\n\n")
    verdicts = [(each.case.name, verdict) for each in outcomes for verdict in each.verdicts()]
    print(f"{sum(verdict.met for _, verdict in verdicts)} of {len(verdicts)} targets met")
    for name, verdict in verdicts:
        if not verdict.met:
            print(f"  {name}, {verdict.figure}: {verdict.measured}; target {verdict.target}")
    failed = [o.case.name for o in outcomes if any(r["error"] for r in o.results.values())]
    if failed:
        print(f"a contender failed in: {', '.join(failed)}")
    elif options.write_docs:
        page.write(record["about"], outcomes)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
