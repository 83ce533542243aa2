"""Proxies, trust stores and slow metadata, against servers on loopback."""

import json
from base64 import b64encode
from pathlib import Path

from botocore import httpsession
from twisted.internet import reactor
from twisted.internet.protocol import Factory
from twisted.internet.ssl import PrivateCertificate
from twisted.protocols.basic import LineReceiver
from twisted.protocols.policies import WrappingFactory
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET

from tests.aws.scripted import KEYS, Front
from tests.aws.test_credentials import NO_KEYS, ChainCase
from tests.support.certs import Authority
from tests.support.waiting import eventually
from twisted_stream import ConfigError, Unavailable
from twisted_stream.embedded.aws import Account

BASIC = "Basic " + b64encode(b"me:p@ss").decode()


class Tunnels(LineReceiver):
    """A proxy that gives every tunnel to one server, and so connects to nothing."""

    inner = None

    def lineReceived(self, line):
        self.factory.lines.append(line.decode())
        if not line:
            self.transport.write(self.factory.status + b"\r\nvia: test\r\n\r\n")
            self.setRawMode()
            self.inner = self.factory.server.buildProtocol(self.transport.getPeer())
            self.inner.makeConnection(self.transport)

    def rawDataReceived(self, data):
        self.inner.dataReceived(data)

    def connectionLost(self, reason):
        if self.inner:
            self.inner.connectionLost(reason)


class NetworkCase(ChainCase):
    def setUp(self):
        super().setUp()
        self.authority = Authority(self.folder)

    def listen(self, factory):
        wrapper = WrappingFactory(factory)
        port = reactor.listenTCP(0, wrapper, interface="127.0.0.1")
        self.addCleanup(eventually, lambda: not wrapper.protocols)
        self.addCleanup(port.stopListening)
        return f"127.0.0.1:{port.getHost().port}"

    def secured(self, factory, host="127.0.0.1"):
        pem = Path(self.authority.server(host).pem_file).read_bytes()
        return TLSMemoryBIOFactory(PrivateCertificate.loadPEM(pem).options(), False, factory)

    def connect(self, url, **options):
        return self.start(region="us-east-1", endpoint_url=url, endpoint=None, **KEYS, **options)


class ProxyTests(NetworkCase):
    def proxy(self, status=b"HTTP/1.1 200 OK", certified="127.0.0.1", scheme="http"):
        self.tunnels = tunnels = Factory.forProtocol(Tunnels)
        tunnels.lines, tunnels.status = [], status
        tunnels.server = self.secured(self.front.site, certified)
        address = self.listen(self.secured(tunnels) if scheme == "https" else tunnels)
        self.environ(https_proxy=f"{scheme}://me:p%40ss@{address}", no_proxy="")
        self.direct = Front(Account(reactor), reactor)
        self.target = self.listen(self.secured(self.direct.site))

    def call_target(self):
        self.connect(f"https://{self.target}", ca_file=self.authority.ca_file)
        return self.call(attempts=1)

    async def test_https_is_tunnelled_and_only_the_proxy_sees_its_password(self):
        self.proxy()
        await self.call_target()
        await self.call()
        self.assertEqual(
            self.tunnels.lines,
            [
                f"CONNECT {self.target} HTTP/1.1",
                f"host: {self.target}",
                f"proxy-authorization: {BASIC}",
                "",
            ],
        )
        self.assertIsNone(self.front.seen[0].request.getHeader("proxy-authorization"))

    async def test_the_proxy_may_itself_speak_tls(self):
        self.proxy(scheme="https")
        await self.call_target()
        self.assertEqual((len(self.front.seen), self.direct.seen), (1, []))

    async def test_the_certificate_is_checked_inside_the_tunnel(self):
        self.proxy(certified="another.test")
        await self.assertFailure(self.call_target(), Unavailable)
        self.assertEqual(self.front.seen, [])

    async def test_a_refusal_names_the_proxy(self):
        self.proxy(b"HTTP/1.1 407 Who?")
        error = await self.assertFailure(self.call_target(), Unavailable)
        self.assertRegex(str(error), "the proxy answered.*407")

    async def test_no_proxy_is_obeyed(self):
        self.proxy()
        self.environ(no_proxy="127.0.0.1")
        await self.call_target()
        self.assertEqual((self.tunnels.lines, len(self.direct.seen)), ([], 1))

    async def test_plain_http_names_the_whole_url(self):
        target = self.listen(Account(reactor).site())
        self.environ(http_proxy=f"me:p%40ss@{self.listen(self.front.site)}", no_proxy="")
        self.connect(f"http://{target}")
        await self.call()
        request = self.front.seen[0].request
        self.assertEqual(request.uri.decode(), f"http://{target}/")
        self.assertEqual(request.getHeader("proxy-authorization"), BASIC)

    async def test_an_unusable_proxy_ends_the_start_without_its_password(self):
        self.proxy()
        self.environ(https_proxy=f"socks5://me:hunter2@{self.target}")
        ready = self.connect(f"https://{self.target}").ready()
        error = str(await self.assertFailure(ready, ConfigError))
        self.assertEqual(("HTTPS_PROXY" in error, "hunter2" in error), (True, False))


class TrustTests(NetworkCase):
    def call_with(self, system_file):
        self.patch(httpsession, "where", lambda: self.authority.ca_file)
        self.environ(SSL_CERT_FILE=system_file, SSL_CERT_DIR=str(self.folder / "none"))
        self.connect(f"https://{self.listen(self.secured(self.front.site))}")
        return self.call(attempts=1)

    async def test_botocores_bundle_serves_a_system_with_no_store(self):
        self.assertIn("QueueUrl", await self.call_with(str(self.folder / "none")))

    async def test_a_systems_own_store_is_not_widened(self):
        await self.assertFailure(self.call_with(Authority(self.folder).ca_file), Unavailable)


class SlowMetadata(Resource):
    """An instance's metadata service that needs a token, and is slow to give the first."""

    isLeaf = True
    slow = True

    def render_PUT(self, request):
        slow, self.slow = self.slow, False
        return NOT_DONE_YET if slow else b"token"

    def render_GET(self, request):
        if not request.getHeader("x-aws-ec2-metadata-token"):
            request.setResponseCode(401)
        if not request.path.endswith(b"role"):
            return b"role"
        keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "s", "Token": "t"}
        return json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"}).encode()


class MetadataTests(NetworkCase):
    async def test_one_slow_answer_does_not_end_the_start(self):
        site = Account(reactor).site()
        site.resource = SlowMetadata()
        port = reactor.listenTCP(0, wrapper := WrappingFactory(site), interface="127.0.0.1")
        self.addCleanup(eventually, lambda: not wrapper.protocols)
        self.addCleanup(lambda: [each.transport.abortConnection() for each in wrapper.protocols])
        self.addCleanup(port.stopListening)
        self.environ(
            AWS_EC2_METADATA_SERVICE_ENDPOINT=f"http://127.0.0.1:{port.getHost().port}",
            AWS_EC2_METADATA_DISABLED="false",
            **NO_KEYS,
        )
        await self.start(region="us-east-1", endpoint_url="http://aws.test").ready()
        await self.call()
        self.assertEqual(self.front.seen[0].access_key, "ROLE")
