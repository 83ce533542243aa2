"""fanferro, a kit for SQS whose core is in Rust, on uvloop."""

import fanferro
import msgspec
import uvloop

from benchmarks.contenders import plain
from benchmarks.job import ACCOUNT, REGION, Job
from benchmarks.meter import Meter

job = Job.given()
meter = Meter(job)
# Its msgspec codec takes only a Struct, and its codec for dataclasses is in Python.
Order = msgspec.defstruct("Order", list(job.payload_type.__annotations__.items()))


async def handle(order: Order) -> None:
    meter.take(order)


async def publish(queue):
    sample = msgspec.convert(job.order, Order, from_attributes=True)
    for orders in plain.batches(meter, sample, job.concurrency):
        await queue.send_batch(orders)
        for order in orders:
            meter.take(order)


async def main():
    bare = fanferro.envelopes.Raw(type_attribute=None, id_attribute=None)
    client = fanferro.Client(
        region=REGION,
        endpoint_url=job.url,
        account_id=ACCOUNT,  # or it may ask STS
        envelope=bare,
        accept_envelopes=[bare],
    )
    queue = client.queue(job.target or job.sources[0])
    async with client:
        if job.role == "publish":
            await publish(queue)
        else:
            await client.consumer(queue, handle, concurrency=256, pollers=8).run()


uvloop.run(main())
