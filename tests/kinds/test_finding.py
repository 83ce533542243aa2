"""What is said of a kind that is missing or amiss, and how its tables are read."""

from twisted.trial.unittest import SynchronousTestCase

from tests.kinds.installing import install_kind
from twisted_stream import App, ConfigError
from twisted_stream.interfaces import Address
from twisted_stream.ops.config import parse_config
from twisted_stream.testing import TestApp

ODD = "odd = odd_broker:Odd"
CODE = """
class OddTable(BrokerTable, frozen=True, kw_only=True):
    token: Text
    port: int = 1
    trust: File | None = None

class Odd(BrokerKind):
    table = OddTable
    source_keys = {"wait": Text}
"""
TABLE = 'kind = "odd"\ntoken = "hunter2"\n'


def parse(text):
    return parse_config(f'app = "shop:app"\n[brokers.main]\n{text}', "/srv", {})


class FindingTests(SynchronousTestCase):
    def refusal(self, text=TABLE):
        return str(self.assertRaises(ConfigError, parse, text))

    def test_an_unknown_kind_is_told_the_installed_ones(self):
        install_kind(self, ODD, CODE)
        for text in ('kind = "kafka"', "kind = [1]", ""):
            self.assertIn('brokers.main.kind must be "amqp" or "odd" or "sqs"', self.refusal(text))

    def test_a_kind_that_cannot_be_imported_fails_only_those_who_use_it(self):
        install_kind(self, ODD, "import absent_client")
        self.assertRegex(self.refusal(), r'cannot import the kind "odd".*absent_client')
        self.assertEqual(list(parse('kind = "sqs"').brokers), ["main"])

    def test_an_entry_point_that_names_something_else(self):
        install_kind(self, ODD, "Odd = 3")
        self.assertIn("must be a subclass of BrokerKind", self.refusal())

    def test_no_package_takes_over_a_kind_in_silence(self):
        install_kind(self, "sqs = odd_broker:Odd", CODE)
        self.assertRegex(self.refusal('kind = "sqs"'), "several packages.*odd_broker:Odd")

    def test_test_app_says_that_a_kind_has_no_stand_in(self):
        install_kind(self, ODD, CODE)
        error = self.assertRaises(ConfigError, TestApp, App("shop"), kind="odd")
        self.assertIn('"odd" has no stand-in', str(error))

    def test_test_app_names_a_descriptor_of_no_installed_kind(self):
        class Stray(Address):
            kind = "stray"

        app = App("shop")
        app.publishes(Stray("jobs"))
        error = self.assertRaises(ConfigError, TestApp, app)
        self.assertIn('"jobs": no embedded broker is of kind "stray"', str(error))

    def test_a_table_has_the_errors_of_the_built_in_ones(self):
        install_kind(self, ODD, CODE)
        self.assertIn("[brokers.main]: token is missing", self.refusal('kind = "odd"'))
        self.assertIn("did you mean port", self.refusal(f"{TABLE}prot = 1"))
        self.assertIn("port must be a value of type int", self.refusal(f'{TABLE}port = "x"'))

    def test_a_file_starts_from_the_configs_folder(self):
        install_kind(self, ODD, CODE)
        self.assertEqual(parse(f'{TABLE}trust = "ca.pem"').brokers["main"].trust, "/srv/ca.pem")

    def test_every_value_is_taken_for_a_secret(self):
        install_kind(self, ODD, CODE)
        self.assertNotIn("hunter2", repr(parse(TABLE)))

    def test_a_subscriber_takes_the_keys_of_the_kinds_in_use(self):
        install_kind(self, ODD, CODE)
        self.assertEqual(parse(f'{TABLE}[subscribers.a]\nwait = "5"').tuning, {"a": {"wait": "5"}})
        self.assertIn(
            "unknown option 'credit'", self.refusal(f"{TABLE}[subscribers.a]\ncredit = 5")
        )

    def test_a_key_that_two_kinds_read_differently_is_refused(self):
        install_kind(self, ODD, CODE)
        text = f'{TABLE}[brokers.aws]\nkind = "sqs"\n[subscribers.a]\nwait = "5"'
        self.assertIn("set it on the descriptor", self.refusal(text))
