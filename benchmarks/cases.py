"""Every case, as data."""

from dataclasses import dataclass, field, replace
from typing import Literal

from benchmarks.job import Job

OURS = "ours"
BASELINE = "baseline"
FASTEST = {"amqp": ("container",), "sqs": ("aiobotocore",)}
KITS = {"amqp": ("repid", "faststream"), "sqs": ("repid", "taskiq")}
RUST_CORES = {"amqp": ("mq_bridge",), "sqs": ("mq_bridge", "fanferro")}


@dataclass(frozen=True)
class Target:
    """A bound on our median: alone, or compared with the best of the contenders `against`."""

    figure: str
    form: Literal["times better", "times at most", "more at most", "at most"]
    bound: float
    against: tuple[str, ...] = ()
    """Empty means every peer of the case."""


@dataclass(frozen=True)
class Case:
    name: str
    about: str
    job: Job
    peers: tuple[str, ...]
    targets: tuple[Target, ...]
    trial: Literal["throughput", "latency", "idle", "cold", "redrive"] = "throughput"
    headline: bool = False
    opt_in: bool = False
    messages: int | None = None
    """A round's size, where it is not chosen by time."""
    load: float | None = None
    """Messages a second in a latency trial. None is half the slowest contender's rate."""
    baseline: "Case | None" = field(default=None, repr=False)
    """A variant that we also run, in turn with the others, to compare with ourselves."""

    @property
    def contenders(self):
        return (OURS, *([BASELINE] if self.baseline else []), *self.peers)


TWICE = Target("cpu", "times better", 2)
FLAT = Target("cpu", "times at most", 1.2, (BASELINE,))


