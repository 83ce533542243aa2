"""AWS's extended client for Python, on boto3, with its checksums off: its cheapest setting."""

import os

import msgspec
from sqs_extended_client import SQSExtendedClientSession

from benchmarks.contenders import plain
from benchmarks.job import BUCKET, Job
from benchmarks.meter import Meter

job = Job.given()
meter = Meter(job)
decode = plain.decoder(job)

# The client that it makes for S3 takes its settings only from here.
os.environ["AWS_ENDPOINT_URL"] = job.url
os.environ["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"
os.environ["AWS_RESPONSE_CHECKSUM_VALIDATION"] = "when_required"
client = SQSExtendedClientSession().client("sqs")
client.large_payload_support = BUCKET


def publish(url):
    for count in meter.rounds():
        for _ in range(count):
            client.send_message(QueueUrl=url, MessageBody=msgspec.json.encode(job.order).decode())
            meter.take(job.order)


def consume(url):
    while True:
        answer = client.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=20)
        done = []
        for number, message in enumerate(answer.get("Messages", ())):
            meter.take(decode(message["Body"]))
            # Its own way of taking the pointer out of a handle keeps only what follows a dash.
            handle = message["ReceiptHandle"].rpartition("-..s3Key..-")[2]
            done.append({"Id": str(number), "ReceiptHandle": handle})
        if done:
            client.delete_message_batch(QueueUrl=url, Entries=done)


work = publish if job.role == "publish" else consume
work(client.get_queue_url(QueueName=job.target or job.sources[0])["QueueUrl"])
