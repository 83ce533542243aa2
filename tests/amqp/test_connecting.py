"""Logging in, TLS, virtual hosts, and what is fatal at the start."""

from uuid import uuid4

from OpenSSL import SSL
from twisted.internet.protocol import Factory, Protocol
from twisted.internet.ssl import PrivateCertificate
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.filepath import FilePath
from twisted.trial.unittest import SynchronousTestCase

from tests.amqp.cases import Case, RabbitCase, app_reading
from tests.support.certs import Authority
from tests.support.servers import LOOPBACK, free_port
from twisted_stream import AccessDenied, ConfigError, NotFound
from twisted_stream.amqp import AmqpAddress, AmqpBroker


class LoginTests(RabbitCase):
    patience = 12

    @property
    def bare_url(self):
        return f"amqp://{self.rabbit.host}:{self.rabbit.port}"

    @property
    def bare_tls_url(self):
        return f"amqps://localhost:{self.rabbit.tls_port}"

    async def assert_carries_a_message(self, broker):
        queue = self.make_queue()
        probe = await self.consume(queue, broker=broker)
        await probe.service.publish(queue, "hello")
        await self.called(probe, 1)
        self.assertEqual(probe.payloads, ["hello"])

    def assert_secret(self, password, error, broker):
        shown = [str(error), repr(error), repr(broker), str(broker.describe()), self.log]
        self.assertNotIn(password, "\n".join([*shown, str(broker.problem())]))

    async def test_plain_arguments_win_over_the_url(self):
        url = self.bare_url.replace("//", "//nobody:wrong@")
        user, password = self.rabbit.username, self.rabbit.password
        await self.assert_carries_a_message(AmqpBroker(url, username=user, password=password))

    async def test_anonymous(self):
        await self.assert_carries_a_message(AmqpBroker(self.bare_url))

    async def test_plain_over_tls_with_a_private_ca(self):
        broker = AmqpBroker(self.rabbit.tls_url, ca_file=self.rabbit.ca_file)
        await self.assert_carries_a_message(broker)

    async def test_external_logs_in_with_the_client_certificate(self):
        rabbit = self.rabbit
        files = {"cert_file": rabbit.client_cert_file, "key_file": rabbit.client_key_file}
        broker = AmqpBroker(self.bare_tls_url, ca_file=rabbit.ca_file, **files)
        await self.assert_carries_a_message(broker)

    async def test_certificate_of_an_unknown_user_is_fatal(self):
        stranger = self.rabbit.authority.client("stranger").pem_file
        broker = AmqpBroker(self.bare_tls_url, ca_file=self.rabbit.ca_file, cert_file=stranger)
        self.assertIn("EXTERNAL", str(await self.refusal_to_start(None, AccessDenied, broker)))

    async def test_client_certificate_from_another_ca_is_fatal(self):
        forged = Authority(self.mktemp()).client(self.rabbit.external_user).pem_file
        broker = AmqpBroker(self.bare_tls_url, ca_file=self.rabbit.ca_file, cert_file=forged)
        self.assertIn("TLS", str(await self.refusal_to_start(None, AccessDenied, broker)))

    async def test_server_from_an_untrusted_ca_is_fatal(self):
        broker = AmqpBroker(self.rabbit.tls_url, ca_file=Authority(self.mktemp()).ca_file)
        error = await self.refusal_to_start(None, AccessDenied, broker)
        self.assertIn("certificate", str(error))
        self.assert_secret(self.rabbit.password, error, broker)

    async def test_wrong_password_is_fatal_and_never_shown(self):
        broker = AmqpBroker(self.rabbit.url.replace(self.rabbit.password, "hunter2"))
        error = await self.refusal_to_start(None, AccessDenied, broker)
        self.assertIn(self.rabbit.username, str(error))
        self.assert_secret("hunter2", error, broker)

    async def test_virtual_host_has_queues_of_its_own(self):
        name = f"host/{uuid4().hex[:8]}"
        self.rabbit.ctl("add_vhost", name)
        self.rabbit.ctl("set_permissions", "-p", name, self.rabbit.username, ".*", ".*", ".*")
        self.rabbit.in_vhost(name).declare("only-here")
        service = await self.start(
            None, AmqpBroker(f"{self.rabbit.url}/{name.replace('/', '%2F')}")
        )
        await service.publish("only-here", "hello")
        self.assertEqual(self.rabbit.in_vhost(name).depth("only-here"), 1)
        self.assertIsNone(self.rabbit.info("only-here"))

    async def test_missing_virtual_host_is_fatal(self):
        broker = AmqpBroker(self.rabbit.url, virtual_host="nowhere")
        error = await self.refusal_to_start(None, AccessDenied, broker)
        self.assertIn("nowhere", str(error))
        self.assert_secret(self.rabbit.password, error, broker)

    async def test_unreachable_broker_is_awaited(self):
        self.proxy.refusing = True
        service = self.launch(None, self.proxied())
        await self.until(lambda: self.proxy.accepted >= 2)
        self.assertIn("cannot connect", service.status().brokers["main"])
        self.proxy.heal()
        await service.ready()
        self.assertNotIn(self.rabbit.password, self.log)

    async def test_dead_first_url_is_passed_over(self):
        dead = f"amqp://{LOOPBACK}:{free_port()}"
        await self.assert_carries_a_message(AmqpBroker([dead, self.rabbit.url]))


