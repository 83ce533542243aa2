"""The app that each replica runs under ``twistd ruststream``."""

import gc
import json
import os
import signal
import time
from pathlib import Path

from twisted.internet.defer import Deferred

from tests.support.waiting import sleep
from tests.torture import ledger
from tests.torture.conditions import NO_CAP, ORDERED, READ_ONLY
from tests.torture.jobs import DELAYS, Job
from tests.torture.ledger import DYING, FORWARDED, HANDLED, WAITS, WOKE
from tests.torture.reporting import FOLDER, SETUP, record, reporting_app
from twisted_stream import Backoff, Breaker, Context, Outcome, headers
from twisted_stream.amqp import probation
from twisted_stream.amqp.links import Link

CONDITIONS, PLANTED = SETUP["conditions"], SETUP["planted"]
OUTAGE = str(FOLDER / "outage")
CAP = 3

if not SETUP["backs_off"]:
    probation.HEALTHY_SPELL = 0

app = reporting_app("torture")


class PlannedError(Exception):
    pass


class DependencyDown(Exception):
    pass


async def planted_bugs(job, ctx, call_next):
    """For the ledger to catch."""
    outcome = await call_next(job)
    if outcome is None or outcome.kind != "retry" or str(job.number) not in PLANTED:
        return outcome
    return getattr(Outcome, PLANTED[str(job.number)])()


def options():
    chosen = {"ordered": True} if ORDERED in CONDITIONS else {}
    if READ_ONLY not in CONDITIONS:
        chosen["dead_letter"] = "dead"
    if NO_CAP not in CONDITIONS:
        chosen |= {"max_attempts": CAP, "breaker": Breaker(after=1, on=DependencyDown)}
    return chosen


def wait_once(job, ctx):
    """Only the first run, in whichever process, asks for the delay."""
    is_retry_copy = int(ctx.message.headers.get(headers.RETRY_COUNT, 0)) > 0
    now, who = time.time(), f"{os.getpid()} {is_retry_copy:d}"
    try:
        (FOLDER / "waits" / str(job.number)).touch(exist_ok=False)
    except FileExistsError:
        record(WOKE, job.number, ctx, f" {now} {who}")
    else:
        delay = DELAYS[job.fate]
        # Lost connections may have used its attempts up.
        if job.fate == "defer" or ctx.attempt < CAP:
            record(WAITS, job.number, ctx, f" {now + delay} {who}")
            return Outcome.defer(delay) if job.fate == "defer" else Outcome.retry_after(delay)
    return record(HANDLED, job.number, ctx)


def die(fate, ctx):
    record(DYING, os.getpid(), ctx)
    if fate == "killer":
        os.kill(os.getpid(), signal.SIGKILL)
    hoard = [b"." * 2**20 for _ in range(SETUP["resident_limit"] // 2**20)]
    time.sleep(60)
    raise SystemExit(f"nobody killed a process that held {len(hoard)} MiB")


@app.subscriber(
    "jobs",
    concurrency=32,
    timeout=1,
    backoff=Backoff(0.05, 0.2),
    middleware=[planted_bugs] if PLANTED else [],
    **options(),
)
async def work(job: Job, ctx: Context):
    if job.fate in DELAYS:
        return wait_once(job, ctx)
    if os.access(OUTAGE, os.F_OK):
        raise DependencyDown
    match job.fate, ctx.attempt:
        case ("retry", 1) | ("poison", _):
            return Outcome.retry()
        case "retry_after", 1:
            return Outcome.retry_after(0.1)
        case "raise", 1:
            raise PlannedError
        case "hang", 1:
            await Deferred()
        case "drop", _:
            return Outcome.drop()
        case "killer" | "glutton", _:
            die(job.fate, ctx)
        case "slow" | "large", _:
            await sleep(job.number % 20 / 1000)
        case "forward", _:
            # Not awaited, so that the runtime has to hold the ack back.
            ctx.publish("forwarded", {"number": job.number})
        case "reply", _ if "reply-to" not in ctx.message.headers:
            ctx.publish(f"reply-{job.number}", {"number": job.number})
    record(HANDLED, job.number, ctx)
    return {"number": job.number} if "reply-to" in ctx.message.headers else None


def cause_of(letter):
    reason = letter.headers.get(headers.DEAD_REASON, "")
    if reason == "out of attempts" and int(letter.headers[headers.DEAD_ATTEMPTS]) >= CAP:
        return ledger.SPENT
    causes = {
        "dropped by the handler": ledger.DROPPED,
        "undecodable": ledger.UNDECODABLE,
        "Quarantined": ledger.QUARANTINED,
    }
    return causes.get(reason.partition(":")[0], ledger.UNEXPLAINED)


@app.subscriber("dead", batch=20)
def bury(letters: list[dict], ctx: Context):
    for letter, message in zip(letters, ctx.messages, strict=True):
        cause = cause_of(message)
        record(cause, letter["number"], ctx)
        if cause in (ledger.UNEXPLAINED, ledger.QUARANTINED):
            print(f"dead letter {letter['number']}: {dict(message.headers)}")


@app.subscriber("forwarded")
def follow(job: dict, ctx: Context):
    record(FORWARDED, job["number"], ctx)


@app.subscriber("probes")
def measure(path: str):
    from twisted.internet import reactor

    gc.collect()
    objects = gc.get_objects()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    sample = {
        "resident KiB": resident_pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        "objects": len(objects),
        "timers": len(reactor.getDelayedCalls()),
        "links": sum(type(each) is Link for each in objects),
        "sockets": sum(each.is_socket() for each in Path("/proc/self/fd").iterdir()),
    }
    Path(path).write_text(json.dumps(sample))
