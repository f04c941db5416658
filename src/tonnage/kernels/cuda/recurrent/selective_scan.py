"""Mamba-2's selective scan: chunked for a span of several rows, and recurrent for a single row.

csrc/selective_scan.cpp derives the chunked form.
"""

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device, Grid
from tonnage.kernels.cuda.launch import Kernel, Work, power_of_two
from tonnage.kernels.cuda.numbers import activate
from tonnage.kernels.cuda.recurrent.delta_net import softplus, state_arguments, state_block, strided_arguments
from tonnage.kernels.interface import PagedState, ScanInputs, StepSize

# The state sums a whole context, so products are in fp32, without tensor cores. That keeps the blocks small.
_ROWS, _COLUMNS = 16, 32
_LARGEST_FLOAT = torch.finfo(torch.float32).max


@triton.jit
def _step(logits, min_dt, max_dt):
    return tl.minimum(tl.maximum(softplus(logits), min_dt), max_dt)


@triton.jit(do_not_specialize=["first_block"])
def _selective_scan(
    out, x, z, b, c, dt, a_log, dt_bias, d, pages, span_count, spans, slots,
    first_block, page_blocks, block_stride, page_stride, slots_row,
    out_row, out_head, x_row, x_head, z_row, z_head, b_row, b_head, c_row, c_head, dt_row, dt_head, min_dt, max_dt,
    GROUP_HEADS: tl.constexpr, STATE_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program keeps some columns of one head's state in registers. With ROWS of 1, it takes only single rows."""
    span, head = tl.program_id(0), tl.program_id(1)
    if span >= tl.load(span_count):
        return
    first_row = tl.load(spans + 3 * span).to(tl.int64)
    rows, start = tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    if (rows == 1) != (ROWS == 1):
        return
    depth, columns = tl.arange(0, DEPTH), (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    in_depth, in_head = depth < STATE_DIM, columns < HEAD_DIM
    block = state_block(pages, slots + span * slots_row, first_block + head, page_blocks, block_stride, page_stride)
    memory, held = block + depth[:, None] * HEAD_DIM + columns, in_depth[:, None] & in_head

    group, place = head // GROUP_HEADS, head % GROUP_HEADS
    rate, bias, skip = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head), tl.load(d + head)
    out += first_row * out_row + group * out_head + place * HEAD_DIM
    x += first_row * x_row + group * x_head + place * HEAD_DIM
    z += first_row * z_row + group * z_head + place * HEAD_DIM
    b += first_row * b_row + group * b_head
    c += first_row * c_row + group * c_head
    dt += first_row * dt_row + group * dt_head + place
    state = tl.load(memory, held & (start > 0), 0.0)
    if ROWS == 1:
        step, value = _step(tl.load(dt) + bias, min_dt, max_dt), tl.load(x + columns, in_head, 0.0)
        state = tl.exp(-rate * step) * state + tl.load(b + depth, in_depth, 0.0)[:, None] * (step * value)
        result = tl.sum(tl.load(c + depth, in_depth, 0.0)[:, None] * state, 0, keep_dims=True) + skip * value
        tl.store(out + columns, result * activate(tl.load(z + columns, in_head, 0.0), "silu"), in_head)
    else:
        i = tl.arange(0, ROWS)
        for first in range(0, rows, ROWS):
            index = (first + i).to(tl.int64)
            row, live = index[:, None], (index < rows)[:, None]
            logits = tl.load(dt + index * dt_row, index < rows, 0.0) + bias
            steps = tl.where(index < rows, _step(logits, min_dt, max_dt), 0)
            log_decays = -rate * steps
            # Each span of rows is summed by itself. A difference of running sums would lose the small terms.
            later = tl.where(i[:, None] > i[None, :], log_decays[:, None], 0.0)
            weights = tl.where(i[:, None] >= i[None, :], tl.exp(tl.cumsum(later, 0)) * steps[None, :], 0.0)

            writes = tl.trans(tl.load(b + row * b_row + depth[None, :], live & in_depth[None, :], 0.0))
            reads = tl.load(c + row * c_row + depth[None, :], live & in_depth[None, :], 0.0)
            values = tl.load(x + row * x_row + columns, live & in_head, 0.0)
            y = tl.dot(reads, state, input_precision="ieee") * tl.exp(tl.cumsum(log_decays, 0))[:, None] + skip * values
            y = tl.dot(tl.dot(reads, writes, input_precision="ieee") * weights, values, y, input_precision="ieee")
            gates = activate(tl.load(z + row * z_row + columns, live & in_head, 0.0), "silu")
            tl.store(out + row * out_row + columns, y * gates, live & in_head)
            values *= (tl.exp(tl.sum(later, 0)) * steps)[:, None]
            state = tl.dot(writes, values, state * tl.exp(tl.sum(log_decays, 0)), input_precision="ieee")
    tl.store(memory, state, held)


def selective_scan(device: Device, out: torch.Tensor, inputs: ScanInputs, state: PagedState) -> tuple[Work, Work]:
    """Two launches, since the chunked form takes so many registers that decode would get few programs at a time."""
    _, groups, group_heads = inputs.dt.shape
    state_dim, head_dim = inputs.b.shape[2], out.shape[2] // group_heads
    arguments = state_arguments(state)
    arguments |= strided_arguments(out=out, x=inputs.x, z=inputs.z, b=inputs.b, c=inputs.c, dt=inputs.dt)

    def launch(rows: int, warps: int) -> Work:
        def grid(step: StepSize) -> Grid:
            spans = step.sequences if rows == 1 or step.longest_span > 1 else 0
            return spans, groups * group_heads, ceil_div(head_dim, _COLUMNS)

        return Kernel(
            device, _selective_scan, warps=warps, **arguments, a_log=inputs.a_log, dt_bias=inputs.dt_bias, d=inputs.d,
            min_dt=float(inputs.min_dt), max_dt=float(min(inputs.max_dt, _LARGEST_FLOAT)),
            GROUP_HEADS=group_heads, STATE_DIM=state_dim, HEAD_DIM=head_dim,
            DEPTH=max(16, power_of_two(state_dim)), ROWS=rows, COLUMNS=_COLUMNS,
        ).over(grid)  # fmt: skip

    return launch(rows=1, warps=4), launch(rows=_ROWS, warps=8)