class DeclaringTests(RabbitCase):
    async def test_create_declares_a_quorum_queue_with_no_delivery_limit(self):
        name, dead = self.rabbit.name(self, "odd /%é name"), self.rabbit.name(self)
        await self.consume(AmqpAddress.queue(name, create=True), dead_letter=dead)
        for info in map(self.rabbit.info, (name, dead)):
            self.assertEqual((info["type"], info["arguments"]["x-delivery-limit"]), ("quorum", -1))

    async def test_create_leaves_an_existing_queue_as_it_is(self):
        queue = self.make_queue(create=True)
        await self.consume(queue)
        self.assertEqual(self.rabbit.info(queue.name)["type"], "classic")

    async def test_replicas_may_create_one_queue_at_once(self):
        queue = AmqpAddress.queue(self.rabbit.name(self), create=True)
        for service in [self.launch(app_reading(queue)) for _ in range(3)]:
            await service.ready()
        await self.until(lambda: self.rabbit.info(queue.name)["consumer_count"] == 3)

    async def test_create_works_for_a_destination(self):
        queue = AmqpAddress.queue(self.rabbit.name(self), create=True)
        await self.send(queue, "a")
        self.assertEqual(len(await self.receive(queue)), 1)

    async def test_nothing_is_created_otherwise(self):
        name = self.rabbit.name(self)
        service = await self.start()
        for address in (name, AmqpAddress.raw(name), AmqpAddress.raw(f"/queue/{name}")):
            await self.failure(service.publish(address, "a"), NotFound)
            await self.refusal_to_start(app_reading(address), NotFound)
        self.assertIsNone(self.rabbit.info(name))

    async def test_stream_is_refused_as_a_source(self):
        error = await self.refusal_to_start(app_reading(self.make_queue("stream")), ConfigError)
        self.assertIn("stream", str(error))


class HostNameTests(Case):
    def listen(self, certified_name):
        """A TLS server that notes the name that it is asked for, and what it is then told."""
        self.names, self.received = [], []
        authority = Authority(self.mktemp())
        pem = FilePath(authority.server(certified_name).pem_file).getContent()
        options = PrivateCertificate.loadPEM(pem).options()
        self.ended = 0
        test = self

        class Listener(Protocol):
            def dataReceived(self, data):
                test.names.append(SSL.Connection.get_servername(self.transport.getHandle()))
                test.received.append(data)
                self.transport.abortConnection()

            def connectionLost(self, reason):
                test.ended += 1

        factory = TLSMemoryBIOFactory(options, False, Factory.forProtocol(Listener))
        port = self.reactor.listenTCP(0, factory, interface=LOOPBACK)
        self.addCleanup(self.until, lambda: not factory.protocols)
        self.addCleanup(port.stopListening)
        url = f"amqps://user:hunter2@localhost:{port.getHost().port}"
        return AmqpBroker(url, ca_file=authority.ca_file)

    async def test_trusted_certificate_for_another_name_is_refused_before_sasl(self):
        error = await self.refusal_to_start(None, AccessDenied, self.listen("other.example"))
        await self.until(lambda: self.ended)
        self.assertIn("TLS", str(error))
        self.assertEqual(self.received, [])

    async def test_right_name_connects_with_sni(self):
        self.launch(None, self.listen("localhost"))
        await self.until(lambda: self.received)
        self.assertEqual((self.names[0], self.received[0][:5]), (b"localhost", b"AMQP\x03"))


class SettingsTests(SynchronousTestCase):
    def test_mistakes_are_named_without_the_password(self):
        mistakes = [
            ("amqp://u:hunter2/x@localhost", {}, "percent-encode"),
            ("amqp://u:hunter2#x@localhost", {}, "percent-encode"),
            ("amqp://u:hunter2@localhost:port", {}, "not of the form"),
            ("http://u:hunter2@localhost", {}, "amqp://"),
            ([], {}, "at least one"),
            ("amqp://localhost", {"password": "hunter2"}, "username"),
            ("amqp://u:hunter2@localhost", {"mechanism": "GSSAPI"}, "PLAIN"),
            ("amqp://u:hunter2@localhost", {"ca_file": "ca.pem"}, "amqps://"),
            ("amqps://u:hunter2@localhost", {"key_file": "key.pem"}, "cert_file"),
            ("amqp://u:hunter2@localhost", {"heartbeat": -1}, "heartbeat"),
            (
                "amqp://u:hunter2@localhost",
                {"dialect": "qpid"},
                "rabbitmq, artemis, classic, generic",
            ),
        ]
        for url, options, advice in mistakes:
            error = self.assertRaises(ConfigError, AmqpBroker, url, **options)
            self.assertIn(advice, str(error))
            self.assertNotIn("hunter2", str(error))

    def test_address_mistakes_name_the_option(self):
        mistakes = {"credit": 0, "settle": "once", "batch_wait": -1, "subscription": "a|b"}
        for option, value in mistakes.items():
            error = self.assertRaises(ConfigError, AmqpAddress.topic, "t", **{option: value})
            self.assertIn(option, str(error))
