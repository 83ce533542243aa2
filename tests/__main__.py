"""Run the linters and trial's workers side by side, and end with one line of totals.

Other arguments go to trial.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import QUICK

CHECKS = [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]]
RESULT = re.compile(r"\[(OK|SKIPPED|TODO|FAILURE|ERROR|SUCCESS!\?!)\]$")
COUNTS_AS = {"OK": "passed", "SKIPPED": "skipped", "TODO": "skipped"}
SKIPS = re.compile(r"^=+\n\[SKIPPED\]\n(.*)\n\n((?:[\w.]+\n)+)", re.MULTILINE)
PROGRESS_EVERY = 250


def lint(check):
    """Return what the check printed if it failed, and else None."""
    command = [sys.executable, "-m", *check]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"$ {' '.join(check)}\n{done.stdout}{done.stderr}" if done.returncode else None


def trial(arguments):
    """Show progress and what goes wrong. Return the counts, and trial's closing report."""
    command = [sys.executable, "-u", "-m", "twisted.trial", "--reporter=bwverbose", *arguments]
    counts, report = Counter(), ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as child:
        for line in child.stdout:
            if line.startswith(("=" * 79, "-" * 79)):
                report = line + child.stdout.read()
                break
            # Trial's own totals will not do: with workers, it crashes on a `todo` that passes.
            if result := RESULT.search(line):
                counts[COUNTS_AS.get(result[1], "failed")] += 1
            if not result or result[1] not in COUNTS_AS:
                print(line, end="", flush=True)
            elif counts.total() % PROGRESS_EVERY == 0:
                print(f"{counts.total()} done, up to {line.split()[0]}", flush=True)
    if child.returncode and not counts["failed"]:
        counts["failed"] = 1
    return counts, report


def abridge(report):
    """Count the skipped tests by their reason, rather than name each."""
    return SKIPS.sub(lambda skips: f"{len(skips[2].split())} skipped: {skips[1]}\n", report)


def main(arguments):
    parser = argparse.ArgumentParser("python -m tests", description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="skip what needs a server process")
    parser.add_argument("--no-lint", action="store_true")
    # More workers than cores, since live tests mostly wait. Each starts the servers that it needs.
    parser.add_argument("--jobs", type=int, default=min(3 * (os.cpu_count() or 1), 8))
    options, rest = parser.parse_known_args(arguments)
    if options.quick:
        os.environ[QUICK] = "1"
    workers = [f"--jobs={options.jobs}"] if options.jobs > 1 else []

    with ThreadPoolExecutor(1) as linter:
        findings = linter.map(lint, [] if options.no_lint else CHECKS)
        counts, report = trial([*workers, *(rest or ["tests"])])
    findings = list(filter(None, findings))
    failed = counts["failed"] + len(findings)
    print(abridge(report), *findings, sep="\n")
    print(f"{counts['passed']} passed, {failed} failed, {counts['skipped']} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
