"""Mistral: Llama with a sliding window, which later versions set to null."""

from tonnage.models.common.builder import Blueprint
from tonnage.spec.model import ModelSpec


def describe(b: Blueprint) -> ModelSpec:
    b = b.assuming(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
    return b.model(b.layer(i, b.attention(i, slides=True), b.mlp(i)) for i in b.indices)
