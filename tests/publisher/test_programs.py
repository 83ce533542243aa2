"""A ``Publisher`` in scripts and under web servers, on real brokers."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
from twisted.trial.unittest import SynchronousTestCase

from tests.publisher.rigs import OnRabbitMQ, on_both_brokers
from tests.support.servers import LOOPBACK, Process, free_port

SITE = "tests.publisher.web_shop"
PATHS = [f"/{number}" for number in range(40)]


@on_both_brokers
class Scripts:
    def test_it_leaves_the_global_reactor_and_the_signals_alone(self):
        output = self.script("""
            import signal
            from twisted.python import threadable

            def handlers():
                return [signal.getsignal(each) for each in signal.Signals]

            before = handlers()
            print(threading.active_count())
            publisher.publish("orders", "a")
            print("twisted.internet.reactor" in sys.modules, threadable.ioThread)
            print(handlers() == before, signal.set_wakeup_fd(-1))
        """)
        self.assertEqual(output.split(), ["1", "False", "None", "True", "-1"])
        self.assertEqual(self.bodies(1), ["a"])

    def test_the_exit_waits_for_a_daemon_threads_call(self):
        self.script("""
            import asyncio

            async def send():
                task = asyncio.create_task(publisher.publish_async("orders", "a"))
                await asyncio.sleep(0)
                begun.set()
                await task

            begun = threading.Event()
            threading.Thread(target=asyncio.run, args=[send()], daemon=True).start()
            begun.wait()
        """)
        self.assertEqual(self.bodies(1), ["a"])

    def test_children_forked_amid_calls_leave_the_parents_connection_alone(self):
        output = self.script("""
            import psutil, warnings
            warnings.simplefilter("ignore", DeprecationWarning)

            def ports():
                return {each.laddr.port for each in psutil.Process().net_connections()}

            def busy():
                while not done.is_set():
                    publisher.publish("orders", "busy")
                    sent.append(1)
                    time.sleep(0.01)

            publisher.publish("orders", "before")
            before, done, sent = ports(), threading.Event(), []
            (thread := threading.Thread(target=busy, daemon=True)).start()
            for step in ("exit", "close", "publish", "publish"):
                if not (pid := os.fork()):
                    if step == "close":
                        publisher.close()
                    if step == "publish":
                        publisher.publish("orders", "child", timeout=10)
                    sys.exit()
                assert os.waitpid(pid, 0)[1] == 0
            done.set()
            thread.join()
            publisher.publish("orders", "after")
            assert before and before <= ports()
            print(len(sent))
        """)
        bodies, ids = zip(*self.take(int(output) + 4), strict=True)
        self.assertEqual(bodies.count("child"), 2)
        self.assertEqual(len(set(ids)), len(ids))


class ScriptTests(OnRabbitMQ, SynchronousTestCase):
    def test_tls_and_tracing_need_no_global_reactor(self):
        self.configure(
            "tracing.enabled = true", url=self.server.tls_url, ca_file=self.server.ca_file
        )
        output = self.script("""
            from opentelemetry import trace
            from opentelemetry.sdk.trace import TracerProvider

            trace.set_tracer_provider(TracerProvider())
            with trace.get_tracer("shop").start_as_current_span("request") as span:
                publisher.publish("orders", "a", timeout=15)
            print(f"{span.context.trace_id:032x}", "twisted.internet.reactor" in sys.modules)
        """)
        [message] = self.server.receive(self.queue)
        self.assertEqual(output.split(), [message.properties["traceparent"][3:35], "False"])

    def test_an_exit_function_can_publish(self):
        self.script("""
            import atexit
            atexit.register(publisher.publish, "orders", "b")
            publisher.publish("orders", "a")
        """)
        self.assertEqual(self.bodies(2), ["a", "b"])

    def test_ctrl_c_ends_a_call_and_the_program(self):
        silent = self.enterContext(socket.create_server((LOOPBACK, 0)))
        silent.settimeout(30)
        self.configure(url=f"amqp://{LOOPBACK}:{silent.getsockname()[1]}")
        child = self.spawn("""
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            publisher.publish("orders", "a", timeout=600)
        """)
        self.enterContext(silent.accept()[0])
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=10)
        self.assertEqual(errors.splitlines()[-1], "KeyboardInterrupt")


@on_both_brokers
class WebServers:
    def serve(self, *arguments, **variables):
        """Start a server, ask it for every path, and stop it."""
        port, log = free_port(), self.folder / "server.log"
        command = [sys.executable, "-m", *(each.format(port=port) for each in arguments)]
        private = dict.fromkeys(["HOME", "XDG_RUNTIME_DIR"], str(self.folder))
        server = Process(command, env=self.environ | private | variables, log=log)
        self.addCleanup(server.kill)
        server.wait_for_ports(port)
        client = httpx.Client(base_url=f"http://{LOOPBACK}:{port}", timeout=30, trust_env=False)
        with client, ThreadPoolExecutor(8) as pool:
            statuses = {each.status_code for each in pool.map(client.post, PATHS)}
        server.stop(timeout=15)
        self.assertEqual(statuses, {200}, log.read_text())
        self.assertNotIn("Traceback", log.read_text())

    def gunicorn(self, *options, **variables):
        bind = f"--bind={LOOPBACK}:{{port}}"
        self.serve("gunicorn", bind, "--workers=2", *options, f"{SITE}:wsgi", **variables)

    def test_gunicorn_with_preload_after_the_master_has_published(self):
        self.gunicorn("--preload", PUBLISH_AT_IMPORT="1")
        bodies, ids = zip(*self.take(41), strict=True)
        self.assertCountEqual(bodies, ["imported", *PATHS])
        self.assertEqual(len(set(ids)), 41)

    def test_gunicorn_with_threads(self):
        self.gunicorn("--threads=4")
        self.assertCountEqual(self.bodies(40), PATHS)

    def test_uvicorn(self):
        options = [f"--host={LOOPBACK}", "--port={port}", "--lifespan=off"]
        self.serve("uvicorn", *options, f"{SITE}:asgi")
        self.assertCountEqual(self.bodies(40), PATHS)
