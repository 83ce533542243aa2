"""pika's `BlockingConnection` with confirms, over AMQP 0-9-1."""

import msgspec
import pika

from benchmarks.contenders.plain import produce_blocking
from benchmarks.job import Job
from benchmarks.meter import Meter

job = Job.given()
# It sends no heartbeats while it waits for its turn.
channel = pika.BlockingConnection(pika.URLParameters(f"{job.url}/?heartbeat=0")).channel()
channel.confirm_delivery()
target = job.target
properties = pika.BasicProperties("application/json", delivery_mode=pika.DeliveryMode.Persistent)


def send(order):
    channel.basic_publish("", target, msgspec.json.encode(order), properties, mandatory=True)


produce_blocking(job, Meter(job), send)
