"""The kernels that read packed weights: looking rows up, and multiplying by quantized matrices and by stacks."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.codes import load_columns, load_quantized
from tonnage.kernels.cuda.device import Device, Grid
from tonnage.kernels.cuda.launch import Kernel, Work, power_of_two
from tonnage.kernels.cuda.numbers import NATIVE_FP8_ARCHITECTURE, find_owner
from tonnage.kernels.cuda.overlap import admit_next, await_earlier, take_turn
from tonnage.kernels.cuda.rows import tiling
from tonnage.kernels.cuda.tiles import Tile
from tonnage.kernels.interface import PackedMatrix, Routes, StepSize, Update
from tonnage.kernels.torch_weights import float_view, quantized_views


@triton.jit(do_not_specialize=["first_row", "count"])
def _look_up(
    first_row, count, rows, out, tokens, order, values, scales, zeros,
    outputs, width, out_row, row_stride, groups,
    NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    UPDATE: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    take_turn()
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    if tokens is not None:
        live = vector < tl.load(rows)
        row = tl.load(tokens + vector, live, 0) - first_row
    else:
        live = vector < count
        row = first_row + vector
    held = live & (row >= 0) & (row < outputs)
    row, block = tl.where(held, row, 0).to(tl.int64), tl.program_id(1)
    if NUMBER == "":
        weights = load_columns(values + row * row_stride, block, width, COLUMNS, False).to(tl.float32)
    else:
        weights = load_quantized(
            values + row * row_stride, scales, zeros, row * groups, block, row_stride, groups,
            NUMBER, NATIVE_FP8, GROUP, RUN, tl.float32, COLUMNS, False,
        )  # fmt: skip
    weights, columns = tl.where(held[:, None], weights, 0.0), (block * COLUMNS + tl.arange(0, COLUMNS))[None, :]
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
def _multiply(
    rows, sums, operand, bias, order, starts, values, scales, zeros,
    choices, members, outputs, inputs, operand_row, operand_choice, sums_split, sums_row, sums_choice,
    member_stride, member_scales, row_stride, groups: tl.constexpr,
    NUMBER: tl.constexpr, NATIVE_FP8: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, MEMBERS: tl.constexpr,
    ADDS: tl.constexpr, VECTORS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    WHOLE: tl.constexpr,
):  # fmt: skip
    """The weights are the left factor: that one may stay in registers, and the right one may be as thin as 8.

    Triton unpacks codes straight into those registers only if all that goes into them is loaded in the same turn.
    """
    if order is not None:
        await_earlier()
        expert = tl.arange(0, MEMBERS)
        counts = tl.load(starts + expert + 1, expert < members, 0) - tl.load(starts + expert, expert < members, 0)
        member, tile = find_owner(tl.cdiv(counts, VECTORS), tl.program_id(0))
        if member >= members:
            return
        place = tl.load(starts + member) + tile * VECTORS + tl.arange(0, VECTORS)
        live = place < tl.load(starts + member + 1)
        number = tl.load(order + place, live, 0)
        row, choice = number // choices, number % choices
    else:
        member = tl.program_id(0) % members
        row = tl.program_id(0) // members * VECTORS + tl.arange(0, VECTORS)
        live = row < tl.load(rows)
        choice = member + tl.zeros_like(row)
        await_earlier()
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    read = tl.minimum(output, outputs - 1)
    weight_rows = values + member.to(tl.int64) * member_stride + read.to(tl.int64) * row_stride
    vectors = operand + row.to(tl.int64) * operand_row + choice * operand_choice

    share = tl.cdiv(tl.cdiv(inputs, DEPTH), tl.num_programs(2))
    first_block = tl.program_id(2) * share
    lines = member.to(tl.int64) * member_scales + read * groups
    total = tl.zeros((OUTPUTS, VECTORS), tl.float32)
    # With its own count of stages, the loop also fetches the scales ahead.
    for block in tl.range(first_block, tl.minimum(first_block + share, tl.cdiv(inputs, DEPTH)), num_stages=STAGES):
        columns = block * DEPTH + tl.arange(0, DEPTH)
        x = tl.load(vectors[None, :] + columns[:, None], live[None, :] & ((columns < inputs) | WHOLE)[:, None], 0.0)
        if NUMBER == "":
            weights = load_columns(weight_rows, block, inputs, DEPTH, WHOLE)
        else:
            weights = load_quantized(
                weight_rows, scales, zeros, lines, block, row_stride, groups,
                NUMBER, NATIVE_FP8, GROUP, RUN, x.dtype, DEPTH, WHOLE,
            )  # fmt: skip
        total = tl.dot(weights, x, total, input_precision="ieee")
    admit_next()
    if bias is not None:
        total += tl.load(bias + member * outputs + read)[:, None]
    target = sums + tl.program_id(2) * sums_split + row.to(tl.int64) * sums_row + choice * sums_choice
    inside = live[None, :] & (output < outputs)[:, None]
    if ADDS:
        total += tl.load(target[None, :] + output[:, None], inside, 0.0)
        tl.debug_barrier()  # as in _look_up
    tl.store(target[None, :] + output[:, None], total.to(sums.dtype.element_ty), inside)


def _stored(device: Device, matrix: PackedMatrix, columns: int) -> dict[str, Any]:
    """The arguments that describe a matrix, to a kernel that takes so many columns at a time."""
    if not matrix.spec.quantized:
        values, scales, zeros, number, groups, group = float_view(matrix), None, None, "", 0, 0
    else:
        quantized, group, values, scales, zeros = quantized_views(matrix)
        number, groups = quantized.number, scales.shape[-1]
        group = group if groups > 1 else 1 << 30  # so that rows of any length share their kernels
    return {
        "values": values, "scales": scales, "zeros": zeros, "outputs": matrix.spec.outputs,
        "row_stride": values.shape[-1], "groups": groups, "GROUP": group, "RUN": math.gcd(group, columns),
        "NUMBER": number, "NATIVE_FP8": number == "fp8" and device.chip.architecture >= NATIVE_FP8_ARCHITECTURE,
    }  # fmt: skip


def _look_up_tiling(device: Device, out: torch.Tensor, matrix: PackedMatrix) -> tuple[dict[str, Any], Any]:
    arguments, grid = tiling(out[:, None], whole_rows=False)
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
    """Writes rows of a quantized matrix to a buffer as floats, with the columns in their packed order."""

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

    A stack of several members adds its bias.
    """
    stored, members, (splits, _, choices, outputs) = _stored(device, matrix, tile.depth), len(matrix.data), sums.shape
    operand, stack = operand.expand(-1, choices, -1), members > 1

    def grid(size: StepSize) -> Grid:
        tiles = members * ceil_div(size.rows, tile.vectors)
        if routes:  # each expert that is chosen may end in a tile with one vector
            chosen = min(members, size.rows * choices)
            tiles = chosen + (size.rows * choices - chosen) // tile.vectors
        return tiles, ceil_div(outputs, tile.outputs), splits

    return Kernel(
        device, _multiply, warps=tile.warps, stages=tile.stages, **stored,
        rows=rows, sums=sums, operand=operand, bias=matrix.bias if stack else None,
        order=routes and routes.order, starts=routes and routes.starts, choices=choices, members=members,
        inputs=matrix.spec.inputs, operand_row=operand.stride(0), operand_choice=operand.stride(1),
        sums_split=sums.stride(0) if splits > 1 else 0, sums_row=sums.stride(1), sums_choice=sums.stride(2),
        member_stride=stored["values"].stride(0) if stack else 0,
        member_scales=stored["scales"].stride(0) if stack and stored["NUMBER"] else 0,
        MEMBERS=power_of_two(members) if routes else 1, ADDS=adds,
        VECTORS=tile.vectors, OUTPUTS=tile.outputs, DEPTH=tile.depth, STAGES=tile.stages,
        WHOLE=matrix.spec.inputs % tile.depth == 0,
    ).over(grid)  # fmt: skip
