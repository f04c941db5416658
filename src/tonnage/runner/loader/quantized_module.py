"""A quantized module of a checkpoint, seen the same way whatever its packing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tonnage.core.sizes import ceil_div
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import WeightTile, unpack_codes
from tonnage.runner.loader.tensor_files import batches
from tonnage.spec.weights.formats import CodeFormat, Ggml, PlaneName, WeightFormat

Words = NDArray[np.uint32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class QuantizedModule(ABC):
    """A quantized linear layer, read in tiles of its format's planes.

    A tile's place counts from the first row and item that were asked for. It may lie in the buffer that was passed,
    and then lasts until the next one is read.
    """

    name: str
    format: WeightFormat
    rows: int
    columns: int

    @abstractmethod
    def tiles(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[WeightTile]:
        """Of all the planes. The columns start at a multiple of the format's `column_unit`."""

    @abstractmethod
    def floats(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[tuple[int, Floats]]:
        """The weights that the planes stand for, a few rows at a time, with the index of the first."""

    def look_up(self, rows: Sequence[int], columns: range, buffer: HostBytes) -> Floats:
        """The weights of these rows of a table, which may be in any order."""
        return np.concatenate([each for row in rows for _, each in self.floats(range(row, row + 1), columns, buffer)])

    def group_of_column(self) -> NDArray[np.int32]:
        return np.arange(self.columns, dtype=np.int32) // self.group_columns

    @property
    def group_columns(self) -> int:
        return self.format.group or self.columns


@dataclass(frozen=True)
class BlockModule(QuantizedModule):
    """A module in a `Ggml` format."""

    format: Ggml

    @abstractmethod
    def blocks(self, rows: range, within: range, buffer: HostBytes) -> Iterator[tuple[int, HostBytes]]:
        """The bytes `within` each of these rows, which are whole blocks, in pieces of [row, byte].

        Each comes with the index of its first row among `rows`.
        """

    def tiles(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[WeightTile]:
        assert columns.start % self.group_columns == 0, "a rank's share starts inside a block"
        for first, piece in self.blocks(rows, self._bytes_of(columns), buffer):
            yield WeightTile("blocks", first, 0, piece)

    def floats(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[tuple[int, Floats]]:
        skipped = columns.start % self.group_columns
        for first, some in batches(rows, 4 * len(columns)):
            for row, piece in self.blocks(some, self._bytes_of(columns), buffer):
                values = self.format.dequantize({"blocks": piece})
                yield first + row, np.ascontiguousarray(values[:, skipped : skipped + len(columns)])

    def _bytes_of(self, columns: range) -> range:
        blocks, size = covering(columns, self.group_columns), self.format.block.size_bytes
        return range(blocks.start * size, blocks.stop * size)


@dataclass(frozen=True)
class CodeModule(QuantizedModule):
    """A module in a `CodeFormat`."""

    format: CodeFormat

    @abstractmethod
    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        """Integers are unsigned."""

    @abstractmethod
    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        """The tiles of all the other planes."""

    def tiles(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[WeightTile]:
        assert columns.start % self.word_codes == 0, "a rank's share starts inside a word"
        yield from self.codes(rows, covering(columns, self.word_codes), buffer)
        yield from self.scales(rows, covering(columns, self.group_columns), buffer)

    @property
    def word_codes(self) -> int:
        return self.format.word_codes

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_columns)

    @property
    def middle(self) -> int:
        return 1 << (self.format.bits - 1)

    def floats(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[tuple[int, Floats]]:
        groups = self.group_of_column()[columns.start : columns.stop]
        words = covering(columns, self.word_codes)
        for first, some in batches(rows, 4 * len(columns)):
            codes = np.empty((len(some), len(words) * self.word_codes), np.uint8)
            for tile in self.codes(some, words, buffer):
                _put(codes, tile.row, tile.item * self.word_codes, unpack_codes(tile.values, self.format.bits))
            planes: dict[PlaneName, NDArray[Any]] = {
                plane.name: np.empty(
                    (len(some), self.groups if plane.columns else 1), np.uint8 if plane.dtype == "uint8" else np.float32
                )
                for plane in self.format.scale_planes
            }
            for tile in self.scales(some, range(self.groups), buffer):
                _put(planes[tile.plane], tile.row, tile.item, np.asarray(tile.values))
            planes["codes"] = codes[:, columns.start % self.word_codes :][:, : len(columns)]
            yield first, self.format.dequantize(planes, groups)


def covering(items: range, size: int) -> range:
    """The runs of `size` items that hold these."""
    return range(items.start // size, ceil_div(items.stop, size))


def _put(target: NDArray[Any], row: int, column: int, tile: NDArray[Any]) -> None:
    target[row : row + tile.shape[0], column : column + tile.shape[1]] = tile
