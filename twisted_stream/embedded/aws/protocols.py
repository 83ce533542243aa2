"""The two wire formats: JSON for SQS; a form in and XML out for SNS."""

import json
from typing import Any, NamedTuple
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from twisted_stream.aws import limits
from twisted_stream.embedded.aws.errors import Refusal
from twisted_stream.embedded.aws.messages import Json

_NAMESPACE = "http://sns.amazonaws.com/doc/2010-03-31/"
_MAX_DEPTH = 10
_JSON_HEADERS = {"content-type": "application/x-amz-json-1.0"}


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class JsonProtocol:
    """Reads one SQS request and writes its reply, in JSON."""

    service = "sqs"

    def __init__(self, target: str) -> None:
        self.operation = target.removeprefix("AmazonSQS.")

    def parse(self, body: bytes) -> Json:
        try:
            parameters = json.loads(body or b"{}")
        except (ValueError, RecursionError):
            parameters = None
        if not isinstance(parameters, dict):
            raise Refusal("SerializationException", "The request's body is not a JSON object.")
        return parameters

    def success(self, result: Json) -> Reply:
        return Reply(200, _JSON_HEADERS, json.dumps(result).encode())

    def failure(self, refusal: Refusal) -> Reply:
        body = {"__type": f"com.amazonaws.sqs#{refusal.code}", "message": refusal.message}
        legacy = {"x-amzn-query-error": f"{refusal.legacy_code};{refusal.blame}"}
        return Reply(refusal.status, _JSON_HEADERS | legacy, json.dumps(body).encode())


class QueryProtocol:
    """Reads one form-encoded request and writes its reply in XML, as SNS does."""

    service = "sns"

    def __init__(self, request_id: str) -> None:
        self.operation = ""  # known once the form is parsed
        self.request_id = request_id

    def parse(self, body: bytes) -> Json:
        tree: Json = {}
        try:
            for key, value in parse_qsl(body.decode(), keep_blank_values=True, errors="strict"):
                *path, leaf = key.split(".", _MAX_DEPTH)
                node = tree
                for step in path:
                    node = node.setdefault(step, {})
                node[leaf] = value
            parameters = {name: _collect(node) for name, node in tree.items()}
        except (ValueError, TypeError, AttributeError, KeyError):
            raise Refusal("MalformedQueryString", "The request's form is malformed.") from None
        self.operation = str(parameters.get("Action", ""))
        if parameters.get("PublishBatchRequestEntries") == "":  # how a form spells an empty list
            parameters["PublishBatchRequestEntries"] = []
        if "TargetArn" in parameters:
            parameters.setdefault("TopicArn", parameters["TargetArn"])
        return parameters

    def success(self, result: Json) -> Reply:
        content = {
            f"{self.operation}Result": result,
            "ResponseMetadata": {"RequestId": self.request_id},
        }
        return _xml_reply(200, f"{self.operation}Response", content)

    def failure(self, refusal: Refusal) -> Reply:
        error = {"Type": refusal.blame, "Code": refusal.code, "Message": refusal.message}
        content = {"Error": error, "RequestId": self.request_id}
        return _xml_reply(refusal.status, "ErrorResponse", content)


def _collect(node: Any) -> Any:
    """Turn the form's numbered ``member`` keys into lists, and its ``entry`` keys into maps."""
    if not isinstance(node, dict):
        return node
    if "member" in node:
        return [_collect(node["member"][index]) for index in sorted(node["member"], key=int)]
    if "entry" in node:
        pairs = [{key.lower(): part for key, part in e.items()} for e in node["entry"].values()]
        return {p["key" if "key" in p else "name"]: _collect(p.get("value", "")) for p in pairs}
    return {name: _collect(child) for name, child in node.items()}


def _xml_reply(status: int, root: str, content: Json) -> Reply:
    document = f'<{root} xmlns="{_NAMESPACE}">{_xml(content)}</{root}>'
    return Reply(status, {"content-type": "text/xml"}, document.encode())


def _xml(value: Any, name: str = "") -> str:
    if isinstance(value, list):
        return "".join(f"<member>{_xml(item)}</member>" for item in value)
    if name == "Attributes":
        return "".join(f"<entry>{_xml({'key': k, 'value': v})}</entry>" for k, v in value.items())
    if isinstance(value, dict):
        return "".join(f"<{k}>{_xml(v, k)}</{k}>" for k, v in value.items() if v is not None)
    if isinstance(value, bool):
        return str(value).lower()
    # XML 1.0 forbids the same characters as SQS, even as references.
    return escape(value if limits.is_allowed_text(value) else ascii(value), {"\r": "&#13;"})
