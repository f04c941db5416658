"""Mistral: Llama with a sliding window, which later versions set to null."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return b.model(b.layer(i, b.attention(i, sliding=True), b.mlp(i)) for i in b.indices)
