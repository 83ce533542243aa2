"""Visibility, redrive, FIFO order and long polls, on a clock."""

from tests.embedded.account_client import AccountTestCase, arn, bodies, redrive, text, url

Q = "q.fifo"


class VisibilityTests(AccountTestCase):
    def test_receivers_compete_in_order(self):
        self.send("q", *"abc")
        self.assertEqual([bodies(self.receive("q", 2)) for _ in range(3)], [["a", "b"], ["c"], []])

    def test_message_returns_after_thirty_seconds_with_a_new_handle(self):
        self.send("q", "a")
        [first] = self.receive("q")
        self.clock.advance(29.9)
        self.assertEqual(self.receive("q"), [])
        self.clock.advance(0.1)
        [second] = self.receive("q")
        self.assertEqual(second["Attributes"]["ApproximateReceiveCount"], "2")
        self.assertNotEqual(second["ReceiptHandle"], first["ReceiptHandle"])

    def test_change_counts_from_now(self):
        self.send("q", "a")
        [message] = self.receive("q")
        self.clock.advance(20)
        self.change("q", message, 30)
        self.clock.advance(29)
        self.assertEqual(self.receive("q"), [])
        self.clock.advance(1)
        self.assertEqual(bodies(self.receive("q")), ["a"])

    def test_change_past_twelve_hours_is_refused(self):
        self.send("q", "a")
        [message] = self.receive("q")
        self.clock.advance(10)
        self.change("q", message, 43_190)
        self.assert_refused("InvalidParameterValue", self.change, "q", message, 43_191)

    def test_expired_handle_works_until_the_next_receive(self):
        self.send("q", "a")
        [message] = self.receive("q")
        self.clock.advance(31)
        self.change("q", message, 5)
        self.assertEqual(self.receive("q"), [])
        self.clock.advance(6)
        self.delete("q", message)
        self.assertEqual(self.account.queued("q"), [])

    def test_older_handle_deletes_nothing(self):
        self.send("q", "a")
        [older] = self.receive("q", VisibilityTimeout=0)
        self.receive("q")
        self.delete("q", older)
        self.assertEqual(bodies(self.account.queued("q")), ["a"])

    def test_deleted_message_can_be_deleted_but_not_changed(self):
        self.send("q", "a")
        [message] = self.receive("q")
        self.delete("q", message)
        self.delete("q", message)
        self.assert_refused("InvalidParameterValue", self.change, "q", message, 1)

    def test_handle_of_another_queue_is_invalid(self):
        self.send("q", "a")
        [message] = self.receive("q")
        self.assert_refused("ReceiptHandleIsInvalid", self.delete, "other", message, status=404)

    def test_batches_settle_entry_by_entry(self):
        self.send("q", "a")
        [message] = self.receive("q")
        handles = {"good": message["ReceiptHandle"], "bad": "junk"}
        entries = [{"Id": name, "ReceiptHandle": handle} for name, handle in handles.items()]
        changed = self.sqs.change_message_visibility_batch(
            QueueUrl=url("q"), Entries=[entry | {"VisibilityTimeout": 1} for entry in entries]
        )
        for answer in (changed, self.sqs.delete_message_batch(QueueUrl=url("q"), Entries=entries)):
            self.assertEqual(answer["Successful"], [{"Id": "good"}])
            self.assertEqual([f["Code"] for f in answer["Failed"]], ["ReceiptHandleIsInvalid"])

    def test_receive_ranges_are_checked(self):
        for parameters in ({"count": 11}, {"WaitTimeSeconds": 21}, {"VisibilityTimeout": -1}):
            self.assert_refused("InvalidParameterValue", self.receive, "q", **parameters)

    def test_delay_of_a_message_overrides_the_queues(self):
        self.account.declare_queue("q", {"DelaySeconds": "10"})
        self.send("q", "late")
        self.send("q", "now", DelaySeconds=0)
        self.assertEqual(bodies(self.receive("q")), ["now"])
        self.clock.advance(10)
        self.assertEqual(bodies(self.receive("q")), ["late"])

    def test_retention_removes_a_message(self):
        self.account.declare_queue("q", {"MessageRetentionPeriod": "60"})
        self.send("q", "old")
        self.clock.advance(59)
        self.send("q", "new")
        self.clock.advance(1)
        self.assertEqual(bodies(self.receive("q")), ["new"])


