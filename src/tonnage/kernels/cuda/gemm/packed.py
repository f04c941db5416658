"""The kernels that read packed weights: embedding lookup, dequantization, and quantized and grouped GEMMs."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device, Grid
from tonnage.kernels.cuda.elementwise import TILE_VALUES, tiling
from tonnage.kernels.cuda.gemm.ggml.weights import is_ggml, load_weights, sum_by_lane
from tonnage.kernels.cuda.gemm.group_sums import by_lane, sum_by_group
from tonnage.kernels.cuda.launch import Kernel, Work, power_of_two
from tonnage.kernels.cuda.numbers import NATIVE_FP8_ARCHITECTURE, find_owner, from_e4m3
from tonnage.kernels.cuda.tiles import Tile, lane_tiles
from tonnage.kernels.interface import PackedMatrix, Routes, StepSize, Update
from tonnage.kernels.torch_weights import SCALE_GAIN, float_view, plane_views
from tonnage.spec.weights.formats import GGML_BLOCKS, CodeFormat, Ggml
from tonnage.spec.weights.layout import group_columns

_SCALE_LOSS = tl.constexpr(1 / SCALE_GAIN)
_GGML_TILE_VALUES = 8 * 32 * 32  # a unit of 32 columns for each thread of eight warps


@triton.jit
def _load_codes(rows, first, live, row_stride, NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, DEPTH: tl.constexpr):
    """[row, DEPTH] from column `first` on, in fp32. An integer code comes out 2^bits too large.

    A GPU converts integers to floats at an eighth of its speed, so the code is put under an exponent instead.
    """
    if NUMBER == "int4" or NUMBER == "mxfp4" or NUMBER == "nvfp4":
        places = (tl.multiple_of(first // 2, DEPTH // 2) + tl.arange(0, DEPTH // 2))[None, :]
        pairs = tl.load(rows[:, None] + places, live & (places < row_stride), 0).to(tl.int32)
        if NUMBER == "int4":
            bits = tl.interleave(pairs << 19 & 0x780000 | 0x41800000, pairs << 15 & 0x780000 | 0x41800000)
            values = bits.to(tl.float32, bitcast=True)
        else:  # moved into an fp16's fields, an E2M1 code is 2^14 too small, even if it is subnormal
            bits = tl.interleave(pairs << 12 & 0x8000 | pairs << 9 & 0xE00, pairs << 8 & 0x8000 | pairs << 5 & 0xE00)
            values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        places = (first + tl.arange(0, DEPTH))[None, :]
        codes = tl.load(rows[:, None] + places, live & (places < row_stride), 0)
        if NUMBER == "int8":
            values = (codes.to(tl.int32) << 15 | 0x43800000).to(tl.float32, bitcast=True)
        else:
            values = from_e4m3(codes, NATIVE_FP8).to(tl.float32)
    return values


@triton.jit
def _load_groups(table, rows, first, live, groups, GROUP: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr):
    """[row, run]: the scale or the zero of each RUN columns. Those lie within one group."""
    group = ((first + RUN * tl.arange(0, DEPTH // RUN)) // GROUP)[None, :]
    return tl.load(table + rows[:, None] + group, live & (group < groups), 0)


@triton.jit
def _spread(runs, RUN: tl.constexpr):
    """From [row, run] to [row, column], or to what broadcasts to that."""
    if runs.shape[1] > 1:
        columns = runs[:, :, None].broadcast_to(runs.shape[0], runs.shape[1], RUN)
        spread = columns.reshape(runs.shape[0], runs.shape[1] * RUN)
    else:
        spread = runs
    return spread


@triton.jit
def _scaled(codes, scale, zero, NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, RUN: tl.constexpr):
    """One multiply-add for each weight. Without its row's scale, an NVFP4 weight is exact in 16 bits."""
    if NUMBER == "mxfp4":
        slope = ((scale.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
    elif NUMBER == "nvfp4":
        slope = from_e4m3(scale, NATIVE_FP8).to(tl.float32) * 16384.0
    else:
        slope = scale.to(tl.float32) * _SCALE_LOSS
    if NUMBER != "int4" and NUMBER != "int8":
        weights = codes * _spread(slope, RUN)
    else:
        excess: tl.constexpr = 16 if NUMBER == "int4" else 256
        intercept = -slope * (zero.to(tl.float32) + excess if zero is not None else excess * 1.5)
        weights = codes * _spread(slope, RUN) + _spread(intercept, RUN)
    return weights


@triton.jit(do_not_specialize=["first_row", "count"])
def _look_up(
    first_row, count, rows, out, tokens, order, values, scales, zeros, row_scales,
    outputs, width, out_row, row_stride, groups,
    NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    UPDATE: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    if tokens is not None:
        live = vector < tl.load(rows)
        row = tl.load(tokens + vector, live, 0) - first_row
    else:
        live = vector < count
        row = first_row + vector
    held = (live & (row >= 0) & (row < outputs))[:, None]
    first = tl.program_id(1) * COLUMNS
    columns = (first + tl.arange(0, COLUMNS))[None, :]
    starts = values + row.to(tl.int64) * row_stride
    if NUMBER == "":
        weights = tl.load(starts[:, None] + columns, held & (columns < width), 0.0).to(tl.float32)
    elif is_ggml(NUMBER):
        read = tl.minimum(tl.maximum(row, 0), outputs - 1)
        weights = tl.where(held, load_weights(values, read, first, outputs, width, NUMBER, COLUMNS), 0.0)
    else:
        scale = _load_groups(scales, row * groups, first, held, groups, GROUP, RUN, COLUMNS)
        zero = (
            _load_groups(zeros, row * groups, first, held, groups, GROUP, RUN, COLUMNS) if zeros is not None else None
        )
        codes = _load_codes(starts, first, held, row_stride, NUMBER, NATIVE_FP8, COLUMNS)
        weights = _scaled(codes, scale, zero, NUMBER, NATIVE_FP8, RUN)
        if row_scales is not None:
            weights *= tl.load(row_scales + row[:, None], held, 0.0)
    inside = live[:, None] & (columns < width)
    if order is not None:
        columns = tl.load(order + columns, columns < width, 0)
    target = out + vector.to(tl.int64)[:, None] * out_row + columns
    if UPDATE != "set":
        old = tl.load(target, inside, 0.0)
        weights = old + weights if UPDATE == "add" else old * weights
        tl.debug_barrier()  # a value may be read by more threads than the one that writes it
    tl.store(target, weights.to(out.dtype.element_ty), inside)


@triton.jit
def _sum_by_weight(
    matrix, rows, scales, zeros, lines, vectors, live, first_block, end_block, outputs, inputs, row_stride, groups,
    NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[row, vector], over these blocks of DEPTH columns. Each weight is scaled before it is multiplied."""
    weight_rows = matrix + rows.to(tl.int64) * row_stride
    total = tl.zeros((rows.shape[0], vectors.shape[0]), tl.float32)
    for block in range(first_block, end_block):
        first = block * DEPTH
        columns = first + tl.arange(0, DEPTH)
        x = tl.load(vectors[None, :] + columns[:, None], live[None, :] & (columns < inputs)[:, None], 0.0)
        if NUMBER == "":
            weights = tl.load(weight_rows[:, None] + columns[None, :], (columns < inputs)[None, :], 0.0)
        elif is_ggml(NUMBER):
            weights = load_weights(matrix, rows, first, outputs, inputs, NUMBER, DEPTH).to(x.dtype)
        else:
            codes = _load_codes(weight_rows, first, True, row_stride, NUMBER, NATIVE_FP8, DEPTH)
            scale = _load_groups(scales, lines, first, True, groups, GROUP, RUN, DEPTH)
            zero = _load_groups(zeros, lines, first, True, groups, GROUP, RUN, DEPTH) if zeros is not None else None
            weights = _scaled(codes, scale, zero, NUMBER, NATIVE_FP8, RUN).to(x.dtype)
        total = tl.dot(weights, x, total, input_precision="ieee")
    return total


@triton.jit
def _multiply(
    rows, sums, operand, bias, order, starts, values, scales, zeros, row_scales,
    choices, experts, outputs, inputs, operand_row, operand_choice, sums_split, sums_row, sums_choice,
    expert_stride, expert_scales, expert_row_scales, row_stride, groups,
    NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, EXPERTS: tl.constexpr,
    ADDS: tl.constexpr, VECTORS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, BY_LANE: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    """The weights are the left factor: that one may stay in registers, and the right one may be as thin as 8.

    Triton unpacks codes straight into those registers only if all that goes into them is loaded in the same turn.
    """
    if order is not None:
        index = tl.arange(0, EXPERTS)
        counts = tl.load(starts + index + 1, index < experts, 0) - tl.load(starts + index, index < experts, 0)
        expert, tile = find_owner(tl.cdiv(counts, VECTORS), tl.program_id(0))
        if expert >= experts:
            return
        place = tl.load(starts + expert) + tile * VECTORS + tl.arange(0, VECTORS)
        live = place < tl.load(starts + expert + 1)
        number = tl.load(order + place, live, 0)
        row, choice = number // choices, number % choices
    else:
        expert = tl.program_id(0) % experts
        row = tl.program_id(0) // experts * VECTORS + tl.arange(0, VECTORS)
        live = row < tl.load(rows)
        choice = expert + tl.zeros_like(row)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    read = tl.minimum(output, outputs - 1)
    w_row, x_row, x_choice, x_live = read, row, choice, live
    if BY_LANE:
        w_row, x_row, x_choice, x_live = by_lane(read), by_lane(row), by_lane(choice), by_lane(live)
    matrix = values + expert.to(tl.int64) * expert_stride
    vectors = operand + x_row.to(tl.int64) * operand_row + x_choice * operand_choice

    share = tl.cdiv(tl.cdiv(inputs, DEPTH), tl.num_programs(2))
    first_block = tl.program_id(2) * share
    lines = expert.to(tl.int64) * expert_scales + w_row * groups
    end_block = tl.minimum(first_block + share, tl.cdiv(inputs, DEPTH))
    if BY_LANE and is_ggml(NUMBER):
        total = sum_by_lane(matrix, w_row, vectors, x_live, first_block, end_block, outputs, inputs, NUMBER, WHOLE)
    elif BY_LANE:
        weight_rows = matrix + w_row.to(tl.int64) * row_stride
        total = sum_by_group(
            weight_rows, scales, zeros, lines, vectors, x_live, first_block, end_block, inputs, row_stride, groups,
            NUMBER, GROUP, RUN, WHOLE,
        )  # fmt: skip
    else:
        total = _sum_by_weight(
            matrix, read, scales, zeros, lines, vectors, live, first_block, end_block, outputs, inputs, row_stride,
            groups, NUMBER, NATIVE_FP8, GROUP, RUN, DEPTH,
        )  # fmt: skip
    if row_scales is not None:
        total *= tl.load(row_scales + expert.to(tl.int64) * expert_row_scales + read)[:, None]
    if bias is not None:
        total += tl.load(bias + expert * outputs + read)[:, None]
    target = sums + tl.program_id(2) * sums_split + row.to(tl.int64) * sums_row + choice * sums_choice
    inside = live[None, :] & (output < outputs)[:, None]
    if ADDS:
        total += tl.load(target[None, :] + output[:, None], inside, 0.0)
        tl.debug_barrier()  # as in _look_up
    tl.store(target[None, :] + output[:, None], total.to(sums.dtype.element_ty), inside)


def _stored(device: Device, matrix: PackedMatrix, columns: int) -> dict[str, Any]:
    """The arguments that describe a matrix, to a kernel that takes so many columns at a time."""
    quantized = matrix.spec.quantized
    planes = plane_views(matrix) if isinstance(quantized, CodeFormat) else {}
    if not quantized:
        values, number, groups, group = float_view(matrix), "", 0, 0
    elif isinstance(quantized, Ggml):  # the kernel finds its planes from its shape
        values, number, groups, group = matrix.data[..., None], quantized.number, 0, 0
    else:
        values, number, groups = planes["codes"], quantized.number, planes["scales"].shape[-1]
        group = group_columns(matrix.spec) if groups > 1 else 1 << 30  # so that rows of any length share their kernels
    return {
        "values": values, "scales": planes.get("scales"), "zeros": planes.get("zeros"),
        "row_scales": planes.get("row_scales"), "outputs": matrix.spec.outputs, "row_stride": values.shape[-1],
        "groups": groups, "GROUP": group, "RUN": math.gcd(group, columns), "NUMBER": number,
        "NATIVE_FP8": number in ("fp8", "nvfp4") and device.chip.architecture >= NATIVE_FP8_ARCHITECTURE,
    }  # fmt: skip


def _look_up_tiling(device: Device, out: torch.Tensor, matrix: PackedMatrix) -> tuple[dict[str, Any], Any]:
    tile_values = _GGML_TILE_VALUES if isinstance(matrix.spec.quantized, Ggml) else TILE_VALUES
    arguments, grid = tiling(out[:, None], whole_rows=False, tile_values=tile_values)
    return arguments | _stored(device, matrix, arguments["COLUMNS"]) | {"out": out, "out_row": out.stride(0)}, grid


def embed(
    device: Device, rows: torch.Tensor, out: torch.Tensor, tokens: torch.Tensor, table: PackedMatrix, update: Update
) -> Work:
    arguments, grid = _look_up_tiling(device, out, table)
    return Kernel(
        device, _look_up, **arguments,
        first_row=table.spec.parts[0].start, count=0, rows=rows, tokens=tokens, order=table.order, UPDATE=update,
    ).over(grid)  # fmt: skip


class Unpacker:
    """A dequantizer: it writes rows of a quantized matrix as floats, with the columns in their packed order."""

    def __init__(self, device: Device, out: torch.Tensor, matrix: PackedMatrix) -> None:
        arguments, self._grid = _look_up_tiling(device, out, matrix)
        self._kernel = Kernel(
            device, _look_up, **arguments, first_row=0, count=0, rows=None, tokens=None, order=None, UPDATE="set"
        )

    def start(self, first_row: int, count: int) -> None:
        self._kernel.start(self._grid(StepSize(count)), first_row, count)


def multiply(
    device: Device,
    rows: torch.Tensor,
    sums: torch.Tensor,
    operand: torch.Tensor,
    matrix: PackedMatrix,
    routes: Routes | None,
    tile: Tile,
    *,
    adds: bool = False,
) -> Work:
    """sums[split, row, choice] = W operand[row, choice], over that split's inputs; if it `adds`, +=.

    A grouped GEMM of several experts adds its bias.
    """
    experts, (splits, _, choices, outputs) = len(matrix.data), sums.shape
    operand, is_grouped = operand.expand(-1, choices, -1), experts > 1

    def bind(tile: Tile, by_lane: bool) -> Work:
        stored = _stored(device, matrix, tile.depth // tile.warps if by_lane else tile.depth)

        def grid(size: StepSize) -> Grid:
            tiles = experts * ceil_div(size.rows, tile.vectors)
            if routes:  # each expert that is chosen may end in a tile with one vector
                chosen = min(experts, size.rows * choices)
                tiles = chosen + (size.rows * choices - chosen) // tile.vectors
            return tiles, ceil_div(outputs, tile.outputs), splits

        return Kernel(
            device, _multiply, warps=tile.warps, stages=tile.stages, **stored,
            rows=rows, sums=sums, operand=operand, bias=matrix.bias if is_grouped else None,
            order=routes and routes.order, starts=routes and routes.starts, choices=choices, experts=experts,
            inputs=matrix.spec.inputs, operand_row=operand.stride(0), operand_choice=operand.stride(1),
            sums_split=sums.stride(0) if splits > 1 else 0, sums_row=sums.stride(1), sums_choice=sums.stride(2),
            expert_stride=stored["values"].stride(0) if is_grouped else 0,
            expert_scales=stored["scales"].stride(0) if is_grouped and stored["scales"] is not None else 0,
            expert_row_scales=stored["row_scales"].stride(0) if is_grouped and stored["row_scales"] is not None else 0,
            EXPERTS=power_of_two(experts) if routes else 1, ADDS=adds,
            VECTORS=tile.vectors, OUTPUTS=tile.outputs, DEPTH=tile.depth, BY_LANE=by_lane,
            WHOLE=by_lane and matrix.spec.inputs % tile.depth == 0,
        ).over(grid)  # fmt: skip

    number = matrix.spec.quantized.number if matrix.spec.quantized else ""
    tiles = lane_tiles(device.chip, tile, operand.itemsize, number)
    candidate = "triton_by_lane" if number in GGML_BLOCKS else "triton_by_group"
    if not (tiles and device.choice.uses(f"{'experts' if is_grouped else 'gemm'}_{number}", candidate)):
        return bind(tile, False)
    thin, wide = (bind(each, True) for each in tiles)
    return lambda size: (thin if size.rows <= tiles[0].vectors else wide)(size)
