"""A contender's process, as the harness holds it."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path

import msgspec
import psutil

from benchmarks.job import REGION, VARIABLE
from tests.support.servers import Process

ROOT = Path(__file__).resolve().parents[1]
PATIENCE = 90
_POLL = 0.1


class Failed(Exception):
    """A contender did not do its job, so it gets no figures."""


def environment(job=None):
    """Importing `tests` has already replaced every AWS variable with a dummy."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "AWS_DEFAULT_REGION": REGION}
    if job:
        # The SQS server counts calls by access key.
        variables |= {VARIABLE: msgspec.json.encode(job).decode(), "AWS_ACCESS_KEY_ID": job.name}
    if job and job.ca_file:
        variables["AWS_CA_BUNDLE"] = job.ca_file
    return variables


class Worker:
    def __init__(self, command, job):
        self._log = Path(job.control).with_suffix(".log")
        self._listener = socket.create_server(job.control, family=socket.AF_UNIX)
        self._listener.settimeout(_POLL)
        self._socket = None
        self._buffer = b""
        self._heard = []
        self.peak_memory = 0
        self.started = time.monotonic()
        self._child = Process(command, env=environment(job), log=self._log)
        self.process = psutil.Process(self._child.pid)

    def connect(self):
        self._socket, _ = self.patiently(self._listener.accept, PATIENCE)
        self._socket.settimeout(_POLL)

    def tell(self, **request):
        self._socket.sendall(json.dumps(request).encode() + b"\n")

    def sample(self, **request):
        """The worker's CPU seconds and count so far, and the latencies since the last sample."""
        self.tell(**request)
        return self._hear("cpu", PATIENCE)

    def finish_time(self, patience=PATIENCE):
        """Wait for the last expected message, and return when it was handled."""
        return self._hear("finished", patience)["finished"]

    @contextlib.contextmanager
    def frozen(self):
        self.process.suspend()
        try:
            yield
        finally:
            self.process.resume()

    def kill(self):
        self._child.kill()
        for each in filter(None, [self._socket, self._listener]):
            each.close()

    def failure(self, what):
        return Failed(f"{what}; its output ends:\n{self._log.read_text(errors='replace')[-2000:]}")

    def _hear(self, key, patience):
        while not (found := [each for each in self._heard if key in each]):
            data = self.patiently(lambda: self._socket.recv(1 << 20), patience)
            if not data:
                raise self.failure("the worker ended")
            *lines, self._buffer = (self._buffer + data).split(b"\n")
            self._heard += map(json.loads, lines)
        self._heard.remove(found[0])
        return found[0]

    def patiently(self, call, patience):
        """Repeat a call that times out, for as long as the worker lives."""
        deadline = time.monotonic() + patience
        while self._child.running and time.monotonic() < deadline:
            self.peak_memory = max(self.peak_memory, self.process.memory_info().rss)
            with contextlib.suppress(TimeoutError):
                return call()
        raise self.failure("the worker stalled" if self._child.running else "the worker ended")
