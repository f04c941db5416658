"""Runs the real Humming for a GPU that need not be there: its checks, its choice of tiles, and its compiler.

python -m tests.support.absent_humming EVERY COMPILED ARCHITECTURE ...

On each architecture, it offers Humming one in EVERY of the matrices of `real_shapes`, and compiles COMPILED of their
kernels. For the last, it also compiles our kernels around the libraries. It prints a line of JSON for each of these.
"""

import contextlib
import json
import os
import random
import sys
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton

from tests.support.compile_kernels import AbsentDriver, Collector
from tests.support.kernel_rig import matrix_of
from tests.support.real_shapes import FORMATS, MODELS, matrices
from tonnage.kernels.cuda.backend import CudaBackend
from tonnage.kernels.cuda.choice import offered
from tonnage.kernels.cuda.device import Chip, compile_within
from tonnage.kernels.cuda.libraries import calls, quantized, sizes
from tonnage.kernels.cuda.libraries.stand_ins import humming_layout
from tonnage.kernels.interface import DeltaInputs, PackedMatrix, PagedCache, PagedState, Routes
from tonnage.spec.sublayers.caches import HeadShape
from tonnage.spec.weights.layout import matrix_sections, packed_bytes

# Name, processors, threads on each, KiB of shared memory for a program, MiB of L2, GB/s, and 16-bit TFLOP/s.
CARDS = {
    75: ("Tesla T4", 40, 1024, 64, 4, 320, 65),
    80: ("NVIDIA A100", 108, 2048, 163, 40, 2039, 312),
    86: ("NVIDIA GeForce RTX 3090", 82, 1536, 99, 6, 936, 71),
    89: ("NVIDIA L40S", 142, 1536, 99, 96, 864, 183),
    90: ("NVIDIA H100 80GB HBM3", 132, 2048, 227, 50, 3352, 989),
    100: ("NVIDIA B200", 148, 2048, 227, 126, 7672, 2250),
    120: ("NVIDIA GeForce RTX 5090", 170, 1536, 99, 96, 1792, 419),
}


def device_info(architecture):
    name, processors, threads, shared_kib, l2_mib, bandwidth, tops = CARDS[architecture]
    rates = {"float16": tops, "bfloat16": tops, "int8": 2 * tops} | {"float8e4m3": 2 * tops}
    return SimpleNamespace(
        index=architecture, name=name, is_ppu=False, sm_count=processors, sm_version=architecture,
        sm_major=architecture // 10, sm_minor=architecture % 10, max_threads_per_block=1024,
        max_threads_per_sm=threads, max_registers_per_sm=65536, default_smem_size=48 << 10,
        max_smem_size=shared_kib << 10, l1_cache_size=(256 if shared_kib > 163 else 128) << 10,
        l2_cache_size=l2_mib << 20, l2_cache_size_mb=l2_mib, memory_bandwidth_gbps=bandwidth, tensorcore_tops=rates,
    )  # fmt: skip


