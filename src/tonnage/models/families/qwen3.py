"""Qwen3: Qwen2 without the biases, and with a norm on each head's query and key."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.families import qwen2
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    b = qwen2.adapted(b).with_defaults(head_dim=128)
    return b.model(
        b.layer(i, b.with_head_norms(i, b.attention(i, sliding=qwen2.sliding(b, i))), b.mlp(i)) for i in b.indices
    )
