import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.internet.task import Clock
from twisted.trial.unittest import SynchronousTestCase

from tests.ops.twistd_process import EMBEDDED, ROOT, new_folder
from twisted_stream import ConfigError
from twisted_stream.declaration.options import RULES, Rule
from twisted_stream.interfaces import Seconds, Table, Whole
from twisted_stream.ops import service_from_config
from twisted_stream.ops.config import load_config, parse_config

APP = 'app = "shop:app"\n'
AMQP = '[brokers.main]\nkind = "amqp"\nurl = "amqp://broker.invalid"\n'
SQS = '[brokers.aws]\nkind = "sqs"\n'
SECRET = "hunter2"


def parse(text, **environ):
    return parse_config(APP + text, "/srv/shop", environ)


def password(written, **environ):
    return parse(f"{AMQP}password = '{written}'", **environ).brokers["main"].password


class ValueTests(SynchronousTestCase):
    def test_defaults(self):
        config = parse(EMBEDDED)
        self.assertEqual(
            (config.shutdown_timeout, config.http, config.log.level, config.tracing.enabled),
            (25, None, "info", False),
        )

    def test_numbers_and_booleans_may_come_from_variables(self):
        tuning = '[subscribers.pick]\nconcurrency = "${N}"\ntimeout = "${T}"\ncreate = "${C}"'
        self.assertEqual(
            parse(EMBEDDED + tuning, N="8", T="0.5", C="false").tuning,
            {"pick": {"concurrency": 8, "timeout": 0.5, "create": False}},
        )

    def test_paths_start_from_the_files_folder(self):
        broker = parse(f'{AMQP}ca_file = "tls/ca.pem"\nkey_file = "/etc/key"').brokers["main"]
        self.assertEqual((broker.ca_file, broker.key_file), ("/srv/shop/tls/ca.pem", "/etc/key"))

    def test_repr_holds_no_secret(self):
        amqp = AMQP.replace("//", f"//me:{SECRET}@") + f'password = "{SECRET}"\n'
        sqs = f'{SQS}secret_access_key = "{SECRET}"\nsession_token = "{SECRET}"\nregion = "mars"'
        shown = repr(parse(amqp + sqs))
        self.assertIn("mars", shown)
        self.assertNotIn(SECRET, shown)


class SubstitutionTests(SynchronousTestCase):
    @settings(derandomize=True, max_examples=50, deadline=None, database=None)
    @given(st.text() | st.text("${}:-\"'\\\nA"))
    def test_variable_may_hold_anything(self, value):
        self.assertEqual(password("${A}", A=value), value)

    def test_default_serves_an_unset_or_empty_variable(self):
        self.assertEqual(password("${A:-a}/${B:-b}/${C:-c}", B="", C="set"), "a/b/set")

    def test_escape_gives_a_literal(self):
        self.assertEqual(password("$${A} pa$$word $A"), "${A} pa$$word $A")

    def test_lone_empty_default_leaves_the_key_out(self):
        self.assertIsNone(password("${A:-}"))

    def test_lists_are_substituted(self):
        config = parse('[brokers.main]\nkind = "amqp"\nurl = ["${A}", "${B}"]', A="a", B="b")
        self.assertEqual(config.brokers["main"].url, ["a", "b"])


