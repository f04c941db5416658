"""The pieces in which a back end is handed a quantized matrix."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.spec.formats import PlaneName


class CodesByColumn(NamedTuple):
    """4-bit codes with eight rows in a word. A back end transposes them as it packs, several times as fast as NumPy."""

    octets: NDArray[np.uint32]  # [column, eight rows], for a multiple of eight columns
    places: tuple[int, ...]  # which nibble of a word holds each of its rows
    skipped: int  # rows at the start of the first octet that are not wanted
    rows: int


class WeightTile(NamedTuple):
    """A rectangle of one of a format's planes, from a row and an item on."""

    plane: PlaneName
    row: int
    item: int
    values: NDArray[Any] | CodesByColumn  # [row, item], with any strides; fp32 where the plane is fp16


def unpack_codes(words: NDArray[np.uint32] | CodesByColumn, bits: int) -> NDArray[np.uint8]:
    """[row, code]"""
    if isinstance(words, CodesByColumn):
        by_column = unpack_codes(words.octets, 4).reshape(len(words.octets), -1, 8).take(words.places, 2)
        return by_column.reshape(len(by_column), -1).T[words.skipped :][: words.rows]
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)
