"""A quantized module of a checkpoint, seen the same way whatever its packing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tonnage.core.sizes import ceil_div
from tonnage.kernels.interface import AWQ_PLACES, AwqCodes, Codes, HostBytes
from tonnage.runner.loader.tensor_files import batches
from tonnage.spec.weights import Quantized

Words = NDArray[np.uint32]
Floats = NDArray[np.float32]
# Rectangles of [row, word] and of [row, group], each after its first row and column within what was asked for.
CodeTile = tuple[int, int, Codes]
ScaleTile = tuple[int, int, Floats, Floats | None]  # scales, and zero points if the format has them


@dataclass(frozen=True)
class QuantizedModule(ABC):
    """A quantized linear layer, read in tiles of codes and of scales.

    A tile may lie in the buffer that was passed, and then lasts until the next one is read.
    """

    name: str
    format: Quantized
    rows: int
    columns: int

    @abstractmethod
    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[CodeTile]:
        """Integers are unsigned."""

    @abstractmethod
    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[ScaleTile]: ...

    def group_of_column(self) -> NDArray[np.int32]:
        return np.arange(self.columns, dtype=np.int32) // self.group_columns

    @property
    def word_codes(self) -> int:
        return 32 // self.format.bits

    @property
    def group_columns(self) -> int:
        return self.format.group or self.columns

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_columns)

    @property
    def middle(self) -> int:
        return 1 << (self.format.bits - 1)

    def floats(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[tuple[int, Floats]]:
        """The weights that the codes stand for, a few rows at a time, with the index of the first."""
        groups = self.group_of_column()[columns.start : columns.stop]
        words = covering(columns, self.word_codes)
        for first, some in batches(rows, 4 * len(columns)):
            codes = np.empty((len(some), len(words) * self.word_codes), np.uint8)
            for row, word, tile in self.codes(some, words, buffer):
                _put(codes, row, word * self.word_codes, _unpack_tile(tile, self.format.bits))
            scales = np.empty((len(some), self.groups), np.float32)
            zeros = np.full_like(scales, 0 if self.format.number == "fp8" else self.middle)
            for row, group, some_scales, some_zeros in self.scales(some, range(self.groups), buffer):
                _put(scales, row, group, some_scales)
                if some_zeros is not None:
                    _put(zeros, row, group, some_zeros)
            codes = codes[:, columns.start % self.word_codes :][:, : len(columns)]
            values = _FP8_VALUES[codes] if self.format.number == "fp8" else codes
            yield first, (values - zeros.take(groups, 1)) * scales.take(groups, 1)


def unpack(words: Words, bits: int) -> NDArray[np.uint8]:
    """[row, word] to [row, code]"""
    data = words.view(np.uint8)
    return data if bits == 8 else np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)


def unpack_awq(octets: Words) -> NDArray[np.uint8]:
    return unpack(octets, 4).reshape(len(octets), -1, 8).take(AWQ_PLACES, 2).reshape(len(octets), -1)


def _unpack_tile(tile: Codes, bits: int) -> NDArray[np.uint8]:
    if isinstance(tile, AwqCodes):
        return unpack_awq(tile.octets).T[tile.skipped :][: tile.rows]
    return unpack(np.ascontiguousarray(tile), bits)


def covering(items: range, size: int) -> range:
    """The runs of `size` items that hold these."""
    return range(items.start // size, ceil_div(items.stop, size))


def _put(target: NDArray[np.uint8] | Floats, row: int, column: int, tile: NDArray[np.uint8] | Floats) -> None:
    target[row : row + tile.shape[0], column : column + tile.shape[1]] = tile


def _fp8_values() -> Floats:
    """By code: a sign, four bits of exponent and three of mantissa. The last code of each sign is not a number."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    sizes = np.append(np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10), np.nan)
    return np.array([*sizes, *-sizes], np.float32)


_FP8_VALUES = _fp8_values()
