"""MiniMax-M2 and its successors: Mixtral with a sigmoid router, and queries and keys normalized across all heads."""

from dataclasses import replace

from tonnage.models.common.builder import SpecBuilder
from tonnage.models.families import minimax, mixtral
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.mixers import Attention
from tonnage.spec.sublayers.mlps import Moe
from tonnage.spec.weights.tensors import Vector

# Published configs have these keys, which select what every model of the family does.
_USUAL = {"qk_norm_type": "per_layer", "scoring_func": "sigmoid", "shared_intermediate_size": 0}
_USUAL |= {"layernorm_full_attention_beta": 1, "layernorm_mlp_beta": 1}


def describe(b: SpecBuilder) -> ModelSpec:
    b = b.with_defaults(head_dim=128, max_position_embeddings=196608, rms_norm_eps=1e-6)
    b = b.with_defaults(num_local_experts=256, num_experts_per_tok=8).with_rope_defaults(rope_theta=5e6)
    b = minimax.with_rotary_dim(mixtral.adapted(b))
    config = b.config
    config.require_usual({**_USUAL, "attn_type_list": [1] * len(b.indices), "sliding_window": None})
    config.require_on("use_qk_norm", "use_routing_bias")
    mtp = (b.at(len(b.indices) + i, "") for i in range(config.get_int("num_mtp_modules", 0, minimum=0, maximum=4096)))
    return b.model((b.layer(i, _attention(b, i), _experts(b, i)) for i in b.indices), unused=mtp)


def _attention(b: SpecBuilder, index: int) -> Attention:
    attention, at = b.attention(index), b.at(index, "self_attn")
    query, key, _ = attention.qkv.parts
    query_norm, key_norm = b.norm(f"{at}.q_norm", query.rows), b.norm(f"{at}.k_norm", key.rows)
    return replace(attention, query_norm=query_norm, key_norm=key_norm, norms_span_heads=True)


def _experts(b: SpecBuilder, index: int) -> Moe:
    moe = b.moe(index, b.config.first_key("num_experts", "num_local_experts"), "intermediate_size", score="sigmoid")
    return replace(moe, choice_bias=Vector(b.at(index, b.layout.mlp, "e_score_correction_bias"), moe.router.rows))
