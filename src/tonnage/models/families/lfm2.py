"""LFM2 and LFM2.5, dense and MoE: gated short convolutions, with attention in about a third of the layers."""

from collections.abc import Callable
from dataclasses import replace

from tonnage.core.sizes import round_up
from tonnage.models.common.builder import SpecBuilder, linear
from tonnage.spec.model import ModelSpec
from tonnage.spec.sublayers.delta_net import conv_weights
from tonnage.spec.sublayers.mixers import Attention, ShortConv
from tonnage.spec.sublayers.mlps import DenseMlp, Moe
from tonnage.spec.weights.tensors import Matrix, Vector, split_module

_NAMES = {
    "final_norm": "model.embedding_norm",
    "mixer_norm": "operator_norm",
    "out": "out_proj",
    "mlp_norm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_up": ("w1", "w3"),
    "down": "w2",
}


def describe(b: SpecBuilder) -> ModelSpec:
    inner = _mlp_width(b.with_defaults(block_ffn_dim_multiplier=1.0))
    if b.config.has("full_attn_idxs") and not b.config.has("layer_types"):
        listed = b.config.get_list("full_attn_idxs")
        attending = {listed.get_int(key, minimum=0) for key in listed.values}
        b = b.overriding(layer_types=["full_attention" if i in attending else "conv" for i in b.indices])
    return _model(b, lambda b, index: b.mlp(index, inner=inner))


def describe_moe(b: SpecBuilder) -> ModelSpec:
    b.config.get_list("layer_types", len(b.indices))  # it has no default
    return _model(b.with_defaults(num_experts=32, num_experts_per_tok=4, moe_intermediate_size=1792), _mlp_or_experts)


def _model(b: SpecBuilder, mlp: Callable[[SpecBuilder, int], DenseMlp | Moe]) -> ModelSpec:
    config = b.config
    config.require_on("block_use_swiglu", "use_pos_enc")
    tied = config.get_bool(config.first_key("tie_embedding", "tie_word_embeddings"), True)
    b = b.overriding(rms_norm_eps=config.get_float("norm_eps", 1e-5), tie_word_embeddings=tied).with_names(**_NAMES)
    b = b.with_defaults(num_key_value_heads=8, max_position_embeddings=128_000).with_rope_defaults(rope_theta=1e6)

    def mixer(index: int) -> ShortConv | Attention:
        return _short_conv(b, index) if b.layer_is(index, "conv", False) else _attention(b, index)

    return b.model(b.layer(i, mixer(i), mlp(b, i)) for i in b.indices)


def _short_conv(b: SpecBuilder, index: int) -> ShortConv:
    at, width, bias = b.at(index, "conv"), b.hidden, b.config.get_bool("conv_bias", False)
    taps = b.config.get_int("conv_L_cache", 3, minimum=2, maximum=16)
    return ShortConv(
        in_proj=Matrix(split_module(f"{at}.in_proj", width, width, width), width, bias),
        conv=conv_weights(f"{at}.conv.weight", (width,), taps, 1),
        conv_bias=Vector(f"{at}.conv.bias", width) if bias else None,
        out=linear(f"{at}.out_proj", width, width, bias),
    )


def _attention(b: SpecBuilder, index: int) -> Attention:
    query, key = (b.norm(b.at(index, "self_attn", name), b.head_dim) for name in ("q_layernorm", "k_layernorm"))
    return replace(b.attention(index), query_norm=query, key_norm=key)


def _mlp_width(b: SpecBuilder) -> int:
    """The config may state the width of an ungated MLP with as many weights, as Llama's first code does."""
    config = b.config
    width = config.get_int(config.first_key("block_ff_dim", "intermediate_size"), minimum=2)
    if not config.get_bool("block_auto_adjust_ff_dim", True):
        return width
    if not config.has("block_ffn_dim_multiplier"):
        return 2 * width // 3
    scaled = min(config.get_float("block_ffn_dim_multiplier") * (2 * width // 3), 2**31)
    return round_up(max(1, int(scaled)), config.get_int("block_multiple_of", 256))


def _mlp_or_experts(b: SpecBuilder, index: int) -> DenseMlp | Moe:
    config = b.config
    if index < config.get_int("num_dense_layers", 2, minimum=0):
        return b.mlp(index)
    normalize, scale = config.get_bool("norm_topk_prob", True), config.get_float("routed_scaling_factor", 1)
    moe = b.moe(index, "num_experts", "moe_intermediate_size", score="sigmoid", normalize=normalize, scale=scale)
    if not config.get_bool("use_expert_bias", True):
        return moe
    return replace(moe, choice_bias=Vector(b.at(index, "feed_forward.expert_bias"), moe.router.rows))
