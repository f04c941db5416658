"""The mixers: grouped, latent and linear attention. In the equations, h is norm(x)."""

from tonnage.layers.graph_builder import BranchIO, GraphBuilder, by_head
from tonnage.spec.model import Attention, LatentAttention, LinearAttention


def add_attention(frame: GraphBuilder, flow: BranchIO, spec: Attention, layer: int) -> None:
    """out(softmax(rope(q) rope(k)^T * scale) v), where q, k, v = qkv(h)"""
    qkv = frame.buffer("wide", spec.qkv.rows)
    frame.linear(qkv, flow.x, spec.qkv, norm=flow.norm)
    q_end, k_end = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
    q, k, v = qkv[:, :q_end], qkv[:, q_end:k_end], qkv[:, k_end:]
    for heads, norm in ((by_head(q, spec.heads), spec.query_norm), (by_head(k, spec.kv_heads), spec.key_norm)):
        if norm:
            frame.blend(heads, heads, norm=norm)
    frame.kernels.rotate_and_store(q, k, v, frame.angles.get(spec.rope), spec.rope, frame.cache(layer, spec))
    mixed = frame.buffer("mixed", spec.out.columns)
    frame.attend(mixed, q, layer, spec)
    frame.linear(flow.out, mixed, spec.out, update=flow.update)


def add_latent_attention(frame: GraphBuilder, flow: BranchIO, spec: LatentAttention, layer: int) -> None:
    """out(V softmax((K^T q) c^T * scale) c): attention over the latents c, which K and V would expand."""
    heads, rank, still = spec.heads, spec.latent_norm.size, spec.expand_keys.inputs
    x, norm = flow.x, flow.norm
    if spec.query_down:
        x, norm = frame.buffer("narrow", spec.query_down.rows), spec.query_norm
        frame.linear(x, flow.x, spec.query_down, norm=flow.norm)
    plain_q = frame.buffer("mixed", spec.query.rows)
    frame.linear(plain_q, x, spec.query, norm=norm)
    q = frame.buffer("wide", heads * spec.latent.rows)
    frame.linear(by_head(q, heads)[..., :rank], by_head(plain_q, heads)[..., :still], spec.expand_keys)
    frame.blend(by_head(q, heads)[..., rank:], by_head(plain_q, heads)[..., still:])

    c = frame.buffer("narrow", spec.latent.rows)
    frame.linear(c, flow.x, spec.latent, norm=flow.norm)
    frame.blend(c[:, :rank], c[:, :rank], norm=spec.latent_norm)
    frame.kernels.rotate_and_store(q, c, None, frame.angles[spec.rope], spec.rope, frame.cache(layer, spec))

    latents, mixed = frame.buffer("parts", heads * rank), frame.buffer("mixed", spec.out.columns)
    frame.attend(latents, q, layer, spec)
    frame.linear(by_head(mixed, heads), by_head(latents, heads), spec.expand_values)
    frame.linear(flow.out, mixed, spec.out, update=flow.update)


def add_linear_attention(frame: GraphBuilder, flow: BranchIO, spec: LinearAttention) -> None:
    """out(sigmoid(gate h) * norm(q S)), where S = decay * S + k^T v, and q, k, v = activation(qkv h)"""
    qkv, all_heads = frame.buffer("wide", spec.qkv.rows), frame.buffer("mixed", spec.norm.size)
    own = slice(spec.out.first_column, spec.out.first_column + spec.out.columns)
    mixed = all_heads[:, own]
    frame.linear(qkv, flow.x, spec.qkv, norm=flow.norm, activation=spec.activation)
    frame.kernels.recur(mixed, qkv, frame.next_state(spec), spec.decays)
    frame.add_up(all_heads, own)
    frame.blend(all_heads, all_heads, norm=spec.norm)
    frame.linear(mixed, flow.x, spec.gate, norm=flow.norm, activation="sigmoid", update="multiply")
    frame.linear(flow.out, mixed, spec.out, update=flow.update)
