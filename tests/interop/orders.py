"""What the RustStream program in ruststream/ takes and answers."""

from dataclasses import dataclass
from pathlib import Path

from twisted_stream import Cbor, Json, MessagePack, Raw

RECORDED = Path(__file__).with_name("recorded")


@dataclass
class Line:
    sku: str
    quantity: int


@dataclass
class Order:
    id: int
    lines: list[Line]
    note: str | None


ORDER = Order(2**40, [Line("lamp é", 2), Line("pen", 300)], None)
NEXT = Order(ORDER.id + 1, ORDER.lines, None)
BINARY = bytes(range(256))

# By the queue that it reads: the codec, what we send, and what it answers.
FORMATS = {
    "json": (Json(), ORDER, NEXT),
    "cbor": (Cbor(), ORDER, NEXT),
    "msgpack": (MessagePack(arrays=True), ORDER, NEXT),
    "binary": (Raw(), BINARY, BINARY[::-1]),
}
LABELS = {"key": "customer-7", "headers": {"tenant": "acme é"}}
