"""Apache ActiveMQ Classic, which Amazon MQ runs."""

import math
import re
from dataclasses import replace

import proton
from twisted.internet.defer import DeferredLock

from twisted_stream.amqp import native
from twisted_stream.amqp.address import AmqpAddress
from twisted_stream.amqp.connection import Connection
from twisted_stream.amqp.dialects.generic import Dialect, Source, Traits
from twisted_stream.amqp.dialects.management import LOOKUP_TIMEOUT, Stalled
from twisted_stream.amqp.links import Terminus
from twisted_stream.errors import AccessDenied, ConfigError, Refused
from twisted_stream.interfaces import Capabilities
from twisted_stream.plumbing.logs import caveat
from twisted_stream.plumbing.waiting import Latch, within

_SEVERAL = re.compile(r",|(^|\.)[*>](\.|$)")
"""A list of destinations, or a wildcard."""
_CHANGED_IN_A_COPY = re.compile(r"JMS(Deliver|Expiration|Redelivered|XDelivery|XUser)|x-ruststream")
_TRIAL_DELAY_MS = 2000


class Classic(Dialect):
    """Prefixes for addresses, and copies for all that must go back to a queue."""

    traits = Traits(
        title="ActiveMQ Classic",
        product="ActiveMQ",
        keeps_returns=True,
        serves_jms=True,
        properties=(
            *(f"AMQ_SCHEDULED_{each}" for each in ("DELAY", "PERIOD", "REPEAT", "CRON")),
            "scheduledJobId",
        ),
    )

    def __init__(self, connection: Connection, *, delay_queues: bool) -> None:
        super().__init__(connection, delay_queues=delay_queues)
        self._trial = DeferredLock()
        self._tried = False
        self._no_delays: str | None = None

    def check_topic(self, address: AmqpAddress) -> None:
        if address.subscription is not None:
            raise ConfigError(
                "subscription= needs shared subscriptions, which ActiveMQ Classic lacks; publish "
                'to topic("VirtualTopic.NAME"), and read the queue '
                f'"Consumer.{address.subscription}.VirtualTopic.NAME"'
            )
        if "#" in address.name.split("."):
            raise ConfigError('"#" is no wildcard on ActiveMQ Classic; end the name with ">"')

    async def source(self, address: AmqpAddress, instance: str, *, wants_dead: bool) -> Source:
        self.check_topic(address)
        return Source(replace(_terminus(address), selector=address.selector), counts_retries=False)

    async def target(self, address: AmqpAddress) -> Terminus:
        return _terminus(address)

    async def delay_target(self, address: AmqpAddress) -> Terminus:
        if why := await self._why_no_delays():
            raise Refused(f"delay cannot be honoured: {why}")
        return _terminus(address)

    async def _describe(
        self, address: AmqpAddress, source: Source, known: Capabilities
    ) -> Capabilities:
        is_one_queue = address.routing == "queue" and not _SEVERAL.search(address.name)
        copies = is_one_queue and not _CHANGED_IN_A_COPY.search(address.selector or "")
        try:
            delays = copies and not address.visit and not await self._why_no_delays()
        except Stalled:
            delays = False
        return replace(
            known,
            counts_retries=False,
            # Its policy discards a message that is not durable, which nothing shows in advance.
            keeps_rejected=None,
            release_reorders=True,
            pins_keys=True,
            copy_target=AmqpAddress.queue(address.name) if copies else None,
            copy_delay=math.inf if delays else 0,
        )

    async def _why_no_delays(self) -> str | None:
        async with self._trial:
            if not self._tried:
                try:
                    if not await self._schedules():
                        self._no_delays = "the broker's schedulerSupport is off"
                except (AccessDenied, Refused) as error:
                    self._no_delays = f"its scheduler cannot be tried on a temporary queue: {error}"
                self._tried = True
        return self._no_delays

    async def _schedules(self) -> bool:
        """It offers delays even with its scheduler off, so see whether one is overtaken."""
        connection, first = self.connection, Latch[bool]()
        inbox = connection.new_link(self.reply_source, receiver=True)
        await connection.attach(inbox)

        def read() -> None:
            for delivery, encoded in connection.engine.receive(inbox.pointer):
                native.update(delivery, native.ACCEPTED)
                native.settle(delivery)
                first.set(b"prompt" in encoded)
                # Not sooner, or the broker would log that it has nowhere to go.
                if b"delayed" in encoded:
                    inbox.close()
                    return

        inbox.on_news, inbox.on_lost = read, first.set
        native.grant(inbox.pointer, 2)
        try:
            outbox = connection.new_link(Terminus(inbox.remote_terminus.address), receiver=False)
            await connection.attach(outbox)
            try:
                wait = {proton.symbol("x-opt-delivery-delay"): _TRIAL_DELAY_MS}
                for each in (proton.Message("delayed", annotations=wait), proton.Message("prompt")):
                    native.transfer(outbox.pointer, each.body.encode(), bytes(each.encode()))
                connection.wake()
                if not await within(connection.reactor, LOOKUP_TIMEOUT, first.wait()):
                    raise Stalled("ActiveMQ Classic takes no messages")
            finally:
                outbox.close()
        except BaseException:
            inbox.close()
            raise
        return await first.wait()


def _terminus(address: AmqpAddress) -> Terminus:
    if address.visit:
        unseen = f'ActiveMQ Classic cannot be asked about "{address.name}"'
        caveat(address.name, f"{unseen}, so a misspelt name goes unnoticed and may be created")
    # It ignores the capabilities that tell a queue from a topic.
    prefix = "" if address.routing == "raw" else f"{address.routing}://"
    return Terminus(prefix + address.name)
