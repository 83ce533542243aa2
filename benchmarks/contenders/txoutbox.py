"""txoutbox's relay on asyncpg. It has no broker client, so it gets aiormq, over AMQP 0-9-1."""

import aiormq
import uvloop
from txoutbox import Relay, RelayConfig
from txoutbox.adapters.postgres import PostgresStorage

from benchmarks.job import Job
from benchmarks.meter import Meter

BATCH = 1000


async def main(job):
    storage = await PostgresStorage.connect(
        job.database, min_size=1, strict_ordering=bool(job.keys), delete_on_ack=True
    )
    await storage.create_schema()
    connection = await aiormq.connect(f"{job.url}/?heartbeat=0")
    channel = await connection.channel(publisher_confirms=True)

    async def publish(row):
        properties = aiormq.spec.Basic.Properties(
            content_type="application/json",
            delivery_mode=2,
            message_id=str(row.id),
            headers=row.key and {"key": row.key},
        )
        await channel.basic_publish(
            row.payload, routing_key=row.topic, properties=properties, mandatory=True, wait=False
        )

    config = RelayConfig(
        batch_size=BATCH, concurrency=BATCH, publish_timeout=None, poll_min=0.01, poll_max=0.25
    )
    Meter(job)
    await Relay(storage, publish, config=config).run()


uvloop.run(main(Job.given()))
