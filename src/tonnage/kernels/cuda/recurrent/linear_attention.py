"""Linear attention. A program keeps some columns of one head's state in registers, and takes rows a block at a time."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Work, power_of_two
from tonnage.kernels.interface import PagedState

# The state sums a whole context, so products are in fp32, without tensor cores. That keeps the blocks small.
_ROWS, _COLUMNS = 16, 32


@triton.jit(do_not_specialize=["first_head"])
def _linear_attention(
    out, qkv, log_decays, pages, span_count, spans, slots,
    first_head, page_heads, head_stride, page_stride, slots_row, out_row, qkv_row,
    SIZE: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    span, head = tl.program_id(0), tl.program_id(1)
    if span >= tl.load(span_count):
        return
    first_row, rows, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    slot = tl.load(slots + span * slots_row + (first_head + head) // page_heads).to(tl.int64)
    depth, columns = tl.arange(0, DEPTH), (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    memory = (
        pages + slot * page_stride + (first_head + head) % page_heads * head_stride + depth[:, None] * SIZE + columns
    )
    held = (depth < SIZE)[:, None] & (columns < SIZE)
    state = tl.load(memory, held & (start > 0), 0.0)

    log_decay, i = tl.load(log_decays + head), tl.arange(0, ROWS)
    age = i[:, None] - i[None, :]
    decay_mask = tl.where(age >= 0, tl.exp2(log_decay * tl.maximum(age, 0)), 0.0)
    for first in range(0, rows, ROWS):
        count = tl.minimum(rows - first, ROWS)
        row, live = (first_row + first + i).to(tl.int64)[:, None], (i < count)[:, None]
        source = qkv + row * qkv_row + head * 3 * SIZE
        q = tl.load(source + depth[None, :], live & (depth < SIZE)[None, :], 0.0)
        k = tl.load(source + SIZE + depth[None, :], live & (depth < SIZE)[None, :], 0.0)
        v = tl.load(source + 2 * SIZE + columns, live & (columns < SIZE), 0.0)
        earlier = tl.dot(q, state, input_precision="ieee") * tl.exp2(log_decay * (i + 1))[:, None]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * decay_mask
        result = tl.dot(scores, v, earlier, input_precision="ieee")
        tl.store(out + row * out_row + head * SIZE + columns, result, live & (columns < SIZE))
        v *= tl.exp2(log_decay * tl.maximum(count - 1 - i, 0))[:, None]
        state = tl.dot(tl.trans(k), v, state * tl.exp2(log_decay * count), input_precision="ieee")
    tl.store(memory, state, held)


def linear_attention(
    device: Device, out: torch.Tensor, qkv: torch.Tensor, state: PagedState, decays: Sequence[float]
) -> Work:
    size, pages = out.shape[1] // len(decays), state.pages.view(torch.float32)
    log_decays = [math.log2(max(decay, 1e-45)) for decay in decays]
    return Kernel(
        device, _linear_attention, warps=8, out=out, qkv=qkv, pages=pages,
        log_decays=torch.tensor(log_decays, dtype=torch.float32, device=device.place),
        span_count=state.span_count, spans=state.spans, slots=state.slots, first_head=state.first_block,
        page_heads=state.pages.shape[1] // state.block_bytes, head_stride=state.block_bytes // 4,
        page_stride=pages.stride(0), slots_row=state.slots.stride(0), out_row=out.stride(0), qkv_row=qkv.stride(0),
        SIZE=size, DEPTH=max(16, power_of_two(size)), ROWS=_ROWS, COLUMNS=_COLUMNS,
    ).over(lambda step: (step.sequences, len(decays), ceil_div(size, _COLUMNS)))  # fmt: skip
