"""The codec of S3's notifications, as S3 sends them and as EventBridge does."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import quote_plus, unquote_plus

import msgspec
from zope.interface import implementer

from twisted_stream.codecs.annotations import bare
from twisted_stream.codecs.formats import JSON
from twisted_stream.codecs.interface import ICodec
from twisted_stream.codecs.payload_types import Decoder
from twisted_stream.errors import DecodeError, Ignored
from twisted_stream.message import Message

_TEST = "s3:TestEvent"

# S3's names, by EventBridge's detail-type and then by its reason and deletion-type.
_NAMES = {
    "Object Restore Initiated": "ObjectRestore:Post",
    "Object Restore Completed": "ObjectRestore:Completed",
    "Object Restore Expired": "ObjectRestore:Delete",
    "Object Tags Added": "ObjectTagging:Put",
    "Object Tags Deleted": "ObjectTagging:Delete",
    "Object ACL Updated": "ObjectAcl:Put",
    "Object Storage Class Changed": "LifecycleTransition",
    "Object Access Tier Changed": "IntelligentTiering",
}
_CREATIONS = {"PutObject": "Put", "POST Object": "Post", "CopyObject": "Copy"}


@dataclass(frozen=True)
class S3Record:
    """What happened to one object. ``key`` is not quoted, and ``name`` is as S3 spells it."""

    bucket: str
    key: str
    name: str = "ObjectCreated:Put"
    time: datetime = datetime(1970, 1, 1, tzinfo=UTC)
    region: str = ""
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None


@dataclass(frozen=True)
class S3Event:
    """One notification."""

    records: list[S3Record]


class S3Bucket(msgspec.Struct):
    name: str


class S3Object(msgspec.Struct, omit_defaults=True):
    key: str
    size: int | None = None
    eTag: str | None = None
    versionId: str | None = None
    sequencer: str | None = None


class S3Entity(msgspec.Struct):
    bucket: S3Bucket
    object: S3Object


class S3NotificationRecord(msgspec.Struct):
    eventName: str
    eventTime: datetime
    awsRegion: str
    s3: S3Entity
    eventSource: str = "aws:s3"


class S3Notification(msgspec.Struct):
    """What S3 sends to a queue or a topic. Its keys are form-encoded."""

    Records: list[S3NotificationRecord]


class S3BridgedObject(msgspec.Struct, rename="kebab"):
    key: str
    size: int | None = None
    etag: str | None = None
    version_id: str | None = None
    sequencer: str | None = None


class S3BridgedDetail(msgspec.Struct, rename="kebab"):
    bucket: S3Bucket
    object: S3BridgedObject
    reason: str = ""
    deletion_type: str = ""


class S3BridgedEvent(msgspec.Struct, rename="kebab"):
    """What EventBridge sends for S3."""

    source: Literal["aws.s3"]
    detail_type: str
    time: datetime
    region: str
    detail: S3BridgedDetail


class _Signs(msgspec.Struct):
    """What tells the forms apart."""

    Records: msgspec.Raw = msgspec.Raw()
    source: Any = None
    Event: Any = None


_read_signs = msgspec.json.Decoder(_Signs).decode
_read_direct = msgspec.json.Decoder(S3Notification).decode
_read_bridged = msgspec.json.Decoder(S3BridgedEvent).decode


@implementer(ICodec)
class S3Events:
    """Gives an ``S3Event``, from S3 directly, through SNS or through EventBridge.

    It writes an ``S3Event`` as S3 would, and any other payload, such as a reply, as JSON.
    """

    content_type = JSON.content_type

    def encode(self, payload: Any) -> bytes:
        if isinstance(payload, S3Event):
            return msgspec.json.encode(S3Notification(list(map(_written, payload.records))))
        return JSON.encode(payload)

    def decoder(self, payload_type: Any) -> Decoder:
        if bare(payload_type) not in (S3Event, Any):
            raise TypeError("it gives an S3Event")
        return _read

    def open(self, message: Message) -> Message:
        if _TEST.encode() in message.body and _read_signs(message.body).Event == _TEST:
            raise Ignored(_TEST)
        return message


def _read(body: bytes) -> S3Event:
    signs = _read_signs(body)
    if signs.Records:
        return S3Event(list(map(_from_s3, _read_direct(body).Records)))
    if signs.source == "aws.s3":
        return S3Event([_from_bridge(_read_bridged(body))])
    raise DecodeError('it is no S3 event: it has neither Records nor the source "aws.s3"')


def _from_s3(record: S3NotificationRecord) -> S3Record:
    key, *details = msgspec.structs.astuple(record.s3.object)
    key = unquote_plus(key, errors="strict")
    bucket = record.s3.bucket.name
    return S3Record(bucket, key, record.eventName, record.eventTime, record.awsRegion, *details)


def _from_bridge(event: S3BridgedEvent) -> S3Record:
    key, *details = msgspec.structs.astuple(event.detail.object)
    bucket = event.detail.bucket.name
    return S3Record(bucket, key, _name_of(event), event.time, event.region, *details)


def _name_of(event: S3BridgedEvent) -> str:
    reason = event.detail.reason
    if event.detail_type == "Object Created":
        return f"ObjectCreated:{_CREATIONS.get(reason, reason)}"
    if event.detail_type == "Object Deleted":
        family = "LifecycleExpiration" if reason == "Lifecycle Expiration" else "ObjectRemoved"
        is_marker = event.detail.deletion_type == "Delete Marker Created"
        return f"{family}:{'DeleteMarkerCreated' if is_marker else 'Delete'}"
    return _NAMES.get(event.detail_type, event.detail_type)


def _written(record: S3Record) -> S3NotificationRecord:
    key = quote_plus(record.key, safe="/")
    stored = S3Object(key, record.size, record.etag, record.version_id, record.sequencer)
    entity = S3Entity(S3Bucket(record.bucket), stored)
    return S3NotificationRecord(record.name, record.time, record.region, entity)
