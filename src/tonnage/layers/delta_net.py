"""The gated delta net. In the equation, h is norm(x)."""

import itertools

from tonnage.kernels.interface import DeltaInputs, Tensor
from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.sublayers.delta_net import GatedDeltaNet


def add_gated_delta_net(graph: GraphBuilder, io: BranchIO, spec: GatedDeltaNet, layer: int) -> None:
    """out(activation(z) * norm(delta_rule(conv(q, k, v), b, a))), where q, k, v, z = qkvz(h) and b, a = ba(h)"""
    buffers, vectors, kernels = graph.buffers(spec), graph.weights.vectors, graph.kernels
    qkvz, ba, attn_out = buffers["qkvz"], buffers["ba"], buffers["attn_out"]
    graph.linear(qkvz, io.x, spec.qkvz, norm=io.norm)
    graph.linear(ba, io.x, spec.ba, norm=io.norm)

    value_width = spec.group * spec.value_dim
    qkv, z = _split(qkvz, spec, spec.conv_width, value_width)
    q, k, v = _split(qkvz, spec, spec.key_dim, spec.key_dim, value_width)
    b, a = _split(ba, spec, spec.group, spec.group)
    heads_out = by_head(attn_out, spec.key_heads)
    weights = vectors[spec.conv].reshape(spec.taps, -1)
    kernels.causal_conv(qkv, weights, graph.state(layer, "conv"), spec.conv_activation)
    inputs = DeltaInputs(q, k, v, b, a, vectors[spec.a_log], vectors[spec.dt_bias])
    kernels.gated_delta_rule(heads_out, inputs, graph.state(layer, "delta"))
    kernels.apply_gate(graph.rows, heads_out, z, spec.gate_activation, norm=graph.weights.norm(spec.norm))
    out_input = attn_out
    if spec.out_tile_heads > 1:
        out_input = qkvz[:, : spec.out.columns]  # which has been read by now
        _copy_in_tiles(graph, out_input, attn_out, spec)
    graph.linear(io.out, out_input, spec.out, update=io.update, adapter_input=attn_out)


def _copy_in_tiles(graph: GraphBuilder, out: Tensor, x: Tensor, spec: GatedDeltaNet) -> None:
    """From [tile, key head, value head] to [tile, value head, key head]."""
    heads, size = spec.out_tile_heads, spec.value_dim
    source, target = (by_head(tensor, spec.key_heads // heads) for tensor in (x, out))
    for key_head, value_head in itertools.product(range(heads), range(spec.group)):
        read, written = size * (key_head * spec.group + value_head), size * (value_head * heads + key_head)
        graph.norm_add(target[..., written : written + size], source[..., read : read + size])


def _split(x: Tensor, spec: GatedDeltaNet, *widths: int) -> list[Tensor]:
    """A projection's first outputs, as views of [row, key head, width]."""
    heads, bounds = spec.key_heads, itertools.pairwise(itertools.accumulate(widths, initial=0))
    if spec.interleaved:
        return [by_head(x, heads)[..., start:stop] for start, stop in bounds]
    return [by_head(x[:, heads * start : heads * stop], heads) for start, stop in bounds]
