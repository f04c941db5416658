"""Attention with grouped keys and values."""

from tonnage.kernels.interface import Tensor
from tonnage.layers.frame import Frame
from tonnage.models.spec import Attention, Norm


def add_attention(frame: Frame, x: Tensor, norm: Norm, spec: Attention, layer: int) -> None:
    """x += out(softmax(rope(q) rope(k)^T * scale) v), where q, k, v = qkv(norm(x))"""
    qkv = frame.buffer("wide", spec.qkv.rows)
    frame.linear(qkv, x, spec.qkv, norm=norm)
    q_end, k_end = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
    q, k, v = qkv[:, :q_end], qkv[:, q_end:k_end], qkv[:, k_end:]
    frame.kernels.rotate_and_store(q, k, v, frame.angles[spec.rope], spec.rope, frame.cache(layer, spec))
    mixed = frame.buffer("mixed", spec.out.columns)
    frame.attend(mixed, q, layer, spec)
    frame.linear(x, mixed, spec.out, accumulate=True)
