"""Phi-3 and Phi-4: Mistral with fused projections, and often LongRoPE."""

from dataclasses import replace

from tonnage.models import towers
from tonnage.models.blueprint import Blueprint
from tonnage.models.spec import ModelSpec


def describe(b: Blueprint) -> ModelSpec:
    b = b.assuming(rms_norm_eps=1e-5, max_position_embeddings=4096)
    b = b.laid_out(qkv=("qkv_proj",), gate_up=("gate_up_proj",))
    return b.model(b.layer(i, b.attention(i, slides=True), b.mlp(i)) for i in b.indices)


def describe_with_tower(b: Blueprint) -> ModelSpec:
    """The config only names its tower. Four patches make a token, which passes through two linear layers."""
    text = describe(b)
    merged = 4 * b.config.section("img_processor").count("image_dim_out", 1024)
    projector = text.hidden_size * (merged + text.hidden_size + 2) + 2 * merged  # with two learned separators
    return replace(
        text,
        tower_parameters=towers.clip_large_parameters() + projector,
        unused_prefixes=(*text.unused_prefixes, "model.vision_embed_tokens."),
    )
