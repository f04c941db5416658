"""The mixers: grouped-query, multi-head latent and linear attention. In the equations, h is norm(x)."""

from tonnage.kernels.interface import Expansion, Tensor
from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.sublayers.mixers import Attention, LatentAttention, LinearAttention


def add_attention(graph: GraphBuilder, io: BranchIO, spec: Attention, layer: int) -> None:
    """out(softmax(rope(q) rope(k)^T * scale) v), where q, k, v = qkv(h)"""
    buffers = graph.buffers(spec)
    qkv, attn_out = buffers["qkv"], buffers["attn_out"]
    graph.linear(qkv[:, : spec.qkv.rows], io.x, spec.qkv, norm=io.norm)
    q_end = spec.qkv.parts[0].rows
    q_and_gates = by_head(qkv[:, :q_end], spec.heads)
    q = buffers["q"] if spec.output_gate else qkv[:, :q_end]  # the kernels take the queries side by side
    if spec.norms_span_heads:
        k_end = q_end + spec.qkv.parts[1].rows
        k, v = qkv[:, q_end:k_end], qkv[:, k_end:]
        _norm_across_heads(graph, q, k, spec)
    else:
        if spec.query_norm or spec.output_gate:
            graph.norm_add(by_head(q, spec.heads), q_and_gates[..., : spec.head_dim], norm=spec.query_norm)
        k, v = _keys_and_values(graph, qkv[:, q_end:], spec) if spec.kv_source is None else (None, None)
    if graph.query_scales is not None:
        graph.kernels.apply_gate(graph.rows, q, graph.query_scales, None)
    graph.rope_and_cache(q, k, v, spec.rope, layer)
    first_head, vectors = spec.out.first_column // spec.head_dim, graph.weights.vectors
    own = slice(first_head, first_head + spec.heads)
    sinks = vectors[spec.sinks][own] if spec.sinks else None
    bias = vectors[spec.distance_bias].reshape(-1, len(spec.distance_bias.rows))[own] if spec.distance_bias else None
    graph.attend(
        attn_out, buffers["lse"], q, layer,
        scale=spec.scale, cap=spec.score_cap, sinks=sinks, distance_bias=bias, causal=spec.causal,
    )  # fmt: skip
    if spec.output_gate:
        gates = q_and_gates[..., spec.head_dim :]
        graph.kernels.apply_gate(graph.rows, by_head(attn_out, spec.heads), gates, "sigmoid")
    if spec.gate:
        graph.linear(buffers["gates"], io.x, spec.gate, norm=io.norm)
        graph.kernels.apply_gate(graph.rows, attn_out, buffers["gates"], "sigmoid")
    graph.linear(io.out, attn_out, spec.out, update=io.update, spends=True)


def _norm_across_heads(graph: GraphBuilder, q: Tensor, k: Tensor, spec: Attention) -> None:
    """Normalizes a row's queries as one vector, and its keys as another. Ranks gather both in one exchange."""
    assert spec.query_norm and spec.key_norm
    if not spec.gathered_width:
        graph.norm_add(q, q, norm=spec.query_norm)
        graph.norm_add(k, k, norm=spec.key_norm)
        return
    all_heads, (query, key, _) = graph.buffers(spec)["all_heads"], spec.qkv.parts
    all_q, all_k = all_heads[:, : query.module_rows], all_heads[:, query.module_rows :]
    own_q = slice(query.start, query.start + query.rows)
    own_k = slice(query.module_rows + key.start, query.module_rows + key.start + key.rows)
    copies = (query.module_rows // query.rows) // (key.module_rows // key.rows)  # the ranks that hold each key head
    graph.norm_add(all_heads[:, own_q], q)
    graph.norm_add(all_heads[:, own_k], k, scale=1 / copies)
    graph.all_reduce(all_heads, own_q, own_k)
    graph.norm_add(all_q, all_q, norm=spec.query_norm)
    graph.norm_add(all_k, all_k, norm=spec.key_norm)
    graph.norm_add(q, all_heads[:, own_q])
    graph.norm_add(k, all_heads[:, own_k])


def _keys_and_values(graph: GraphBuilder, kv: Tensor, spec: Attention) -> tuple[Tensor, Tensor]:
    """The halves of `kv`, normalized head by head."""
    heads, width = spec.kv_heads, spec.kv_heads * spec.head_dim
    k, v = kv[:, :width], kv[:, width:]
    if spec.value_norm or spec.values_are_keys:
        graph.norm_add(by_head(v, heads), by_head(k if spec.values_are_keys else v, heads), norm=spec.value_norm)
    if spec.key_norm:
        graph.norm_add(by_head(k, heads), by_head(k, heads), norm=spec.key_norm)
    return k, v


def add_latent_attention(graph: GraphBuilder, io: BranchIO, spec: LatentAttention, layer: int) -> None:
    """out(V softmax((K^T q) c^T * scale) c): attention over the latents c, which K and V would expand."""
    buffers = graph.buffers(spec)
    heads, rank, nope_dim = spec.heads, spec.latent_norm.size, spec.expand_keys.inputs
    x, norm = io.x, io.norm
    if spec.query_down:
        x, norm = buffers["compressed_q"], spec.query_norm
        graph.linear(x, io.x, spec.query_down, norm=io.norm)
    q, absorbed_q = buffers["q"], buffers["absorbed_q"]
    graph.linear(q, x, spec.query, norm=norm)
    graph.linear(by_head(absorbed_q, heads)[..., :rank], by_head(q, heads)[..., :nope_dim], spec.expand_keys)
    graph.norm_add(by_head(absorbed_q, heads)[..., rank:], by_head(q, heads)[..., nope_dim:])  # copies the rope_dim

    c = buffers["compressed_kv"]
    graph.linear(c, io.x, spec.latent, norm=io.norm)
    graph.norm_add(c[:, :rank], c[:, :rank], norm=spec.latent_norm)
    graph.rope_and_cache(absorbed_q, c, None, spec.rope, layer)

    latent_out, attn_out = buffers["latent_out"], buffers["attn_out"]
    matrices = graph.weights.matrices
    expansion = Expansion(by_head(q, heads), matrices[spec.expand_keys], matrices[spec.expand_values])
    graph.attend(latent_out, buffers["lse"], absorbed_q, layer, scale=spec.scale, expansion=expansion)
    graph.linear(by_head(attn_out, heads), by_head(latent_out, heads), spec.expand_values)
    graph.linear(io.out, attn_out, spec.out, update=io.update)


def add_linear_attention(graph: GraphBuilder, io: BranchIO, spec: LinearAttention, layer: int) -> None:
    """out(sigmoid(gate h) * norm(q S)), where S = decay * S + k^T v, and q, k, v = activation(qkv h)"""
    buffers = graph.buffers(spec)
    qkv, all_heads = buffers["qkv"], buffers["all_heads"]
    own = slice(spec.out.first_column, spec.out.first_column + spec.out.columns)
    attn_out = all_heads[:, own]
    graph.linear(qkv, io.x, spec.qkv, norm=io.norm, activation=spec.activation)
    graph.kernels.linear_attention(attn_out, qkv, graph.state(layer, "state"), spec.decays)
    graph.all_reduce(all_heads, own)
    graph.norm_add(all_heads, all_heads, norm=spec.norm)
    graph.linear(attn_out, io.x, spec.gate, norm=io.norm, activation="sigmoid", update="multiply")
    graph.linear(io.out, attn_out, spec.out, update=io.update)
