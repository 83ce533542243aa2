"""How each contender is installed and started. Its module here is the worker's program."""

import json
import sys
from pathlib import Path

import msgspec

from benchmarks.cases import OURS
from benchmarks.job import BUCKET

TITLES = {
    OURS: "twisted_stream",
    "container": "Proton's Container",
    "aiobotocore": "aiobotocore loops",
    "extended": "AWS's extended client",
    "repid": "Repid",
    "faststream": "FastStream",
    "taskiq": "taskiq",
    "pika": "pika",
    "boto3": "boto3",
    "txoutbox": "txoutbox",
}

_HERE = Path(__file__).resolve().parent
_PEERS = _HERE.parents[1] / ".tools" / "peers"


def install_peers():
    from tests.support.servers import install

    pins = (_HERE.parent / "peers.txt").read_text().split()
    pip = [_PEERS / "bin" / "python", "-m", "pip", "install", "--quiet", *pins]
    # The base interpreter, so that every environment of a checkout shares one installation.
    install(_PEERS, [Path(sys.executable).resolve(), "-m", "venv", _PEERS], pip)


def command(name, job):
    if name != OURS:
        return [_PEERS / "bin" / "python", "-m", f"{__name__}.{name}"]
    if job.role == "test":
        return [sys.executable, "-m", f"{__name__}.ours"]
    if job.blocking:
        return [sys.executable, "-m", f"{__name__}.ours_blocking", _write_config(job, None)]
    twistd = [sys.executable, "-c", "from twisted.scripts.twistd import run; run()"]
    options = ["-n", "--pidfile=", *["--reactor=asyncio"] * job.asyncio]
    config = _write_config(job, "ours_sql:app" if job.database else "ours:app")
    return [*twistd, *options, "ruststream", "--config", config]


def redrive_command(job):
    program = [sys.executable, "-c", "from twisted_stream.ops.cli import main; exit(main())"]
    config = _write_config(job, "ours_redrive:app")
    return [*program, "redrive", "--config", config, job.sources[0], "--to", job.target]


def body(name, job):
    """The body of a message for this contender."""
    if name != "taskiq":
        return job.body
    # taskiq reads only its own envelope.
    task = {"task_id": "1", "task_name": "handle", "labels": {}, "args": [job.order], "kwargs": {}}
    return msgspec.json.encode(task)


def _write_config(job, app):
    broker = {"kind": job.broker, "url" if job.broker == "amqp" else "endpoint_url": job.url}
    if job.ca_file:
        broker["ca_file"] = job.ca_file
    if job.s3:
        broker["payload_bucket"] = BUCKET
    lines = [f'app = "{__name__}.{app}"' if app else "", "[brokers.main]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in broker.items()]
    if job.database:
        lines += ["[database]", f"url = {json.dumps(job.database)}"]
    if job.tracing:
        lines += ["[tracing]", "enabled = true"]
    if job.metrics:
        lines += ["[http]", 'listen = "tcp:0:interface=127.0.0.1"']
    path = Path(job.control).with_suffix(".toml")
    path.write_text("\n".join(lines))
    return str(path)
