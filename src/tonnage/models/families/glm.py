"""GLM-4 in the transformers format: a fused MLP, and RoPE in adjacent pairs over half of each head."""

from tonnage.models.common.builder import SpecBuilder
from tonnage.spec.layer import Layer
from tonnage.spec.model import ModelSpec


def describe(b: SpecBuilder) -> ModelSpec:
    b = _adapted(b)
    return b.model(_layer(b, i) for i in b.indices)


def describe_0414(b: SpecBuilder) -> ModelSpec:
    """GLM-4-0414 and GLM-Z1 also normalize each branch's output."""
    b = _adapted(b)
    norms = ("post_self_attn_layernorm", "post_mlp_layernorm")
    return b.model(b.with_output_norms(i, _layer(b, i), *norms) for i in b.indices)


def _adapted(b: SpecBuilder) -> SpecBuilder:
    b = b.with_defaults(num_key_value_heads=2, head_dim=128, attention_bias=True)
    b = b.with_defaults(rms_norm_eps=1.5625e-7, max_position_embeddings=131072).with_rope_defaults(
        partial_rotary_factor=0.5
    )
    return b.with_names(gate_up=("gate_up_proj",), interleaved_rope=True)


def _layer(b: SpecBuilder, index: int) -> Layer:
    return b.layer(index, b.attention(index, out_bias=False), b.mlp(index))
