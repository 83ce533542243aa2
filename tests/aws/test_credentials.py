"""Settings and credentials from botocore's chain, and TLS: these need threads and sockets."""

import json
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random
from unittest import mock

from twisted.internet import reactor
from twisted.internet.defer import gatherResults
from twisted.internet.ssl import PrivateCertificate
from twisted.trial.unittest import TestCase

from tests.aws.scripted import KEYS, Front, refuse, say_nothing, stall_mid_body
from tests.support.certs import Authority
from tests.support.waiting import eventually
from twisted_stream import AccessDenied, ConfigError, Unavailable
from twisted_stream.aws import SqsBroker, ways
from twisted_stream.embedded.aws import Account
from twisted_stream.embedded.memory import MemoryEndpoint

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


class ChainCase(TestCase):
    timeout = 30

    def setUp(self):
        self.folder = Path(self.mktemp()).resolve()
        self.folder.mkdir()
        self.front = Front(Account(reactor), reactor)
        # Whatever URL is resolved, a connection only ever reaches the account in memory.
        self.endpoint = MemoryEndpoint(self.front.site, reactor)
        self.addCleanup(eventually, lambda: not self.front.connections)

    def environ(self, **variables):
        patch = mock.patch.dict(os.environ, variables)
        patch.start()
        self.addCleanup(patch.stop)

    def config(self, text):
        (self.folder / "config").write_text(text)
        self.environ(AWS_CONFIG_FILE=str(self.folder / "config"))

    def start(self, **options):
        self.broker = broker = SqsBroker(**{"endpoint": self.endpoint} | options)
        broker.bind(reactor, Random(1))
        broker.startService()
        self.addCleanup(broker.stopService)
        return broker

    def call(self, **options):
        return self.broker.client.sqs("GetQueueUrl", {"QueueName": "q"}, resource="q", **options)


class SettingsTests(ChainCase):
    async def host(self, **options):
        await self.start(**options).ready()
        return self.broker.describe()["host"]

    async def test_aws_region_outranks_the_default_and_yields_to_the_argument(self):
        self.environ(AWS_REGION="eu-west-1", AWS_DEFAULT_REGION="us-east-2")
        self.assertEqual(await self.host(), "sqs.eu-west-1.amazonaws.com")
        self.assertEqual(await self.host(region="cn-north-1"), "sqs.cn-north-1.amazonaws.com.cn")

    async def test_fips_is_honoured(self):
        self.environ(AWS_USE_FIPS_ENDPOINT="true")
        self.assertEqual(await self.host(region="us-east-1"), "sqs-fips.us-east-1.amazonaws.com")

    async def test_each_service_has_its_own_endpoint_variable(self):
        self.environ(AWS_ENDPOINT_URL="http://all.test", AWS_ENDPOINT_URL_SQS="http://sqs.test")
        self.start(region="eu-west-1")
        await self.call()
        await self.broker.client.sns("ListTopics", {}, resource="t")
        hosts = [seen.request.getHeader("host") for seen in self.front.seen]
        self.assertEqual(hosts, ["sqs.test", "all.test"])

    async def test_profile_gives_region_endpoint_and_keys(self):
        self.config(
            "[profile shop]\nregion = ap-south-1\nendpoint_url = http://shop.test\n"
            "aws_access_key_id = SHOP\naws_secret_access_key = secret\naws_session_token = tok\n"
        )
        self.assertEqual(await self.host(profile="shop"), "shop.test")
        await self.call()
        (seen,) = self.front.seen
        self.assertRegex(seen.request.getHeader("authorization"), r"=SHOP/\d+/ap-south-1/sqs/")
        self.assertEqual(seen.request.getHeader("x-amz-security-token"), "tok")

    async def test_keys_that_end_in_a_newline_are_the_same_keys(self):
        self.environ(AWS_ACCESS_KEY_ID="SHOP\n", AWS_SESSION_TOKEN="tok\r\n")
        self.start(region="eu-west-1", endpoint_url="http://aws.test")
        await self.call()
        (seen,) = self.front.seen
        self.assertIn("Credential=SHOP/", seen.request.getHeader("authorization"))
        self.assertEqual(seen.request.getHeader("x-amz-security-token"), "tok")

    async def test_token_that_was_wrapped_is_fatal_and_not_quoted(self):
        self.environ(AWS_SESSION_TOKEN="hunter\nhunter")
        error = await self.assertFailure(self.start(region="eu-west-1").ready(), ConfigError)
        self.assertIn("session token", str(error))
        self.assertNotIn("hunter", str(error))

    async def test_no_region_is_fatal(self):
        error = await self.assertFailure(self.start().ready(), ConfigError)
        self.assertIn("AWS_REGION", str(error))

    async def test_unknown_profile_is_fatal(self):
        error = await self.assertFailure(self.start(profile="nope").ready(), ConfigError)
        self.assertIn("nope", str(error))

    async def test_no_credentials_is_fatal(self):
        self.environ(**NO_KEYS)
        error = await self.assertFailure(self.start(region="eu-west-1").ready(), AccessDenied)
        self.assertIn("no AWS credentials were found", str(error))

    async def test_expired_keys_that_nothing_renews_are_denied(self):
        self.front.always = refuse("ExpiredToken", status=403)
        self.start(region="eu-west-1", endpoint_url="http://aws.test")
        await self.assertFailure(self.call(), AccessDenied)

    def test_full_options_need_neither_botocore_nor_threads(self):
        script = (
            "import random, sys, threading\n"
            "from twisted.internet.task import Clock\n"
            "from twisted_stream.aws import SqsBroker\n"
            "broker = SqsBroker(region='r', endpoint_url='http://a.test', endpoint=object(),\n"
            f"    **{KEYS})\n"
            "broker.bind(Clock(), random.Random())\n"
            "broker.ready().addCallback(print)\n"
            "print({'botocore', 'twisted.internet.reactor'} & set(sys.modules))\n"
            "print(threading.active_count())\n"
        )
        root = Path(__file__).parents[2]
        output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
        self.assertEqual(output.split(), ["None", "set()", "1"])


