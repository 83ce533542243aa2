"""AMQP's decimals, which Proton gives as bare bits: IEEE 754, with a binary integer significand."""

from decimal import Decimal
from typing import Any

import proton

FORMATS: dict[type, tuple[int, int, int, int]] = {
    proton.decimal32: (32, 8, 101, 7),
    proton.decimal64: (64, 10, 398, 16),
    proton.decimal128: (128, 14, 6176, 34),
}
"""Its bits, those of its exponent, the exponent's bias, and its digits."""


def read(value: Any) -> Decimal:
    width, exponent_bits, bias, digits = FORMATS[type(value)]
    bits = int.from_bytes(value) if isinstance(value, bytes) else int(value)
    sign, lead = "-" * (bits >> (width - 1)), bits >> (width - 6) & 0b11111
    if lead >= 0b11110:
        return Decimal(f"{sign}Infinity" if lead == 0b11110 else "NaN")
    # After a lead of 11, the exponent comes two bits later and the significand begins with 100.
    is_long = lead >> 3 == 0b11
    stored = width - 1 - exponent_bits - 2 * is_long
    significand = bits & ((1 << stored) - 1) | is_long << (stored + 2)
    exponent = (bits >> stored & ((1 << exponent_bits) - 1)) - bias
    return Decimal(f"{sign}{significand if significand < 10**digits else 0}E{exponent}")
