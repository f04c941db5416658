"""The pieces in which a back end is handed a quantized matrix."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.spec.weights.formats import Ggml, GgmlNumber, PlaneName

# For a block of random bytes: the ratio of its second factor to its scale that centres its weights on zero, and then
# their RMS at a scale of 1.
_RANDOM_BLOCKS: dict[GgmlNumber, tuple[float, float]] = {
    "q4_1": (-7.5, 4.6), "q5_0": (0, 9.2), "q5_1": (-15.5, 9.2), "q2_k": (1.5, 14), "q3_k": (0, 43),
    "q4_k": (7.5, 258), "q5_k": (15.5, 527), "q6_k": (0, 1366), "iq4_nl": (0, 68), "iq4_xs": (0, 1255),
}  # fmt: skip


class CodesByColumn(NamedTuple):
    """4-bit codes with eight rows in a word. A back end transposes them as it packs, several times as fast as NumPy."""

    octets: NDArray[np.uint32]  # [column, eight rows], for a multiple of eight columns
    places: tuple[int, ...]  # which nibble of a word holds each of its rows
    skipped: int  # rows at the start of the first octet that are not wanted
    rows: int


class WeightTile(NamedTuple):
    """A rectangle of one of a format's planes, from a row and an item on. One of "blocks" has whole blocks."""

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


def random_blocks(
    quantized: Ggml, random: np.random.Generator, rows: int, columns: int, rms: float
) -> NDArray[np.uint8]:
    """[row, byte] of valid blocks, whose weights have about this RMS. All but their fp16 factors is random bits."""
    block, (min_ratio, unit_rms) = quantized.block, _RANDOM_BLOCKS[quantized.number]
    blocks = random.integers(0, 256, (rows, columns // block.columns, block.size_bytes), np.uint8)
    factors = blocks.view(np.float16)[..., block.scale_at // 2 :]
    scales = random.uniform(0.5, 1.5, blocks.shape[:2]) * rms / unit_rms
    factors[..., 0] = scales if block.has_min else scales * random.choice([-1, 1], scales.shape)
    if block.has_min:
        factors[..., 1] = scales * min_ratio * random.uniform(0.9, 1.1, scales.shape)
    return blocks.reshape(rows, -1)
