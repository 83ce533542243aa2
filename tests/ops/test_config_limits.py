"""``rate``, ``breaker`` and ``backoff`` in the config file."""

from twisted.trial.unittest import SynchronousTestCase

from twisted_stream import Backoff, ConfigError, Refused
from twisted_stream.ops.config import parse_config

HEAD = 'app = "shop:app"\n[brokers.main]\nkind = "amqp"\nembedded = true\n[subscribers.pay]\n'


def tuning(text):
    return parse_config(HEAD + text, ".", {"LIMIT": "20"}).tuning["pay"]


class LimitTests(SynchronousTestCase):
    def test_each_becomes_its_object(self):
        found = tuning(
            'rate = {count = "${LIMIT}", per = 2}\n'
            'breaker = {after = 3, on = ["OSError", "twisted_stream:Refused"]}\n'
            "backoff = {initial = 2, maximum = 60}\n"
        )
        self.assertEqual((found["rate"].count, found["rate"].per), (20, 2))
        self.assertEqual((found["breaker"].after, found["breaker"].on), (3, (OSError, Refused)))
        self.assertEqual(found["backoff"], Backoff(2, 60))

    def test_a_mistake_names_its_table_and_its_cause(self):
        for text, cause in [
            ("rate = 20", "rate"),
            ("rate = {count = 0}", "count=0"),
            ("breaker = {after = 3}", "on is missing"),
            ('breaker = {on = "GatewayDown"}', '"module:Class"'),
            ('breaker = {on = "os:getcwd"}', "exception class"),
            ("backoff = {initial = 500}", "above maximum"),
        ]:
            error = str(self.assertRaises(ConfigError, tuning, text))
            self.assertIn("subscribers.pay", error)
            self.assertIn(cause, error)
