from datetime import UTC, datetime
from unittest import mock

from botocore.auth import SIGV4_TIMESTAMP, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given, settings
from hypothesis import strategies as st
from twisted.trial.unittest import SynchronousTestCase

from twisted_stream.aws import wire
from twisted_stream.aws.signing import Keys, Signer

secrets = st.text("ABCxyz019/+=", min_size=1, max_size=60)
urls = st.sampled_from(
    [
        "https://sqs.eu-west-1.amazonaws.com",
        "https://SNS.example.test:443/",
        "http://127.0.0.1:4566",
        "http://localhost:8080/behind/a%20proxy/",
        "http://[::1]:443",
    ]
)
requests = st.tuples(
    st.builds(Keys, secrets, secrets, st.none() | secrets),
    st.floats(0, 4e9) | st.sampled_from([0, 86399.9, 86400]),
    st.sampled_from([wire.FORM_HEADERS, wire.json_headers("A"), wire.json_headers("B")]),
    st.binary(),
)


def botocore_authorization(service, region, url, keys, now, headers, body):
    request = AWSRequest("POST", url, {k.decode(): v.decode() for k, v in headers}, body)
    credentials = Credentials(keys.access_key_id, keys.secret_access_key, keys.session_token)
    stamp = datetime.fromtimestamp(int(now), UTC).strftime(SIGV4_TIMESTAMP)
    # Where botocore reads the time differs by release; each formats it with this constant.
    with mock.patch("botocore.auth.SIGV4_TIMESTAMP", stamp):
        SigV4Auth(credentials, service, region).add_auth(request)
    return request.headers["Authorization"].encode()


class SignerTests(SynchronousTestCase):
    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.sampled_from(["sqs", "sns"]), urls, st.lists(requests, max_size=3))
    def test_agrees_with_botocore_as_keys_and_time_change(self, service, url, history):
        signer = Signer(service, "eu-west-1", url)
        for keys, now, headers, body in history:
            for request in [(keys, now + later, headers, body) for later in (0, 0, 1, 86400)]:
                expected = botocore_authorization(service, "eu-west-1", url, *request)
                self.assertEqual(signer.sign(*request)[b"authorization"], (expected,))

    def test_keys_have_no_telling_repr(self):
        self.assertNotIn("hunter", repr(Keys("hunter-id", "hunter-secret", "hunter-token")))
