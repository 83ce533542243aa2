"""Request/reply on RabbitMQ, against plain Proton in each role."""

from uuid import UUID

from proton import UNDESCRIBED, Array, Data, Message, Terminus, symbol
from proton.reactor import LinkOption
from twisted.internet.defer import gatherResults
from twisted.internet.threads import deferToThread

from tests.amqp.cases import RabbitCase
from twisted_stream import NotFound, RequestTimeout
from twisted_stream.testing.conformance_harness import numbered


class Temporary(LinkOption):
    def apply(self, link):
        link.source.expiry_policy = Terminus.EXPIRE_WITH_LINK
        link.source.capabilities.put_object(
            Array(UNDESCRIBED, Data.SYMBOL, symbol("temporary-queue"))
        )


def shout(text, ctx):
    return text.upper()


class RequestTests(RabbitCase):
    def proton_asks(self, queue, *, stays=True, **fields):
        with self.rabbit.connect() as connection:
            inbox = connection.create_receiver(None, dynamic=True, credit=1, options=Temporary())
            request = Message("ping", reply_to=inbox.link.remote_source.address, **fields)
            connection.create_sender(f"/queues/{queue.name}").send(request)
            if not stays:
                return inbox.close()
            reply = inbox.receive(timeout=10)
            matched = reply.correlation_id
            return bytes(reply.body).decode(), bytes(matched) if isinstance(
                matched, memoryview
            ) else matched

    def proton_answers(self, queue, count):
        """Answer in reverse order, and return the reply addresses that were used."""
        requests = self.rabbit.receive(queue.name, count)
        with self.rabbit.connect() as connection:
            sender = connection.create_sender(requests[0].reply_to)
            for request in reversed(requests):
                sender.send(
                    Message(f"re: {request.body.decode()}", correlation_id=request.correlation_id)
                )
        return {request.reply_to for request in requests}

    async def test_responder_echoes_a_correlation_id_of_any_type(self):
        queue = self.make_queue()
        await self.consume(queue, shout)
        for given in ("c-1", 7, UUID(int=7), b"\0\1"):
            reply = await deferToThread(self.proton_asks, queue, correlation_id=given)
            self.assertEqual(reply, ("PING", given))

    async def test_responder_falls_back_on_the_message_id(self):
        queue = self.make_queue()
        await self.consume(queue, shout)
        self.assertEqual(await deferToThread(self.proton_asks, queue, id="m-1"), ("PING", "m-1"))

    async def test_requester_that_has_gone_does_not_make_the_responder_loop(self):
        queue = self.make_queue()
        self.proton_asks(queue, stays=False, correlation_id="c")
        probe = await self.consume(queue, shout)
        await self.until(lambda: "requester cannot be reached" in self.log)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.attempts, [1])

    async def test_requester_that_goes_after_its_first_reply_does_not_either(self):
        queue = self.make_queue()
        probe = await self.consume(queue, shout)
        requester = await self.start()
        await requester.request(queue, "first", str)
        await requester.stopService()
        gone = probe.calls[0].message.headers["reply-to"]
        await self.send(queue, "second", headers={"reply-to": gone})
        await self.until(lambda: "requester cannot be reached" in self.log)
        await self.leaves(probe, queue, 0)
        self.assertEqual(probe.attempts, [1, 1])

    async def test_unusable_reply_address_does_not_either(self):
        queue, absent = self.make_queue(), self.rabbit.name(self)
        addresses = [absent, "/nonsense", "/queues/", "/exchanges/absent/k", "/queues/a%zz"]
        self.rabbit.send(queue.name, [Message("a", reply_to=each) for each in addresses])
        probe = await self.consume(queue, shout)
        await self.called(probe, len(addresses))
        await self.leaves(probe, queue, 0)
        self.assertIsNone(self.rabbit.info(absent))

    async def test_concurrent_requests_share_one_reply_link(self):
        queue, service = self.make_queue(), await self.start()
        asking = gatherResults([service.request(queue, text, str) for text in numbered(300)])
        addresses = await deferToThread(self.proton_answers, queue, 300)
        self.assertEqual(await asking, [f"re: {text}" for text in numbered(300)])
        self.assertEqual(len(addresses), 1)

    async def test_late_reply_is_not_taken_for_the_next_request_s(self):
        queue, service = self.make_queue(), await self.start()
        await self.failure(service.request(queue, "old", str, timeout=1, ttl=None), RequestTimeout)
        await deferToThread(self.proton_answers, queue, 1)
        asking = service.request(queue, "new", str)
        await deferToThread(self.proton_answers, queue, 1)
        self.assertEqual(await asking, "re: new")
        self.assertIn("matches no waiting request", self.log)

    async def test_request_to_a_missing_queue_fails_at_once(self):
        await self.failure((await self.start()).request(self.missing_queue(), "a", str), NotFound)

    async def test_requests_work_again_after_a_lost_connection(self):
        queue = self.make_queue()
        await self.consume(queue, shout)
        service = await self.start(None, self.proxied())
        self.assertEqual(await service.request(queue, "a", str), "A")
        await self.proxy.cut()
        await self.reconnected(service)
        self.assertEqual(await service.request(queue, "b", str), "B")
