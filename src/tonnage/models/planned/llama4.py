"""Llama 4: attention within chunks in three layers of four, and one expert for each token beside a shared one."""

from dataclasses import replace

from tonnage.models.planned.builder import OutlineBuilder
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import DenseMlp, Moe


def describe(b: OutlineBuilder) -> ModelSpec:
    b = b.with_names(mlp="feed_forward").with_defaults(attention_chunk_size=8192, num_experts_per_tok=1)

    def layer(index: int) -> Layer:
        attention = b.attention(index)
        if b.config.has("attention_chunk_size") and b.layer_is(index, "chunked_attention", _has_rope(b, index)):
            # A chunk takes as much room as a window of its size.
            attention = replace(attention, window=b.config.get_int("attention_chunk_size"))
        return b.layer(index, attention, _mlp(b, index))

    return b.overriding(attention_chunk_size=None).model(map(layer, b.indices))


def _has_rope(b: OutlineBuilder, index: int) -> bool:
    if b.config.values.get("no_rope_layers"):  # despite its name, it has 1 for the layers with RoPE
        return bool(b.entry("no_rope_layers", index))
    return (index + 1) % b.config.get_int("no_rope_layer_interval", 4) > 0


def _mlp(b: OutlineBuilder, index: int) -> DenseMlp | Moe:
    has_experts = (index + 1) % b.config.get_int("interleave_moe_layer_step", 1) == 0
    if b.config.has("moe_layers"):
        has_experts = index in b.numbers("moe_layers")
    if not has_experts:
        return b.mlp(index, inner=b.config.get_int("intermediate_size_mlp"))
    return replace(b.moe(index, "num_local_experts", "intermediate_size"), shared=b.mlp(index, "shared_expert"))
