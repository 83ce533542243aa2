"""Imports run one way, and importing the package costs a production process nothing extra."""

import ast
import re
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
    "kinds": {"amqp", "aws", "embedded"},
    "sql": {"runtime", "kinds"},
    "publisher": {"runtime", "ops"},
    "testing": {"runtime", "kinds", "sql", "publisher"},
    "ops": {"runtime", "kinds", "sql"},
}
PLUG_INS = {"ops", "testing"}
PLUG_IN_API = {
    f"{PACKAGE}.{name}"
    for name in (
        "kinds",
        "publisher",
        "runtime.plugins",
        "runtime.service",
        # What `PluginHost` hands out and takes.
        "runtime.bindings",
        "runtime.destinations",
        "runtime.executors",
        "runtime.stats",
        # `check` tries the options against a source, with no service running.
        "runtime.consume.policy",
        "runtime.sharing",
    )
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


def in_plug_ins(is_wanted):
    """The source text of each such node in ops/ and testing/."""
    return [
        f"{name.removeprefix(f'{PACKAGE}.')}: {ast.unparse(node)}"
        for name, path in modules()
        if part_of(name) in PLUG_INS
        for node in ast.walk(ast.parse(path.read_bytes()))
        if is_wanted(node)
    ]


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

    def test_nothing_loads_the_database_unasked(self):
        tools = [f"{PACKAGE}.{name}" for name in ("ops.cli", "ops.twistd", "testing")]
        self.assertEqual(loaded_by(tools) & {f"{PACKAGE}.sql", "sqlite3", "psycopg"}, set())

    def test_the_outbox_loads_no_driver_but_the_standard_one(self):
        drivers = {"psycopg", "asyncpg", "sqlalchemy", "django"}
        self.assertEqual(loaded_by([f"{PACKAGE}.sql"]) & drivers, set())

    def test_production_imports_leave_out_what_is_optional(self):
        parts = ["runtime", "amqp", "aws", "ops"]
        names = [name for name, _ in modules() if name.removeprefix(f"{PACKAGE}.") in parts]
        optional = {"treq", "botocore", "cbor2", "pydantic", "prometheus_client", "opentelemetry"}
        optional |= {f"{PACKAGE}.embedded", f"{PACKAGE}.testing", f"{PACKAGE}.publisher"}
        self.assertEqual(loaded_by([PACKAGE, *names]) & optional, set())


class PlugInTests(SynchronousTestCase):
    """ops/ and testing/ know a service by its plug-in API, and a broker by its contract."""

    def test_they_import_no_more_of_the_runtime_or_the_kinds(self):
        beyond = [
            f"{name} imports {target}"
            for name, target in internal_imports()
            if part_of(name) in PLUG_INS
            and part_of(target) in ALLOWED[part_of(name)] - {"sql"}
            and target not in PLUG_IN_API
        ]
        self.assertEqual(beyond, [])

    def test_they_name_no_kind_but_the_default_of_test_app(self):
        def names_a_kind(node):
            return isinstance(node, ast.Constant) and node.value in ("amqp", "sqs", "sns", "aws")

        self.assertEqual(in_plug_ins(names_a_kind), ["testing.deployment: 'sqs'"])

    def test_they_probe_no_address_or_broker_for_its_kind(self):
        def probes(node):
            return isinstance(node, ast.Call) and re.match(
                r"(getattr|hasattr|type)\([\w.]*(address|broker|source|destination)[,)]",
                ast.unparse(node),
            )

        self.assertEqual(in_plug_ins(probes), [])

    def test_they_touch_nothing_private(self):
        def is_private(node):
            return (
                isinstance(node, ast.Attribute)
                and re.match("_[a-z]", node.attr)
                and ast.unparse(node.value) not in ("self", "os", "asyncio", "handle")
            )

        self.assertEqual(in_plug_ins(is_private), [])

    def test_they_patch_no_service_or_broker(self):
        def patches(node):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                return re.search(
                    r"(service|host|broker|destinations|confirms)\b", ast.unparse(node.value)
                )
            return isinstance(node, ast.Name) and node.id == "setattr"

        self.assertEqual(in_plug_ins(patches), [])

    def test_they_load_no_kind_unasked_and_a_kind_no_client(self):
        clients = {f"{PACKAGE}.{name}" for name in ("amqp", "aws", "embedded")}
        kinds = [f"{PACKAGE}.kinds.amqp", f"{PACKAGE}.kinds.sqs"]
        tools = [f"{PACKAGE}.{name}" for name in ("ops.cli", "ops.twistd", "testing")]
        self.assertEqual(loaded_by(tools) & {*kinds, *clients}, set())
        self.assertEqual(loaded_by(kinds) & clients, set())
