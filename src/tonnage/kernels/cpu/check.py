"""A check of a CPU build at each start, in about 15 ms. A build that fails gives way to the next.

Each kind of kernel runs once on a small ragged input, and must agree with the portable build. Most GEMMs must agree
with NumPy, which checks that build too.
"""

import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tonnage.core.errors import TonnageError
from tonnage.core.options import FloatType, KvType
from tonnage.core.sizes import KIB
from tonnage.kernels.cpu.backend import CpuBackend
from tonnage.kernels.cpu.builds import choose_build, runnable_builds
from tonnage.kernels.interface import (
    DeltaInputs,
    NormWeight,
    PackedMatrix,
    PagedCache,
    PagedState,
    Routes,
    SampleRequest,
    ScanInputs,
)
from tonnage.kernels.weight_tiles import WeightTile, unpack_codes
from tonnage.spec.kv_layout import layer_page_bytes
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.sublayers.mlps import Routing
from tonnage.spec.sublayers.rope import Rope
from tonnage.spec.weights.formats import Affine, CodeFormat, Ggml, Mxfp4, Nvfp4, PlaneName, WeightFormat
from tonnage.spec.weights.layout import packed_bytes
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

logger = logging.getLogger("tonnage")

Floats = NDArray[np.float32]

_LIMIT = 0.05  # of a result's largest value. Rounding activations to bf16 or to bytes costs under 0.01.
_ROWS, _OUTPUTS, _INPUTS = 37, 40, 128
_SCRATCH = {"thread_scratch": 256 * KIB, "shared_scratch": 64 * KIB}
_FORMATS: tuple[CodeFormat, ...] = (
    Affine("int4", 32, None, zero_points=True, int8_activations=True),
    Affine("int4", 64, "gptq"),
    Affine("int8", 64, None),
    Affine("fp8", 64, "unpacked"),
    Mxfp4("fp4_packed"),
    Nvfp4("fp4_packed"),
)
_GGML_FORMATS = (Ggml("q4_k", int8_activations=True), Ggml("q6_k"))
_FLOATS: tuple[FloatType, ...] = ("bf16", "fp16", "fp32")
_CACHES: tuple[KvType, ...] = (*_FLOATS, "fp8_e4m3", "fp8_e5m2", "int8")


def checked_build() -> str:
    """The chosen build, or the best one after it that passes."""
    runnable = runnable_builds()
    for build in runnable[runnable.index(choose_build()) :]:
        if not (wrong := wrong_kernels(build)):
            return build
        logger.warning(
            "The %s build of the CPU kernels is not used, as it gives wrong results here (%s). Please report it, with "
            "the output of `tonnage selftest`",
            build,
            ", ".join(wrong),
        )
    raise TonnageError("no build of the CPU kernels gives right results here: install again, with another compiler")


@functools.cache
def wrong_kernels(build: str) -> list[str]:
    rig = _Rig(build)
    results = list(rig.gemms())
    if build != "portable":
        pairs = zip(_Rig(build).others(), _Rig("portable").others(), strict=True)
        results += [(name, actual.copy(), expected.copy()) for (name, actual), (_, expected) in pairs]
    wrong = (name for name, actual, wanted in results if not abs(actual - wanted).max() <= _LIMIT * abs(wanted).max())
    return list(dict.fromkeys(wrong))


@functools.cache
def _noise() -> Floats:
    """Multiples of 1/128 in [-1, 1), which every float type holds. Importing NumPy's generators takes longer."""
    squares = np.arange(1, 1 << 14, dtype=np.uint32) ** 2 * np.uint32(2654435761)
    return ((squares >> 24) / 128 - 1).astype(np.float32)


