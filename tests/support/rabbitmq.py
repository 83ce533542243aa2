"""RabbitMQ 4 on loopback. `rabbitmq()` gives this process's shared broker.

Every method blocks. Use `deferToThread` where the reactor has to keep running meanwhile.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support import servers
from tests.support.amqp_client import AmqpClient
from tests.support.certs import Authority
from tests.support.servers import LOOPBACK, Process, free_port

URL_VARIABLE = "TWISTED_STREAM_AMQP_URL"
_PREFIX = servers.TOOLS / "rabbitmq"
_SCRIPTS = _PREFIX / "lib" / "rabbitmq" / "sbin"

_CONFIG = """\
listeners.tcp.1 = 127.0.0.1:{broker.port}
listeners.ssl.1 = 127.0.0.1:{broker.tls_port}
distribution.listener.interface = 127.0.0.1
ssl_options.cacertfile = {broker.ca_file}
ssl_options.certfile = {leaf.cert_file}
ssl_options.keyfile = {leaf.key_file}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = false
ssl_cert_login_from = common_name
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = ANONYMOUS
auth_mechanisms.3 = EXTERNAL
definitions.import_backend = local_filesystem
definitions.local.path = {broker.folder}/definitions.json
log.console = true
log.console.use_colors = off
log.file = false
"""


def install():
    servers.install(_PREFIX, servers.conda(_PREFIX, "rabbitmq-server>=4,<5"))


class RabbitMQ(AmqpClient, servers.Server):
    """A broker with its own folder and ports. Call `start()` and `close()`, or use `with`.

    `config` is appended to rabbitmq.conf. ANONYMOUS logs in as guest, and `client_cert_file`
    logs in through EXTERNAL as `external_user`. The server's certificate is for localhost only.
    A node that is `beside` another can reach it, as those of a cluster must.
    """

    external_user = "certified"

    def __init__(self, config="", *, beside=None):
        install()
        credentials = "tester:rabbit-s3cret"
        super().__init__(f"amqp://{credentials}@{LOOPBACK}:{free_port()}")
        self.tls_port = free_port()
        self.tls_url = f"amqps://{credentials}@localhost:{self.tls_port}"
        self.folder = Path(tempfile.mkdtemp(prefix="rabbitmq-"))
        self.log_file = self.folder / "rabbitmq.log"
        self.authority = Authority(self.folder / "tls")
        self.ca_file = self.authority.ca_file
        client = self.authority.client(self.external_user)
        self.client_cert_file, self.client_key_file = client.cert_file, client.key_file
        self.node = f"test{self.port}@localhost"
        self._first = beside or self
        self._epmd_port = beside._epmd_port if beside else free_port()
        self._epmd = self._server = None
        self._is_up = False
        self._safe_to_kill = 0.0
        self._env = self._environment()
        self._write_settings(config)

    def _write_settings(self, config):
        passwords = {self.username: self.password, "guest": "guest", self.external_user: "unused"}
        everything = {"vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
        definitions = {
            "vhosts": [{"name": "/"}],
            "users": [{"name": n, "password": p, "tags": []} for n, p in passwords.items()],
            "permissions": [{"user": name, **everything} for name in passwords],
        }
        base = _CONFIG.format(broker=self, leaf=self.authority.server("localhost"))
        (self.folder / "rabbitmq.conf").write_text(base)
        self.configure(config)
        (self.folder / "definitions.json").write_text(json.dumps(definitions))
        (self.folder / "enabled_plugins").write_text("[rabbitmq_auth_mechanism_ssl].\n")

    def configure(self, config):
        """Add to rabbitmq.conf, for the next start."""
        with open(self.folder / "rabbitmq.conf", "a") as file:
            print(config, file=file)

    def _environment(self):
        return {
            "PATH": f"{_PREFIX / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self._first.folder),  # where Erlang keeps its cookie
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._epmd_port),
            # For rabbitmqctl too: no busy-waiting, and distribution on loopback.
            "ERL_FLAGS": "+sbwt none +sbwtdcpu none +sbwtdio none "
            "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            # Makes the start script exec the VM, so that the process we hold is the broker.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    @property
    def pid(self):
        return self._server.pid

    def start(self, wait=True):
        """Return once the broker listens. Does nothing if it is running."""
        if self._epmd is None and self._first is self:
            # Left to itself, Erlang starts an epmd daemon that outlives the broker.
            log = self.folder / "epmd.log"
            self._epmd = Process([_PREFIX / "bin" / "epmd"], env=self._env, log=log)
            self._epmd.wait_for_ports(self._epmd_port)
        if self._server is None or not self._server.running:
            self._server = Process([_SCRIPTS / "rabbitmq-server"], env=self._env, log=self.log_file)
            self._is_up = False
        if wait and not self._is_up:
            self._server.wait_for_ports(self.port, self.tls_port)
            self._is_up = True

    def stop(self):
        """Shut down in good order, keeping the data and the ports."""
        self._server.stop()

    def kill(self):
        """Crash, keeping the data and the ports."""
        time.sleep(max(0, self._safe_to_kill - time.monotonic()))
        self._server.kill()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """End the broker and remove its data."""
        for process in filter(None, [self._server, self._epmd]):
            process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def ctl(self, *args):
        """Run rabbitmqctl, which takes about a second, and return what it printed."""
        command = [_SCRIPTS / "rabbitmqctl", "--quiet", *args]
        done = subprocess.run(
            command, env=self._env, input="", capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise RuntimeError(f"rabbitmqctl {args[0]} failed: {done.stdout}{done.stderr}")
        return done.stdout

    def declare(self, name, type="classic", arguments=None):
        super().declare(name, type, arguments)
        if type == "quorum":
            # RabbitMQ saves a new quorum queue's registration a moment later. After a crash in
            # between, the queue comes back without a leader and never answers.
            self._safe_to_kill = time.monotonic() + 2

    def _clean_up(self, name):
        self.start()  # the test may have failed while the broker was down
        self.delete(name)


class ExternalBroker(AmqpClient):
    """Somebody else's RabbitMQ: a test that needs more than queues on it is skipped."""

    def start(self):
        """It is running already."""

    def close(self):
        """It is not ours to end."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        servers.skip_or_fail(f"the broker in {URL_VARIABLE} offers no `{name}`; unset the variable")


@servers.shared
def rabbitmq():
    """The running broker of this process. Skips the calling test where there can be none."""
    if url := os.environ.get(URL_VARIABLE):
        return ExternalBroker(url)
    return RabbitMQ()
