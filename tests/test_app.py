"""Declaring handlers, and the mistakes that are caught there."""

from collections.abc import Sequence
from functools import partial, wraps

from twisted.trial.unittest import SynchronousTestCase
from zope.interface import implementer

from tests.runtime.kinds import Job, Kit
from twisted_stream import FAIL_FAST, App, ConfigError, Context, IHandler, Json, Raw
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SnsTopic


def pick(job: Job):
    pass


async def pick_async(job: Job):
    pass


def pick_many(batch: list[Job]):
    pass


class MistakeTests(SynchronousTestCase):
    def refused(self, text, handler=pick, source="jobs", **options):
        error = self.assertRaises(ConfigError, App("shop").include, handler, source, **options)
        self.assertIn(text, str(error))
        self.assertRegex(str(error), r"^subscriber (shop\.)?\S+: ")

    def test_a_batch_larger_than_its_credit(self):
        self.refused(
            'subscriber shop.pick_many: batch=50 is larger than credit=32 on "restock"; '
            "raise credit or lower batch",
            pick_many,
            AmqpAddress.queue("restock", credit=32),
            batch=50,
        )

    def test_no_credit(self):
        error = self.assertRaises(ConfigError, AmqpAddress.queue, "jobs", credit=0)
        self.assertIn('"jobs": credit=0', str(error))

    def test_a_list_with_no_batch(self):
        self.refused("takes a list but has no batch", pick_many)

    def test_a_batch_with_no_list(self):
        self.refused("must be annotated list[...]", batch=5)

    def test_a_count_that_is_not_one(self):
        for option in ("concurrency", "threads", "batch", "max_attempts"):
            for value in (0, -1, 1.5, "2", True):
                self.refused(f"{option}={value!r} must be a whole number", **{option: value})

    def test_a_timeout_that_is_not_a_duration(self):
        for value in (0, -1, "5s", float("nan")):
            self.refused(f"timeout={value!r}", timeout=value)

    def test_an_unknown_option(self):
        self.refused("unknown option 'max_attempt'; did you mean max_attempts?", max_attempt=3)

    def test_threads_with_a_timeout(self):
        self.refused("a thread cannot be cancelled", threads=2, timeout=5)

    def test_threads_with_a_coroutine(self):
        self.refused("threads is for a blocking `def`", pick_async, threads=2)

    def test_threads_with_another_concurrency(self):
        self.refused("concurrency=3 differs from threads=2", threads=2, concurrency=3)

    def test_asyncio_with_a_plain_function(self):
        self.refused("needs an `async def`", asyncio=True)

    def test_an_error_policy_that_is_no_outcome(self):
        self.refused("on_error='drop' must be an Outcome or FAIL_FAST", on_error="drop")

    def test_a_dead_letter_target_that_is_the_source(self):
        self.refused("dead_letter is the source itself", dead_letter="jobs")

    def test_a_destination_that_is_none_of_the_kinds(self):
        self.refused("dead_letter must be a queue's name", dead_letter=FAIL_FAST)
        self.refused("reply_to must be a queue's name", reply_to="")

    def test_an_sns_topic_as_a_source(self):
        self.refused("cannot read the SNS topic", source=SnsTopic("news"))

    def test_other_options_of_the_wrong_kind(self):
        self.refused("must be an ICodec object", codec=Json)
        self.refused("backoff=5 must be", backoff=5)
        self.refused("must be True, or a function", ordered="key")
        self.refused("middleware must be a list", middleware=pick)

    def test_the_wrong_parameters(self):
        def reversed_order(ctx: Context, job: Job):
            pass

        def generator(job: Job):
            yield

        self.refused("takes (payload) or (payload, ctx)", lambda: None)
        self.refused("takes (payload) or (payload, ctx)", lambda a, b, c: None)
        self.refused("the payload comes first", reversed_order)
        self.refused("cannot be a generator", generator)

    def test_an_annotation_that_cannot_be_resolved(self):
        def handler(job: "Missing"):  # noqa: F821
            pass

        self.refused("Missing", handler)

    def test_a_type_that_the_codec_cannot_decode(self):
        def handler(job: App):
            pass

        self.refused("use a dataclass", handler)
        self.refused("the Raw codec cannot decode", codec=Raw())

    def test_the_decorator_with_no_source(self):
        error = self.assertRaises(ConfigError, App("shop").subscriber, pick)
        self.assertIn("@subscriber(source)", str(error))

    def test_one_name_for_two_subscribers(self):
        app = App("shop")
        app.include(pick, "a", name="same")
        with self.assertRaises(ConfigError):
            app.include(pick, "b", name="same")
            app.subscribers()

    def test_a_hook_with_two_parameters(self):
        error = self.assertRaises(ConfigError, App("shop").on_startup, lambda a, b: None)
        self.assertIn("takes the service, or nothing", str(error))


class HandlerShapeTests(Kit, SynchronousTestCase):
    def received(self, payload=None):
        self.start().publish("jobs", payload or Job(1))
        [handled] = self.t.deliveries("jobs")
        self.assertEqual(handled.outcome.kind, "ack")
        return handled.payload

    def test_the_decorators_return_the_function(self):
        self.assertIs(self.app.subscriber("jobs")(pick), pick)
        self.assertIs(self.app.on_startup(pick), pick)

    def test_a_handler_object(self):
        @implementer(IHandler)
        class Picker:
            async def handle(self, payload: Job, ctx: Context):
                pass

        self.app.include(Picker(), "jobs")
        self.assertEqual(self.received(), Job(1))
        self.assertEqual(self.t.deliveries("Picker")[0].subscriber, "Picker")

    def test_a_partial(self):
        def handler(database, job: "Job"):
            pass

        self.app.include(partial(handler, "db"), "jobs")
        self.assertEqual(self.received(), Job(1))

    def test_a_wrapped_function(self):
        self.app.include(wraps(pick_async)(lambda *args: pick_async(*args)), "jobs")
        self.assertEqual(self.received(), Job(1))

    def test_a_second_parameter_with_a_default_is_not_the_context(self):
        seen = []
        self.mount(lambda job, limit=5: seen.append(limit))
        self.assertEqual((self.received(), seen), ({"id": 1, "key": ""}, [5]))

    def test_a_message_that_is_an_array(self):
        def handler(jobs: Sequence[Job]):
            pass

        self.mount(handler)
        self.assertEqual(self.received([Job(1), Job(2)]), [Job(1), Job(2)])

    def test_one_function_on_two_sources_gets_two_names(self):
        self.app.include(pick, "a")
        self.app.include(pick, "b")
        self.assertEqual(list(self.start().service.status().subscribers), ["pick", "pick@b"])