class RedriveTests(AccountTestCase):
    def test_move_happens_on_the_next_receive(self):
        self.account.declare_queue("q", {"RedrivePolicy": redrive("dead", 2)})
        sent = self.send("q", "a", MessageAttributes={"k": text("v")})
        for _ in range(2):
            self.assertEqual(bodies(self.receive("q")), ["a"])
            self.clock.advance(30)
        self.assertEqual(self.receive("dead"), [])
        self.assertEqual(self.receive("q"), [])
        [dead] = self.receive("dead")
        self.assertEqual(dead["MessageId"], sent["MessageId"])
        self.assertEqual(dead["MessageAttributes"], {"k": text("v")})
        names = ("ApproximateReceiveCount", "DeadLetterQueueSourceArn", "SentTimestamp")
        self.assertEqual([dead["Attributes"][n] for n in names], ["3", arn("q"), "1700000000000"])
        self.assertEqual(bodies(self.account.redriven("q")), ["a"])

    def test_fifo_move_frees_the_group_and_replaces_the_deduplication_id(self):
        self.account.declare_queue(Q, {"RedrivePolicy": redrive("dead.fifo", 1)})
        self.send(Q, "a1", "a2")
        self.receive(Q, 1, VisibilityTimeout=0)
        self.assertEqual(bodies(self.receive(Q)), ["a2"])
        [dead] = self.receive("dead.fifo")
        self.assertEqual(dead["Attributes"]["MessageDeduplicationId"], dead["MessageId"])

    def test_queues_that_name_each_other_still_deliver(self):
        self.account.declare_queue("a", {"RedrivePolicy": redrive("b", 1)})
        self.account.declare_queue("b", {"RedrivePolicy": redrive("a", 1)})
        self.send("a", "m")
        self.receive("a", VisibilityTimeout=1)
        _, on_b = self.poll("a"), self.poll("b")
        self.clock.advance(1)
        self.assertEqual(on_b.bodies(), ["m"])


class FifoTests(AccountTestCase):
    def test_group_is_locked_until_all_received_are_deleted(self):
        self.send(Q, "a1", "a2", "a3", "b1")
        first, second = self.receive(Q, 2)
        self.assertEqual(bodies(self.receive(Q)), ["b1"])
        self.delete(Q, first)
        self.assertEqual(self.receive(Q), [])
        self.delete(Q, second)
        self.assertEqual(bodies(self.receive(Q)), ["a3"])

    def test_released_head_returns_alone(self):
        self.send(Q, "a1", "a2", "a3")
        head, _ = self.receive(Q, 2)
        self.change(Q, head, 0)
        self.assertEqual(bodies(self.receive(Q)), ["a1"])

    def test_released_follower_waits_for_the_head(self):
        self.send(Q, "a1", "a2")
        _, follower = self.receive(Q)
        self.change(Q, follower, 0)
        self.assertEqual(self.receive(Q), [])

    def test_expired_handle_is_refused(self):
        self.send(Q, "a1")
        [message] = self.receive(Q)
        self.clock.advance(30)
        self.assert_refused("InvalidParameterValue", self.delete, Q, message)

    def test_duplicate_is_dropped_for_five_minutes_even_after_a_delete(self):
        original = self.send(Q, "a1")
        self.delete(Q, self.receive(Q)[0])
        self.clock.advance(299)
        self.assertEqual(self.send(Q, "a1")["MessageId"], original["MessageId"])
        self.assertEqual(self.receive(Q), [])
        self.clock.advance(1)
        self.assertGreater(self.send(Q, "a1")["SequenceNumber"], original["SequenceNumber"])
        self.assertEqual(bodies(self.account.published(Q)), ["a1", "a1"])

    def test_deduplication_scope(self):
        for name, scope, kept in (("a.fifo", "queue", 1), ("b.fifo", "messageGroup", 2)):
            self.account.declare_queue(name, {"DeduplicationScope": scope})
            self.send(name, "a1", "b1", "b2", MessageDeduplicationId="same")
            self.assertEqual(len(self.account.queued(name)), kept)

    def test_content_deduplication_looks_only_at_the_body(self):
        self.account.declare_queue(Q, {"ContentBasedDeduplication": "true"})
        for body, value in (("a", "1"), ("a", "2"), ("b", "2")):
            fields = {"MessageGroupId": "g", "MessageAttributes": {"k": text(value)}}
            self.sqs.send_message(QueueUrl=url(Q), MessageBody=body, **fields)
        self.assertEqual(bodies(self.receive(Q)), ["a", "b"])

    def test_attempt_id_replays_and_resets_visibility(self):
        self.send(Q, "a1", "a2")
        first = self.receive(Q, ReceiveRequestAttemptId="x")
        self.clock.advance(20)
        self.assertEqual(self.receive(Q, ReceiveRequestAttemptId="x"), first)
        self.clock.advance(20)
        self.assertEqual(self.receive(Q), [])

    def test_attempt_id_is_refused_once_a_message_has_changed(self):
        self.send(Q, "a1")
        [message] = self.receive(Q, ReceiveRequestAttemptId="x")
        self.change(Q, message, 60)
        with self.assertRaisesRegex(Exception, "InvalidParameterValue"):
            self.receive(Q, ReceiveRequestAttemptId="x")

    def test_group_on_a_standard_queue_does_not_lock(self):
        self.send("q", "a", "b", MessageGroupId="g")
        self.receive("q", 1)
        self.assertEqual(self.receive("q")[0]["Attributes"]["MessageGroupId"], "g")


