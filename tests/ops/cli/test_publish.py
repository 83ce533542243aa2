import json
import signal

import msgspec

from tests.ops.cli.harness import CommandTestCase, Rabbit, Sqs, bodies, until


class RabbitTests(CommandTestCase):
    def setUp(self):
        self.broker = Rabbit(self)
        self.queue = self.broker.queue()
        self.configure(self.broker.table)
        self.file = self.folder / "input.jsonl"

    def test_an_argument_is_sent_as_written_with_its_key_and_headers(self):
        payload = '{"price": 0.10000000000000000001}'
        self.cli("publish", self.queue, "--key", "k", "--header", "a=b=c", payload)
        [message] = self.broker.client.receive(self.queue)
        self.assertEqual(
            (message.body.decode(), message.group_id, message.properties, message.content_type),
            (payload, "k", {"a": "b=c"}, "application/json"),
        )

    def test_plain_text_has_to_be_asked_for(self):
        self.assertIn("--text", self.refusal("publish", self.queue, "hello"))
        self.cli("publish", self.queue, "hello", "--text")
        self.assertEqual([m.body for m in self.broker.client.receive(self.queue)], [b"hello"])

    def test_the_handlers_codec_is_used(self):
        app = "from twisted_stream.codecs import MESSAGE_PACK\n"
        self.configure(self.broker.table, f'{app}handler("h", "{self.queue}", codec=MESSAGE_PACK)')
        self.cli("publish", self.queue, '{"id": 1}')
        [message] = self.broker.client.receive(self.queue)
        self.assertEqual(msgspec.msgpack.decode(message.body), {"id": 1})

    def test_a_file_from_windows_arrives_in_order(self):
        lines = "".join(f"{number}\r\n" for number in range(2000))
        self.file.write_text(f"{lines}\r\n 2000", encoding="utf-8-sig", newline="")
        self.assertEqual(self.json("publish", self.queue, "--file", self.file)["sent"], 2001)
        taken = self.broker.take(self.queue, 2001)
        self.assertEqual([body for body, _ in taken], [str(n) for n in range(2001)])

    def test_a_file_with_bad_lines_names_them_all_and_sends_nothing(self):
        self.file.write_bytes(b'1\n{"a":\n\n"\xe9"\n5\n"' + b"x" * 2**21 + b'"\n')
        _, err = self.cli("publish", self.queue, "--file", self.file, code=2)
        for expected in ("line 2: ", "line 4: not UTF-8", "line 6: longer", "nothing was sent"):
            self.assertIn(expected, err)
        self.assertEqual(self.broker.depth(self.queue), 0)

    def test_a_pipe_stops_at_its_first_bad_line(self):
        out, err = self.cli("publish", self.queue, stdin="1\n2\noops\n4\n", code=2)
        self.assertIn("line 3: ", err)
        self.assertIn("sent 2 messages", out)
        self.assertIn("everything from line 3 on", out)
        self.assertEqual(bodies(self.broker.take(self.queue, 3, timeout=0.2)), [1, 2])

    def test_a_pipe_is_sent_as_it_comes_until_an_interrupt(self):
        running = self.start("publish", self.queue, "--json")
        print(1, file=running.stdin, flush=True)
        until(lambda: self.broker.depth(self.queue))
        running.send_signal(signal.SIGINT)
        self.assertEqual(running.wait(10), 130)
        result = json.loads(running.stdout.read())
        self.assertEqual((result["sent"], result["stopped_at"]), (1, 2))

    def test_lines_that_the_broker_refuses_are_named(self):
        full = {"x-max-length": 2, "x-overflow": "reject-publish"}
        queue = self.broker.client.queue(self, "classic", full)
        out, _ = self.cli("publish", queue, stdin="1\n2\n3\n4\n5\n", code=1)
        self.assertIn("not sent: lines 3-5", out)

    def test_a_topic_that_the_app_does_not_name_needs_only_the_option(self):
        self.broker.client.bind(self.queue, "amq.topic", f"{self.queue}.news")
        self.cli("publish", f"{self.queue}.news", "--topic", "7")
        self.assertEqual(bodies(self.broker.take(self.queue, 1)), [7])


class SqsTests(CommandTestCase):
    def setUp(self):
        self.broker = Sqs.on_ministack()
        self.configure(self.broker.table)

    def test_each_fifo_key_keeps_its_order(self):
        queue = self.broker.queue(fifo=True)
        shops = [0, 1, 2, 0.0, "1", 2]
        lines = "".join(json.dumps({"shop": shops[n % 6], "n": n}) + "\n" for n in range(60))
        self.cli("publish", queue, "--key-field", "shop", stdin=lines)
        taken = self.broker.take(queue, 60)
        for shop in range(3):
            own = [json.loads(body)["n"] for body, h in taken if h["group"] == str(shop)]
            self.assertEqual(own, list(range(shop, 60, 3)))

    def test_no_line_follows_a_failed_one_of_its_key(self):
        queue = self.broker.queue(fifo=True, MaximumMessageSize="1024")
        result = self.json("publish", queue, "--key=k", stdin=f"1\n{'2' * 2000}\n3\n", code=1)
        self.assertEqual([each["line"] for each in result["failed"]], [2, 3])
        self.assertEqual(bodies(self.broker.take(queue, 2, timeout=0.2)), [1])

    def test_the_app_tells_the_broker_and_otherwise_the_option_does(self):
        known, unknown = self.broker.queue(), self.broker.queue()
        other = '[brokers.other]\nkind = "amqp"\nembedded = true\n'
        names = f'[names]\norders = "{known}"'
        self.configure(self.broker.table + other + names, 'handler("h", SqsQueue("orders"))')
        self.cli("publish", "orders", "1")
        self.cli("publish", known, "2")
        self.assertIn("--broker", self.refusal("publish", unknown, "3"))
        self.cli("publish", unknown, "3", "--broker", "aws")
        self.assertEqual(
            bodies(self.broker.take(known, 2) + self.broker.take(unknown, 1)), [1, 2, 3]
        )


class ServedSqsTests(CommandTestCase):
    def test_a_topic_that_a_queue_subscribes_to_is_known_to_be_one(self):
        broker = Sqs.served(self)
        queue = 'SqsQueue("inbox", create=True, topics=[SnsTopic("news", create=True)])'
        self.configure(broker.table, f'handler("a", {queue})')
        self.assertEqual(self.json("publish", "news", "7")["sent"], 1)
        self.assertEqual(broker.client.list_queues().get("QueueUrls", []), [])
        self.assertIn("is a topic", self.refusal("peek", "news"))
