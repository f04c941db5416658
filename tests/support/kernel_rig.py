"""Runs the same calls on a fast back end and on the reference, from NumPy inputs."""

import os

import numpy as np
import pytest
import torch

from tests.support.triton_rig import ON_GPU, SizedCalls, triton_backend
from tonnage.kernels.cpu.backend import CpuBackend
from tonnage.kernels.cpu.builds import runnable_builds
from tonnage.kernels.interface import NormWeight, PackedMatrix, PagedCache
from tonnage.kernels.reference.backend import ReferenceBackend
from tonnage.kernels.torch_weights import TORCH_TYPES
from tonnage.kernels.weight_tiles import WeightTile, random_blocks
from tonnage.spec.kv_layout import layer_page_bytes
from tonnage.spec.weights.formats import Ggml
from tonnage.spec.weights.layout import group_columns, packed_bytes
from tonnage.spec.weights.tensors import Matrix, ModuleSlice

ALL_BUILDS = [] if ON_GPU else [*runnable_builds(), "emulated"]  # `make test-gpu` needs no C++ build
# The builds between the best and plain AVX2 differ from those in a few instructions, which test_cpu_check.py runs.
BUILDS = [name for name in ALL_BUILDS if name in (ALL_BUILDS[0], "avx2", "portable", "emulated")]
if os.environ.get("TONNAGE_TEST_ALL_BUILDS") == "1":
    BUILDS = ALL_BUILDS
BF16_BUILDS = ("avx512_amx", "avx512_bf16", "emulated")
_BUFFERS = {"thread_scratch": 3 << 20, "shared_scratch": 16 << 20}


def as_bytes(values, dtype):
    return torch.tensor(values).to(TORCH_TYPES[dtype]).flatten().view(torch.uint8).numpy()


def matrix_of(outputs, inputs, quantized=None, **fields):
    return Matrix((ModuleSlice("m", outputs, quantized=quantized),), inputs, **fields)


def relative_error(actual, expected):
    assert np.isfinite(actual).all() and expected.any()
    return np.abs(actual - expected).max() / np.abs(expected).max()


class Rig:
    """Rigs with the same seed draw the same random inputs."""

    def __init__(self, build, seed=0):
        if build == "triton":
            self.backend = triton_backend()
            self._record = lambda: SizedCalls(self.backend)
        else:  # three threads, as work that divides by two hides mistakes
            self.backend = ReferenceBackend() if build == "reference" else CpuBackend(_BUFFERS, 3, build)
            self._record = self.backend.record
        self.rounds_to_bf16 = build in (*BF16_BUILDS, "triton")
        self.random = np.random.default_rng(seed)
        self.calls = self._record()

    def tensor(self, values):
        values = np.asarray(values)
        dtype = "float32" if values.dtype.kind == "f" else "int32"
        tensor = self.backend.view(self.backend.allocate(4 * values.size), dtype).reshape(values.shape)
        self.backend.write(tensor, values.astype(dtype))
        return tensor

    def normal(self, *shape):
        return self.tensor(self.random.normal(size=shape))

    def norm(self, size, centered=False):
        scale = self.tensor(1 + 0.3 * self.random.normal(size=size))
        return NormWeight(scale, 1e-3, self.normal(size) if centered else None)

    def run(self, *results):
        self.calls.run(0, len(self.calls))
        self.calls = self._record()
        return [torch.as_tensor(result).cpu().numpy().copy() for result in results]

    def sample(self, logits, requests):
        return self.backend.sample(logits, requests, self.tensor([0] * len(requests)))()

    def blank_matrix(self, spec, dtype="bf16"):
        data = self.backend.allocate(spec.count * packed_bytes(spec, dtype)).reshape(spec.count, -1)
        bias = self.normal(spec.count, spec.outputs) if spec.bias else None
        order = None
        if spec.quantized and spec.quantized.permuted:
            order = self.tensor([self.random.permutation(spec.inputs) for _ in range(spec.count)])
        return PackedMatrix(spec, dtype, data, bias, order)

    def matrix(self, spec, dtype="bf16"):
        """Random weights, packed in two uneven pieces."""
        grouped = self.blank_matrix(spec, dtype)
        for index in range(spec.count):
            order = None if grouped.order is None else grouped.order[index : index + 1]
            expert = PackedMatrix(spec.expert(index), dtype, grouped.data[index : index + 1], None, order)
            for rows in (range(spec.outputs // 3), range(spec.outputs // 3, spec.outputs)):
                if isinstance(spec.quantized, Ggml):
                    self._pack_blocks(expert, rows)
                elif spec.quantized:
                    self._pack_codes(expert, rows)
                else:
                    values = self.random.normal(0, spec.inputs**-0.5, (len(rows), spec.inputs))
                    self.backend.pack(expert, rows.start, as_bytes(values, dtype), dtype)
            if order is not None:
                self.backend.sort_columns(expert)
        return grouped

    def cache(self, shape, dtype, spans, ranges, slots, pages=None):
        if pages is None:
            size = layer_page_bytes(shape, dtype)
            pages = self.backend.allocate((max(slots) + 1) * (size + 128)).reshape(-1, size + 128)[:, 64 : 64 + size]
        tables = (self.tensor(table) for table in ([len(spans)], spans, ranges, slots))
        return PagedCache(pages, dtype, shape, *tables)

    def _pack_blocks(self, matrix, rows):
        """The first block of each row, and then the others, as views of wider rows."""
        pytest.importorskip("gguf")  # the reference dequantizes with it
        if isinstance(self.backend, CpuBackend):
            pytest.skip("the CPU has no kernels for ggml's blocks")
        spec, cut = matrix.spec, matrix.spec.quantized.block.size_bytes
        blocks = random_blocks(spec.quantized, self.random, len(rows), spec.inputs, spec.inputs**-0.5)
        for first, values in ((0, blocks[:, :cut]), (cut, blocks[:, cut:])):
            if values.size:
                self.backend.pack_tile(matrix, WeightTile("blocks", rows.start, first, values))

    def _pack_codes(self, matrix, rows):
        spec, quantized = matrix.spec, matrix.spec.quantized
        codes = self.random.integers(0, 256, (len(rows), spec.inputs * quantized.bits // 8), np.uint8)
        if quantized.number == "fp8":
            codes[codes & 0x7F == 0x7F] = 0  # NaN
        words = codes.view(np.uint32)
        self.backend.pack_tile(matrix, WeightTile("codes", rows.start, 0, words[:, :3]))
        self.backend.pack_tile(matrix, WeightTile("codes", rows.start, 3, np.asfortranarray(words[:, 3:])))
        for plane in quantized.scale_planes:
            shape = (len(rows), -(-spec.inputs // group_columns(spec)) if plane.columns else 1)
            if plane.dtype == "uint8":  # E4M3 with subnormals, or E8M0
                low, high = (0, 0x48) if quantized.number == "nvfp4" else (118, 123)
                values = self.random.integers(low, high, shape, np.uint8)
            elif plane.name == "zeros":
                values = self.random.integers(0, 2**quantized.bits, shape).astype(np.float32)
            else:
                values = (self.random.uniform(1, 3, shape) * spec.inputs**-0.5 / 2**quantized.bits).astype(np.float32)
            self.backend.pack_tile(matrix, WeightTile(plane.name, rows.start, 0, values))


def both(build, scenario, seed=0):
    """What `scenario(rig)` returns on a build, and on the reference."""
    return scenario(Rig(build, seed)), scenario(Rig("reference", seed))
