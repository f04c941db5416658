"""Qwen 1.5, 2 and 2.5, and the R1 distillations of them: Llama with biases on q, k and v."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    b = adapted(b).overriding(attention_bias=True)
    return b.model(b.layer(i, b.attention(i, sliding=sliding(b, i), out_bias=False), b.mlp(i)) for i in b.indices)


def adapted(b: SpecBuilder) -> SpecBuilder:
    """Every Qwen config states a window, which counts only if it is switched on."""
    b = b.with_defaults(num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096)
    return b if b.config.get_bool("use_sliding_window", False) else b.overriding(sliding_window=None)


def sliding(b: SpecBuilder, index: int) -> bool:
    return index >= b.config.get_int("max_window_layers", 28, minimum=0)
