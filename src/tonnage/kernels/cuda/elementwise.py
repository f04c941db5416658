"""Elementwise kernels: norms, activations, residuals and casts. They are memory-bound, so each fuses a lot."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from tonnage.core.sizes import ceil_div
from tonnage.kernels.cuda.device import Device, Grid
from tonnage.kernels.cuda.launch import Kernel, Operand, Work, power_of_two
from tonnage.kernels.cuda.numbers import activate, sigmoid, soft_cap
from tonnage.kernels.interface import NormWeight, Routes, StepSize, Update
from tonnage.spec.sublayers.mlps import Activation, ClampedSwiglu

# Of a program: two 16-byte loads for each thread of eight warps, and few enough that one row spreads over the chip.
TILE_VALUES = 2048


@triton.jit
def _normalized(x, scale, columns, width, eps):
    """x is zero past the width."""
    factor = tl.rsqrt(tl.sum(x * x, 1) / width + eps)
    return x * factor[:, None] * tl.load(scale + columns, columns < width, 0.0)


@triton.jit
def _vector_count(rows, heads, starts, experts):
    """All of the rows' heads, or the choices that routes list."""
    return tl.load(rows) * heads if starts is None else tl.load(starts + experts)


@triton.jit
def _norm_add(
    rows, out, x, select, norm, bias, order, choices, starts,
    heads, experts, width, out_row, out_head, x_row, x_head, eps, scale, keep,
    NORM_HEAD: tl.constexpr, KEEPS: tl.constexpr, EXPERTS: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    count = _vector_count(rows, heads, starts, experts)
    if tl.program_id(0) * VECTORS >= count:
        return
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    live, expert = vector < count, vector % heads
    if choices is not None:  # vectors are taken in the order of their experts
        index = tl.arange(0, EXPERTS)
        ends = tl.load(starts + 1 + index, index < experts, 0x7FFFFFFF)
        expert = tl.sum((ends[None, :] <= vector[:, None]).to(tl.int32), 1)
        vector = tl.load(choices + vector, live, 0)
    row, head = (vector // heads).to(tl.int64), vector % heads
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = live[:, None] & (columns < width)

    source_row, source_columns = row, columns
    if select is not None:
        source_row = tl.load(select + row, live, 0).to(tl.int64)
    if order is not None:
        source_columns = tl.load(order + expert[:, None] * width + columns, inside, width)
    y = tl.load(x + (source_row * x_row + head * x_head)[:, None] + source_columns, inside, 0.0)
    if bias is not None:
        y = tl.where(inside, y - (tl.sum(y, 1) / width)[:, None], 0.0)
    if NORM_HEAD:
        y = _normalized(y, norm + head[:, None] * NORM_HEAD, source_columns, width, eps)
    elif norm is not None:
        y = _normalized(y, norm, source_columns, width, eps)
    if bias is not None:
        y += tl.load(bias + source_columns, source_columns < width, 0.0)
    y *= scale
    target = out + (row * out_row + head * out_head)[:, None] + columns
    if KEEPS:
        y += keep * tl.load(target, inside, 0.0)
    tl.debug_barrier()  # x may be out, and a value may be read by more threads than the one that writes it
    tl.store(target, y.to(out.dtype.element_ty), inside)


@triton.jit
def _sum_terms(first, inside, weights, live, term_stride, TERMS: tl.constexpr):
    total = tl.zeros(inside.shape, tl.float32)
    for term in tl.static_range(TERMS):
        value = tl.load(first + term * term_stride, inside, 0.0).to(tl.float32)
        if weights is not None:
            value *= tl.load(weights + term, live, 0.0)[:, None]
        total += value
    return total


@triton.jit
def _finish(
    rows, out, sums, weights, bias, operand, norm, choices, starts,
    heads, experts, width, out_row, out_head, sums_term, sums_row, sums_head, cap, eps, alpha, limit,
    TERMS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, UPDATE: tl.constexpr,
    STORES: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    count = _vector_count(rows, heads, starts, experts)
    if tl.program_id(0) * VECTORS >= count:
        return
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    live = vector < count
    if choices is not None:
        vector = tl.load(choices + vector, live, 0)
    row, head = (vector // heads).to(tl.int64), vector % heads
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = live[:, None] & (columns < width)

    first = sums + (row * sums_row + head * sums_head)[:, None] + columns
    if weights is not None:
        y = _sum_terms(first, inside, weights + row * TERMS, live, sums_term, TERMS)
    else:
        y = _sum_terms(first, inside, None, live, sums_term, TERMS)
    if bias is not None:
        y += tl.load(bias + columns, columns < width, 0.0)
    y = activate(y, ACTIVATION)
    if ACTIVATION == "clamped_swiglu":
        y = tl.where(y > limit, limit, y)  # unlike a minimum, this keeps a NaN
        y *= sigmoid(alpha * y)
    if GATED:
        up = _sum_terms(first + width, inside, None, live, sums_term, TERMS)
        if bias is not None:
            up += tl.load(bias + width + columns, columns < width, 0.0)
        if ACTIVATION == "clamped_swiglu":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        y *= up
    if cap is not None:
        y = soft_cap(y, cap)

    target = out + (row * out_row + head * out_head)[:, None] + columns
    if UPDATE == "add":
        y += tl.load(target, inside, 0.0)
    elif UPDATE == "multiply":
        y *= tl.load(target, inside, 0.0)
    if STORES:
        tl.debug_barrier()  # as in _norm_add
        tl.store(target, y, inside)
    if operand is not None:
        if norm is not None:
            y = _normalized(tl.where(inside, y, 0.0), norm, columns, width, eps)
        tl.store(operand + vector.to(tl.int64)[:, None] * width + columns, y.to(operand.dtype.element_ty), inside)


def by_vector(x: torch.Tensor) -> torch.Tensor:
    """[row, head, value]"""
    if x.stride(-1) != 1:
        raise ValueError("the values of a row must be adjacent")
    return x if x.ndim == 3 else x[:, None]


def tiling(
    out: torch.Tensor, *, whole_rows: bool, tile_values: int = TILE_VALUES
) -> tuple[dict[str, Any], Callable[[StepSize], Grid]]:
    """The arguments that say how programs share [row, head, value], and their grid."""
    _, heads, width = out.shape
    columns = power_of_two(width if whole_rows else min(width, TILE_VALUES))
    vectors = max(1, tile_values // columns)
    arguments = {"warps": 8 if columns <= 4096 else 16, "width": width, "VECTORS": vectors, "COLUMNS": columns}
    return arguments, lambda size: (ceil_div(size.rows * heads, vectors), ceil_div(width, columns), 1)


def _listed(routes: Routes | None) -> dict[str, Any]:
    """The arguments that limit a kernel to the choices that `routes` lists."""
    if routes is None:
        return {"choices": None, "starts": None, "experts": 1}
    return {"choices": routes.order, "starts": routes.starts, "experts": len(routes.starts) - 1}


def norm_add(
    device: Device,
    rows: torch.Tensor,
    out: torch.Tensor,
    x: torch.Tensor,
    *,
    norm: NormWeight | None = None,
    scale: float = 1,
    keep: float = 0,
    select: torch.Tensor | None = None,
    order: torch.Tensor | None = None,
    routes: Routes | None = None,
) -> Work:
    """out = keep * out + scale * norm(x[select])[order]. Each head, or each expert of `routes`, has its own order."""
    out = by_vector(out)
    x = by_vector(x).expand(-1, *out.shape[1:])
    arguments, grid = tiling(out, whole_rows=norm is not None)
    listed = _listed(routes)
    return Kernel(
        device, _norm_add, **arguments, **listed, rows=rows, out=out, x=x, select=select,
        norm=norm and norm.scale, bias=norm and norm.bias, order=order, heads=out.shape[1],
        out_row=out.stride(0), out_head=out.stride(1), x_row=x.stride(0), x_head=x.stride(1),
        eps=float(norm.eps if norm else 0), scale=float(scale), keep=float(keep),
        NORM_HEAD=norm.scale.stride(0) if norm and norm.scale.ndim == 2 else 0,
        KEEPS=keep != 0, EXPERTS=power_of_two(listed["experts"]),
    ).over(grid)  # fmt: skip


def finish(
    device: Device,
    rows: torch.Tensor,
    out: torch.Tensor,
    sums: torch.Tensor,
    following: Operand | None,
    *,
    routes: Routes | None = None,
    weights: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: Activation | ClampedSwiglu | None = None,
    cap: float | None = None,
    update: Update = "set",
) -> Work:
    """Update `out` from the sum over the terms of [term, row, head, value]. If twice as wide, it has a gate first."""
    out, norm = by_vector(out), following.norm if following else None
    arguments, grid = tiling(out, whole_rows=norm is not None)
    swiglu = activation if isinstance(activation, ClampedSwiglu) else None
    return Kernel(
        device, _finish, **arguments, **_listed(routes), rows=rows, out=out, sums=sums, weights=weights, bias=bias,
        operand=following and following.buffer, norm=norm and norm.scale, heads=out.shape[1],
        out_row=out.stride(0), out_head=out.stride(1), sums_term=sums.stride(0) if len(sums) > 1 else 0,
        sums_row=sums.stride(1), sums_head=sums.stride(2), cap=float(cap) if cap else None,
        eps=float(norm.eps if norm else 0), alpha=swiglu and float(swiglu.alpha), limit=swiglu and float(swiglu.limit),
        TERMS=len(sums), GATED=sums.shape[-1] > out.shape[-1], STORES=not (following and following.suffices),
        ACTIVATION="clamped_swiglu" if swiglu else activation or "", UPDATE=update,
    ).over(grid)  # fmt: skip
