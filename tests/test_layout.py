"""Imports run one way, and importing the package costs a production process nothing extra."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from twisted.trial.unittest import SynchronousTestCase

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "twisted_stream"
TOP = "top level"
BASE = {"codecs", "declaration", "interfaces", "plumbing"}
"""The folders that count as the top level, which every part may import."""

# Beside itself and the top level, what each part may import.
ALLOWED = {
    TOP: set(),
    "runtime": set(),
    "amqp": set(),
    "aws": set(),
    "embedded": {"amqp", "aws"},
    "testing": {"embedded", "runtime", "amqp", "aws"},
    "ops": {"runtime", "amqp", "aws", "embedded", "testing"},
}


def part_of(module):
    name = module.split(".")[1]
    is_part = name in ALLOWED or ((ROOT / PACKAGE / name).is_dir() and name not in BASE)
    return name if is_part else TOP


def modules():
    """The name and path of every module but the package root."""
    for path in sorted((ROOT / PACKAGE).rglob("*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if name != PACKAGE:
            yield name, path


def internal_imports():
    """Each (importer, imported) pair within the package, late and typing-only ones included."""
    known = dict(modules())
    for name, path in modules():
        package = ".".join(path.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            targets = []
            if isinstance(node, ast.Import):
                targets = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                members = [f"{module}.{alias.name}" for alias in node.names]
                targets = [member if member in known else module for member in members]
            yield from ((name, t) for t in targets if t.partition(".")[0] == PACKAGE)


def loaded_by(names):
    """The modules that a new interpreter holds once it has imported `names`."""
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())


class LayoutTests(SynchronousTestCase):
    def test_every_folder_has_a_rule(self):
        self.assertEqual({part_of(name) for name, _ in modules()} - set(ALLOWED), set())

    def test_imports_run_one_way(self):
        backwards = [
            f"{name} imports {target}"
            for name, target in internal_imports()
            if target != PACKAGE
            and part_of(target) not in {TOP, part_of(name), *ALLOWED[part_of(name)]}
        ]
        self.assertEqual(backwards, [])

    def test_there_is_no_circle(self):
        graph = TopologicalSorter()
        for name, target in internal_imports():
            graph.add(name, target)
        self.assertIn(f"{PACKAGE}.app", list(graph.static_order()))

    def test_no_module_imports_from_the_package_root(self):
        self.assertEqual([name for name, target in internal_imports() if target == PACKAGE], [])

    def test_no_import_installs_a_reactor(self):
        names = [name for name, path in modules() if path.stem != "__main__"]
        self.assertNotIn("twisted.internet.reactor", loaded_by([PACKAGE, *names]))

    def test_production_imports_leave_out_what_is_optional(self):
        parts = ["runtime", "amqp", "aws", "ops"]
        names = [name for name, _ in modules() if name.removeprefix(f"{PACKAGE}.") in parts]
        optional = {"botocore", "pydantic", "prometheus_client", "opentelemetry"}
        optional |= {f"{PACKAGE}.embedded", f"{PACKAGE}.testing"}
        self.assertEqual(loaded_by([PACKAGE, *names]) & optional, set())
