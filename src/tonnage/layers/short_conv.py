"""LFM2's gated short convolution. In the equation, h is norm(x)."""

from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.sublayers.mixers import ShortConv


def add_short_conv(graph: GraphBuilder, io: BranchIO, spec: ShortConv, layer: int) -> None:
    """out(c * conv(b * x)), where b, c, x = in_proj(h)"""
    bcx, vectors, kernels = graph.buffers(spec)["bcx"], graph.weights.vectors, graph.kernels
    graph.linear(bcx, io.x, spec.in_proj, norm=io.norm)
    b, c, x = (by_head(bcx, 3)[:, part] for part in range(3))
    weights, bias = vectors[spec.conv].reshape(spec.taps, -1), vectors[spec.conv_bias] if spec.conv_bias else None
    kernels.apply_gate(graph.rows, x, b, None)
    kernels.causal_conv(by_head(x, 1), weights, graph.state(layer, "conv"), None, bias)
    kernels.apply_gate(graph.rows, x, c, None)
    graph.linear(io.out, x, spec.out, update=io.update)
