"""Why a body is undecodable, in words that never quote it: they reach logs and dead letters."""

import json
import sys
from collections.abc import Container
from typing import Any

import msgspec
from twisted.python.reflect import safe_str

from twisted_stream.errors import DecodeError

_JAVA_STREAM = b"\xac\xed\x00\x05"

# How msgspec's messages begin when they go on to quote the body.
_QUOTING = {
    "Invalid enum value ": "Not one of the allowed values",
    "Invalid value ": "Not one of the allowed values",
    "Object contains unknown field ": "Object contains an unknown field",
}

# The values in pydantic's messages that come from the model, or only count.
_HARMLESS = {
    *("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places", "whole_digits"),
    *("min_length", "max_length", "actual_length", "field_type", "pattern", "discriminator"),
    *("expected", "expected_schemes", "expected_version", "class", "class_name"),
}
_PARSERS = ("json_invalid", "date", "time")
_INSTEAD = {
    "union_tag_invalid": "The tag is not one of the allowed values",
    "value_error": "A validator refused the value",
    "assertion_error": "A validator refused the value",
}


def decode_error(error: Exception) -> DecodeError:
    """The error to report for whatever a decoder raised."""
    pydantic = sys.modules.get("pydantic")
    if pydantic is not None and isinstance(error, pydantic.ValidationError):
        return DecodeError(pydantic_reason(error))
    if isinstance(error, RecursionError):
        return DecodeError("the body is nested too deeply")
    if isinstance(error, UnicodeDecodeError):
        return DecodeError(java_reason(error.object) or _not_utf_8(error))
    text = safe_str(error)
    if isinstance(error, msgspec.ValidationError):
        for start, instead in _QUOTING.items():
            if text.startswith(start):
                _, at, path = text.rpartition(" - at `$")
                text = instead + (at + path if at and path.endswith("`") else "")
    return DecodeError(text[:300] or type(error).__name__)


def pydantic_reason(error: Any, names: Container[str] | None = None) -> str:
    """A step of the path that is not among ``names`` is a key of the body, and is hidden."""
    first = error.errors(include_input=False)[0]
    kind = first["type"]
    # Only pydantic's own errors have a URL.
    harmless = "url" in first and (
        first.get("ctx", {}).keys() <= _HARMLESS or kind.startswith(_PARSERS)
    )
    cause = first["msg"] if harmless else _INSTEAD.get(kind, "Invalid value")
    path = "".join(
        f".{step}" if names is None or isinstance(step, int) or step in names else "[...]"
        for step in first["loc"]
    )
    return f"{cause} ({kind}) - at `${path}`"


def java_reason(body: bytes) -> str | None:
    if not body.startswith(_JAVA_STREAM):
        return None
    return (
        "the body is a serialised Java object, as in a JMS ObjectMessage; "
        "have the producer send a TextMessage or a BytesMessage"
    )


def charset_reason(body: bytes) -> str | None:
    """Why a body that was meant to be JSON is not even UTF-8 text, if it is not."""
    charset = json.detect_encoding(body)
    try:
        if charset.startswith("utf-8") or body.decode(charset).lstrip()[:1] not in ("{", "["):
            body.decode()
            return None
    except UnicodeDecodeError as error:
        return _not_utf_8(error)
    return f"the body is {charset[:6].upper()} text; have the producer send UTF-8"


def _not_utf_8(error: UnicodeDecodeError) -> str:
    return (
        f"the body is not UTF-8 (byte {error.start}): it is binary, or text in another charset "
        "such as Latin-1; have the producer send UTF-8"
    )
