"""The broker that serves ``SqsQueue`` and ``SnsTopic``."""

import os
from collections import Counter, deque
from collections.abc import Sequence
from random import Random
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from twisted.application.service import Service
from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IStreamClientEndpoint
from zope.interface import implementer

from twisted_stream.aws.address import SnsTopic, SqsQueue
from twisted_stream.aws.batcher import Batcher
from twisted_stream.aws.client import AwsClient
from twisted_stream.aws.directory import CACHE_SIZE, Directory
from twisted_stream.aws.environment import SERVICES, Options
from twisted_stream.aws.payloads import Payloads
from twisted_stream.aws.pointers import read_buckets
from twisted_stream.aws.sender import AwsSender
from twisted_stream.aws.signing import Keys
from twisted_stream.aws.subscription import SqsSubscription
from twisted_stream.errors import ConfigError
from twisted_stream.interfaces import Address, IBroker, IRecipient, ISender, ISubscription
from twisted_stream.plumbing.logs import FaultLog
from twisted_stream.plumbing.retrying import Retrier


@implementer(IBroker)
class SqsBroker(Service):
    """Amazon SQS and SNS in one region. What is not given is found as the AWS CLI finds it.

    ``ca_file`` replaces the system's certificate authorities. Every connection is made through
    ``endpoint``, if there is one, with TLS on top where the URL is ``https``. Bodies too large
    for a message go through the S3 bucket ``payload_bucket``; of a list, all are read and the
    first is written to.
    """

    kind = "sqs"

    def __init__(
        self,
        *,
        region: str | None = None,
        endpoint_url: str | None = None,
        profile: str | None = None,
        access_key_id: str | None = None,
        secret_access_key: str | None = None,
        session_token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        endpoint: IStreamClientEndpoint | None = None,
        payload_bucket: str | Sequence[str] | None = None,
    ) -> None:
        keys = None
        if access_key_id and secret_access_key:
            keys = Keys(access_key_id, secret_access_key, session_token)
        elif (access_key_id, secret_access_key, session_token) != (None, None, None):
            raise ConfigError(
                "give both access_key_id and secret_access_key, or no keys and no session_token"
            )
        ca_path = None if ca_file is None else os.fspath(ca_file)
        self.counters: Counter[tuple[str, str]] = Counter()
        self._buckets = read_buckets(payload_bucket)
        services = (*SERVICES, "s3") if self._buckets else SERVICES
        self._options = Options(region, endpoint_url, profile, keys, ca_path, services)
        self._payloads: Payloads | None = None
        self._endpoint = endpoint
        self._batchers: dict[tuple[str, str], Batcher] = {}
        # A sender at work is held by its timers and calls; only the latest idle ones are kept.
        self._senders: WeakValueDictionary[tuple[str, str], AwsSender] = WeakValueDictionary()
        self._latest_senders: deque[AwsSender] = deque(maxlen=CACHE_SIZE)
        self._problem: str | None = None
        self._bound = False
        self._stopped = False

    def bind(self, reactor: Any, random: Random) -> None:
        self.client = AwsClient(self._options, self._endpoint, reactor, random, self.counters)
        self.retrier = Retrier(self.client.clock, random)
        self.directory = Directory(self.client)
        self._log = FaultLog("twisted_stream.aws", reactor)
        if self._buckets:
            from twisted_stream.aws.s3 import S3

            self._payloads = Payloads(self._buckets, S3(self.client, self._endpoint))
        self._bound = True

    def startService(self) -> None:
        super().startService()  # type: ignore[no-untyped-call]
        self.client.clock.start()

    def stopService(self) -> Deferred[None]:
        super().stopService()  # type: ignore[no-untyped-call]
        if self._stopped or not self._bound:
            return succeed(None)
        self._stopped = True
        self.retrier.stop()
        for sender in list(self._senders.values()):
            sender.close()
        for batcher in list(self._batchers.values()):
            batcher.close()
        closed = self.client.close()
        if payloads := self._payloads:
            closed.addCallback(lambda _: payloads.objects.close())
        return closed.addCallback(lambda _: None)

    def ready(self) -> Deferred[None]:
        def waiting(error: Exception) -> None:
            self._problem = str(error)
            self._log.warn("waiting for AWS credentials: {error}", error=str(error))

        return self.retrier.run(self.client.settings, waiting).addCallback(lambda _: None)

    def problem(self) -> str | None:
        if self._stopped:
            return "stopped"
        if self._bound and self.client.routes:
            return self.client.outages.problem()
        return self._problem or "looking for the region and the credentials"

    def describe(self) -> dict[str, str]:
        settings = self.client.keyring.settings if self._bound else None
        url = settings.urls["sqs"] if settings else self._options.endpoint_url
        region = self._options.region
        default = f"sqs.{region}.amazonaws.com" if region else "sqs.amazonaws.com"
        return {"host": urlsplit(url).netloc if url else default, "protocol": "sqs"}

    def queue(self, name: str) -> Address:
        return SqsQueue(name)

    def subscribe(self, source: Address, consumer: IRecipient) -> ISubscription:
        assert isinstance(source, SqsQueue)
        return SqsSubscription(
            source,
            consumer,
            self.client,
            self.directory,
            self.retrier,
            self.batcher,
            self._payloads,
        )

    def sender(self, destination: Address) -> ISender:
        assert isinstance(destination, SqsQueue | SnsTopic)
        key = (destination.service, destination.name)
        sender = self._senders.get(key)
        if sender is None:
            sender = AwsSender(
                destination, self.client, self.directory, self.retrier, self._payloads
            )
            self._senders[key] = sender
            self._latest_senders.append(sender)
        elif destination.create:
            sender.destination = destination
        return sender

    def batcher(self, operation: str, queue_url: str, resource: str) -> Batcher:
        """The batcher of a queue's deletes, or of its visibility changes."""

        def call(entries: list[dict[str, Any]]) -> Deferred[Any]:
            request = {"QueueUrl": queue_url, "Entries": entries}
            return self.client.sqs(operation, request, resource=resource, attempts=2)

        key = (operation, queue_url)
        if key not in self._batchers:
            clock, random = self.client.clock, self.client.random
            self._batchers[key] = Batcher(clock, random, operation, resource, call)
            if self._stopped:
                self._batchers[key].close()
        return self._batchers[key]
