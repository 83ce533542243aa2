"""The limits of SQS and SNS, and the checks that the client and the embedded account share."""

import re
from collections.abc import Iterable

MAX_SQS_BYTES = 1_048_576  # of one message with its attributes, and of a whole batch
DEFAULT_SNS_BYTES = 262_144  # likewise, until a topic sets MaximumMessageSize
MAX_SNS_BYTES = 1_048_576
MAX_BATCH_ENTRIES = 10
MAX_RECEIVE_MESSAGES = 10
MAX_ATTRIBUTES = 10
MAX_SUBJECT_LENGTH = 99

# Seconds.
MAX_DELAY = 900
MAX_WAIT = 20
DEFAULT_VISIBILITY = 30
MAX_VISIBILITY = 43_200  # also the most that one receive can be extended to, in all
MIN_RETENTION = 60
DEFAULT_RETENTION = 345_600
MAX_RETENTION = 1_209_600
DEDUP_WINDOW = 300
MAX_LAG = 60  # until every read shows a new queue, or a change to its attributes

MAX_RECEIVE_COUNT = 1000  # in a redrive policy
MAX_POLICY_STATEMENTS = 20
MAX_POLICY_BYTES = 8192

_FORBIDDEN_CHARACTER = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_ALLOWED_ASCII = bytes(code for code in range(128) if not _FORBIDDEN_CHARACTER.match(chr(code)))
_ATTRIBUTE_NAME = re.compile(r"(?!(?i:aws|amazon)\.)[\w-]+(?:\.[\w-]+)*", re.ASCII)
_FIFO_ID = re.compile(r"[!-~]{1,128}")
_BATCH_ENTRY_ID = re.compile(r"[\w-]{1,80}", re.ASCII)
_NAME = re.compile(r"[\w-]+(?:\.fifo)?", re.ASCII)


def is_allowed_text(text: str) -> bool:
    """Whether SQS takes every character of this body or attribute value; true of an empty one."""
    if text.isascii():
        # Several times faster than the pattern.
        return not text.encode().translate(None, _ALLOWED_ASCII)
    return _FORBIDDEN_CHARACTER.search(text) is None


def is_attribute_name(name: str) -> bool:
    """Up to 256 of ``A-Za-z0-9_.-``, with no reserved prefix and no outer or double dot."""
    return len(name) <= 256 and _ATTRIBUTE_NAME.fullmatch(name) is not None


def is_fifo_id(value: str) -> bool:
    """A group, deduplication or receive attempt id: 1-128 ASCII letters, digits and punctuation."""
    return _FIFO_ID.fullmatch(value) is not None


def is_batch_entry_id(value: str) -> bool:
    return _BATCH_ENTRY_ID.fullmatch(value) is not None


def is_queue_name(name: str) -> bool:
    """Up to 80 of ``A-Za-z0-9_-``, an optional ``.fifo`` included."""
    return len(name) <= 80 and _NAME.fullmatch(name) is not None


def is_topic_name(name: str) -> bool:
    """Up to 256 of ``A-Za-z0-9_-``, an optional ``.fifo`` included."""
    return len(name) <= 256 and _NAME.fullmatch(name) is not None


def byte_length(value: str | bytes) -> int:
    """The size that AWS counts. A lone surrogate is left for `is_allowed_text` to refuse."""
    if isinstance(value, bytes) or value.isascii():
        return len(value)
    return len(value.encode(errors="surrogatepass"))


def message_size(body: str | bytes, attributes: Iterable[tuple[str, str, str | bytes]] = ()) -> int:
    """A message's size, given its attributes as (name, data type, value), binary not in base64."""
    size = byte_length(body)
    for name, data_type, value in attributes:
        size += byte_length(name) + byte_length(data_type) + byte_length(value)
    return size
