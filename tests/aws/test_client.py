from twisted.internet.defer import CancelledError, gatherResults
from twisted.web.http import datetimeToString

from tests.aws.scripted import (
    ScriptedCase,
    answer,
    hang_up,
    refuse,
    say_nothing,
    stall_mid_body,
)
from twisted_stream import AccessDenied, ConfigError, NotFound, Refused, ServiceStopped, Unavailable
from twisted_stream.aws import AwsError, SnsTopic, SqsQueue
from twisted_stream.aws.directory import CACHE_SIZE

TOKEN = "session-token-example"


class ClientCase(ScriptedCase):
    def setUp(self):
        super().setUp()
        self.account.declare_queue("orders")
        self.broker = self.started_broker(session_token=TOKEN)

    def call(self, **options):
        request = {"QueueName": "orders"}
        return self.broker.client.sqs("GetQueueUrl", request, resource="orders", **options)

    def script(self, *acts):
        self.front.next("GetQueueUrl", *acts)


class ErrorTests(ClientCase):
    def test_error_carries_the_operation_the_queue_and_the_code(self):
        error = self.failure(self.broker.directory.queue_url(SqsQueue("nope")), NotFound)
        self.assertIsInstance(error, AwsError)
        self.assertEqual(
            (error.operation, error.resource, error.code),
            ("GetQueueUrl", "nope", "QueueDoesNotExist"),
        )

    def test_code_outranks_status(self):
        for act, kind in [
            (refuse("RequestThrottled", status=403), Unavailable),
            (refuse("KmsThrottled"), Unavailable),
            (refuse("AccessDeniedException"), AccessDenied),
            (refuse("InvalidClientTokenId", status=403), AccessDenied),
            (refuse("ExpiredToken", status=403), AccessDenied),
            (refuse("ReceiptHandleIsInvalid", status=404), Refused),
            (answer(b"<html>Bad gateway", 502), Unavailable),
            (answer(b"<html>Welcome to the hotel</html>"), Unavailable),
        ]:
            self.script(act)
            self.assertIsInstance(self.failure(self.call(attempts=1), kind), AwsError)

    def test_documented_code_is_taken_from_the_legacy_header(self):
        legacy = "InvalidParameterValue;Sender"
        self.script(refuse("InvalidParameterValueException", x_amzn_query_error=legacy))
        self.assertEqual(self.failure(self.call(), Refused).code, "InvalidParameterValue")

    def test_error_quotes_no_token_and_no_control_character(self):
        message = f"No \x1b[2J match for {TOKEN}.\n\nThe Canonical String was {TOKEN}"
        self.script(refuse("SignatureDoesNotMatch", message, 403, date="nonsense"))
        error = self.failure(self.call(), AccessDenied)
        self.assertNotIn(TOKEN, repr(error))
        self.assertTrue(str(error).endswith("No \\x1b[2J match for ***."), str(error))


class RetryTests(ClientCase):
    def test_throttle_is_retried_after_a_pause(self):
        self.script(refuse("RequestThrottled", status=403))
        call = self.call()
        self.advance()
        self.assertNoResult(call)
        self.assertIn("QueueUrl", self.finish(call, within=1))
        self.assertEqual(self.broker.counters["api_calls", "GetQueueUrl"], 2)

    def test_gives_up_after_its_attempts(self):
        self.front.always = refuse("InternalError", status=500)
        self.failure(self.call(), Unavailable, within=5)
        self.assertEqual(len(self.front.seen), 3)

    def test_refusal_is_not_retried(self):
        self.front.always = refuse("InvalidParameterValue")
        self.failure(self.call(), Refused, within=5)
        self.assertEqual(len(self.front.seen), 1)

    def test_pooled_connection_that_closes_on_reuse_is_replaced(self):
        self.finish(self.call())
        self.script(hang_up)
        self.assertIn("QueueUrl", self.finish(self.call(), within=1))

    def test_unreachable_server_is_named(self):
        self.endpoint.refuse = True
        error = self.failure(self.call(), Unavailable, within=5)
        self.assertIn("http://aws.test: ConnectionRefusedError", str(error))

    def test_stalled_call_ends_at_its_deadline_and_its_socket_closes(self):
        for stall in (say_nothing, stall_mid_body):
            self.script(stall)
            call = self.call(timeout=25, attempts=1)
            self.advance(24.9)
            self.assertNoResult(call)
            self.assertEqual(self.failure(call, Unavailable, within=0.2).code, "Timeout")
            self.assertEqual(self.front.connections, 0)

    def test_each_attempt_is_signed_afresh(self):
        self.script(say_nothing)
        self.finish(self.call(), within=11)
        first, second = self.front.seen
        self.assertEqual(second.signed_at - first.signed_at, 10)

    def test_clock_offset_is_learned_either_way(self):
        for offset in (1200, -1200):

            def check_time(seen, offset=offset):
                now = self.clock.seconds() + offset
                if abs(seen.signed_at - now) <= 900:
                    return None
                date = datetimeToString(now)
                return refuse("SignatureDoesNotMatch", "Signature expired", 403, date=date)(seen)

            self.front.always, self.front.seen = check_time, []
            self.finish(gatherResults([self.call(attempts=1), self.call(attempts=1)]))
            self.finish(self.call(attempts=1))
            self.assertEqual(len(self.front.seen), 5)


