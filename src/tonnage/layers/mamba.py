"""Mamba-2. In the equation, h is norm(x)."""

import itertools

from tonnage.kernels.interface import NormWeight, ScanInputs
from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.sublayers.mamba import Mamba2


def add_mamba2(graph: GraphBuilder, io: BranchIO, spec: Mamba2, layer: int) -> None:
    """out(norm(silu(z) * scan(conv(x, b, c), dt))), where z, x, b, c, dt = in_proj(h)"""
    buffers, vectors, kernels = graph.buffers(spec), graph.weights.vectors, graph.kernels
    zxbcdt, scan_out = buffers["zxbcdt"], buffers["scan_out"]
    graph.linear(zxbcdt, io.x, spec.in_proj, norm=io.norm)

    inner, state_width = spec.out.columns, spec.groups * spec.state_dim
    xbc = by_head(zxbcdt[:, inner : inner + spec.conv_channels], spec.groups)
    weights, bias = vectors[spec.conv].reshape(spec.taps, -1), vectors[spec.conv_bias] if spec.conv_bias else None
    kernels.causal_conv(xbc, weights, graph.state(layer, "conv"), spec.conv_activation, bias)

    bounds = itertools.accumulate((inner, inner, state_width, state_width, spec.heads), initial=0)
    z, x, b, c, dt = (by_head(zxbcdt[:, start:stop], spec.groups) for start, stop in itertools.pairwise(bounds))
    a_log, dt_bias, d = vectors[spec.a_log], vectors[spec.dt_bias], vectors[spec.d]
    y = by_head(scan_out, spec.groups)
    inputs = ScanInputs(x, z, b, c, dt, a_log, dt_bias, d, spec.min_dt, spec.max_dt)
    kernels.selective_scan(y, inputs, graph.state(layer, "ssm"))

    scale = vectors[spec.norm.scale][spec.out.first_column : spec.out.first_column + inner]
    kernels.norm_add(graph.rows, y, y, norm=NormWeight(scale.reshape(spec.groups, -1), spec.norm.eps))
    graph.linear(io.out, scan_out, spec.out, update=io.update)
