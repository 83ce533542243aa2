import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import SkipTest, mock

from twisted.trial.unittest import TestCase

from tests.support import servers
from tests.support.waiting import eventually

ABANDON_A_SERVER = """
import os, signal, sys
from pathlib import Path
from tests.support.servers import Process
folder, port = Path(sys.argv[1]), sys.argv[2]
command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port]
Process(command, env=os.environ, log=folder / "server.log").wait_for_ports(int(port))
os.kill(os.getpid(), signal.SIGKILL)
"""


@servers.shared
def missing():
    raise servers.Unavailable("it needs a tool")


class ServerTests(TestCase):
    def test_unavailable_server_skips_with_the_reason(self):
        with mock.patch.dict(os.environ, TWISTED_STREAM_REQUIRE_LIVE="", TWISTED_STREAM_QUICK=""):
            self.assertEqual(str(self.assertRaises(SkipTest, missing)), "it needs a tool")

    def test_unavailable_server_fails_where_live_tests_are_required(self):
        with mock.patch.dict(os.environ, TWISTED_STREAM_REQUIRE_LIVE="1", TWISTED_STREAM_QUICK=""):
            self.assertIn("it needs a tool", str(self.assertRaises(AssertionError, missing)))

    def test_quick_run_skips_even_where_live_tests_are_required(self):
        with mock.patch.dict(os.environ, TWISTED_STREAM_REQUIRE_LIVE="1", TWISTED_STREAM_QUICK="1"):
            self.assertEqual(str(self.assertRaises(SkipTest, missing)), "it needs a server")

    async def test_server_ends_when_its_test_run_is_killed(self):
        servers.skip_if_quick()
        folder, port = Path(self.mktemp()).resolve(), servers.free_port()
        folder.mkdir()
        command = [sys.executable, "-c", ABANDON_A_SERVER, folder, str(port)]
        done = subprocess.run(command, cwd=servers.ROOT, check=False)
        self.assertEqual(done.returncode, -signal.SIGKILL)
        await eventually(lambda: not servers.is_listening(port))
