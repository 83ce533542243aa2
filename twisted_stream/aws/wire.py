"""SQS's JSON protocol, and the query protocol of SNS and STS in the same shapes."""

from collections.abc import Mapping
from functools import cache
from hashlib import md5
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import msgspec

from twisted_stream.aws.errors import AwsError, AwsUnavailable, classify, short_code
from twisted_stream.aws.http import Response
from twisted_stream.aws.limits import MAX_BATCH_ENTRIES

ENTRY_IDS = [str(number) for number in range(MAX_BATCH_ENTRIES)]

RequestHeaders = tuple[tuple[bytes, bytes], ...]

FORM_HEADERS = ((b"content-type", b"application/x-www-form-urlencoded; charset=utf-8"),)
MALFORMED = (ValueError, msgspec.DecodeError, ElementTree.ParseError, RecursionError)
"""What reading a body that is not AWS's can raise."""

_UNRESERVED = bytes(byte for byte in range(128) if len(quote(chr(byte), safe="")) == 1)
_ESCAPES = [(bytes([byte]), b"%%%02X" % byte) for byte in range(256)]
_MOST_PASSES = 32
_VERSIONS = {"sns": "2010-03-31", "sts": "2011-06-15"}
_MAP_FIELDS = {"Attributes": ("key", "value"), "MessageAttributes": ("Name", "Value")}

write_json = msgspec.json.Encoder().encode
read_json = msgspec.json.Decoder(dict[str, Any]).decode


@cache
def json_headers(operation: str) -> RequestHeaders:
    return (
        (b"content-type", b"application/x-amz-json-1.0"),
        (b"x-amz-target", b"AmazonSQS." + operation.encode()),
        (b"x-amzn-query-mode", b"true"),
    )


def write_form(service: str, operation: str, request: Mapping[str, Any]) -> bytes:
    fields = [f"Action={operation}&Version={_VERSIONS[service]}"]
    _flatten("", request, fields)
    return "&".join(fields).encode()


def _quote(value: str) -> str:
    """As ``quote`` does, but with a pass for each distinct byte, not a call for every byte."""
    raw = value.encode()
    unsafe = raw.translate(None, _UNRESERVED)
    if not unsafe:
        return value
    distinct = set(unsafe)
    if len(distinct) > _MOST_PASSES:
        return quote(raw, safe="")
    raw = raw.replace(b"%", b"%25")
    for byte in distinct - {ord("%")}:
        raw = raw.replace(*_ESCAPES[byte])
    return raw.decode()


def _flatten(prefix: str, structure: Mapping[str, Any], fields: list[str]) -> None:
    for name, value in structure.items():
        if isinstance(value, str):
            # The names are all ours and need no quoting, which is most of what urlencode spends.
            fields.append(f"{prefix}{name}={_quote(value)}")
        elif name in _MAP_FIELDS:
            key_field, value_field = _MAP_FIELDS[name]
            for number, (key, item) in enumerate(value.items(), 1):
                entry = {key_field: key, value_field: item}
                _flatten(f"{prefix}{name}.entry.{number}.", entry, fields)
        elif isinstance(value, list):
            for number, member in enumerate(value, 1):
                _flatten(f"{prefix}{name}.member.{number}.", member, fields)
        else:
            _flatten(f"{prefix}{name}.", value, fields)


def read_xml(body: bytes) -> dict[str, Any]:
    """A response's result, as dicts, lists and strings. An empty element is ``""``."""
    root = ElementTree.fromstring(body)
    if not root.tag.endswith("Response"):
        raise ValueError("the XML is not a response of AWS's")
    result = root.find(root.tag.removesuffix("Response") + "Result")
    return {} if result is None else _unfold(result) or {}


def _unfold(element: ElementTree.Element) -> Any:
    children = [(child.tag.rpartition("}")[2], _unfold(child)) for child in element]
    if not children:
        return element.text or ""
    if children[0][0] == "member":
        return [value for _, value in children]
    if children[0][0] == "entry":
        return {entry["key"]: entry.get("value", "") for _, entry in children}
    return dict(children)


def read_request_id(response: Response) -> str | None:
    return response.header(b"x-amzn-requestid")


def md5_of(body: str) -> str:
    return md5(body.encode(), usedforsecurity=False).hexdigest()


def check_digests(response: dict[str, Any], entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Make a passing failure of each sent entry whose body SQS says was another."""
    bodies = {entry["Id"]: entry["MessageBody"] for entry in entries}
    for result in response.get("Successful") or ():
        digest = result.get("MD5OfMessageBody")
        if digest and digest != md5_of(bodies.get(result.get("Id"), "")):
            failure = {"Code": "MalformedResponse", "Message": "wrong MD5", "SenderFault": False}
            response["Failed"] = [*(response.get("Failed") or ()), result | failure]
    return response


def read_error(response: Response, body: bytes) -> tuple[str, str]:
    """The code and the message of a response that is not a success."""
    code = message = ""
    try:
        if body.lstrip().startswith(b"<"):
            root = ElementTree.fromstring(body)
            code, message = root.findtext(".//{*}Code", ""), root.findtext(".//{*}Message", "")
        else:
            fields = read_json(body)
            code = str(fields.get("__type", ""))
            message = str(fields.get("message") or fields.get("Message") or "")
    except MALFORMED:
        pass  # A proxy's page, perhaps: the status is all there is to go by.
    code = short_code(code)
    legacy = short_code((response.header(b"x-amzn-query-error") or "").split(";")[0])
    # Errors that SQS's model lacks have their documented name only in the header.
    if legacy and code in ("", legacy + "Exception"):
        code = legacy
    # After its first line, a complaint about a signature quotes the request, token and all.
    return code or f"HTTP{response.code}", message.strip().partition("\n")[0]


def read_batch_results(
    operation: str, resource: str, response: Mapping[str, Any], count: int
) -> list[AwsError | None]:
    """What became of each entry of a batch call, in the order of ``ENTRY_IDS``."""
    results: dict[str, AwsError | None]
    try:
        results = {entry["Id"]: None for entry in response.get("Successful") or ()}
        for entry in response.get("Failed") or ():
            status = 500 if entry["SenderFault"] in (False, "false") else 400
            code, detail = str(entry["Code"]), str(entry.get("Message") or "")
            results[entry["Id"]] = classify(
                operation, resource, code, detail, status, response.get("RequestId")
            )
    except (KeyError, TypeError):
        results = {}
    detail = "the response does not say what became of this entry"
    return [
        results[name]
        if name in results
        else AwsUnavailable(operation, resource, "MalformedResponse", detail)
        for name in ENTRY_IDS[:count]
    ]
