"""The GPU's layout of ggml's blocks. It has a file's bits in another order, and so takes the same bytes.

In a file, most types' blocks are not aligned for wide loads, and each type scatters a code's bits in its own way. Here
all are alike. A row is cut into units of 32 columns. A unit's codes of B bits fill B words: the words' low halves are
one stream of bits with the even columns' codes, and their high halves another with the odd columns'. So a shift and a
mask give two adjacent codes. A matrix has three planes, each row by row, with its rows padded to a multiple of 32:

1. The first four words of each unit, or the first two if it has fewer.
2. Its other words.
3. Each block's head: the scales and minimums of its parts as a stream of bits, and then its fp16 factors.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tonnage.core.sizes import round_up
from tonnage.kernels.interface import PackedMatrix
from tonnage.kernels.weight_tiles import WeightTile
from tonnage.spec.weights.formats import Ggml
from tonnage.spec.weights.layout import BLOCK

Bits = NDArray[np.int64]  # [field, bit]: where in a file's block each bit of a field is, the lowest first


def pack_blocks(matrix: PackedMatrix, tile: WeightTile, on_device: Callable[[NDArray[Any]], torch.Tensor]) -> None:
    """The device reorders the bits: each of eight passes fetches one bit of every byte."""
    spec, quantized = matrix.spec, matrix.spec.quantized
    assert isinstance(quantized, Ggml)
    block, (sources, shares) = quantized.block, _sources(quantized)
    blocks = on_device(np.asarray(tile.values)).unflatten(1, (-1, block.size_bytes))
    from_bytes, shifts = on_device(sources.T.copy() // 8), on_device((sources.T.copy() % 8).astype(np.uint8))
    reordered = torch.zeros_like(blocks)
    for bit in range(8):
        reordered |= (blocks[..., from_bytes[bit]] >> shifts[bit] & 1) << bit

    shape, first_block = (round_up(spec.outputs, BLOCK), spec.inputs // block.columns), tile.item // block.size_bytes
    planes = matrix.data[0].split([shape[0] * shape[1] * share for share in shares])
    for plane, values in zip(planes, reordered.split(shares, -1), strict=True):
        plane.view(*shape, -1)[tile.row :, first_block:][: blocks.shape[0], : blocks.shape[1]] = values


@functools.cache
def _sources(quantized: Ggml) -> tuple[Bits, list[int]]:
    """[byte, bit] of a reordered block, and how many of those bytes go to each plane."""
    block = quantized.block
    data = np.arange(8 * block.size_bytes).reshape(-1, 8)
    codes, scales = _codes(quantized.number, data), _small_scales(quantized.number, data)
    units, bits = block.columns // 32, codes.shape[1]
    streams = codes.reshape(units, 16, 2, bits).swapaxes(1, 2)  # [unit, half, code, bit]
    words = streams.reshape(units, 2, bits, 16).swapaxes(1, 2)  # [unit, word, half, bit]
    factors = data[block.scale_at : block.scale_at + (4 if block.has_min else 2)]
    planes = *np.split(words, [4 if bits >= 4 else 2], axis=1), np.append(scales, factors)
    shares = [plane.reshape(-1, 8) for plane in planes if plane.size]
    return np.vstack(shares), [len(share) for share in shares]


def _codes(number: str, data: Bits) -> Bits:
    """Each column's unsigned code."""
    match number:
        case "q4_1" | "iq4_nl":
            return _fields(data[-16:], 4, 16)
        case "q5_0" | "q5_1":
            return np.hstack([_fields(data[-16:], 4, 16), _fields(data[-20:-16], 1, 1)])
        case "q2_k":
            return _fields(data[16:80], 2, 32)
        case "q3_k":
            return np.hstack([_fields(data[32:96], 2, 32), _fields(data[:32], 1, 32)])
        case "q4_k":
            return _fields(data[16:], 4, 32)
        case "q5_k":
            return np.hstack([_fields(data[48:], 4, 32), _fields(data[16:48], 1, 32)])
        case "q6_k":
            return np.hstack([_fields(data[:128], 4, 64), _fields(data[128:192], 2, 32)])
        case "iq4_xs":
            return _fields(data[8:], 4, 16)
    raise ValueError(f"no GPU layout for {number}")


def _small_scales(number: str, data: Bits) -> Bits:
    """For each part of 16 or 32 columns, its scale, and then its minimum if it has one."""
    match number:
        case "q2_k":
            return data[:16]
        case "q3_k":
            return np.hstack([_fields(data[96:104], 4, 8), _fields(data[104:108], 2, 4)])
        case "q4_k" | "q5_k":  # the last four parts have their top two bits above those of the first four
            scales, mins, last = data[4:8], data[8:12], data[12:16]
            first_four = np.hstack([scales[:, :6], mins[:, :6]])
            return np.vstack([first_four, np.hstack([last[:, :4], scales[:, 6:], last[:, 4:], mins[:, 6:]])])
        case "q6_k":
            return data[192:208]
        case "iq4_xs":
            return np.hstack([_fields(data[4:8], 4, 1), _fields(data[2:4], 2, 1)])
    return data[:0]


def _fields(data: Bits, bits: int, run: int) -> Bits:
    """ggml's way to pack: in each `run` bytes, the lowest field of every byte comes first, then the next, and so on."""
    return data.reshape(-1, run, 8 // bits, bits).swapaxes(1, 2).reshape(-1, bits)