class MistakeTests(SynchronousTestCase):
    def assert_refused(self, text, *parts):
        error = self.assertRaises(ConfigError, parse, text)
        for part in parts:
            self.assertIn(part, str(error))
        self.assertNotIn(SECRET, str(error))

    def test_unknown_key_suggests_the_near_one(self):
        self.assert_refused(f'{AMQP}pasword = "{SECRET}"', "brokers.main", "did you mean password")
        self.assert_refused(f"{AMQP}[subscriber.pick]", "did you mean subscribers")
        self.assert_refused(f"{AMQP}[subscribers.pick]\nmax-attempts = 1", "mean max_attempts")

    def test_key_of_the_other_kind(self):
        self.assert_refused(f"{SQS}heartbeat = 3", "brokers.aws", "heartbeat")

    def test_top_level_key_under_a_table(self):
        self.assert_refused(f"{AMQP}shutdown_timeout = 3", "top of the file")

    def test_unset_variable(self):
        self.assert_refused(AMQP + 'password = "${PW}"', "brokers.main.password", "PW is not set")

    def test_malformed_reference(self):
        for written in f"${{{SECRET}", f"${{A-{SECRET}}}", "${A:-${B}}":
            self.assert_refused(f'{AMQP}password = "{written}"', "brokers.main.password", "$${")

    def test_unquoted_reference(self):
        self.assert_refused(AMQP + "password = ${PW}", "line 5", "straight quotes")

    def test_wrong_type(self):
        self.assert_refused(f'{AMQP}password = ["{SECRET}"]', "password must be a string")
        self.assert_refused(f'{AMQP}heartbeat = "30s"', "heartbeat must be a number of seconds")
        self.assert_refused(f"{AMQP}[subscribers.pick]\nbatch = true", "batch must be a whole")
        self.assert_refused(f"{AMQP}[http]\nlisten = 8080", "listen must be an endpoint")
        self.assert_refused(f'{AMQP}[log]\nlevel = "loud"', "level must be")
        self.assert_refused(f'{AMQP}[log]\nformat = "xml"', '"text" or "json"')

    def test_table_without_its_name(self):
        self.assert_refused('[brokers]\nkind = "amqp"', "[brokers.main]")
        self.assert_refused(f"{AMQP}[subscribers]\nconcurrency = 2", "[subscribers.NAME]")

    def test_dotted_name_without_quotes(self):
        self.assert_refused(f'{AMQP}[names]\norders.fifo = "x.fifo"', "names.orders", "quotes")

    def test_incomplete_brokers(self):
        self.assert_refused("", "no broker")
        self.assert_refused('[brokers.main]\nkind = "kafka"', '"amqp" or "sqs"')
        self.assert_refused('[brokers.main]\nkind = "amqp"', "give url")
        self.assert_refused(f'{AMQP}password = "{SECRET}"\npassword_file = "f"', "not both")

    def test_endless_nesting(self):
        self.assert_refused("names = " + "[" * 5000, "too deeply nested")


class Pace(Table, frozen=True, kw_only=True):
    count: Whole
    per: Seconds = 1

    def build(self):
        if not self.per:
            raise ConfigError("per must be more than zero")
        return self.count / self.per


class InnerTableTests(SynchronousTestCase):
    def tuning(self, written, **environ):
        with patch.dict(RULES, pace=Rule(in_config=Pace)):
            return parse(f"{AMQP}[subscribers.pick]\npace = {written}", **environ).tuning

    def test_the_option_is_what_its_table_builds(self):
        self.assertEqual(self.tuning('{count = "${N}", per = 2}', N="20"), {"pick": {"pace": 10}})

    def test_a_mistake_names_the_table_and_the_key(self):
        inner = "[subscribers.pick.pace]: "
        for written, expected in {
            "20": "[subscribers.pick]: pace must be a table, such as {count = ..., per = ...}",
            "{cuont = 1}": f"{inner}unknown option 'cuont'; did you mean count?",
            "{per = 1}": f"{inner}count is missing; give a whole number",
            '{count = "x"}': f"{inner}count must be a whole number",
            "{count = 1, per = 0}": f"{inner}per must be more than zero",
        }.items():
            self.assertEqual(str(self.assertRaises(ConfigError, self.tuning, written)), expected)


class FileTests(SynchronousTestCase):
    def load(self, data):
        self.path = new_folder(self) / "app.toml"
        self.path.write_bytes(data)
        return load_config(self.path)

    def test_windows_byte_order_mark_and_line_ends(self):
        config = self.load(f'{APP}{AMQP}username = "é"\n'.replace("\n", "\r\n").encode("utf-8-sig"))
        self.assertEqual(config.brokers["main"].username, "é")
        self.assertEqual(config.folder, self.path.parent)

    def test_other_encodings_are_named_as_the_cause(self):
        for encoding in "utf-16", "cp1252":
            error = self.assertRaises(ConfigError, self.load, f"# é\n{APP}{AMQP}".encode(encoding))
            self.assertIn("line 1 is not UTF-8", str(error))

    def test_missing_file(self):
        error = self.assertRaises(ConfigError, load_config, "absent.toml")
        self.assertIn("absent.toml: cannot read", str(error))

    def test_huge_file(self):
        self.assertIn("1 MiB", str(self.assertRaises(ConfigError, self.load, b"#" * 2**21)))

    def test_keys_text_stays_on_one_line(self):
        error = self.assertRaises(ConfigError, self.load, b'[brokers."a\\nb\\u001b"]')
        self.assertTrue(str(error).isprintable())


