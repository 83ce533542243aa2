"""mq-bridge, whose core is in Rust: a `Route` with a handler, or `send_batch`."""

import os

import msgspec
from mq_bridge import Publisher, Route

from benchmarks.contenders import plain
from benchmarks.job import REGION, Job
from benchmarks.meter import Meter

# With a thread a core, a publish on AMQP costs it twice as much.
os.environ["TOKIO_WORKER_THREADS"] = "1"

job = Job.given()
meter = Meter(job)
decode = plain.decoder(job)


def endpoint(queue):
    if job.broker == "sqs":
        url = job.queue_url(queue)
        return {"aws": {"endpoint_url": job.url, "queue_url": url, "region": REGION}}
    # It can send no heartbeats while it is suspended.
    return {"amqp": {"url": f"{job.url}/%2f?heartbeat=0", "queue": queue, "prefetch_count": 2048}}


def handle(message):
    meter.take(decode(message.payload))


def publish():
    publisher = Publisher.from_config(endpoint(job.target))
    for orders in plain.batches(meter, job.order, job.concurrency):
        publisher.send_batch(list(map(msgspec.json.encode, orders)))
        for order in orders:
            meter.take(order)


if job.role == "publish":
    publish()
else:
    route = Route.from_config({"input": endpoint(job.sources[0]), "batch_size": 100})
    route.with_handler(handle).run()
