"""Turns descriptors into queue URLs and topic ARNs. Nothing here creates anything."""

from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any

from twisted.internet.defer import Deferred, succeed
from twisted.python.failure import Failure

from twisted_stream.aws.address import AwsAddress, SnsTopic, SqsQueue
from twisted_stream.aws.client import AwsClient
from twisted_stream.aws.errors import AwsAccessDenied, AwsNotFound
from twisted_stream.aws.limits import MAX_LAG
from twisted_stream.errors import ConfigError, NotFound, Refused
from twisted_stream.plumbing.waiting import Latch

CACHE_SIZE = 1024

_Key = tuple[str, str]


class Directory:
    """Remembers the names used last. Concurrent callers share one lookup."""

    def __init__(self, client: AwsClient) -> None:
        self._client = client
        self._known: OrderedDict[_Key, str] = OrderedDict()
        self._lookups: dict[_Key, Latch[str]] = {}
        self._written: dict[tuple[str, str], tuple[str, float]] = {}

    def queue_url(self, queue: SqsQueue) -> Deferred[str]:
        return self._find(queue, lambda: self._look_up_queue(queue))

    def topic_arn(self, topic: SnsTopic) -> Deferred[str]:
        """The ARN that the topic has, if it exists."""
        return self._find(topic, lambda: self._look_up_topic(topic))

    def queue_attributes(self, queue: SqsQueue) -> Deferred[dict[str, str]]:
        """The queue's attributes as they are now, with what has been written but may not show."""

        def complete(response: dict[str, Any], url: str) -> dict[str, Any]:
            now = self._client.clock.seconds()
            self._written = {key: it for key, it in self._written.items() if now < it[1]}
            ours = {name: it[0] for (where, name), it in self._written.items() if where == url}
            return {"Attributes": (response.get("Attributes") or {}) | ours}

        def ask(url: str) -> Deferred[Any]:
            request = {"QueueUrl": url, "AttributeNames": ["All"]}
            read = self._client.sqs("GetQueueAttributes", request, resource=queue.name)
            return read.addCallback(complete, url)

        return self._attributes(queue, self.queue_url(queue).addCallback(ask))

    def topic_attributes(self, topic: SnsTopic) -> Deferred[dict[str, str]]:
        def ask(arn: str) -> Deferred[Any]:
            return self._client.sns("GetTopicAttributes", {"TopicArn": arn}, resource=topic.name)

        return self._attributes(topic, self.topic_arn(topic).addCallback(ask))

    def believe(self, queue_url: str, name: str, value: str) -> None:
        """An attribute has just been set."""
        self._written[queue_url, name] = (value, self._client.clock.seconds() + MAX_LAG)

    def remember(self, address: AwsAddress, found: str) -> None:
        self._known[address.service, address.name] = found
        if len(self._known) > CACHE_SIZE:
            self._known.popitem(last=False)

    def forget(self, address: AwsAddress) -> None:
        """For a caller that has been told ``NotFound``."""
        self._known.pop((address.service, address.name), None)

    def _attributes(self, address: AwsAddress, response: Deferred[Any]) -> Deferred[dict[str, str]]:
        def forget_if_missing(failure: Failure) -> Any:
            if failure.check(NotFound):
                self.forget(address)
            return failure

        return response.addCallbacks(lambda r: r.get("Attributes") or {}, forget_if_missing)

    def _find(
        self, address: AwsAddress, look_up: Callable[[], Coroutine[Any, Any, str]]
    ) -> Deferred[str]:
        key = (address.service, address.name)
        if key in self._known:
            self._known.move_to_end(key)
            return succeed(self._known[key])
        if key in self._lookups:
            return self._lookups[key].wait()

        def finish(result: str | Failure) -> None:
            del self._lookups[key]
            if isinstance(result, str):
                self.remember(address, result)
            lookup.set(result)

        work = Deferred.fromCoroutine(look_up())
        lookup = self._lookups[key] = Latch(on_deserted=work.cancel)
        work.addBoth(finish)
        return lookup.wait()

    async def _look_up_queue(self, queue: SqsQueue) -> str:
        await self._check(queue)
        location = queue.location
        if location.form == "url":
            return queue.name.rstrip("/")
        request = {"QueueName": location.short_name}
        if location.account:
            request["QueueOwnerAWSAccountId"] = location.account
        response = await self._client.sqs("GetQueueUrl", request, resource=queue.name)
        return str(response["QueueUrl"])

    async def _look_up_topic(self, topic: SnsTopic) -> str:
        region = await self._check(topic)
        if topic.location.form == "arn":
            return topic.name
        _, partition, _, _, account, *_ = (await self._any_own_arn(topic.name)).split(":")
        return f"arn:{partition}:sns:{region}:{account}:{topic.name}"

    async def _any_own_arn(self, resource: str) -> str:
        """An ARN in our account. SNS is asked first, since a VPC may have no route to STS."""
        try:
            page = await self._client.sns("ListTopics", {}, resource=resource)
            if page.get("Topics"):
                return str(page["Topics"][0]["TopicArn"])
        except AwsAccessDenied as error:
            if not error.lacks_permission:
                raise
        try:
            # This needs no permission.
            me = await self._client.sns("GetCallerIdentity", {}, resource=resource, service="sts")
        except Refused:
            detail = "SNS lists no topics, and there is no STS to ask; create it, or give its ARN"
            raise AwsNotFound("ListTopics", resource, "NotFound", detail) from None
        return str(me["Arn"])

    async def _check(self, address: AwsAddress) -> str:
        """Return the broker's region, if ``address`` can be there."""
        address.check_name()
        settings = await self._client.settings()
        region = address.location.region
        # A regional endpoint could answer for its own queue of that name. An emulator has one.
        regional = f".{settings.region}." in settings.urls[address.service]
        if regional and region not in (None, settings.region):
            raise ConfigError(
                f"{address.name!r} is in {region}, but its broker is in {settings.region}; "
                f"add a broker for {region} and name it with broker="
            )
        return settings.region
