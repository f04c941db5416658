"""The specs of weights: where each lies in a checkpoint, and in what format it is kept."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tonnage.core.options import FloatType
from tonnage.spec.weights.formats import WeightFormat

FLOAT_BYTES: dict[FloatType, int] = {"bf16": 2, "fp16": 2, "fp32": 4}


@dataclass(frozen=True)
class ModuleSlice:
    """Rows `start` to `start + rows` of a checkpoint module: of its weight, and perhaps its bias.

    In a grouped matrix, expert i takes the module with `{}` replaced by i, from row `start + i * stride`.
    """

    module: str
    rows: int
    start: int = 0
    of_rows: int | None = None  # the module's, where the part is not all of it
    stride: int = 0
    quantized: WeightFormat | None = None
    fp32: bool = False  # unless it is quantized, it is kept in fp32, as the model's dtype would round it

    @property
    def module_rows(self) -> int:
        return self.of_rows or self.rows


def split_module(module: str, *rows: int) -> tuple[ModuleSlice, ...]:
    """The parts of a module that holds several projections, one after another."""
    starts = itertools.accumulate(rows, initial=0)
    return tuple(ModuleSlice(module, count, start, sum(rows)) for count, start in zip(rows, starts, strict=False))


def _format_and_order(part: ModuleSlice) -> tuple[WeightFormat | None, bool, str | None]:
    """With act-order, each module has its own order of columns."""
    if not part.quantized:
        return None, part.fp32, None
    return part.quantized, False, part.module if part.quantized.permuted else None


@dataclass(frozen=True)
class Matrix:
    """The weights of y = W x + b. Its parts are stacked, so that one GEMM serves several projections."""

    parts: tuple[ModuleSlice, ...]
    columns: int
    bias: bool = False
    gated: bool = False  # it has two parts, and the first gates the second
    count: int = 1  # more makes it grouped: like matrices, one for each expert, head or LoRA slot
    transposed: bool = False  # the GEMM is with the transpose of the checkpoint's rows
    # `floats` is unpacked even from a quantized checkpoint; `fp32` is also never rounded to the model's dtype.
    kept_as: Literal["stored", "floats", "fp32"] = "stored"
    first_column: int = 0
    of_columns: int | None = None  # the modules', where the matrix is a rank's shard of them

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def module_columns(self) -> int:
        return self.of_columns or self.columns

    @property
    def inputs(self) -> int:
        return self.rows if self.transposed else self.columns

    @property
    def outputs(self) -> int:
        return self.columns if self.transposed else self.rows

    @property
    def parameters(self) -> int:
        return self.count * self.rows * (self.columns + self.bias)

    @property
    def quantized(self) -> WeightFormat | None:
        """In memory. It is the same for all the parts of a piece."""
        return self.parts[0].quantized if self.kept_as == "stored" else None

    @cached_property
    def pieces(self) -> tuple["Matrix", ...]:
        """What is stored and multiplied: itself, or each run of its parts that share a format and a column order."""
        runs = [tuple(parts) for _, parts in itertools.groupby(self.parts, _format_and_order)]
        return (self,) if len(runs) == 1 else tuple(replace(self, parts=parts, gated=False) for parts in runs)

    def expert(self, index: int) -> "Matrix":
        parts = (replace(p, module=p.module.format(index), start=p.start + index * p.stride) for p in self.parts)
        return replace(self, parts=tuple(parts), count=1)


@dataclass(frozen=True)
class Vector:
    """A small weight that is kept as flat fp32: `offset` plus `factor` times the checkpoint's tensor of this name.

    With `of_shape`, it is only these `rows` of a tensor of that shape, and lies column by column.
    """

    name: str
    size: int
    offset: float = 0.0
    factor: float = 1.0
    stored: bool = True  # or else there is no such tensor, and all its values are `offset`
    of_shape: tuple[int, ...] | None = None
    rows: tuple[range, ...] = ()
    # Numbers the copies of a tensor that layers share. Each holds its own, as it may be streamed or in another stage.
    copy: int | None = None

    @property
    def parameters(self) -> int:
        if self.copy is not None:
            return math.prod(self.stored_shape) if self.copy == 0 else 0
        return self.size if self.stored else 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.of_shape or (self.size,)


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, scaled by `offset + factor * module.weight`; if `centered`, a LayerNorm with `module.bias`."""

    module: str
    size: int
    eps: float
    offset: float = 0.0
    centered: bool = False
    factor: float = 1.0
    weight: str | None = "weight"  # what the module calls it; with none, the norm scales by 1
    stores_bias: bool = True  # or else a LayerNorm's bias is zero

    @property
    def scale(self) -> Vector:
        if self.weight is None:
            return Vector(self.module, self.size, 1.0, stored=False)
        return Vector(f"{self.module}.{self.weight}", self.size, self.offset, self.factor)

    @property
    def bias(self) -> Vector | None:
        return Vector(f"{self.module}.bias", self.size, stored=self.stores_bias) if self.centered else None

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return (self.scale, self.bias) if self.bias else (self.scale,)


Weight = Matrix | Vector
