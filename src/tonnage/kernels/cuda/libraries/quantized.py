"""Quantized GEMMs by Humming, dense and grouped. A matrix is repacked within its own bytes, once it is loaded."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import MIB, ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.elementwise import TILE_VALUES
from tonnage.kernels.cuda.launch import Kernel, Scratch, Work, power_of_two
from tonnage.kernels.cuda.libraries import sizes
from tonnage.kernels.cuda.libraries.calls import HummingKernels, HummingLayer, PaddedRoutes, Tensors
from tonnage.kernels.cuda.libraries.workspace import Workspace
from tonnage.kernels.cuda.numbers import to_fp8
from tonnage.kernels.interface import PackedMatrix, Routes, StepSize
from tonnage.kernels.torch_weights import SCALE_GAIN, TORCH_TYPES, plane_views
from tonnage.spec.weights.layout import padded_outputs

# Each limit costs a kernel, which takes seconds to compile. Humming's own table has up to 33.
_DENSE_LIMITS = (8, 16, 32, 64, 256, 2048)
_LIMITS_PER_EXPERT = (1, 8, 32, 128)  # after a first range, for one row's choices
_REPACKED_BYTES = 8 * MIB  # of experts' codes at a time
_SCALE_TYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


class HummingMatrix(NamedTuple):
    """A matrix in Humming's layout, with its kernels."""

    kernels: HummingKernels
    tensors: Tensors


def vector_limits(experts: int) -> list[int]:
    """The ranges of vector counts that each get a kernel."""
    return sorted({8, *(experts * each for each in _LIMITS_PER_EXPERT)}) if experts else list(_DENSE_LIMITS)


