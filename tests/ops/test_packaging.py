"""Each way to install leaves twistd able to find the plugin, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from twisted.trial.unittest import SkipTest, SynchronousTestCase

from tests.ops.twistd_process import ROOT, TWISTD, Twistd, new_folder, write_app
from tests.support.servers import skip_if_quick

WHERE = """
import twisted_stream

@app.after_startup
def leave(service):
    print("running from", twisted_stream.__file__)
    service.stopService()
"""


class InstallTests(SynchronousTestCase):
    def setUp(self):
        skip_if_quick()  # pip fetches its build tools from an index
        self.folder = new_folder(self)
        self.source = self.folder / "source"
        leftovers = shutil.ignore_patterns("__pycache__", "dropin.cache")
        for name in "twisted", "twisted_stream":
            shutil.copytree(ROOT / name, self.source / name, ignore=leftovers)
        for name in "setup.py", "pyproject.toml", "MANIFEST.in", "README.md":
            shutil.copy(ROOT / name, self.source)

        # A new environment that borrows this one's libraries, but not its editable installs.
        home = self.folder / "venv"
        venv.create(home, symlinks=True)
        self.python = home / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
        (self.packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    def call(self, *command):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def install(self, *what):
        self.call(self.python, "-Im", "pip", "install", "--no-deps", "--ignore-installed", *what)

    def assert_runs_from(self, place):
        twistd = Twistd(self, write_app(self, WHERE), python=self.python, PYTHONPATH="")
        self.assertEqual(twistd.exit_code(), 0, twistd.output)
        self.assertIn(f"running from {place}", twistd.output)

    def test_wheel(self):
        self.call(sys.executable, "-m", "pip", "wheel", "--no-deps", self.source)
        [wheel] = self.folder.glob("twisted_stream-*.whl")
        with zipfile.ZipFile(wheel) as archive:
            files = archive.namelist()
        self.assertIn("twisted_stream/py.typed", files)
        # Anything more would overwrite a file of Twisted's own.
        self.assertEqual(
            [name for name in files if name.startswith("twisted/")],
            ["twisted/plugins/ruststream_plugin.py"],
        )
        self.install(wheel)
        self.assert_runs_from(self.packages)
        self.assertIn("redrive", self.call(self.python.with_name("twisted-stream"), "--help"))

    def test_git_url(self):
        if not shutil.which("git"):
            raise SkipTest("git is not on PATH")
        git = ["git", "-C", self.source, "-c", "user.name=test", "-c", "user.email=test@invalid"]
        self.call(*git, "init")
        self.call(*git, "add", ".")
        self.call(*git, "commit", "--no-gpg-sign", "--message=test")
        self.install(f"git+{self.source.as_uri()}")
        self.assert_runs_from(self.packages)

    def test_editable(self):
        self.install("--editable", self.source)
        self.assert_runs_from(self.source)


class PluginTests(SynchronousTestCase):
    def test_listing_the_plugin_imports_nothing_of_the_kit(self):
        command = [sys.executable, "-X", "importtime", *TWISTD, "--help"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
        self.assertIn("ruststream", done.stdout)
        self.assertNotIn("twisted_stream", done.stderr)