class LongPollTests(AccountTestCase):
    def test_only_an_open_poll_holds_timers(self):
        self.site.doStart()
        self.send("q", "a")
        self.receive("q")
        self.assertEqual(self.clock.getDelayedCalls(), [])
        poll = self.poll("q")
        self.clock.advance(19)
        self.assertFalse(poll.answered)
        self.clock.advance(1)
        self.assertEqual(poll.json(), {})
        self.assertEqual(self.clock.getDelayedCalls(), [])

    def test_oldest_poll_gets_a_whole_batch(self):
        first, second = self.poll("q"), self.poll("q")
        entries = [{"Id": body, "MessageBody": body} for body in "abc"]
        self.sqs.send_message_batch(QueueUrl=url("q"), Entries=entries)
        self.assertEqual(first.bodies(), ["a", "b", "c"])
        self.assertFalse(second.answered)

    def test_poll_wakes_when_a_message_becomes_visible(self):
        first, second = self.poll("q", VisibilityTimeout=3), self.poll("q")
        self.send("q", "a", DelaySeconds=5)
        self.clock.advance(5)
        self.assertEqual((first.bodies(), second.answered), (["a"], False))
        self.clock.advance(3)
        self.assertEqual(second.bodies(), ["a"])

    def test_poll_wakes_when_a_group_is_unlocked(self):
        self.send(Q, "a1", "a2")
        [head] = self.receive(Q, 1)
        poll = self.poll(Q)
        self.delete(Q, head)
        self.assertEqual(poll.bodies(), ["a2"])

    def test_queue_gives_the_default_wait(self):
        self.account.declare_queue("q", {"ReceiveMessageWaitTimeSeconds": "5"})
        poll = self.call("ReceiveMessage", "q")
        self.assertFalse(poll.answered)
        self.clock.advance(5)
        self.assertEqual(poll.json(), {})

    def test_dropped_poll_takes_nothing(self):
        self.poll("q").drop()
        self.assertEqual(self.clock.getDelayedCalls(), [])
        self.send("q", "a")
        self.assertEqual(bodies(self.receive("q")), ["a"])

    def test_end_polls_by_queue_and_all(self):
        a, b = self.poll("a"), self.poll("b")
        self.account.end_polls("a")
        self.assertEqual((a.json(), b.answered), ({}, False))
        self.account.end_polls()
        self.assertEqual((b.json(), self.clock.getDelayedCalls()), ({}, []))
