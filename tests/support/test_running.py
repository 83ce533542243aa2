"""What the Makefile's test targets rest on."""

import ast
import os
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase

from tests.support.floors import SETUP, floors
from tests.support.servers import ROOT

SAMPLE = """
from twisted.trial.unittest import TestCase
from tests.support.servers import Process

class Sample(TestCase):
    def test_passes(self): pass
    def test_fails(self): self.fail("planted")
    def test_is_live(self): Process(["true"], env={}, log=None)
    def test_is_still_broken(self): self.fail()
    def test_is_mended(self): pass
    test_is_still_broken.todo = test_is_mended.todo = "known"
"""


class RunnerTests(SynchronousTestCase):
    def test_every_worker_s_results_reach_the_closing_line(self):
        folder = Path(self.mktemp()).absolute()
        folder.mkdir()
        (folder / "sample.py").write_text(SAMPLE)
        done = subprocess.run(
            [sys.executable, "-m", "tests", "--quick", "--no-lint", "--jobs=2", "sample"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.stdout.splitlines()[-1], "1 passed, 2 failed, 2 skipped")
        self.assertEqual(done.returncode, 1)
        self.assertIn("planted", done.stdout)
        self.assertIn("1 skipped: it needs a server", done.stdout)


def normal(name):
    return re.sub(r"[-_.]", "-", name).lower()


class FloorTests(SynchronousTestCase):
    def test_floors_become_pins_without_their_extras(self):
        source = 'python_requires=">=3.11", ["a[tls]>=25.5", "b.c>=7,<9", "d==1.*", "e"]'
        self.assertEqual(floors(source), ["a==25.5", "b.c==7"])

    def test_whatever_the_package_imports_at_load_has_a_declared_version(self):
        imported = set()
        for path in (ROOT / "twisted_stream").rglob("*.py"):
            for node in ast.parse(path.read_bytes()).body:
                if isinstance(node, ast.Import):
                    imported.update(alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module.partition(".")[0])
        imported -= {"twisted_stream", *sys.stdlib_module_names}
        bounded = re.findall(r'"([\w.-]+)(?:\[[\w,]+\])?[>=]=', SETUP.read_text(encoding="utf-8"))
        declared, providers = set(map(normal, bounded)), packages_distributions()
        missing = [name for name in imported if declared.isdisjoint(map(normal, providers[name]))]
        self.assertEqual(missing, [])
