"""The gated delta rule for long spans, in FLA's chunked form. Our recurrence takes a step's other spans.

FLA multiplies in bf16. The state stays in fp32 from chunk to chunk.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Operation, Scratch, Work
from tonnage.kernels.cuda.libraries import sizes
from tonnage.kernels.cuda.libraries.workspace import SharedSpans, Workspace, may_prefill
from tonnage.kernels.cuda.numbers import sigmoid
from tonnage.kernels.cuda.recurrent.delta_net import softplus, state_arguments, state_block
from tonnage.kernels.interface import L2_EPS, DeltaInputs, PagedState
from tonnage.kernels.spans import LONG_SPAN_ROWS, Span

_MIN_ROWS = 256  # FLA's launches take the host about as long as our recurrence takes for these
_ROWS, _STATE_VALUES = 16, 1024  # of a program


@triton.jit
def _unit_length(x, eps):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + eps)


@triton.jit(do_not_specialize=["first_row", "count"])
def _stage_delta_inputs(
    first_row, count, q_out, k_out, v_out, log_decays, betas, q, k, v, b, a, a_log, dt_bias,
    q_row, q_head, k_row, k_head, v_row, v_head, b_row, b_head, a_row, a_head, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    index, key_head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(1)
    row, live = (first_row + index).to(tl.int64), index < count
    depth, columns = tl.arange(0, KEY_DIM)[None, :], tl.arange(0, VALUE_DIM)[None, :]
    places = (index * KEY_HEADS + key_head) * KEY_DIM + depth
    query = _unit_length(tl.load(q + row * q_row + key_head * q_head + depth, live, 0.0), eps)
    tl.store(q_out + places, query.to(tl.bfloat16), live)
    key = _unit_length(tl.load(k + row * k_row + key_head * k_head + depth, live, 0.0), eps)
    tl.store(k_out + places, key.to(tl.bfloat16), live)
    for place in range(GROUP):
        head = key_head * GROUP + place
        vector = index * (KEY_HEADS * GROUP) + head
        value = tl.load(v + row * v_row + key_head * v_head + place * VALUE_DIM + columns, live, 0.0)
        tl.store(v_out + vector * VALUE_DIM + columns, value.to(tl.bfloat16), live)
        tl.store(betas + vector, sigmoid(tl.load(b + row * b_row + key_head * b_head + place, live, 0.0)), live)
        rate = softplus(tl.load(a + row * a_row + key_head * a_head + place, live, 0.0) + tl.load(dt_bias + head))
        tl.store(log_decays + vector, -tl.exp(tl.load(a_log + head)) * rate, live)


@triton.jit(do_not_specialize=["span", "start", "first_block"])
def _copy_state(
    whole, span, start, pages, slots, first_block, page_blocks, block_stride, page_stride, slots_row,
    SIZE: tl.constexpr, TO_PAGES: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Between a span's pages and [head, value, key]. At position 0, the pages are read as zeros."""
    head, place = tl.program_id(0), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    block = state_block(pages, slots + span * slots_row, first_block + head, page_blocks, block_stride, page_stride)
    if TO_PAGES:
        tl.store(block + place, tl.load(whole + head * SIZE + place))
    else:
        tl.store(whole + head * SIZE + place, tl.load(block + place, (place < SIZE) & (start > 0), 0.0))


def gated_delta_rule(
    device: Device,
    scratch: Scratch,
    out: torch.Tensor,
    inputs: DeltaInputs,
    state: PagedState,
    ours: Callable[[PagedState], Work],
) -> Operation:
    """`ours` records our kernel on a state."""
    suits = len(out) >= LONG_SPAN_ROWS and sizes.fla_takes(inputs.k.shape[2], out.shape[2] // inputs.b.shape[2])
    if not (suits and may_prefill(device, scratch, "delta_prefill", "fla")):
        return Operation.of(ours(state))

    def takes(span: Span) -> bool:
        return device.choice.probing or span[1] >= _MIN_ROWS

    chunked, spans = _chunked(device, scratch, out, inputs, state), SharedSpans(scratch, state.spans, takes)
    whole, rest = ours(state), ours(replace(state, spans=spans.short))
    return Operation(lambda _written, _following: [spans.work([whole], [rest], chunked)])


def _chunked(
    device: Device, scratch: Scratch, out: torch.Tensor, inputs: DeltaInputs, state: PagedState
) -> Callable[[int, Span], None]:
    (_, key_heads, group), key_dim = inputs.b.shape, inputs.k.shape[2]
    heads, value_dim, max_rows = key_heads * group, out.shape[2] // group, min(len(out), sizes.DELTA_ROWS)
    room = Workspace(scratch)
    staged: dict[str, Any] = {
        "q_out": room.take(torch.bfloat16, max_rows, key_heads, key_dim),
        "k_out": room.take(torch.bfloat16, max_rows, key_heads, key_dim),
        "v_out": room.take(torch.bfloat16, max_rows, heads, value_dim),
        "log_decays": room.take(torch.float32, max_rows, heads),
        "betas": room.take(torch.float32, max_rows, heads),
    }
    whole = room.take(torch.float32, heads, value_dim, key_dim)
    strides = {
        f"{name}_{axis}": getattr(inputs, name).stride(number)
        for name in "qkvba"
        for number, axis in enumerate(("row", "head"))
    }
    staging = Kernel(
        device, _stage_delta_inputs, first_row=0, count=0, **staged, **inputs._asdict(), **strides, eps=L2_EPS,
        KEY_HEADS=key_heads, GROUP=group, KEY_DIM=key_dim, VALUE_DIM=value_dim, ROWS=_ROWS,
    )  # fmt: skip
    paged = {name: value for name, value in state_arguments(state).items() if not name.startswith("span")}
    paged |= {"whole": whole, "span": 0, "start": 0, "SIZE": key_dim * value_dim, "VALUES": _STATE_VALUES}
    reading, writing = (Kernel(device, _copy_state, **paged, TO_PAGES=to_pages) for to_pages in (False, True))
    state_grid = (heads, key_dim * value_dim // _STATE_VALUES, 1)

    def advance(rows: int) -> torch.Tensor:
        q, k, v, log_decays, betas = (each[:rows] for each in staged.values())
        result, final = device.chunked_delta_rule(q, k, v, log_decays, betas, whole)
        whole.copy_(final)
        return result.view(rows, key_heads, -1)

    def run(index: int, span: Span) -> None:
        first_row, rows, start = span
        reading.start(state_grid, whole, index, start)
        for first in range(first_row, first_row + rows, max_rows):
            count = min(max_rows, first_row + rows - first)
            staging.start((ceil_div(count, _ROWS), key_heads, 1), first, count)
            out[first : first + count] = advance(count)
        writing.start(state_grid, whole, index, start)

    advance(LONG_SPAN_ROWS)  # FLA compiles and tunes its kernels on first use, which no request should wait for
    return run
