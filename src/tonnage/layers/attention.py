"""The mixers: grouped, latent and linear attention. In the equations, h is norm(x)."""

from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.model import Attention, LatentAttention, LinearAttention


def add_attention(graph: GraphBuilder, io: BranchIO, spec: Attention, layer: int) -> None:
    """out(softmax(rope(q) rope(k)^T * scale) v), where q, k, v = qkv(h)"""
    qkv = graph.buffer("wide", spec.qkv.rows)
    graph.linear(qkv, io.x, spec.qkv, norm=io.norm)
    q_end, k_end = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
    q, k, v = qkv[:, :q_end], qkv[:, q_end:k_end], qkv[:, k_end:]
    for heads, norm in ((by_head(q, spec.heads), spec.query_norm), (by_head(k, spec.kv_heads), spec.key_norm)):
        if norm:
            graph.norm_add(heads, heads, norm=norm)
    graph.kernels.rope_and_cache(q, k, v, graph.cos_sin.get(spec.rope), spec.rope, graph.cache(layer, spec))
    attn_out = graph.buffer("mixed", spec.out.columns)
    graph.attend(attn_out, q, layer, spec)
    graph.linear(io.out, attn_out, spec.out, update=io.update)


def add_latent_attention(graph: GraphBuilder, io: BranchIO, spec: LatentAttention, layer: int) -> None:
    """out(V softmax((K^T q) c^T * scale) c): attention over the latents c, which K and V would expand."""
    heads, rank, nope_dim = spec.heads, spec.latent_norm.size, spec.expand_keys.inputs
    x, norm = io.x, io.norm
    if spec.query_down:
        x, norm = graph.buffer("narrow", spec.query_down.rows), spec.query_norm
        graph.linear(x, io.x, spec.query_down, norm=io.norm)
    plain_q = graph.buffer("mixed", spec.query.rows)
    graph.linear(plain_q, x, spec.query, norm=norm)
    q = graph.buffer("wide", heads * spec.latent.rows)
    graph.linear(by_head(q, heads)[..., :rank], by_head(plain_q, heads)[..., :nope_dim], spec.expand_keys)
    graph.norm_add(by_head(q, heads)[..., rank:], by_head(plain_q, heads)[..., nope_dim:])

    c = graph.buffer("narrow", spec.latent.rows)
    graph.linear(c, io.x, spec.latent, norm=io.norm)
    graph.norm_add(c[:, :rank], c[:, :rank], norm=spec.latent_norm)
    graph.kernels.rope_and_cache(q, c, None, graph.cos_sin[spec.rope], spec.rope, graph.cache(layer, spec))

    latents, attn_out = graph.buffer("parts", heads * rank), graph.buffer("mixed", spec.out.columns)
    graph.attend(latents, q, layer, spec)
    graph.linear(by_head(attn_out, heads), by_head(latents, heads), spec.expand_values)
    graph.linear(io.out, attn_out, spec.out, update=io.update)


def add_linear_attention(graph: GraphBuilder, io: BranchIO, spec: LinearAttention) -> None:
    """out(sigmoid(gate h) * norm(q S)), where S = decay * S + k^T v, and q, k, v = activation(qkv h)"""
    qkv, all_heads = graph.buffer("wide", spec.qkv.rows), graph.buffer("mixed", spec.norm.size)
    own = slice(spec.out.first_column, spec.out.first_column + spec.out.columns)
    attn_out = all_heads[:, own]
    graph.linear(qkv, io.x, spec.qkv, norm=io.norm, activation=spec.activation)
    graph.kernels.linear_attention(attn_out, qkv, graph.next_state(spec), spec.decays)
    graph.all_reduce(all_heads, own)
    graph.norm_add(all_heads, all_heads, norm=spec.norm)
    graph.linear(attn_out, io.x, spec.gate, norm=io.norm, activation="sigmoid", update="multiply")
    graph.linear(io.out, attn_out, spec.out, update=io.update)
