from tests.ops.cli.harness import CommandTestCase, Rabbit, Sqs, bodies, letters
from tests.support.servers import free_port


class CheckTests(CommandTestCase):
    def findings(self, *arguments, code):
        result = self.json("check", *arguments, code=code)
        self.assertEqual(result["ok"], code == 0)
        return {
            each["subject"]: f"{each['status']}: {each['detail']}" for each in result["findings"]
        }

    def assert_problems(self, findings, expected):
        problems = {k: v for k, v in findings.items() if v.startswith("problem")}
        self.assertEqual(set(problems), set(expected), problems)
        for subject, words in expected.items():
            self.assertIn(words, problems[subject])

    def test_nothing_is_consumed_or_created_on_rabbitmq(self):
        broker = Rabbit(self)
        work, new = broker.queue({"x-delivery-limit": 0}), broker.client.name(self)
        broker.put(work, letters([1], None))
        self.configure(
            broker.table,
            f'handler("a", "{work}", reply_to="{new}")\n'
            f'handler("b", AmqpAddress.queue("{new}", create=True), dead_letter="{new}-dead")\n'
            f'handler("c", AmqpAddress.topic("{new}", subscription="s"))\n',
        )
        findings = self.findings(code=0)
        self.assertEqual(list(findings.values()).count("note: will be created"), 3)
        for name in (new, f"{new}-dead", f"{new}:s"):
            self.assertIsNone(broker.client.info(name))
        self.assertEqual(bodies(broker.take(work, 1)), [1])

    def test_no_dead_letter_queue_is_created_for_a_queue_that_exists(self):
        broker = Rabbit(self)
        work = broker.queue({"x-delivery-limit": -1})
        source = f'AmqpAddress.queue("{work}", create=True)'
        self.configure(broker.table, f'handler("a", {source}, max_attempts=3)')
        self.findings(code=0)
        self.assertIsNone(broker.client.info(f"{work}-dead"))

    def test_nothing_is_created_on_aws(self):
        broker = Sqs.served(self)
        queue = 'SqsQueue("new", create=True, topics=[SnsTopic("news", create=True)])'
        self.configure(broker.table, f'handler("a", {queue}, max_attempts=3)')
        out, _ = self.cli("check")
        self.assertEqual(out.count("will be created"), 2)
        self.assertEqual(broker.client.list_queues().get("QueueUrls", []), [])

    def test_a_status_endpoint_is_parsed_and_not_listened_on(self):
        taken = self.serve()["amqp"].rpartition(":")[2]
        table = '[brokers.main]\nkind = "amqp"\nembedded = true\n[http]\nlisten = "tcp:{}"'
        self.configure(table.format(f"{taken}:interface=127.0.0.1"))
        self.assertEqual(self.findings(code=0)["[http]"], "ok: ")
        self.configure(table.format("127.0.0.1:8080"))
        self.assert_problems(self.findings(code=1), {"[http]": "not a usable server endpoint"})

    def test_tracing_without_its_extra_is_a_problem(self):
        self.configure(
            '[brokers.main]\nkind = "amqp"\nembedded = true\n[tracing]\nenabled = true',
            'import sys; sys.modules["opentelemetry"] = None',
        )
        self.assert_problems(self.findings(code=1), {"[tracing]": "twisted-stream[otel]"})

    def test_every_problem_is_reported(self):
        rabbit, sqs = Rabbit(self), Sqs.on_ministack()
        plain = sqs.queue()
        self.configure(
            f"{rabbit.table}{sqs.table}[subscribers.typo]\nconcurrency = 2",
            'handler("a", AmqpAddress.queue("absent"), dead_letter="absent-dead")\n'
            f'handler("b", SqsQueue("{plain}"), max_attempts=3)\n'
            'handler("c", SqsQueue("x", broker="elsewhere"))\n'
            'handler("d", AmqpAddress.topic("news", selector="a = 1"))\n'
            'app.publishes(SqsQueue("absent-out"), dict)\n',
        )
        self.assert_problems(
            self.findings(code=1),
            {
                'subscriber a, source "absent"': "does not exist",
                'subscriber a, dead letters "absent-dead"': "absent-dead",
                f'subscriber b, source "{plain}"': "would delete messages",
                "subscriber c": "elsewhere",
                'subscriber d, source "news"': "selector",
                "[subscribers.typo]": "no such subscriber",
                'destination "absent-out"': "absent-out",
            },
        )

    def test_brokers_that_are_down_are_given_up_on_and_no_secret_is_shown(self):
        down = f"127.0.0.1:{free_port()}"
        self.configure(
            f'[brokers.main]\nkind = "amqp"\nurl = "amqp://me:hunter2@{down}"\n'
            + Sqs(None, f"http://{down}", secret="hunter2").table,
            'handler("a", AmqpAddress.queue("a"))\nhandler("b", SqsQueue("b"))\n',
        )
        findings = self.findings("--timeout", 2, code=1)
        self.assert_problems(
            findings, {"broker main": "refused", 'subscriber b, source "b"': "gave up after 2 s"}
        )
        self.assertNotIn("hunter2", str(findings))
