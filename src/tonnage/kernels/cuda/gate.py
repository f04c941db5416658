"""The output gate of a mixer or an MLP, with the norm before it."""

import torch
import triton
import triton.language as tl

from tonnage.kernels.cuda.device import Device
from tonnage.kernels.cuda.elementwise import by_vector, tiling
from tonnage.kernels.cuda.launch import Kernel, Work
from tonnage.kernels.cuda.numbers import activate
from tonnage.kernels.interface import NormWeight
from tonnage.spec.sublayers.mlps import Activation


@triton.jit
def _apply_gate(
    rows, out, gates, norm, runs, head_runs, width, out_row, out_head, gates_row, gates_head, eps,
    GATE_STEP: tl.constexpr, ACTIVATION: tl.constexpr, VECTORS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row has `runs` vectors of `width` values, and each of its heads `head_runs` of them."""
    count = tl.load(rows) * runs
    if tl.program_id(0) * VECTORS >= count:
        return
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (vector < count) & (columns < width)
    row, head, place = (vector // runs).to(tl.int64), vector % runs // head_runs, vector % head_runs * width + columns
    target = out + row * out_row + head * out_head + place
    y = tl.load(target, inside, 0.0)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + eps) * tl.load(norm + columns, columns < width, 0.0)
    y *= activate(tl.load(gates + row * gates_row + head * gates_head + place * GATE_STEP, inside, 0.0), ACTIVATION)
    tl.debug_barrier()  # a value may be read by more threads than the one that writes it
    tl.store(target, y, inside)


def apply_gate(
    device: Device,
    rows: torch.Tensor,
    out: torch.Tensor,
    gates: torch.Tensor,
    activation: Activation | None,
    norm: NormWeight | None,
) -> Work:
    out, gates = by_vector(out), by_vector(gates)
    _, heads, width = out.shape
    head_runs = width // len(norm.scale) if norm else 1
    vectors = torch.empty(0, heads * head_runs, width // head_runs)  # only its shape counts
    arguments, grid = tiling(vectors, whole_rows=norm is not None)
    return Kernel(
        device, _apply_gate, **arguments, rows=rows, out=out, gates=gates, norm=norm and norm.scale,
        runs=heads * head_runs, head_runs=head_runs, out_row=out.stride(0), out_head=out.stride(1),
        gates_row=gates.stride(0), gates_head=gates.stride(1), eps=float(norm.eps if norm else 0),
        GATE_STEP=int(gates.shape[2] > 1), ACTIVATION=activation or "",
    ).over(grid)  # fmt: skip
