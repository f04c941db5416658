"""Random weights whose rows repeat, so that the fp32 reference needs a few MiB whatever the size of a matrix.

The device gets every row of every expert, through the real loader. The period is a prime, which no tile's size divides,
and each module starts at its own place in it. Every weight is exact in its format, so packing loses nothing.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tonnage.core.options import FloatType
from tonnage.core.sizes import MIB, ceil_div
from tonnage.kernels.interface import HostBytes
from tonnage.kernels.weight_tiles import WeightTile, random_blocks
from tonnage.runner.loader.quantized_module import BlockModule, CodeModule, Floats, QuantizedModule
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import GatedDeltaNet
from tonnage.spec.sublayers.mamba import Mamba2
from tonnage.spec.sublayers.mixers import ShortConv
from tonnage.spec.weights.formats import CodeFormat, Ggml, PlaneName, WeightFormat
from tonnage.spec.weights.tensors import Matrix, ModuleSlice, Vector

_PERIOD, _ROUTER_PERIOD = 251, 1021  # a router's rows do not repeat, or experts would tie
_TILE_BYTES = 4 * MIB
_CODE_SIZES = {"int4": 4, "int8": 64, "fp8": 128, "mxfp4": 2, "nvfp4": 512}  # about the RMS of a random code


class Pattern(NamedTuple):
    """One period of rows."""

    values: Floats  # [row, column]
    planes: dict[PlaneName, NDArray[Any]]  # the codes are in words
    groups: NDArray[np.int32]  # of each column
    floats: HostBytes  # [row, byte] of fp16, in place of the planes where a checkpoint would hold floats


class Rows(NamedTuple):
    """Some rows of a module: row i is gains[i] * pattern.values[places[i]]."""

    pattern: Pattern
    places: NDArray[np.int64]
    gains: Floats


class PatternWeights:
    """The self-test's `TensorSource`. Each matrix keeps its input's RMS."""

    def __init__(self, spec: ModelSpec) -> None:
        self._pattern = functools.cache(_random_pattern)
        self._tables = {table.parts[0].module for table in spec.tables}
        self._modules = {
            part.module: (matrix, part)
            for matrix in spec.matrices
            for index in range(matrix.count)
            for part in matrix.expert(index).parts
        }
        # The middle and the spread of each vector's stored values. Recurrent heads remember for tens of tokens.
        self._vectors = {each.name: (1 - each.offset, 0.25) for each in spec.weights if isinstance(each, Vector)}
        for body in spec.bodies:
            if isinstance(body, GatedDeltaNet | Mamba2 | ShortConv):
                self._vectors[body.conv.name] = (0, 1)
            if isinstance(body, GatedDeltaNet | Mamba2):
                self._vectors[body.a_log.name] = (-4, 1.5)

    def rows(self, matrix: Matrix, part: ModuleSlice, rows: range | NDArray[np.int64]) -> Rows:
        """`rows` count from the start of the module."""
        seed, numbers = zlib.crc32(part.module.encode()), np.asarray(rows)
        quantized, period = matrix.quantized, _ROUTER_PERIOD if matrix.kept_as == "fp32" else _PERIOD
        # Experts differ in their column order; and a token's vector must not also be a row of the next matrix.
        variant = 2 if part.module in self._tables else seed % 2 if quantized and quantized.permuted else 0
        gains = np.ones(len(numbers), np.float32)
        if quantized and (quantized.block_rows != 1 or quantized.number == "nvfp4"):
            blocks = numbers // quantized.block_rows if quantized.block_rows > 1 else 0 * numbers
            gains *= 2.0 ** ((blocks + seed) % 2)
        return Rows(self._pattern(quantized, matrix.module_columns, period, variant), (numbers + seed) % period, gains)

    def dtype(self, name: str) -> FloatType:
        return "fp16"

    def read(self, name: str, offset: int, into: HostBytes) -> None:
        """Of a vector or a bias."""
        middle, spread = self._vectors.get(name, (0, 0.25))
        random = np.random.default_rng([offset, *name.encode()])
        into.view(np.float16)[:] = middle + spread * random.uniform(-1, 1, len(into) // 2)

    def read_rows(
        self, name: str, rows: range, within: range, row_bytes: int, buffer: HostBytes
    ) -> Iterator[tuple[int, HostBytes]]:
        matrix, part = self._modules[name.removesuffix(".weight")]
        pattern, places, _ = self.rows(matrix, part, rows)
        count = max(1, len(buffer) // row_bytes)
        for first in range(0, len(rows), count):
            yield first, pattern.floats[places[first : first + count], within.start : within.stop]

    def quantized(self, matrix: Matrix, part: ModuleSlice) -> QuantizedModule | None:
        if isinstance(matrix.quantized, Ggml):
            return _Blocks(part.module, matrix.quantized, part.module_rows, matrix.module_columns, self, matrix, part)
        if not (isinstance(matrix.quantized, CodeFormat) and matrix.quantized.packing):
            return None
        return _Codes(part.module, matrix.quantized, part.module_rows, matrix.module_columns, self, matrix, part)

    def stamps(self) -> None:
        return None

    def close(self) -> None:
        """It holds no file."""


@dataclass(frozen=True)
class _Blocks(BlockModule):
    source: PatternWeights
    matrix: Matrix
    part: ModuleSlice

    def blocks(self, rows: range, within: range, buffer: HostBytes) -> Iterator[tuple[int, HostBytes]]:
        pattern, places, _ = self.source.rows(self.matrix, self.part, rows)
        count = max(1, _TILE_BYTES // len(within))
        for first in range(0, len(rows), count):
            yield first, pattern.planes["blocks"][places[first : first + count], within.start : within.stop]


@dataclass(frozen=True)
class _Codes(CodeModule):
    source: PatternWeights
    matrix: Matrix
    part: ModuleSlice

    def codes(self, rows: range, words: range, buffer: HostBytes) -> Iterator[WeightTile]:
        return self._tiles("codes", rows, words)

    def scales(self, rows: range, groups: range, buffer: HostBytes) -> Iterator[WeightTile]:
        for plane in self.format.scale_planes:
            yield from self._tiles(plane.name, rows, groups if plane.columns else range(1))

    def group_of_column(self) -> NDArray[np.int32]:
        return self.source.rows(self.matrix, self.part, range(1)).pattern.groups

    def _tiles(self, plane: PlaneName, rows: range, items: range) -> Iterator[WeightTile]:
        pattern, places, gains = self.source.rows(self.matrix, self.part, rows)
        count = max(1, _TILE_BYTES // (4 * len(items)))
        for first in range(0, len(rows), count):
            tile = pattern.planes[plane][places[first : first + count], items.start : items.stop]
            if plane != "zeros" and tile.dtype == np.float32:
                tile *= gains[first : first + count, None]
            yield WeightTile(plane, first, 0, tile)


def _random_pattern(quantized: WeightFormat | None, columns: int, period: int, variant: int) -> Pattern:
    random = np.random.default_rng([columns, variant])
    unit = 2.0 ** -round(math.log2(columns) / 2)
    groups = np.arange(columns, dtype=np.int32) // ((quantized and quantized.group) or columns)
    if isinstance(quantized, Ggml):
        blocks = random_blocks(quantized, random, period, columns, unit)
        return Pattern(quantized.dequantize({"blocks": blocks}), {"blocks": blocks}, groups, np.empty(0, np.uint8))
    if not isinstance(quantized, CodeFormat):
        values = random.integers(-127, 128, (period, columns), np.int8) * np.float32(unit / 64)
        return Pattern(values, {}, groups, values.astype(np.float16).view(np.uint8))
    codes = random.integers(0, 1 << quantized.bits, (period, columns), np.uint8)
    if quantized.number == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    if not quantized.packing:  # with both extremes in each group, the loader's fit finds these codes again
        codes[:, :: quantized.group], codes[:, 1 :: quantized.group] = 0, (1 << quantized.bits) - 1
    planes = _random_scales(quantized, random, (period, ceil_div(columns, quantized.group or columns)), unit)
    groups = random.permutation(groups) if quantized.permuted else groups
    values = quantized.dequantize(planes | {"codes": codes}, groups)
    if not quantized.packing:
        return Pattern(values, {}, groups, values.astype(np.float16).view(np.uint8))
    planes["codes"] = (codes[:, ::2] | codes[:, 1::2] << 4 if quantized.bits == 4 else codes).view(np.uint32)
    return Pattern(values, planes, groups, np.empty(0, np.uint8))


def _random_scales(
    quantized: CodeFormat, random: np.random.Generator, shape: tuple[int, int], unit: float
) -> dict[PlaneName, NDArray[Any]]:
    scale = unit / _CODE_SIZES[quantized.number]
    if quantized.number == "mxfp4":
        return {"scales": 126 + round(math.log2(scale)) + random.integers(0, 2, shape, np.uint8)}
    if quantized.number == "nvfp4":
        row_scales = np.full((shape[0], 1), scale / 2, np.float32)
        return {"scales": random.integers(0x68, 0x7F, shape, np.uint8), "row_scales": row_scales}
    scales = (random.integers(2, 6, shape) * scale / 4).astype(np.float32)
    if quantized.block_rows != 1:  # the rows of a block share their scales, and differ from other blocks by a gain
        scales[:] = scales[0]
    if not quantized.zero_points:
        return {"scales": scales}
    offsets = random.integers(-2, 2, shape) + (0 if quantized.packing else random.integers(0, 4, shape) / 4)
    return {"scales": scales, "zeros": ((1 << quantized.bits - 1) + offsets).astype(np.float32)}
