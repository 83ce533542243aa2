"""``workers = N`` and ``--reload``, in real processes."""

import json
import os
import re
import signal
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, build_opener

import psutil
from twisted.trial.unittest import SynchronousTestCase

from tests.ops.twistd_process import EMBEDDED, Twistd, wait_until, write_app
from tests.support.rabbitmq import rabbitmq
from tests.support.servers import free_port

GREETING = """
import os

@app.subscriber("jobs")
def work(number: int):
    pass

@app.after_startup
async def greet(service):
    await service.publish_all("jobs", range(5))
    print("hello from", os.getpid(), "end")
"""


class WorkerCase(SynchronousTestCase):
    def start(self, code=GREETING, broker=EMBEDDED, workers=2, **options):
        self.port = free_port()
        http = f'[http]\nlisten = "tcp:{self.port}:interface=127.0.0.1"\n'
        self.config = write_app(self, code, f"workers = {workers}\n{broker}{http}")
        self.twistd = Twistd(self, self.config, **options)
        return self.twistd

    def get(self, path):
        try:
            with build_opener(ProxyHandler({})).open(
                f"http://127.0.0.1:{self.port}/{path}"
            ) as page:
                return page.status, page.read().decode()
        except HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except URLError:
            return None, ""

    def until(self, condition):
        wait_until(condition, lambda: self.twistd.output)

    def ready(self, greetings=2):
        self.until(lambda: len(self.pids()) >= greetings and self.get("readyz")[0] == 200)
        return self.pids()

    def pids(self):
        return [int(pid) for pid in re.findall(r"hello from (\d+) end", self.twistd.output)]

    def metric(self, name):
        found = re.search(rf"^twisted_stream_{re.escape(name)} (.*)$", self.get("metrics")[1], re.M)
        return found and float(found[1])


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class WorkerTests(WorkerCase):
    def test_they_share_one_log_and_port_and_a_dead_one_is_replaced_with_its_totals_kept(self):
        acks = 'messages_total{outcome="ack",subscriber="work"}'
        self.start()
        first, _ = self.ready()
        self.assertRegex(self.twistd.output, r"\[worker 2\] hello from")
        self.assertEqual(json.loads(self.get("readyz")[1])["workers"], {"1": None, "2": None})
        self.assertIn("work", json.loads(self.get("asyncapi.json")[1])["operations"])
        self.until(lambda: self.metric(acks) == 10)
        self.assertEqual((self.metric("ready"), self.metric('capacity{subscriber="work"}')), (1, 2))
        os.kill(first, signal.SIGKILL)
        self.twistd.wait_for("has ended of SIGKILL")
        self.ready(3)
        self.until(lambda: self.metric(acks) == 15)

    def test_a_signal_to_the_whole_group_drains_each_once(self):
        self.start(GREETING + "@app.after_shutdown\ndef bye(): print('goodbye')")
        pids = self.ready()
        for pid in (*pids, self.twistd.process.pid):
            os.kill(pid, signal.SIGTERM)
        self.assertEqual((self.twistd.exit_code(), self.twistd.output.count("goodbye")), (0, 2))
        self.assertNotIn("Traceback", self.twistd.output)

    def test_a_killed_parent_leaves_no_orphan(self):
        self.start()
        pids = self.ready()
        self.twistd.process.kill()
        self.until(lambda: all(map(is_gone, pids)))
        self.assertEqual(self.get("healthz")[0], None)

    def test_a_fatal_start_ends_all(self):
        self.assertEqual(self.start("import nowhere").exit_code(), 1)
        self.assertIn("No module named 'nowhere'", self.twistd.output)

    def test_an_order_that_the_broker_would_split_is_refused(self):
        self.start('@app.subscriber("jobs", ordered=str)\ndef work(number: int): pass')
        self.assertEqual(self.twistd.exit_code(), 1)
        self.assertIn("ordered cannot hold with several workers", self.twistd.output)

    def test_killing_one_under_load_loses_nothing(self):
        rabbit = rabbitmq()
        queue = rabbit.queue(self, "quorum")
        code = f"""
        import os

        @app.subscriber("{queue}", concurrency=8)
        async def work(number: int):
            await task.deferLater(reactor, 0.005)
            print("did", number, "end")
            if number == 150 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)

        @app.after_startup
        async def feed(service):
            try:
                open("fed", "x").close()
            except FileExistsError:
                return
            service.pause("work")
            await service.publish_all("{queue}", range(600))
            service.resume("work")
        """
        self.start(code, f'[brokers.main]\nkind = "amqp"\nurl = "{rabbit.url}"\n')
        self.until(lambda: len(set(re.findall(r"did (\d+) end", self.twistd.output))) == 600)
        self.assertIn("has ended of SIGKILL", self.twistd.output)


class ReloadTests(WorkerCase):
    def test_it_follows_changes_and_survives_a_syntax_error(self):
        self.start(workers=1, flags=["--reload"])
        [first] = self.ready(1)
        source = self.config.with_name("shop.py")
        good = source.read_text()
        source.write_text(good + "def (")
        self.twistd.wait_for("SyntaxError").wait_for("waiting for a change")
        self.assertEqual((is_gone(first), self.get("readyz")[0]), (True, 503))
        source.write_text(good + "print('the new code')")
        self.twistd.wait_for("the new code")
        self.ready(2)
        self.twistd.process.terminate()
        self.assertEqual(self.twistd.exit_code(), 0)