class EndpointTests(ChainCase):
    """`ready` makes no connection, so none of these hosts is looked up."""

    async def refusal(self, **options):
        broker = self.start(region="eu-west-1", endpoint=None, **options)
        return str(await self.assertFailure(broker.ready(), ConfigError))

    async def test_host_that_can_never_be_reached_is_fatal(self):
        for host in ("local_stack", "a..test", "-a.test", "*.test", "a" * 64, "999.0.0.1"):
            for scheme in ("http", "https"):
                error = await self.refusal(endpoint_url=f"{scheme}://{host}:4566", **KEYS)
                self.assertIn(f"the host {host!r} (endpoint_url", error)

    async def test_it_is_fatal_with_keys_from_the_environment(self):
        self.assertIn("local_stack", await self.refusal(endpoint_url="https://local_stack:4566"))

    async def test_it_is_fatal_when_the_environment_names_it(self):
        for host in ("local_stack", "999.0.0.1"):
            self.environ(AWS_ENDPOINT_URL_SQS=f"https://{host}:4566")
            self.assertIn("AWS profile", await self.refusal())

    async def test_unusual_hosts_that_can_work_are_taken(self):
        for host in ("[::1]:4566", "[::1]", "127.1", "localhost.", "LocalHost:"):
            broker = self.start(region="r", endpoint=None, endpoint_url=f"https://{host}", **KEYS)
            await broker.ready()
            self.assertIsNone(broker.problem())

    async def test_host_that_is_only_a_header_is_not_judged(self):
        self.start(region="eu-west-1", endpoint_url="http://local_stack", **KEYS)
        self.assertIn("local_stack", (await self.call())["QueueUrl"])

    async def test_unforeseen_failure_to_set_up_tls_ends_the_start(self):
        self.patch(ways, "optionsForClientTLS", lambda *_: 1 / 0)
        broker = self.start(region="eu-west-1", endpoint_url="https://localhost")
        await self.assertFailure(broker.ready(), ZeroDivisionError)