def _cases(broker):
    fastest, kits, rust_cores = FASTEST[broker], KITS[broker], RUST_CORES[broker]

    def case(name, about, *targets, peers=fastest, baseline=None, **options):
        """Options go to the job or to the case, whichever has them; so do the baseline's."""
        job = Job(broker, **{k: options.pop(k) for k in Job.__annotations__ if k in options})
        made = Case(f"{broker}-{name}", about, job, peers, targets, **options)
        if baseline is None:
            return made
        changes = dict(baseline)
        messages = changes.pop("messages", None)
        return replace(made, baseline=replace(made, job=replace(job, **changes), messages=messages))

    amqp = broker == "amqp"
    over_all = Target("cpu", "times better", 3 if amqp else 2)
    consume_targets = (
        [
            Target("cpu", "times better", 8, fastest + kits),
            Target("rate", "times better", 3, fastest + kits),
        ]
        if amqp
        else [
            Target("cpu", "times better", 3, fastest),
            Target("cpu", "times better", 15, kits),
            Target("calls", "at most", 0.22),
        ]
    )
    publish_targets = (
        [Target("cpu", "times better", 4, fastest)]
        if amqp
        else [Target("cpu", "times better", 2, fastest), Target("calls", "at most", 0.11)]
    )
    # Repid's AMQP publishes are pre-settled, and taskiq publishes only its own tasks.
    publishers = (*fastest, "faststream" if amqp else "repid")
    native_asyncio = (*fastest, "repid") if amqp else fastest

    yield case(
        "consume",
        "250 B of JSON into a dataclass, `async def`, default settings",
        over_all,
        *consume_targets,
        peers=fastest + kits + rust_cores,
        headline=True,
    )
    yield case(
        "publish",
        "confirmed publishing, 256 at a time",
        *publish_targets,
        peers=publishers + rust_cores,
        headline=True,
        role="publish",
        concurrency=256,
    )
    yield case(
        "publish-all",
        "confirmed publishing, in batches of 256",
        over_all,
        peers=fastest + rust_cores,
        headline=True,
        role="publish",
        concurrency=256,
        batch=256,
    )
    if not amqp:
        yield case(
            "round-trip",
            "a 20 ms round trip, concurrency 256",
            Target("rate", "times better", 10, ("repid",)),
            TWICE,
            peers=(*fastest, "repid"),
            headline=True,
            round_trip=0.02,
            concurrency=256,
        )
        sns = {"role": "publish", "concurrency": 256, "sns": True}
        yield case("sns-publish", "publishing to SNS, 256 at a time", *publish_targets, **sns)
        yield case("sns-consume", "bodies in SNS envelopes", TWICE, sns=True)
    yield case(
        "publish-serial",
        "confirmed publishing, one at a time",
        TWICE,
        role="publish",
        concurrency=1,
    )
    yield case(
        "publish-blocking",
        "a blocking, confirmed publish from a plain program",
        TWICE,
        peers=("pika",) if amqp else ("boto3",),
        role="publish",
        concurrency=1,
        blocking=True,
    )
    yield case("reply", "a confirmed reply before each ack", TWICE, reply=True, concurrency=256)
    yield case("batch", "batches of 100", TWICE, batch=100)
    yield case(
        "keys",
        "1,000 ordered keys, concurrency 32; baseline: 100 keys",
        TWICE,
        FLAT,
        keys=1000,
        concurrency=32,
        baseline={"keys": 100},
    )
    yield case("retries", "every tenth delivery is retried at once", TWICE, retries=True)
    yield case("threads", "a blocking handler on 8 threads", TWICE, threads=8)
    yield case("asyncio", "a handler on asyncio's loop", TWICE, peers=native_asyncio, asyncio=True)
    yield case("pydantic", "a pydantic payload", TWICE, peers=(*fastest, "repid"), pydantic=True)
    yield case("headers", "the handler reads one of three headers", TWICE, headers=True)
    yield case("middleware", "one pass-through middleware", TWICE, middleware=True)
    yield case(
        "metrics",
        "Prometheus metrics on; baseline: off",
        TWICE,
        Target("cpu", "times at most", 1.15, (BASELINE,)),
        metrics=True,
        baseline={"metrics": False},
    )
    yield case("tracing", "a sampled OpenTelemetry span a message", TWICE, tracing=True)
    yield case("tls", "over TLS", TWICE, tls=True)
    for name, size in [("100B", 100), ("4KB", 4000), ("200KB", 200_000)]:
        yield case(f"body-{name}", f"bodies of {size:,} bytes", TWICE, size=size)
    if not amqp:
        for suffix, tls in [("", False), ("-tls", True)]:
            s3 = {"s3": True, "size": 5_000_000, "tls": tls, "peers": ("extended",)}
            about = "5 MB bodies through S3" + ", over TLS" * tls
            yield case(f"s3-consume{suffix}", about, TWICE, **s3)
            s3 |= {"role": "publish", "concurrency": 4}
            yield case(f"s3-publish{suffix}", f"publishing {about}", TWICE, **s3)
    yield case(
        "when",
        "200 handlers on one queue, chosen by `when=`; baseline: 2",
        Target("cpu", "times at most", 1.1, (BASELINE,)),
        peers=(),
        types=200,
        baseline={"types": 2},
    )
    yield case(
        "subscriptions",
        "200 subscriptions; baseline: 20",
        TWICE,
        FLAT,
        subscriptions=200,
        baseline={"subscriptions": 20},
    )
    yield case("concurrency-1", "every contender held to one handler", TWICE, concurrency=1)
    yield case(
        "concurrency-1000",
        "1,000 handlers that each wait 10 ms; baseline: 100",
        TWICE,
        FLAT,
        concurrency=1000,
        wait=0.01,
        baseline={"concurrency": 100},
    )
    yield case(
        "backlog",
        "a backlog of 50,000; baseline: 5,000",
        FLAT,
        peers=(),
        messages=50_000,
        baseline={"messages": 5000},
    )
    yield case(
        "redrive", "moving a queue to another", TWICE, trial="redrive", move=True, messages=20_000
    )
    if amqp:
        yield from _database_cases(case)
    yield case(
        "latency-low",
        "100 messages a second",
        Target("p50", "more at most", 1),
        Target("p99", "more at most", 1),
        trial="latency",
        load=100,
        timed=True,
    )
    yield case("latency-half", "half the slower contender's rate", trial="latency", timed=True)
    yield case("idle", "one subscription to an empty queue", trial="idle", concurrency=1)
    yield case("start-up", "from exec to the first message", trial="cold", messages=1)
    yield case(
        "million",
        "resident memory while a million-message backlog drains",
        Target("memory", "at most", 100),
        peers=(),
        trial="cold",
        messages=1_000_000,
        opt_in=True,
    )
    yield case(
        "test-kit",
        "a unit test that publishes one message; the figures are for one test",
        peers=("faststream", "repid") if amqp else (),
        role="test",
    )


def _database_cases(case):
    thrice = Target("cpu", "times better", 3)
    relay = {"role": "relay", "peers": ("txoutbox",)}
    yield case("relay", "the outbox's relay, from PostgreSQL", thrice, **relay)
    yield case("relay-keys", "the relay, with 1,000 ordered keys", thrice, keys=1000, **relay)
    relay |= {"peers": (), "opt_in": True}
    yield case(
        "relay-million",
        "the relay with a million rows waiting; baseline: 50,000",
        FLAT,
        messages=1_000_000,
        baseline={"messages": 50_000},
        **relay,
    )
    yield case(
        "relay-delayed",
        "the relay beside a million delayed rows; baseline: none",
        FLAT,
        delayed=1_000_000,
        baseline={"delayed": 0},
        **relay,
    )
    inbox = {"inbox": "ours", "threads": 4, "peers": (), "baseline": {"inbox": "by hand"}}
    by_hand = "baseline: the same SQL by hand"
    yield case("inbox", f"the inbox and one insert; {by_hand}", FLAT, **inbox)
    yield case("inbox-batch", f"the inbox in batches of 100; {by_hand}", FLAT, batch=100, **inbox)


CASES = [*_cases("amqp"), *_cases("sqs")]
