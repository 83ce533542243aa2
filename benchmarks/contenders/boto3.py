"""boto3's SQS client, with the queue's URL looked up once."""

import boto3
import msgspec

from benchmarks.contenders.plain import produce_blocking
from benchmarks.job import Job
from benchmarks.meter import Meter

job = Job.given()
client = boto3.client("sqs", endpoint_url=job.url)
url = client.get_queue_url(QueueName=job.target)["QueueUrl"]


def send(order):
    client.send_message(QueueUrl=url, MessageBody=msgspec.json.encode(order).decode())


produce_blocking(job, Meter(job), send)