@contextlib.contextmanager
def absent_gpu(architecture, on_kernel):
    """`on_kernel` gets each kernel that has passed Humming's checks, and the function that would compile it."""
    from humming import device, ops
    from humming.kernel.humming import HummingKernel
    from humming.utils import cuda

    def repack_weight(inputs, weight_bits, activation_bits, use_packed_k_layout, **_):
        columns = 64 if use_packed_k_layout else 256 // activation_bits
        return inputs.view(*inputs.shape[:-2], inputs.shape[-1] * 32 // weight_bits // columns, -1)

    info, prepare = device_info(architecture), HummingKernel.prepare
    with contextlib.ExitStack() as stack:
        for holder, name, value in (
            (device, "_get_device_info_extension", lambda: SimpleNamespace(_DeviceInfo=lambda _: info)),
            (device.current_device, "_value", info),
            (torch.cuda, "current_device", lambda: architecture),  # which keys Humming's caches
            (torch.cuda, "device", lambda _: contextlib.nullcontext()),
            (torch.version, "cuda", "13.0"),
            (cuda, "find_all_cuda_paths", cuda._find_nvidia_pypi_cuda_paths),  # only what pip has installed
            (ops, "register_kernel", lambda _: (0, "")),
            (ops, "repack_weight", repack_weight),
            (HummingKernel, "kernel_filename", None),
            (HummingKernel, "prepare", lambda kernel: on_kernel(kernel, prepare)),
        ):
            stack.enter_context(mock.patch.object(holder, name, value, create=True))
        calls.humming_config.cache_clear()
        libraries = calls.CudaLibraries()
        libraries.place = torch.device("cpu")
        yield libraries


def layers_on(architecture, share):
    """What the back end would ask of Humming for this slice of the matrices."""
    dtype = "bf16" if architecture >= 80 else "fp16"
    device = SimpleNamespace(choice=offered(architecture))
    cases = [(model, form, each) for model in MODELS for form in FORMATS for each in matrices(model, form)]
    for model, form, spec in cases[share]:
        room = torch.empty(matrix_sections(spec, dtype)[0], dtype=torch.uint8, device="meta")
        data = room[: spec.count * packed_bytes(spec, dtype)].view(spec.count, -1)
        bias = torch.empty(spec.count, spec.outputs, device="meta") if spec.bias else None
        matrix = PackedMatrix(spec, dtype, data, bias, None, room)
        facts = {"architecture": architecture, "model": model, "format": form, "shape": [spec.outputs, spec.inputs]}
        yield facts, matrix, quantized.choose_layer(device, matrix, 1 << 40)


def check_layout(libraries, matrix, layer):
    """Humming's own check passes our planes as they are. Its result has the stand-in's shapes, and fits the room."""
    from humming.transform import check_and_pad_tensors

    def layout_of(tensors):
        return {name: (tuple(each.shape), each.dtype) for name, each in tensors.items()}

    config = calls.humming_config(layer)
    unpadded = quantized.row_major(matrix, layer._replace(padding=0), slice(None))
    tensors = quantized.row_major(matrix, layer, slice(None))
    assert layout_of(check_and_pad_tensors(config, dict(unpadded))) == layout_of(tensors)
    results = libraries.humming_transform(layer, tensors)
    assert layout_of(results) == humming_layout(layer, transformed=True)
    assert sum(each.nbytes for each in results.values()) <= len(matrix.room)


def report(architecture, share, compiled_count):
    kernels = []
    with absent_gpu(architecture, lambda *kernel: kernels.append(kernel)) as libraries:
        for facts, matrix, layer in layers_on(architecture, share):
            if layer:
                check_layout(libraries, matrix, layer)
                tiles = libraries.humming_compile(layer, quantized.vector_limits(layer.experts)).tile_vectors
                assert all(sizes.MIN_TILE_VECTORS <= tile <= sizes.MAX_TILE_VECTORS for tile in tiles)
            print(json.dumps(facts | {"accepted": bool(layer)}), flush=True)
        for kernel, prepare in random.Random(architecture).sample(kernels, compiled_count):
            prepare(kernel)
            facts = {"architecture": architecture, "codes": str(kernel.b_dtype), "inputs": str(kernel.a_dtype)}
            facts |= {"experts": kernel.num_experts, "tile": kernel.block_shape}
            print(json.dumps(facts | {"binary_bytes": os.path.getsize(kernel.kernel_filename)}), flush=True)


def staging_kernels(architecture):
    """Our Triton kernels around the libraries' calls, at real shapes. Nothing is run, and no memory is touched."""
    name, processors, _, shared_kib, *_ = CARDS[architecture]
    device = Collector(Chip(name, architecture, processors, shared_kib << 10))
    device.cudnn_attention = lambda *_: None
    device.chunked_delta_rule = lambda q, k, v, decays, betas, state: (v, state)
    buffers = {"operand": 1 << 26, "sums": 1 << 28, "library_outputs": 1}
    program, rows = CudaBackend(device, buffers, choice=offered(architecture)).record(), 2048

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    pages, heads = torch.empty(2, 1 << 17, dtype=torch.uint8), torch.empty(rows, 16, 256)
    cache = PagedCache(pages, "bf16", HeadShape(8, 128), ints(1), ints(64, 3), ints(64, 3), ints(64))
    x, gates, by_head = heads.view(rows, -1), heads[..., :2], torch.empty(32)
    program.attend(x, torch.empty(rows, 32), x, cache, scale=0.1, window=None, sinks=by_head)
    inputs = DeltaInputs(heads[..., :128], heads[..., 128:], heads, gates, gates, by_head, by_head)
    program.gated_delta_rule(heads, inputs, PagedState(pages, 0, 1 << 16, ints(1), ints(64, 3), ints(64, 16)))
    layer = calls.HummingLayer("fp8", "bf16", 1024, 4096, 128, experts=128, fp8_activations=True)
    repacked = quantized.HummingMatrix(device.humming_compile(layer, [8]), {})
    matrix = PackedMatrix(matrix_of(1024, 4096, count=128), "bf16", ints(128, 1), None, None, None, repacked)
    program.linear(ints(1), torch.empty(rows, 8, 1024), x, matrix, routes=Routes(None, ints(8 * rows), ints(129)))
    program.prepare([])
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    for kernel in (kernel for kernel in device.kernels if ".libraries." in kernel[0].fn.__module__):
        compiled = compile_within(device.chip, *kernel)
        print(json.dumps({"architecture": architecture, "kernel": compiled.name, "binary_bytes": len(compiled.kernel)}))


if __name__ == "__main__":
    os.environ |= {"HUMMING_DISABLE_PARALLEL_BUILD": "1", "TONNAGE_KERNELS": "auto"}
    every, compiled_count, *architectures = map(int, sys.argv[1:])
    for turn, architecture in enumerate(architectures):
        report(architecture, slice(turn % every, None, every), compiled_count)
    staging_kernels(architectures[-1])
