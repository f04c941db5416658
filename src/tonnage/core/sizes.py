"""Byte and token counts: how people write them, and how they are shown."""

import re
from fractions import Fraction

from tonnage.core.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?b|i)?|(b))?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read a count. As in vLLM, `32k` is 32,000 and `32K` is 32,768; `4GB` is decimal and `4GiB` binary."""
    match = _QUANTITY.fullmatch(text.strip().replace("_", ""))
    if match is None or (match[2] is None and Fraction(match[1]).denominator != 1):
        raise InputError(f"{text!r} is not a size: write it like 8192, 32k, 32K, 512MiB, 4GiB or 4GB")
    number, prefix, unit = match[1], match[2], match[3]
    if prefix is None:
        return int(Fraction(number))
    binary = "i" in unit.lower() if unit else prefix.isupper()
    scale: int = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    return int(Fraction(number) * scale)


def format_bytes(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    return f"{count / MIB:.1f} MiB" if count >= MIB else f"{count / KIB:.0f} KiB"


def size_flag(count: int) -> str:
    """A flag value of at least `count` bytes."""
    if count < GIB:
        return f"{ceil_div(count, MIB)}MiB"
    return f"{ceil_div(count * 10, GIB) / 10:g}GiB"


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
