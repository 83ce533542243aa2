"""PostgreSQL on loopback. `postgres()` gives this process's shared server. Every method blocks."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import servers
from tests.support.servers import LOOPBACK, Process, free_port

_PREFIX = servers.TOOLS / "postgres"
_NOBODY = 65534
USER, PASSWORD = "tester", "pg-s3cret"


def install():
    servers.install(_PREFIX, servers.conda(_PREFIX, "postgresql>=16"))


class Postgres(servers.Server):
    """A server with its own folder and port. Call `start()` and `close()`, or use `with`.

    It does not fsync unless `durable`; that matters to a power cut, and not to `kill()`.
    """

    def __init__(self, durable=False):
        install()
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on" if durable else "off",
            # So that a kill leaves nothing outside the folder.
            "dynamic_shared_memory_type": "mmap",
        }
        self._names = itertools.count()
        self._server = None
        password = self.folder / "password"
        password.write_text(PASSWORD)
        if os.geteuid() == 0:
            os.chown(self.folder, _NOBODY, _NOBODY)
        options = ["--no-sync", "--no-locale", "-E", "UTF8", "-A", "scram-sha-256", "-U", USER]
        command = self._command("initdb", *options, f"--pwfile={password}")
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode:
            shutil.rmtree(self.folder)
            raise servers.Unavailable(f"initdb failed: {done.stderr}")

    def _command(self, program, *arguments):
        # PostgreSQL refuses to run as root.
        user = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
        command = [_PREFIX / "bin" / program, "-D", self.folder / "data", *arguments]
        return [*user, *command] if os.geteuid() == 0 else command

    @property
    def pid(self):
        return self._server.pid

    def url(self, database="postgres"):
        return f"postgresql://{USER}:{PASSWORD}@{LOOPBACK}:{self.port}/{database}"

    def connect(self, database="postgres", **options):
        import psycopg

        return psycopg.connect(self.url(database), **options)

    def new_database(self):
        """Return the URL of an empty database."""
        name = f"test{next(self._names)}"
        with self.connect(autocommit=True) as connection:
            connection.execute(f"create database {name}")
        return self.url(name)

    def start(self):
        """Return once the server takes queries. Does nothing if it is running."""
        import psycopg

        if self._server is not None and self._server.running:
            return
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        env = {"PATH": os.environ["PATH"]}
        command = self._command("postgres", *settings)
        self._server = Process(command, env=env, log=self.folder / "postgres.log")
        self._server.wait_for_ports(self.port)
        deadline = time.monotonic() + 60
        while True:
            try:
                self.connect().close()
                return
            except psycopg.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def kill(self):
        """Crash, keeping the data and the port: every process ends with no checkpoint."""
        if self._server is not None and self._server.running:
            # Each backend leads a group of its own, so only their parent can end them all.
            os.kill(self.pid, signal.SIGQUIT)
            while self._server.running:
                time.sleep(0.01)
            self._server.kill()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


@servers.shared
def postgres():
    """The running server of this process. Skips the calling test where there can be none."""
    return Postgres()
