"""The formats of quantized weights in memory. Each is an object that the planner, the loader and the back ends ask.

A format declares its planes, which give its size; where it may be cut; and the weights that its planes stand for.
Its `packing` names the class in runner/loader/packings/ that reads those planes from a checkpoint's tensors.
"""

import importlib.util
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tonnage.core.sizes import ceil_div, round_up

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

CodeNumber = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
GgmlNumber = Literal["q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
Number = CodeNumber | GgmlNumber
Packing = Literal["gptq", "gptq_v2", "awq", "pack_quantized", "unpacked", "mxfp8", "fp4_packed", "fp4_modelopt", "gguf"]
PlaneName = Literal["codes", "scales", "zeros", "row_scales", "blocks"]
# By name, each [row, item]. The plane "codes" has a byte for each code, and floats are in fp32.
Planes = Mapping[PlaneName, "NDArray[Any]"]

_ITEM_BYTES = {"uint8": 1, "float16": 2, "uint32": 4, "float32": 4}


def _signed_floats(exponent_bits: int, mantissa_bits: int) -> list[float]:
    """The value of each code of a small float that has no infinity. Exponent 0 is subnormal."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    fields = (divmod(code, steps) for code in range(steps << exponent_bits))
    sizes = [(bool(exponent) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias) for exponent, mantissa in fields]
    return [*sizes, *(-size for size in sizes)]


E2M1 = tuple(_signed_floats(2, 1))
E4M3 = tuple(math.nan if code & 0x7F == 0x7F else value for code, value in enumerate(_signed_floats(4, 3)))
E8M0 = (*(2.0 ** (code - 127) for code in range(255)), math.nan)


def decode(table: tuple[float, ...], codes: "NDArray[np.uint8]") -> "NDArray[np.float32]":
    import numpy as np  # which `plan` does without

    return np.array(table, np.float32)[codes]


class Plane(NamedTuple):
    """One array of a quantized matrix, such as its codes or its scales. Every row has the same number of items."""

    name: PlaneName
    dtype: Literal["uint8", "float16", "uint32", "float32"]  # a uint32 is a word of adjacent codes, the first lowest
    columns: int | None  # that share `items` items; None is a whole row
    items: int = 1

    def row_bytes(self, columns: int) -> int:
        """Even, so that the 32 rows of a block fill whole cache lines."""
        items = self.items * (ceil_div(columns, self.columns) if self.columns else 1)
        return round_up(items * _ITEM_BYTES[self.dtype], 2)


class WeightFormat(ABC):
    """A quantized matrix's format. Each back end arranges the planes in its own way, within the same bytes."""

    number: Number  # what reports call it, and what selects its kernels
    group: int | None  # adjacent columns that share a scale; None is a whole row
    packing: Packing | None  # how the checkpoint holds it; None is floats, which are quantized while they load
    zero_points: bool = False
    permuted: bool = False  # act-order: groups are adjacent only once the columns are sorted
    block_rows: int = 1  # rows that share the checkpoint's scales; 0 is all of them
    fp8_activations: bool = False  # the checkpoint asks for them, so a GPU may round this matrix's inputs to FP8
    int8_activations: bool = False  # the user asked for them, so a CPU rounds this matrix's inputs to 8 bits

    @property
    @abstractmethod
    def planes(self) -> tuple[Plane, ...]: ...

    @abstractmethod
    def dequantize(self, planes: Planes, groups: "NDArray[np.int32]") -> "NDArray[np.float32]":
        """The weights, slowly. `groups` has the group of each column."""

    def size_bytes(self, rows: int, columns: int) -> int:
        """Of a matrix that is padded to whole blocks."""
        return rows * sum(plane.row_bytes(columns) for plane in self.planes)

    @property
    def row_unit(self) -> int:
        """A rank's rows are cut at multiples of this."""
        return self.block_rows or 1

    @property
    def column_unit(self) -> int:
        """And its columns at multiples of this."""
        return self.group or 1


class CodeFormat(WeightFormat):
    """A format with a plane of codes, one for each weight, and with its scales in planes of their own."""

    number: CodeNumber

    @property
    @abstractmethod
    def bits(self) -> int:
        """Of a code."""

    @property
    @abstractmethod
    def scale_planes(self) -> tuple[Plane, ...]:
        """All but the codes."""

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        return Plane("codes", "uint32", self.word_codes), *self.scale_planes

    @property
    def word_codes(self) -> int:
        return 32 // self.bits


@dataclass(frozen=True)
class Affine(CodeFormat):
    """Integers or FP8, with fp16 scales for groups of a multiple of 32 columns: weight = scale * (code - zero).

    Integer codes are unsigned; without `zero_points`, zero is half their range.
    """

    number: Literal["int4", "int8", "fp8"]
    group: int | None
    packing: Packing | None
    zero_points: bool = False
    permuted: bool = False
    block_rows: int = 1
    fp8_activations: bool = False
    int8_activations: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.number == "int4" else 8

    @property
    def scale_planes(self) -> tuple[Plane, ...]:
        scales, zeros = Plane("scales", "float16", self.group), Plane("zeros", "float16", self.group)
        return (scales, zeros) if self.zero_points else (scales,)

    def dequantize(self, planes: Planes, groups: "NDArray[np.int32]") -> "NDArray[np.float32]":
        if self.number == "fp8":
            values = decode(E4M3, planes["codes"])
        else:
            values = planes["codes"].astype("float32")
            values -= planes["zeros"].take(groups, 1) if self.zero_points else 1 << (self.bits - 1)
        values *= planes["scales"].take(groups, 1)
        return values


@dataclass(frozen=True)
class Mxfp4(CodeFormat):
    """The Open Compute Project's MXFP4: weight = E2M1 code * a power of two (E8M0) for each 32 columns."""

    packing: Packing

    number = "mxfp4"
    group = 32
    bits = 4
    scale_planes = (Plane("scales", "uint8", 32),)

    def dequantize(self, planes: Planes, groups: "NDArray[np.int32]") -> "NDArray[np.float32]":
        return decode(E2M1, planes["codes"]) * decode(E8M0, planes["scales"]).take(groups, 1)


@dataclass(frozen=True)
class Nvfp4(CodeFormat):
    """NVIDIA's NVFP4: weight = E2M1 code * an E4M3 scale for each 16 columns * the module's global scale.

    Each row keeps the global scale, so modules whose global scales differ are stacked without a second rounding.
    """

    packing: Packing

    number = "nvfp4"
    group = 16
    bits = 4
    scale_planes = (Plane("scales", "uint8", 16), Plane("row_scales", "float32", None))

    def dequantize(self, planes: Planes, groups: "NDArray[np.int32]") -> "NDArray[np.float32]":
        scales: NDArray[np.float32] = decode(E4M3, planes["scales"]) * planes["row_scales"]
        return decode(E2M1, planes["codes"]) * scales.take(groups, 1)


class GgmlBlock(NamedTuple):
    """The outline of a ggml type's block: its codes, small scales for its parts, and one or two fp16 factors."""

    columns: int
    size_bytes: int
    scale_at: int  # the byte at which the fp16 scale `d` starts
    has_min: bool = False  # an fp16 `m` or `dmin` follows it


GGML_BLOCKS: dict[GgmlNumber, GgmlBlock] = {
    "q4_1": GgmlBlock(32, 20, 0, has_min=True),
    "q5_0": GgmlBlock(32, 22, 0),
    "q5_1": GgmlBlock(32, 24, 0, has_min=True),
    "q2_k": GgmlBlock(256, 84, 80, has_min=True),
    "q3_k": GgmlBlock(256, 110, 108),
    "q4_k": GgmlBlock(256, 144, 0, has_min=True),
    "q5_k": GgmlBlock(256, 176, 0, has_min=True),
    "q6_k": GgmlBlock(256, 210, 208),
    "iq4_nl": GgmlBlock(32, 18, 0),
    "iq4_xs": GgmlBlock(256, 136, 0),
}


@dataclass(frozen=True)
class Ggml(WeightFormat):
    """One of llama.cpp's types. Its one plane is a GGUF file's own bytes: each row is a run of whole blocks.

    Q8_0, Q4_0 and MXFP4 are not among these, since `Affine` and `Mxfp4` hold them in as many bytes.
    """

    number: GgmlNumber
    int8_activations: bool = False

    packing = "gguf"

    def __post_init__(self) -> None:
        object.__setattr__(self, "group", self.block.columns)

    @property
    def block(self) -> GgmlBlock:
        return GGML_BLOCKS[self.number]

    @property
    def planes(self) -> tuple[Plane, ...]:
        return (Plane("blocks", "uint8", self.block.columns, self.block.size_bytes),)

    def dequantize(self, planes: Planes, groups: "NDArray[np.int32] | None" = None) -> "NDArray[np.float32]":
        quants = _gguf_quants()
        kind = quants.GGMLQuantizationType[self.number.upper()]
        values: NDArray[np.float32] = quants.dequantize(planes["blocks"], kind)
        return values


@cache
def _gguf_quants() -> ModuleType:
    """`gguf.quants` alone. The package's own import brings in mistral-common, whose memory no plan counts."""
    found = importlib.util.find_spec("gguf")
    assert found and found.submodule_search_locations, "gguf is a dependency"
    package = sys.modules.setdefault("_tonnage_gguf", ModuleType("_tonnage_gguf"))
    package.__path__ = list(found.submodule_search_locations)
    return importlib.import_module(f"{package.__name__}.quants")
