"""The gated delta net's kernels: the causal convolution, and the delta rule in its recurrent form."""

from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.launch import Kernel, Work, power_of_two
from tonnage.kernels.cuda.numbers import activate, sigmoid
from tonnage.kernels.interface import L2_EPS, DeltaInputs, PagedState
from tonnage.spec.sublayers.mlps import Activation

# A program takes a span's rows in turn, so it is narrow: one sequence then gives about a hundred programs or more.
_CONV_ROWS, _CONV_CHANNELS = 32, 64
# Of a program of one warp. With several warps, Triton passes each row through shared memory, behind 14 barriers.
_STATE_COLUMNS = 4


@triton.jit
def state_block(pages, slots, block, page_blocks, block_stride, page_stride):
    """`slots` is the span's own row."""
    return pages + tl.load(slots + block // page_blocks).to(tl.int64) * page_stride + block % page_blocks * block_stride


@triton.jit
def _conv_inputs(x, history, index, wanted, has_history, x_row, width, TAPS: tl.constexpr):
    """The span's rows of these indices. The negative ones are in the history."""
    index = index.to(tl.int64)[:, None]
    earlier = tl.load(history + (index + TAPS - 1) * width, wanted & (index < 0) & has_history, 0.0)
    return earlier + tl.load(x + index * x_row, wanted & (index >= 0), 0.0)


@triton.jit(do_not_specialize=["first_block"])
def _causal_conv(
    x, weights, bias, pages, span_count, spans, slots,
    first_block, page_blocks, block_stride, page_stride, slots_row, x_row, x_group, width, tap_stride,
    TAPS: tl.constexpr, HISTORY: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The state is the last TAPS - 1 inputs. Rows are overwritten from the last to the first, which need them."""
    span, group = tl.program_id(0), tl.program_id(1)
    if span >= tl.load(span_count):
        return
    first_row, rows, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    channels = (tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    state = state_block(pages, slots + span * slots_row, first_block + group, page_blocks, block_stride, page_stride)
    history, inputs = state + channels, x + first_row.to(tl.int64) * x_row + group * x_group + channels

    age = tl.arange(0, HISTORY)
    held = (age < TAPS - 1)[:, None] & (channels < width)
    next_history = _conv_inputs(inputs, history, rows - (TAPS - 1) + age, held, start > 0, x_row, width, TAPS)
    for done in range(0, rows, ROWS):
        index = rows - done - ROWS + tl.arange(0, ROWS)
        live = (index >= 0)[:, None] & (channels < width)
        y = tl.zeros((ROWS, CHANNELS), tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(weights + tap * tap_stride + group * width + channels, channels < width, 0.0)
            y += weight * _conv_inputs(inputs, history, index - (TAPS - 1) + tap, live, start > 0, x_row, width, TAPS)
        if bias is not None:
            y += tl.load(bias + group * width + channels, channels < width, 0.0)
        tl.debug_barrier()  # other threads read what this one overwrites
        tl.store(inputs + index.to(tl.int64)[:, None] * x_row, activate(y, ACTIVATION), live)
    tl.store(history + age[:, None] * width, next_history, held)


@triton.jit
def softplus(x):
    """log(1 + e^x), by its series where the sum would round e^x away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=["first_block"])
def _gated_delta_rule(
    out, q, k, v, b, a, a_log, dt_bias, pages, span_count, spans, slots,
    first_block, page_blocks, block_stride, page_stride, slots_row,
    out_row, out_head, q_row, q_head, k_row, k_head, v_row, v_head, b_row, b_head, a_row, a_head, query_scale, eps,
    GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program keeps some columns of one head's state in registers, each spread over the lanes of its warp."""
    span, head = tl.program_id(0), tl.program_id(1)
    if span >= tl.load(span_count):
        return
    first_row, rows, start = tl.load(spans + 3 * span), tl.load(spans + 3 * span + 1), tl.load(spans + 3 * span + 2)
    depth, columns = tl.arange(0, DEPTH)[None, :], (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    block = state_block(pages, slots + span * slots_row, first_block + head, page_blocks, block_stride, page_stride)
    memory, held = block + columns * KEY_DIM + depth, (columns < VALUE_DIM) & (depth < KEY_DIM)
    state = tl.load(memory, held & (start > 0), 0.0)

    key_head, place = head // GROUP, head % GROUP
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    for index in range(rows):
        row = first_row.to(tl.int64) + index
        query = tl.load(q + row * q_row + key_head * q_head + depth, depth < KEY_DIM, 0.0)
        key = tl.load(k + row * k_row + key_head * k_head + depth, depth < KEY_DIM, 0.0)
        value = tl.load(v + row * v_row + key_head * v_head + place * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
        beta = sigmoid(tl.load(b + row * b_row + key_head * b_head + place))
        state *= tl.exp(-rate * softplus(tl.load(a + row * a_row + key_head * a_head + place) + bias))
        query *= query_scale * tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) + eps)
        key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + eps)
        state += key * (beta * (value - tl.sum(state * key, 1, keep_dims=True)))
        target = out + row * out_row + key_head * out_head + place * VALUE_DIM + columns
        tl.store(target, tl.sum(state * query, 1, keep_dims=True), columns < VALUE_DIM)
    tl.store(memory, state, held)


def strided_arguments(**tensors: torch.Tensor) -> dict[str, Any]:
    """Each tensor of [row, head, value], and its two strides."""
    arguments: dict[str, Any] = {}
    for name, tensor in tensors.items():
        arguments |= {name: tensor, f"{name}_row": tensor.stride(0), f"{name}_head": tensor.stride(1)}
    return arguments


def state_arguments(state: PagedState) -> dict[str, Any]:
    pages = state.pages.view(torch.float32)
    return {
        "pages": pages,
        "span_count": state.span_count,
        "spans": state.spans,
        "slots": state.slots,
        "first_block": state.first_block,
        "page_blocks": state.pages.shape[1] // state.block_bytes,
        "block_stride": state.block_bytes // 4,
        "page_stride": pages.stride(0),
        "slots_row": state.slots.stride(0),
    }


def causal_conv(
    device: Device,
    x: torch.Tensor,
    weights: torch.Tensor,
    state: PagedState,
    activation: Activation | None,
    bias: torch.Tensor | None,
) -> Work:
    (_, groups, width), taps = x.shape, len(weights)
    return Kernel(
        device, _causal_conv, **state_arguments(state), x=x, weights=weights, bias=bias,
        x_row=x.stride(0), x_group=x.stride(1), width=width, tap_stride=weights.stride(0),
        TAPS=taps, HISTORY=power_of_two(taps - 1), ACTIVATION=activation or "",
        ROWS=_CONV_ROWS, CHANNELS=_CONV_CHANNELS,
    ).over(lambda step: (step.sequences, groups, ceil_div(width, _CONV_CHANNELS)))  # fmt: skip


def gated_delta_rule(device: Device, out: torch.Tensor, inputs: DeltaInputs, state: PagedState) -> Work:
    _, key_heads, group = inputs.b.shape
    key_dim, value_dim = inputs.k.shape[2], out.shape[2] // group
    arguments = state_arguments(state)
    arguments |= strided_arguments(out=out, q=inputs.q, k=inputs.k, v=inputs.v, b=inputs.b, a=inputs.a)
    return Kernel(
        device, _gated_delta_rule, warps=1, **arguments, a_log=inputs.a_log, dt_bias=inputs.dt_bias,
        query_scale=key_dim**-0.5, eps=L2_EPS,
        GROUP=group, KEY_DIM=key_dim, VALUE_DIM=value_dim, DEPTH=power_of_two(key_dim), COLUMNS=_STATE_COLUMNS,
    ).over(lambda step: (step.sequences, key_heads * group, ceil_div(value_dim, _STATE_COLUMNS)))  # fmt: skip