class PoolTests(ClientCase):
    def test_hundreds_of_connections_are_kept_and_reused(self):
        for _ in range(2):
            self.finish(gatherResults([self.call() for _ in range(200)]))
        self.assertEqual(len({seen.request.client.port for seen in self.front.seen}), 200)

    def test_cancelling_closes_the_socket(self):
        for stall in (say_nothing, stall_mid_body):
            self.script(stall)
            call = self.call()
            self.advance()
            call.cancel()
            self.failure(call, CancelledError)
            self.assertEqual((self.front.connections, self.clock.getDelayedCalls()), (0, []))

    def test_stop_fails_every_call_and_leaves_no_timer_or_socket(self):
        self.script(say_nothing, stall_mid_body, refuse("InternalError", status=500))
        *calls, good = [self.call() for _ in range(4)]
        self.finish(good)
        self.finish(self.broker.stopService())
        for call in (*calls, self.call()):
            self.failure(call, ServiceStopped)
        self.assertEqual((self.front.connections, self.clock.getDelayedCalls()), (0, []))


class PersistTests(ClientCase):
    def test_outlasts_an_outage(self):
        self.endpoint.refuse, errors = True, []
        work = self.broker.retrier.run(self.call, errors.append)
        self.advance(600)
        self.endpoint.refuse = False
        self.finish(work, within=20)
        self.assertTrue(30 < len(errors) < 100, len(errors))

    def test_stop_cancels_it(self):
        self.endpoint.refuse = True
        work = self.broker.retrier.run(self.call, lambda error: None)
        self.advance(5)
        self.finish(self.broker.stopService())
        self.failure(work, CancelledError)
        self.assertEqual(self.clock.getDelayedCalls(), [])


class DirectoryTests(ClientCase):
    def find(self, name="orders"):
        return self.broker.directory.queue_url(SqsQueue(name))

    def test_callers_share_one_lookup(self):
        first, second = self.finish(gatherResults([self.find(), self.find()]))
        self.assertEqual([first, second], [self.finish(self.find())] * 2)
        self.assertEqual(len(self.front.seen), 1)

    def test_one_caller_cancelling_does_not_fail_the_other(self):
        first, second = self.find(), self.find()
        first.cancel()
        self.failure(first, CancelledError)
        self.assertTrue(self.finish(second).endswith("/orders"))

    def test_last_caller_cancelling_ends_the_lookup(self):
        self.script(say_nothing)
        lookup = self.find()
        lookup.cancel()
        self.failure(lookup, CancelledError)
        self.assertEqual(self.clock.getDelayedCalls(), [])

    def test_url_needs_no_call(self):
        url = "http://aws.test/000000000000/orders"
        self.assertEqual((self.finish(self.find(url)), self.front.seen), (url, []))

    def test_arn_names_the_owner(self):
        self.finish(self.find("arn:aws:sqs:us-east-1:111122223333:orders"))
        self.assertIn(b'"QueueOwnerAWSAccountId":"111122223333"', self.front.seen[0].body)

    def test_queue_of_another_region_is_refused(self):
        directory = self.started_broker(endpoint_url="http://sqs.us-east-1.aws.test").directory
        for name in (
            "arn:aws:sqs:eu-west-1:111122223333:orders",
            "https://sqs.eu-west-1.amazonaws.com/111122223333/orders",
            "https://eu-west-1.queue.amazonaws.com/111122223333/orders",
        ):
            error = self.failure(directory.queue_url(SqsQueue(name)), ConfigError)
            self.assertIn("add a broker for eu-west-1", str(error))

    def test_impossible_name_is_refused_without_a_call(self):
        self.assertIn("letters, digits", str(self.failure(self.find("my orders"), ConfigError)))
        self.assertEqual(self.front.seen, [])

    def test_missing_queue_is_forgotten(self):
        self.front.next("GetQueueAttributes", refuse("QueueDoesNotExist"))
        self.failure(self.broker.directory.queue_attributes(SqsQueue("orders")), NotFound)
        self.finish(self.find())
        self.assertEqual(len(self.front.calls("GetQueueUrl")), 2)

    def test_only_recent_names_are_kept(self):
        self.finish(self.find())
        for number in range(CACHE_SIZE):
            self.finish(self.find(f"http://aws.test/000000000000/q{number}"))
        self.finish(self.find())
        self.assertEqual(len(self.front.seen), 2)

    def test_resolving_a_topic_never_creates_it(self):
        arn = self.account.declare_topic("news")
        directory = self.broker.directory
        self.assertEqual(self.finish(directory.topic_arn(SnsTopic("news"))), arn)
        self.failure(directory.topic_attributes(SnsTopic("gossip")), NotFound)
        self.assertEqual(self.account.calls["CreateTopic"], 0)