class AssemblyTests(SynchronousTestCase):
    SHOP = """\
from twisted_stream import App
app = App("shop")
@app.subscriber("jobs")
def work(job: str, ctx): seen.append(ctx.source)
seen = []
"""

    def write(self, config=EMBEDDED, code=SHOP, app="configured_shop:app"):
        self.patch(sys, "path", list(sys.path))
        self.addCleanup(sys.modules.pop, "configured_shop", None)
        folder = new_folder(self)
        files = {"configured_shop.py": code, "app.toml": f'app = "{app}"\n{config}'}
        for name, text in files.items():
            Path(folder, name).write_bytes(text.encode())
        return folder / "app.toml"

    def refusal(self, *args, **kwargs):
        path = self.write(*args, **kwargs)
        return str(self.assertRaises(ConfigError, service_from_config, path, reactor=Clock()))

    def test_names_and_tuning_reach_the_service(self):
        config = f'{EMBEDDED}[names]\njobs = "dev-jobs"\n[subscribers.work]\ncredit = 7'
        config += "\ndelivery_limit = -1"
        clock = Clock()
        service = service_from_config(self.write(config), reactor=clock)
        service.startService()
        service.publish("jobs", "one")
        clock.pump([0.01] * 50)
        stopped = service.stopService()
        clock.pump([0.01] * 50)
        self.successResultOf(stopped)
        [source] = sys.modules["configured_shop"].seen
        self.assertEqual((source.name, source.credit), ("dev-jobs", 7))
        self.assertEqual(source.delivery_limit, -1)

    def test_unknown_subscriber(self):
        self.assertIn("there are: work", self.refusal(f"{EMBEDDED}[subscribers.wrok]"))

    def test_missing_module(self):
        self.assertIn("there is no module absent_shop", self.refusal(app="absent_shop:app"))

    def test_module_written_as_a_file(self):
        self.assertIn('leave out ".py"', self.refusal(app="configured_shop.py:app"))

    def test_missing_dependency_is_not_taken_for_a_missing_app(self):
        message = self.refusal(code="\nimport absent_library")
        self.assertRegex(message, r"absent_library.*configured_shop.py, line 2")

    def test_syntax_error(self):
        self.assertRegex(self.refusal(code="\n\ndef ("), r"SyntaxError.*shop.py, line 3")

    def test_mistake_in_a_declaration(self):
        code = self.SHOP.replace('"jobs"', '"jobs", concurrency=0')
        self.assertRegex(self.refusal(code=code), r"concurrency=0.*shop.py, line 3")

    def test_wrong_attribute_suggests_the_app(self):
        self.assertIn('mean "configured_shop:app"', self.refusal(app="configured_shop:work"))

    def test_bad_url_names_the_broker_and_not_the_password(self):
        message = self.refusal(AMQP.replace("//", f"//me:a/{SECRET}@"))
        self.assertIn("[brokers.main]: url", message)
        self.assertNotIn(SECRET, message)

    def test_missing_password_file(self):
        self.assertIn("secret: cannot read", self.refusal(f'{AMQP}password_file = "secret"'))

    def test_sqs_alone_does_not_load_proton(self):
        code = "import sys, twisted_stream.ops as o; o.service_from_config(sys.argv[1]); "
        command = [sys.executable, "-c", code + "print(*sys.modules)", self.write(SQS)]
        loaded = subprocess.check_output(command, cwd=ROOT, text=True).split()
        self.assertIn("twisted_stream.aws", loaded)
        self.assertEqual([name for name in loaded if "proton" in name], [])
