"""What a worker is asked to do, and the payload that it handles. Every worker imports this."""

import functools
import os
from dataclasses import asdict, dataclass, replace
from typing import Literal

import msgspec

VARIABLE = "BENCHMARK_JOB"
APP = "benchmark"
REGION = "us-east-1"
ACCOUNT = "000000000000"
BUCKET = "payloads"
PREFETCH = 256
"""The credit of an AMQP peer, which is also this kit's default."""
HEADERS = {"tenant": "acme", "origin": "checkout", "schema": "3"}
TRACE_HEADERS = {"traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"}
UNSTAMPED = 10**15
"""Stands for `sent` in a body, and is as wide as any stamp that replaces it."""


@dataclass
class Order:
    id: int
    sku: str
    quantity: int
    price: float
    sent: int
    note: str


@dataclass(frozen=True)
class Job:
    broker: Literal["amqp", "sqs"]
    role: Literal["consume", "publish", "relay", "test"] = "consume"
    size: int = 250
    subscriptions: int = 1
    concurrency: int | None = None
    """None leaves each contender at its best for a handler that never waits."""
    wait: float = 0
    """How long the handler awaits a timer."""
    batch: int | None = None
    keys: int = 0
    threads: int | None = None
    blocking: bool = False
    """Whether it publishes from a plain thread, with no event loop of its own."""
    retries: bool = False
    reply: bool = False
    move: bool = False
    asyncio: bool = False
    pydantic: bool = False
    headers: bool = False
    middleware: bool = False
    metrics: bool = False
    tracing: bool = False
    tls: bool = False
    sns: bool = False
    s3: bool = False
    types: int = 0
    """How many handlers share the subscription, each with its own value of the header `type`."""
    inbox: Literal["ours", "by hand"] | None = None
    delayed: int = 0
    """How many rows lie in the outbox throughout, due in a day."""
    round_trip: float = 0
    timed: bool = False
    """Whether each message's latency is kept."""

    # The harness fills in the rest.
    name: str = ""
    url: str = ""
    database: str = ""
    ca_file: str | None = None
    control: str = ""
    profile: str | None = None

    @classmethod
    def given(cls):
        return msgspec.json.decode(os.environ[VARIABLE], type=cls)

    @property
    def sources(self):
        suffix = ".fifo" if self.keys and self.broker == "sqs" else ""
        count = self.subscriptions if self.role == "consume" else 0
        return [f"{self.name}-{number}{suffix}" for number in range(count)]

    @property
    def target(self):
        """The queue that is published, replied or moved to, if any."""
        sends = self.role in ("publish", "relay") or self.reply or self.move
        return f"{self.name}-out" if sends else None

    def queue_url(self, name):
        return f"{self.url}/{ACCOUNT}/{name}"

    @property
    def topic_arn(self):
        return f"arn:aws:sns:{REGION}:{ACCOUNT}:{self.target}"

    @property
    def sent_headers(self):
        return (HEADERS if self.headers else {}) | (TRACE_HEADERS if self.tracing else {})

    @property
    def header_sets(self):
        """Messages take these in turn."""
        kinds = [{"type": f"type-{number}"} for number in range(self.types)]
        return [self.sent_headers | kind for kind in kinds or [{}]]

    @functools.cached_property
    def order(self):
        """An order whose JSON is `size` bytes long."""
        bare = Order(1001, "lamp-7", 1, 19.95, UNSTAMPED, "")
        return replace(bare, note="x" * (self.size - len(msgspec.json.encode(bare))))

    @property
    def body(self):
        return msgspec.json.encode(self.order)

    @functools.cached_property
    def payload_type(self):
        if not self.pydantic:
            return Order
        from pydantic import create_model

        fields = {name: (type(value), ...) for name, value in asdict(self.order).items()}
        return create_model("Order", **fields)
