"""Publishing to one queue or topic."""

import math
from functools import partial
from typing import Any
from uuid import uuid4

from twisted.internet.defer import CancelledError, Deferred
from twisted.python.failure import Failure
from zope.interface import implementer

from twisted_stream.aws import limits
from twisted_stream.aws.address import SnsTopic, SqsQueue
from twisted_stream.aws.batcher import Batcher, Entry
from twisted_stream.aws.client import AwsClient
from twisted_stream.aws.directory import Directory
from twisted_stream.aws.errors import AwsAccessDenied, AwsError, stopped
from twisted_stream.aws.outbound import DEDUP_ID, GROUP_ID, TooLarge, write_entry
from twisted_stream.aws.payloads import Payloads
from twisted_stream.aws.provisioning import Provisioner
from twisted_stream.aws.uploads import Uploads
from twisted_stream.aws.wire import check_digests, read_json
from twisted_stream.errors import NotFound, Refused, Unavailable
from twisted_stream.interfaces import ISender, Outgoing
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import Retrier


@implementer(ISender)
class AwsSender:
    """Holds messages until it has found the destination, then hands them to its batcher."""

    def __init__(
        self,
        destination: SqsQueue | SnsTopic,
        client: AwsClient,
        directory: Directory,
        retrier: Retrier,
        payloads: Payloads | None,
    ) -> None:
        self.destination = destination
        self._client = client
        self._directory = directory
        self._retrier = retrier
        self._log = FaultLog("twisted_stream.aws", client.clock, destination=destination.name)
        self._operation = "PublishBatch" if destination.is_topic else "SendMessageBatch"
        self._batcher = Batcher(
            client.clock,
            client.random,
            self._operation,
            destination.name,
            self._call,
            eager=True,
            patience=math.inf,
            retryable=self._retryable,
        )
        uploads = payloads and Uploads(self._batcher, payloads, retrier, self._warn)
        self._queue: Batcher | Uploads = uploads or self._batcher
        self._write = uploads.write if uploads else write_entry
        self._target = ""
        """The URL or the ARN."""
        self._found = False
        self._finding: Deferred[None] | None = None
        self._held: dict[Outgoing, None] = {}
        self._entries: dict[Outgoing, Entry] = {}
        self._needs_dedup_ids = False
        self._adopt({})

    def prepare(self) -> Deferred[None]:
        return self._retrier.run(self._find, self._warn)

    def send(self, message: Outgoing) -> None:
        try:
            fields, size = self._write(message, self.destination, self._room, self._limit)
        except Refused as error:
            is_curable = isinstance(error, TooLarge) and self._queue is self._batcher
            cure = "; to send it through S3, set payload_bucket on the broker" if is_curable else ""
            raise Refused(f'cannot publish to "{self.destination.name}": {error}{cure}') from None
        if self._found and not self._held:
            if self._needs_dedup_ids and DEDUP_ID not in fields:
                fields[DEDUP_ID] = uuid4().hex
            done = partial(self._finish, message)
            # On a standard destination a group names a tenant, and has no order to keep.
            group = fields[GROUP_ID] if self.destination.fifo else None
            entry = self._queue.add(fields, done, size, group)
            if entry.done is not None:
                self._entries[message] = entry
            return
        self._held[message] = None
        if self._finding is None:
            self._finding = self.prepare()
            self._finding.addBoth(self._release)

    def withdraw(self, message: Outgoing) -> None:
        if (entry := self._entries.pop(message, None)) is not None:
            self._queue.withdraw(entry)
        self._held.pop(message, None)
        if self._finding is not None and not self._held:
            self._finding.cancel()

    def close(self) -> None:
        self._batcher.close()

    async def _find(self) -> None:
        destination, directory = self.destination, self._directory
        if destination.create:
            await Provisioner(self._client, directory, self._retrier).create_destination(
                destination
            )
        if isinstance(destination, SnsTopic):
            target = await directory.topic_arn(destination)
            attributes = directory.topic_attributes(destination)
        else:
            target = await directory.queue_url(destination)
            attributes = directory.queue_attributes(destination)
        try:
            self._adopt(await attributes)
        except AwsAccessDenied as error:
            # A publisher may lack this one permission; bad credentials are another matter.
            if not error.lacks_permission:
                raise
        self._target, self._found = target, True

    def _adopt(self, attributes: dict[str, str]) -> None:
        """Take the destination's limits. Where they are unknown, AWS has the last word."""
        topic = self.destination.is_topic
        stated = int(attributes.get("MaximumMessageSize", 0))
        self._room = stated or (limits.DEFAULT_SNS_BYTES if topic else limits.MAX_SQS_BYTES)
        self._limit = self._room if attributes or not topic else limits.MAX_SNS_BYTES
        self._batcher.max_bytes = self._room if topic else limits.MAX_SQS_BYTES
        if attributes and self.destination.fifo:
            self._need_dedup_ids(attributes.get("ContentBasedDeduplication") != "true")

    def _need_dedup_ids(self, needed: bool) -> None:
        if needed and not self._needs_dedup_ids:
            for entry in self._entries.values():
                entry.fields.setdefault(DEDUP_ID, uuid4().hex)
        self._needs_dedup_ids = needed

    def _release(self, failure: Failure | None) -> None:
        self._finding = None
        held, self._held = self._held, {}
        error: Any = failure and failure.value
        if isinstance(error, CancelledError):
            error = stopped(self._operation, self.destination.name)
        refused = []
        for message in held:
            try:
                if error is None:
                    self.send(message)
                else:
                    refused.append((message, error))
            except Refused as too_large:
                refused.append((message, too_large))
        # Last, since a caller who hears of it may publish again, and must not overtake the rest.
        for message, reason in refused:
            message.finish(reason)

    def _finish(self, message: Outgoing, error: AwsError | None) -> None:
        self._entries.pop(message, None)
        if error is not None and isinstance(error, NotFound):
            self._found = False
            self._directory.forget(self.destination)
        message.finish(error)

    def _call(self, entries: list[dict[str, Any]]) -> Deferred[Any]:
        client, name = self._client, self.destination.name
        if self.destination.is_topic:
            request = {"TopicArn": self._target, "PublishBatchRequestEntries": entries}
            return client.sns(self._operation, request, resource=name, attempts=2)
        request = {"QueueUrl": self._target, "Entries": entries}

        def read_checked(body: bytes) -> dict[str, Any]:
            return check_digests(read_json(body), entries)

        read = read_json if client.is_secure else read_checked
        return client.sqs(self._operation, request, resource=name, decode=read, attempts=2)

    def _retryable(self, sent: dict[str, Any], error: AwsError) -> bool:
        """An outage is; so is a refusal which teaches that the destination wants ids.

        Without leave to read its attributes, that is the only way to tell whether a FIFO
        destination deduplicates by content, which an id of ours would override.
        """
        if isinstance(error, Unavailable):
            self._warn(error)
            return True
        if GROUP_ID in sent and DEDUP_ID not in sent and "Deduplication" in error.detail:
            self._need_dedup_ids(True)
            return True
        return False

    def _warn(self, error: Exception) -> None:
        self._log.warn('cannot publish to "{destination}" yet: {error}', error=str(error))
