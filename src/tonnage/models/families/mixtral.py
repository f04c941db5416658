"""Mixtral: Mistral with experts for its MLPs."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mlps import Moe


def describe(b: SpecBuilder) -> ModelSpec:
    b = adapted(b)
    return b.model(b.layer(i, b.attention(i, sliding=True), experts(b, i)) for i in b.indices)


def adapted(b: SpecBuilder) -> SpecBuilder:
    b = b.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5)
    b = b.with_defaults(num_local_experts=8, num_experts_per_tok=2).with_rope_defaults(rope_theta=1e6)
    if b.layout.stem == "consolidated":  # Mistral's own format, whose layout names the experts already
        return b
    return b.with_names(mlp="block_sparse_moe", gate_up=("w1", "w3"), down="w2")


def experts(b: SpecBuilder, index: int) -> Moe:
    return b.moe(index, "num_local_experts", "intermediate_size")