class RenewalTests(ChainCase):
    """The provider is a `credential_process` that prints a file, and notes that it ran."""

    def setUp(self):
        super().setUp()
        self.environ(**NO_KEYS)
        script = f"cd {self.folder}; echo >> runs; while [ -e hang ]; do sleep 0.05; done; cat keys"
        self.config(f"[default]\nregion = eu-west-1\ncredential_process = sh -c '{script}'\n")

    def issue(self, key, lasting=3600):
        expiry = (datetime.now(UTC) + timedelta(seconds=lasting)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": expiry}
        (self.folder / "new").write_text(json.dumps(keys | {"SessionToken": "t"}))
        (self.folder / "new").replace(self.folder / "keys")

    def runs(self):
        runs = self.folder / "runs"
        return len(runs.read_text()) if runs.exists() else 0

    def start(self):
        return super().start(endpoint_url="http://aws.test")

    def reject(self, key, code="ExpiredToken"):
        expired = refuse(code, status=403)
        self.front.always = lambda seen: expired(seen) if seen.access_key == key else None

    async def test_keys_are_renewed_before_they_expire(self):
        self.issue("OLD", lasting=4)
        expiry = reactor.seconds() + 4
        await self.start().ready()
        self.issue("NEW")

        async def uses_new_keys():
            await self.call()
            return self.front.seen[-1].access_key == "NEW"

        await eventually(uses_new_keys, interval=0.1)
        self.assertLess(reactor.seconds(), expiry)

    async def test_calls_rejected_together_share_one_renewal(self):
        self.issue("OLD")
        await self.start().ready()
        self.issue("NEW")
        self.reject("OLD")
        await gatherResults([self.call(attempts=1) for _ in range(20)])
        self.assertEqual(self.runs(), 2)

    async def test_delete_survives_a_provider_that_fails_once(self):
        self.issue("OLD")
        await self.start().ready()
        url = (await self.call())["QueueUrl"]
        sqs = self.broker.client.sqs
        await sqs("SendMessage", {"QueueUrl": url, "MessageBody": "x"}, resource="q")
        (message,) = (await sqs("ReceiveMessage", {"QueueUrl": url}, resource="q"))["Messages"]
        (self.folder / "keys").write_text("not JSON")
        self.reject("OLD", "InvalidClientTokenId")
        results = []
        deletes = self.broker.batcher("DeleteMessageBatch", url, "q")
        deletes.add({"ReceiptHandle": message["ReceiptHandle"]}, results.append)
        await eventually(lambda: self.runs() >= 3)
        self.issue("NEW")
        self.assertEqual(await eventually(lambda: results), [None])

    async def test_provider_that_is_down_at_start_up_is_waited_for(self):
        ready = self.start().ready()
        await eventually(lambda: "NoCredentials" in self.broker.problem())
        self.issue("KEY")
        await ready
        self.assertIsNone(self.broker.problem())

    async def test_hung_provider_blocks_neither_the_reactor_nor_an_exit(self):
        (self.folder / "hang").touch()
        self.addCleanup((self.folder / "hang").unlink)
        self.start()
        error = await self.assertFailure(self.call(timeout=0.2, attempts=1), Unavailable)
        self.assertIn("no credentials in 0.2 s", str(error))
        await eventually(self.runs)
        await self.broker.stopService()
        loaders = [thread for thread in threading.enumerate() if thread.name == "aws-credentials"]
        self.assertEqual({thread.daemon for thread in loaders}, {True})


class TlsTests(ChainCase):
    def serve(self, certified="127.0.0.1"):
        self.authority = Authority(self.folder)
        pem = Path(self.authority.server(certified).pem_file).read_bytes()
        context = PrivateCertificate.loadPEM(pem).options()
        port = reactor.listenSSL(0, self.front.site, context, interface="127.0.0.1")
        self.addCleanup(port.stopListening)
        url = f"https://127.0.0.1:{port.getHost().port}"
        return {"region": "us-east-1", "endpoint_url": url, "endpoint": None, **KEYS}

    async def assert_refused_before_any_request(self):
        error = await self.assertFailure(self.call(attempts=1), Unavailable)
        self.assertRegex(str(error), "certificate verify failed|VerificationError")
        self.assertEqual(self.front.seen, [])

    async def test_private_authority_is_trusted_when_named(self):
        self.start(**self.serve(), ca_file=self.authority.ca_file)
        self.assertIn("https://127.0.0.1", (await self.call())["QueueUrl"])

    async def test_ca_bundle_variable_may_hold_several_authorities(self):
        options = self.serve()
        files = [Authority(self.folder).ca_file, self.authority.ca_file]
        (self.folder / "bundle").write_text("# Comment\n".join(Path(f).read_text() for f in files))
        self.environ(AWS_CA_BUNDLE=str(self.folder / "bundle"))
        for keys in ({}, dict.fromkeys(KEYS)):
            self.start(**options | keys)
            self.assertIn("QueueUrl", await self.call())

    async def test_unknown_authority_is_refused(self):
        self.start(**self.serve())
        await self.assert_refused_before_any_request()

    async def test_certificate_for_another_host_is_refused(self):
        self.start(**self.serve("other.test"), ca_file=self.authority.ca_file)
        await self.assert_refused_before_any_request()

    async def test_missing_ca_file_is_fatal(self):
        ready = self.start(**self.serve(), ca_file=self.folder / "nope.pem").ready()
        self.assertIn("nope.pem", str(await self.assertFailure(ready, ConfigError)))

    async def test_stalled_sockets_are_closed(self):
        self.start(**self.serve(), ca_file=self.authority.ca_file)
        for stall in (say_nothing, stall_mid_body):
            await self.call()
            self.front.always = stall
            await self.assertFailure(self.call(timeout=0.2, attempts=1), Unavailable)
            await eventually(lambda: not self.front.connections)
            self.front.always = None
        self.assertEqual(len(self.front.seen), 4)
