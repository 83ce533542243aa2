"""A subscriber under `twistd`, in processes that really die."""

import re
from pathlib import Path

from tests.ops.twistd_process import Twistd, write_app

_APP = """
import os, signal
from twisted_stream.amqp import AmqpAddress
from twisted_stream.aws import SqsQueue

calls = os.open({calls!r}, os.O_WRONLY | os.O_APPEND)

@app.subscriber({source}, backoff=Backoff(0.01, 0.01), **{options!r})
async def work(body: bytes, ctx: Context):
    text = body[:20].decode().strip()
    os.write(calls, f"{{text}} {{ctx.attempt}}\\n".encode())
    if text == "killer":
        os.kill(os.getpid(), signal.SIGKILL)
    while text == "slow" and not os.path.exists({gate!r}):
        await task.deferLater(reactor, 0.02)
"""


class Replicas:
    """The body "killer" ends its process, and "slow" waits for `hurry`. All else is acked."""

    def __init__(self, test, queue, **options):
        self._test = test
        self._calls = Path(test.mktemp()).absolute()
        self._calls.touch()
        self._gate = self._calls.with_name("gate")
        source = f"AmqpAddress.queue({queue.name!r})"
        if queue.kind == "sqs":
            source = f"SqsQueue({queue.name!r}, wait=1, visibility=1)"
        code = _APP.format(
            calls=str(self._calls), gate=str(self._gate), source=source, options=options
        )
        self._config = write_app(test, code, f"[brokers.main]\n{test.broker_table()}")
        self.started = []

    @property
    def calls(self):
        """The body and the attempt of each call, in any process."""
        lines = map(str.split, self._calls.read_text().splitlines())
        return [(text, int(attempt)) for text, attempt in lines]

    @property
    def bodies(self):
        return [text for text, _ in self.calls]

    def hurry(self):
        self._gate.touch()

    def start(self):
        self.started.append(Twistd(self._test, self._config))
        return self.started[-1].process

    async def until(self, condition):
        await self._test.until(condition, self._story)

    async def supervise(self, condition, on_death=lambda: None):
        """Start a process whenever there is none, until the condition holds."""

        def is_done():
            if not self.started or self.started[-1].process.poll() is not None:
                on_death()
                self.start()
            return condition()

        await self.until(is_done)

    async def stop(self):
        process = self.started[-1].process
        process.terminate()
        await self.until(lambda: process.poll() is not None)

    def peak_megabytes(self):
        status = Path(f"/proc/{self.started[-1].process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1000

    def _story(self):
        return "\n".join([str(self.calls), *(each.output for each in self.started[-3:])])
