"""What every live server needs: an installation, ports, a process and one shared instance."""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import random
import signal
import socket
import subprocess
import time
from pathlib import Path
from unittest import SkipTest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = (ROOT / ".tools").resolve()
QUICK = "TWISTED_STREAM_QUICK"
LOOPBACK = "127.0.0.1"

# The watcher reads a pipe from this process, so a server ends even if its test run is killed.
_WATCHED = 'exec 3<&0 </dev/null; { read -r _ <&3; kill -KILL 0; } & exec "$@"'


class Unavailable(Exception):
    """A live server, or one of its features, cannot be had on this machine."""


def skip_or_fail(reason):
    """Skip the running test, or fail it where TWISTED_STREAM_REQUIRE_LIVE=1."""
    if os.environ.get("TWISTED_STREAM_REQUIRE_LIVE") == "1":
        raise AssertionError(f"TWISTED_STREAM_REQUIRE_LIVE is set, but {reason}")
    raise SkipTest(reason)


def skip_if_quick():
    """`make quick` leaves out every test that gets here."""
    if os.environ.get(QUICK) == "1":
        raise SkipTest("it needs a server")


@contextlib.contextmanager
def needed():
    """Surrounds the making of a live server. Skips the running test if it is to have none."""
    skip_if_quick()
    try:
        yield
    except Unavailable as error:
        skip_or_fail(str(error))


def conda(prefix, *packages):
    """The command that installs packages of conda-forge."""
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    return ["micromamba", "create", *options, "--prefix", prefix, *packages]


def _fingerprint(word):
    """A file of the checkout counts by its content, so that checkouts can share their tools."""
    if isinstance(word, Path) and word.parent == Path(__file__).parent:
        return hashlib.sha256(word.read_bytes()).hexdigest()
    return str(word)


def install(folder, *commands):
    """Fill `folder` by running `commands`, unless the same ones have already done so."""
    stamp, recipe = folder / ".installed", repr([list(map(_fingerprint, c)) for c in commands])
    TOOLS.mkdir(exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == recipe:
            return
        for command in commands:
            try:
                subprocess.run(command, check=True, capture_output=True, text=True)
            except FileNotFoundError:
                raise Unavailable(f"installing {folder.name} needs {command[0]} on PATH") from None
            except subprocess.CalledProcessError as error:
                output = error.stderr + error.stdout
                raise Unavailable(f"installing {folder.name} failed: {output}") from None
        stamp.write_text(recipe)


def shared(create):
    """Make a getter for one server a process: started on first use and closed at exit."""

    @functools.cache
    def attempt(*arguments):
        # A failure is kept too, so that it costs one wait and not one a test.
        try:
            server = create(*arguments)
            atexit.register(server.close)
            server.start()
        except Exception as error:
            return error
        return server

    @functools.wraps(create)
    def get(*arguments):
        with needed():
            server = attempt(*arguments, *(create.__defaults__ or ())[len(arguments) :])
            if isinstance(server, Unavailable):
                raise server
        if isinstance(server, Exception):
            raise RuntimeError(f"{create.__name__} could not be started") from server
        server.start()  # an earlier test may have left it stopped
        return server

    return get


_claims = contextlib.ExitStack()
atexit.register(_claims.close)


def free_port():
    """A loopback port below the ephemeral range, so no client takes it during a restart."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        # Holding the UDP port of the same number keeps every test process from choosing it again.
        with (
            socket.socket() as probe,
            socket.socket(type=socket.SOCK_DGRAM) as claim,
            contextlib.suppress(OSError),
        ):
            claim.bind((LOOPBACK, port))
            probe.bind((LOOPBACK, port))
            _claims.enter_context(claim.dup())
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class Server:
    """Runs for the length of a `with` block, by its own `start` and `close`."""

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.close()


class Process:
    """A server in a process group of its own, its output appended to a file."""

    def __init__(self, command, *, env, log):
        skip_if_quick()
        self._log = log
        with open(log, "ab") as output:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, "sh", *command],
                env=env,
                cwd=log.parent,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._child.pid

    @property
    def running(self):
        return self._child.poll() is None

    def wait_for_ports(self, *ports, timeout=120):
        deadline = time.monotonic() + timeout
        while not all(map(is_listening, ports)):
            if not self.running or time.monotonic() > deadline:
                self.kill()
                output = self._log.read_text(errors="replace")[-4000:]
                raise RuntimeError(f"{self._log.stem} did not start listening:\n{output}")
            time.sleep(0.05)

    def stop(self, timeout=60):
        self._child.send_signal(signal.SIGTERM)
        try:
            self._child.wait(timeout)
        finally:
            self.kill()

    def kill(self):
        self._child.kill()
        self._child.wait()
        self._child.stdin.close()  # the watcher ends the rest of the group