class _Rig:
    """One build, and inputs that are the same for all."""

    def __init__(self, build: str) -> None:
        self._backend, self._drawn = CpuBackend(_SCRATCH, 1, build), 0
        self._memory = self._backend.allocate(1024 * KIB)

    def gemms(self) -> Iterator[tuple[str, Floats, Floats]]:
        """Each format's result for many rows and for one, and NumPy's."""
        x = self._values(_ROWS, _INPUTS)
        matrices = [*map(self._floats, _FLOATS), *map(self._quantized, _FORMATS)]
        for matrix, weights in matrices:
            quantized, expected = matrix.spec.quantized, np.einsum("ri,oi->ro", x, weights)
            for rows in (_ROWS, 1):
                out = np.full((rows, _OUTPUTS), np.nan, np.float32)
                self._run("linear", _ints(rows), out, x[:rows], matrix)
                yield f"{quantized.number if quantized else matrix.dtype} GEMM", out, expected[:rows]

    def others(self) -> Iterator[tuple[str, Floats]]:
        rows, x, out = _ints(_ROWS), self._values(_ROWS, 2 * _OUTPUTS), self._values(_ROWS, _OUTPUTS)
        self._run("norm_add", rows, x, x, norm=NormWeight(2 + self._values(2 * _OUTPUTS), 1e-5))
        yield "norm", x
        for activation in ("silu", "gelu", "gelu_tanh", "sigmoid", "relu2"):
            self._run("act_and_mul", rows, out, x, activation)
            yield activation, out
        for quantized in _GGML_FORMATS:
            yield f"{quantized.number} GEMM", self._ggml_gemm(quantized)
        routes = Routes(self._values(_ROWS, 2), np.zeros(2 * _ROWS, np.int32), np.zeros(9, np.int32))
        self._run("moe_route", rows, routes, self._values(_ROWS, 8), None, Routing(2))
        yield "routing", routes.weights
        for dtype in _CACHES:
            yield f"attention in {dtype}", self._attention(dtype, HeadShape(1, 48))
        yield "latent attention", self._attention("bf16", HeadShape(1, 48, 32))
        yield from self._recurrences()
        requests = [SampleRequest(top_count=2), SampleRequest(-1, 0, 0.4, 0.8, 5, 0.9)]
        logits = np.stack([np.arange(101, dtype=np.float32) * 37 % 101 / 8] * 2)
        results = self._backend.sample(logits, requests, _ints(0, 0))()
        yield "sampling", np.array([[result.token % 7, result.logprob] for result in results], np.float32)

    def _ggml_gemm(self, quantized: Ggml) -> Floats:
        """Many rows, and then one. With bit 6 of each byte clear, any two bytes are a finite fp16."""
        matrix = self._blank(quantized, "bf16", quantized.block.columns)
        blocks = (128 * self._values(_OUTPUTS, quantized.block.size_bytes) + 128).astype(np.uint8) & 0xBF
        self._backend.pack_tile(matrix, WeightTile("blocks", 0, 0, blocks))
        x, out = self._values(_ROWS, quantized.block.columns), self._values(_ROWS, _OUTPUTS)
        for first, rows in ((0, _ROWS - 1), (_ROWS - 1, 1)):
            self._run("linear", _ints(rows), out[first:], x[first:], matrix)
        return out

    def _attention(self, dtype: KvType, shape: HeadShape) -> Floats:
        """A prompt that crosses a page, and then one more token."""
        pages, rope = self._take(2 * layer_page_bytes(shape, dtype)).reshape(2, -1), Rope((1.0, 0.1))
        q, k, v = (self._values(_ROWS, heads * shape.size) for heads in (2, 1, 1))
        out, lse, cos_sin = (self._values(_ROWS, width) for width in (2 * (shape.latent or shape.size), 2, 4))
        for first, rows in ((0, _ROWS - 1), (_ROWS - 1, 1)):
            tables = (_ints(1), _ints([0, rows, first]), _ints([0, 0, 2]), _ints(1, 0))
            cache, values = PagedCache(pages, dtype, shape, *tables), None if shape.latent else v[first:]
            self._run("rope_and_cache", q[first:], k[first:], values, cos_sin[first:], rope, cache)
            self._run("attend", out[first:], lse[first:], q[first:], cache, scale=0.5, window=None)
        return out

    def _recurrences(self) -> Iterator[tuple[str, Floats]]:
        tables = (_ints(1), _ints([0, _ROWS, 0]), _ints([0]))
        state, out = PagedState(self._take(4 * KIB)[None], 0, 4 * KIB, *tables), self._values(_ROWS, 1, 32)
        self._run("causal_conv", out, self._values(4, 32), state, "silu")
        yield "convolution", out
        q, k, v, b, a = (self._values(_ROWS, 1, width) for width in (32, 32, 32, 1, 1))
        self._run("gated_delta_rule", out, DeltaInputs(q, k, v, b, a, self._values(1) - 2, self._values(1)), state)
        yield "delta rule", out
        self._run("selective_scan", out, ScanInputs(v, k, q, k, a, *self._values(3, 1)), state)
        yield "selective scan", out
        self._run("linear_attention", out[:, 0], self._values(_ROWS, 96), state, [0.9])
        yield "linear attention", out

    def _floats(self, dtype: FloatType) -> tuple[PackedMatrix, Floats]:
        matrix, weights = self._blank(None, dtype), self._values(_OUTPUTS, _INPUTS)
        self._backend.pack(matrix, 0, weights.ravel().view(np.uint8), "fp32")
        return matrix, weights

    def _quantized(self, quantized: CodeFormat) -> tuple[PackedMatrix, Floats]:
        matrix, group = self._blank(quantized, "bf16"), quantized.group or _INPUTS
        codes = (128 * self._values(_OUTPUTS, _INPUTS * quantized.bits // 8) + 128).astype(np.uint8)
        codes[codes & 0x7F == 0x7F] = 0  # FP8's NaN
        planes: dict[PlaneName, NDArray[Any]] = {"codes": codes.view(np.uint32)}
        for plane in quantized.scale_planes:
            values = self._values(_OUTPUTS, _INPUTS // group if plane.columns else 1)
            middle = 8 if plane.name == "zeros" else 2
            planes[plane.name] = (2 * values + 120).astype(np.uint8) if plane.dtype == "uint8" else values + middle
        for name, items in planes.items():
            self._backend.pack_tile(matrix, WeightTile(name, 0, 0, items))
        planes["codes"] = unpack_codes(planes["codes"], quantized.bits)
        return matrix, quantized.dequantize(planes, np.arange(_INPUTS, dtype=np.int32) // group)

    def _blank(self, quantized: WeightFormat | None, dtype: FloatType, inputs: int = _INPUTS) -> PackedMatrix:
        spec = Matrix((ModuleSlice("check", _OUTPUTS, quantized=quantized),), inputs)
        return PackedMatrix(spec, dtype, self._take(packed_bytes(spec, dtype))[None], None, None)

    def _take(self, size_bytes: int) -> NDArray[np.uint8]:
        taken, self._memory = np.split(self._memory, [size_bytes])
        return taken

    def _values(self, *shape: int) -> Floats:
        self._drawn += 53
        return _noise()[self._drawn :][: math.prod(shape)].reshape(shape).copy()

    def _run(self, name: str, *arguments: object, **options: object) -> None:
        program = self._backend.record()
        getattr(program, name)(*arguments, **options)
        program.run(0, len(program))


def _ints(*values: object) -> NDArray[np.int32]:
    return np.array(values, np.int32)
