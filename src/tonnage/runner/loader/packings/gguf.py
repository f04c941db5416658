"""The packings of a GGUF file, in which a row is a run of blocks, and each block has its own scales and codes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import InputError
from tonnage.core.files.gguf_header import GgufTensor
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import WeightTile
from tonnage.runner.loader.packings.fp4 import LARGEST_E8M0
from tonnage.runner.loader.packings.stored import LARGEST_SCALE
from tonnage.runner.loader.quantized_module import BlockModule, CodeModule, Floats, covering
from tonnage.runner.loader.tensor_files import batches

# `TensorSource.read_rows`, for one tensor.
ReadRows = Callable[[range, range, int, HostBytes], Iterator[tuple[int, HostBytes]]]

_BLOCKS: dict[str, np.dtype[np.void]] = {
    "int8": np.dtype([("scale", "<f2"), ("codes", "V32")]),
    "int4": np.dtype([("scale", "<f2"), ("codes", "V16")]),
    "mxfp4": np.dtype([("scale", "u1"), ("codes", "V16")]),
}


@dataclass(frozen=True)
class GgufBlocks(BlockModule):
    """A module of a type that is kept as the file has it."""

    tensor: GgufTensor
    read_rows: ReadRows

    def blocks(self, rows: range, within: range, buffer: HostBytes) -> Iterator[tuple[int, HostBytes]]:
        return self.read_rows(rows, within, self.tensor.bytes_of(self.columns), buffer)

    def look_up(self, rows: Sequence[int], columns: range, buffer: HostBytes) -> Floats:
        return _look_up(self, rows, columns, buffer)


@dataclass(frozen=True)
class GgufCodes(CodeModule):
    """A module in Q8_0, Q4_0 or MXFP4. A block is a scale and 32 codes, which go to planes of their own."""

    tensor: GgufTensor
    read_rows: ReadRows

    def tiles(self, rows: range, columns: range, buffer: HostBytes) -> Iterator[WeightTile]:
        """Reads the blocks once, for both planes."""
        assert columns.start % self.group_columns == 0, "a rank's share starts inside a block"
        for first, blocks in self._blocks(rows, covering(columns, self.group_columns), buffer):
            yield WeightTile("codes", first, 0, self._words(blocks))
            yield WeightTile("scales", first, 0, self._scales(blocks))

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        block_words = self.group_columns // self.word_codes
        for first, blocks in self._blocks(rows, covering(words, block_words), buffer):
            yield WeightTile("codes", first, 0, self._words(blocks)[:, words.start % block_words :][:, : len(words)])

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for first, blocks in self._blocks(rows, groups, buffer):
            yield WeightTile("scales", first, 0, self._scales(blocks))

    def look_up(self, rows: Sequence[int], columns: range, buffer: HostBytes) -> Floats:
        return _look_up(self, rows, columns, buffer)

    def _blocks(self, rows: range, blocks: range, buffer: HostBytes) -> Iterator[tuple[int, NDArray[np.void]]]:
        """Pieces of [row, block], small enough to be rearranged in the cache."""
        block = _BLOCKS[self.format.number]
        within = range(blocks.start * block.itemsize, blocks.stop * block.itemsize)
        for first, some in batches(rows, len(within)):
            for row, piece in self.read_rows(some, within, self.tensor.bytes_of(self.columns), buffer):
                yield first + row, piece.view(block)

    def _words(self, blocks: NDArray[np.void]) -> NDArray[np.uint32]:
        codes = np.ascontiguousarray(blocks["codes"])
        if self.format.bits == 8:
            return codes.view(np.uint32) ^ np.uint32(0x80808080)  # from signed to unsigned
        # Byte i holds codes i and i + 16. Two neighbouring bytes give one byte of each half of the block.
        pairs, halves = codes.view(np.uint16), np.empty((*blocks.shape, 2), np.uint64)
        for half, nibbles in enumerate((pairs & 0x0F0F, (pairs >> 4) & 0x0F0F)):
            nibbles |= nibbles >> 4
            halves[..., half] = nibbles.astype(np.uint8).view(np.uint64)
        return halves.reshape(len(blocks), -1).view(np.uint32)

    def _scales(self, blocks: NDArray[np.void]) -> NDArray[Any]:
        is_exponent = self.format.number == "mxfp4"
        scales = blocks["scale"].astype(np.uint8 if is_exponent else np.float32)
        if not np.abs(scales).max() <= (LARGEST_E8M0 if is_exponent else LARGEST_SCALE):
            raise InputError(
                f"{self.tensor.path}: {self.tensor.name} holds a scale that is no number, or too large to be a "
                "weight's: download the file again"
            )
        return scales


def _look_up(module: GgufBlocks | GgufCodes, rows: Sequence[int], columns: range, buffer: HostBytes) -> Floats:
    """The rows are dequantized together, as a module of their own: a call takes far longer than one row's work."""

    def read_rows(some: range, within: range, row_bytes: int, buffer: HostBytes) -> Iterator[tuple[int, HostBytes]]:
        gathered = np.empty((len(some), len(within)), np.uint8)
        for place, row in enumerate(rows[some.start : some.stop]):
            _, piece = next(module.read_rows(range(row, row + 1), within, row_bytes, buffer))
            gathered[place] = piece[0]
        yield 0, gathered

    chosen = replace(module, rows=len(rows), read_rows=read_rows)
    return np.concatenate([values for _, values in chosen.floats(range(len(rows)), columns, buffer)])
