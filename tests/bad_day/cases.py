"""One way to fill and inspect the queues of each real server, with a client that is not ours."""

import json
from uuid import uuid4

from tests.amqp.cases import ArtemisCase, Case, RabbitCase
from tests.conformance.rigs import OnMinistack, new_name
from tests.support.ministack import ministack
from twisted_stream import Backoff
from twisted_stream.aws import SqsQueue

AT_ONCE = Backoff(0.01, 0.01)


class Outage(Exception):
    """A handler's dependency is down."""


def fail(*_):
    raise Outage


class BadDay:
    """Queues have the default credit, and handlers are expected to raise `Outage`."""

    patience = 60

    def setUp(self):
        super().setUp()
        # Added first, so that it runs after the services have stopped.
        self.addCleanup(self.flushLoggedErrors, Outage)

    async def holds(self, queue, count):
        await self.until(
            lambda: self.depth(queue) == count,
            lambda: f"{self.depth(queue)} messages are in {queue.name}, not {count}\n{self.log}",
        )

    async def until_handled(self, handled, expected):
        await self.until(
            lambda: set(handled) >= set(expected),
            lambda: f"{len(set(expected) - set(handled))} were not handled\n{self.log}",
        )


class Rabbit(BadDay, RabbitCase):
    queue_type = "quorum"

    def make_queue(self, type=None, arguments=None, credit=None, **options):
        return super().make_queue(type, arguments, credit, **options)

    def broker_table(self):
        return f'kind = "amqp"\nurl = "{self.rabbit.url}"'

    def fill(self, queue, bodies):
        self.rabbit.send(queue.name, bodies)

    def set_policy(self, queue, definition):
        """Clients cannot see it."""
        self.rabbit.ctl("set_policy", queue.name, f"^{queue.name}$", json.dumps(definition))


class Artemis(BadDay, ArtemisCase):
    def make_queue(self, settings=None, credit=None, **options):
        return super().make_queue(settings, credit, **options)

    def broker_table(self):
        return f'kind = "amqp"\nurl = "{self.artemis.url}"'

    def fill(self, queue, bodies):
        self.artemis.send(queue.name, bodies)


class Sqs(BadDay, OnMinistack, Case):
    def make_queue(self, dead=None, receives=None, **options):
        """With `dead`, it has a redrive policy."""
        name = new_name() + (".fifo" if self.fifo else "")
        attributes = {"FifoQueue": "true"} if self.fifo else {}
        if dead is not None:
            policy = {"deadLetterTargetArn": self.arn(dead), "maxReceiveCount": receives}
            attributes["RedrivePolicy"] = json.dumps(policy)
        self.declare(name, attributes)
        return SqsQueue(name, wait=1, **options)

    def arn(self, queue):
        return f"arn:aws:sqs:{ministack().region}:{ministack().account_id}:{queue.name}"

    def broker_table(self):
        stack = ministack()
        return (
            f'kind = "sqs"\nregion = "{stack.region}"\nendpoint_url = "{stack.endpoint_url}"\n'
            f'access_key_id = "{stack.access_key}"\nsecret_access_key = "{stack.secret_key}"'
        )

    def fill(self, queue, bodies):
        sqs = ministack().client("sqs")
        url = sqs.get_queue_url(QueueName=queue.name)["QueueUrl"]
        for body in bodies:
            group = {"MessageGroupId": "one", "MessageDeduplicationId": uuid4().hex}
            sqs.send_message(QueueUrl=url, MessageBody=body, **(group if self.fifo else {}))