def choose_layer(device: Device, matrix: PackedMatrix, spare_bytes: int) -> HummingLayer | None:
    """None leaves the matrix to our kernel."""
    spec, quantized = matrix.spec, matrix.spec.quantized
    if not quantized or matrix.room is None or not sizes.humming_takes(spec, matrix.dtype):
        return None
    grouped, padding = spec.count > 1, padded_outputs(spec) - spec.outputs
    layer = HummingLayer(
        quantized.number, matrix.dtype, spec.outputs, spec.inputs, sizes.scale_columns(spec), quantized.zero_points,
        experts=spec.count if grouped else 0, bias=grouped and spec.bias, padding=padding,
    )  # fmt: skip
    operation = f"{'experts' if grouped else 'gemm'}_{quantized.number}"
    candidates = {"humming": layer}
    if sizes.takes_fp8_activations(spec):
        candidates = {"humming_w8a8": layer._replace(fp8_activations=True), **candidates}
    for name, each in candidates.items():
        if temporary_bytes(each, len(matrix.room) // spec.count) <= spare_bytes and device.choice.uses(operation, name):
            return each
    return None


def temporary_bytes(layer: HummingLayer, expert_bytes: int) -> int:
    """What `repack` allocates: copies of the codes that it has in hand, and all the scales."""
    code_bytes = _code_bytes(layer)
    copies = 1 + layer.fp8_activations + bool(layer.experts)
    scale_bytes = expert_bytes - code_bytes
    return _experts_at_once(layer) * (copies * code_bytes + 4 * scale_bytes) + max(1, layer.experts) * scale_bytes


def repack(device: Device, matrix: PackedMatrix, layer: HummingLayer) -> PackedMatrix:
    """We keep each expert's planes together, and Humming each plane's experts. So the codes move toward the start."""
    assert matrix.room is not None
    kernels, experts = device.humming_compile(layer, vector_limits(layer.experts)), len(matrix.data)
    memory, code_bytes, step = matrix.room, _code_bytes(layer), _experts_at_once(layer)
    pieces: dict[str, list[torch.Tensor]] = {}
    for first in range(0, experts, step):
        some = slice(first, first + step)
        part = layer._replace(experts=len(matrix.data[some]) if layer.experts else 0)
        results = dict(device.humming_transform(part, row_major(matrix, layer, some)))
        codes = _store(memory[first * code_bytes :], [results.pop("weight")])
        for name, values in results.items():
            pieces.setdefault(name, []).append(values)

    shape = (experts, *codes.shape[1:]) if layer.experts else codes.shape
    tensors, free = {"weight": memory[: experts * code_bytes].view(torch.int32).view(shape)}, experts * code_bytes
    for name, parts in pieces.items():
        tensors[name] = _store(memory[free:], parts)
        free += tensors[name].nbytes
    return replace(matrix, repacked=HummingMatrix(kernels, tensors))


def row_major(matrix: PackedMatrix, layer: HummingLayer, experts: slice) -> Tensors:
    """Some experts' planes, as Humming takes them. Only a dense matrix's codes are not copies."""
    planes, dtype = {name: view[experts] for name, view in plane_views(matrix).items()}, TORCH_TYPES[layer.dtype]

    def padded(values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(values, (0, 0, 0, layer.padding))

    codes = planes["codes"].clone(memory_format=torch.contiguous_format) if layer.experts else planes["codes"]
    tensors = {"weight": codes.view(torch.int32)}
    if layer.number in _SCALE_TYPES:
        scales = planes["scales"][..., : layer.inputs // layer.group]  # our rows are of an even length
        tensors["weight_scale"] = padded(scales).contiguous().view(_SCALE_TYPES[layer.number])
    else:
        tensors["weight_scale"] = padded(planes["scales"].to(dtype) / SCALE_GAIN)
    if layer.zero_points:
        tensors["zero_point"] = padded(planes["zeros"].to(dtype))
    if "row_scales" in planes:
        tensors["weight_scale_2"] = padded(planes["row_scales"].to(dtype))[..., 0]
    if matrix.bias is not None and layer.bias:
        tensors["bias"] = padded(matrix.bias[experts, :, None].to(dtype))[..., 0]
    return tensors if layer.experts else {name: values[0] for name, values in tensors.items()}


def _store(memory: torch.Tensor, parts: list[torch.Tensor]) -> torch.Tensor:
    """The parts, joined along their first axis at the start of `memory`. One may be there already."""
    end = 0
    for part in parts:
        start, end = end, end + part.nbytes
        if part.data_ptr() != memory[start:].data_ptr():
            memory[start:end] = part.reshape(-1).view(torch.uint8)
    return memory[:end].view(parts[0].dtype).view(-1, *parts[0].shape[1:])


def _code_bytes(layer: HummingLayer) -> int:
    return layer.outputs * layer.inputs // (1 if layer.number in ("int8", "fp8") else 2)


def _experts_at_once(layer: HummingLayer) -> int:
    return max(1, min(layer.experts, _REPACKED_BYTES // _code_bytes(layer)))


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(count, codes, scales, x, width, VECTORS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each run of `width` values gets the scale that brings its largest to E4M3's."""
    run = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    columns = tl.arange(0, COLUMNS)[None, :]
    places, inside = run.to(tl.int64)[:, None] * width + columns, (run < count)[:, None] & (columns < width)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448.0
    tl.store(scales + run, scale, run < count)
    tl.store(codes + places, to_fp8(values * (1 / scale)[:, None], 3, 7, 448.0), inside)


@triton.jit(do_not_specialize=["tile", "absent"])
def _pad_routes(
    tile, absent, sorted_ids, expert_ids, num_tokens_padded, order, starts, experts,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """A program for each expert."""
    expert, index = tl.program_id(0), tl.arange(0, EXPERTS)
    counts = tl.load(starts + index + 1, index < experts, 0) - tl.load(starts + index, index < experts, 0)
    first_tile = tl.sum(tl.where(index < expert, tl.cdiv(counts, tile), 0), 0)
    start = tl.load(starts + expert)
    count = tl.load(starts + expert + 1) - start
    padded = tl.cdiv(count, tile) * tile
    for first in range(0, padded, CHOICES):
        place = first + tl.arange(0, CHOICES)
        number = tl.where(place < count, tl.load(order + start + place, place < count, 0), absent)
        tl.store(sorted_ids + first_tile * tile + place, number, place < padded)
        tl.store(expert_ids + first_tile + place // tile, expert, (place < padded) & (place % tile == 0))
    if expert == experts - 1:
        tl.store(num_tokens_padded, first_tile * tile + padded)


def multiply(
    device: Device, scratch: Scratch, matrix: HummingMatrix, operand: torch.Tensor, choices: int, routes: Routes | None
) -> tuple[Work, torch.Tensor]:
    """Returns the work, and its sums as [row, choice, output]. They include the biases of a grouped matrix.

    It takes its row count from the host, so in a graph a dense GEMM also fills the rows of padding.
    """
    kernels, layer, room = matrix.kernels, matrix.kernels.layer, Workspace(scratch)
    rows, row_vectors, _ = operand.shape
    sums, x = room.take(operand.dtype, rows * choices, layer.outputs), operand.flatten(0, 1)
    works: list[Work] = []
    x_scales = padded = None
    if layer.fp8_activations:
        floats, width = x, layer.group or layer.inputs
        x = room.take(torch.float8_e4m3fn, *floats.shape)
        x_scales = room.take(torch.float32, len(x), layer.inputs // width)
        works.append(_rounding(device, x, x_scales, floats, row_vectors))
    if layer.experts:
        if routes is None:
            raise ValueError("a grouped matrix that was repacked needs routes")
        listed = sizes.padded_choices(len(sums), layer.experts)
        lengths = (listed, listed // sizes.MIN_TILE_VECTORS, 1)
        padded = PaddedRoutes(*(room.take(torch.int32, length) for length in lengths))
        works.append(_padding(device, kernels, padded, routes, choices))

    def run(size: StepSize) -> None:
        if not size.rows:
            return
        for work in works:
            work(size)
        some = size.rows * row_vectors
        scales = None if x_scales is None else x_scales[:some]
        device.humming_gemm(kernels, sums[: size.rows * choices], x[:some], scales, matrix.tensors, padded)

    return run, sums.view(rows, choices, -1)


def _rounding(device: Device, codes: torch.Tensor, scales: torch.Tensor, x: torch.Tensor, row_vectors: int) -> Work:
    width, row_runs = x.shape[1] // scales.shape[1], row_vectors * scales.shape[1]
    columns = power_of_two(width)
    runs = max(1, TILE_VALUES // columns)
    kernel = Kernel(
        device, _round_to_fp8, warps=8 if columns <= 4096 else 16, count=0, codes=codes.view(torch.uint8),
        scales=scales, x=x, width=width, VECTORS=runs, COLUMNS=columns,
    )  # fmt: skip
    return lambda size: kernel.start((ceil_div(size.rows * row_runs, runs), 1, 1), size.rows * row_runs)


def _padding(device: Device, kernels: HummingKernels, padded: PaddedRoutes, routes: Routes, choices: int) -> Work:
    experts = kernels.layer.experts
    kernel = Kernel(
        device, _pad_routes, tile=0, absent=0, **padded._asdict(), order=routes.order, starts=routes.starts,
        experts=experts, EXPERTS=power_of_two(experts), CHOICES=sizes.MAX_TILE_VECTORS,
    )  # fmt: skip
    return lambda size: kernel.start((experts, 1, 1), kernels.tile_for(size.rows * choices), size.rows * choices)
