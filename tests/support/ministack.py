"""ministack, an SQS and SNS emulator, on loopback. `ministack()` gives this process's shared one.

It verifies signatures, IAM policies and queue policies. Every method blocks.
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import boto3
from botocore.config import Config

from tests.support import servers
from tests.support.servers import LOOPBACK, Process, free_port

# It pins botocore, so it gets a virtual environment of its own.
_VENV = servers.TOOLS / "ministack"
_PYTHON = _VENV / "bin" / "python"


def install():
    servers.install(
        _VENV,
        [Path(sys.executable).resolve(), "-m", "venv", _VENV],
        [_PYTHON, "-m", "pip", "install", "--quiet", "ministack==1.5.33"],
    )


@dataclass(frozen=True)
class User:
    name: str
    access_key: str
    secret_key: str = field(repr=False)


# Its signatures go unchecked, so it only ever creates the other users.
_ROOT = User("root", "test", "test")


class Ministack(servers.Server):
    """An empty account. Call `start()` and `close()`, or use `with`.

    `access_key` and `secret_key` are those of `admin`, an IAM user who may do anything.
    """

    region = "us-east-1"
    account_id = "000000000000"

    def __init__(self):
        install()
        self.host, self.port = LOOPBACK, free_port()
        self.endpoint_url = f"http://{self.host}:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="ministack-"))
        self.log_file = self.folder / "ministack.log"
        self._server = None
        self._session = boto3.Session(region_name=self.region)
        self._clients = {}

    @property
    def pid(self):
        return self._server.pid

    def start(self):
        """Return once the account answers. Does nothing if it is running."""
        if self._server and self._server.running:
            return
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "BIND_HOST": self.host,
            "GATEWAY_PORT": str(self.port),
            "SERVICES": "sqs,sns,iam,sts,s3,events",
            "SFTP_ENABLED": "0",
            "IOT_MTLS_ENABLED": "0",
            "AUTH": "true",
            "LOG_LEVEL": "WARNING",
            "AWS_EC2_METADATA_DISABLED": "true",
            # Given a Docker daemon, it removes the containers of every other ministack.
            "DOCKER_HOST": f"unix://{self.folder}/no-docker.sock",
        }
        self._server = Process([_VENV / "bin" / "ministack"], env=env, log=self.log_file)
        self._server.wait_for_ports(self.port)
        self.admin = self.user(["*"])
        self.access_key, self.secret_key = self.admin.access_key, self.admin.secret_key

    def close(self):
        for client in self._clients.values():
            client.close()
        if self._server:
            self._server.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def client(self, service, user=None):
        """A boto3 client for "sqs", "sns", "s3", "iam" or "sts", as `user` or else as `admin`."""
        user = user or self.admin
        if (service, user) not in self._clients:
            self._clients[service, user] = self._session.client(
                service,
                endpoint_url=self.endpoint_url,
                aws_access_key_id=user.access_key,
                aws_secret_access_key=user.secret_key,
                config=Config(retries={"total_max_attempts": 1}, proxies={}),
            )
        return self._clients[service, user]

    def user(self, actions, resource="*"):
        """A new IAM user who is allowed only `actions`, such as "sqs:SendMessage"."""
        iam, name = self.client("iam", _ROOT), f"user-{uuid4().hex[:12]}"
        statement = {"Effect": "Allow", "Action": list(actions), "Resource": resource}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        iam.create_user(UserName=name)
        iam.put_user_policy(UserName=name, PolicyName="allowed", PolicyDocument=policy)
        key = iam.create_access_key(UserName=name)["AccessKey"]
        return User(name, key["AccessKeyId"], key["SecretAccessKey"])

    def environ(self, user=None):
        """The variables that point an AWS client at this account."""
        user = user or self.admin
        return {
            "AWS_ACCESS_KEY_ID": user.access_key,
            "AWS_SECRET_ACCESS_KEY": user.secret_key,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ENDPOINT_URL": self.endpoint_url,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@servers.shared
def ministack():
    """The running account of this process. Skips the calling test where there can be none."""
    return Ministack()
