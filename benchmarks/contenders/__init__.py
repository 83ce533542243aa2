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
    "mq_bridge": "mq-bridge",
    "fanferro": "fanferro",
    "pika": "pika",
    "boto3": "boto3",
    "txoutbox": "txoutbox",
}

_HERE = Path(__file__).resolve().parent
_TOOLS = (_HERE.parents[1] / ".tools").resolve()


def install_peers(names):
    from tests.support.servers import conda, install

    for home in sorted(set(map(_home, names))):
        pins = (_HERE.parent / f"{home.name}.txt").read_text().split()
        pip = [home / "bin" / "python", "-m", "pip", "install", "--quiet", *pins]
        # The base interpreter, so that every environment of a checkout shares one installation.
        venv = [Path(sys.executable).resolve(), "-m", "venv", home]
        install(home, venv if home.name == "peers" else conda(home, "python=3.13", "pip"), pip)


def _home(name):
    """fanferro needs a newer Python than we do, so it has an interpreter of its own."""
    return _TOOLS / ("peers-fanferro" if name == "fanferro" else "peers")


def command(name, job):
    if name != OURS:
        return [_home(name) / "bin" / "python", "-m", f"{__name__}.{name}"]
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
