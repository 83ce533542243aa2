"""Conformance: what is published is what arrives."""

# Trial's assertions have no annotations.
# mypy: allow-untyped-calls

from dataclasses import dataclass

from twisted_stream.app import App
from twisted_stream.errors import ConfigError, NotFound, Refused, ServiceStopped, StreamError
from twisted_stream.headers import CONTENT_TYPE, CORRELATION_ID
from twisted_stream.testing.conformance_harness import Harness, numbered


@dataclass
class Parcel:
    id: int
    label: str


class MessageChecks(Harness):
    async def test_any_bytes_arrive_unchanged(self) -> None:
        queue = self.make_queue()
        bodies = [b"", b"\0", bytes(range(256)), b"aGVsbG8=", b" \r\n", bytes(range(250)) * 600]
        await self.send(queue, *bodies)
        calls = await self.take(queue, len(bodies), bytes)
        self.assertEqual(sorted(call.payload for call in calls), sorted(bodies))

    async def test_any_text_arrives_unchanged(self) -> None:
        queue = self.make_queue()
        texts = ["", "\0", "\uffff", "\N{PACKAGE} посылка", "<a>&amp;</a>", '"quoted"']
        await self.send(queue, *texts)
        calls = await self.take(queue, len(texts))
        self.assertEqual(sorted(call.payload for call in calls), sorted(texts))

    async def test_typed_payload_travels_as_plain_json(self) -> None:
        queue = self.make_queue()
        await self.send(queue, Parcel(7, "lamp"))
        [call] = await self.take(queue, 1, Parcel)
        self.assertEqual(call.payload, Parcel(7, "lamp"))
        self.assertEqual(call.message.body, b'{"id":7,"label":"lamp"}')
        self.assertEqual(call.message.headers[CONTENT_TYPE], "application/json")

    async def test_headers_keep_their_values(self) -> None:
        queue = self.make_queue()
        headers = {"text": "é \N{PACKAGE}", "raw": b"\0\xff", "count": -12, CORRELATION_ID: "c-1"}
        await self.send(queue, "a", headers=headers)
        [call] = await self.take(queue, 1)
        self.assertEqual({name: call.message.headers.get(name) for name in headers}, headers)

    async def test_headers_outlive_later_messages(self) -> None:
        queue = self.make_queue()
        service = await self.start()
        for label in numbered(5):
            await self.publish(service, queue, label, headers={"raw": label.encode()})
        calls = await self.take(queue, 5)
        read = [(call.payload.encode(), call.message.headers["raw"]) for call in calls]
        self.assertEqual([header for _, header in read], [body for body, _ in read])

    async def test_key_arrives(self) -> None:
        queue = self.make_queue()
        await self.send(queue, "a", key="customer-7")
        [call] = await self.take(queue, 1)
        self.assertEqual(call.message.key, "customer-7")

    async def test_equal_payloads_are_separate_messages(self) -> None:
        queue = self.make_queue()
        await self.send(queue, "same", "same", "same", key="k")
        ids = {call.message.id for call in await self.take(queue, 3)}
        self.assertEqual(len(ids - {None}), 3)

    async def test_message_tells_when_it_was_sent(self) -> None:
        queue = self.make_queue()
        await self.send(queue, "a")
        [call] = await self.take(queue, 1)
        self.assertApproximates(call.message.sent_at, self.reactor.seconds(), 60)

    async def test_burst_of_publishes_arrives_once_each(self) -> None:
        queue = self.make_queue()
        await self.send(queue, *numbered(200))
        self.assertEqual(sorted(c.payload for c in await self.take(queue, 200)), numbered(200))

    async def test_unsendable_message_fails_alone(self) -> None:
        queue = self.make_queue()
        service = await self.start()
        before = self.publish(service, queue, "before")
        bad = self.publish(service, queue, "bad", headers={"odd": object()})
        after = self.publish(service, queue, "after")
        self.assertIn("odd", str(await self.failure(bad, StreamError)))
        await before
        await after
        self.assertEqual({c.payload for c in await self.take(queue, 2)}, {"before", "after"})

    async def test_delay_is_honoured_or_refused(self) -> None:
        queue = self.make_queue()
        probe = await self.consume(queue)
        began = self.reactor.seconds()
        sending = self.publish(probe.service, queue, "later", delay=1)
        if self.schedules:
            await sending
            await self.called(probe, 1)
            self.assertGreater(probe.calls[0].at - began, 0.9)
        else:
            self.assertIn("delay", str(await self.failure(sending, Refused)))
        await self.leaves(probe, queue, 0)

    async def test_dedup_id_is_honoured_or_refused(self) -> None:
        queue = self.make_queue()
        service = await self.start()
        first = self.publish(service, queue, "first", key="k", dedup_id="once")
        if not self.deduplicates:
            self.assertIn("dedup_id", str(await self.failure(first, Refused)))
            return
        await first
        await self.publish(service, queue, "second", key="k", dedup_id="once")
        self.assertEqual([call.payload for call in await self.take(queue, 1)], ["first"])

    async def test_priority_ttl_and_subject_are_carried_or_refused(self) -> None:
        queue = self.make_queue()
        service = await self.start()
        options = {"priority": 7, "ttl": 600, "subject": "Order"}
        for name, value in options.items():
            sending = self.publish(service, queue, name, **{name: value})
            if name in queue.carries:
                await sending
            else:
                self.assertIn(name, str(await self.failure(sending, Refused)))
        calls = await self.take(queue, len(queue.carries))
        self.assertEqual({call.payload for call in calls}, queue.carries)

    async def test_publish_before_the_start_waits_for_it(self) -> None:
        queue = self.make_queue()
        await self.publish(self.launch(), queue, "early")
        self.assertEqual([call.payload for call in await self.take(queue, 1)], ["early"])

    async def test_stop_sees_publishes_through_and_refuses_later_ones(self) -> None:
        queue = self.make_queue()
        service = await self.start()
        sending = self.publish(service, queue, "last")
        await service.stopService()
        self.successResultOf(sending)
        await self.failure(self.publish(service, queue, "late"), ServiceStopped)
        self.assertEqual([call.payload for call in await self.take(queue, 1)], ["last"])

    async def test_missing_source_is_fatal_at_the_start(self) -> None:
        missing = self.missing_queue()
        app = App("conformance")
        app.include(_ignore, missing)
        self.assertIn(missing.name, str(await self.refusal_to_start(app, NotFound)))

    async def test_missing_dead_letter_queue_is_fatal_at_the_start(self) -> None:
        missing = self.missing_queue()
        app = App("conformance")
        app.include(_ignore, self.make_queue(), dead_letter=missing)
        self.assertIn(missing.name, str(await self.refusal_to_start(app, NotFound)))

    async def test_publish_to_a_missing_queue_fails_alone(self) -> None:
        missing, queue = self.missing_queue(), self.make_queue()
        service = await self.start()
        lost, kept = self.publish(service, missing, "a"), self.publish(service, queue, "b")
        self.assertIn(missing.name, str(await self.failure(lost, NotFound)))
        await kept
        self.assertEqual([call.payload for call in await self.take(queue, 1)], ["b"])

    async def test_reply_inherits_its_input_s_key(self) -> None:
        queue, answers = self.make_queue(), self.make_queue()
        await self.send(queue, "ping", key="k")
        probe = await self.consume(queue, lambda text, _: text.upper(), reply_to=answers)
        [call] = await self.take(answers, 1)
        self.assertEqual((call.payload, call.message.key), ("PING", "k"))
        await self.leaves(probe, queue, 0)

    async def test_request_is_answered_or_refused(self) -> None:
        queue = self.make_queue()
        await self.consume(queue, lambda text, _: text.upper())
        asking = (await self.start()).request(queue, "ping", str)
        if self.replies:
            self.assertEqual(await asking, "PING")
        else:
            await self.failure(asking, ConfigError)


def _ignore(payload: bytes) -> None:
    """A handler for a service that never gets as far as calling it."""
