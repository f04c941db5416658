"""Llama 1 to 3, and the many models that share its layout (SmolLM2, Yi, TinyLlama)."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    return b.model(b.layer(i, b.attention(i), b.mlp(i)) for i in b.indices)
